"""The derivative of a solution, from its optimality conditions.

Variables at a bound follow the bound. The free ones move so that their gradients stay equal and the
sum stays met, which is one linear solve on their part of K.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve

from jaxsvm.functional.solving import TracedResult, compute_state
from jaxsvm.gram.dense import DenseGram
from jaxsvm.problem.qp import DeviceQP
from jaxsvm.problem.status import Status
from jaxsvm.runtime.arrays import matmul, use_default_settings

# Eigenvalues count as zero below this power of the rounding unit, relative to the matrix's size.
_CUTOFF_POWER = 0.6
# Each refinement multiplies the error in an eigenvalue's direction by twice the cutoff over it.
_REFINEMENT_COUNT = 4


@jax.jit
@use_default_settings()
def read_solution(gram: DenseGram, qp: DeviceQP, result: TracedResult) -> tuple[jax.Array, ...]:
    """Return each row's coefficient and the intercept, differentiable in `gram` and `qp`."""
    # A point that is not the solution has no derivative, and must not seem to.
    factor = jnp.where(result.status == Status.CONVERGED.value, 1, jnp.nan).astype(qp.linear.dtype)
    beta = _attach_derivative(gram, qp, result.beta)
    intercept = -qp.estimate_multipliers(compute_state(gram, qp, beta))[0]
    return _scale_tangents((gram.sum_copies(beta), intercept), factor)


@jax.custom_jvp
def _scale_tangents(values: tuple[jax.Array, ...], factor: jax.Array) -> tuple[jax.Array, ...]:
    return values


@_scale_tangents.defjvp
@use_default_settings()
def _differentiate_scaling(primals: Any, tangents: Any) -> Any:
    return _scale_tangents(*primals), tuple(primals[1] * tangent for tangent in tangents[0])


@jax.custom_jvp
def _attach_derivative(gram: DenseGram, qp: DeviceQP, beta: jax.Array) -> jax.Array:
    return beta


@_attach_derivative.defjvp
@use_default_settings()
def _differentiate_solution(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (gram, qp, _), (dgram, dqp, _) = primals, tangents
    beta, K = _attach_derivative(*primals), gram.matrix
    is_free = qp.find_free(beta).astype(K.dtype)
    # A variable of zero weight is at both bounds, and follows the one that its gradient points to.
    is_upper = (beta > qp.lower) | (qp.compute_reduced_gradient(compute_state(gram, qp, beta)) < 0)
    change = (1 - is_free) * jnp.where((beta >= qp.upper) & is_upper, dqp.upper, dqp.lower)

    # The free rows first make up the sum equally, and then move among themselves.
    counts = gram.sum_copies(is_free)
    mask, fractions = jnp.minimum(counts, 1), is_free / gram.repeat_copies(jnp.maximum(counts, 1))
    change += fractions * (dqp.totals[0] - change.sum()) / jnp.maximum(mask.sum(), 1)
    residual = matmul(dgram.matrix, gram.sum_copies(beta)) + matmul(K, gram.sum_copies(change))
    step = _equalize_gradient(K, mask, residual + gram.sum_copies(fractions * dqp.linear))
    return beta, change + fractions * gram.repeat_copies(step)


def _equalize_gradient(K: jax.Array, mask: jax.Array, residual: jax.Array) -> jax.Array:
    """Find the smallest x on the masked rows, with sum zero, that makes Kx + residual equal there.

    Duplicate rows make the system singular. (A + ε)⁻¹ A (A + ε)⁻¹ is A's pseudo-inverse up to
    eigenvalues near ε, and costs one Cholesky factorization, which is NaN if it fails.
    """
    count, eps = jnp.maximum(mask.sum(), 1), jnp.finfo(K.dtype).eps

    def center_values(values: jax.Array) -> jax.Array:
        weights = mask if values.ndim == 1 else mask[None, :]
        return weights * (values - (weights * values).sum(axis=-1, keepdims=True) / count)

    A = center_values(center_values(K).T)
    noise = 8 * eps * jnp.sqrt(count) * abs(mask * K.diagonal()).max()
    jitter = jnp.maximum(eps**_CUTOFF_POWER * A.diagonal().max(), noise)
    jitter = lax.stop_gradient(jnp.where(jitter > 0, jitter, 1))
    factor = cho_factor(A + jitter * jnp.eye(len(K), dtype=K.dtype), lower=True)
    rhs, x = -center_values(residual), jnp.zeros_like(residual)
    for _ in range(_REFINEMENT_COUNT):
        x += cho_solve(factor, matmul(A, cho_solve(factor, rhs - matmul(A, x))))
    return center_values(x)
