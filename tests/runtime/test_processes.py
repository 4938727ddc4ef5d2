"""Fitted models in forked and new processes."""

import pickle
import subprocess
import sys

import pytest
from numpy.testing import assert_allclose

from jaxsvm import SVC
from samples import make_blobs

FORKING_PROGRAM = """
import multiprocessing, warnings
import jax.numpy as jnp, numpy as np
import jaxsvm

warnings.simplefilter("ignore")
X = np.random.default_rng(0).normal(size=(6000, 5))
y = X[:, 0] * X[:, 1] > 0
quadratic = jaxsvm.SVR(kernel=lambda A, B: (A @ B.T + 1) ** 2).fit(X[:2100], y[:2100])
models = [jaxsvm.SVC().fit(X, y), quadratic]
traced = jaxsvm.SVC(kernel=lambda a, b: jnp.exp(-abs(a - b).sum())).fit(X[:50], y[:50])
expected = [model.predict(X) for model in models]
# A small prediction must leave nothing cached that needs JAX.
quadratic.predict(X[:3])

def run(index):
    try:
        return [*models, traced][index].predict(X) if index < 3 else jaxsvm.SVC().fit(X, y)
    except RuntimeError as error:
        return str(error)

with multiprocessing.get_context("fork").Pool(2) as pool:
    results = pool.map_async(run, range(4)).get(60)
assert (results[0] == expected[0]).all() and np.allclose(results[1], expected[1], atol=1e-6)
assert all("spawn" in message for message in results[2:])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_predicts_and_reports_that_it_cannot_fit():
    result = subprocess.run([sys.executable, "-c", FORKING_PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


def test_a_float64_model_predicts_in_a_new_process():
    X, y = make_blobs(2500, 5, separation=0.5)
    model = SVC(C=1e4, gamma=1e-3, dtype="float64").fit(X, y)
    code = (
        "import pickle, sys; model, X = pickle.load(sys.stdin.buffer); "
        "pickle.dump(model.decision_function(X), sys.stdout.buffer)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps((model, X)))
    assert_allclose(pickle.loads(output), model.decision_function(X), atol=1e-8)
