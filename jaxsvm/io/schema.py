"""The fitted state in a model file: its keys, and the consistency of its arrays.

The keys are the file format. They stay the same when an estimator's attribute is renamed.
"""

from typing import Any

import numpy as np
from scipy import sparse

from jaxsvm.estimators.base import BaseSVM
from jaxsvm.estimators.classifiers import SVC, BaseSVC, NuSVC
from jaxsvm.estimators.clustering import SupportVectorClustering
from jaxsvm.estimators.novelty import SVDD, OneClassSVM
from jaxsvm.estimators.regressors import SVR, NuSVR
from jaxsvm.model_selection.kernel_learner import KernelLearner
from jaxsvm.model_selection.search import SVCCV, SVRCV
from jaxsvm.runtime.containers import count_rows, is_matrix


def _define_keys(required: str, optional: str = "") -> dict[str, bool]:
    """Map each whitespace-separated key to whether it is required."""
    return dict.fromkeys(required.split(), True) | dict.fromkeys(optional.split(), False)


_INPUT = _define_keys("", optional="n_features_in_ feature_names_in_")
# A model loaded from LIBSVM's format has no record of its fit, and version 1 has no `_history`.
_SVM = _INPUT | _define_keys(
    "_kernel _tolerable_error gamma_ dual_coef_ intercept_ n_support_ support_ support_vectors_",
    optional="_first_feature_index _history shape_fit_ solver_ n_iter_ converged_ fit_status_ "
    "kkt_violation_ duality_gap_ margin_",
)
_CLASSIFIER = _SVM | _define_keys(
    "_precedence _prediction_weights _zero_values classes_ scheme_ probA_ probB_",
    optional="class_weight_",
)
# `refit` and `scoring` determine which of the optional attributes a search has.
_SEARCH = _INPUT | _define_keys(
    "cv_results_ n_splits_", optional="best_estimator_ best_index_ best_params_ best_score_"
)
SCHEMAS: dict[type, dict[str, bool]] = {
    **dict.fromkeys((SVC, NuSVC), _CLASSIFIER),
    **dict.fromkeys((SVR, NuSVR), _SVM),
    **dict.fromkeys((SVCCV, SVRCV), _SEARCH),
    OneClassSVM: _SVM | _define_keys("offset_"),
    SVDD: _SVM | _define_keys("_uses_exact_diagonal offset_ radius_"),
    SupportVectorClustering: _INPUT | _define_keys("labels_ n_clusters_ n_iter_ sphere_"),
    KernelLearner: _INPUT | _define_keys("C_ kernel_ loss_curve_ best_estimator_"),
}
"""For each estimator class, the keys in the file and whether each is required."""
# The estimator's attribute for each key, where the two differ.
_ATTRIBUTES = {
    "_tolerable_error": "_prediction_tol",
    "_precedence": "_tie_order",
    "_zero_values": "_zero_signs",
}


def get_fitted_state(model: Any) -> dict[str, Any]:
    """Return the attributes in the schema of `model`, by file key; empty if it is unfitted."""
    names = {key: _ATTRIBUTES.get(key, key) for key in SCHEMAS[type(model)]}
    return {key: vars(model)[name] for key, name in names.items() if name in vars(model)}


def restore_fitted_state(model: Any, state: dict[str, Any], version: int) -> None:
    """Validate the `state` from a file of format `version`, and set it on `model`."""
    schema = SCHEMAS[type(model)]
    if version < 3:
        # With these defaults, a model predicts as it did in the release that saved it.
        defaults = {
            "_prediction_weights": np.ones(len(state.get("classes_", ()))),
            "_zero_values": np.zeros(1),
            "_uses_exact_diagonal": False,
        }
        state = {key: value for key, value in defaults.items() if key in schema} | state
    # Earlier releases also saved any attribute of the user's whose name ends in an underscore.
    if unknown := sorted(k for k in state.keys() - schema if k[:1] == "_" or k[-1:] != "_"):
        raise ValueError(f"{type(model).__name__} has the unknown keys {unknown}")
    if missing := [key for key, is_required in schema.items() if is_required and key not in state]:
        raise ValueError(f"{type(model).__name__} lacks the required keys {missing}")
    vars(model).update({_ATTRIBUTES.get(key, key): value for key, value in state.items()})
    if isinstance(model, BaseSVM):
        _check_arrays(model, state)
        model._reset_predictor()


def _check_arrays(model: Any, state: dict[str, Any]) -> None:
    """Raise a ValueError that names the first array with an invalid shape or value."""
    count, outputs, problems = len(model.support_), 1, 1
    shapes: dict[str, list[tuple[int, ...]]] = {"n_support_": [(1,)], "support_": [(count,)]}
    if isinstance(model, BaseSVC):
        classes, has_pairs = len(model.classes_), model.scheme_ in ("binary", "ovo")
        outputs = classes - has_pairs
        problems = classes * (classes - 1) // 2 if has_pairs else classes
        shapes |= {k: [(classes,)] for k in ("n_support_", "_precedence", "_prediction_weights")}
        shapes |= {"probA_": [(0,), (problems,)], "probB_": [model.probA_.shape]}
        shapes["_zero_values"] = [(1,), (problems,)]
    shapes |= {"dual_coef_": [(outputs, count)], "intercept_": [(problems,)]}
    vectors = model.support_vectors_
    if model._kernel is not None and is_matrix(vectors):
        shapes["support_vectors_"] = [(count, state.get("n_features_in_", vectors.shape[1]))]
    elif model._kernel is not None and count_rows(vectors) != count:
        raise ValueError(f"support_vectors_ has {count_rows(vectors)} rows; expected {count}")
    for key, allowed in shapes.items():
        if state[key].shape not in allowed:
            raise ValueError(f"{key} has shape {state[key].shape}; expected {allowed[-1]}")
    is_partition = state.get("scheme_") != "multilabel"
    if (is_partition and model.n_support_.sum() != count) or model.n_support_.min() < 0:
        raise ValueError(f"n_support_ is {model.n_support_}, but there are {count} support vectors")
    row_count = state.get("shape_fit_", (np.inf,))[0]
    if not ((model.support_ >= 0) & (model.support_ < row_count)).all():
        raise ValueError(f"support_ has an index outside [0, {row_count})")
    coef = model.dual_coef_.data if sparse.issparse(model.dual_coef_) else model.dual_coef_
    if not np.isfinite(coef).all() or np.isnan(model.intercept_).any():
        raise ValueError("dual_coef_ or intercept_ is not finite")
