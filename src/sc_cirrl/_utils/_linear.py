"""Linear algebra shared by the stages."""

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


def linear_approximation(x: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares change in each output for one standard deviation of each column; and those deviations."""
    x = x - x.mean(0, dtype=float).astype(np.float32)
    covariance = weighted_gram(x, np.full(len(x), 1 / len(x)))
    scale = column_scale(np.diag(covariance))
    correlation = covariance / np.outer(scale, scale) + 1e-3 * np.eye(len(scale))
    cross = x.T @ (outputs - outputs.mean(0)).astype(np.float32) / len(x) / scale[:, None]
    return linalg.cho_solve(linalg.cho_factor(correlation), cross), scale


def leading_axes(centred: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The `n` largest variances and their axes, roughly, by subspace iteration. It never forms the covariance."""
    basis = np.random.default_rng(0).standard_normal((centred.shape[1], min(n + 8, centred.shape[1])), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
    scores = (centred @ basis).astype(float)
    values, axes = principal_axes(scores.T @ scores / len(scores), n)
    return values, basis @ axes
