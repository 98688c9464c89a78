"""Splitting the cells and drawing the training sample, in one pass over the matrix."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._batches import refuse_short_batches
from sc_cirrl._data._problem import Problem
from sc_cirrl._data._storage._matrix import Matrix
from sc_cirrl._data._training._census import Census, take_census
from sc_cirrl._data._training._split import Split
from sc_cirrl._utils._groups import balanced_sample
from sc_cirrl._utils._messages import logger

_MIN_CONTROLS = 40


@dataclass(frozen=True)
class Sample:
    """The cells that the stages will learn from, still as they are stored."""

    split: Split
    cells: Annotations
    #: Holds these cells, in memory if that is possible.
    matrix: Matrix
    #: Holds every cell.
    whole_matrix: Matrix

    @property
    def env(self) -> np.ndarray:
        return self.split.env[self.cells.rows]

    @property
    def fold(self) -> np.ndarray:
        return self.split.fold[self.cells.rows]

    @property
    def is_visible(self) -> np.ndarray:
        """(folds + 1, cells): what the model without each fold may learn from, and lastly the full model."""
        without = [~hidden[self.env] & (self.fold != fold) for fold, hidden in enumerate(self.split.folds.is_hidden)]
        return np.array([*without, np.ones(len(self.cells), bool)])

    def is_visible_among(self, some: Annotations) -> np.ndarray:
        return self.is_visible[:, np.searchsorted(self.cells.rows, some.rows)]


def _measured_first(group: np.ndarray, is_measured: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """At most `size` positions from every group in turn. Cells without a response only fill the room that is left."""
    measured, others = np.flatnonzero(is_measured), np.flatnonzero(~is_measured)
    # A group with no measured cell still needs some cells, for the representation.
    bare = others[~np.isin(group[others], group[measured])]
    first = np.append(measured, bare[balanced_sample(group[bare], size // 2, rng)])
    first = first[balanced_sample(group[first], size, rng)]
    rest = np.setdiff1d(others, first, assume_unique=True)
    return np.append(first, rest[balanced_sample(group[rest], size - len(first), rng)])


def _draw(env: np.ndarray, batch: np.ndarray, is_measured: np.ndarray, max_cells: int, seed: int) -> np.ndarray:
    """At most `max_cells` training cells: some of every perturbation, and a fifth kept for every batch's controls."""
    controls, perturbed = np.flatnonzero(env == 0), np.flatnonzero(env > 0)
    if len(controls) + len(perturbed) <= max_cells:
        return np.flatnonzero(env >= 0)
    n_controls = min(len(controls), max(max_cells // 5, max_cells - len(perturbed)))
    if max_cells - n_controls <= env.max() or n_controls < min(len(controls), _MIN_CONTROLS):
        raise ValueError(f"max_cells={max_cells} is too few for the controls and {env.max():,} perturbations.")
    rng = np.random.default_rng([seed, 0])
    chosen = [
        rows[_measured_first(group[rows], is_measured[rows], size, rng)]
        for rows, group, size in ((controls, batch, n_controls), (perturbed, env, max_cells - n_controls))
    ]
    return np.sort(np.concatenate(chosen))


def _split(problem: Problem, is_usable: np.ndarray, is_held: np.ndarray, seed: int) -> Split:
    min_cells, batch = problem.selection.min_cells, problem.cells.batch
    split = Split.of(problem.labels, is_usable, is_held, min_cells, np.random.default_rng([seed, 1]))
    if (names := problem.batch_names) is not None:
        n_controls, n_cells = (
            np.bincount(batch[cells], minlength=len(names)) for cells in (split.env == 0, split.env >= 0)
        )
        refuse_short_batches(names[(n_cells > 0) & (n_controls < max(min_cells, 1))], min_cells)
    return split


def _census(problem: Problem, wanted: np.ndarray) -> Census:
    """The problem keeps a census that serves any split, so that its other folds need not read the file."""
    if (census := problem.kept.get("census")) is None:
        census = take_census(
            problem.layout.source.matrix, problem.cells, problem.layout.genes, problem.layout.own_columns, wanted
        )
        if census.matrix.held_rows is None and census.matrix.in_memory:
            problem.kept["census"] = census
    return census


def _is_still_fair(rows: np.ndarray, split: Split, is_measured: np.ndarray, max_cells: int) -> bool:
    """Whether a sample that was drawn before the census has lost little by it, and no environment."""
    is_training = split.env >= 0
    n_measured = min((is_measured & is_training).sum(), max_cells)
    is_full = len(rows) >= 0.95 * min(is_training.sum(), max_cells) and is_measured[rows].sum() >= 0.95 * n_measured
    return bool(is_full and len(np.unique(split.env[rows])) == len(split.folds.target))


def draw_sample(problem: Problem, is_held: np.ndarray, seed: int) -> Sample:
    """Empty cells show only in the matrix. The sample is drawn before it is read, and again only if they were many."""
    cells, max_cells = problem.cells, problem.selection.max_cells
    has_value = ~np.isnan(cells.values).all(axis=1) | (problem.layout.response_source is not None)
    split = _split(problem, cells.is_selected, is_held, seed)
    rows = _draw(split.env, cells.batch, has_value | (len(problem.layout.own_columns) > 0), max_cells, seed)
    census = _census(problem, rows)
    if n_empty := (cells.is_selected & ~census.has_counts).sum():
        logger.info(f"Left out {n_empty:,} cells with no counts.")
        split = _split(problem, cells.is_selected & census.has_counts, is_held, seed)
    rows, is_measured = rows[split.env[rows] >= 0], has_value | census.has_gene_response
    if not _is_still_fair(rows, split, is_measured, max_cells):
        rows = _draw(split.env, cells.batch, is_measured, max_cells, seed)
        census = census if census.holds(rows) else _census(problem, rows)
    split.log(problem.selection.min_cells)
    is_whole = census.matrix.held_rows is None and problem.layout.source.matrix.client is None
    whole_matrix = census.matrix if is_whole else problem.layout.source.matrix
    return Sample(split, cells[rows], census.matrix, whole_matrix)
