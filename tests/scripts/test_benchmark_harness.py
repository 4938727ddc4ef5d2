"""The benchmark's workloads, correctness rule, processes and reports. No test asserts a time."""

import json
import pickle

import numpy as np
import pytest
from scipy.sparse import csr_matrix

import benchmark
from benchmarking import draws, implementations, report, runner, worker
from benchmarking.implementations import KERNEL_LIBRARIES, Implementation, select_libraries
from benchmarking.results import FASTEST_LIBRARY, TIME_FIELDS, build_result
from benchmarking.workloads import WORKLOADS, Task, load_iris_split
from public_data import generate_moons

JAXSVM, BASELINE = Implementation("jaxsvm"), Implementation("baseline")
FLOAT32 = Implementation("float32", "intelex", dtype="float32")
FLOAT64 = Implementation("float64", "scikit-learn")
INSTALLED = select_libraries(KERNEL_LIBRARIES, None, np.eye(2))


def make_measurement(seconds, violation=1e-3, prediction=0):
    times = dict.fromkeys(runner.MINIMISED_FIELDS, float(seconds))
    return times | {"violation": violation, "outputs": [np.full(10, prediction)]}


def make_job(implementation, task, directory, **options):
    runner.write_data(load_iris_split(None), task, directory / "data")
    return worker.Job(implementation, task, directory / "data", 2, **options)


def make_runner(directory, jaxsvm_implementations, libraries):
    return runner.Runner(jaxsvm_implementations, libraries, directory, {}, 3, 3, 2, 60)


def test_named_tasks_can_be_sent_to_a_worker():
    for workload in WORKLOADS.values():
        assert pickle.loads(pickle.dumps(workload.task)).parameters == workload.task.parameters


def test_draws_depend_on_the_seed_and_half_use_real_data(monkeypatch):
    loaded = []

    def load_dataset(*arguments):
        loaded.append(arguments)
        return generate_moons(300)

    monkeypatch.setattr(draws, "load_dataset", load_dataset)
    monkeypatch.setattr(draws, "load_fashion", load_dataset)
    monkeypatch.setattr(draws, "MIN_COST", 1e8)
    monkeypatch.setattr(draws, "MAX_COST", 1e8)
    monkeypatch.setattr(draws, "MAX_TEST_ROWS", 50)
    workloads = [draws.draw_workload(1, index, None) for index in range(18)]
    assert len(loaded) == 9
    for half in (workloads[::2], workloads[1::2]):
        assert {each.task.estimator for each in half} == {"SVC", "NuSVC", "SVR", "NuSVR"}
    repeated = draws.draw_workload(1, 2, None)
    assert repeated.task == workloads[2].task != draws.draw_workload(2, 2, None).task
    np.testing.assert_array_equal(repeated.load_data(None).X, workloads[2].load_data(None).X)


@pytest.mark.parametrize("name", ["iris-svc", "iris-nusvc", "iris-svr", "iris-nusvr"])
def test_installed_libraries_solve_the_same_problem(name, tmp_path):
    task = WORKLOADS[name].task
    libraries = {each.library: each for each in INSTALLED}.values()
    measurements = [
        (each, worker.measure_job(make_job(each, task, tmp_path))) for each in libraries
    ]
    for record in build_result(task, measurements)["measurements"].values():
        assert record["correct"]


def test_sparse_rows_are_densified_only_if_the_copy_fits():
    small, large = csr_matrix((10, 10)), csr_matrix((10**4, 10**6))
    libraries = select_libraries(KERNEL_LIBRARIES, ("scikit-learn",), small)
    assert [each.densify for each in libraries] == [False, True]
    for library in select_libraries(KERNEL_LIBRARIES, None, large):
        assert not library.densify
        assert library.library != "AOCL-DA"
    assert not select_libraries([Implementation("absent", "absent", "absent.svm")], None, small)


@pytest.mark.parametrize(
    ("violation", "prediction", "is_correct"),
    [(1e-3, 0.01, True), (3e-3, 0, False), (np.nan, 0, False), (1e-3, 0.03, False)],
)
def test_a_time_counts_only_if_the_model_is_correct(violation, prediction, is_correct):
    subject = make_measurement(1, violation, prediction)
    result = build_result(Task("SVR"), [(JAXSVM, subject), (FLOAT64, make_measurement(2))])
    assert result["correct"] == bool(result["ratios"]) == is_correct


def test_an_inexact_fastest_library_sets_the_time_but_not_the_reference():
    inexact = make_measurement(2, violation=0.05, prediction=1)
    measurements = [
        (JAXSVM, make_measurement(1)),
        (FLOAT32, inexact),
        (FLOAT64, make_measurement(5)),
    ]
    result = build_result(Task("SVC"), measurements)
    assert (result["fastest_library"], result["reference"]) == ("float32", "float64")
    assert result["ratios"] == {FASTEST_LIBRARY: dict.fromkeys(TIME_FIELDS, 2)}


def test_one_class_and_linear_workloads_are_outside_the_means():
    tasks = Task("SVC"), Task("SVR"), Task("OneClassSVM"), Task("SVC", {"kernel": "linear"})
    results = [
        build_result(task, [(JAXSVM, make_measurement(1)), (BASELINE, make_measurement(seconds))])
        | {"name": f"w{seconds}", "group": "family"}
        for task, seconds in zip(tasks, (2, 8, 100, 200), strict=True)
    ]
    summary = "\n".join(report.format_summary(results))
    assert "| baseline | family | 2 | 4.00x (2.00x w2) |" in summary
    assert "w100 (not in means)" in summary
    assert "w200 (not in means)" in summary


def test_repeats_are_interleaved_and_library_timings_are_cached(tmp_path, monkeypatch):
    jobs = []

    def run_job(job, *_):
        jobs.append(job)
        return make_measurement(len(jobs))

    monkeypatch.setattr(runner, "run_job", run_job)
    library = KERNEL_LIBRARIES[-1]
    instance = make_runner(tmp_path, [JAXSVM, BASELINE], [library])
    results = instance.run_workload(WORKLOADS["iris-svc"], load_iris_split(None))
    expected = [JAXSVM, BASELINE, library, library, BASELINE, JAXSVM]
    assert [job.implementation for job in jobs] == expected
    assert [measurement["warm"] for _, measurement in results] == [1, 2, 3]
    instance.run_workload(WORKLOADS["iris-svc"], load_iris_split(None))
    assert library not in [job.implementation for job in jobs[6:]]
    instance.run_workload(WORKLOADS["iris-svr"], load_iris_split(None))
    assert library in [job.implementation for job in jobs[6:]]


def test_the_filled_disk_cache_contains_only_other_data(tmp_path, monkeypatch):
    def run_job(job, cache_directory, _):
        cache_directory.mkdir(exist_ok=True)
        cached_files.append([path.name for path in cache_directory.iterdir()])
        (cache_directory / job.data_file.name).touch()
        return make_measurement(len(cached_files))

    cached_files = []
    monkeypatch.setattr(runner, "run_job", run_job)
    monkeypatch.setattr(runner, "CACHE_FILL_INDICES", [0])
    instance, job = make_runner(tmp_path, [JAXSVM], []), make_job(JAXSVM, Task("SVC"), tmp_path)
    measurement = instance.measure_job(job)
    assert (measurement["cold"], measurement["cold_cached"]) == (1, 3)
    instance.measure_job(job)
    assert cached_files == [[], [], ["cache-fill-data"], [], ["cache-fill-data"]]


def test_only_an_optimal_float64_library_stops_another():
    assert runner.compute_fit_timeout(FLOAT64, [(FLOAT64, make_measurement(1))]) > 0
    assert runner.compute_fit_timeout(FLOAT64, [(FLOAT64, make_measurement(1, 0.1))]) == 0
    assert runner.compute_fit_timeout(FLOAT64, [(FLOAT32, make_measurement(1))]) == 0
    assert runner.compute_fit_timeout(FLOAT32, [(FLOAT64, make_measurement(1))]) > 0


def test_timeouts_stop_the_worker(tmp_path):
    job = make_job(KERNEL_LIBRARIES[-1], Task("SVC"), tmp_path, fit_timeout=1e-6)
    assert runner.run_job(job, tmp_path, 0.01) == {"error": "timeout after 0.01 s"}
    assert runner.run_job(job, tmp_path, 60) == {"error": runner.FIT_TIMEOUT_ERROR}


def test_the_command_line_compares_a_variant_and_a_baseline(tmp_path, monkeypatch, capsys):
    # The baseline is a mock package, which also checks the worker's environment and parameters.
    (tmp_path / "jaxsvm").mkdir()
    (tmp_path / "jaxsvm" / "__init__.py").write_text(
        "import os, jax, sklearn.svm\n"
        "assert 'OPENBLAS_CORETYPE' not in os.environ\n"
        "def SVC(gamma, cache_size): return sklearn.svm.SVC(gamma=gamma, cache_size=cache_size)\n"
    )
    # The variant fits the wrong kernel, which the correctness rule must detect.
    (tmp_path / "patch.py").write_text(
        "import functools, jaxsvm\njaxsvm.SVC = functools.partial(jaxsvm.SVC, kernel='linear')\n"
    )
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    monkeypatch.chdir(tmp_path)
    arguments = "iris-svc --no-libraries --baseline . --set cache_size=50 --json results.json"
    assert benchmark.main([*arguments.split(), "--variant", "linear=patch.py"]) == 0
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert list(result["ratios"]) == ["."]
    table = capsys.readouterr().out
    assert "linear failed or is incorrect on iris-svc" in table
    assert benchmark.main(["--from-json", "results.json", "--chart", "chart.png"]) == 0
    assert capsys.readouterr().out == table
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "unknown workloads: absent"),
        ("--data absent", "absent is not a directory"),
        ("--variant name=absent.py", "absent.py is not a file"),
        ("--set device", "expected NAME=VALUE"),
        ("--repeats 0", "--repeats must be positive"),
    ],
)
def test_invalid_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        benchmark.main(arguments.split())
    assert message in capsys.readouterr().err


def test_an_unknown_baseline_is_named(tmp_path):
    with pytest.raises(SystemExit, match="'absent' is neither a directory"):
        implementations.export_source("absent", tmp_path)
