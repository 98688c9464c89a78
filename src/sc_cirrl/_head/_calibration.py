"""Uncertainty, from how the model did on perturbations that it had not seen."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from sc_cirrl._head._head import Head
from sc_cirrl._utils._groups import balanced_sample, group_means

_CELLS_KEPT = 4000
_CELLS_PER_KNOT, _MAX_KNOTS = 300, 8


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, not {level!r}.")


def conformal_bound(scores: np.ndarray, level: float) -> float:
    """The value that one more exchangeable score stays under with chance `level`; infinite if they are too few."""
    rank = int(np.ceil((len(scores) + 1) * level - 1e-9))
    return float(np.sort(scores)[max(rank, 1) - 1]) if rank <= len(scores) else np.inf


def excess_error(head: Head, residuals: np.ndarray) -> float:
    """How far new controls' MSE lies above that of the training controls, or 0 if chance could explain it."""
    squares = residuals[~np.isnan(residuals)] ** 2
    if len(squares) < 5:
        return 0.0
    usual = head.left_out[0][0]
    margin = 2 * usual * np.sqrt(2 / len(squares) + 2 / head.sizes[0])
    return float(squares.mean() - usual) if squares.mean() > usual + margin else 0.0


@dataclass(frozen=True)
class Calibration:
    """Some perturbed training cells, with the scores of models that were blind to them."""

    env: np.ndarray
    latents: np.ndarray
    score: np.ndarray
    y: np.ndarray

    @classmethod
    def of(
        cls, latents: np.ndarray, score: np.ndarray, y: np.ndarray, env: np.ndarray, rng: np.random.Generator
    ) -> "Calibration":
        """Draw from every perturbation, and for each response from the cells that have it."""
        is_known, kept = ~np.isnan(y) & (env > 0)[:, None], np.zeros(len(y), bool)
        for known in is_known.T:
            if (known & kept).sum() < min(_CELLS_KEPT / 4, known.sum()):
                rows = np.flatnonzero(known)
                kept[rows[balanced_sample(env[rows], _CELLS_KEPT // 4 if kept.any() else _CELLS_KEPT, rng)]] = True
        return cls(env[kept], latents[kept], score[kept], y[kept])

    def margins(
        self, head: Head, response: int, fitted: np.ndarray, added_variance: np.ndarray, level: float
    ) -> np.ndarray:
        """What to add to each prediction for the ends of its interval, as (cells, 2).

        The left-out residuals are scaled by their typical size at each predicted value, and targets count equally.
        """
        rows = head.is_typical[self.env] & ~np.isnan(self.y[:, response])
        env, inputs = self.env[rows], np.column_stack([self.latents[rows], self.score[rows, response]])
        left_out = (inputs * head.left_out_coef[env]).sum(1) + head.left_out_intercept[env]
        if not len(env) or np.isnan(left_out).any():
            return np.tile([-np.inf, np.inf], (len(fitted), 1))
        residuals, n_knots = self.y[rows, response] - left_out, int(np.clip(len(env) // _CELLS_PER_KNOT, 1, _MAX_KNOTS))
        bins = left_out.argsort().argsort() * n_knots // len(env)
        knots, sizes = (group_means(column, bins, n_knots) for column in (left_out, np.abs(residuals)))
        sizes += 0.05 * sizes.mean() + 1e-100
        scores, target = residuals / np.interp(left_out, knots, sizes), head.folds.target[env]
        weights = 1 / np.bincount(target)[target]
        tails = np.quantile(scores, [(1 - level) / 2, (1 + level) / 2], weights=weights, method="inverted_cdf")
        margins = np.outer(np.interp(fitted, knots, sizes), tails)
        widening = (
            np.sqrt((np.diff(margins) / 2) ** 2 + ndtri((1 + level) / 2) ** 2 * added_variance[:, None])
            - np.diff(margins) / 2
        )
        return margins + widening * [-1, 1]
