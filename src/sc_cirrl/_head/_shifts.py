"""How far a group of cells lies outside the shifts seen in training."""

import numpy as np

from sc_cirrl._head._head import Head
from sc_cirrl._head._sums import about
from sc_cirrl._utils._linear import whitener

#: In directions where training hardly shifted, this share of the controls' variance stands in for the shift.
_SHIFT_FLOOR = 0.1


def covering_gamma(head: Head, sums: np.ndarray) -> np.ndarray:
    """For each group's sums of (1, latents, score), the least γ whose set of shifts holds it, allowing for sampling."""
    control, pooled = head.problem.control[:-1, :-1], head.problem.pooled[:-1, :-1]
    moments, white = about(head.control_mean[:-1], sums / sums[:, :1, :1]), whitener(control)
    growth, axes = np.linalg.eigh(white.T @ (pooled - control) @ white)
    basis = white @ axes
    by_chance = (1 + np.sqrt(len(growth) / sums[:, :1, :1])) ** 2
    excess = basis.T @ moments @ basis - by_chance * np.eye(len(growth))
    spread = np.sqrt(np.maximum(growth, _SHIFT_FLOOR))
    return np.linalg.eigvalsh(excess / np.outer(spread, spread)).max(1, initial=0)
