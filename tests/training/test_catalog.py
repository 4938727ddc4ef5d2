"""One catalog of problems through every plan, against the float64 KKT conditions and SMO."""

from dataclasses import replace
from functools import cache
from itertools import product
from types import SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM
from jaxsvm.gram import sharded as sharded_gram
from jaxsvm.runtime import devices
from jaxsvm.training import sharded, solve, trainer
from jaxsvm.training.loop import run_solver
from jaxsvm.training.plan import Evaluation, Method, Precision, Storage
from jaxsvm.training.planner import plan_fit
from optimality import compute_box_violation, compute_kkt_violation
from reference import compute_rbf
from samples import compute_outputs, make_blobs

TOL, GAMMA = 1e-3, 0.2
# Every problem, class pairs included, has more rows than a working set and fits one dense matrix.
ROW_COUNT, DUPLICATE_COUNT, WORKING_SET_SIZE, DENSE_SIZE = 240, 30, 128, 256
CACHED_ROW_COUNT = 64
KERNEL_BY_EVALUATION = {Evaluation.LINEAR: "linear", Evaluation.PRECOMPUTED: "precomputed"}

# On problems this small, optimizing the sharded step takes longer than it saves.
take_unoptimized_step = jax.jit(
    sharded.take_sharded_step,
    static_argnames="shape",
    compiler_options={"xla_backend_optimization_level": 0},
)

# Each problem's estimator and the name of its targets.
CATALOG = {
    "svc": (SVC(), "binary"),
    "squared hinge": (SVC(loss="squared_hinge"), "binary"),
    "hard margin": (SVC(C=np.inf), "separable"),
    "nu-svc": (NuSVC(nu=0.6), "binary"),
    "svr": (SVR(), "real"),
    "nu-svr": (NuSVR(), "real"),
    "one-class": (OneClassSVM(nu=0.2), None),
    "svdd": (SVDD(nu=0.2), None),
    "three classes": (SVC(), "ternary"),
    "one-vs-rest": (SVC(multiclass="ovr"), "ternary"),
    "probabilities": (SVC(probability=True), "binary"),
}


class Choices(NamedTuple):
    """The fields of a plan that a test forces."""

    method: Method
    evaluation: Evaluation
    storage: Storage
    precision: Precision
    runs_on_host: bool = True

    def __str__(self):
        device = "host" if self.runs_on_host else "device"
        return "-".join([*(choice.name.lower() for choice in self[:4]), device])


def list_choices():
    """List the combinations that a plan can have."""
    float32, float64, tiled = Precision.FLOAT32, Precision.FLOAT64, Evaluation.TILED
    uncached = Storage.RECOMPUTED, Storage.MATERIALIZED
    sources = [
        *product([tiled, Evaluation.HOST], [*uncached, Storage.ROW_CACHE]),
        *product([Evaluation.ELLPACK, Evaluation.LINEAR], uncached),
    ]
    rows = [
        (Method.PROXIMAL_POINT, Evaluation.LINEAR, Storage.RECOMPUTED, float64),
        *(
            (Method.SHARDED, tiled, Storage.SHARDED, each, False)
            for each in (Precision.BFLOAT16, float32, float64)
        ),
        *(
            (Method.WORKING_SETS, tiled, Storage.RECOMPUTED, each, False)
            for each in (float32, float64)
        ),
    ]
    for method in (Method.DENSE, Method.WORKING_SETS):
        rows.append((method, Evaluation.PRECOMPUTED, Storage.MATERIALIZED, float64))
        for source, precision in product(sources, [float32, float64, Precision.DIFFERENCES]):
            rows.append((method, *source, precision))
    return [Choices(*row) for row in rows]


@cache
def make_dataset(is_linear, has_outlier):
    """Return weighted rows with duplicates, their float64 kernel matrix, and targets by name."""
    (X, ternary), rng = make_blobs(ROW_COUNT, 3, 3, 1.0), np.random.default_rng(1)
    separable = X[:, 0] > 1
    X[:, 0] += separable
    targets = {
        "binary": X[:, 1] + rng.normal(size=ROW_COUNT) > 1,
        "separable": separable,
        "ternary": ternary,
        # The spread is under 1, so `tol`, which is relative to it, also holds in absolute terms.
        "real": 0.5 * np.sin(X[:, 1]) + 0.1 * rng.normal(size=ROW_COUNT),
    }
    # Away from the origin, the linear one-class problem has a margin.
    X += 1
    # Differences are taken only if some row is so distant that the expanded square cancels.
    X[-1] += 1e4 * has_outlier
    rows = np.r_[:ROW_COUNT, :DUPLICATE_COUNT]
    X, targets = X[rows], {name: y[rows] for name, y in targets.items()}
    K = X @ X.T if is_linear else compute_rbf(X, X, GAMMA)
    return SimpleNamespace(X=X, K=K, targets=targets, weights=rng.uniform(0.5, 2, len(rows)))


def fit_model(name, kernel, has_outlier, **parameters):
    """Return a problem's fitted model, and its outputs and probabilities on the training rows."""
    (model, target_name), data = CATALOG[name], make_dataset(kernel == "linear", has_outlier)
    model = clone(model).set_params(kernel=kernel, gamma=GAMMA, tol=TOL, **parameters)
    X = data.K if kernel == "precomputed" else data.X
    model.fit(X, data.targets.get(target_name), sample_weight=data.weights)
    probabilities = model.predict_proba(X) if name == "probabilities" else None
    return model, compute_outputs(model, X), probabilities


@cache
def fit_reference(name, kernel, has_outlier):
    """Return the outputs and probabilities of SMO's solution, under the planner's own plan."""
    model, *values = fit_model(name, kernel, has_outlier, solver="smo")
    assert compute_violation(name, model, make_dataset(kernel == "linear", has_outlier)) <= 1e-8
    return values


def compute_violation(name, model, data):
    """Return the KKT violation, also of the problems that `compute_kkt_violation` does not pose."""
    K, y, weights = data.K, data.targets.get(CATALOG[name][1]), data.weights
    if name not in ("squared hinge", "one-vs-rest", "svdd"):
        indices = np.arange(len(K))
        return compute_kkt_violation(model, indices, y, weights, lambda i, j: K[np.ix_(i, j)])
    coef = np.zeros((len(model.dual_coef_), len(K)))
    coef[:, model.support_] = model.dual_coef_
    if name == "svdd":
        assert_allclose(coef.sum(), 1)
        total = model.nu * weights.sum()
        gradient = total * (K @ coef[0] - K.diagonal() / 2)
        return compute_box_violation(gradient, total * coef[0], 0 * weights, weights)
    assert_allclose(coef.sum(axis=1), 0, atol=1e-9)
    costs, violations = model.C * weights, []
    if name == "squared hinge":
        K, costs = K + np.diag(0.5 / costs), np.inf
    for beta, label in zip(coef, model.classes_[-len(coef) :], strict=True):
        signs = np.where(y == label, 1.0, -1.0)
        bounds = np.minimum(signs * costs, 0), np.maximum(signs * costs, 0)
        violations.append(compute_box_violation(K @ beta - signs, beta, *bounds))
    return max(violations)


def force_plan(choices, monkeypatch):
    """Override the planner, and return a list that receives the plan of each solver that runs."""
    is_dense, solver_plans = choices.method is Method.DENSE, []
    overrides = choices._asdict() | {
        # The scheduler turns `dense_sizes` into batches of `Method.DENSE`.
        "method": Method.WORKING_SETS if is_dense else choices.method,
        "dense_sizes": (DENSE_SIZE,) * is_dense,
        "matrix_size": WORKING_SET_SIZE,
        "max_matrix_size": 0,
        "cached_row_count": CACHED_ROW_COUNT,
        "copies_rows": choices.runs_on_host
        and choices.evaluation in (Evaluation.TILED, Evaluation.HOST),
    }
    tile_shapes = devices.TileShapes(*[(DENSE_SIZE,)] * 3)
    monkeypatch.setattr(devices, "_ACCELERATOR_TILES", tile_shapes)
    if choices.method is Method.SHARDED:
        # One compiled step serves all problems with equally many groups.
        monkeypatch.setattr(sharded, "WORKING_SET_SIZE", WORKING_SET_SIZE)
        monkeypatch.setattr(sharded_gram, "_MIN_SHARD_SIZE", 2 * DENSE_SIZE)
        monkeypatch.setattr(sharded, "take_sharded_step", take_unoptimized_step)
        monkeypatch.setattr(sharded.ShardedSolver, "get_batch_size", lambda _: 1)

    def record_and_run(solver):
        solver_plans.append(solver.plan)
        return run_solver(solver)

    monkeypatch.setattr(trainer, "plan_fit", lambda job: replace(plan_fit(job), **overrides))
    monkeypatch.setattr(solve, "run_solver", record_and_run)
    return solver_plans


def should_run(choices, name):
    if choices.method is Method.SHARDED and name in ("hard margin", "nu-svc", "nu-svr"):
        # The step for two groups takes seconds to compile, so it runs in one precision.
        return choices.precision is Precision.FLOAT32
    # SVDD needs k(x, x), and so accepts no precomputed matrix.
    return (name, choices.evaluation) != ("svdd", Evaluation.PRECOMPUTED)


CASES = [case for case in product(list_choices(), CATALOG) if should_run(*case)]


def test_every_choice_is_covered():
    covered = {choice for choices in list_choices() for choice in choices[:4]}
    assert covered == {*Method, *Evaluation, *Storage, *Precision}


@pytest.mark.parametrize(("choices", "name"), CASES, ids=str)
def test_every_plan_reaches_the_reference_solution(choices, name, monkeypatch):
    kernel = KERNEL_BY_EVALUATION.get(choices.evaluation, "rbf")
    has_outlier = choices.precision is Precision.DIFFERENCES and kernel == "rbf"
    expected_outputs, expected_probabilities = fit_reference(name, kernel, has_outlier)
    device = "cpu" if choices.runs_on_host else jax.devices()[:1]
    solver_plans = force_plan(choices, monkeypatch)
    model, outputs, probabilities = fit_model(
        name, kernel, has_outlier, solver="projected_gradient", device=device
    )
    assert Choices(*(getattr(solver_plans[0], field) for field in Choices._fields)) == choices
    assert model.converged_
    assert compute_violation(name, model, make_dataset(kernel == "linear", has_outlier)) <= TOL
    # A violation bounds the error of values near the margin; the others err in proportion.
    assert_allclose(outputs, expected_outputs, rtol=10 * TOL, atol=10 * TOL)
    if probabilities is not None:
        # The folds are solved only to 3% of the margin.
        assert_allclose(probabilities, expected_probabilities, atol=1e-2)
