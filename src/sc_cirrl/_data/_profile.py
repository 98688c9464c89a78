"""What the training cells looked like, for new data to be held against."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._data._annotations import evenly_spaced
from sc_cirrl._data._batches import measured_means
from sc_cirrl._data._values._reader import Panel
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._linear import column_scale, leading_axes

_PROFILED_CELLS = 3000
_N_FACTORS = 16
_N_FINGERPRINTS = 32


def fingerprints(x: np.ndarray) -> np.ndarray:
    """A checksum of each row, by which a cell is known again although its values are not stored."""
    return np.ascontiguousarray(x, np.float32).view(np.uint32) @ np.arange(1, 2 * x.shape[1], 2, dtype=np.int64)


@dataclass(frozen=True)
class Marginals:
    """Each column on its own, before batches are levelled."""

    mean: np.ndarray
    variance: np.ndarray
    #: The mean with the model's scale undone.
    linear_mean: np.ndarray
    share_detected: np.ndarray
    share_negative: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, linear: np.ndarray) -> "Marginals":
        """NaN values are left out."""
        is_known = ~np.isnan(values)
        n_known = np.maximum(is_known.sum(axis=0), 1)

        def mean_of(part: np.ndarray) -> np.ndarray:
            return part.sum(axis=0, dtype=float, where=is_known) / n_known

        mean = mean_of(values)
        variance = mean_of(np.square(values - mean.astype(values.dtype)))
        return cls(mean, variance, mean_of(linear), mean_of(values != 0), mean_of(values < 0))


@dataclass(frozen=True)
class Factors:
    """A Gaussian for the levelled predictors, with covariance `loadings @ loadings.T + diag(own_variance)`."""

    mean: np.ndarray
    loadings: np.ndarray
    own_variance: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> "Factors":
        """Probabilistic PCA of the standardised genes, with each gene's remaining variance as its own."""
        mean = x.mean(axis=0, dtype=float)
        centred = x - mean.astype(np.float32)
        variance = np.einsum("ij,ij->j", centred, centred).astype(float) / len(x)
        scale = column_scale(variance)
        values, axes = leading_axes(centred / scale.astype(np.float32), min(_N_FACTORS, max(1, x.shape[1] // 3)))
        noise = max(x.shape[1] - values.sum(), 0) / max(x.shape[1] - len(values), 1)
        loadings = axes * np.sqrt(np.maximum(values - noise, 0)) * scale[:, None]
        return cls(mean, loadings, np.maximum(variance - (loadings**2).sum(axis=1), 0.01 * scale**2))

    def __getitem__(self, genes: np.ndarray) -> "Factors":
        return Factors(self.mean[genes], self.loadings[genes], self.own_variance[genes])

    @property
    def variance(self) -> np.ndarray:
        return (self.loadings**2).sum(axis=1) + self.own_variance

    def variance_of(self, weights: np.ndarray) -> np.ndarray:
        """The variance of `x @ weights`."""
        return ((self.loadings.T @ weights) ** 2).sum(axis=0) + self.own_variance @ weights**2

    def posterior(self) -> tuple[np.ndarray, np.ndarray]:
        """The factors' expected values are `(x - mean) @ weights`. Returns those weights, and the covariance left."""
        scaled = self.loadings / self.own_variance[:, None]
        covariance = np.linalg.inv(np.eye(self.loadings.shape[1]) + self.loadings.T @ scaled)
        return scaled @ covariance, covariance

    def distance(self, shift: np.ndarray) -> np.ndarray:
        """The squared Mahalanobis length of each shift, for each gene: about 1 for the shift of a single cell."""
        scaled = shift / self.own_variance
        explained = ((scaled @ self.loadings) * (shift @ self.posterior()[0])).sum(axis=-1)
        return ((scaled * shift).sum(axis=-1) - explained) / len(self.mean)


def _few(cells: Cells) -> np.ndarray:
    return cells.x[evenly_spaced(len(cells.x), _PROFILED_CELLS)]


@dataclass(frozen=True)
class Unlevelled:
    """The values as they were read, which tell their scale."""

    genes: Marginals
    responses: Marginals
    #: The least and the greatest sum of a cell's linear values, but for a few cells.
    total_range: np.ndarray
    #: The median of the cells' log depths, or NaN.
    log_depth: float
    fingerprints: np.ndarray

    @classmethod
    def of(cls, cells: Cells, predictors: Panel, response_genes: Panel | None, is_gene: np.ndarray) -> "Unlevelled":
        measured = np.flatnonzero(~np.isnan(cells.y).all(axis=1))
        x, y = _few(cells), cells.y[measured[evenly_spaced(len(measured), 5 * _PROFILED_CELLS)]]
        linear_x, linear_y = predictors.linear(x), y.copy()
        if response_genes is not None:
            linear_y[:, is_gene] = response_genes.linear(y[:, is_gene])
        return cls(
            Marginals.of(x, linear_x),
            Marginals.of(y, linear_y),
            np.quantile(linear_x.sum(axis=1, dtype=float), [0.002, 0.998]),
            float(np.median(cells.depth[:, 0])) if cells.depth.shape[1] else np.nan,
            fingerprints(x[evenly_spaced(len(x), _N_FINGERPRINTS)]),
        )


@dataclass(frozen=True)
class Profile:
    unlevelled: Unlevelled
    factors: Factors
    #: The controls' number and their means, once batches are levelled.
    n_controls: int
    control_x: np.ndarray
    control_y: np.ndarray
    #: The `Factors.distance` of the strongest training perturbation from the controls.
    strongest_shift: float

    @classmethod
    def of(cls, unlevelled: Unlevelled, cells: Cells) -> "Profile":
        factors, sizes = Factors.of(_few(cells)), np.bincount(cells.env)
        means = group_means(cells.x, cells.env, len(sizes))
        shifts = factors.distance(means[1:] - means[0]) - 1 / sizes[1:] - 1 / sizes[0]
        control_y = measured_means(cells.y[cells.env == 0], np.zeros(sizes[0], int), 1)[0][0]
        return cls(unlevelled, factors, int(sizes[0]), means[0], control_y, float(max(shifts.max(), 0)))
