"""How the cells vary, and which perturbations have moved theirs."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from sc_cirrl._latents._matching import Matching
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._linear import principal_axes

_COVARIANCE_CELLS = 30_000
#: Axes are whitened only beyond this many typical genes' variance. Whitening the rest would magnify rare genes' noise.
_RIDGE = 3
_EVIDENCE_LEVEL = 0.001


@dataclass(frozen=True)
class Axes:
    """The cells' principal axes, scaled so that the strongest do not drown the others. They know no labels."""

    #: (genes, axes): from genes to coordinates.
    weight: np.ndarray
    #: The cells' variance along each axis, in units of a typical gene's.
    strength: np.ndarray
    #: The variance of each coordinate.
    variance: np.ndarray
    gene_variance: np.ndarray
    n_cells: int

    @classmethod
    def of(cls, x: np.ndarray, rng: np.random.Generator) -> "Axes":
        """The axes along which centred `x` varies at all."""
        if len(x) > _COVARIANCE_CELLS:
            x = x[np.sort(rng.choice(len(x), _COVARIANCE_CELLS, replace=False))]
        covariance = (x.T @ x).astype(float) / len(x)
        gene_variance = np.diag(covariance)
        # Weighted by the variances themselves, so that a crowd of nearly silent genes does not set the unit.
        typical = np.average(gene_variance, weights=gene_variance)
        strength, vectors = principal_axes(covariance / typical, len(covariance))
        varies = strength > 1e-6 * strength[0]
        damping = (1 + _RIDGE) / (strength[varies] + _RIDGE)
        weight = vectors[:, varies] * np.sqrt(damping / typical)
        return cls(weight, strength[varies], strength[varies] * damping, gene_variance, len(x))


@dataclass(frozen=True)
class Shifts:
    """Each environment's mean along the axes, from some reference."""

    mean: np.ndarray
    #: The sampling variance of each mean, as a multiple of one cell's.
    noise: np.ndarray
    axes: Axes

    @property
    def squared_length(self) -> np.ndarray:
        """An unbiased estimate of each true shift's."""
        return (self.mean**2).sum(1) - self.noise * self.axes.variance.sum()

    @property
    def pvalues(self) -> np.ndarray:
        """Of no shift. The null is a χ² with the first three moments of the squared length."""
        second, third = (self.axes.variance**2).sum(), (self.axes.variance**3).sum()
        dof = second**3 / third**2
        return chdtrc(dof, np.maximum(dof + self.squared_length / self.noise * second / third, 0))


def evident_shifts(x: np.ndarray, matching: Matching, axes: Axes) -> tuple[np.ndarray, Shifts]:
    """Mark the perturbations that have clearly left the controls, and give their shifts from the centre of `x`.

    Only these may shape the encoder, and the controls' mean does not. The other perturbations then look no further from
    the controls in the latents than they are, so that a test of their distance holds on the training cells too.
    """
    env, sizes = matching.group, np.bincount(matching.group).clip(min=1)
    means = group_means(x, env, len(sizes)).astype(float)
    spread = group_means(np.einsum("ij,ij->i", x, x), env, len(sizes)) - (means**2).sum(1)
    # A few wild cells make their environment's mean noisier.
    excess = np.maximum(spread * sizes / np.maximum(sizes - 1, 1) / axes.gene_variance.sum(), 1)
    from_controls = (means - matching.shares @ matching.control_means(x)) @ axes.weight
    is_evident = Shifts(from_controls, excess * matching.noise, axes).pvalues < _EVIDENCE_LEVEL
    noise = excess * (1 / sizes - 1 / len(x))
    return is_evident, Shifts(means[is_evident] @ axes.weight, noise[is_evident], axes)
