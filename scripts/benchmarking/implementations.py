"""The implementations to compare: copies of jaxsvm, and the installed competing libraries."""

import compileall
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from scipy.sparse import issparse
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier

from benchmarking.workloads import Task

REPOSITORY = Path(__file__).resolve().parents[2]
# The largest dense float64 copy of sparse rows that a library is given.
MAX_DENSE_BYTES = 2e9
FOLD_COUNT = 10


@dataclass(frozen=True)
class Implementation:
    """One configuration of a library, or of a copy of jaxsvm."""

    name: str
    library: str = "jaxsvm"
    module: str = "jaxsvm"
    dtype: str = "float64"
    parameters: dict[str, Any] = field(default_factory=dict)
    densify: bool = False
    """Whether sparse rows are converted to dense before timing starts."""
    source_directory: Path | None = None
    """The directory that contains the `jaxsvm` package to import."""
    patch_file: Path | None = None
    """A Python file that the worker executes before fitting."""

    @property
    def is_jaxsvm(self) -> bool:
        return self.library == "jaxsvm"


# Usually fastest first, so that the slower ones time out early.
KERNEL_LIBRARIES = [
    *(
        Implementation(f"{library} {dtype} {size} MB", library, module, dtype, {"cache_size": size})
        for dtype in ("float32", "float64")
        for library, module in (("AOCL-DA", "aoclda.svm"), ("intelex", "sklearnex.svm"))
        for size in (2000, 200)
    ),
    Implementation("scikit-learn", "scikit-learn", "sklearn.svm", parameters={"cache_size": 2000}),
]
LIBLINEAR = Implementation("scikit-learn LinearSVC", "liblinear", "sklearn.svm")
ACCELERATOR_LIBRARIES = [
    Implementation("cuML", "cuML", "cuml.svm", "float32"),
    Implementation("ThunderSVM", "ThunderSVM", "thundersvm", "float32"),
]


def select_libraries(
    candidates: list[Implementation], allowed: tuple[str, ...] | None, X: Any
) -> list[Implementation]:
    """Return the installed `candidates` whose library is `allowed`, in each format they accept."""
    libraries = [
        candidate
        for candidate in candidates
        if (candidate != LIBLINEAR if allowed is None else candidate.library in allowed)
        and find_spec(candidate.module.partition(".")[0])
    ]
    if not issparse(X):
        return libraries
    dense = [replace(each, name=f"{each.name}, dense", densify=True) for each in libraries]
    sparse = [each for each in libraries if each.library != "AOCL-DA"]
    return sparse + (dense if 8 * X.shape[0] * X.shape[1] <= MAX_DENSE_BYTES else [])


def export_source(source: str, parent_directory: Path) -> Path:
    """Copy the package from a directory or a commit, so that later edits do not affect the run."""
    directory = Path(tempfile.mkdtemp(dir=parent_directory))
    if Path(source, "jaxsvm").is_dir():
        shutil.copytree(Path(source, "jaxsvm"), directory / "jaxsvm")
    else:
        archive = directory / "source.tar"
        command = ["git", "archive", f"--output={archive}", "--end-of-options", source, "jaxsvm"]
        if subprocess.run(command, cwd=REPOSITORY).returncode:
            raise SystemExit(f"{source!r} is neither a directory containing jaxsvm/ nor a commit.")
        subprocess.run(["tar", "-xf", archive, "-C", directory], check=True)
    # Otherwise the first process would pay for byte-compiling lazily imported modules.
    compileall.compile_dir(directory, quiet=2)
    return directory


def build_model(implementation: Implementation, task: Task, is_multilabel: bool) -> Any:
    """Import the implementation, and return its unfitted model for the task."""
    module = import_module(implementation.module)
    parameters = task.parameters | implementation.parameters
    if implementation.library == "liblinear":
        model = module.LinearSVC(C=parameters.get("C", 1), loss="hinge", tol=1e-3, max_iter=100_000)
        return OneVsRestClassifier(model) if is_multilabel else model
    if implementation.is_jaxsvm and task.build_kernel:
        parameters["kernel"] = task.build_kernel()
    if (grid := task.search_grid) is None:
        return getattr(module, task.estimator)(**parameters)
    if implementation.is_jaxsvm and task.use_builtin_search:
        search_class = getattr(module, f"{task.estimator}CV")
        return search_class(Cs=grid["C"], gammas=grid["gamma"], cv=FOLD_COUNT, **parameters)
    model = getattr(module, task.estimator)(**parameters)
    # The built-in search uses every core, so the search that competes with it does too.
    return GridSearchCV(model, grid, cv=FOLD_COUNT, n_jobs=-1 if task.use_builtin_search else 1)
