"""Drawing the training sample, in one pass over the matrix that also keeps the rows needed later."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sc_cirrl._data._blocks import Annotations, Block, dense, evenly_spaced, stored_values, take_columns
from sc_cirrl._data._genes import Survey
from sc_cirrl._data._matrix import HELD_BYTES, Matrix, Packed, PackedRows
from sc_cirrl._data._problem import Problem
from sc_cirrl._data._split import draw, training_groups, training_pool
from sc_cirrl._data._stream import has_counts
from sc_cirrl._utils._messages import logger


@dataclass(frozen=True)
class Sample:
    """The cells that the stages will learn from, still as they are stored."""

    #: For every cell of the screen: whether it has counts and is within `mask_obs`, and its training group or −1.
    is_usable: np.ndarray
    group: np.ndarray
    #: The sample's positions, and a mark on those of its cells that have some response.
    rows: np.ndarray
    is_measured: np.ndarray
    #: These hold the sample and every cell, in memory if that is possible.
    matrix: Matrix
    whole_matrix: Matrix
    survey: Survey


@dataclass(frozen=True)
class _Census:
    has_counts: np.ndarray
    #: Marks the cells in which some gene response is a number.
    has_gene_response: np.ndarray
    #: The matrix in memory, whole or for some cells; or still in its file.
    matrix: Matrix


def _count_block(
    genes: np.ndarray, responses: np.ndarray, cells: Annotations, block: Block
) -> tuple[np.ndarray, np.ndarray, Packed | None]:
    """The cells to keep are those marked as selected."""
    kept, has_response = None, np.full(len(cells), len(responses) > 0)
    if cells.is_selected.any():
        kept = Packed.of(block if cells.is_selected.all() else block[np.flatnonzero(cells.is_selected)])
    if len(responses) and not np.isfinite(stored_values(block).sum()):
        has_response = np.isfinite(dense(take_columns(block, responses))).any(axis=1)
    return has_counts(genes, cells, block), has_response, kept


def _rows_to_hold(matrix: Matrix, cells: Annotations, wanted: list[np.ndarray]) -> np.ndarray:
    """Mark every cell if the whole of a file can be held, or else the first of the wanted sets that can."""
    is_held = np.zeros(len(cells), bool)
    if not matrix.in_memory:
        some = Packed.of(matrix.read(cells[len(cells) // 2 : len(cells) // 2 + min(256, matrix.block_rows)]))
        room = HELD_BYTES / some.nbytes * some.shape[0]
        # With a cluster, the workers read the file again rather than be sent all of it.
        options = wanted if matrix.client is not None else [cells.rows, *wanted]
        is_held[next((rows for rows in options if len(rows) <= room), [])] = True
    return is_held


def _take_census(problem: Problem, wanted: list[np.ndarray]) -> _Census:
    """Read every cell once. The problem keeps a census that serves any split, so that other folds need not."""
    if "census" in problem.kept:
        return problem.kept["census"]
    matrix, own = problem.source.matrix, problem.own_columns
    cells = replace(problem.cells, values=problem.cells.values[:, :0], background=None)
    is_held, flags, n_bytes = _rows_to_hold(matrix, cells, wanted), [], 0
    blocks: list[Packed] = []
    count = partial(_count_block, problem.source.genes_but(own), own)
    for *block_flags, kept in matrix.map(count, replace(cells, is_selected=is_held)):
        flags.append(block_flags)
        n_bytes += 0 if kept is None else kept.nbytes
        if n_bytes > 1.25 * HELD_BYTES:  # the rows that were tried were not typical
            blocks.clear()
        elif kept is not None:
            blocks.append(kept)
    if blocks:
        matrix = Matrix(PackedRows(blocks), is_sound=True, held_rows=None if is_held.all() else np.flatnonzero(is_held))
    counted, measured = (np.concatenate(parts) for parts in zip(*flags, strict=True))
    census = _Census(counted, measured, matrix)
    if matrix.held_rows is None and matrix.in_memory:
        problem.kept["census"] = census
    return census


def _is_still_fair(rows: np.ndarray, group: np.ndarray, is_measured: np.ndarray, max_cells: int) -> bool:
    """Whether a sample that was drawn before the census has lost little by it, and no group."""
    n_cells, n_measured = (min(marked.sum(), max_cells) for marked in (group >= 0, is_measured & (group >= 0)))
    is_full = len(rows) >= 0.95 * n_cells and is_measured[rows].sum() >= 0.95 * n_measured
    return bool(is_full and np.isin(group[group >= 0], group[rows]).all())


def draw_sample(problem: Problem, is_held: np.ndarray, seed: int) -> Sample:
    """Empty cells show only in the matrix. The sample is drawn before it is read, and again only if they were many."""
    cells, source, max_cells = problem.cells, problem.source, problem.selection.max_cells
    grouping = training_pool if problem.has_many_guides else training_groups
    group = grouping(problem.labels, cells.is_selected, is_held, problem.selection.min_cells)
    has_value = ~np.isnan(cells.values).all(axis=1) | (problem.response_source is not None)
    rows = draw(group, cells.batch, has_value | (len(problem.own_columns) > 0), max_cells, seed)
    surveyed = rows[evenly_spaced(len(rows), source.survey_size)]
    census = _take_census(problem, [rows, surveyed])

    is_usable, is_measured = cells.is_selected & census.has_counts, has_value | census.has_gene_response
    if n_empty := (cells.is_selected & ~is_usable).sum():
        logger.info(f"Left out {n_empty:,} cells with no counts.")
        group = grouping(problem.labels, is_usable, is_held, problem.selection.min_cells)
    rows, surveyed = rows[group[rows] >= 0], surveyed[group[surveyed] >= 0]
    if not _is_still_fair(rows, group, is_measured, max_cells):
        rows = draw(group, cells.batch, is_measured, max_cells, seed)
        surveyed = rows[evenly_spaced(len(rows), source.survey_size)]
        census = census if census.matrix.holds(rows) else _take_census(problem, [rows, surveyed])

    def holding(wanted: np.ndarray) -> Matrix:
        return census.matrix if census.matrix.holds(wanted) else source.matrix

    whole_matrix = holding(cells.rows) if source.matrix.client is None else source.matrix
    survey = Survey.of(replace(source, matrix=holding(surveyed)), cells[surveyed], cells.depth[rows])
    return Sample(is_usable, group, rows, is_measured[rows], holding(rows), whole_matrix, survey)
