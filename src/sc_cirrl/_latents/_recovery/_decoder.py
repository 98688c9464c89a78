"""A decoder in closed form, for judging how much of the cells a set of latents explains."""

from itertools import combinations_with_replacement
from math import comb

import numpy as np
from scipy import linalg

from sc_cirrl._latents._encoders import soft_kinks
from sc_cirrl._utils._linear import column_scale

_MAX_TERMS = 500
KINK_ROUNDING = 0.06


def _terms(n_cells: int, n_latent: int) -> list[tuple[int, ...]]:
    """The monomials up to degree 3, or less if they would be too many, each after the one that it extends."""
    budget = min(_MAX_TERMS, n_cells // 8)
    degree = max([1, *(degree for degree in (2, 3) if comb(n_latent + degree, degree) <= budget)])
    return [term for order in range(degree + 1) for term in combinations_with_replacement(range(n_latent), order)]


def _monomials(z: np.ndarray) -> dict[tuple[int, ...], np.ndarray]:
    columns: dict[tuple[int, ...], np.ndarray] = {}
    by_latent = z.T.copy()
    for term in _terms(*z.shape):
        columns[term] = columns[term[:-1]] * by_latent[term[-1]] if term else np.ones(len(z))
    return columns


def _least_squares(design: np.ndarray, x: np.ndarray) -> np.ndarray:
    gram = design.T @ design
    gram += 1e-9 * np.diag(np.diag(gram) + 1)
    return linalg.cho_solve(linalg.cho_factor(gram), design.T @ x)


def polynomial_error(z: np.ndarray, x: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean squared error of the best polynomial from `z` to `x`, and its gradient in `z`."""
    columns = _monomials(z)
    design = np.array(list(columns.values())).T
    coef = _least_squares(design, x)
    left = design @ coef - x
    pulls = dict(zip(columns, 2 / left.size * coef @ left.T, strict=True))
    gradient = np.zeros(z.shape[::-1])
    for term in reversed(list(columns)[1:]):
        gradient[term[-1]] += pulls[term] * columns[term[:-1]]
        pulls[term[:-1]] += pulls[term] * columns[term[-1:]]
    return float((left * left).mean()), gradient.T


def residuals(z: np.ndarray, x: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """What a cubic in `z` leaves of `x`, scaled up for the degrees of freedom used. `rng` adds random kinks."""
    n, k = z.shape
    z = (z - z.mean(0)) / column_scale(z.var(0))
    features = [np.array(list(_monomials(z).values())).T]
    if rng is not None and (n_kinks := min(64 * k, 320, n // 8)):
        directions = rng.normal(size=(k, n_kinks))
        directions *= max(1, 6 / k**2) / np.linalg.norm(directions, axis=0)  # few latents leave room for sharp kinks
        corners = (z[rng.integers(n, size=n_kinks)] * directions.T).sum(1)
        features.append(soft_kinks(z @ directions - corners, KINK_ROUNDING))
    design = np.hstack(features)
    return (x - design @ _least_squares(design, x)) * np.sqrt(n / max(n - design.shape[1], 1))
