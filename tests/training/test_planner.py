"""Properties of plans, transitions and batches that hold for any tuning constants."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsvm import SVC
from jaxsvm.training import planner, solve
from jaxsvm.training.job import DataTraits, Hardware, Job, Options, RoundingProfile, Workload
from jaxsvm.training.loop import run_solver
from jaxsvm.training.plan import (
    CACHED_WORKING_SET_SIZE,
    WORKING_SET_SIZE,
    Evaluation,
    Method,
    Precision,
    Storage,
    round_matrix_size,
)
from jaxsvm.training.planner import MAX_SMO_ROWS, plan_fit, plan_prediction
from jaxsvm.training.schedule import schedule_batches
from samples import make_blobs, seeds

# Planning takes microseconds, and most combinations of traits are rare.
many_examples = settings(max_examples=300)
MAX_TRANSITION_COUNT = 100


def draw_magnitude(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_data_traits(rng):
    """Draw traits of each kind that `describe_data` returns."""
    row_count, feature_count = int(draw_magnitude(rng, 2, 1e7)), int(draw_magnitude(rng, 1, 1e4))
    kind = rng.choice(["dense", "device", "sparse", "wide sparse", "precomputed", "user function"])
    untiled = DataTraits(row_count, can_tile=False, supports_float32=False)
    if kind == "precomputed":
        return replace(untiled, is_precomputed=True)
    if kind == "user function":
        return replace(untiled, entry_cost=1e6, uses_only_inner_products=False)
    nonzero_count, is_linear = draw_magnitude(rng, 1, feature_count), rng.random() < 0.25
    return DataTraits(
        row_count,
        feature_count,
        stored_entries_per_row=nonzero_count if "sparse" in kind else feature_count,
        count_nonzeros=lambda: nonzero_count,
        entry_cost=feature_count,
        can_tile=kind != "wide sparse",
        is_sparse="sparse" in kind,
        is_on_device=kind == "device",
        is_linear=is_linear,
        uses_only_inner_products=is_linear or rng.random() < 0.8,
        supports_float32=is_linear or rng.random() < 0.9,
    )


def draw_workload(rng, row_count):
    workload = Workload(row_count, draw_magnitude(rng, 1e-3, 1e6), is_search=rng.random() < 0.2)
    class_count = int(draw_magnitude(rng, 3, 100))
    regression = replace(workload, variables_per_row=2)
    labels = replace(workload, problem_count=class_count, problems_per_row=class_count)
    pairs = replace(
        workload,
        largest_row_count=max(2 * row_count // class_count, 2),
        problem_count=class_count * (class_count - 1) // 2,
        problems_per_row=class_count - 1,
        has_class_pairs=True,
    )
    return [workload, regression, labels, pairs][rng.integers(4)]


def draw_rounding_profile(rng):
    errors = sorted(draw_magnitude(rng, 1, 10 ** rng.uniform(1, 16)) for _ in range(2))
    max_error = np.inf if rng.random() < 0.1 else errors[1]
    return RoundingProfile(errors[0], max_error, draw_magnitude(rng, 1, 1e6))


def draw_job(seed):
    rng = np.random.default_rng(seed)
    data, core_count = draw_data_traits(rng), int(draw_magnitude(rng, 1, 64))
    hardware = Hardware(
        host_bytes=draw_magnitude(rng, 1e4, 1e11),
        device_bytes=draw_magnitude(rng, 1e4, 1e11) if rng.random() < 0.4 else None,
        device_count=int(rng.integers(1, 9)),
        thread_count=min(core_count, 4),
        core_count=core_count,
    )
    options = Options(
        solver=rng.choice(["auto", "smo", "projected_gradient"], p=[0.6, 0.1, 0.3]),
        dtype=rng.choice(["auto", "float32", "float64"], p=[0.6, 0.2, 0.2]),
        tol=draw_magnitude(rng, 1e-8, 0.1),
    )
    rounding = draw_rounding_profile(rng) if rng.random() < 0.8 else None
    return Job(data, draw_workload(rng, data.row_count), hardware, options, rounding)


jobs = seeds.map(draw_job)


def get_itemsize(plan):
    return 8 if plan.uses_float64 else 4


def get_budget(job, plan):
    return job.hardware.host_bytes if plan.runs_on_host else job.hardware.device_bytes


def test_the_drawn_jobs_reach_every_choice():
    plans = [plan_fit(draw_job(seed)) for seed in range(1000)]
    assert {Method.DENSE if plan.dense_sizes else plan.method for plan in plans} == set(Method)
    assert {plan.evaluation for plan in plans} == set(Evaluation)
    assert {plan.storage for plan in plans} == set(Storage)
    assert {plan.precision for plan in plans} == set(Precision)


@many_examples
@given(jobs)
def test_a_plan_stores_no_more_than_the_budget(job):
    data, plan = job.data, plan_fit(job)
    max_entries = get_budget(job, plan) / get_itemsize(plan)
    # The exceptions are the user's own matrix, a small float64 one, and one working set's.
    is_small_float64 = plan.uses_float64 and data.row_count <= MAX_SMO_ROWS
    if plan.storage is Storage.MATERIALIZED and not (data.is_precomputed or is_small_float64):
        assert round_matrix_size(data.row_count) ** 2 <= max_entries
    if plan.storage is Storage.ROW_CACHE:
        assert 0 < plan.cached_row_count * data.row_count <= max_entries
    if plan.storage is Storage.SHARDED:
        assert data.row_count * data.feature_count / job.hardware.device_count <= max_entries
    assert plan.matrix_size <= max(WORKING_SET_SIZE, CACHED_WORKING_SET_SIZE)
    assert plan.max_matrix_size <= max_entries**0.5 * (1 + 1e-12)
    assert all(size <= WORKING_SET_SIZE or size**2 <= max_entries for size in plan.dense_sizes)
    if plan.copies_rows:
        copy_bytes = data.row_count * data.feature_count * get_itemsize(plan)
        small_bytes = (
            planner.MAX_DENSIFIED_BYTES if data.is_sparse else planner._ALWAYS_COPIED_BYTES
        )
        assert copy_bytes <= max(get_budget(job, plan), small_bytes)


@many_examples
@given(seeds)
def test_a_plan_is_deterministic_and_printable(seed):
    plan = plan_fit(draw_job(seed))
    assert plan == plan_fit(draw_job(seed))
    assert all(choice in str(plan) for choice in (plan.evaluation, plan.storage, plan.precision))
    assert any(method in str(plan) for method in Method)
    assert "\n" not in str(plan)


@many_examples
@given(jobs)
def test_a_plan_respects_the_options_and_the_data(job):
    data, options, plan = job.data, job.options, plan_fit(job)
    assert plan.options == options
    assert plan.target_violation <= options.tol
    assert plan.runs_on_host or job.hardware.device_bytes is not None
    if options.solver != "auto" and not job.workload.is_search:
        assert plan.solver_name == options.solver
    if options.dtype == "float64" or plan.uses_smo or not data.supports_float32:
        assert plan.uses_float64
    assert (plan.evaluation is Evaluation.PRECOMPUTED) == data.is_precomputed
    assert (plan.method is Method.SHARDED) == (plan.storage is Storage.SHARDED)
    if plan.method is Method.PROXIMAL_POINT:
        assert data.is_linear
        assert plan.evaluation is Evaluation.LINEAR
    if plan.evaluation is Evaluation.TILED:
        assert data.can_tile
    if plan.evaluation is Evaluation.ELLPACK:
        assert data.uses_only_inner_products
    if plan.runs_on_host:
        assert plan.precision is not Precision.BFLOAT16
        assert plan.method is not Method.SHARDED


@many_examples
@given(jobs, seeds)
def test_the_evaluation_does_not_depend_on_rounding(job, seed):
    first = plan_fit(replace(job, rounding=None))
    second = plan_fit(replace(job, rounding=draw_rounding_profile(np.random.default_rng(seed))))
    assert (first.evaluation, first.runs_on_host) == (second.evaluation, second.runs_on_host)
    # The rows have been read in the first plan's precision, which can only be refined.
    assert second.uses_float64 or not first.uses_float64


@many_examples
@given(jobs, seeds)
def test_any_sequence_of_failures_terminates(job, seed):
    plan, rng = plan_fit(job), np.random.default_rng(seed)
    for _ in range(MAX_TRANSITION_COUNT):
        successors = [each for each in (plan.tighten_tolerance(), plan.choose_fallback()) if each]
        if plan.precision is not Precision.DIFFERENCES:
            successors.append(plan.refine_precision())
        if not successors:
            break
        plan = successors[rng.integers(len(successors))]
        assert plan.options == job.options
    assert not successors
    assert plan.method in (Method.DENSE, Method.WORKING_SETS)


@many_examples
@given(jobs, st.booleans(), st.booleans())
def test_a_working_set_grows_within_the_budget(job, is_refined, is_whole_problem):
    plan, row_count = plan_fit(job).to_working_sets(), job.data.row_count
    plan = plan.refine_precision() if is_refined else plan
    while plan.method is not Method.DENSE and plan.matrix_size < row_count:
        size = min(2 * plan.matrix_size, row_count)
        if (grown := plan.grow_working_set(size, row_count if is_whole_problem else None)) == plan:
            break
        assert grown.matrix_size >= size
        assert grown.matrix_size**2 * get_itemsize(grown) <= get_budget(job, plan)
        if grown.method is Method.DENSE:
            assert is_whole_problem
            assert grown.matrix_size >= row_count
        plan = grown


@many_examples
@given(jobs)
def test_no_matrix_grows_after_the_deadline(job):
    plan, row_count = plan_fit(job), job.data.row_count
    late_plan = plan.adapt_to_deadline()
    assert late_plan.matrix_size <= plan.matrix_size
    assert late_plan.adapt_to_deadline() == late_plan
    if late_plan.method is Method.WORKING_SETS:
        assert late_plan.grow_working_set(row_count, row_count) == late_plan


@many_examples
@given(jobs, seeds, st.sampled_from([1, 5]))
def test_every_nonempty_problem_is_scheduled_once(job, seed, repeat_count):
    workload, plan, rng = job.workload, plan_fit(job), np.random.default_rng(seed)
    classes = np.arange(workload.problem_count)[:, None]
    sizes = np.full(len(classes), workload.largest_row_count)
    if workload.has_class_pairs:
        classes = np.array(list(combinations(range(workload.problems_per_row + 1), 2)))
        sizes = (workload.largest_row_count ** rng.random(len(classes))).astype(int)
    sizes[1:] *= rng.random(len(sizes) - 1) < 0.9
    batches = schedule_batches(plan, sizes, classes, repeat_count)
    scheduled = np.concatenate([batch.indices for batch in batches])
    assert sorted(scheduled) == list(np.flatnonzero(sizes))
    for indices, batch_plan in batches:
        assert len(indices)
        assert (batch_plan.options, batch_plan.precision) == (plan.options, plan.precision)
        if batch_plan.method is Method.DENSE:
            assert sizes[indices].max() <= batch_plan.matrix_size
            assert batch_plan.matrix_size in plan.dense_sizes


@many_examples
@given(seeds, st.booleans(), st.booleans())
def test_a_prediction_plan_suits_the_vectors_and_the_device(seed, is_on_device, is_host):
    rng = np.random.default_rng(seed)
    vectors, term_count = draw_data_traits(rng), int(draw_magnitude(rng, 1, 100))
    arguments = vectors, term_count, int(draw_magnitude(rng, 1, 1e7)), is_on_device, is_host
    evaluation, uses_float32 = plan_prediction(*arguments)
    assert (evaluation, uses_float32) == plan_prediction(*arguments)
    assert evaluation in (Evaluation.HOST, Evaluation.TILED, Evaluation.ELLPACK)
    if not vectors.can_tile:
        assert (evaluation, uses_float32) == (Evaluation.HOST, False)
    elif is_on_device:
        assert evaluation is Evaluation.TILED
    if evaluation is Evaluation.ELLPACK:
        assert is_host
        assert vectors.uses_only_inner_products


@pytest.mark.parametrize("verbose", [True, False])
def test_only_verbose_prints_the_plan_that_runs(verbose, capsys, monkeypatch):
    plans = []
    monkeypatch.setattr(solve, "run_solver", lambda s: plans.append(s.plan) or run_solver(s))
    SVC(verbose=verbose).fit(*make_blobs())
    assert capsys.readouterr().err.count(f"SVC plan: {plans[0]}") == verbose
