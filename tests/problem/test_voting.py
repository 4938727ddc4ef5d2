"""One-vs-one voting with inexact decision values."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxsvm.problem.voting import count_votes, find_unambiguous_votes
from samples import seeds


@given(seeds, st.integers(3, 8))
def test_errors_within_their_bounds_do_not_change_an_unambiguous_vote(seed, class_count):
    rng, shape = np.random.default_rng(seed), (200, class_count * (class_count - 1) // 2)
    values, errors = rng.normal(size=shape), rng.exponential(0.2, shape)
    is_unambiguous = find_unambiguous_votes(values, errors, class_count)
    perturbed = values + errors * rng.choice([-1, 1], shape)
    predictions = [count_votes(each, class_count).argmax(axis=1) for each in (values, perturbed)]
    assert (predictions[0] == predictions[1])[is_unambiguous].all()
    assert is_unambiguous[(abs(values) > errors).all(axis=1)].all()
