"""Narrowing a transcriptome to the genes that can matter, from the training cells alone."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtri

from sc_cirrl._data._matrix import Block, Matrix, dense
from sc_cirrl._data._reader import Reader
from sc_cirrl._utils._linear import principal_axes, whitener

#: Panels up to this size are used whole.
SMALL_PANEL = 512
MAX_PREDICTORS = 1024
_MAX_BY_RESPONSE, _MIN_BY_RESPONSE = 896, 8
_N_NUISANCES = 3
_N_PROGRAMS, _CELLS_FOR_PROGRAMS = 10, 10_000

#: From a block's predictors and response to the columns that genes are tested against.
Targets = Callable[[Block, np.ndarray], np.ndarray]


def _sums(reader: Reader, targets: Targets, cells: pd.DataFrame, block: Block) -> tuple[np.ndarray, ...]:
    """Cross-products of the genes with (nuisances, targets), among those columns, and of each gene with itself."""
    x, y = reader.read(cells, block)
    x, depth = x.astype(np.float64), reader.depth(cells, block)
    # Dividing by depth makes every gene vary with it, which is no sign of being informative.
    log_depth = np.zeros(len(y)) if depth is None else np.log((depth + 1) / (reader.transform.target_sum or 1))
    columns = np.column_stack([np.vander(log_depth, _N_NUISANCES), targets(x, y)])
    return x.T @ columns, columns.T @ columns, (x * x).sum(axis=0)


def _association(
    matrix: Matrix, reader: Reader, cells: pd.DataFrame, targets: Targets, client: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's variance, and n R² of its regression on the targets, which is χ² if it is unrelated to them."""
    parts = zip(*matrix.map(partial(_sums, reader, targets), cells, client), strict=True)
    cross, among, squares = (np.sum(part, axis=0) / len(cells) for part in parts)
    by_nuisances, by_all = (
        ((cross[:, part] @ whitener(among[part, part])) ** 2).sum(1) for part in (slice(_N_NUISANCES), slice(None))
    )
    variance = squares - by_nuisances
    return variance, len(cells) * (by_all - by_nuisances) / np.where(variance > 1e-10 * squares, variance, np.inf)


def _strongest(score: np.ndarray, n_targets: int, at_least: int = 0) -> np.ndarray:
    """The clearly associated genes, best first. Each that passes by chance costs accuracy, so about one may."""
    return np.argsort(-score, kind="stable")[: max(at_least, (score > chdtri(n_targets, 1 / len(score))).sum())]


def _response(x: Block, y: np.ndarray) -> np.ndarray:
    return y


def _programs(loadings: np.ndarray, x: Block, y: np.ndarray) -> np.ndarray:
    return x @ loadings


def screen_genes(matrix: Matrix, reader: Reader, cells: pd.DataFrame, *, supervised: bool, client: Any) -> np.ndarray:
    """The columns to keep of `reader.columns`.

    A gene stays if it clearly varies with the response, or with the main programs of the genes that do. The second
    kind lets the model subtract what a predictor shares with other programs or with the cell's size. Without
    `supervised`, the most variable genes stay.
    """
    if len(reader.columns) <= SMALL_PANEL:
        return reader.columns
    variance, score = _association(matrix, reader, cells, _response, client)
    if not supervised:
        return np.sort(reader.columns[np.argsort(-variance, kind="stable")[:MAX_PREDICTORS]])
    related = _strongest(score, 1, _MIN_BY_RESPONSE)
    first = np.sort(related[:_MAX_BY_RESPONSE])

    narrow = replace(reader, columns=reader.columns[first])
    some = cells.iloc[:: -(-len(cells) // _CELLS_FOR_PROGRAMS)]
    x = np.vstack([dense(block) for block, _ in matrix.map(narrow.read, some, client)])
    axes = principal_axes(np.atleast_2d(np.cov(x, rowvar=False)), _N_PROGRAMS)[1]
    loadings = np.zeros((len(variance), axes.shape[1]))
    loadings[first] = axes
    score = _association(matrix, reader, cells, partial(_programs, loadings), client)[1]
    ranked = dict.fromkeys([*first, *_strongest(score, axes.shape[1]), *related])
    return np.sort(reader.columns[list(ranked)[:MAX_PREDICTORS]])
