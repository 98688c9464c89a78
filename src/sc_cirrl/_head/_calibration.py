"""Uncertainty, from how the model did on perturbations that it had not seen."""

import numpy as np

from sc_cirrl._head._head import Head, centred
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._linear import whitener

_CELLS_PER_KNOT, _MAX_KNOTS = 300, 8
#: In directions where training hardly shifted, this share of the controls' variance stands in for the shift.
_SHIFT_FLOOR = 0.1


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, not {level!r}.")


def conformal_bound(scores: np.ndarray, level: float) -> float:
    """The value that one more exchangeable score stays under with chance `level`; infinite if they are too few."""
    rank = int(np.ceil((len(scores) + 1) * level - 1e-9))
    return float(np.sort(scores)[max(rank, 1) - 1]) if rank <= len(scores) else np.inf


def interval_offsets(head: Head, gamma: float, calibration: np.ndarray, fitted: np.ndarray, level: float) -> np.ndarray:
    """What to add to each prediction for the ends of its interval, as (cells, 2).

    The left-out residuals are scaled by their typical size at each predicted value, and perturbations count equally.
    """
    env = calibration[:, 0].astype(np.intp)
    values = calibration[:, 1:] - head.cross_fitted[0, 0, 1:] / head.sizes[0]
    shift = (values[:, :-1] * head.left_out_coef(gamma)[env]).sum(1)
    if np.isnan(shift).any():
        return np.tile([-np.inf, np.inf], (len(fitted), 1))
    residuals, n_knots = values[:, -1] - shift, int(np.clip(len(env) // _CELLS_PER_KNOT, 1, _MAX_KNOTS))
    bins = shift.argsort().argsort() * n_knots // len(env)
    knots, sizes = (group_means(column, bins, n_knots) for column in (shift, np.abs(residuals)))
    sizes += 0.05 * sizes.mean() + 1e-300
    scores, weights = residuals / np.interp(shift, knots, sizes), 1 / np.bincount(env)[env]
    tails = np.quantile(scores, [(1 - level) / 2, (1 + level) / 2], weights=weights, method="inverted_cdf")
    return np.outer(np.interp(fitted - head.control_mean[-1], knots, sizes), tails)


def covering_gamma(head: Head, sums: np.ndarray) -> np.ndarray:
    """For each group's sums of (1, z), the least γ whose set of shifts holds it, allowing for sampling noise."""
    control, moments = (part := centred(np.concatenate([head.sums[:1, :-1, :-1], sums]))[1])[0], part[1:]
    white = whitener(control)
    growth, axes = np.linalg.eigh(white.T @ (head.problem.pooled[:-1, :-1] - control) @ white)
    basis = white @ axes
    by_chance = (1 + np.sqrt(len(growth) / sums[:, :1, :1])) ** 2
    excess = basis.T @ moments @ basis - by_chance * np.eye(len(growth))
    spread = np.sqrt(np.maximum(growth, _SHIFT_FLOOR))
    return np.linalg.eigvalsh(excess / np.outer(spread, spread)).max(1, initial=0)
