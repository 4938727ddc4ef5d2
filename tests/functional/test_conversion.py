"""Converting fitted estimators to functional models, and exporting them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsvm import SVC, SVCCV, SVDD, SVR, NuSVC, NuSVR
from jaxsvm.functional import from_estimator
from samples import compute_outputs, make_blobs

X_test = make_blobs(9, 3, seed=1)[0]


@pytest.fixture(autouse=True)
def enable_x64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize(
    "estimator",
    [SVC(), SVC(multiclass="ovr"), NuSVC(kernel="poly"), NuSVR(), SVR(epsilon=99), SVDD()],
    ids=repr,
)
@pytest.mark.parametrize("class_count", [2, 4])
def test_an_estimator_converts_and_exports(estimator, class_count):
    A, y = make_blobs(80, 3, class_count, separation=1)
    model = from_estimator(estimator.fit(A, 3 * y + 1))
    assert_allclose(model.decision_function(X_test), compute_outputs(estimator, X_test), atol=1e-9)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), np.float64)
    exported = jax.export.deserialize(jax.export.export(jax.jit(model.predict))(rows).serialize())
    assert_allclose(exported.call(X_test), estimator.predict(X_test), atol=1e-9)


def test_a_search_converts_and_predicts_in_tiles():
    A, y = make_blobs(600, 3, separation=0.2)
    search = SVCCV(Cs=[1], gammas=[1], cv=2).fit(A, np.array(["no", "yes"])[y])
    rows = make_blobs(40_000, 3, seed=1)[0]
    assert_array_equal(search.classes_[from_estimator(search).predict(rows)], search.predict(rows))
