"""The interface of a kernel matrix."""

from abc import ABC, abstractmethod

import numpy as np

from jaxsvm.kernels.rounding import ErrorFactors
from jaxsvm.runtime.arrays import split_range
from jaxsvm.runtime.devices import Backend
from jaxsvm.runtime.memory import Workspace

# Rows transposed at a time, so that a strip stays in the processor's cache.
_TRANSPOSE_ROWS = 48


class Gram(ABC):
    """A symmetric kernel matrix K, addressed by ascending arrays of row indices.

    Implementations differ only in speed and rounding error.
    """

    backend: Backend

    @abstractmethod
    def compute_block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return K[rows][:, columns]."""

    @abstractmethod
    def compute_diagonal(self, rows: np.ndarray) -> np.ndarray:
        """Return K[rows, rows]."""

    @abstractmethod
    def compute_submatrix(self, rows: np.ndarray, size: int, workspace: Workspace) -> np.ndarray:
        """Return K[rows][:, rows] in the corner of a (size, size) array that must not be written.

        The array may be a buffer of `workspace`, whose next use overwrites it.
        """

    def stack_submatrices(self, rows: np.ndarray, size: int, workspace: Workspace) -> np.ndarray:
        """Apply `compute_submatrix` to each of the (problems, n) `rows`."""
        if len(rows) == 1:
            return self.compute_submatrix(rows[0], size, workspace)[None]
        out = workspace.get_buffer((len(rows), size, size), self.backend.dtype)
        scratch = Workspace()
        for index, problem_rows in enumerate(rows):
            out[index] = self.compute_submatrix(problem_rows, size, scratch)
        return out

    @abstractmethod
    def matvec(self, rows: np.ndarray, columns: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """Return K[rows][:, columns] @ coef in float64, for a vector or matrix `coef`."""

    def compile_products(self) -> None:  # noqa: B027
        """Compile whatever `matvec` will need, ahead of its first call."""

    @property
    @abstractmethod
    def refined(self) -> "Gram | None":
        """The same matrix at the next accuracy: float64, then differences; None after those."""

    @property
    def roundoff(self) -> float:
        """The unit roundoff of `matvec`; infinite if its error has no bound."""
        return self.backend.roundoff

    @property
    @abstractmethod
    def error_factors(self) -> ErrorFactors:
        """Each row's factors in the bound on its entries' rounding error."""


class GramWrapper(Gram):
    """Serves the values of `source` another way. By default it forwards every request."""

    def __init__(self, source: Gram):
        self.source, self.backend = source, source.backend

    def compute_block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.source.compute_block(rows, columns)

    def compute_diagonal(self, rows: np.ndarray) -> np.ndarray:
        return self.source.compute_diagonal(rows)

    def compute_submatrix(self, rows: np.ndarray, size: int, workspace: Workspace) -> np.ndarray:
        return self.source.compute_submatrix(rows, size, workspace)

    def matvec(self, rows: np.ndarray, columns: np.ndarray, coef: np.ndarray) -> np.ndarray:
        return self.source.matvec(rows, columns, coef)

    @property
    def refined(self) -> Gram | None:
        return self.source.refined

    @property
    def roundoff(self) -> float:
        return max(self.backend.roundoff, self.source.roundoff)

    @property
    def error_factors(self) -> ErrorFactors:
        return self.source.error_factors


def interleave_signs(coef: np.ndarray) -> np.ndarray:
    """Return the order of terms that keeps partial sums, and so their rounding errors, small."""
    coef = coef if coef.ndim == 1 else coef.sum(axis=1)
    fractions = [
        part.cumsum() / max(part.sum(), np.finfo(float).tiny)
        for part in (np.maximum(coef, 0), np.maximum(-coef, 0))
    ]
    return np.argsort(np.where(coef > 0, *fractions), kind="stable")


def write_transpose(values: np.ndarray, out: np.ndarray) -> None:
    """Write `values.T` to `out`."""
    for strip in split_range(len(values), 1, _TRANSPOSE_ROWS):
        out[:, strip] = values[strip].T
