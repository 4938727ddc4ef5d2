"""Constants captured by kernel functions that nest JAX transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsvm import SVC
from samples import make_interaction_data


def make_weighted_kernel(weights, nesting, calls):
    def compute_distance(a, b):
        calls.append(None)
        return (weights * (a - b) ** 2).sum()

    if nesting == "custom_jvp":
        distance = jax.custom_jvp(jax.jit(compute_distance))
        distance.defjvp(lambda primals, tangents: jax.jvp(compute_distance, primals, tangents))
    elif nesting == "scan":

        def distance(a, b):
            inner = jax.jit(compute_distance)
            return jax.lax.scan(lambda total, _: (total + inner(a, b) / 2, None), 0.0, length=2)[0]
    else:
        distance = compute_distance
    return jax.jit(lambda a, b: jnp.exp(-distance(a, b)))


@pytest.mark.parametrize("nesting", ["jit", "scan", "custom_jvp"])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_each_kernel_has_its_own_constants(convert, nesting):
    X, signal, _ = make_interaction_data(200)
    for weights in np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]]) / 4:
        kernel = make_weighted_kernel(convert(weights), nesting, calls := [])
        expected = (
            SVC(gamma=1).fit(X * weights**0.5, signal > 0).decision_function(X * weights**0.5)
        )
        assert_allclose(
            SVC(kernel=kernel).fit(X, signal > 0).decision_function(X), expected, atol=1e-5
        )
        assert len(calls) < 1000
        # The function still works in the user's own precision.
        assert kernel(X[0], X[0]) == 1
