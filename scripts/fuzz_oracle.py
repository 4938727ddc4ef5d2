"""The fuzzer's oracle: float64 kernels from differences, and optimality from public attributes."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse
from scipy.spatial.distance import cdist

from fuzz_cases import Case
from optimality import compute_box_violation, compute_kernel_product

# The second term of the kernel "sum" is this multiple of a Laplacian kernel.
LAPLACIAN_WEIGHT = 0.5


class DecisionFunction(NamedTuple):
    """The function Σ beta k(x, row) + intercept, over the rows of one binary problem."""

    rows: np.ndarray
    beta: np.ndarray
    intercept: float
    signs: np.ndarray


def compute_kernel(case: Case, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """Compute the case's kernel matrix."""
    gamma, coef0 = case.parameters["gamma"], case.parameters.get("coef0", 0)
    match case.kernel:
        case "linear":
            return A @ B.T
        case "poly":
            return (gamma * (A @ B.T) + coef0) ** case.parameters["degree"]
        case "sigmoid":
            return np.tanh(gamma * (A @ B.T))
        case "laplacian":
            return np.exp(-gamma * cdist(A, B, "cityblock"))
        case "tanimoto":
            union = cdist(A, B, "sqeuclidean") + A @ B.T
            return np.divide(A @ B.T, union, out=np.ones(union.shape), where=union != 0)
    distances = gamma * cdist(A, B, "sqeuclidean")
    if case.kernel.endswith("function"):
        return 1 / (1 + distances)
    if case.kernel == "sum":
        return np.exp(-distances) + LAPLACIAN_WEIGHT * np.exp(-gamma * cdist(A, B, "cityblock"))
    return np.exp(-distances)


def compute_diagonal(case: Case, X: np.ndarray) -> np.ndarray:
    """Compute k(x, x) for each row."""
    chunks = np.array_split(X, -(-len(X) // 64))
    return np.concatenate([compute_kernel(case, chunk, chunk).diagonal() for chunk in chunks])


def get_origin(case: Case) -> np.ndarray:
    """Return the origin to subtract from rows: nonzero only for a shift-invariant linear model."""
    is_invariant = case.kernel == "linear" and case.estimator != "OneClassSVM"
    return np.median(case.X, axis=0) * is_invariant


def get_weights(case: Case) -> np.ndarray:
    return np.ones(len(case.X)) if case.weights is None else case.weights


def iterate_decision_functions(case: Case, model: Any) -> Iterator[DecisionFunction]:
    """Extract each decision function from scikit-learn's layout of `dual_coef_`."""
    dual_coef = model.dual_coef_.toarray() if issparse(model.dual_coef_) else model.dual_coef_
    coef, rows = np.zeros((len(dual_coef), len(case.X))), np.arange(len(case.X))
    coef[:, model.support_] = dual_coef
    if not case.is_classifier:
        yield DecisionFunction(rows, coef[0], model.intercept_[0], np.ones(len(rows)))
        return
    class_indices, class_count = model.classes_.searchsorted(case.y), len(model.classes_)
    if class_count == 2 or model.multiclass == "ovr":
        labels = range(class_count)[-len(coef) :]
        for label, beta, intercept in zip(labels, coef, model.intercept_, strict=True):
            yield DecisionFunction(
                rows, beta, intercept, np.where(class_indices == label, 1.0, -1.0)
            )
        return
    pairs = combinations(range(class_count), 2)
    for (first, second), intercept in zip(pairs, model.intercept_, strict=True):
        pair_rows = rows[(class_indices == first) | (class_indices == second)]
        is_first_class = class_indices[pair_rows] == first
        beta = np.where(is_first_class, coef[second - 1, pair_rows], coef[first, pair_rows])
        yield DecisionFunction(pair_rows, beta, intercept, np.where(is_first_class, 1.0, -1.0))


def compute_tol_scale(case: Case) -> float:
    """Return the documented scale of `tol`, or an upper bound where jaxsvm uses a subsample."""
    weights = get_weights(case)
    if case.is_classifier:
        return 1.0
    if not case.estimator.endswith("SVR"):
        scale = min(abs(compute_diagonal(case, case.X)).max(), 1) if case.kernel != "sigmoid" else 1
        return min(case.parameters["nu"] * weights.sum(), 1) * scale

    def compute_median(values: np.ndarray) -> float:
        return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))

    return 1.48 * compute_median(abs(case.y - compute_median(case.y))) or 1.0


def compute_violation(case: Case, function: DecisionFunction, class_weights: Any = 1.0) -> float:
    """Return the KKT violation divided by the scale of `tol`; infinity if it is infeasible."""
    rows, beta, _, signs = function
    X, weights = case.X[rows] - get_origin(case), (get_weights(case) * class_weights)[rows]
    nu, C, tol_scale = case.parameters.get("nu"), case.parameters.get("C"), compute_tol_scale(case)
    expected_sum = nu * weights.sum() if nu and not case.estimator.startswith("Nu") else 0
    beta = beta * expected_sum if case.estimator == "SVDD" else beta
    if abs(beta.sum() - expected_sum) > 1e-5 * abs(beta).sum():
        return np.inf
    product = compute_kernel_product(lambda A, B: compute_kernel(case, A, B), X, beta)
    if expected_sum:
        linear_term = (
            -expected_sum / 2 * compute_diagonal(case, X) if case.estimator == "SVDD" else 0
        )
        return compute_box_violation(product + linear_term, beta, 0 * weights, weights) / tol_scale
    if not case.is_classifier:
        epsilon, upper_bounds, residuals = 0 if nu else 0.1, C * weights, product - case.y
        positive_part = residuals + epsilon, np.maximum(beta, 0), 0 * upper_bounds, upper_bounds
        negative_part = residuals - epsilon, np.minimum(beta, 0), -upper_bounds, 0 * upper_bounds
        problems = (
            [positive_part, negative_part]
            if nu
            else [np.concatenate([positive_part, negative_part], axis=1)]
        )
        return max(compute_box_violation(*problem) for problem in problems) / tol_scale
    if not beta.any() and (nu or len(set(signs[weights > 0])) < 2):
        # The class pair has a zero margin, or one of its classes has zero weight.
        return 0.0
    upper_bounds = (abs(beta).sum() / (nu * weights.sum()) if nu else C) * weights
    if case.parameters.get("loss") == "squared_hinge":
        product += np.divide(
            beta, 2 * upper_bounds, out=np.zeros(len(beta)), where=upper_bounds > 0
        )
        upper_bounds = np.where(upper_bounds > 0, np.inf, 0)
    problem = np.stack(
        [
            product - signs,
            beta,
            np.minimum(signs * upper_bounds, 0),
            np.maximum(signs * upper_bounds, 0),
        ]
    )
    groups = (signs > 0, signs < 0) if nu else (signs != 0,)
    return max(compute_box_violation(*problem[:, group]) for group in groups)


def compute_decision_values(case: Case, model: Any, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (rows, functions) decision values, and the sums of their terms' magnitudes."""
    if case.kernel == "linear" and case.estimator != "SVDD":
        weights = model.coef_.toarray() if issparse(model.coef_) else model.coef_
        weights = weights[:, : X.shape[1]].T
        return X @ weights + model.intercept_, abs(X) @ abs(weights) + abs(model.intercept_)
    origin, functions = get_origin(case), list(iterate_decision_functions(case, model))
    coef = np.zeros((len(case.X), len(functions)))
    for column, function in enumerate(functions):
        coef[function.rows, column] = function.beta
    is_support = coef.any(axis=1)
    K = (
        compute_kernel(case, X - origin, case.X[is_support] - origin)
        if is_support.any()
        else np.zeros((len(X), 0))
    )
    values, magnitudes = K @ coef[is_support], abs(K) @ abs(coef[is_support])
    if case.estimator != "SVDD":
        return values + model.intercept_, magnitudes + abs(model.intercept_)
    vectors, diagonal = case.X[is_support] - origin, compute_diagonal(case, X - origin)[:, None]
    beta = coef[is_support, 0]
    centre_squared_norm = beta @ compute_kernel_product(
        lambda A, B: compute_kernel(case, A, B), vectors, beta
    )
    return model.radius_**2 - (diagonal - 2 * values + centre_squared_norm), 2 * magnitudes + abs(
        diagonal
    ) + abs(centre_squared_norm)
