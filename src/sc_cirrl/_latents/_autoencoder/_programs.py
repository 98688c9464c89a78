"""Gene programs in closed form: the directions in which cells vary together, and in which perturbations move them."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._latents._autoencoder._shifts import Axes, Shifts
from sc_cirrl._utils._linear import principal_axes


@dataclass(frozen=True)
class Programs:
    """Linear programs, the most important first."""

    #: (genes, programs).
    weight: np.ndarray
    #: The cells' variance in each program, plus the perturbations' with its emphasis.
    importance: np.ndarray
    #: The part of the importance beyond what independent genes and sampling noise could give.
    signal: np.ndarray

    @classmethod
    def of(cls, shifts: Shifts, emphasis: float, n_programs: int) -> "Programs":
        """The leading eigenvectors of the cells' covariance plus `emphasis` times that of the shifts."""
        axes, mean, n_shifts = shifts.axes, shifts.mean, max(len(shifts.mean), 1)
        # A long shift counts by its length and not its square, as in an energy score, so that short ones are heard too.
        weights = emphasis / n_shifts / np.sqrt(1 + shifts.squared_length.clip(min=0))
        between, noise = (mean.T * weights) @ mean, axes.variance * (weights @ shifts.noise)
        importance, vectors = principal_axes(between + np.diag(axes.strength - noise), n_programs)
        weight, squares = axes.weight @ vectors, vectors**2

        # Searching many directions finds some that look strong by chance, up to the Marchenko-Pastur edge.
        of_cells = axes.strength @ squares * (1 - _variance_by_chance(weight, axes) / (axes.variance @ squares))
        by_chance = noise @ squares * _edge(_effective_number(axes.variance), n_shifts)
        of_shifts = ((between @ vectors) * vectors).sum(0) - by_chance
        return cls(weight, importance, of_cells.clip(min=0) + of_shifts.clip(min=0))

    @property
    def signal_left_out(self) -> np.ndarray:
        """The share of the signal that the first 1, 2, … programs miss."""
        beyond = np.append(np.cumsum(self.signal[:0:-1])[::-1], 0)
        return beyond / (self.signal.sum() or 1)


def _variance_by_chance(weight: np.ndarray, axes: Axes) -> np.ndarray:
    """The most variance that programs with these weights would show if the genes were independent."""
    parts = axes.gene_variance[:, None] * weight**2
    # A random direction among n genes has about n / 3 effective ones. The rest is a margin for programs of few genes.
    return parts.sum(0) * _edge(3 * _effective_number(parts) + 10, axes.n_cells)


def _effective_number(parts: np.ndarray) -> np.ndarray:
    """How many equal parts would be as spread out as these."""
    return parts.sum(0) ** 2 / (parts**2).sum(0)


def _edge(n_dimensions: np.ndarray, n_samples: int) -> np.ndarray:
    """The largest eigenvalue of the sample covariance of white noise."""
    return (1 + (n_dimensions / n_samples) ** 0.5) ** 2
