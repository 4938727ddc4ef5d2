"""Recognise the USPS digits with polynomial kernels, after Boser, Guyon and Vapnik (1992)."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

import numpy as np
from scipy import ndimage
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import normalize

import experiment
from experiment import SEED, Result, Settings, Trial, build_grid, print_trial
from jaxsvm import SVC, SVCCV
from jaxsvm.kernels import Polynomial
from public_data import Split, load_dataset

IMAGE_SIZE, BACKGROUND = 16, -1.0
FOLDS = StratifiedKFold(3, shuffle=True, random_state=SEED)
INITIAL_SETTINGS: Settings = {
    "smoothing": 0.0,
    "normalise": "length",
    "degree": 4,
    "multiclass": "ovr",
}
# Each stage varies its settings and C, and keeps the others at their best so far.
SEARCH_STAGES = [
    build_grid(smoothing=[0.0, 0.5, 0.75, 1.0]),
    build_grid(normalise=["none", "length", "mean and length"], degree=[3, 4, 5, 7]),
    build_grid(multiclass=["ovr", "ovo"]),
]
C_VALUES = [1.0, 10.0, 100.0]
DISTORTION_SETS = [
    [],
    ["shifts"],
    ["shifts", "diagonals"],
    ["shifts", "rotations", "strokes"],
    ["shifts", "diagonals", "rotations", "strokes"],
]


def shift_images(images: np.ndarray, down: int, right: int) -> np.ndarray:
    return ndimage.shift(images, (0, down, right), order=0, cval=BACKGROUND)


def rotate_images(images: np.ndarray, degrees: float) -> np.ndarray:
    return ndimage.rotate(
        images, degrees, (1, 2), reshape=False, order=1, mode="grid-constant", cval=BACKGROUND
    )


def change_stroke_width(images: np.ndarray, rank_filter: Callable[..., np.ndarray]) -> np.ndarray:
    """Move each pixel halfway to the darkest or lightest of itself and its four neighbours."""
    cross = ndimage.generate_binary_structure(2, 1)[None]
    return (images + rank_filter(images, footprint=cross)) / 2


DISTORTIONS: dict[str, list[Callable[[np.ndarray], np.ndarray]]] = {
    "shifts": [
        partial(shift_images, down=d, right=r) for d, r in [(-1, 0), (1, 0), (0, -1), (0, 1)]
    ],
    "diagonals": [partial(shift_images, down=d, right=r) for d in (-1, 1) for r in (-1, 1)],
    "rotations": [partial(rotate_images, degrees=degrees) for degrees in (-10, 10)],
    "strokes": [
        partial(change_stroke_width, rank_filter=f)
        for f in (ndimage.maximum_filter, ndimage.minimum_filter)
    ],
}


def extract_features(images: np.ndarray, settings: Settings) -> np.ndarray:
    """Smooth and flatten each image independently, to a row of norm at most 1."""
    sigma = settings["smoothing"]
    smoothed = ndimage.gaussian_filter(images, (0, sigma, sigma), mode="constant", cval=BACKGROUND)
    rows = smoothed.reshape(len(images), -1)
    if settings["normalise"] == "mean and length":
        rows = rows - rows.mean(axis=1, keepdims=True)
    return rows / IMAGE_SIZE if settings["normalise"] == "none" else normalize(rows)


def fit_model(images: np.ndarray, y: np.ndarray, settings: Settings) -> SVC:
    kernel = Polynomial(settings["degree"])
    model = SVC(kernel=kernel, C=settings["C"], multiclass=settings["multiclass"])
    return model.fit(extract_features(images, settings), y)


def fit_virtual_vectors(model: SVC, images: np.ndarray, y: np.ndarray, settings: Settings) -> SVC:
    """Refit to the support vectors and their distortions, if `settings["virtual"]` has any."""
    if not settings["virtual"]:
        return model
    support, labels = images[model.support_], y[model.support_]
    copies = [distort(support) for name in settings["virtual"] for distort in DISTORTIONS[name]]
    return fit_model(np.concatenate([support, *copies]), np.tile(labels, 1 + len(copies)), settings)


def count_errors(model: SVC, images: np.ndarray, y: np.ndarray, settings: Settings) -> int:
    return int((model.predict(extract_features(images, settings)) != y).sum())


def select_best_trial(trials: list[Trial]) -> Trial:
    """Return the trial with the lowest validation error; the earliest wins ties."""
    return min(trials, key=attrgetter("validation"))


def search_C(images: np.ndarray, y: np.ndarray, settings: Settings) -> Trial:
    """Cross-validate the settings, and add the best C to them."""
    search = SVCCV(
        kernels=[Polynomial(settings["degree"])],
        Cs=C_VALUES,
        multiclass=settings["multiclass"],
        cv=FOLDS,
        scoring=lambda model, X, y_true: -np.sum(model.predict(X) != y_true),
        refit=False,
    ).fit(extract_features(images, settings), y)
    error_count = round(-search.best_score_ * search.n_splits_)
    return Trial(settings | {"C": search.best_params_["C"]}, error_count / len(y))


def search_settings(images: np.ndarray, y: np.ndarray) -> list[Trial]:
    """Search the stages in order, skipping settings that were already evaluated."""
    trials: list[Trial] = []
    for stage in SEARCH_STAGES:
        base_settings = select_best_trial(trials).settings if trials else INITIAL_SETTINGS
        for overrides in stage:
            if not trials or base_settings | overrides not in [trial.settings for trial in trials]:
                trials.append(print_trial(search_C(images, y, base_settings | overrides)))
    return trials


def search_distortions(images: np.ndarray, y: np.ndarray, settings: Settings) -> list[Trial]:
    """Cross-validate each set of distortions, applied to a fold's own support vectors only."""
    folds = [
        (fit_model(images[train], y[train], settings), train, validation)
        for train, validation in FOLDS.split(images, y)
    ]

    def compute_validation_error(candidate: Settings) -> float:
        return sum(
            count_errors(
                fit_virtual_vectors(model, images[train], y[train], candidate),
                images[validation],
                y[validation],
                settings,
            )
            for model, train, validation in folds
        ) / len(y)

    candidates = [settings | {"virtual": names} for names in DISTORTION_SETS]
    return [
        print_trial(Trial(candidate, compute_validation_error(candidate)))
        for candidate in candidates
    ]


def run_experiment(data: Split) -> list[Result]:
    """Choose the settings on the training set, then test without and with virtual examples."""
    images, y = data.X.reshape(-1, IMAGE_SIZE, IMAGE_SIZE), data.y
    base_trials = search_settings(images, y)
    settings = select_best_trial(base_trials).settings
    virtual_trials = search_distortions(images, y, settings)
    base_model = fit_model(images, y, settings)
    virtual_model = fit_virtual_vectors(
        base_model, images, y, select_best_trial(virtual_trials).settings
    )

    def compute_test_error(model: SVC) -> float:
        test_images = data.X_test.reshape(-1, IMAGE_SIZE, IMAGE_SIZE)
        return count_errors(model, test_images, data.y_test, settings) / len(test_images)

    return [
        Result(
            "polynomial SVM",
            compute_test_error(base_model),
            "3.2%",
            select_best_trial(base_trials),
            base_trials,
        ),
        Result(
            "virtual support vectors",
            compute_test_error(virtual_model),
            "3.2%",
            select_best_trial(virtual_trials),
            virtual_trials,
        ),
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    experiment.run_command(
        "USPS", "error rate", partial(load_dataset, "usps"), run_experiment, arguments
    )


if __name__ == "__main__":
    main()
