"""Linear algebra shared by the recipes."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg


def weighted_gram(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    scaled = x * np.sqrt(weights).astype(x.dtype)[:, None]
    return (scaled.T @ scaled).astype(np.float64)


def principal_axes(covariance: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The `n` largest eigenvalues and their vectors, largest first, each with its largest entry positive."""
    size = len(covariance)
    values, vectors = linalg.eigh(covariance, subset_by_index=(max(0, size - n), size - 1))
    vectors *= np.sign(vectors[np.abs(vectors).argmax(0), np.arange(len(values))])
    return np.maximum(values[::-1], 0), vectors[:, ::-1]


def whitener(moment: np.ndarray) -> np.ndarray:
    """W with WᵀMW = I, leaving out the directions in which M is zero."""
    scale = np.sqrt(np.maximum(np.diag(moment), 1e-300))
    values, vectors = np.linalg.eigh(moment / np.outer(scale, scale))
    keep = values > 1e-10 * max(values[-1], 1e-300)
    return vectors[:, keep] / np.sqrt(values[keep]) / scale[:, None]


def column_scale(variance: np.ndarray) -> np.ndarray:
    """Standard deviations, with 1 for a constant column."""
    return np.sqrt(np.where(variance > 0, variance, 1))


@dataclass(frozen=True)
class AdaptiveRidge:
    """A ridge regression with a penalty for each predictor, set by maximising the evidence (MacKay 1992)."""

    coef: np.ndarray
    #: Each coefficient over its posterior standard deviation.
    z: np.ndarray
    #: The degrees of freedom that each coefficient uses.
    dof: np.ndarray

    @classmethod
    def fit(cls, moments: np.ndarray, n_cells: float) -> "AdaptiveRidge":
        """Fit to the second moments of centred (x, y), which stand for `n_cells` independent cells."""
        xx, xy, yy = moments[:-1, :-1], moments[:-1, -1], max(moments[-1, -1], 1e-12)
        noise, shared = yy, 0.3 * yy / len(xy)
        prior = np.full(len(xy), shared)
        for step in range(7):
            root = linalg.cholesky(xx * n_cells / noise + np.diag(1 / prior), check_finite=False)
            inverse_root = linalg.lapack.dtrtri(root)[0]
            variance = np.einsum("ij,ij->i", inverse_root, inverse_root)
            coef = inverse_root @ (inverse_root.T @ xy) * n_cells / noise
            dof = np.maximum(1 - variance / prior, 0)
            noise = max(yy - 2 * coef @ xy + coef @ xx @ coef + noise * dof.sum() / n_cells, 1e-4 * yy)
            if step < 3:
                shared = max(coef @ coef / max(dof.sum(), 1e-9), 1e-12)
            # One shared penalty first; then each predictor's own, pulled towards a tenth of the shared variance.
            prior = np.full(len(xy), shared) if step < 3 else (coef**2 + 0.05 * shared) / (dof + 0.5)
        return cls(coef, coef / np.sqrt(variance), dof)
