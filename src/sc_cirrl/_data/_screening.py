"""Narrowing a transcriptome to the genes that can matter, from the training cells alone.

A gene is chosen for the representation by how it varies, and for the predictor by what it varies with. The second
choice is made again without each fold, so that it cannot flatter that fold's errors.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import chdtri

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._blocks import Block, dense
from sc_cirrl._data._matrix import Matrix
from sc_cirrl._data._reader import Reader
from sc_cirrl._utils._linear import whitener

#: Panels up to this size are used whole, and the representation gets this many genes of a larger one.
SMALL_PANEL = 512
MAX_PREDICTORS = 1280
_MOST_VARIABLE = 1024
_MIN_BY_RESPONSE, _MAX_BY_RESPONSE = 8, 768
_N_NUISANCES = 3
_N_PROGRAMS, _CELLS_FOR_PROGRAMS = 10, 10_000
_MAX_GROUPS = 256


@dataclass(frozen=True)
class Choice:
    """The columns of the matrix that become x, and the use that each has."""

    columns: np.ndarray
    latent_genes: np.ndarray
    #: (folds + 1, genes): chosen for the predictor without each fold, and lastly with all cells.
    is_allowed: np.ndarray

    @classmethod
    def whole(cls, columns: np.ndarray, n_models: int) -> "Choice":
        return cls(columns, np.arange(len(columns)), np.ones((n_models, len(columns)), bool))


@dataclass(frozen=True)
class Sums:
    """Sums over cells of products of the genes and of some columns, the nuisances first."""

    cross: np.ndarray
    among: np.ndarray
    squares: np.ndarray

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.cross + other.cross, self.among + other.among, self.squares + other.squares)

    def partial(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The same three sums, once the nuisances are regressed out of the genes and the other columns."""
        k = _N_NUISANCES
        basis = whitener(self.among[:k, :k])
        genes, targets = self.cross[:, :k] @ basis, self.among[k:, :k] @ basis
        squares = self.squares - (genes**2).sum(axis=1)
        squares = np.where(squares > 1e-6 * self.squares, squares, np.inf)
        return self.cross[:, k:] - genes @ targets.T, self.among[k:, k:] - targets @ targets.T, squares


def _sums(x: Block, columns: np.ndarray) -> Sums:
    # Against many columns a dense product is the faster one.
    x = dense(x) if columns.shape[1] > 48 else x
    squares = (
        np.einsum("ij,ij->j", x, x) if isinstance(x, np.ndarray) else np.bincount(x.indices, x.data**2, x.shape[1])
    )
    return Sums((x.T @ columns.astype(np.float32)).astype(float), columns.T @ columns, squares.astype(float))


def _block_sums(
    reader: Reader, targets: Callable[[Annotations, Block], np.ndarray], cells: Annotations, block: Block
) -> dict[int, Sums]:
    """The sums of each group of cells. The group stands in `cells.batch`."""
    x, depth = reader.predictors(cells, block)
    # Dividing by depth makes every gene vary with it, which is no sign of being informative.
    log_depth = np.zeros(len(cells)) if depth is None else np.log((depth + 1) / (reader.transform.target_sum or 1))
    columns = np.column_stack([np.vander(log_depth, _N_NUISANCES), targets(cells, x)])
    return {
        group: _sums(x[rows], columns[rows])
        for group, rows in pd.Series(cells.batch).groupby(cells.batch).indices.items()
    }


def screen_genes(
    matrix: Matrix,
    reader: Reader,
    cells: Annotations,
    y: np.ndarray,
    env: np.ndarray,
    is_visible: np.ndarray,
    *,
    supervised: bool,
) -> Choice:
    """Choose among `reader.columns`. `is_visible` marks the cells that each model may learn from."""
    if len(reader.columns) <= SMALL_PANEL:
        return Choice.whole(reader.columns, len(is_visible))
    patterns, group = np.unique(is_visible.T, axis=0, return_inverse=True)
    standard = np.nan_to_num((y - np.nanmean(y, axis=0)) / np.nanstd(y, axis=0))
    cells = replace(cells, batch=group.ravel(), values=standard)

    def by_model(targets: Callable[[Annotations, Block], np.ndarray]) -> list[Sums]:
        totals: dict[int, Sums] = {}
        for parts in matrix.map(partial(_block_sums, reader, targets), cells):
            totals |= {key: totals[key] + sums if key in totals else sums for key, sums in parts.items()}
        return [
            sum(parts[1:], parts[0]) for parts in ([totals[key] for key in np.flatnonzero(sees)] for sees in patterns.T)
        ]

    sums = by_model(lambda cells, x: cells.values)
    variance = np.nan_to_num(sums[-1].partial()[2], posinf=0)
    order = np.argsort(-variance, kind="stable")
    if not supervised:
        return Choice.whole(reader.columns[np.sort(order[:_MOST_VARIABLE])], len(is_visible))
    is_latent = np.isin(np.arange(len(order)), order[:SMALL_PANEL])
    is_allowed = np.zeros((len(sums), len(order)), bool)
    for model, part in enumerate(sums if y.shape[1] else []):
        cross, among, squares = part.partial()
        score = (cross**2 / squares[:, None] / np.maximum(np.diag(among), 1e-12) * part.among[2, 2]).max(axis=1)
        n = max(_MIN_BY_RESPONSE, (score > chdtri(1, 1 / len(score))).sum())
        is_allowed[model, np.argsort(-score, kind="stable")[: min(n, _MAX_BY_RESPONSE)]] = True
    kept = np.flatnonzero(is_latent | is_allowed.any(axis=0))
    return Choice(reader.columns[kept], np.flatnonzero(is_latent[kept]), is_allowed[:, kept])
