"""The independent optimality check, the data loaders and the API reference generator."""

import numpy as np
import pytest
import sklearn.svm
from scipy.sparse import csr_matrix
from sklearn.datasets import make_blobs

import api_reference
import public_data
from optimality import compute_kkt_violation


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("convert_rows", [np.asarray, csr_matrix])
def test_the_kkt_violation_detects_suboptimal_and_infeasible_models(kernel, convert_rows):
    X, y = make_blobs(150, 3, cluster_std=1, center_box=(-2, 2), random_state=0)
    model = sklearn.svm.SVC(kernel=kernel, gamma=0.5).fit(X, y)
    assert compute_kkt_violation(model, convert_rows(X), y) < 2e-3
    model.dual_coef_ *= 0.99
    assert compute_kkt_violation(model, convert_rows(X), y) > 1e-2
    model.dual_coef_[0, 0] += 0.5
    assert compute_kkt_violation(model, convert_rows(X), y) == np.inf


def test_downloaded_rows_are_split_without_overlap(monkeypatch):
    rows = csr_matrix(np.arange(48842.0)[:, None])
    labels = np.array(["-1", "1"])[np.arange(48842) % 2]
    monkeypatch.setattr(public_data, "fetch_openml", lambda *_, **__: (rows, labels))
    data = public_data.load_dataset("a9a", None)
    assert (len(data.X), len(data.X_test)) == (32561, 16281)
    assert len(np.union1d(data.X, data.X_test)) == 48842
    assert (data.X[:, 0] % 2 == data.y).all()


BASE_ATTRIBUTES = (
    "Attributes\n----------\nsupport_ : ndarray\n    Base.\nn_iter_ : int\n_cache : dict"
)
EXAMPLES = "\n\nExamples\n--------\n>>> 1\n1"


@pytest.mark.parametrize("trailing_section", ["", EXAMPLES])
@pytest.mark.parametrize(
    ("own_section", "expected_entry"),
    [
        ("", "support_ : ndarray\n    Base."),
        ("\n\nAttributes\n----------\nsupport_ : list\n    Own.", "support_ : list\n    Own."),
    ],
)
def test_the_api_reference_includes_inherited_attributes(
    own_section, expected_entry, trailing_section
):
    base = type("Base", (), {"__doc__": f"Base.\n\n{BASE_ATTRIBUTES}", "__module__": "jaxsvm.base"})
    derived = type("Derived", (base,), {"__doc__": f"Summary.{own_section}{trailing_section}"})
    expected = f"Summary.\n\nAttributes\n----------\n{expected_entry}\nn_iter_ : int"
    assert api_reference.build_docstring(derived) == expected + trailing_section
