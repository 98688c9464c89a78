"""Each perturbation's Gaussian in the latents, and how far it lies from the controls."""

from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc

from sc_cirrl._latents._matching import Matching
from sc_cirrl._utils._groups import group_means, members
from sc_cirrl._utils._linear import whitener

#: Cells further out than this share of the controls are drawn in, so that a few wild cells cannot make a hit.
_UNCLIPPED_SHARE = 0.5
#: The test takes the first latents only, if it lacks this many controls for each.
_CONTROLS_PER_LATENT = 3


@dataclass(frozen=True)
class Gaussians:
    """The cells of each group, none of which is empty."""

    sizes: np.ndarray
    mean: np.ndarray
    #: (groups, latents, latents): sums of products about the mean.
    scatter: np.ndarray

    @classmethod
    def of(cls, z: np.ndarray, group: np.ndarray) -> "Gaussians":
        sizes = np.bincount(group)
        mean = group_means(z, group, len(sizes))
        centred = (z[rows] - centre for rows, centre in zip(members(group, len(sizes)), mean, strict=True))
        return cls(sizes, mean, np.array([cells.T @ cells for cells in centred]))

    @property
    def covariance(self) -> np.ndarray:
        """NaN for a group of one cell."""
        return self.scatter / np.where(self.sizes > 1, self.sizes - 1, np.nan)[:, None, None]

    @property
    def pooled_covariance(self) -> np.ndarray:
        return self.scatter.sum(0) / max((self.sizes - 1).sum(), 1)


@dataclass(frozen=True)
class Contrast:
    """Groups of cells set against the controls of their own batches."""

    #: (cells, latents), from the mean of those controls.
    shifted: np.ndarray
    matching: Matching

    @classmethod
    def of(cls, z: np.ndarray, group: np.ndarray, control: int, batch: np.ndarray) -> "Contrast":
        matching = Matching.of(group, control, batch)
        return cls(z - matching.control_means(z)[matching.stratum], matching)

    def distances(self) -> np.ndarray:
        """Mahalanobis distances by the cells' spread within groups, less what sampling noise adds to their squares."""
        groups = Gaussians.of(self.shifted, self.matching.group)
        white = groups.mean @ whitener(groups.pooled_covariance)
        return np.sqrt(np.maximum((white**2).sum(1) - white.shape[1] * self.matching.noise, 0))

    def pvalues(self) -> np.ndarray:
        """Hotelling's two-sample test of each group's clipped cells. NaN for the controls, and if they are too few."""
        group, control, is_control = self.matching.group, self.matching.control, self.matching.is_control
        n_free = is_control.sum() - np.count_nonzero(self.matching.n_controls)
        z = self.shifted[:, : n_free // _CONTROLS_PER_LATENT]
        if not z.any():
            return np.full(len(self.matching.noise), np.nan)
        white = z @ whitener(Gaussians.of(z, group).pooled_covariance)
        lengths = np.linalg.norm(white, axis=1)
        longest = np.quantile(lengths[is_control], _UNCLIPPED_SHARE)
        white *= np.divide(longest, lengths, out=np.ones_like(lengths), where=lengths > longest)[:, None]

        groups, size = Gaussians.of(white, group), white.shape[1]
        shifts = groups.mean - groups.mean[control]
        inverse = np.linalg.pinv(groups.scatter + groups.scatter[control], hermitian=True)
        dof = n_free + groups.sizes - size
        statistic = np.einsum("gi,gij,gj->g", shifts, inverse, shifts) / self.matching.noise * dof / size
        return np.where(np.arange(len(dof)) == control, np.nan, fdtrc(size, dof, statistic))
