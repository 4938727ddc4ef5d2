"""The cross-validated loss, as a differentiable function of unconstrained parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.functional.derivatives import read_solution
from jaxsvm.functional.solving import solve_dual
from jaxsvm.gram.dense import DenseGram
from jaxsvm.kernels.base import Constant, Kernel, Product, Sum, evaluate_guarded
from jaxsvm.kernels.numeric import Linear
from jaxsvm.kernels.pairwise import RowBlock
from jaxsvm.problem.formulations import REGRESSION_COPIES, pose_classification, pose_regression
from jaxsvm.problem.qp import DeviceQP
from jaxsvm.problem.status import get_default_iteration_limit
from jaxsvm.runtime.arrays import matmul
from jaxsvm.runtime.containers import (
    Rows,
    count_rows,
    find_offset,
    is_matrix,
    is_wide_sparse,
    subtract_offset,
    to_dense,
)

# The sigmoid's initial slope makes a row on the margin about 90% certain.
_INITIAL_SLOPE = 2.0


class Parameters(NamedTuple):
    """What the optimizer moves."""

    kernel: list[jax.Array]
    """The leaves in a function's `params`; for any other, the log of its ratio to its start."""
    cost: jax.Array
    """The log of C's ratio to its start."""
    slope: jax.Array
    """The same for the sigmoid through which a classifier's values are scored."""


class FoldProblems(NamedTuple):
    """One row for each split and label, one column for each training row."""

    targets: Any
    train_weights: Any
    test_weights: Any
    """They add up to one over all problems."""


class CrossValidationLoss:
    """The held-out logistic loss of classifiers or, given an epsilon, the squared error."""

    def __init__(self, kernel: Kernel, X: Rows, C: float, epsilon: float | None, tol: float):
        self._C, self._epsilon, self._tol = C, epsilon, tol
        self._structure: Any
        named, self._structure = jax.tree.flatten_with_path(kernel)
        self._initial_leaves = [np.asarray(leaf, np.float64) for _, leaf in named]
        self._is_unconstrained = [".params" in jax.tree_util.keystr(path) for path, _ in named]
        if type(kernel) is Linear:
            X = subtract_offset(X, find_offset(X))
        self.inputs, self._compute_matrix = _split_kernel(kernel, X)
        """The arrays that the kernel's matrix is computed from."""

    def get_initial_parameters(self) -> Parameters:
        """Return the parameters of the kernel and C as they were given."""
        leaves = zip(self._initial_leaves, self._is_unconstrained, strict=True)
        kernel = [jnp.asarray(start * is_unconstrained) for start, is_unconstrained in leaves]
        return Parameters(kernel, jnp.zeros(()), jnp.zeros(()))

    def decode_parameters(self, parameters: Parameters) -> tuple[Kernel, jax.Array]:
        """Return the kernel and C. Built-in parameters keep their signs."""
        leaves = zip(parameters.kernel, self._initial_leaves, self._is_unconstrained, strict=True)
        values = [leaf if is_raw else start * jnp.exp(leaf) for leaf, start, is_raw in leaves]
        return self._structure.unflatten(values), self._C * jnp.exp(parameters.cost)

    def __call__(
        self, parameters: Parameters, inputs: Any, problems: FoldProblems, initial_coef: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the loss and each problem's β / C, which is feasible for the next call's C too."""
        kernel, C = self.decode_parameters(parameters)
        K = self._compute_matrix(kernel, inputs)
        gram = DenseGram(K, copies=1 if self._epsilon is None else REGRESSION_COPIES)

        def pose_problem(problem: FoldProblems) -> DeviceQP:
            if self._epsilon is None:
                return pose_classification(problem.targets, C * problem.train_weights)
            return pose_regression(problem.targets, C * problem.train_weights, self._epsilon)

        def solve_problem(task: tuple[FoldProblems, jax.Array]) -> Any:
            qp, initial = pose_problem(task[0]), task[1]
            limit = jnp.int32(get_default_iteration_limit(len(initial)))
            return solve_dual(gram, qp, qp.add_step(0 * initial, C * initial), self._tol, limit)

        # The backward pass factorizes one problem at a time, instead of keeping all the factors.
        @jax.checkpoint
        def compute_loss(task: tuple[FoldProblems, Any]) -> jax.Array:
            problem, result = task
            coef, intercept = read_solution(gram, pose_problem(problem), result)
            values = matmul(K, coef) + intercept
            if self._epsilon is not None:
                return (problem.test_weights * (values - problem.targets) ** 2).sum()
            logits = _INITIAL_SLOPE * jnp.exp(parameters.slope) * problem.targets * values
            return (problem.test_weights * jax.nn.softplus(-logits)).sum()

        result = lax.stop_gradient(lax.map(solve_problem, (problems, initial_coef)))
        return lax.map(compute_loss, (problems, result)).sum(), result.beta / C


def _split_kernel(kernel: Kernel, X: Rows) -> tuple[Any, Callable[[Any, Any], jax.Array]]:
    """Return arrays, and a function of the kernel and those arrays that computes its matrix on X.

    Terms without parameters are computed now, on the host, so they may compare any objects.
    """
    if isinstance(kernel, Sum | Product):
        (first, left), (second, right) = (_split_kernel(part, X) for part in kernel.children)
        join = jnp.add if isinstance(kernel, Sum) else jnp.multiply
        return (first, second), lambda k, both: join(left(k.left, both[0]), right(k.right, both[1]))
    if isinstance(kernel, Constant):
        return (), lambda k, _: jnp.full((count_rows(X),) * 2, k.value)
    if not jax.tree.leaves(kernel):
        return jnp.asarray(kernel(X), float), lambda _, values: values
    if not is_matrix(X) or is_wide_sparse(X):
        if kernel.base_kernel is kernel:
            raise ValueError(
                "On strings, objects or wide sparse rows, only the weights of sums and products "
                f"and the parameters of plain built-in kernels can be learned; got {kernel}."
            )
        return jnp.asarray(
            kernel.base_kernel.block(RowBlock(X), RowBlock(X)), float
        ), lambda k, v: k.apply_profile(v)
    rows = to_dense(X)
    if kernel.is_stationary:
        rows = subtract_offset(rows, find_offset(rows))
    return jnp.asarray(rows, float), lambda k, Z: evaluate_guarded(k, Z, Z)
