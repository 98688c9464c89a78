"""Taking sequencing depth out of the genes."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._groups import group_means

#: A depth this many standard deviations from the median is a misreading, or too rare to extrapolate to.
_MAX_DEVIATIONS = 4


@dataclass(frozen=True)
class DepthTrend:
    """Each gene as a line in log depth. Cells without a depth get each gene's mean."""

    #: (2, depths): the least and the greatest log depth that the line follows. There is one depth, or none.
    limits: np.ndarray
    #: (depths, genes).
    slope: np.ndarray
    intercept: np.ndarray

    @classmethod
    def fit(cls, cells: Cells) -> "DepthTrend":
        """Fit within environments, so that a perturbation that also moves depth does not bias the slope."""
        depth = cells.depth[:, :1]
        low, median, high = np.quantile(depth, [0.1, 0.5, 0.9], axis=0).reshape(3, -1)
        limits = median + np.outer([-1, 1], _MAX_DEVIATIONS * (high - low) / (2 * ndtri(0.9)))
        depth = np.clip(depth, *limits)
        within = depth - group_means(depth, cells.env, cells.n_envs)[cells.env]
        # The floor leaves a constant depth with no slope, whatever its rounding errors.
        weights = within / ((within**2).sum(0) + 1e-6 * len(depth))
        slope = weights.T.astype(np.float32) @ cells.x
        intercept = cells.x.mean(0, dtype=float) - depth.mean(0) @ slope
        return cls(limits.astype(np.float32), slope, intercept.astype(np.float32))

    def residuals(self, cells: Cells) -> np.ndarray:
        depth = np.clip(cells.depth[:, :1], *self.limits)
        expected = np.column_stack([depth, np.ones(len(depth), np.float32)]) @ np.vstack([self.slope, self.intercept])
        return np.subtract(cells.x, expected, out=expected)
