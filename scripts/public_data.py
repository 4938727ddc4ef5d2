"""The public data sets, from a data directory or, without one, from OpenML."""

import gzip
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix, issparse
from sklearn.datasets import fetch_openml, make_classification, make_moons
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import StandardScaler

# Where Debian's dataset-fashion-mnist package puts its files.
DEBIAN_FASHION_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


class Split(NamedTuple):
    """Training and test data."""

    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray

    def standardise_features(self) -> "Split":
        scaler = StandardScaler().fit(self.X)
        return Split(scaler.transform(self.X), self.y, scaler.transform(self.X_test), self.y_test)

    def to_sparse(self) -> "Split":
        return self._replace(X=csr_matrix(self.X), X_test=csr_matrix(self.X_test))

    def to_tf_idf(self, **options: Any) -> "Split":
        vectoriser = TfidfVectorizer(sublinear_tf=True, **options)
        X = vectoriser.fit_transform(self.X)
        return self._replace(X=X, X_test=vectoriser.transform(self.X_test))

    def select_classes(self, *classes: int) -> "Split":
        train, test = np.isin(self.y, classes), np.isin(self.y_test, classes)
        return Split(self.X[train], self.y[train], self.X_test[test], self.y_test[test])


class OpenMLSource(NamedTuple):
    """A data set's name and version on OpenML, and its training and test row counts."""

    name: str
    version: int
    train_row_count: int
    test_row_count: int
    shuffle: bool = True
    standardise: bool = False


# OpenML joins training and test files, so these splits match the data directory's in size only.
OPENML_SOURCES = {
    "a9a": OpenMLSource("a9a", 1, 32561, 16281),
    "ijcnn1": OpenMLSource("ijcnn", 1, 49990, 91701),
    "cod_rna": OpenMLSource("codrna", 1, 47628, 11907, standardise=True),
    "w8a": OpenMLSource("w8a", 1, 39799, 9950),
    "usps": OpenMLSource("USPS", 2, 7291, 2007, shuffle=False),
    "letter": OpenMLSource("letter", 1, 16000, 4000, shuffle=False),
    "housing": OpenMLSource("houses", 1, 16512, 4128),
    "fashion": OpenMLSource("Fashion-MNIST", 1, 60000, 10000, shuffle=False),
}


def load_dataset(name: str, directory: Path | None) -> Split:
    """Read `name.npz` from `directory`, or download the data set if that is None."""
    if directory is None and name not in OPENML_SOURCES:
        raise SystemExit(f"Data set {name!r} is not on OpenML: pass its directory as --data.")
    if directory is None:
        return download_dataset(name)
    with np.load(directory / f"{name}.npz") as arrays:
        X, X_test = (arrays[key].astype(np.float64) for key in ("X_train", "X_test"))
        return Split(X, arrays["y_train"], X_test, arrays["y_test"])


def download_dataset(name: str) -> Split:
    """Fetch a data set through scikit-learn, which caches it in its data home."""
    source = OPENML_SOURCES[name]
    X, labels = fetch_openml(source.name, version=source.version, return_X_y=True, as_frame=False)
    y = labels if labels.dtype.kind in "fi" else np.unique(labels, return_inverse=True)[1]
    order = np.random.default_rng(0).permutation(len(y)) if source.shuffle else np.arange(len(y))
    train, test = (
        order[: source.train_row_count],
        order[source.train_row_count :][: source.test_row_count],
    )
    X = (X.toarray() if issparse(X) else X).astype(np.float64)
    split = Split(X[train], y[train], X[test], y[test])
    return split.standardise_features() if source.standardise else split


def load_fashion(directory: Path | None) -> Split:
    """Load Fashion-MNIST, in [0, 1], from IDX files in `directory` or Debian's, else OpenML."""
    for candidate in filter(None, (directory, DEBIAN_FASHION_DIRECTORY)):
        if (candidate / "train-images-idx3-ubyte.gz").exists():
            split = Split(*_read_idx(candidate, "train"), *_read_idx(candidate, "t10k"))
            break
    else:
        split = download_dataset("fashion")
    return split._replace(X=split.X / 255, X_test=split.X_test / 255)


def _read_idx(directory: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    def read_array(kind: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((directory / f"{part}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    return read_array("images-idx3", 16).reshape(-1, 784), read_array("labels-idx1", 8)


def load_housing(directory: Path | None) -> Split:
    """Load California house prices, with features and targets standardised."""
    split = load_dataset("housing", directory).standardise_features()
    y, y_test = split.y.astype(np.float64), split.y_test.astype(np.float64)
    return split._replace(y=(y - y.mean()) / y.std(), y_test=(y_test - y.mean()) / y.std())


def generate_moons(row_count: int = 30_000, noise: float = 0.3) -> Split:
    """Generate two noisy half-moons."""
    train = make_moons(row_count, noise=noise, random_state=0)
    test = make_moons(10_000, noise=noise, random_state=1)
    return Split(*train, *test).standardise_features()


def generate_dense(row_count: int) -> Split:
    """Generate noisy dense rows of 50 features. The test set is the first 10,000."""
    X, y = make_classification(row_count, 50, n_informative=20, flip_y=0.05, random_state=0)
    return Split(X, y, X[:10000], y[:10000]).standardise_features()


def generate_sparse(
    row_count: int = 50_000, feature_count: int = 1_000_000, nonzeros_per_row: int = 100
) -> Split:
    """Generate high-dimensional sparse rows. The test set is the first 2,000."""
    rng, nonzero_count = np.random.default_rng(0), row_count * nonzeros_per_row
    csr_arrays = (
        rng.random(nonzero_count),
        rng.integers(0, feature_count, nonzero_count),
        np.arange(0, nonzero_count + 1, nonzeros_per_row),
    )
    X = csr_matrix(csr_arrays, (row_count, feature_count))
    y = X @ rng.normal(size=feature_count) > 0
    return Split(X, y, X[:2000], y[:2000])


def load_texts(name: str, directory: Path | None, target: str = "label") -> Split:
    """Read the raw strings of `name.jsonl.gz`."""
    if directory is None:
        raise SystemExit(f"Data set {name!r} is not on OpenML: pass its directory as --data.")
    with gzip.open(directory / f"{name}.jsonl.gz", "rt", encoding="utf-8") as file:
        records = [json.loads(line) for line in file]
    X, y, X_test, y_test = (
        [record[key] for record in records if record["split"] == split]
        for split in ("train", "test")
        for key in ("text", target)
    )
    dtype = object if target == "topics" else None
    return Split(X, np.array(y, dtype), X_test, np.array(y_test, dtype))


def load_movies(directory: Path | None) -> Split:
    """Load the movie reviews as TF-IDF rows, labelled 1 if they are positive."""
    split = load_texts("movie_reviews", directory).to_tf_idf()
    return split._replace(y=1 * (split.y == "pos"), y_test=1 * (split.y_test == "pos"))


def load_reuters(directory: Path | None) -> Split:
    """Load Reuters' ModApte split as TF-IDF rows, with the 90 topics found in both parts."""
    split = load_texts("reuters", directory, "topics").to_tf_idf(min_df=3, stop_words="english")
    topics = sorted(set().union(*split.y) & set().union(*split.y_test))
    y, y_test = (
        np.array([[topic in document_topics for topic in topics] for document_topics in part], int)
        for part in (split.y, split.y_test)
    )
    return split._replace(y=y, y_test=y_test)


def compute_break_even(y_true: np.ndarray, scores: np.ndarray) -> float:
    """Return micro-averaged precision where it equals recall, with one threshold for all labels.

    There, the number of predicted positives equals the number of actual positives. Scores tied
    at the threshold count fractionally, which gives the mean over all their orderings.
    """
    positive_count = y_true.sum()
    threshold = np.sort(scores, axis=None)[-positive_count]
    above, tied = y_true[scores > threshold], y_true[scores == threshold]
    return float((above.sum() + (positive_count - len(above)) * tied.mean()) / positive_count)
