"""Narrowing a transcriptome to the genes that can matter, from the training cells alone."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from sc_cirrl._data._matrix import Block, Matrix
from sc_cirrl._data._reader import Reader

#: Panels up to this size are used whole.
SMALL_PANEL = 512
MAX_PREDICTORS = 1024
_MIN_PREDICTORS = 8


def _sums(reader: Reader, cells: pd.DataFrame, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cross-products of each gene with (1, response, the cell's total), of those three, and each gene's squares."""
    x, y = reader.read(cells, block)
    x = x.astype(np.float64)
    targets = np.column_stack([np.ones(len(y)), y, x.sum(axis=1)])
    return x.T @ targets, targets.T @ targets, (x * x).sum(axis=0)


def screen_genes(matrix: Matrix, reader: Reader, cells: pd.DataFrame, *, supervised: bool, client: Any) -> np.ndarray:
    """The columns to keep of `reader.columns`.

    A gene stays if it clearly varies with the response or with the other genes; the second kind lets the model
    subtract what a predictor shares with the cell's size. Without `supervised`, the most variable genes stay.
    """
    if len(reader.columns) <= SMALL_PANEL:
        return reader.columns
    n = len(cells)
    cross, among, squares = (
        sum(part) / n for part in zip(*matrix.map(partial(_sums, reader), cells, client), strict=True)
    )
    variance = np.maximum(squares - cross[:, 0] ** 2, 0)
    if not supervised:
        return np.sort(reader.columns[np.argsort(-variance, kind="stable")[:MAX_PREDICTORS]])
    with_response, with_total = (cross[:, 1:] - np.outer(cross[:, 0], among[0, 1:])).T
    response_variance, total_variance = np.diag(among)[1:] - among[0, 1:] ** 2
    others_variance = np.maximum(total_variance - 2 * with_total + variance, 0)
    varies = variance > 1e-10 * squares
    z_response = varies * np.abs(with_response) * np.sqrt(n / np.maximum(variance * response_variance, 1e-300))
    z_others = varies * np.abs(with_total - variance) * np.sqrt(n / np.maximum(variance * others_variance, 1e-300))
    # About one uninformative gene passes by chance. More would cost accuracy, since each passed by fitting noise.
    threshold = -ndtri(0.25 / len(variance))
    by_response, by_others = np.argsort(-z_response, kind="stable"), np.argsort(-z_others, kind="stable")
    related = by_response[: max(_MIN_PREDICTORS, int((z_response > threshold).sum()))]
    first = 7 * MAX_PREDICTORS // 8
    ranked = [*related[:first], *by_others[z_others[by_others] > threshold], *related[first:]]
    return np.sort(reader.columns[list(dict.fromkeys(ranked))[:MAX_PREDICTORS]])
