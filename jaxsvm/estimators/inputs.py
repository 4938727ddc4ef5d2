"""The forms that X may take: dense, sparse, a kernel matrix, strings, or any objects."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import sparse
from sklearn.utils import assert_all_finite, check_consistent_length
from sklearn.utils.validation import validate_data

from jaxsvm.estimators.validation import check_user_function, validate_kernel
from jaxsvm.kernels.base import Kernel, cast_kernel, has_user_function
from jaxsvm.kernels.derived import Mapped, apply_feature_maps
from jaxsvm.kernels.mercer import check_square, symmetrize_matrix
from jaxsvm.kernels.numeric import HistogramKernel, Linear
from jaxsvm.problem.duplicates import DistinctRows
from jaxsvm.runtime.arrays import split_range, use_default_settings
from jaxsvm.runtime.containers import (
    Rows,
    build_csr,
    canonicalize_sparse,
    count_rows,
    is_matrix,
    is_on_device,
    is_wide_sparse,
    take_rows,
    to_dense,
)
from jaxsvm.runtime.devices import find_backend
from jaxsvm.runtime.memory import require_memory
from jaxsvm.training.planner import MAX_SMO_ROWS

_DTYPES = np.float64, np.float32
# Values in one chunk of predictions, which bounds memory, and the multiple of rows that it has.
_CHUNK_VALUES, _CHUNK_GRAIN = 1 << 23, 4096
# A kernel's feature map may make each row much larger, so it gets at most this many at a time.
_MAX_MAPPED_ROWS = 1 << 13
# scikit-learn's validation takes longer than a prediction on up to this many entries.
_MAX_FAST_PATH_ENTRIES = 1 << 16


class TrainingData(NamedTuple):
    """Validated training data."""

    X: Rows
    """The rows after the kernel's feature maps, or their kernel matrix."""
    y: Any
    original_X: Rows
    kernel: Kernel | None
    """The kernel for X. Until it is resolved, None for a kernel given by name."""
    offset: Rows = None
    """What has been subtracted from each row of X under the linear kernel."""
    has_full_rank: bool = True
    """False if `max_time` left X with fewer features than `rank`."""

    @property
    def row_count(self) -> int:
        return count_rows(self.X)


class WarmStart(NamedTuple):
    """Coefficients to start a fit from."""

    row_count: int
    support: np.ndarray
    coef: Any
    """(outputs, support) Dense or sparse, in the layout of `dual_coef_`."""


def compute_initial_coef(
    start: WarmStart | None, data: TrainingData, distinct: DistinctRows, output_count: int = 1
) -> np.ndarray | None:
    """Return a start's coefficients as (outputs, distinct rows), if its shape matches."""
    if start is None or (start.row_count, start.coef.shape[0]) != (data.row_count, output_count):
        return None
    coef = np.zeros((output_count, data.row_count))
    coef[:, start.support] = to_dense(start.coef)
    return distinct.sum_groups(coef)


def validate_training_data(estimator: Any, X: Any, y: Any, **target_checks: Any) -> TrainingData:
    """Validate X, and y too if the estimator takes one."""
    kernel = validate_kernel(estimator.kernel)
    if estimator.kernel == "precomputed" and sparse.issparse(X):
        raise TypeError("Sparse precomputed kernels are not supported.")
    is_supervised = estimator.__sklearn_tags__().target_tags.required
    on_device = _can_stay_on_device(estimator, kernel or estimator.kernel, X)
    checks = _get_checks(kernel)
    if on_device or (kernel is not None and kernel.should_treat_as_objects(X)):
        if on_device:
            X = validate_data(estimator, X, skip_check_array=True)
        else:
            X = _convert_objects(kernel, X)
        if is_supervised:
            y = validate_data(estimator, y=y, **target_checks)
            check_consistent_length(X, y)
    elif is_supervised:
        X, y = validate_data(estimator, _check_copy_fits(X), y, **checks, **target_checks)
    else:
        X = validate_data(estimator, _check_copy_fits(X), **checks)
    if target_checks.get("y_numeric"):
        # Conversion turns None into NaN only after the check for NaN.
        assert_all_finite(y, input_name="y")
    X = canonicalize_sparse(X)
    if estimator.kernel == "precomputed":
        check_square(X)
        X = symmetrize_matrix(X)
    if kernel is None or on_device:
        return TrainingData(X, y, X, kernel)
    check_user_function(kernel, X)
    kernel, mapped = apply_feature_maps(cast_kernel(kernel, np.float64), X)
    return TrainingData(mapped, y, X, kernel)


def validate_prediction_data(estimator: Any, X: Any) -> Rows:
    """Validate rows against what the estimator was fitted on."""
    kernel = estimator._kernel
    if kernel is not None and not is_matrix(estimator.support_vectors_):
        return _convert_objects(kernel, X)
    if _is_already_valid(estimator, X):
        return X
    with use_default_settings():
        if _can_stay_on_device(estimator, kernel, X) and len(estimator.support_):
            return validate_data(estimator, X, reset=False, skip_check_array=True)
        X = validate_data(estimator, _check_copy_fits(X), reset=False, **_get_checks(kernel))
    return canonicalize_sparse(X)


def _get_checks(kernel: Kernel | None) -> dict[str, Any]:
    """Return the options for validating X. A user's function may understand NaN, as in padding."""
    is_finite = kernel is None or not has_user_function(kernel)
    return {"dtype": _DTYPES, "order": "C", "accept_sparse": "csr", "ensure_all_finite": is_finite}


def _is_already_valid(estimator: Any, X: Any) -> bool:
    """Return whether validation would change nothing."""
    fitted = vars(estimator)
    if (
        type(X) is not np.ndarray
        or "feature_names_in_" in fitted
        or not 0 < X.size <= _MAX_FAST_PATH_ENTRIES
    ):
        return False
    has_layout = X.shape[1:] == (fitted.get("n_features_in_"),) and X.dtype in _DTYPES
    return has_layout and X.flags.c_contiguous and bool(np.isfinite(X).all())


def _can_stay_on_device(estimator: Any, kernel: Any, X: Any) -> bool:
    """Return whether X is valid, and on a device that can do all that the kernel needs."""
    if not is_on_device(X) or X.ndim != 2 or len(X) <= MAX_SMO_ROWS or not X.is_fully_addressable:
        return False
    if isinstance(kernel, Kernel):
        has_map = any(isinstance(part, Mapped | HistogramKernel) for part in kernel.walk())
        is_compiled = not (isinstance(kernel, Linear) or has_map or has_user_function(kernel))
    else:
        is_compiled = kernel not in (None, "linear", "precomputed")
    is_compiled &= estimator.rank is None and estimator.solver != "smo"
    is_compiled &= not is_wide_sparse(getattr(estimator, "support_vectors_", None))
    if not is_compiled or find_backend(estimator.device).is_host:
        return False
    return X.dtype == np.float32 and X.size > 0 and bool(jnp.isfinite(X).all())


def _check_copy_fits(X: Any) -> Any:
    """Refuse an array, such as a memory map of bytes, whose copy as floats would not fit."""
    if isinstance(X, np.ndarray) and not (X.dtype in _DTYPES and X.flags.c_contiguous):
        require_memory(8 * X.size, "X is not float32 or float64 in C order, so its copy")
    return X


def split_prediction_rows(X: Rows, output_count: int, is_mapped: bool) -> Iterator[Rows]:
    """Split rows so that their features and outputs take bounded memory."""
    size, count = max(_CHUNK_VALUES // max(output_count, 1), 1), count_rows(X)
    size = size // _CHUNK_GRAIN * _CHUNK_GRAIN or size
    size = min(size, _MAX_MAPPED_ROWS) if is_mapped else size
    if count <= size:
        return iter([X])
    return (
        X[part] if is_matrix(X) or is_on_device(X) else take_rows(X, np.r_[part])
        for part in split_range(count, 1, size)
    )


def pad_columns(X: Rows, width: int) -> Rows:
    """Add zero columns to a matrix, up to a width."""
    if X.shape[1] >= width:
        return X
    X = sparse.csr_array(X)
    return build_csr(X.data, X.indices, X.indptr, width)


def _convert_objects(kernel: Any, X: Any) -> Rows:
    X = kernel.convert_rows(X)
    if not count_rows(X):
        raise ValueError("X has no rows; a minimum of 1 is required.")
    return X
