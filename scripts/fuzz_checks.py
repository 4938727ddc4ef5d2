"""The fuzzer's checks of one case. They use jaxsvm's public names only."""

import pickle
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold

import fuzz_oracle as oracle
import jaxsvm
from fuzz_cases import Case
from jaxsvm import functional, kernels

# A converged model's true violation may be this multiple of `tol`.
MAX_VIOLATION_FACTOR = 1.1
# Values may differ by this fraction of the sum of their terms' magnitudes (float64 rounding).
RELATIVE_ROUNDING = 1e-11
# Two fits that are both within `tol` may differ by this much, relative to the scale of `tol`.
MAX_FIT_DIFFERENCE = 0.05
EMPTY_COLUMN_COUNT = 100_000
# A ValueError with one of these messages is the correct result for some data.
EXPECTED_ERROR_MESSAGES = (
    "nu is infeasible",
    "margin is zero",
    "kernel overflows",
    "is indefinite",
)


class NotConvergedError(Exception):
    """The model reports that it did not converge, so the remaining checks do not apply."""


def check_case(case: Case) -> tuple[str, list[str]]:
    """Return "passed", "rejected", "unconverged" or "failed", and the failures."""
    check = {"estimator": check_estimator, "search": check_search, "functional": check_functional}
    failures: list[str] = []
    outcome = "passed"
    try:
        with warnings.catch_warnings(action="error"):
            warnings.filterwarnings("ignore", category=ConvergenceWarning)
            warnings.filterwarnings("ignore", module="sklearn")
            # scikit-learn attributes this warning about tiny classes to its caller.
            warnings.filterwarnings("ignore", "The number of unique classes is greater")
            failures.extend(check[case.check](case))
    except NotConvergedError:
        outcome = "unconverged"
    except Exception as error:
        outcome = "rejected"
        if not (
            isinstance(error, ValueError)
            and any(text in str(error) for text in EXPECTED_ERROR_MESSAGES)
        ):
            failures.append(f"raised {error!r:.300}")
    return "failed" if failures else outcome, failures


def build_kernel(case: Case) -> Any:
    """Return the kernel as an object or a function."""
    gamma, coef0 = case.parameters["gamma"], case.parameters.get("coef0", 0.0)
    return {
        "rbf": kernels.RBF(gamma),
        "linear": kernels.Linear(),
        "poly": kernels.Polynomial(case.parameters.get("degree", 3), gamma, coef0),
        "laplacian": kernels.Laplacian(gamma),
        "sum": kernels.RBF(gamma) + oracle.LAPLACIAN_WEIGHT * kernels.Laplacian(gamma),
        "tanimoto": kernels.Tanimoto(),
        "jax_function": lambda a, b: 1 / (1 + gamma * jnp.sum((a - b) ** 2)),
        "numpy_function": lambda A, B: 1 / (1 + gamma * cdist(A, B, "sqeuclidean")),
    }[case.kernel]


def build_estimator(case: Case) -> Any:
    is_named = case.kernel in ("rbf", "linear", "poly", "laplacian", "sigmoid", "precomputed")
    options = {"decision_function_shape": "ovo"} if case.is_classifier else {}
    kernel = case.kernel if is_named else build_kernel(case)
    return getattr(jaxsvm, case.estimator)(kernel=kernel, **case.parameters, **options)


def convert_rows(case: Case, X: np.ndarray) -> Any:
    """Convert rows to the case's storage format."""
    if case.kernel == "precomputed":
        return oracle.compute_kernel(case, X, case.X)
    if case.storage == "wide_sparse":
        return sparse.hstack(
            [sparse.csr_array(X), sparse.csr_array((len(X), EMPTY_COLUMN_COUNT))], "csr"
        )
    return (
        sparse.csr_array(X)
        if case.storage == "sparse"
        else X.astype(case.storage.replace("dense", "float64"))
    )


def get_decision_values(model: Any, X: Any) -> np.ndarray:
    """Return a model's decision values, with shape (rows, functions)."""
    values = np.asarray(getattr(model, "decision_function", model.predict)(X), float)
    return values.reshape(len(values), -1)


def check_estimator(case: Case) -> Iterator[str]:
    model = build_estimator(case).fit(convert_rows(case, case.X), case.y, case.weights)
    # Training rows lie on the boundary, and large batches exercise compiled prediction.
    rows = np.concatenate([case.X_test, case.X[:2000]])
    X, tolerance = convert_rows(case, rows), model.tol * oracle.compute_tol_scale(case)
    values, labels = get_decision_values(model, X), model.predict(X)
    magnitudes = abs(values)
    if model.rank is None:
        yield from check_certificate(case, model)
        expected, magnitudes = oracle.compute_decision_values(case, model, rows)
        # `radius_` is clipped at zero, so a zero radius does not determine the offset.
        if case.estimator != "SVDD" or model.radius_:
            yield from compare_arrays(
                "decision values", values, expected, tolerance + RELATIVE_ROUNDING * magnitudes
            )
    tolerances = tolerance + RELATIVE_ROUNDING * magnitudes
    yield from compare_arrays(
        "values of one row", get_decision_values(model, X[:1]), values[:1], 2 * tolerances[:1]
    )
    yield from check_labels(
        case, model, X, values, labels, (abs(values) > RELATIVE_ROUNDING * magnitudes).all(axis=1)
    )
    for name, copy in iterate_copies(case, model):
        yield from compare_arrays(
            f"values of the {name} copy", get_decision_values(copy, X), values, 1e-3 * tolerances
        )
        yield from compare_arrays(
            f"predictions of the {name} copy",
            copy.predict(X),
            labels,
            1e-3 * tolerances.min(axis=1),
        )
    if (
        case.storage == "dense"
        and case.kernel not in ("precomputed", "numpy_function")
        and case.seed[1] % 3 == 0
    ):
        converted = get_decision_values(functional.from_estimator(model), rows[:500])
        yield from compare_arrays(
            "converted values", converted, values[:500], (2 * tolerances + 1e-6 * abs(values))[:500]
        )
    if not model.converged_:
        raise NotConvergedError


def format_violation_failure(reported: float, actual: float) -> str:
    return f"converged at violation {reported:.3g}, but the true violation is {actual:.3g}"


def check_certificate(case: Case, model: Any) -> Iterator[str]:
    class_weights = (
        model.class_weight_[model.classes_.searchsorted(case.y)] if case.is_classifier else 1
    )
    functions = oracle.iterate_decision_functions(case, model)
    true_violation = max(
        oracle.compute_violation(case, function, class_weights) for function in functions
    )
    # The true violation may exceed neither `tol` nor the reported violation, up to a margin.
    limit = min(model.tol, model.kkt_violation_) + (MAX_VIOLATION_FACTOR - 1) * model.tol
    if model.converged_ and not true_violation <= limit:
        yield format_violation_failure(model.kkt_violation_, true_violation)


def check_labels(
    case: Case, model: Any, X: Any, values: np.ndarray, labels: np.ndarray, is_unambiguous: Any
) -> Iterator[str]:
    """Compare `predict` with the decision values, except where rounding could flip their signs."""
    if case.estimator.endswith("SVR"):
        return
    if not case.is_classifier:
        expected = np.where(values[:, 0] >= 0, 1, -1)
    elif model.probability:
        expected = model.classes_[(model.predict_proba(X) * model.class_weight_).argmax(axis=1)]
    elif values.shape[1] == 1:
        expected = model.classes_[1 * (values[:, 0] >= 0)]
    else:
        if model.multiclass == "ovo":
            one_hot = np.eye(len(model.classes_))
            first, second = np.triu_indices(len(one_hot), 1)
            values = (values > 0) @ one_hot[first] + (values < 0) @ one_hot[second]
        expected = model.classes_[np.where(model.n_support_ > 0, values, -np.inf).argmax(axis=1)]
    yield from compare_arrays(
        "predict and decision_function", labels[is_unambiguous], expected[is_unambiguous], 0
    )


def iterate_copies(case: Case, model: Any) -> Iterator[tuple[str, Any]]:
    if case.kernel.endswith("function"):
        return
    yield "pickled", pickle.loads(pickle.dumps(model))
    with tempfile.TemporaryDirectory() as directory:
        jaxsvm.save(model, Path(directory, "model"))
        yield "saved", jaxsvm.load(Path(directory, "model"))


def score_decision_values(model: Any, X: Any, y: np.ndarray, sample_weight: Any = None) -> float:
    """Score by a continuous function of the values, which is stable under near ties."""
    values = get_decision_values(model, X)
    return float(np.average(np.tanh(values).mean(axis=1), weights=sample_weight))


def check_search(case: Case) -> Iterator[str]:
    estimator, X = build_estimator(case), convert_rows(case, case.X)
    Cs, splitter = [estimator.C / 10, estimator.C], StratifiedKFold if case.is_classifier else KFold
    options = {"cv": splitter(3), "scoring": score_decision_values, "refit": False}
    search = getattr(jaxsvm, f"{case.estimator}CV")(Cs=Cs, **options)
    shared_names = search.get_params().keys() - {"C", "gamma", "epsilon"}
    search.set_params(
        **{
            name: value
            for name, value in estimator.get_params(deep=False).items()
            if name in shared_names
        }
    )
    search.gammas = (
        [estimator.gamma] if case.kernel in ("rbf", "poly", "laplacian", "sigmoid") else None
    )
    if not case.is_classifier:
        search.epsilons = [estimator.epsilon]
    fit_parameters = {} if case.weights is None else {"sample_weight": case.weights}
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", ConvergenceWarning)
        actual = search.fit(X, case.y, **fit_parameters).cv_results_
        reference = GridSearchCV(estimator, {"C": Cs}, error_score="raise", **options)
        expected = reference.fit(X, case.y, **fit_parameters).cv_results_
    # An indefinite kernel has many stationary points.
    if caught_warnings or case.kernel == "sigmoid":
        raise NotConvergedError
    for name in (f"split{index}_test_score" for index in range(3)):
        yield from compare_arrays(name, actual[name], expected[name], 10 * max(estimator.tol, 1e-3))


def check_functional(case: Case) -> Iterator[str]:
    parameters = {name: case.parameters[name] for name in ("C", "nu") if name in case.parameters}
    fit = {"SVC": functional.fit_svc, "SVR": functional.fit_svr}.get(case.estimator)
    targets = 2.0 * case.y - 1 if case.is_classifier else case.y
    arguments = (case.X, targets) if fit else (case.X,)
    model = (fit or functional.fit_one_class)(
        build_kernel(case), *arguments, sample_weight=case.weights, **parameters
    )
    if not model.converged:
        raise NotConvergedError
    function = oracle.DecisionFunction(
        np.arange(len(case.X)), np.asarray(model.coef, float), 0, targets
    )
    true_violation = oracle.compute_violation(case, function)
    if not true_violation <= MAX_VIOLATION_FACTOR * 1e-3:
        yield format_violation_failure(float(model.violation), true_violation)
    estimator = build_estimator(case).fit(case.X, case.y, case.weights)
    expected, tol_scale = get_decision_values(estimator, case.X), oracle.compute_tol_scale(case)
    tolerance = MAX_FIT_DIFFERENCE * (tol_scale + abs(expected))
    yield from compare_arrays(
        "functional values", get_decision_values(model, case.X), expected, tolerance
    )


def compare_arrays(
    name: str, actual: np.ndarray, expected: np.ndarray, tolerance: Any
) -> Iterator[str]:
    differences = abs(np.asarray(actual, float) - expected)
    if len(mismatches := differences[~(differences <= tolerance)]):
        counts = f"{len(mismatches)} of {differences.size}"
        yield f"{name}: {counts} differ, by up to {mismatches.max():.3g}"
