"""The matrix of one problem's variables as a pytree, which compiled solvers take."""

from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.runtime.arrays import Array, ArrayT, get_entry, get_namespace, matmul, pytree_dataclass

# Rows of the matrix added in one pass over the gradient.
_ROWS_PER_PASS = 8


@pytree_dataclass
class DenseGram:
    """Q[i, j] = matrix[i // copies, j // copies], with `shift` added to its diagonal."""

    matrix: Array
    shift: Array | None = None
    copies: int = field(default=1, metadata={"static": True})
    """Consecutive variables that refer to one row: two in regression."""

    def __len__(self) -> int:
        return self.copies * len(self.matrix)

    @property
    def diagonal(self) -> Array:
        diagonal = self.repeat_copies(self.matrix.diagonal())
        return diagonal if self.shift is None else diagonal + self.shift

    def sum_copies(self, values: ArrayT) -> ArrayT:
        """Add up the variables of each row."""
        return sum_copies(values, self.copies)

    def repeat_copies(self, values: Array) -> Array:
        """Repeat each row's value for its variables."""
        return values if self.copies == 1 else values.repeat(self.copies)

    def matvec(self, beta: Array) -> Array:
        """Compute Q @ beta."""
        product = self.repeat_copies(matmul(self.matrix, sum_copies(beta, self.copies)))
        return product if self.shift is None else product + self.shift * beta

    def get_row(self, index: jax.Array) -> Array:
        """Return Q[index] for a traced index."""
        row_index = index if self.copies == 1 else lax.div(index, jnp.int32(self.copies))
        row = self.repeat_copies(get_entry(self.matrix, row_index))
        if self.shift is None:
            return row
        return row + jnp.where(lax.iota(index.dtype, len(self)) == index, self.shift, 0)

    def gather_submatrix(self, indices: Array) -> Array:
        """Return Q[indices][:, indices] for distinct indices, which are uint32 if traced."""
        K, rows = self.matrix, indices // self.copies
        if isinstance(K, np.ndarray):
            block = K[rows].take(rows, axis=1)
        elif K.size > 2**32:
            block = K.at[rows[:, None], rows[None, :]].get(mode="promise_in_bounds")
        else:
            # Flat offsets are faster, where 32 bits can hold them.
            offsets = rows[:, None] * len(K) + rows[None, :]
            block = K.ravel().at[offsets].get(mode="promise_in_bounds")
        return block if self.shift is None else block + get_namespace(K).diag(self.shift[indices])

    def sum_rows(self, indices: jax.Array, coef: jax.Array, skip_zeros: bool) -> Array:
        """Compute coef @ Q[indices]: in one product, or in a loop over the non-zero `coef`."""
        rows = indices // self.copies
        sums = self._sum_nonzero(rows, coef) if skip_zeros else matmul(coef, self.matrix[rows])
        total = jnp.asarray(self.repeat_copies(sums))
        return total if self.shift is None else total.at[indices].add(self.shift[indices] * coef)

    def _sum_nonzero(self, rows: jax.Array, coef: jax.Array) -> jax.Array:
        K, is_nonzero = self.matrix, coef != 0
        position = jnp.where(is_nonzero, jnp.cumsum(is_nonzero, dtype=jnp.int32) - 1, len(coef))
        rows, coef = (jnp.zeros_like(v).at[position].set(v, mode="drop") for v in (rows, coef))

        def add_pass(index: jax.Array, total: jax.Array) -> jax.Array:
            terms = (index * _ROWS_PER_PASS + offset for offset in range(_ROWS_PER_PASS))
            return total + sum(get_entry(coef, i) * get_entry(K, get_entry(rows, i)) for i in terms)

        pass_count = (is_nonzero.sum(dtype=jnp.int32) + _ROWS_PER_PASS - 1) // _ROWS_PER_PASS
        return lax.fori_loop(jnp.int32(0), pass_count, add_pass, jnp.zeros(len(K), K.dtype))


def sum_copies(values: Any, copies: int) -> Any:
    """Add up each run of `copies` entries along the last axis."""
    return sum((values[..., i::copies] for i in range(1, copies)), values[..., ::copies])
