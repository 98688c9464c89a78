"""Rows of a file, kept in memory in as few bytes as hold them exactly."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from sc_cirrl._data._storage._blocks import Block, stack


def _narrowed(values: np.ndarray) -> np.ndarray:
    low, high = values.min(initial=0), values.max(initial=0)
    if not 0 <= low <= high < 2**16:
        return values.copy()
    whole = values.astype(np.uint8 if high < 2**8 else np.uint16)
    return whole if np.array_equal(whole, values) else values.copy()


@dataclass(frozen=True)
class Packed:
    """One block. Sparse counts take three bytes each, not eight."""

    shape: tuple[int, int]
    #: The dense values alone, or CSR's data, indices and indptr.
    parts: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, block: Block) -> "Packed":
        if isinstance(block, np.ndarray) and np.count_nonzero(block[::16]) > 0.3 * block[::16].size:
            return cls(block.shape, (_narrowed(block),))
        csr = sparse.csr_array(block)
        indices = csr.indices.astype(np.uint16 if csr.shape[1] <= 2**16 else np.int32)
        return cls(csr.shape, (_narrowed(csr.data), indices, csr.indptr))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def __getitem__(self, rows: slice) -> Block:
        if len(self.parts) == 1:
            return self.parts[0][rows]
        (data, indices, indptr), (start, stop, _) = self.parts, rows.indices(self.shape[0])
        span, pointers = slice(indptr[start], indptr[stop]), indptr[start : stop + 1] - indptr[start]
        return sparse.csr_array((data[span], indices[span].astype(np.int32), pointers), (stop - start, self.shape[1]))


class PackedRows:
    """Packed blocks, one under the other, that are sliced as one matrix."""

    def __init__(self, blocks: list[Packed]) -> None:
        self.blocks, self.edges = blocks, np.cumsum([0, *(block.shape[0] for block in blocks)])
        self.shape = (int(self.edges[-1]), blocks[0].shape[1])
        self.is_sparse = all(len(block.parts) > 1 for block in blocks)

    def __getitem__(self, rows: slice) -> Block:
        start, stop, _ = rows.indices(self.shape[0])
        overlapped = np.flatnonzero((self.edges[:-1] < stop) & (self.edges[1:] > start))
        return stack([self.blocks[i][max(start - self.edges[i], 0) : stop - self.edges[i]] for i in overlapped])
