"""A seeded subset of the differential fuzzer's cases, and a check that its oracle can fail."""

import numpy as np
import pytest

from fuzz_cases import Case, draw_case
from fuzz_checks import build_estimator, check_case, check_certificate
from samples import make_interaction_data


@pytest.mark.parametrize("index", range(24))
def test_a_drawn_case_has_no_wrong_answer(index):
    case = draw_case(0, index, max_rows=2300)
    assert check_case(case)[1] == [], str(case)


def test_the_oracle_rejects_a_model_that_is_not_optimal():
    X, signal, _ = make_interaction_data(100)
    parameters = {"gamma": 0.2, "C": 1.0}
    case = Case((0, 0), "estimator", "SVC", "rbf", "dense", X, signal > 0, parameters=parameters)
    model = build_estimator(case).fit(X, case.y)
    assert not list(check_certificate(case, model))
    case.X = X + 0.01 * np.random.default_rng(1).normal(size=X.shape)
    assert "the true violation" in next(check_certificate(case, model))
