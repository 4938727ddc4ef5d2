"""The matrices of class pairs, assembled from blocks that the pairs have in common."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np

from jaxsvm.gram.base import Gram, GramWrapper, write_transpose
from jaxsvm.runtime.memory import Workspace


class ClassBlockGram(GramWrapper):
    """Caches the block within each class, and computes a block between two classes only once."""

    def __init__(self, source: Gram, boundaries: Sequence[int], max_bytes: float):
        super().__init__(source)
        self._boundaries, self._free_bytes = np.array(boundaries), max_bytes
        self._class_rows = [np.arange(*ends) for ends in pairwise(boundaries)]
        self._diagonal_blocks: dict[int, np.ndarray] = {}

    def stack_submatrices(self, rows: np.ndarray, size: int, workspace: Workspace) -> np.ndarray:
        """Assemble the matrices if `rows` are whole class pairs, and not a working set."""
        pairs = (self._boundaries.searchsorted(rows[:, [0, -1]], "right") - 1).tolist()
        if len(np.unique(rows[0])) != sum(len(self._class_rows[index]) for index in pairs[0]):
            return self.source.stack_submatrices(rows, size, workspace)
        out = workspace.get_buffer((len(rows), size, size), self.backend.dtype)
        blocks = self._iterate_cross_blocks(pairs)
        for (first, second), block, matrix in zip(pairs, blocks, out, strict=True):
            head, tail = slice(len(block)), slice(len(block), sum(block.shape))
            matrix[head, head] = self._get_diagonal_block(first)
            matrix[tail, tail] = self._get_diagonal_block(second)
            matrix[head, tail] = block
            write_transpose(block, matrix[tail, head])
        return out

    def _iterate_cross_blocks(self, pairs: list[list[int]]) -> Iterator[np.ndarray]:
        """Yield each pair's block, from one strip for all pairs with the same first class."""
        for first, group in groupby(pairs, lambda pair: pair[0]):
            columns = [self._class_rows[second] for _, second in group]
            strip, start = self.compute_block(self._class_rows[first], np.concatenate(columns)), 0
            for each in columns:
                yield strip[:, start : (start := start + len(each))]

    def _get_diagonal_block(self, index: int) -> np.ndarray:
        if (block := self._diagonal_blocks.get(index)) is None:
            block = self.compute_block(self._class_rows[index], self._class_rows[index])
            if block.nbytes <= self._free_bytes:
                self._diagonal_blocks[index] = block
                self._free_bytes -= block.nbytes
        return block
