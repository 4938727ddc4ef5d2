"""Evaluating a `KernelExpansion` on host or device rows, each row as accurately as it needs."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias, cast

import numpy as np
from scipy import sparse

from jaxsvm.gram.host import HostGram, WeightedColumns, is_distant
from jaxsvm.gram.points import make_points
from jaxsvm.kernels.base import Kernel, has_user_function
from jaxsvm.kernels.numeric import Linear
from jaxsvm.kernels.rounding import bound_product_error, compute_error_norm
from jaxsvm.kernels.tracing import Traced
from jaxsvm.problem.duplicates import merge_duplicates
from jaxsvm.problem.expansion import KernelExpansion
from jaxsvm.runtime.containers import Rows, count_rows, is_matrix, is_on_device, take_rows, to_dense
from jaxsvm.runtime.devices import Backend, can_run_jax, find_backend, get_host_backend
from jaxsvm.training.job import DataTraits
from jaxsvm.training.plan import SMALL_PROBLEM_SIZE, Evaluation
from jaxsvm.training.planner import plan_prediction
from jaxsvm.training.trainer import GRAM_TYPES, describe_data

FindUnambiguous: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Marks the rows whose result is the same for all (rows, outputs) values within their errors."""

# Float32 is tried first only if it may be accurate enough for over this fraction of the rows.
_MIN_FLOAT32_FRACTION = 0.5


class Predictor:
    """Keeps an expansion's vectors gathered, for each way in which it has been evaluated.

    `tol` is how far values may be from their float64 ones.
    """

    def __init__(self, expansion: KernelExpansion, device: Any, tol: float):
        self.expansion, self._device, self._tol = expansion, device, tol
        self._grams: dict[tuple[Evaluation, Backend, type], HostGram] = {}

    @np.errstate(over="ignore", invalid="ignore")
    def compute_values(
        self, X: Rows, find_unambiguous: FindUnambiguous | None = None
    ) -> np.ndarray:
        """Return (rows, outputs) values; with `find_unambiguous`, only as accurate as it needs."""
        expansion, row_count = self.expansion, count_rows(X)
        if not expansion.terms:
            values = expansion.sum_terms([], row_count)
        elif expansion.kernel is None:
            if X.shape[1] <= expansion.vectors.max():
                raise ValueError(f"X has {X.shape[1]} columns, too few for this model's kernel.")
            products = [X[:, expansion.vectors[term.span]] @ term.coef for term in expansion.terms]
            values = expansion.sum_terms(products, row_count)
        elif type(expansion.kernel) is Linear:
            values = expansion.multiply_linear_weights(X)
        else:
            values = self._evaluate_kernel(expansion.kernel, X, find_unambiguous)
        if not np.isfinite(values).all():
            raise OverflowError
        return values + expansion.intercept

    def _evaluate_kernel(
        self, kernel: Kernel, X: Rows, find_unambiguous: FindUnambiguous | None
    ) -> np.ndarray:
        """Compute every row, and recompute those whose error matters at the next accuracy."""
        vectors, tol = self.expansion.vectors, np.inf if find_unambiguous else self._tol
        if has_user_function(kernel) and is_matrix(vectors):
            # A user's function gets the kind of matrix that it was fitted on.
            X = type(vectors)(X) if sparse.issparse(vectors) else to_dense(X)
        gram, rows = self._choose_gram(kernel, X, tol), np.arange(count_rows(X))
        values = np.empty((0, 0))
        while True:
            queries = gram.points.replace_data(X)
            if not gram.backend.is_float64:
                factors = queries.compute_error_factors(gram.kernel).select(np.s_[:, None])
                worst = bound_product_error(factors, self._error_norms.max(), 0, gram.roundoff)
                if (worst <= tol).mean() <= _MIN_FLOAT32_FRACTION:
                    gram = cast(HostGram, gram.refined)
                    continue
            products = gram.multiply_columns(queries, np.arange(len(queries)), self._columns)
            sums = self.expansion.sum_terms(products, len(queries))
            if len(sums) == len(values) or not len(values):
                values = sums
            else:
                values[rows] = sums
            if gram.refined is None:
                return values
            if gram.backend.is_float64:
                is_accurate = ~is_distant(queries.compute_error_factors(gram.kernel))
            else:
                errors = bound_product_error(factors, self._error_norms, sums, gram.roundoff)
                find = find_unambiguous or self._find_accurate_rows
                is_accurate = find(sums + self.expansion.intercept, errors)
                is_accurate &= np.isfinite(sums).all(axis=1)
            if not len(pending := np.flatnonzero(~is_accurate)):
                return values
            X, rows, gram = take_rows(X, pending), rows[pending], gram.refined

    def _find_accurate_rows(self, values: np.ndarray, errors: np.ndarray) -> np.ndarray:
        # The signs must be right too, so that they agree with `predict`.
        return ((errors <= self._tol) & ((abs(values) > errors) | (errors == 0))).all(axis=1)

    def _choose_gram(self, kernel: Kernel, X: Rows, tol: float) -> HostGram:
        evaluation, backend = Evaluation.HOST, self._host_backend
        if can_run_jax():
            arguments = len(self.expansion.terms), count_rows(X), is_on_device(X)
            evaluation, uses_float32 = plan_prediction(
                self._traits, *arguments, self._backend.is_host
            )
            if evaluation is not Evaluation.HOST:
                backend = self._backend if uses_float32 and tol else self._backend.to_float64()
        elif isinstance(kernel, Traced):
            kernel = kernel.source
        if (key := (evaluation, backend, type(kernel))) not in self._grams:
            vectors = self.expansion.vectors
            points = make_points(kernel, vectors, np.arange(count_rows(vectors)), backend)
            self._grams[key] = GRAM_TYPES[evaluation](kernel, points)
        return self._grams[key]

    @cached_property
    def _backend(self) -> Backend:
        return find_backend(self._device)

    @cached_property
    def _host_backend(self) -> Backend:
        return get_host_backend(np.float64)

    @cached_property
    def _traits(self) -> DataTraits:
        vectors = self.expansion.vectors
        return describe_data(self.expansion.kernel, vectors, np.arange(count_rows(vectors)))

    @cached_property
    def _columns(self) -> WeightedColumns:
        """Each term's vectors and coefficients, with those of identical vectors added up."""
        vectors, groups = self.expansion.vectors, []
        for span, coef, outputs in self.expansion.terms:
            columns = np.arange(span.start, span.stop)
            if is_matrix(vectors) and len(coef) > SMALL_PROBLEM_SIZE:
                distinct = merge_duplicates(vectors[span], np.zeros(len(coef)), np.ones(len(coef)))
                columns, coef = columns[distinct.rows], distinct.sum_groups(coef.T).T
            groups.append((columns, coef[:, 0] if len(outputs) == 1 else coef))
        return WeightedColumns(groups)

    @cached_property
    def _error_norms(self) -> np.ndarray:
        """For each output, the error norm of its coefficients times their vectors' magnitudes."""
        gram = next(each for each in list(self._grams.values()) if not each.backend.is_float64)
        magnitude = np.asarray(gram.error_factors.magnitude)
        norms = [
            compute_error_norm(magnitude[columns], coef.T).reshape(1, -1) ** 2
            for columns, coef in self._columns.groups
        ]
        return self.expansion.sum_terms(norms, 1)[0] ** 0.5
