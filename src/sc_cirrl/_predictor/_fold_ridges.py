"""A ridge for each response and each model of the ensemble, where responses may be missing in different cells."""

from collections.abc import Iterator

import numpy as np

from sc_cirrl._predictor._ridge import Design, Ridges
from sc_cirrl._utils._linear import weighted_gram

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


def _sums_by_model(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each model's weighted sums of x xᵀ and x yᵀ. Cells that the same models see are summed once."""
    is_seen = weights > 0
    kind = 2 ** np.arange(len(weights)) @ is_seen
    grams, crosses = np.zeros((len(weights), x.shape[1], x.shape[1])), np.zeros((len(weights), x.shape[1], y.shape[1]))
    for rows in (np.flatnonzero(kind == value) for value in np.unique(kind[kind > 0])):
        part, weight, models = x[rows], weights[-1, rows], is_seen[:, rows[0]]
        grams[models] += weighted_gram(part, weight)
        crosses[models] += part.T @ (y[rows] * weight[:, None])
    return grams, crosses


def _fit_models(x: np.ndarray, y: np.ndarray, weights: np.ndarray, is_allowed: np.ndarray) -> Iterator[Ridges]:
    """Each model's ridges on its allowed genes. The few missing values are filled in from a first fit."""
    is_missing, y = np.isnan(y), np.nan_to_num(y)
    incomplete = np.flatnonzero(is_missing.any(1) & (weights[-1] > 0))
    x_incomplete, x_sums, y_sums, y_squares = x[incomplete], weights @ x, weights @ y, weights @ y**2
    for model, (gram, cross) in enumerate(zip(*_sums_by_model(x, y, weights), strict=True)):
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


def fold_ridges(x: np.ndarray, y: np.ndarray, weights: np.ndarray, is_allowed: np.ndarray) -> Ridges:
    """Ridges as (models, genes, responses), for centred responses and cell weights as (models, cells).

    A model's weight for a cell is either 0 or that of the last model, which sees every cell.
    """
    coef, z, dof = np.zeros((3, len(weights), x.shape[1], y.shape[1]), np.float32)
    for responses, cells in _sharing_cells(~np.isnan(y)):
        for model, ridges in enumerate(_fit_models(x, y[:, responses], weights * cells, is_allowed)):
            place = np.ix_(is_allowed[model], responses)
            coef[model][place], z[model][place], dof[model][place] = ridges.coef, ridges.z, ridges.dof
    return Ridges(coef, z, dof)
