"""Kernels on raw strings, as inner products of sparse counts of substrings.

A substring's column is a 63-bit hash of its characters, so no vocabulary is kept. Among a million
distinct substrings, the probability of any collision is under one in ten million.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import field

import numpy as np
from scipy import sparse

from jaxsvm.kernels.derived import Mapped
from jaxsvm.kernels.numeric import Linear
from jaxsvm.kernels.pairwise import compute_squared_norms
from jaxsvm.runtime.arrays import pytree_dataclass
from jaxsvm.runtime.containers import Rows, count_rows, is_matrix, mix_bits

_COLUMN_COUNT = np.iinfo(np.int64).max


class StringKernel(Mapped):
    """The inner product of weighted counts of substrings."""

    normalize: bool
    kernel = Linear()
    accepts_objects = True

    def _hash_substrings(self, X: Rows, name: str) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield substrings' rows, offsets and hashes, for each length up to the field `name`."""
        max_length = getattr(self, name)
        if not isinstance(max_length, int | np.integer) or max_length < 1:
            raise ValueError(f"{name} must be a whole number, one or more; got {max_length!r}.")
        texts = self._validate_strings(X)
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        characters = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
        rows, starts = np.repeat(np.arange(len(texts)), lengths), np.arange(len(characters))
        offsets = starts - (lengths.cumsum() - lengths)[rows]
        remaining, hashes = lengths[rows] - offsets, np.zeros(len(rows), np.uint64)
        for length in range(1, max_length + 1):
            mask = remaining >= length
            rows, offsets, starts, remaining = (v[mask] for v in (rows, offsets, starts, remaining))
            hashes = mix_bits(hashes[mask] ^ characters[starts + length - 1])
            yield rows, offsets, hashes
            if not len(rows):
                break

    def _validate_strings(self, X: Rows) -> list[str]:
        name = type(self).__name__
        texts: np.ndarray = np.zeros((0, 0)) if is_matrix(X) else np.asarray(X, object)
        if texts.shape[1:] not in ((), (1,)):
            raise ValueError(f"{name} takes one string per row; got shape {np.shape(X)}.")
        for row, text in enumerate(texts.ravel()):
            if not isinstance(text, str):
                raise ValueError(f"{name} takes strings, but row {row} is {text!r:.60}.")
        return texts.ravel().tolist()

    def _build_features(
        self, X: Rows, rows: np.ndarray, hashes: np.ndarray, values: np.ndarray
    ) -> sparse.csr_array:
        columns = (hashes % np.uint64(_COLUMN_COUNT)).astype(np.int64)
        features = sparse.csr_array((values, (rows, columns)), (count_rows(X), _COLUMN_COUNT))
        if self.normalize:
            norms = np.sqrt(compute_squared_norms(features))
            features.data /= norms.repeat(np.diff(features.indptr))
        return features


@pytree_dataclass
class Spectrum(StringKernel):
    """k(x, y) = Σ count(s in x) count(s in y), over all strings s of `k` characters.

    Leslie, Eskin and Noble (2002). With `normalize`, that is divided by √(k(x, x) k(y, y)). A
    string shorter than `k` has similarity 0 to every string.

    >>> Spectrum(k=2, normalize=False)(["banana", "nan", ""]).tolist()
    [[9.0, 4.0, 0.0], [4.0, 2.0, 0.0], [0.0, 0.0, 0.0]]
    """

    k: int = field(default=3, metadata={"static": True})
    normalize: bool = field(default=True, metadata={"static": True})

    def transform(self, X: Rows) -> Rows:
        ((rows, _, hashes),) = deque(self._hash_substrings(X, "k"), maxlen=1)
        return self._build_features(X, rows, hashes, np.ones(len(rows)))


@pytree_dataclass
class WeightedDegree(StringKernel):
    """k(x, y) = Σₖ βₖ (the number of k-substrings at the same index in x and y), k ≤ `degree`.

    Rätsch and Sonnenburg (2004), with βₖ = 2 (degree - k + 1) / (degree (degree + 1)). Strings are
    aligned at their starts. With `normalize`, it is divided by √(k(x, x) k(y, y)).

    >>> WeightedDegree(degree=1)(["GATTACA"], ["GATT", "CATTAGA"]).round(3).tolist()
    [[4.0, 5.0]]
    """

    degree: int = field(default=3, metadata={"static": True})
    normalize: bool = field(default=False, metadata={"static": True})

    def transform(self, X: Rows) -> Rows:
        entries = []
        for k, (rows, offsets, hashes) in enumerate(self._hash_substrings(X, "degree"), start=1):
            weight = 2 * (self.degree - k + 1) / (self.degree * (self.degree + 1))
            positional_hashes = mix_bits(hashes + mix_bits(~offsets))
            entries.append((rows, positional_hashes, np.full(len(rows), weight**0.5)))
        return self._build_features(X, *map(np.concatenate, zip(*entries, strict=True)))
