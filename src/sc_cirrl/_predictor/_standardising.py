from dataclasses import dataclass

import numpy as np

from sc_cirrl._utils._cluster import in_blocks
from sc_cirrl._utils._linear import column_scale


@dataclass(frozen=True)
class Standardiser:
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Standardiser":
        """To unit variance, ignoring NaN. A column that varies only by rounding is switched off."""
        mean, spread = np.nanmean(values, 0, dtype=float), np.nanstd(values, 0, dtype=float)
        return cls(mean, np.where(spread > 1e-9 * np.abs(mean), spread, np.inf))

    @classmethod
    def of_genes(cls, x: np.ndarray, weights: np.ndarray) -> "Standardiser":
        """Halfway to unit variance, so that rare genes are not blown up; but no gene is lost to its units."""
        shares = (weights / weights.sum()).astype(np.float32)

        def moments(rows: np.ndarray) -> np.ndarray:
            from_first = x[rows] - x[0]  # exactly zero for a constant gene
            return np.array([shares[rows] @ from_first, shares[rows] @ from_first**2], float)

        offset, square = np.sum(list(in_blocks(moments, np.arange(len(x)))), axis=0)
        variance = np.maximum(square - offset**2, 0)
        scale = np.minimum(column_scale(np.sqrt(variance * variance.mean())), 5 * column_scale(variance))
        return cls((x[0] + offset).astype(np.float32), scale.astype(np.float32))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        standardised = values - self.mean
        standardised /= self.scale
        return standardised.astype(np.float32, copy=False)


@dataclass(frozen=True)
class Standardised:
    """A matrix that is standardised as its rows are taken, so that it is never held twice."""

    values: np.ndarray
    standardiser: Standardiser

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.standardiser(self.values[rows])
