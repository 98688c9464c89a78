"""The cells of a screen as the model sees them, a chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._batches import Levels
from sc_cirrl._data._storage._blocks import Block, dense
from sc_cirrl._data._storage._matrix import Matrix
from sc_cirrl._data._values._depth import DepthSummary, has_counts
from sc_cirrl._data._values._reader import Reader

Result = TypeVar("Result")


@dataclass(frozen=True)
class Chunk:
    """Some cells, with a row of each array for each."""

    rows: np.ndarray
    #: The predictors, levelled by batch, in float32.
    x: np.ndarray
    #: Summaries of how deeply the cell was read. There are none for values that do not come from counts.
    depth: np.ndarray
    #: The responses in the units predicted, not levelled, and NaN where unknown.
    y: np.ndarray
    #: The level of the cell's batch in each response.
    y_offset: np.ndarray
    #: False for a cell without counts or outside `mask_obs`.
    is_usable: np.ndarray
    #: What these data add to the squared error of each prediction, beyond the training cells'.
    added_variance: np.ndarray | None = None

    def with_variance(self, variance: np.ndarray) -> "Chunk":
        before = 0 if self.added_variance is None else self.added_variance
        return replace(self, added_variance=np.broadcast_to(before + variance, self.y.shape))

    def levelled(self, levels: Levels, batch: np.ndarray) -> "Chunk":
        chunk = replace(self, x=self.x - levels.x[batch], y_offset=levels.y[batch])
        return chunk.with_variance(levels.variance[batch]) if levels.variance.any() else chunk


@dataclass(frozen=True)
class ResponseReader:
    """Puts together the responses that are genes of the block and those that come with the cells."""

    is_in_block: np.ndarray
    genes: Reader | None = None

    def __call__(self, cells: Annotations, block: Block) -> np.ndarray:
        return self.merged(cells, None if self.genes is None else self.genes.responses(cells, block))

    def merged(self, cells: Annotations, gene_values: np.ndarray | None) -> np.ndarray:
        y = np.empty((len(cells), len(self.is_in_block)))
        y[:, ~self.is_in_block] = cells.values
        if gene_values is not None:
            y[:, self.is_in_block] = gene_values
        return y

    def read_ahead(self, matrix: Matrix, cells: Annotations) -> tuple["ResponseReader", Annotations]:
        """For genes in another matrix than the predictors: read them now, to come with the cells."""
        return ResponseReader(np.zeros_like(self.is_in_block)), replace(
            cells, values=np.vstack(list(matrix.map(self, cells)))
        )


@dataclass(frozen=True)
class Chunker:
    """Turns a stored block into a `Chunk`."""

    predictors: Reader
    responses: ResponseReader
    #: The columns that tell whether a cell is empty, or `None` to take none for empty.
    genes: np.ndarray | None
    depth_summary: DepthSummary | None
    levels: Levels | None = None

    def __call__(self, cells: Annotations, block: Block) -> Chunk:
        values, divisor = self.predictors.predictors(cells, block)
        x, y = dense(values), self.responses(cells, block)
        depth = np.empty((len(x), 0), np.float32) if self.depth_summary is None else self.depth_summary(x, divisor)
        is_counted = np.ones(len(x), bool)
        if self.genes is not None:
            is_counted = has_counts(self.genes, cells, block, x @ np.ones(x.shape[1], np.float32))
        y[np.ix_(~is_counted, self.responses.is_in_block)] = np.nan
        y[~cells.is_selected] = np.nan
        chunk = Chunk(cells.rows, x, depth, y, np.zeros(y.shape), is_counted & cells.is_selected)
        return chunk if self.levels is None else chunk.levelled(self.levels, cells.batch)


def _apply(function: Callable[[Chunk], Result], chunker: Callable, cells: Annotations, block: Block) -> Result:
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
