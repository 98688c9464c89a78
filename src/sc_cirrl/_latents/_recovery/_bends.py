"""Letting the latents depend on nonlinear features, where no linear chart is Gaussian."""

from dataclasses import dataclass, replace

import numpy as np

from sc_cirrl._latents._encoders import soft_kinks
from sc_cirrl._latents._recovery._decoder import KINK_ROUNDING, residuals
from sc_cirrl._latents._recovery._unmixing import RECONSTRUCTION_WEIGHT, Unmixing
from sc_cirrl._utils._linear import principal_axes
from sc_cirrl._utils._training import tensor

_BENDS_PER_LATENT, _MAX_BENDS = 12, 48
_BEND_PENALTY, _BEND_STEPS = 0.1, 120


@dataclass(frozen=True)
class Bends:
    """Smooth nonlinear features of whitened cells, uncorrelated with the cells' own coordinates."""

    kink_weight: np.ndarray
    kink_bias: np.ndarray
    #: Maps (kinks, coordinates, 1) to the features.
    mixing: np.ndarray
    #: How sharply each feature bends, from 1.
    roughness: np.ndarray

    @classmethod
    def along(cls, u: np.ndarray, chart: np.ndarray, rng: np.random.Generator) -> "Bends":
        n_bends = int(np.clip(_BENDS_PER_LATENT * chart.shape[1], 2 * _BENDS_PER_LATENT, _MAX_BENDS))
        n_kinks = 4 * n_bends
        weight = chart @ rng.normal(size=(chart.shape[1], n_kinks))
        weight /= np.linalg.norm(weight, axis=0)
        bias = rng.normal(0, 0.8, n_kinks)
        kinks, linear = soft_kinks(u @ weight + bias, KINK_ROUNDING), np.column_stack([u, np.ones(len(u))])
        projection = linear.T @ kinks / len(u)
        values, axes = principal_axes(np.cov(kinks - linear @ projection, rowvar=False), n_bends)
        keep = values > 1e-5 * values[0]
        mixing = np.vstack([np.eye(n_kinks), -projection]) @ (axes[:, keep] / np.sqrt(values[keep]))
        return cls(weight, bias, mixing, values[0] / values[keep])

    def __call__(self, u: np.ndarray) -> np.ndarray:
        kinks = soft_kinks(u @ self.kink_weight + self.kink_bias, KINK_ROUNDING)
        return np.column_stack([kinks, u, np.ones(len(u))]) @ self.mixing


@dataclass(frozen=True)
class Bent:
    """The latents u @ linear + bends(u) @ nonlinear."""

    bends: Bends
    linear: np.ndarray
    nonlinear: np.ndarray
    #: By step, the non-Gaussianity plus the penalty on bending.
    losses: np.ndarray
    non_gaussianity: float
    #: The decoder's mean squared error.
    reconstruction: float

    @classmethod
    def of(cls, unmixing: Unmixing, u: np.ndarray, chart: np.ndarray, rng: np.random.Generator) -> "Bent":
        bends = Bends.along(u, chart, rng)
        features = np.hstack([u, bends(u)])
        start = np.vstack([chart, np.zeros((len(bends.roughness), chart.shape[1]))])
        penalty = np.append(np.zeros(len(chart)), _BEND_PENALTY * bends.roughness * 10_000 / unmixing.rows.size)
        found = replace(unmixing, u=tensor(features[unmixing.rows])).polish(start, _BEND_STEPS, penalty)
        z, (linear, nonlinear) = features @ found.point, np.split(found.point, [len(chart)])
        return cls(bends, linear, nonlinear, found.losses, unmixing.non_gaussianity(z), residuals(z, u, rng).var())

    def loss(self) -> float:
        return np.log(self.losses[-1]) + RECONSTRUCTION_WEIGHT * self.reconstruction


def best_bent(unmixing: Unmixing, u: np.ndarray, charts: list[np.ndarray], rng: np.random.Generator) -> Bent:
    """Bend each chart, as the best linear one need not bend best; then bend the winner's linear part afresh."""
    best = min((Bent.of(unmixing, u, chart, rng) for chart in charts), key=Bent.loss)
    return min(best, Bent.of(unmixing, u, np.linalg.qr(best.linear).Q, rng), key=Bent.loss)
