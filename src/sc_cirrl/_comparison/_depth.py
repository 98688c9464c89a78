"""What sequencing depth alone does to a value.

The mean of log1p falls with depth, so shallow cells would make hits of any gene. Depth cannot serve as a covariate, as
deeper cells also differ in their biology. Thinning a cell's counts changes its depth and nothing else, so the change
that follows is depth's alone, for a gene's value and for a network's prediction alike.
"""

from dataclasses import dataclass, replace

import numpy as np

_DEGREE = 3
_MIN_THINNED = 1000


def n_thinned_cells(log_depth: np.ndarray, group: np.ndarray) -> int:
    """How many cells to thin, so that the curve's error adds little to that of any group's mean.

    Over a gap in log depth, a curve from N cells errs by about 2.5 gap² / N of a cell's variance. A group's mean errs
    by 1 / n of it, and the first is kept to an eighth of the second.
    """
    sizes = np.maximum(np.bincount(group), 1)
    gaps = np.bincount(group, log_depth - log_depth.mean()) / sizes
    return int(max(_MIN_THINNED, 20 * (sizes * gaps**2).max()))


@dataclass(frozen=True)
class DepthCurve:
    """Some values as cubics in log depth, which stay level beyond the depths that were seen."""

    limits: np.ndarray
    #: (powers, values).
    coef: np.ndarray
    level: np.ndarray | float = 0.0

    @classmethod
    def of(cls, log_depth: np.ndarray, thinned_log_depth: np.ndarray, change: np.ndarray) -> "DepthCurve":
        """From the same cells as they are and thinned. `change` is (cells, values), and NaN where one is unknown."""
        log_depth, thinned_log_depth = log_depth.astype(float), thinned_log_depth.astype(float)
        limits = np.quantile(np.append(log_depth, thinned_log_depth), [0.001, 0.999])
        terms, is_known = _powers(thinned_log_depth, limits) - _powers(log_depth, limits), ~np.isnan(change)
        gram = np.tensordot(is_known.T, terms[:, :, None] * terms[:, None], 1) + 1e-6 * np.eye(_DEGREE)
        return cls(limits, np.linalg.solve(gram, (np.nan_to_num(change).T @ terms)[..., None])[..., 0].T)

    def centred(self, log_depth: np.ndarray) -> "DepthCurve":
        """The same, with a mean of 0 in these cells."""
        return replace(self, level=self.level - self(log_depth).mean(axis=0))

    def __call__(self, log_depth: np.ndarray) -> np.ndarray:
        return _powers(log_depth, self.limits).astype(np.float32) @ self.coef.astype(np.float32) + self.level


def _powers(log_depth: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.vander(np.clip(log_depth, *limits) - limits.mean(), _DEGREE + 1)[:, :-1]
