"""The cells of a screen as the model sees them, a chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
from scipy import sparse

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._batches import Levels
from sc_cirrl._data._storage._blocks import Block, dense
from sc_cirrl._data._storage._matrix import Matrix
from sc_cirrl._data._values._depth import DepthSummary, has_counts
from sc_cirrl._data._values._reader import Reader
from sc_cirrl._data._values._survey import Survey
from sc_cirrl._data._values._transform import Scale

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
    #: (cells, responses): for an antibody, the median log count of its panel's others; 0 for any other response.
    background: np.ndarray | None = None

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
        chunk = Chunk(
            cells.rows, x, depth, y, np.zeros(y.shape), is_counted & cells.is_selected, None, cells.background
        )
        return chunk if self.levels is None else chunk.levelled(self.levels, cells.batch)


@dataclass(frozen=True)
class Thinning:
    scale: Scale
    is_gene: np.ndarray
    is_normalised: bool

    @classmethod
    def of(cls, survey: Survey, is_gene: np.ndarray) -> "Thinning | None":
        is_known = survey.scale.curve == "counts" or (survey.scale.curve != "unknown" and survey.is_sequencing)
        return cls(survey.scale, is_gene, survey.is_normalised) if is_known and survey.scale.floor is None else None

    def __call__(self, seed: int, cells: Annotations, block: Block) -> tuple[Annotations, Block]:
        """Each cell has a generator of its own, so that the result does not depend on the blocks."""
        linear, depth = sparse.csr_array(self.scale.undo(sparse.csr_array(block, copy=True))), cells.depth.copy()
        for cell, row in enumerate(cells.rows):
            rng, span = np.random.default_rng([seed, row]), np.arange(*linear.indptr[cell : cell + 2])
            span = span[self.is_gene[linear.indices[span]] & (linear.data[span] > 0) & (linear.data[span] < 1e15)]
            share, values = rng.uniform(0.2, 1), linear.data[span]
            unit = values.min() if self.is_normalised and len(span) else 1
            counts = np.maximum(np.rint(values / unit), 1).astype(np.int64)
            kept = rng.binomial(counts, share)
            linear.data[span] = values * kept / counts / (share if self.is_normalised else 1)
            unseen = depth[cell] - counts.sum()
            depth[cell] = kept.sum() + rng.binomial(int(unseen), share) if unseen >= 0 else depth[cell] * share
        return replace(cells, depth=depth), self.scale.apply(linear)


def _thinned_chunk(chunker: Callable, thinning: Thinning, seed: int, cells: Annotations, block: Block) -> Chunk:
    return chunker(*thinning(seed, cells, block))


def _apply(function: Callable[[Chunk], Result], chunker: Callable, cells: Annotations, block: Block) -> Result:
    return function(chunker(cells, block))


@dataclass(frozen=True)
class Stream:
    matrix: Matrix
    cells: Annotations
    chunker: Callable[[Annotations, Block], Chunk]
    #: How to thin the stored values, if counts can be had from them.
    thinning: Thinning | None = None

    def thinned(self, seed: int) -> "Stream | None":
        """The same cells as if each had been sequenced to between a fifth and all of its depth."""
        if self.thinning is None:
            return None
        return replace(self, chunker=partial(_thinned_chunk, self.chunker, self.thinning, seed))

    def map(self, function: Callable[[Chunk], Result], rows: np.ndarray | None = None) -> Iterator[Result]:
        """Yield `function(chunk)` in row order, for all cells or for those at these sorted positions."""
        cells = self.cells if rows is None else self.cells[rows]
        return self.matrix.map(partial(_apply, function, self.chunker), cells)
