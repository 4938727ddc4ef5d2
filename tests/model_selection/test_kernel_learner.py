"""Learning kernel parameters with optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GroupKFold, train_test_split
from sklearn.preprocessing import scale

import jaxsvm
from jaxsvm import SVC, SVCCV, SVR, KernelLearner
from jaxsvm.kernels import RBF, FeatureMap, Scaled, Spectrum, WeightedDegree
from samples import make_blobs, make_sequences

X, Y = make_blobs(90, 3, 3, separation=1)


def test_learned_scales_outperform_the_best_single_gamma_with_noise_columns():
    features, labels, gains = *load_breast_cancer(return_X_y=True), []
    # Average over splits: solver rounding changes one split's error count by several rows.
    for seed in range(3):
        A = np.c_[scale(features), 2 * np.random.default_rng(seed).normal(size=(len(labels), 100))]
        A, X_test, y, y_test = train_test_split(A, labels, test_size=0.5, random_state=seed)
        learner = KernelLearner(SVC(kernel=Scaled(RBF(1 / 430), np.ones(130)))).fit(A, y)
        gains.append(learner.score(X_test, y_test) - SVCCV().fit(A, y).score(X_test, y_test))
    assert np.mean(gains) > 0.01


def test_regression_with_a_line_search_and_groups(tmp_path):
    targets, estimator = 100 * np.sin(2 * X[:, 0]), SVR(C=100, kernel=Scaled(RBF(0.3), np.ones(3)))
    learner = KernelLearner(estimator, optimizer=optax.lbfgs(), steps=6, cv=GroupKFold(3))
    learner.fit(X, targets, groups=np.arange(90) // 9)
    assert learner.loss_curve_.min() < 0.1 * learner.loss_curve_[0]
    assert learner.kernel_.scales.argmax() == 0
    assert_array_equal(estimator.kernel.scales, 1)
    jaxsvm.save(learner.set_params(optimizer=None, cv=3), tmp_path / "model")
    assert_array_equal(jaxsvm.load(tmp_path / "model").predict(X), learner.predict(X))


def test_a_neural_feature_map_with_several_classes_on_a_subsample():
    weights = np.random.default_rng(0).normal(size=(3, 4))
    network = FeatureMap(lambda W, rows: jnp.tanh(rows @ W), RBF(), weights)
    learner = KernelLearner(SVC(kernel=network), steps=15, cv=3, max_samples=60)
    learner.fit(X, np.array(list("abc"))[Y])
    assert learner.loss_curve_[-1] < 0.8 * learner.loss_curve_[0]
    assert (np.sign(learner.kernel_.params) != np.sign(weights)).any()
    assert learner.classes_.tolist() == list("abc")
    assert not jax.config.jax_enable_x64


def test_the_weights_of_a_sum_of_string_kernels():
    texts, y = make_sequences(60)
    estimator = SVC(kernel=1.0 * Spectrum(k=1) + 1.0 * WeightedDegree(normalize=True))
    learned = KernelLearner(estimator, steps=10).fit(texts, y).kernel_
    assert learned.right.left.value > learned.left.left.value


def test_the_loss_matches_separate_fits():
    y, splits = Y % 2, [(np.arange(60), np.arange(60, 90))]
    weights = 1 + np.arange(90) % 3
    model = SVC(gamma=0.5, tol=1e-9, class_weight={1: 2})
    learner = KernelLearner(model, steps=0, cv=splits).fit(X, y, weights)
    values = model.fit(X[:60], y[:60], weights[:60]).decision_function(X[60:])
    losses = np.logaddexp(0, -2 * (2 * y[60:] - 1) * values)
    assert_allclose(learner.loss_curve_, np.average(losses, weights=(weights * (1 + y))[60:]), 1e-6)


def test_a_failure_keeps_the_best_parameters():
    with pytest.warns(ConvergenceWarning, match="learning rate"):
        learner = KernelLearner(optimizer=optax.sgd(np.inf), steps=3).fit(X, Y)
    assert learner.C_ == 1
    with pytest.raises(ValueError, match="finite C"):
        KernelLearner(SVC(C=np.inf)).fit(X, Y)
