"""The cells of a screen as the model sees them, a chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._data._batches import Levels
from sc_cirrl._data._blocks import Annotations, Block, dense, take_columns
from sc_cirrl._data._genes import Survey
from sc_cirrl._data._labels import groups_in
from sc_cirrl._data._matrix import Matrix
from sc_cirrl._data._normaliser import DepthSummary, Normaliser
from sc_cirrl._data._scales import Scale
from sc_cirrl._data._screen import Screen

Result = TypeVar("Result")

#: In a narrower matrix, a row of zeros is a measurement like any other. More so if `depth_key` says that it is.
_GENES_TO_TELL_EMPTY, _GENES_TO_OVERRULE_DEPTH = 10, 50


@dataclass(frozen=True)
class Chunk:
    """Some cells, with a row of each array for each."""

    rows: np.ndarray
    #: The predictors, levelled by batch, in float32. Those that new data lack are 0.
    x: np.ndarray
    #: Summaries of how deeply the cell was read, its log depth first. Values that do not come from counts have none.
    depth: np.ndarray
    #: The responses in the units predicted, not levelled, and NaN where unknown.
    y: np.ndarray
    #: The level of the cell's batch in each response.
    y_offset: np.ndarray
    #: False for a cell without counts or outside `mask_obs`.
    is_usable: np.ndarray
    #: The variance of `y_offset`, where a batch's level is not known well.
    added_variance: np.ndarray
    #: (cells, responses): what is no change of the response. For an antibody, the median log count of its panel's
    #: others; for a gene, see `Crowding`.
    background: np.ndarray | None = None


def _read_depth(screen: Screen, key: str, is_selected: np.ndarray) -> np.ndarray:
    depth = pd.to_numeric(screen.obs(key, "depth_key"), errors="coerce").to_numpy(float, na_value=np.nan)
    is_valid = (depth >= 0) & (depth < np.inf)
    if n_bad := (is_selected & ~is_valid).sum():
        raise ValueError(f"depth_key={key!r} is missing, negative or not a number in {n_bad:,} cells.")
    return np.where(is_valid, depth, 0)


def _read_batches(screen: Screen, keys: list[str], is_selected: np.ndarray) -> pd.Categorical:
    """With several columns, each combination that occurs is a batch."""
    codes, names = np.zeros(len(is_selected), np.intp), np.array([""], dtype=object)
    for i, key in enumerate(keys):
        own, labels = groups_in(screen, key, "batch_key", is_selected)
        pairs, codes = np.unique(codes * len(labels) + own, return_inverse=True)
        names = names[pairs // len(labels)] + (" / " if i else "") + labels[pairs % len(labels)]
    return pd.Categorical.from_codes(codes, pd.Index(names, dtype=object))


def annotate(
    screen: Screen, depth_key: str | None, batch_keys: list[str] | None, is_selected: np.ndarray | None = None
) -> tuple[Annotations, pd.Categorical | None]:
    """Every cell's annotations, as yet without responses; and its batch, if there are any."""
    n = screen.adata.n_obs
    is_selected = np.ones(n, bool) if is_selected is None else is_selected
    depth = np.full(n, np.nan) if depth_key is None else _read_depth(screen, depth_key, is_selected)
    batch = _read_batches(screen, batch_keys, is_selected) if batch_keys else None
    codes = np.zeros(n, np.intp) if batch is None else batch.codes.astype(np.intp)
    return Annotations(np.arange(n), depth, codes, is_selected, np.empty((n, 0)), None), batch


def has_counts(genes: np.ndarray, cells: Annotations, block: Block) -> np.ndarray:
    """Mark the cells that are not empty, by `depth_key` and by these columns."""
    is_counted = cells.depth != 0
    if len(genes) < (_GENES_TO_TELL_EMPTY if np.isnan(cells.depth).all() else _GENES_TO_OVERRULE_DEPTH):
        return is_counted
    # A glimpse clears nearly every cell: at some genes of a dense row, or at the first stored value of a sparse one.
    if isinstance(block, np.ndarray):
        is_cleared = block.take(genes[:: max(1, len(genes) // 128)], axis=1).any(axis=1)
    else:
        is_cleared = np.diff(block.indptr) > 0
        first = block.indptr[:-1][is_cleared]
        is_cleared[is_cleared] = np.isin(block.indices[first], genes, kind="table") & (block.data[first] != 0)
    if len(suspects := np.flatnonzero(~is_cleared)):
        is_counted[suspects] &= dense(take_columns(block[suspects], genes)).any(axis=1)
    return is_counted


@dataclass(frozen=True)
class Crowding:
    """In cells that came normalised to one total, a fall of an abundant gene raises every other gene's value."""

    abundant: np.ndarray
    scale: Scale
    total: float
    #: The sum of the other genes in a typical cell.
    usual_rest: float

    @classmethod
    def of(cls, survey: Survey) -> "Crowding | None":
        genes = np.flatnonzero(survey.columns.is_gene)
        if survey.total is None or not len(abundant := np.setdiff1d(genes, survey.without_abundant(genes))):
            return None
        return cls(abundant, survey.scale[abundant], survey.total, survey.total - survey.mean[abundant].sum())

    def __call__(self, block: Block, y: np.ndarray, genes: Normaliser) -> np.ndarray:
        """How far these gene responses lie above what they would be if the abundant genes were as usual."""
        rest = self.total - self.scale.linear(dense(take_columns(block, self.abundant))).sum(axis=1, keepdims=True)
        factor = np.where(rest > 1e-3 * self.total, self.usual_rest / np.maximum(rest, 1e-30), 1).astype(np.float32)
        return np.nan_to_num(y - genes.output[: genes.n_read].apply(genes.linear(y) * factor))


@dataclass(frozen=True)
class Chunker:
    """Turns a stored block into a `Chunk`."""

    predictors: Normaliser
    #: Marks the responses that `response_genes` reads from the block. The others come with the cells.
    is_in_block: np.ndarray
    response_genes: Normaliser | None
    #: The columns that tell whether a cell is empty.
    genes: np.ndarray
    depth_summary: DepthSummary | None = None
    #: (batches, responses): where zeros stand for a response that was not measured.
    is_unmeasured: np.ndarray | None = None
    levels: Levels | None = None
    #: Marks the model's genes that `predictors` reads, if it lacks some.
    is_present: np.ndarray | None = None
    crowding: Crowding | None = None

    def responses(self, cells: Annotations, block: Block) -> np.ndarray:
        y = np.empty((len(cells), len(self.is_in_block)))
        y[:, ~self.is_in_block] = cells.values
        if self.response_genes is not None:
            y[:, self.is_in_block] = self.response_genes.responses(cells, block)
        return y

    def __call__(self, cells: Annotations, block: Block) -> Chunk:
        values, divisor = self.predictors.predictors(cells, block)
        x, y, is_counted = dense(values), self.responses(cells, block), has_counts(self.genes, cells, block)
        depth = np.empty((len(x), 0), np.float32) if self.depth_summary is None else self.depth_summary(x, divisor)
        y[np.ix_(~is_counted, self.is_in_block)] = np.nan
        y[~cells.is_selected] = np.nan
        if self.is_unmeasured is not None:
            y[self.is_unmeasured[cells.batch] & (y == 0)] = np.nan
        offset = error = np.zeros(y.shape, np.float32)
        if (levels := self.levels) is not None:
            x -= levels.x[cells.batch]
            offset, error = levels.y[cells.batch], levels.y_error[cells.batch]
        if self.is_present is not None:
            present, x = x, np.zeros((len(x), len(self.is_present)), np.float32)
            x[:, self.is_present] = present
        background, genes = cells.background, self.response_genes
        if self.crowding is not None and genes is not None and genes.keeps_given_total:
            background = np.zeros(y.shape, np.float32) + (0 if background is None else background)
            background[:, self.is_in_block] = self.crowding(block, y[:, self.is_in_block], genes)
        return Chunk(cells.rows, x, depth, y, offset, is_counted & cells.is_selected, error, background)


def read_ahead(genes: Normaliser, matrix: Matrix, cells: Annotations, is_gene: np.ndarray) -> Annotations:
    """For gene responses in another matrix than the predictors: read them now, to come with the cells."""
    chunker = Chunker(genes, is_gene, genes, genes.columns[:0])
    return replace(cells, values=np.vstack(list(matrix.map(chunker.responses, cells))))


@dataclass(frozen=True)
class Thinning:
    """Drops each count of a block by chance, and stores what is left on the block's own scale."""

    scale: Scale
    is_gene: np.ndarray
    is_normalised: bool

    @classmethod
    def of(cls, survey: Survey) -> "Thinning | None":
        """`None` if counts cannot be had from the values."""
        scale = survey.scale
        shows_counts = (
            survey.has_depth if scale.curve == "counts" else scale.curve != "unknown" and survey.is_sequencing
        )
        is_exact = scale.is_exact is None or scale.is_exact.all()
        return cls(scale, survey.columns.is_gene, survey.is_normalised) if shows_counts and is_exact else None

    def __call__(self, rng: np.random.Generator, cells: Annotations, block: Block) -> tuple[Annotations, Block]:
        linear, share = sparse.csr_array(self.scale.undo(block.copy())), rng.uniform(0.2, 1, len(cells))
        at = np.flatnonzero(self.is_gene[linear.indices] & (linear.data > 0) & (linear.data < 1e15))
        values, cell = linear.data[at], np.repeat(np.arange(len(cells)), np.diff(linear.indptr))[at]
        unit = np.ones(len(cells))
        if self.is_normalised and len(at):
            starts = np.flatnonzero(np.diff(cell, prepend=-1))
            unit[cell[starts]] = np.minimum.reduceat(values, starts)
        counts = np.clip(np.rint(values / unit[cell]), 1, 1e15).astype(np.int64)
        kept = rng.binomial(counts, share[cell])
        linear.data[at] = values * kept / counts / (share[cell] if self.is_normalised else 1)
        # `depth_key` loses these counts and its share of the others; or, if it is no count, its share.
        unseen = cells.depth - np.bincount(cell, counts, len(cells))
        depth = np.bincount(cell, kept, len(cells)) + rng.binomial(np.fmax(unseen, 0).astype(np.int64), share)
        return replace(cells, depth=np.where(unseen >= 0, depth, cells.depth * share)), self.scale.apply(linear)


@dataclass(frozen=True)
class Stream:
    matrix: Matrix
    cells: Annotations
    chunker: Chunker
    thinning: Thinning | None = None
    #: If set, the cells are thinned.
    seed: int | None = None

    def map(self, function: Callable[[Chunk], Result], rows: np.ndarray | None = None) -> Iterator[Result]:
        """Yield `function(chunk)` in row order, for all cells or for those at these sorted positions."""
        cells = self.cells if rows is None else self.cells[rows]
        if self.thinning is None or self.seed is None:
            return self.matrix.map(partial(_apply, function, self.chunker), cells)
        # The pieces are not the storage's blocks, so that every storage gets the same draws.
        rng, pieces = np.random.default_rng(self.seed), (cells[i : i + 1024] for i in range(0, len(cells), 1024))
        return (function(self.chunker(*self.thinning(rng, some, self.matrix.read(some)))) for some in pieces)

    def thinned(self, seed: int) -> "Stream | None":
        """The same cells as if each had been sequenced to between a fifth and all of its depth, if that can be told."""
        return None if self.thinning is None else replace(self, seed=seed)


def _apply(function: Callable[[Chunk], Result], chunker: Chunker, cells: Annotations, block: Block) -> Result:
    return function(chunker(cells, block))
