"""DRIG (Shen, Bühlmann and Taeb), from second moments alone."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sc_cirrl._utils._arrays import whitener

GAMMAS = np.array([0, 0.25, 0.5, 1, 1.5, 2, 3, 5, 7, 10, 15, 20, 30, 50])
#: A γ is stable while every direction keeps this share of the curvature that it has at γ = 1.
_MIN_CURVATURE = 0.25


def check_gamma(gamma: object) -> None:
    is_number = isinstance(gamma, int | float | np.integer | np.floating) and 0 <= gamma < np.inf
    if not (is_number or (isinstance(gamma, str) and gamma == "auto")):
        raise ValueError(f"`gamma` must be 'auto' or a finite number, 0 or more, not {gamma!r}.")


def about(origin: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """From raw moments of (1, values) to the second moments of the values about `origin`."""
    shift = np.column_stack([-origin, np.eye(len(origin))])
    return shift @ moments @ shift.T


@dataclass(frozen=True)
class Drig:
    """The problem min_b (−b, 1)ᵀ M (−b, 1), with M = (1 − γ) control + γ pooled."""

    control: np.ndarray
    pooled: np.ndarray

    @cached_property
    def _basis(self) -> tuple[np.ndarray, np.ndarray]:
        """Directions in which the curvature is 1 + (γ − 1) · growth, and their growth."""
        white = whitener(self.pooled[:-1, :-1])
        growth, vectors = np.linalg.eigh(white.T @ (self.pooled - self.control)[:-1, :-1] @ white)
        return white @ vectors, growth

    @cached_property
    def max_gamma(self) -> float:
        """The largest stable γ, rounded down to three digits."""
        least = self._basis[1].min(initial=0)
        if least > -1e-9:
            return np.inf
        exact = 1 + (1 - _MIN_CURVATURE) / -least
        unit = 10.0 ** (np.floor(np.log10(exact)) - 2)
        return float(f"{np.floor(exact / unit) * unit:.3g}")

    def moment(self, gamma: float) -> np.ndarray:
        return (1 - gamma) * self.control + gamma * self.pooled

    def path(self, gammas: np.ndarray) -> np.ndarray:
        """The minimiser at each γ, as (gammas, inputs), or NaN where the loss has no minimum."""
        (basis, growth), gammas = self._basis, gammas[:, None]
        curvature = 1 + (gammas - 1) * growth
        cross = (1 - gammas) * self.control[:-1, -1] + gammas * self.pooled[:-1, -1]
        coef = (cross @ basis / np.where(curvature > 1e-9, curvature, np.inf)) @ basis.T
        return np.where((gammas > 1) & (curvature.min(axis=1, keepdims=True, initial=1) <= 0), np.nan, coef)

    def coef(self, gamma: float) -> np.ndarray:
        return self.path(np.array([gamma]))[0]

    @property
    def has_worst_case(self) -> bool:
        """Whether Δ = pooled − control is positive semidefinite, as Proposition 1 needs."""
        white = whitener(self.pooled)
        return bool(np.linalg.eigvalsh(white.T @ (self.pooled - self.control) @ white)[0] > -1e-9)
