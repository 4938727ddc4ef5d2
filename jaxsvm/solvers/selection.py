"""Working-set selection, for NumPy and JAX arrays alike.

A working set has the free variables, the worst violators, a random draw of the other violators, and
then the variables nearest to violating. The worst violators lie close together and can only move
instead of one another. A random draw is spread over the data, so most of it moves, and noisy
problems need several times fewer working sets.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.problem.qp import DeviceQP, DeviceState, DualQP, State
from jaxsvm.runtime.arrays import ArrayT, get_namespace
from jaxsvm.solvers.argmax import find_strided_argmax


def compute_priorities(
    qp: DualQP[ArrayT],
    state: State[ArrayT],
    violations: ArrayT,
    is_retained: ArrayT,
    uniforms: ArrayT,
    exponent: float,
    worst_count: int,
) -> ArrayT:
    """Return scores whose largest entries are the next working set.

    Each side of each group has its `worst_count` worst violators in it, so a descent step exists.
    The others are drawn by `uniforms`, random numbers in (0, 1), with weights of their violation
    to the power `exponent`.
    """
    xp, (beta, gradient) = get_namespace(violations), state
    # The largest of weights over exponential variates are a weighted draw without replacement.
    weights = abs(violations) ** exponent if exponent else 1
    priorities = xp.where(violations > 0, weights / -xp.log(uniforms), violations)
    priorities = xp.where(is_retained, np.inf, priorities)
    worst = [
        find_largest(xp.where(members & can_move & ~is_retained, scores, -np.inf), worst_count)
        for members in qp.groups
        for can_move, scores in ((beta < qp.upper, -gradient), (beta > qp.lower, gradient))
    ]
    if xp is not np:
        return priorities.at[xp.concatenate(worst)].set(np.inf)
    priorities[xp.concatenate(worst)] = np.inf
    return priorities


def find_largest(scores: ArrayT, count: int) -> ArrayT:
    """Return the indices of the `count` largest scores, in any order."""
    if len(scores) <= count:
        return get_namespace(scores).arange(len(scores))
    if isinstance(scores, jax.Array):
        return scores.argmax()[None] if count == 1 else lax.top_k(scores, count)[1]
    return np.argpartition(-scores, count)[:count]


def select_without_sorting(
    qp: DeviceQP, state: DeviceState, smallest: jax.Array, largest: jax.Array, retained: jax.Array
) -> jax.Array:
    """Inside a compiled loop, choose as many variables as are `retained`, half to increase.

    Each side takes the best of each part of a strided partition, which needs no sort and always
    includes the worst violator. Retaining the last block's entering variables prevents zigzagging.
    """
    (beta, gradient), tiny, chosen = state, jnp.finfo(jnp.float32).tiny ** 0.5, []
    is_chosen = jnp.zeros(len(beta), bool).at[retained].set(True)
    for can_move, violation in (
        (beta < qp.upper, qp.broadcast_groups(largest) - gradient),
        (beta > qp.lower, gradient - qp.broadcast_groups(smallest)),
    ):
        scores = jnp.where(can_move, jnp.maximum(violation, tiny), 0)
        chosen.append(find_strided_argmax(scores, is_chosen, len(retained) // 2))
        is_chosen = is_chosen.at[chosen[-1]].set(True)
    return jnp.concatenate(chosen)
