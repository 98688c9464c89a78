"""Narrowing a transcriptome to the genes that can matter, in one pass over the sample.

A gene is chosen for the representation by how it varies, and for the predictor by what it varies with. The second
choice is made again without each fold, so that it cannot flatter that fold's errors.
"""

from dataclasses import dataclass
from functools import partial, reduce
from operator import add

import numpy as np
from scipy.special import chdtri

from sc_cirrl._data._blocks import Annotations, Block, column_squares, dense, evenly_spaced, stored_values
from sc_cirrl._data._matrix import Matrix
from sc_cirrl._data._split import Split
from sc_cirrl._data._stream import Chunker
from sc_cirrl._utils._arrays import group_sums, whitener

#: Panels up to this size are used whole, and of a larger one the representation and each response get this many genes.
SMALL_PANEL = 512
MAX_PREDICTORS = 1280
#: The published method takes the most variable genes.
_MOST_VARIABLE = 1024
#: These many cells tell how genes vary. Associations get more, up to this many values of the responses.
_ENOUGH_CELLS, _SCREENED_VALUES = 30_000, 2_000_000
#: Perturbations are pooled into at most this many groups, to keep groups × genes small.
_MAX_GROUPS = 256
#: A constant, the log depth and its square. Dividing by depth makes every gene vary with it, which tells nothing.
_N_NUISANCES = 3


@dataclass(frozen=True)
class Choice:
    """The candidates that become x, and the use that each has."""

    genes: np.ndarray
    latent_genes: np.ndarray
    #: (folds + 1, genes): chosen for the predictor without each fold, and lastly with all cells.
    is_allowed: np.ndarray

    @classmethod
    def whole(cls, genes: np.ndarray, n_models: int) -> "Choice":
        return cls(genes, np.arange(len(genes)), np.ones((n_models, len(genes)), bool))


@dataclass(frozen=True)
class _Screened(Annotations):
    #: The cell's group of perturbations, or −1 if it does not count towards the genes' variability.
    group: np.ndarray
    #: A bit for each model that may see the cell; or 0 if it does not count towards the associations.
    seen_by: np.ndarray
    #: (cells, responses): the mean of its batch, or NaN where its perturbation targets the response.
    centre: np.ndarray


@dataclass(frozen=True)
class _Products:
    """Sums over cells of the products of genes and of columns: the nuisances, and then the responses."""

    cross: np.ndarray
    among: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, x: Block, columns: np.ndarray) -> "_Products":
        is_dense_faster = columns.shape[1] > 64 and stored_values(x).size > 0.1 * x.shape[0] * x.shape[1]
        cross = (dense(x) if is_dense_faster else x).T @ columns.astype(np.float32)
        return cls(cross, columns.T @ columns, column_squares(x))

    def __add__(self, other: "_Products") -> "_Products":
        return _Products(self.cross + other.cross, self.among + other.among, self.squares + other.squares)

    def scores(self) -> np.ndarray:
        """(genes, responses): n R² with the nuisances regressed out, which is a χ² for an unrelated gene."""
        k, n_cells = _N_NUISANCES, self.among[0, 0]
        basis = whitener(self.among[:k, :k])
        genes, responses = self.cross[:, :k] @ basis, self.among[k:, :k] @ basis
        of_genes = self.squares - (genes**2).sum(axis=1)
        of_genes[of_genes <= 1e-5 * self.squares] = np.inf
        of_responses = np.maximum(np.diag(self.among)[k:] - (responses**2).sum(axis=1), 1e-300)
        return n_cells * (self.cross[:, k:] - genes @ responses.T) ** 2 / of_genes[:, None] / of_responses


def _block_sums(
    chunker: Chunker, n_groups: int, cells: _Screened, block: Block
) -> tuple[np.ndarray, np.ndarray, dict[int, _Products]]:
    x, depth = chunker.predictors.predictors(cells, block)
    grouped = np.flatnonzero(cells.group >= 0)
    some = x if len(grouped) == len(cells) else x[grouped]
    products = {}
    if cells.seen_by.any():
        target = chunker.predictors.target_depth
        log_depth = np.zeros(len(cells)) if depth is None or target is None else np.log((depth + 1) / target[0])
        # A missing value counts as its batch's mean.
        y = np.nan_to_num(chunker.responses(cells, block) - cells.centre)
        columns = np.column_stack([np.vander(log_depth, _N_NUISANCES, increasing=True), y])
        members = {int(bits): np.flatnonzero(cells.seen_by == bits) for bits in np.unique(cells.seen_by) if bits}
        products = {bits: _Products.of(x[rows], columns[rows]) for bits, rows in members.items()}
    return dense(group_sums(some, cells.group[grouped], n_groups)), column_squares(some), products


def _by_variability(sums: np.ndarray, squares: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's variance; and its score, which is that beyond genes with a like mean, between perturbations foremost.

    Sampling noise sets most of a gene's variance, and follows its mean. A tenth of it still counts, so that among
    genes with nothing to show the better measured come first.
    """
    n_cells, freedom = sizes.sum(), (sizes > 0).sum() - 1
    mean = sums.sum(axis=0) / n_cells
    variance = np.maximum(squares / n_cells - mean**2, 0)
    by_chance = variance * (freedom + 2 * np.sqrt(2 * freedom)) / n_cells
    between = np.maximum((1 / np.maximum(sizes, 1)) @ sums**2 / n_cells - mean**2 - by_chance, 0)
    usual = np.empty(len(mean))
    for genes in np.array_split(np.argsort(mean, kind="stable"), max(1, len(mean) // 50)):
        usual[genes] = np.median(variance[genes])
    return variance, 10 * between + np.maximum(variance - usual, 0) + 0.1 * variance * (mean > 0)


def _places(scores: np.ndarray) -> np.ndarray:
    """Each gene's turn, if every response takes its best gene, then its second, and so on; inf if none wants it.

    A response wants the genes that are clearly associated. Each that passes by chance costs accuracy, so about one may.
    """
    turn, threshold = np.full(len(scores), np.inf), chdtri(1, 1 / len(scores))
    for response, score in enumerate(scores.T):
        size = min(max((score > threshold).sum(), 8), SMALL_PANEL, len(score) - 1)
        best = np.sort(np.argpartition(-score, size)[:size])
        best = best[np.argsort(-score[best], kind="stable")]
        turn[best] = np.minimum(turn[best], np.arange(size) + response / scores.shape[1])
    return turn


def _roles(cells: Annotations, split: Split, centre: np.ndarray, is_measured: np.ndarray) -> _Screened:
    env, fold = split.env[cells.rows], split.fold[cells.rows]
    group, seen_by = np.full(len(cells), -1), np.zeros(len(cells), int)
    varied, target = evenly_spaced(len(cells), _ENOUGH_CELLS), split.folds.target[env]
    group[varied] = np.where(target < 0, 0, 1 + target % (_MAX_GROUPS - 1))[varied]
    if len(measured := np.flatnonzero(is_measured)):
        # Each of many responses has room for only its few strongest genes, and fewer cells tell those.
        chosen = measured[evenly_spaced(len(measured), max(_ENOUGH_CELLS, _SCREENED_VALUES // centre.shape[1]))]
        # Some controls are in every model, so that none is left without cells.
        chosen = np.union1d(chosen, np.flatnonzero(env == 0)[:50])
        is_visible = [~hidden[env] & (fold != k) for k, hidden in enumerate(split.folds.is_hidden)]
        seen_by[chosen] = ((1 << np.arange(len(is_visible) + 1)) @ [*is_visible, np.ones(len(env), bool)])[chosen]
    screened = _Screened(**vars(cells), group=group, seen_by=seen_by, centre=centre)
    return screened[(group >= 0) | (seen_by > 0)]


def screen_genes(
    matrix: Matrix,
    cells: Annotations,
    chunker: Chunker,
    split: Split,
    centre: np.ndarray,
    is_measured: np.ndarray,
    *,
    supervised: bool,
) -> Choice:
    """Choose among the genes that `chunker` reads. Without `supervised`, the most variable serve every purpose.

    `centre` is as in `_Screened`, and `is_measured` marks the cells that have some response.
    """
    n_models, n_genes = split.folds.n_folds + 1, chunker.predictors.n_read
    if n_genes <= SMALL_PANEL:
        return Choice.whole(np.arange(n_genes), n_models)
    screened = _roles(cells, split, centre, is_measured & supervised)
    sizes = np.bincount(screened.group[screened.group >= 0])
    sums, squares = np.zeros((len(sizes), n_genes)), np.zeros(n_genes)
    totals: dict[int, _Products] = {}
    for block_sums, block_squares, parts in matrix.map(partial(_block_sums, chunker, len(sizes)), screened):
        sums += block_sums
        squares += block_squares
        totals |= {bits: totals[bits] + part if bits in totals else part for bits, part in parts.items()}

    variance, score = _by_variability(sums, squares, sizes)
    if not supervised:
        return Choice.whole(np.sort(np.argsort(-variance, kind="stable")[:_MOST_VARIABLE]), n_models)
    is_latent = np.isin(np.arange(n_genes), np.argsort(-score, kind="stable")[:SMALL_PANEL])
    if not totals:
        return Choice.whole(np.flatnonzero(is_latent), n_models)
    seen = ([totals[bits] for bits in sorted(totals) if bits >> model & 1] for model in range(n_models))
    turns = np.array([_places(reduce(add, parts).scores()) for parts in seen])
    # Each model is allowed the head of its ranking, as far down as `MAX_PREDICTORS` columns in all permit.
    best, room = np.sort(turns.min(axis=0)[~is_latent]), MAX_PREDICTORS - is_latent.sum()
    is_allowed = turns < (best[room] if room < len(best) else np.inf)
    # The latents' genes come first, where a slice finds them.
    kept = np.append(np.flatnonzero(is_latent), np.flatnonzero(is_allowed.any(axis=0) & ~is_latent))
    return Choice(kept, np.arange(is_latent.sum()), is_allowed[:, kept])
