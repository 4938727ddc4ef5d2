"""One working set of each problem of a batch whose variables stay on the devices.

Each device selects its part of a working set from its own variables. Only the working set is
exchanged, so the traffic does not depend on the row count. Each collective needs the result of the
one before: on CPU a collective holds a thread while it waits, and several can take them all.
"""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxsvm.gram.sharded import DEVICE_GRAM_LAYOUT, DeviceGram, map_shards
from jaxsvm.problem.qp import DeviceQP, DeviceState, DualQP, State
from jaxsvm.runtime.arrays import Array
from jaxsvm.runtime.devices import MESH_AXIS, REPLICATED, SHARDED_COLUMNS
from jaxsvm.solvers.admm import solve_by_admm
from jaxsvm.solvers.selection import compute_priorities, find_largest

# With more free variables than fit, this fraction of a working set is the latest to have entered.
_RETAINED_FRACTION = 0.7
# Violators are drawn with this power of their violation as their weight.
_VIOLATION_EXPONENT = 0.25


class ShardedBatch(NamedTuple):
    """Problems from `pose_step`, as (problems, variables) arrays, each variable beside its row."""

    qp: DeviceQP
    rows: jax.Array
    """Each variable's row among those of its device."""
    shift: jax.Array
    state: DeviceState
    entry_times: jax.Array
    """The iteration in which each variable last left a bound."""


_COLUMNS: Any = SHARDED_COLUMNS
_GROUPS_LAYOUT: Any = PartitionSpec(None, None, MESH_AXIS)
_QP_LAYOUT = DualQP(_COLUMNS, _COLUMNS, _COLUMNS, _GROUPS_LAYOUT, cast(Any, REPLICATED))
BATCH_LAYOUT = ShardedBatch(_QP_LAYOUT, _COLUMNS, _COLUMNS, State(_COLUMNS, _COLUMNS), _COLUMNS)


class StepShape(NamedTuple):
    """The static sizes of a step."""

    mesh: Mesh
    working_set_size: int
    """For each device."""
    tile_size: int
    """Variables whose kernel values with the working set are in memory at a time."""


@partial(jax.jit, static_argnames="shape")
def take_sharded_step(
    gram: DeviceGram, batch: ShardedBatch, time: Array, tol: Array, scale: Array, shape: StepShape
) -> tuple[DeviceState, jax.Array, jax.Array]:
    """Solve one working set of each problem whose violation exceeds its `tol`.

    Returns the state, the entry times, and each problem's violation and objective decrease.
    """
    in_specs = DEVICE_GRAM_LAYOUT, BATCH_LAYOUT, REPLICATED, REPLICATED, REPLICATED
    out_specs = BATCH_LAYOUT.state, SHARDED_COLUMNS, REPLICATED
    step = map_shards(partial(_step_shard, shape), shape.mesh, in_specs, out_specs)
    return step(gram, batch, time, tol, scale)


def _step_shard(
    shape: StepShape, gram: DeviceGram, batch: ShardedBatch, time: jax.Array, *limits: jax.Array
) -> tuple[DeviceState, jax.Array, jax.Array]:
    device, device_count = lax.axis_index(MESH_AXIS), shape.mesh.size
    multipliers, violations = jax.vmap(_measure_globally)(batch.qp, batch.state)
    select = partial(_select_working_set, size=shape.working_set_size, time=time)
    chosen, qp = jax.vmap(select)(batch, multipliers)
    rows, shift = (jnp.take_along_axis(v, chosen, axis=1) for v in (batch.rows, batch.shift))
    # A float holds an index exactly whenever there are few enough rows for a materialized matrix.
    shards = qp.linear, qp.lower, qp.upper, shift, rows + device * len(gram.X)
    linear, lower, upper, shift, indices, groups, vectors = _gather_shards(
        *shards, qp.groups.swapaxes(1, 2), gram.X[rows]
    )

    def solve_working_set(task: Any) -> jax.Array:
        X, shift, qp, violation, tol, scale = task
        K = gram.kernel.block(X, X) + jnp.diag(shift)
        return jnp.where(violation > tol, jnp.append(*solve_by_admm(K, qp, violation, scale)), 0)

    qp = DualQP(linear, lower, upper, groups.swapaxes(1, 2), qp.totals)
    tasks = vectors, shift, qp, violations, *limits
    # Several CPU devices that factorize batches at once wait for one another's threads forever.
    is_serial = device_count > 1 and shape.mesh.devices[0].platform == "cpu"
    solve_all = partial(lax.map, solve_working_set) if is_serial else jax.vmap(solve_working_set)
    if len(violations) % device_count:
        results = solve_all(tasks)
    else:
        # Independent problems' working sets are distributed over the devices.
        tasks = jax.tree.map(lambda v: v.reshape(device_count, -1, *v.shape[1:])[device], tasks)
        results = lax.all_gather(solve_all(tasks), MESH_AXIS, tiled=True)
    steps, decreases = results[:, :-1], results[:, -1]

    change = gram.multiply_vectors(batch.rows, vectors, indices, steps, shape.tile_size)
    steps = steps.reshape(len(steps), device_count, -1)[:, device]
    state, entry_times = jax.vmap(partial(_update_state, time=time))(batch, chosen, steps, change)
    violations = jax.vmap(_measure_globally)(batch.qp, state)[1]
    return state, entry_times, jnp.stack([violations, decreases])


def _gather_shards(*shards: jax.Array) -> list[jax.Array]:
    """Concatenate every device's (problems, variables, ...) arrays, in one collective."""
    tables = [shard.reshape(*shard.shape[:2], -1).astype(shards[0].dtype) for shard in shards]
    joined = lax.all_gather(jnp.concatenate(tables, axis=2), MESH_AXIS, axis=1, tiled=True)
    parts = jnp.split(joined, list(accumulate(table.shape[2] for table in tables[:-1])), axis=2)
    return [
        part.reshape(*joined.shape[:2], *shard.shape[2:]).astype(shard.dtype)
        for part, shard in zip(parts, shards, strict=True)
    ]


def _measure_globally(qp: DeviceQP, state: DeviceState) -> tuple[jax.Array, jax.Array]:
    """Return a problem's multipliers and KKT violation over all devices."""
    is_free = qp.find_free(state.beta).astype(state.beta.dtype)
    sums = qp.sum_groups(is_free), qp.sum_groups(is_free * state.gradient)
    statistics = jnp.stack([*qp.compute_extremes(state), *sums])
    smallest, largest, count, total = lax.all_gather(statistics, MESH_AXIS, axis=1)
    smallest, largest, count, total = smallest.min(0), largest.max(0), count.sum(0), total.sum(0)
    middle = jnp.where(largest > smallest, (smallest + largest) / 2, 0)
    multipliers = jnp.where(count > 0, total / jnp.maximum(count, 1), middle)
    violation = jnp.maximum((largest - smallest).max(), 0)
    return multipliers, jnp.where(jnp.isfinite(total).all(), violation, jnp.nan)


def _select_working_set(
    problem: ShardedBatch, multipliers: jax.Array, size: int, time: jax.Array
) -> tuple[jax.Array, DeviceQP]:
    qp, (beta, gradient) = problem.qp, problem.state
    is_free, reduced_gradient = qp.find_free(beta), gradient - qp.broadcast_groups(multipliers)
    violations = qp.compute_kkt_violations(beta, reduced_gradient).astype(jnp.float32)
    key = jax.random.key(time, impl="rbg")
    uniforms = jax.random.uniform(key, beta.shape, jnp.float32, 1e-12, 0.999)
    entry_times = jnp.where(is_free, problem.entry_times, -1.0)
    latest = find_largest(entry_times, int(_RETAINED_FRACTION * size))
    is_retained = jnp.zeros_like(is_free).at[latest].set(True) & is_free
    priorities = compute_priorities(
        qp, problem.state, violations, is_retained, uniforms, _VIOLATION_EXPONENT, worst_count=1
    )
    chosen = find_largest(priorities, size)
    return chosen, qp.select_variables(chosen).pose_step(beta[chosen], reduced_gradient[chosen])


def _update_state(
    problem: ShardedBatch, chosen: jax.Array, step: jax.Array, change: jax.Array, time: jax.Array
) -> tuple[DeviceState, jax.Array]:
    qp, (beta, gradient) = problem.qp, problem.state
    moved = beta.at[chosen].set(qp.select_variables(chosen).add_step(beta[chosen], step))
    has_entered = (moved != beta) & ~qp.find_free(beta)
    entry_times = jnp.where(has_entered, time.astype(jnp.float32), problem.entry_times)
    return State(moved, gradient + change + problem.shift * (moved - beta)), entry_times
