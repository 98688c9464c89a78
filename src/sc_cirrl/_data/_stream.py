"""The cells of a screen as the model sees them, a chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._batches import Levels
from sc_cirrl._data._blocks import Block, dense, row_totals
from sc_cirrl._data._matrix import Matrix
from sc_cirrl._data._reader import Reader

Result = TypeVar("Result")

#: In a narrower matrix a row of zeros is a measurement like any other.
_GENES_TO_TELL_EMPTY = 10


@dataclass(frozen=True)
class Chunk:
    """Some cells, with a row of each array for each."""

    rows: np.ndarray
    #: The predictors, levelled by batch, in float32.
    x: np.ndarray
    #: Summaries of how deeply the cell was read. See `depth_summaries`.
    depth: np.ndarray
    #: The responses in the units predicted, not levelled, and NaN where unknown.
    y: np.ndarray
    #: The level of the cell's batch in each response.
    y_offset: np.ndarray
    #: False for a cell without counts or outside `mask_obs`.
    is_usable: np.ndarray
    #: What these data add to the squared error of each prediction, beyond the training cells'.
    added_variance: np.ndarray | None = None


def depth_summaries(x: np.ndarray, counted_depth: np.ndarray | None) -> np.ndarray:
    """Each cell's log depth, share of genes detected and mean value.

    Without counts, depth shows in a cell's least positive value, which is what normalisation made of a single count.
    """
    is_detected = x > 0
    if counted_depth is None:
        least = np.where(is_detected, x, np.float32(10)).min(axis=1)
        log_depth = -np.log(np.expm1(np.clip(least, 1e-3, 10)))
    else:
        log_depth = np.log1p(counted_depth)
    return np.column_stack([log_depth, np.count_nonzero(is_detected, axis=1) / x.shape[1], x.mean(axis=1)]).astype(
        np.float32
    )


def has_counts(genes: np.ndarray, cells: Annotations, block: Block) -> np.ndarray:
    """Mark the cells that are not empty: by `depth_key` if there is one, else by these columns."""
    if not np.isnan(cells.depth).all():
        return cells.depth > 0
    return row_totals(block, genes) != 0 if len(genes) >= _GENES_TO_TELL_EMPTY else np.ones(len(cells), bool)


@dataclass(frozen=True)
class Chunker:
    """Turns a stored block into a `Chunk`."""

    predictors: Reader
    #: The columns that tell whether a cell is empty.
    genes: np.ndarray
    #: The columns of x that depth is summarised from, if the values tell it; and whether they were counts.
    depth_genes: np.ndarray | None
    are_counts: bool
    #: Marks the responses that `responses` reads from the block. The others come with the cells.
    is_in_block: np.ndarray
    responses: Reader | None
    levels: Levels | None = None

    def read_responses(self, cells: Annotations, block: Block) -> np.ndarray:
        y = np.empty((len(cells), len(self.is_in_block)))
        y[:, ~self.is_in_block] = cells.values
        if self.responses is not None:
            y[:, self.is_in_block] = self.responses.responses(cells, block)
        return y

    def __call__(self, cells: Annotations, block: Block) -> Chunk:
        values, depth = self.predictors.predictors(cells, block)
        x, y = dense(values), self.read_responses(cells, block)
        summaries = np.empty((len(x), 0), np.float32)
        if self.depth_genes is not None:
            some = x if len(self.depth_genes) == x.shape[1] else x.take(self.depth_genes, axis=1)
            summaries = depth_summaries(some, depth if self.are_counts else None)
        is_usable = cells.is_selected & has_counts(self.genes, cells, block)
        y[~is_usable] = np.nan
        if self.levels is None:
            return Chunk(cells.rows, x, summaries, y, np.zeros(y.shape), is_usable)
        x -= self.levels.x[cells.batch]
        return Chunk(cells.rows, x, summaries, y, self.levels.y[cells.batch], is_usable)


def _apply(
    function: Callable[[Chunk], Result], chunker: Callable[..., Chunk], cells: Annotations, block: Block
) -> Result:
    return function(chunker(cells, block))


@dataclass(frozen=True)
class Stream:
    matrix: Matrix
    cells: Annotations
    chunker: Callable[[Annotations, Block], Chunk]

    def map(self, function: Callable[[Chunk], Result], rows: np.ndarray | None = None) -> Iterator[Result]:
        """Yield `function(chunk)` in row order, for all cells or for those at these sorted positions."""
        cells = self.cells if rows is None else self.cells[rows]
        return self.matrix.map(partial(_apply, function, self.chunker), cells)
