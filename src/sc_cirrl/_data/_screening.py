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
from sc_cirrl._model._linear import principal_axes

#: Panels up to this size are used whole.
SMALL_PANEL = 512
MAX_PREDICTORS = 1024
_MAX_BY_RESPONSE, _MIN_BY_RESPONSE = 896, 8
_N_PROGRAMS, _CELLS_FOR_PROGRAMS = 10, 10_000

#: From a block's predictors and response to the columns that genes are tested against.
Targets = Callable[[Block, np.ndarray], np.ndarray]


def _sums(reader: Reader, targets: Targets, cells: pd.DataFrame, block: Block) -> tuple[np.ndarray, ...]:
    x, y = reader.read(cells, block)
    x = x.astype(np.float64)
    columns = np.column_stack([np.ones(len(y)), targets(x, y)])
    return x.T @ columns, columns.T @ columns, (x * x).sum(axis=0)


def _association(
    matrix: Matrix, reader: Reader, cells: pd.DataFrame, targets: Targets, client: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's variance, and n R² of its regression on the targets, which is χ² if it is unrelated to them."""
    parts = zip(*matrix.map(partial(_sums, reader, targets), cells, client), strict=True)
    cross, among, squares = (np.sum(part, axis=0) / len(cells) for part in parts)
    variance = squares - cross[:, 0] ** 2
    covariance = cross[:, 1:] - np.outer(cross[:, 0], among[0, 1:])
    precision = np.linalg.pinv(among[1:, 1:] - np.outer(among[0, 1:], among[0, 1:]), hermitian=True)
    explained = (covariance @ precision * covariance).sum(1)
    return variance, len(cells) * explained / np.where(variance > 1e-10 * squares, variance, np.inf)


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
