"""The directions in which cells stand above the noise, if they lie on a surface at all. Real screens stop here."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from sc_cirrl._utils._linear import column_scale, principal_axes

_MAX_RANK = 256
_MIN_SIGNAL_TO_NOISE = 4
#: Features are mostly noise if the others cannot predict this share of a typical one.
_MAX_NOISE = 0.5
_CELLS_FOR_A_GLANCE = 1000


@dataclass(frozen=True)
class _Features:
    """The features that vary, with what the others cannot predict of each: its noise."""

    varies: np.ndarray
    scale: np.ndarray
    correlation: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> "_Features":
        covariance = np.cov(x, rowvar=False, bias=True)
        (n, d), scale = x.shape, column_scale(np.diag(covariance))
        correlation = covariance / np.outer(scale, scale)
        inverse_root = linalg.lapack.dtrtri(linalg.cholesky(correlation + 1e-10 * np.eye(d)))[0]
        return cls(np.diag(covariance) > 0, scale, correlation, n / (n - d) / (inverse_root**2).sum(1))

    @property
    def are_noisy(self) -> bool:
        return not self.varies.any() or bool(np.median(self.noise[self.varies]) > _MAX_NOISE)


@dataclass(frozen=True)
class Surface:
    mean: np.ndarray
    #: (features, directions).
    whitening: np.ndarray
    #: (cells, directions): the cells in those directions, with unit covariance.
    u: np.ndarray
    #: Roughly the share of noise that a single latent would have: the features' own, averaged over them all.
    noise_per_latent: float

    @classmethod
    def of(cls, x: np.ndarray) -> "Surface | None":
        """`None` if the features are mostly noise, or the cells too few to tell."""
        n, d = x.shape
        if n < 2 * d or d < 2 or _Features.of(x[:: max(1, n // max(2 * d, _CELLS_FOR_A_GLANCE))]).are_noisy:
            return None
        if (features := _Features.of(x)).are_noisy:
            return None
        noise, varies = features.noise, features.varies
        values, axes = principal_axes(features.correlation / np.sqrt(np.outer(noise, noise)), d)
        # In these units noise has variance 1 or less; sampling spreads it between the Marchenko-Pastur edges.
        lower_edge, upper_edge = (1 - (d / n) ** 0.5) ** 2, (1 + (d / n) ** 0.5) ** 2
        level = np.clip(values[varies.sum() - 1] / lower_edge, 0.1, 1)
        rank = int((values > level * max(_MIN_SIGNAL_TO_NOISE, 1.4 * upper_edge)).sum())
        if not 0 < rank <= _MAX_RANK:
            return None
        mean, axes, values = x.mean(0, dtype=float), axes[:, :rank], values[:rank]
        whitening = axes / np.sqrt(values) / (features.scale * np.sqrt(noise))[:, None]
        explained = (axes**2 @ values * noise)[varies].mean()
        return cls(mean, whitening, (x - mean) @ whitening, (1 - explained) / explained / varies.sum())
