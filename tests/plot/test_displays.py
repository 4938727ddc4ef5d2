"""The displays: the data of their artists, and the input that they reject."""

import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
import sklearn.svm
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy.sparse import csr_array
from sklearn import datasets
from sklearn.decomposition import PCA, KernelPCA
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsvm
from jaxsvm import SVC, SVCCV, SVDD, SVR, SVRCV, NuSVC, NuSVR, OneClassSVM, SupportVectorClustering
from jaxsvm.kernels import RBF, ChiSquared, Linear, Spectrum
from jaxsvm.plot import (
    BoundaryDisplay,
    ConvergenceDisplay,
    KernelMatrixDisplay,
    SearchDisplay,
    SupportImagesDisplay,
    TubeDisplay,
)

X, y = datasets.make_blobs(60, centers=[(-1, 0), (1, 0)], random_state=0)
# Contours are interpolated on a grid, so their decision values differ from the level by this much.
CONTOUR_ATOL = 0.02
X3, y3 = datasets.make_blobs(60, centers=[(-2, 0), (2, 0), (0, 3)], cluster_std=1.2, random_state=0)
X_1D = np.linspace(-3, 3, 40)[:, None]
Y_1D = np.sin(X_1D[:, 0]) + np.random.default_rng(0).normal(0, 0.2, 40)
SPECIAL_TEXTS = ["$5 to $\\oops{", "_hidden", "a\\$b"]


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


def get_vertices(contour):
    return np.concatenate([path.vertices for path in contour.get_paths()])


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def get_marked_points(display, kind):
    return np.asarray(display.support_[kind].get_offsets())


def test_a_binary_boundary_and_its_margins_lie_at_their_levels(ax):
    model = SVC(gamma=0.5).fit(X, y)
    display = BoundaryDisplay.from_estimator(model, X, y, ax=ax)
    lines = [*display.boundaries_, *display.margins_]
    for line, level in zip(lines, [0, -1, 1], strict=True):
        assert model.decision_function(get_vertices(line)) == pytest.approx(level, abs=CONTOUR_ATOL)
    values, is_at_bound = (2 * y - 1) * model.decision_function(X), np.zeros(len(X), bool)
    is_at_bound[model.support_] = np.isclose(abs(model.dual_coef_[0]), model.C)
    categories = {
        "on the margin": np.isin(np.arange(len(X)), model.support_) & ~is_at_bound,
        "inside the margin": is_at_bound & (values > 0),
        "misclassified": values < 0,
    }
    for category, rows in categories.items():
        assert rows.any()
        assert np.array_equal(get_marked_points(display, category), X[rows])
    assert np.array_equal(display.scatters_["1"].get_offsets(), X[y == 1])
    assert get_texts(display.legend_.get_texts()) == ["0", "1", "boundary", "margin", *categories]


@pytest.mark.parametrize(
    "model", [SVC(C=10), SVC(C=10, multiclass="ovr"), NuSVC(nu=0.3)], ids=["ovo", "ovr", "nu"]
)
def test_each_class_has_its_region_margin_color_and_marker(model, ax):
    display = BoundaryDisplay.from_estimator(model.fit(X3, y3), X3, y3, ax=ax)
    rows, columns = np.random.default_rng(0).integers(200, size=(2, 50))
    points = np.column_stack([display.axes[0][columns], display.axes[1][rows]])
    scatters = display.scatters_.values()
    colors = np.array([scatter.get_facecolor()[0, :3] for scatter in scatters])
    region_colors = np.asarray(display.surface_.get_array())[rows, columns, :3]
    assert region_colors == pytest.approx(colors[model.predict(points)])
    assert len(np.unique(colors, axis=0)) == 3
    assert len({len(scatter.get_paths()[0].vertices) for scatter in scatters}) == 3
    assert sorted(np.concatenate(list(display.support.values()))) == sorted(model.support_)
    assert np.array_equal(get_marked_points(display, "misclassified"), X3[model.predict(X3) != y3])

    model.set_params(decision_function_shape="ovo")
    class_signs = (
        2 * np.eye(3) - 1 if model.multiclass == "ovr" else [[1, 1, 0], [-1, 0, 1], [0, -1, -1]]
    )
    for line, signs in zip(display.margins_, np.array(class_signs), strict=True):
        values = (model.decision_function(get_vertices(line)) * signs)[:, signs != 0]
        assert values.min(axis=1) == pytest.approx(1, abs=2 * CONTOUR_ATOL)


@pytest.mark.parametrize("estimator", [OneClassSVM, SVDD])
def test_outliers_are_marked_and_left_unshaded(estimator, ax):
    model = estimator(nu=0.2, gamma=0.3).fit(X)
    display = BoundaryDisplay.from_estimator(model, X, ax=ax)
    assert np.array_equal(get_marked_points(display, "outliers"), X[model.predict(X) == -1])
    assert model.decision_function(get_marked_points(display, "on the boundary")) == pytest.approx(
        0, abs=1e-3
    )
    (line,) = display.boundaries_
    assert model.decision_function(get_vertices(line)) == pytest.approx(0, abs=CONTOUR_ATOL)
    assert not display.margins_
    is_white = (display.surface_.get_array()[..., :3] == 1).all(axis=-1)
    assert is_white[0, 0]
    assert not is_white[100, 100]


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), SVC()),
        make_pipeline(StandardScaler().set_output(transform="pandas"), make_pipeline(SVC())),
        make_pipeline(PCA(whiten=True), SVC()),
        make_pipeline(KernelPCA(4, kernel="rbf", gamma=0.1), SVC()),
        make_pipeline(StandardScaler(), SVCCV(Cs=[1], gammas=[0.5], cv=2)),
        SVC(kernel=lambda a, b: (1 + a @ b.T / 50) ** 2),
    ],
    ids=["scaled", "nested", "pca", "kernel pca", "search", "function"],
)
def test_a_wrapped_model_is_drawn_in_the_callers_features(model, ax):
    frame = pd.DataFrame(X * [2, 1] + 7, columns=["height", "width"])
    display = BoundaryDisplay.from_estimator(model.fit(frame, y), frame, y, ax=ax)
    line = pd.DataFrame(get_vertices(display.boundaries_[0]), columns=frame.columns)
    assert model.decision_function(line) == pytest.approx(0, abs=CONTOUR_ATOL)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("height", "width")


def test_a_clustering_shows_its_sphere(ax):
    frame = pd.DataFrame(X, columns=["a", "b"])
    model = SupportVectorClustering(gamma=0.3).fit(frame)
    display = BoundaryDisplay.from_estimator(model, frame, ax=ax)
    assert np.array_equal(get_marked_points(display, "outliers"), X[model.sphere_.predict(X) == -1])


def test_the_limits_stay_within_the_kernel_domain(ax):
    counts = csr_array(X - X.min(axis=0))
    model = SVC(kernel=ChiSquared()).fit(counts, y)
    BoundaryDisplay.from_estimator(model, counts, y, grid_resolution=20, ax=ax)
    assert ax.get_xlim() == (0, counts[:, [0]].max())
    with pytest.raises(ValueError, match=r"whole picture: Negative"):
        BoundaryDisplay.from_estimator(model, counts, y, limits=[(-1, 1), (0, 1)], ax=ax)


def test_contours_outside_the_limits_are_omitted(ax):
    model = SVC(kernel="linear").fit(X, y)
    display = BoundaryDisplay.from_estimator(model, X, y, limits=[(8, 9), (0, 1)], ax=ax)
    assert display.boundaries_ == display.margins_ == []
    assert (ax.get_xlim(), ax.get_ylim()) == ((8, 9), (0, 1))


@pytest.mark.parametrize("model", [SVR(epsilon=0.2), NuSVR(nu=0.4)], ids=["epsilon", "nu"])
def test_the_tube_passes_through_the_free_support_vectors(model, ax):
    display = TubeDisplay.from_estimator(model.fit(X_1D, Y_1D), X_1D, Y_1D, ax=ax)
    inputs, predictions = display.line_.get_data()
    assert predictions == pytest.approx(model.predict(inputs[:, None]))
    edge_distances, free_distances, bounded_distances = (
        abs(points[:, 1] - model.predict(points[:, :1]))
        for points in (
            get_vertices(display.tube_),
            *(get_marked_points(display, k) for k in display.support),
        )
    )
    assert edge_distances == pytest.approx(getattr(model, "epsilon", free_distances[0]), abs=1e-3)
    assert free_distances == pytest.approx(edge_distances[0], abs=1e-3)
    assert (bounded_distances > edge_distances[0]).all()
    assert len(bounded_distances) == np.isclose(abs(model.dual_coef_), model.C).sum() > 0
    assert len(free_distances) + len(bounded_distances) == len(model.support_)


def test_with_several_features_targets_are_plotted_against_predictions(ax):
    targets = X[:, 0] * X[:, 1]
    model = make_pipeline(StandardScaler(), SVR()).fit(X, targets)
    display = TubeDisplay.from_estimator(model, X, targets, ax=ax)
    assert np.allclose(display.scatter_.get_offsets(), np.c_[model.predict(X), targets])
    assert np.array_equal(*display.line_.get_data())
    assert ax.get_xlabel() == "prediction"


def get_cell_index(display, C, row):
    ax = display.ax_
    return get_texts(ax.get_yticklabels()).index(row), get_texts(ax.get_xticklabels()).index(
        f"{C:g}"
    )


def test_every_candidate_has_a_cell_and_the_best_is_highlighted(ax):
    search = SVRCV(
        Cs=[10, 0.1], gammas=[0.1, 1, 5], epsilons=[0.1, 0.5], cv=[(np.r_[:40:2], np.r_[1:40:2])]
    )
    display = SearchDisplay.from_estimator(search.fit(X_1D, Y_1D), ax=ax)
    results, image = search.cv_results_, display.image_.get_array()
    assert image.shape == (6, 2)
    for params, score in zip(results["params"], results["mean_test_score"], strict=True):
        row, column = get_cell_index(
            display, params["C"], "{epsilon:g}, {gamma:g}".format(**params)
        )
        assert image[row, column] == score
        assert float(display.texts_[2 * row + column].get_text()) == pytest.approx(score, abs=1e-3)
        is_highlighted = display.best_.get_xy() == (column - 0.5, row - 0.5)
        assert is_highlighted == (params == search.best_params_)
    assert ax.get_ylabel() == "epsilon, gamma"
    assert display.colorbar_.ax.get_ylabel() == "mean test R²"


def test_among_equal_scores_best_params_is_highlighted(ax):
    search = SVCCV(Cs=[10, 1], gammas=[1, 0.1], cv=2).fit(X + 9 * y[:, None], y)
    display = SearchDisplay.from_estimator(search, ax=ax)
    assert (display.scores == 1).sum() > 1
    row, column = get_cell_index(
        display, search.best_params_["C"], f"{search.best_params_['gamma']:g}"
    )
    assert display.best_.get_xy() == (column - 0.5, row - 0.5)


def test_kernels_and_metrics_are_labeled(ax):
    kernels = [lambda a, b: a @ b.T, lambda a, b: (a @ b.T) ** 2, RBF(0.5), "linear"]
    search = SVCCV(Cs=[1], kernels=kernels, cv=2, scoring=["accuracy", "roc_auc"], refit="roc_auc")
    results = search.fit(X, y).cv_results_
    for requested, metric in (None, "roc_auc"), ("accuracy", "accuracy"):
        display = SearchDisplay.from_estimator(search, metric=requested, ax=ax)
        assert np.array_equal(display.image_.get_array()[:, 0], results[f"mean_test_{metric}"])
    assert get_texts(ax.get_yticklabels()) == ["<lambda>", "<lambda>", "RBF(gamma=0.5)", "linear"]
    search.set_params(kernels=None, kernel="linear", refit=False).fit(X, y)
    assert SearchDisplay.from_estimator(search, metric="accuracy", ax=ax).scores.shape == (1, 1)
    with pytest.raises(ValueError, match=r"one of the scores \['accuracy', 'roc_auc'\]"):
        SearchDisplay.from_estimator(search, ax=ax)
    with pytest.raises(ValueError, match="refit=False"):
        BoundaryDisplay.from_estimator(search, X, y, ax=ax)


@pytest.mark.parametrize(
    ("scheme", "last_label"), [("ovo", "1 against 2"), ("ovr", "2 against the rest")]
)
def test_each_problems_curve_ends_below_the_tolerance(scheme, last_label, ax):
    model = SVC(multiclass=scheme).fit(X3, y3)
    display = ConvergenceDisplay.from_estimator(model, ax=ax)
    for line, points, iteration_count in zip(
        display.lines_, model.history_, model.n_iter_, strict=True
    ):
        assert line.get_xydata()[0].tolist() == points[0].tolist()
        assert line.get_xdata()[-1] == iteration_count
        assert 0 < line.get_ydata()[-1] < display.tol_line_.get_ydata()[0] == model.tol
    assert ax.get_yscale() == "log"
    assert get_texts(display.legend_.get_texts())[2] == last_label


def test_a_zero_violation_is_within_the_limits(ax):
    display = ConvergenceDisplay([np.array([[0, 2.0], [5, 0]])] * 9, list("abcdefghi"), 0.1).plot(
        ax
    )
    assert ax.get_ylim()[0] < display.lines_[0].get_ydata()[-1] == display.zero_line_.get_ydata()[0]
    assert get_texts(display.legend_.get_texts()) == [
        "each of 9 problems",
        "tol = 0.1",
        "exactly zero",
    ]


def test_the_kernel_matrix_is_sorted_by_class(ax):
    model, order = SVC().fit(X3, y3), np.argsort(y3, kind="stable")
    K = rbf_kernel(X3, gamma=model.gamma_)
    for fitted, rows in (model, X3), (SVC(kernel="precomputed").fit(K, y3), K):
        display = KernelMatrixDisplay.from_estimator(fitted, rows, y3, ax=ax)
        # Kernel objects evaluate in float32.
        assert np.allclose(display.image_.get_array(), K[np.ix_(order, order)], atol=1e-5)
    assert ax.get_xticks().tolist() == [9.5, 29.5, 49.5]
    assert [line.get_ydata()[0] for line in display.dividers_[::2]] == [19.5, 39.5]


def test_a_kernel_matrix_is_subsampled_centered_or_of_strings(ax):
    display = KernelMatrixDisplay.from_kernel(Linear(), X, max_samples=20, ax=ax)
    assert np.allclose(display.image_.get_array(), X[::3] @ X[::3].T, atol=1e-5)
    assert display.image_.norm(0) == 0.5
    display = KernelMatrixDisplay.from_kernel(Spectrum(2, False), ["banana", "nan"], ax=ax)
    assert display.image_.get_array().tolist() == [[9, 4], [4, 2]]


@pytest.mark.parametrize("input_type", ["dense", "sparse", "pipeline", "precomputed"])
def test_each_class_shows_the_support_vectors_with_the_largest_coefficients(input_type, ax):
    images, digits = (part[:60] for part in datasets.load_digits(n_class=3, return_X_y=True))
    model = SVC(C=10, kernel="precomputed" if input_type == "precomputed" else "rbf")
    estimator = make_pipeline(PCA(8), model) if input_type == "pipeline" else model
    rows = {"sparse": csr_array(images), "precomputed": images @ images.T}.get(input_type, images)
    estimator.fit(rows, digits)
    training_images = images if input_type in ("pipeline", "precomputed") else None
    display = SupportImagesDisplay.from_estimator(estimator, training_images, per_class=2, ax=ax)
    mosaic, magnitudes = display.image_.get_array(), np.zeros(60)
    magnitudes[model.support_] = abs(model.dual_coef_).sum(axis=0)
    assert mosaic.shape == (3 * 9 - 1, 2 * 9 - 1)
    for digit in range(3):
        expected = images[np.argmax(magnitudes * (digits == digit))]
        assert np.array_equal(mosaic[9 * digit :][:8, :8].ravel(), expected)
    if training_images is not None:
        for invalid_images in None, images[1:]:
            with pytest.raises(ValueError, match="training"):
                SupportImagesDisplay.from_estimator(estimator, invalid_images, ax=ax)


def test_images_need_not_be_square_or_have_classes(ax):
    model = OneClassSVM().fit(X)
    display = SupportImagesDisplay.from_estimator(model, image_shape=(2, 1), per_class=4, ax=ax)
    assert display.image_.get_array().shape == (2, 7)
    with pytest.raises(ValueError, match=r"image_shape.*2 features"):
        SupportImagesDisplay.from_estimator(model, ax=ax)


def test_user_text_is_not_parsed_as_mathtext():
    labels, frame = np.array(SPECIAL_TEXTS)[y3], pd.DataFrame(X3, columns=SPECIAL_TEXTS[:2])
    model, figure = SVC().fit(frame, labels), Figure(figsize=(16, 8), layout="constrained")
    axes = figure.subplots(2, 3).ravel()

    def compute_kernel(a, b):
        return a @ b.T

    compute_kernel.__name__ = SPECIAL_TEXTS[0]
    search = SVCCV(
        Cs=[1], kernels=[compute_kernel], cv=2, scoring={SPECIAL_TEXTS[0]: "accuracy"}
    ).fit(X, y)
    inputs, targets = (
        pd.DataFrame(X_1D, columns=SPECIAL_TEXTS[:1]),
        pd.Series(Y_1D, name=SPECIAL_TEXTS[0]),
    )
    boundary = BoundaryDisplay.from_estimator(model, frame, labels, ax=axes[0])
    convergence = ConvergenceDisplay.from_estimator(model, ax=axes[1])
    KernelMatrixDisplay.from_estimator(model, frame, labels, ax=axes[2])
    SupportImagesDisplay.from_estimator(model, image_shape=(1, 2), ax=axes[3])
    SearchDisplay.from_estimator(search, ax=axes[4])
    TubeDisplay.from_estimator(SVR().fit(inputs, targets), inputs, targets, ax=axes[5])
    # The first text is not valid mathtext, so parsing it would raise here.
    figure.draw_without_rendering()
    assert get_texts(boundary.legend_.get_texts())[:3] == SPECIAL_TEXTS
    assert get_texts(convergence.legend_.get_texts())[2] == "_hidden against a\\$b"
    assert (
        get_texts(axes[2].get_xticklabels())
        == get_texts(axes[3].get_yticklabels())
        == SPECIAL_TEXTS
    )
    assert get_texts(axes[4].get_yticklabels()) == [axes[0].get_xlabel()] == [axes[5].get_ylabel()]


def test_a_display_creates_a_figure_only_if_needed_and_preserves_rcparams(ax):
    pyplot.switch_backend("agg")
    settings, figures = dict(matplotlib.rcParams), pyplot.get_fignums()
    display = BoundaryDisplay.from_estimator(SVC().fit(X, y), X, y, ax=ax, legend=False)
    assert (display.ax_, display.figure_, ax.get_legend()) == (ax, ax.figure, None)
    assert pyplot.get_fignums() == figures
    assert display.plot() is display
    assert pyplot.get_fignums() == [*figures, display.figure_.number]
    display.figure_.draw_without_rendering()
    assert display.figure_.bbox.contains(*display.legend_.get_window_extent().max)
    pyplot.close(display.figure_)
    assert dict(matplotlib.rcParams) == settings


@pytest.mark.parametrize(
    ("display", "model", "data"),
    [
        (BoundaryDisplay, SVC(), (X, y)),
        (TubeDisplay, SVR(), (X, y)),
        (SearchDisplay, SVCCV(), ()),
        (ConvergenceDisplay, make_pipeline(StandardScaler(), SVC()), ()),
        (KernelMatrixDisplay, SVCCV(), (X,)),
        (SupportImagesDisplay, SVC(), ()),
    ],
)
def test_unfitted_and_scikit_learn_models_are_rejected(display, model, data):
    with pytest.raises(NotFittedError):
        display.from_estimator(model, *data)
    with pytest.raises(TypeError, match="got SVC from sklearn"):
        display.from_estimator(sklearn.svm.SVC().fit(X, y), *data)


@pytest.mark.parametrize(
    ("model", "data", "error", "message"),
    [
        (SVC(), (np.c_[X, X], y), ValueError, "two features, but X has 4"),
        (SVC(kernel=Spectrum()), (["abcd", "wxyz"], [0, 1]), ValueError, "not a table of numbers"),
        (SVC(kernel="precomputed"), (X @ X.T, y), ValueError, "precomputed"),
        (SVC(multiclass="ovr"), (X, np.c_[y, y3 == 0]), ValueError, "multi-label"),
        (SVR(), (X, y), TypeError, "classifier or one-class model.*got SVR"),
    ],
)
def test_models_without_a_2d_boundary_are_rejected(model, data, error, message):
    with pytest.raises(error, match=message):
        BoundaryDisplay.from_estimator(model.fit(*data), *data)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"X": X[:30], "y": y[:30]}, "60 training rows"),
        ({"X": X[::-1]}, "training rows, in the same order"),
        ({"y": None}, "y must be"),
        ({"y": 1 - y}, "training labels"),
        ({"grid_resolution": 1}, "grid_resolution"),
        ({"limits": [(1, 0), (0, 1)]}, "limits"),
    ],
)
def test_invalid_arguments_are_reported(overrides, message):
    for model in SVC(), make_pipeline(StandardScaler(), SVC()):
        with pytest.raises(ValueError, match=message):
            BoundaryDisplay.from_estimator(model.fit(X, y), **{"X": X, "y": y} | overrides)


def test_a_libsvm_model_reports_its_missing_attributes(tmp_path):
    jaxsvm.save_libsvm_model(SVC().fit(X, y), tmp_path / "model")
    model = jaxsvm.load_libsvm_model(tmp_path / "model")
    with pytest.raises(ValueError, match="no history_"):
        ConvergenceDisplay.from_estimator(model)
    with pytest.raises(ValueError, match="LIBSVM file"):
        BoundaryDisplay.from_estimator(model, X, y)


def test_without_matplotlib_the_error_names_the_extra():
    code = "import sys; sys.modules['matplotlib'] = None; import jaxsvm; print('ok'); jaxsvm.plot"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "ok\n"
    assert "ImportError: jaxsvm.plot needs Matplotlib. Install the `plot` extra" in result.stderr
