"""The function that a solution defines: f(x) = Σ coef k(x, vector) + intercept."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxsvm.kernels.base import Kernel
from jaxsvm.problem.decision_rule import DecisionRule
from jaxsvm.problem.voting import get_pair_indices
from jaxsvm.runtime.containers import (
    Rows,
    build_csr,
    count_rows,
    drop_empty_columns,
    find_offset,
    select_columns,
    subtract_offset,
    to_dense,
)

# Coefficients whose sum is under this fraction of their absolute sum add up to zero.
_ZERO_SUM_RTOL = 1e-9
# Linear weights with at least this fraction of non-zeros are kept dense.
_MIN_DENSE_FRACTION = 0.05


class Term(NamedTuple):
    """Some vectors' contribution: values[:, outputs] += k(X, vectors[span]) @ coef."""

    span: slice
    coef: np.ndarray
    outputs: np.ndarray


def list_terms(dual_coef: np.ndarray, class_sizes: np.ndarray | None = None) -> list[Term]:
    """Split (outputs, vectors) coefficients into terms: with `class_sizes`, one-vs-one by class."""
    if class_sizes is None:
        return [Term(slice(0, dual_coef.shape[1]), dual_coef.T, np.arange(len(dual_coef)))]
    spans = map(slice, [0, *class_sizes.cumsum().tolist()], class_sizes.cumsum().tolist())
    pairs = zip(spans, get_pair_indices(len(class_sizes)), strict=True)
    return [Term(span, dual_coef[:, span].T, outputs) for span, outputs in pairs]


class KernelExpansion:
    """Several such functions of common vectors, so that each kernel value is computed once.

    With no kernel, rows are precomputed kernel values, and `vectors` are indices of their columns.
    """

    def __init__(
        self, kernel: Kernel | None, vectors: Rows, terms: Sequence[Term], intercept: np.ndarray
    ):
        self.kernel, self.vectors, self.intercept = kernel, vectors, intercept
        self.terms = [term for term in terms if len(term.coef)]

    @np.errstate(invalid="ignore")
    def sum_terms(self, products: Sequence[np.ndarray], row_count: int) -> np.ndarray:
        """Sum each term's (rows, its outputs) values into (rows, outputs), with no intercept."""
        values = np.zeros((len(self.intercept), row_count))
        for term, product in zip(self.terms, products, strict=True):
            values[term.outputs] += product.T
        return values.T

    def build_coef_table(self) -> np.ndarray:
        """Return the coefficients with shape (vectors, outputs)."""
        table = np.zeros((count_rows(self.vectors), len(self.intercept)))
        for span, coef, outputs in self.terms:
            table[span, outputs] = coef
        return table

    def compute_linear_weights(self) -> Rows:
        """Return Σ coef x with shape (outputs, features), sparse if the vectors are."""
        columns, weights = self._compact_weights
        if columns is None:
            return weights.T
        narrow = sparse.csr_array(weights.T)
        return build_csr(narrow.data, columns[narrow.indices], narrow.indptr, self.vectors.shape[1])

    def multiply_linear_weights(self, X: Rows) -> np.ndarray:
        """Return the (rows, outputs) values under the linear kernel, with no intercept."""
        columns, weights = self._compact_weights
        return to_dense((X if columns is None else select_columns(X, columns)) @ weights)

    @cached_property
    def _compact_weights(self) -> tuple[np.ndarray | None, Rows]:
        """The columns that sparse vectors use, and the (columns, outputs) weights."""
        vectors, output_count = self.vectors, len(self.intercept)
        sums = self.sum_terms([term.coef.sum(axis=0)[None] for term in self.terms], 1)
        sizes = self.sum_terms([abs(term.coef).sum(axis=0)[None] for term in self.terms], 1)
        if self.terms and (abs(sums) <= _ZERO_SUM_RTOL * sizes).all():
            vectors = subtract_offset(vectors, find_offset(vectors))
        if not sparse.issparse(vectors):
            weights = np.zeros((output_count, vectors.shape[1]))
            # An offset magnifies the weights' last digits, so they must not depend on the BLAS.
            convert = np.asarray if vectors is self.vectors else sparse.csr_array
            for span, coef, outputs in self.terms:
                weights[outputs] += convert(coef.T) @ vectors[span]
            return None, weights.T
        columns, vectors = drop_empty_columns(vectors)
        total = sparse.csr_array((output_count, len(columns)))
        for span, coef, outputs in self.terms:
            selection = sparse.eye_array(output_count, format="csr")[:, outputs]
            total += selection @ sparse.csr_array(coef.T) @ vectors[span]
        is_dense = total.nnz >= _MIN_DENSE_FRACTION * np.prod(total.shape)
        return columns, total.T.toarray(order="C") if is_dense else total.T.tocsr()


class FittedModel(NamedTuple):
    """What an estimator tells the functional API about its fit."""

    expansion: KernelExpansion
    """On rows as the user gives them."""
    task: str
    converged: bool
    violation: float
    iteration_count: int
    classes: np.ndarray | None = None
    rule: DecisionRule | None = None
    diagonal_kernel: Kernel | None = None
