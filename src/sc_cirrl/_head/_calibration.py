"""Uncertainty, from how the model did on perturbations that it had not seen."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from sc_cirrl._head._head import Head
from sc_cirrl._utils._arrays import balanced_sample, group_means

_CELLS_KEPT = 4000
_CELLS_PER_KNOT, _MAX_KNOTS = 300, 8
#: Errors on the training cells are a little low, so that other cells of the same screen exceed them by less than this.
_SLIGHT_EXCESS = 0.1


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, not {level!r}.")


def conformal_bound(scores: np.ndarray, level: float) -> float:
    """The value that one more exchangeable score stays under with chance `level`; infinite if they are too few."""
    rank = int(np.ceil((len(scores) + 1) * level - 1e-9))
    return float(np.sort(scores)[max(rank, 1) - 1]) if rank <= len(scores) else np.inf


def excess_error(ratios: np.ndarray) -> np.ndarray:
    """By what share some cells' errors exceed the usual ones; 0 where that is slight, or chance could explain it.

    `ratios` are (cells, columns): each squared error over the usual one, or NaN.
    """
    n_cells = (~np.isnan(ratios)).sum(axis=0)
    excess = np.nansum(ratios - 1, axis=0) / np.maximum(n_cells, 1)
    variance = np.nansum((ratios - 1 - excess) ** 2, axis=0) / np.maximum(n_cells - 1, 1) / np.maximum(n_cells, 1)
    # A few wild cells make the mean unsure, and are themselves an excess. So it is never taken as less sure than
    # Gaussian errors would leave it.
    margin = 2 * np.sqrt(np.minimum(variance, 2 * (1 + excess) ** 2 / np.maximum(n_cells, 1)))
    return np.where((n_cells > 1) & (excess > np.maximum(margin, _SLIGHT_EXCESS)), excess, 0)


def stand_in_ratio(residuals: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """(cells, 1): how much worse than `usual` each cell's genes are predicted by its other genes.

    The genes stand in for a response that was not measured. Those that hardly vary count for less.
    """
    weights = 1 / (usual + usual.mean())
    return (residuals**2 @ weights / (usual @ weights))[:, None]


@dataclass(frozen=True)
class Calibration:
    """Some perturbed training cells, with the scores of models that were blind to them."""

    env: np.ndarray
    fold: np.ndarray
    latents: np.ndarray
    score: np.ndarray
    y: np.ndarray

    @classmethod
    def of(
        cls,
        env: np.ndarray,
        fold: np.ndarray,
        latents: np.ndarray,
        score: np.ndarray,
        y: np.ndarray,
        rng: np.random.Generator,
    ) -> "Calibration":
        """Draw from every perturbation, and for each response from the cells that have it."""
        is_known, kept = ~np.isnan(y) & (env > 0)[:, None], np.zeros(len(y), bool)
        for known in is_known.T:
            if (known & kept).sum() < min(_CELLS_KEPT / 4, known.sum()):
                rows = np.flatnonzero(known)
                kept[rows[balanced_sample(env[rows], _CELLS_KEPT // 4 if kept.any() else _CELLS_KEPT, rng)]] = True
        return cls(env[kept], fold[kept], latents[kept], score[kept], y[kept])

    def margins(
        self, head: Head, response: int, fitted: np.ndarray, added_variance: np.ndarray, level: float
    ) -> np.ndarray:
        """What to add to each prediction for the ends of its interval, as (cells, 2).

        The left-out residuals are scaled by their typical size at each predicted value, and targets count equally.
        """
        rows = (head.target[self.env] >= 0) & ~np.isnan(self.y[:, response])
        env, inputs = self.env[rows], np.column_stack([self.latents[rows], self.score[rows, response]])
        left_out = (inputs * head.coef_by_fit[self.fold[rows]]).sum(1) + head.intercept_by_fit[self.fold[rows]]
        if not len(env) or np.isnan(left_out).any():
            return np.tile([-np.inf, np.inf], (len(fitted), 1))
        residuals, n_knots = self.y[rows, response] - left_out, int(np.clip(len(env) // _CELLS_PER_KNOT, 1, _MAX_KNOTS))
        bins = left_out.argsort().argsort() * n_knots // len(env)
        knots, sizes = (group_means(column, bins, n_knots) for column in (left_out, np.abs(residuals)))
        sizes += 0.05 * sizes.mean() + 1e-100
        scores, target = residuals / np.interp(left_out, knots, sizes), head.target[env]
        weights = 1 / np.bincount(target)[target]
        tails = np.quantile(scores, [(1 - level) / 2, (1 + level) / 2], weights=weights, method="inverted_cdf")
        margins = np.outer(np.interp(fitted, knots, sizes), tails)
        widening = (
            np.sqrt((np.diff(margins) / 2) ** 2 + ndtri((1 + level) / 2) ** 2 * added_variance[:, None])
            - np.diff(margins) / 2
        )
        return margins + widening * [-1, 1]
