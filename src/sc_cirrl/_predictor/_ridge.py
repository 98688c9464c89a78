"""A ridge regression with a penalty for each gene, for every response and every model of the ensemble.

All responses share a model's Gram matrix and its one factorisation, also where a few of their values are missing.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from sc_cirrl._predictor._ensemble import Standardiser
from sc_cirrl._utils._cluster import in_slices, run_on_threads

_SHARED_STEPS, _ADAPTIVE_STEPS, _SOLVER_STEPS = 6, 3, 10
#: A response shares the Gram matrices of a set of cells if it is measured in this share of them.
_NEARLY_ALL = 0.8


@dataclass(frozen=True)
class Ridges:
    """Each array ends in (genes, responses)."""

    coef: np.ndarray
    #: Each coefficient over its posterior standard deviation.
    z: np.ndarray
    #: The degrees of freedom that each coefficient uses.
    dof: np.ndarray


def conjugate_gradients(gram: np.ndarray, penalty: np.ndarray, cross: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Approach the solution of (gram + diag(penalty)) coef = cross, for each column of `penalty` and `cross`."""
    diagonal, coef = np.diag(gram)[:, None] + penalty, start.copy()
    residual = cross - gram @ coef - penalty * coef
    direction = residual / diagonal
    size = (residual * direction).sum(0)
    for _ in range(_SOLVER_STEPS):
        change = gram @ direction + penalty * direction
        step = size / np.maximum((direction * change).sum(0), 1e-300)
        coef += step * direction
        residual -= step * change
        size, previous = (residual * residual / diagonal).sum(0), size
        direction = residual / diagonal + size / np.maximum(previous, 1e-300) * direction
    return coef


class RidgeSolver:
    """Regressions on genes with this covariance, in cells that count as `n_cells` independent ones."""

    def __init__(self, covariance: np.ndarray, n_cells: float) -> None:
        values, axes = np.linalg.eigh(covariance)  # unlike scipy's, it lets other threads run
        self.values = np.maximum(values, 1e-6 * values[-1] + 1e-12)[:, None]
        self.covariance, self.axes, self.n_cells = covariance, axes, n_cells

    def _shared_prior(self, rotated: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each response's noise variance, and one prior variance for all its coefficients."""
        noise, prior = variance, 0.3 * variance / len(self.values)
        for _ in range(_SHARED_STEPS):
            curvature = self.values + noise / (self.n_cells * prior)
            coef, dof = rotated / curvature, (self.values / curvature).sum(0)
            misfit = variance - (coef * (2 * rotated - self.values * coef)).sum(0)
            noise = np.maximum(misfit + noise * dof / self.n_cells, 1e-4 * variance)
            prior = np.maximum((coef**2).sum(0) / np.maximum(dof, 1e-9), 1e-12)
        return noise, prior

    def __call__(self, cross: np.ndarray, variance: np.ndarray) -> Ridges:
        """Regress responses with these covariances and variances, maximising the evidence (MacKay 1992).

        One penalty is found first. Each gene then gets its own, pulled towards a tenth of the shared prior variance.
        What the cells say of a coefficient is taken to stay as it was under the shared one, which spares an inverse
        for each response.
        """
        rotated = self.axes.T @ cross
        noise, shared = self._shared_prior(rotated, np.maximum(variance, 1e-12))
        unit = noise / self.n_cells
        curvature = self.values + unit / shared
        coef = self.axes @ (rotated / curvature)
        information = np.maximum(1 / (self.axes**2 @ (unit / curvature)) - 1 / shared, 0)
        prior = np.broadcast_to(shared, coef.shape)
        for _ in range(_ADAPTIVE_STEPS):
            prior = (coef**2 + 0.05 * shared) / (information / (information + 1 / prior) + 0.5)
            coef = conjugate_gradients(self.covariance, unit / prior, cross, coef)
        precision = information + 1 / prior
        return Ridges(coef, coef * np.sqrt(precision), information / precision)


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


def _sums_by_model(x: np.ndarray, genes: Standardiser, y: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Each model's weighted sums of x xᵀ, x yᵀ and x. Cells that the same models see are summed once."""
    is_seen = weights > 0
    kind = 2 ** np.arange(len(weights)) @ is_seen

    def sums(cells: np.ndarray, some: slice) -> np.ndarray:
        rows = cells[some]
        root = np.sqrt(weights[-1, rows])[:, None]
        weighted = genes(x[rows])
        weighted *= root
        return np.hstack([weighted.T @ weighted, weighted.T @ np.hstack([y[rows] * root, root])])

    by_model = np.zeros((len(weights), x.shape[1], x.shape[1] + y.shape[1] + 1))
    for value in np.unique(kind[kind > 0]):
        rows = np.flatnonzero(kind == value)
        by_model[is_seen[:, rows[0]]] += sum(in_slices(partial(sums, rows), len(rows)), np.float64(0))
    return np.split(by_model, [x.shape[1], -1], axis=2)


def _fit_models(
    x: np.ndarray, genes: Standardiser, y: np.ndarray, weights: np.ndarray, is_allowed: np.ndarray
) -> Iterator[Ridges]:
    """Each model's ridges on its allowed genes. The few missing values are filled in from a first fit."""
    is_missing, y = np.isnan(y) & (weights[-1] > 0)[:, None], np.nan_to_num(y)
    total = np.maximum(weights.sum(1, dtype=float, keepdims=True), 1e-9)
    shares = (weights / total).astype(np.float32)
    covariance, cross, x_mean = (sums / total[..., None] for sums in _sums_by_model(x, genes, y, weights))
    y_mean = shares @ y
    covariance -= x_mean * x_mean.mT
    cross -= x_mean * y_mean[:, None]
    variance, n_cells = shares @ y**2 - y_mean.astype(float) ** 2, 1 / np.clip((shares**2).sum(1), 1e-12, 1)
    problems = [(covariance[m][np.ix_(own, own)], float(n_cells[m])) for m, own in enumerate(is_allowed)]
    solvers = list(run_on_threads(RidgeSolver, problems))

    def solved() -> Iterator[Ridges]:
        return (solvers[m](cross[m, own], variance[m]) for m, own in enumerate(is_allowed))

    if is_missing.any():
        coef, means = np.zeros(cross.shape, np.float32), x_mean[..., 0]
        coef[is_allowed] = np.concatenate([ridges.coef for ridges in solved()])
        for response in np.flatnonzero(is_missing.any(0)):
            rows, own = np.flatnonzero(is_missing[:, response]), coef[..., response]
            unmeasured = genes(x[rows])
            filled = own @ unmeasured.T - (own * means).sum(1, keepdims=True).astype(np.float32)
            weighted = shares[:, rows] * filled
            cross[..., response] += weighted @ unmeasured - weighted.sum(1, keepdims=True) * means
            variance[:, response] += (weighted * filled).sum(1)
    return solved()


def fit_ridges(
    x: np.ndarray, genes: Standardiser, y: np.ndarray, weights: np.ndarray, is_allowed: np.ndarray
) -> Ridges:
    """Ridges on `genes(x)` as (models, genes, responses), for centred responses and cell weights as (models, cells).

    A model's weight for a cell is either 0 or that of the last model, which sees every cell.
    """
    coef, z, dof = np.zeros((3, *is_allowed.shape, y.shape[1]), np.float32)
    for responses, cells in _sharing_cells(~np.isnan(y)):
        for model, ridges in enumerate(_fit_models(x, genes, y[:, responses], weights * cells, is_allowed)):
            place = np.ix_(is_allowed[model], responses)
            coef[model][place], z[model][place], dof[model][place] = ridges.coef, ridges.z, ridges.dof
    return Ridges(coef, z, dof)
