"""Arg-maxima by one integer reduction, several times faster on CPU than `argmax` or `top_k`."""

import jax
import jax.numpy as jnp
from jax import lax


def make_indices(size: int) -> jax.Array:
    """Return 0, 1, ... in memory: indices that XLA generates on the fly are 64-bit, and slow."""
    return lax.optimization_barrier(lax.iota(jnp.int32, size))


def _encode_keys(scores: jax.Array, indices: jax.Array) -> tuple[jax.Array, int]:
    """Replace the low bits of scores by their index, keeping the order of the positive ones.

    Scores within size / 2²² of each other, relatively, may swap; a pivot need be no better.
    """
    mask = (1 << (len(scores) - 1).bit_length()) - 1
    bits = lax.bitcast_convert_type(scores.astype(jnp.float32), jnp.int32)
    return (bits & ~mask) | indices, mask


def find_argmax(scores: jax.Array, indices: jax.Array) -> jax.Array:
    """Find the largest score, or any if none is positive. `indices` is from `make_indices`."""
    keys, mask = _encode_keys(scores, indices)
    return keys.max() & mask


def find_strided_argmax(scores: jax.Array, is_excluded: jax.Array, stride: int) -> jax.Array:
    """Find the largest score that is not excluded, for each residue of the index mod `stride`."""
    keys, mask = _encode_keys(scores, make_indices(len(scores)))
    return jnp.where(is_excluded, -1, keys).reshape(-1, stride).max(axis=0) & mask
