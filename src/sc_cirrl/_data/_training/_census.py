"""The first pass over the matrix: which cells have counts and a response. It keeps the rows needed later."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._storage._blocks import Block, dense, row_totals, stored_values, take_columns
from sc_cirrl._data._storage._matrix import Matrix
from sc_cirrl._data._storage._packed import Packed, PackedRows
from sc_cirrl._data._values._depth import has_counts

#: The most that is kept in memory of a matrix on disk.
HELD_BYTES = 8e8


@dataclass(frozen=True)
class Census:
    has_counts: np.ndarray
    #: Marks the cells in which some gene response is a number.
    has_gene_response: np.ndarray
    #: The matrix in memory, whole or for the wanted cells; or still in its file, if even those are too many.
    matrix: Matrix

    def holds(self, rows: np.ndarray) -> bool:
        return self.matrix.held_rows is None or bool(np.isin(rows, self.matrix.held_rows).all())


def _has_gene_response(responses: np.ndarray, block: Block) -> np.ndarray:
    if not len(responses) or np.isfinite(stored_values(block).sum()):
        return np.full(block.shape[0], len(responses) > 0)
    return np.isfinite(dense(take_columns(block, responses))).any(axis=1)


def _glimpse(genes: np.ndarray, block: Block) -> np.ndarray:
    """See `has_counts`. Of a sparse row, the first stored value nearly always tells."""
    if isinstance(block, np.ndarray) or not block.nnz:
        return row_totals(block, genes)
    first = np.minimum(block.indptr[:-1], block.nnz - 1)
    return np.where((np.diff(block.indptr) > 0) & np.isin(block.indices[first], genes), block.data[first], 0)


def _count_block(
    genes: np.ndarray, responses: np.ndarray, keeps: bool, cells: Annotations, block: Block
) -> tuple[np.ndarray, np.ndarray, Packed | None]:
    """The cells to keep are those marked as selected."""
    kept = None
    if keeps and cells.is_selected.any():
        kept = Packed.of(block if cells.is_selected.all() else block[np.flatnonzero(cells.is_selected)])
    return has_counts(genes, cells, block, _glimpse(genes, block)), _has_gene_response(responses, block), kept


def _rows_that_fit(matrix: Matrix, cells: Annotations, wanted: np.ndarray) -> np.ndarray:
    """Mark every cell if the whole matrix can be held, or else the wanted ones if those can."""
    is_kept = np.zeros(len(cells), bool)
    if not matrix.in_memory:
        middle = len(cells) // 2
        some = Packed.of(matrix.read(cells[middle : middle + min(256, matrix.block_rows)]))
        n_fit = HELD_BYTES / some.nbytes * some.shape[0]
        # With a cluster, the workers read the file again rather than be sent all of it.
        is_kept[slice(None) if len(cells) <= n_fit and matrix.client is None else wanted] = len(wanted) <= n_fit
    return is_kept


def take_census(
    matrix: Matrix, cells: Annotations, genes: np.ndarray, responses: np.ndarray, wanted: np.ndarray
) -> Census:
    """Read every cell once. `genes` tell an empty cell, and `wanted` are the likely training sample."""
    is_kept = _rows_that_fit(matrix, cells, wanted)
    count = partial(_count_block, genes, responses, bool(is_kept.any()))
    blocks: list[Packed] = []
    flags, n_bytes = [], 0
    for *block_flags, kept in matrix.map(count, cells.selecting(is_kept)):
        flags.append(block_flags)
        n_bytes += 0 if kept is None else kept.nbytes
        if n_bytes > 1.25 * HELD_BYTES:  # the rows that were tried were not typical
            blocks.clear()
        elif kept is not None:
            blocks.append(kept)
    if blocks:
        matrix = Matrix(PackedRows(blocks), held_rows=None if is_kept.all() else np.flatnonzero(is_kept))
    counted, measured = (np.concatenate(parts) for parts in zip(*flags, strict=True))
    return Census(counted, measured, matrix)
