"""A ridge for each response and each model of the ensemble, where responses may be missing in different cells."""

from collections.abc import Iterator

import numpy as np

from sc_cirrl._predictor._ridge import Design, Ridges
from sc_cirrl._predictor._standardising import Standardised
from sc_cirrl._utils._cluster import in_blocks

#: A response shares the Gram matrices of a set of cells if it is measured in this share of them.
_NEARLY_ALL = 0.8


def _sharing_cells(is_known: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Group the responses that are measured in nearly the same cells. Yield each group, and a mask of its cells."""
    n_known, left = is_known.sum(0), np.arange(is_known.shape[1])
    while len(left):
        cells = np.asarray(is_known[:, left].any(1))
        if n_known[left].max() < _NEARLY_ALL * cells.sum():
            cells = is_known[:, left[n_known[left].argmax()]]
        joins = is_known[cells][:, left].sum(0) >= _NEARLY_ALL * np.maximum(cells.sum(), n_known[left])
        yield left[joins], cells
        left = left[~joins]


def _sums_by_model(x: Standardised, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each model's weighted sums of x xᵀ and x yᵀ. Cells that the same models see are summed once."""
    is_seen = weights > 0
    kind = 2 ** np.arange(len(weights)) @ is_seen

    def sums(rows: np.ndarray) -> np.ndarray:
        root = np.sqrt(weights[-1, rows])[:, None]
        weighted = x[rows] * root
        return np.hstack([weighted.T @ weighted, weighted.T @ (y[rows] * root)])

    by_kind = [np.flatnonzero(kind == value) for value in np.unique(kind[kind > 0])]
    totals = [sum(in_blocks(sums, rows), np.float64(0)) for rows in by_kind]
    by_model = np.tensordot(is_seen[:, [rows[0] for rows in by_kind]].astype(float), totals, 1)
    return by_model[..., : -y.shape[1]], by_model[..., -y.shape[1] :]


def _fit_models(x: Standardised, y: np.ndarray, weights: np.ndarray, is_allowed: np.ndarray) -> Iterator[Ridges]:
    """Each model's ridges on its allowed genes. The few missing values are filled in from a first fit."""
    is_missing, y = np.isnan(y), np.nan_to_num(y)
    incomplete = np.flatnonzero(is_missing.any(1) & (weights[-1] > 0))
    x_incomplete, y_sums, y_squares = x[incomplete], weights @ y, weights @ y**2
    grams, with_y_and_1 = _sums_by_model(x, np.column_stack([y, np.ones(len(y), np.float32)]), weights)
    crosses, x_sums = with_y_and_1[..., :-1], with_y_and_1[..., -1]
    for model, (gram, cross) in enumerate(zip(grams, crosses, strict=True)):
        genes, weight = np.flatnonzero(is_allowed[model]), weights[model].astype(float)
        total = max(weight.sum(), 1e-9)
        x_mean, y_mean = x_sums[model, genes] / total, y_sums[model] / total
        design = Design(
            gram[np.ix_(genes, genes)] / total - np.outer(x_mean, x_mean), max(total**2 / (weight @ weight + 1e-9), 1)
        )
        cross, variance = cross[genes] / total - np.outer(x_mean, y_mean), y_squares[model] / total - y_mean**2
        ridges = design.fit(cross, variance)
        if len(incomplete):
            centred, share = x_incomplete[:, genes] - x_mean.astype(np.float32), weight[incomplete] / total
            filled = is_missing[incomplete] * (centred @ ridges.coef.astype(np.float32))
            ridges = design.fit(
                cross + centred.T @ (share[:, None] * filled).astype(np.float32), variance + share @ filled**2
            )
        yield ridges


def fold_ridges(x: Standardised, y: np.ndarray, weights: np.ndarray, is_allowed: np.ndarray) -> Ridges:
    """Ridges as (models, genes, responses), for centred responses and cell weights as (models, cells).

    A model's weight for a cell is either 0 or that of the last model, which sees every cell.
    """
    coef, z, dof = np.zeros((3, *is_allowed.shape, y.shape[1]), np.float32)
    for responses, cells in _sharing_cells(~np.isnan(y)):
        for model, ridges in enumerate(_fit_models(x, y[:, responses], weights * cells, is_allowed)):
            place = np.ix_(is_allowed[model], responses)
            coef[model][place], z[model][place], dof[model][place] = ridges.coef, ridges.z, ridges.dof
    return Ridges(coef, z, dof)
