"""Ridge regressions with a penalty for each gene, for many responses at the cost of one factorisation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

_SHARED_STEPS, _ADAPTIVE_STEPS, _SOLVER_STEPS = 6, 3, 10


@dataclass(frozen=True)
class Ridges:
    """Each array is (genes, responses)."""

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


@dataclass(frozen=True)
class Design:
    """The covariance of the genes in cells that count as `n_cells` independent ones."""

    covariance: np.ndarray
    n_cells: float

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        values, axes = linalg.eigh(self.covariance.astype(np.float32), driver="evd", check_finite=False)
        return np.maximum(values, 1e-6 * values[-1] + 1e-12).astype(float)[:, None], axes.astype(float)

    def _shared_prior(self, rotated: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each response's noise variance, and one prior variance for all its coefficients."""
        values = self._spectrum[0]
        noise, prior = variance, 0.3 * variance / len(values)
        for _ in range(_SHARED_STEPS):
            curvature = values + noise / (self.n_cells * prior)
            coef, dof = rotated / curvature, (values / curvature).sum(0)
            misfit = variance - (coef * (2 * rotated - values * coef)).sum(0)
            noise = np.maximum(misfit + noise * dof / self.n_cells, 1e-4 * variance)
            prior = np.maximum((coef**2).sum(0) / np.maximum(dof, 1e-9), 1e-12)
        return noise, prior

    def fit(self, cross: np.ndarray, variance: np.ndarray) -> Ridges:
        """Regress responses with these covariances and variances, maximising the evidence (MacKay 1992).

        One penalty is found first. Each gene then gets its own, pulled towards a tenth of the shared prior variance.
        What the cells say of a coefficient is taken to stay as it was under the shared one, which spares an inverse
        for each response.
        """
        values, axes = self._spectrum
        rotated = axes.T @ cross
        noise, shared = self._shared_prior(rotated, np.maximum(variance, 1e-12))
        unit = noise / self.n_cells
        curvature = values + unit / shared
        coef = axes @ (rotated / curvature)
        information = np.maximum(1 / (axes**2 @ (unit / curvature)) - 1 / shared, 0)
        prior = np.broadcast_to(shared, coef.shape)
        for _ in range(_ADAPTIVE_STEPS):
            prior = (coef**2 + 0.05 * shared) / (information / (information + 1 / prior) + 0.5)
            coef = conjugate_gradients(self.covariance, unit / prior, cross, coef)
        precision = information + 1 / prior
        return Ridges(coef, coef * np.sqrt(precision), information / precision)
