"""The perturbations in the latents: how far each has moved its cells, which are alike, and which cells escaped."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import expit, fdtrc

from sc_cirrl._comparison import MIN_TESTED_CELLS, Design, adjusted
from sc_cirrl._utils._arrays import group_sums, whitener

#: A hit's adjusted p-value is below this.
HIT = 0.05
#: Similarities are tabulated, and drawn, for this many perturbations: the clearest.
MAX_MAPPED = 300
#: Perturbations form a block if their similarity is on average at least this.
_ALIKE = 0.5
#: The pooled covariance joins the controls' with the weight of this many cells for each latent.
_POOLED_CELLS = 3
_EM_ROUNDS = 30


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


@dataclass(frozen=True)
class LatentFit:
    """Values regressed on a design's perturbations and batches."""

    design: Design
    #: (perturbations, columns).
    shift: np.ndarray
    #: (cells, columns): each cell less its batch's level and its perturbations' shifts. Unused cells have 0.
    residuals: np.ndarray

    @classmethod
    def of(cls, design: Design, values: np.ndarray) -> "LatentFit":
        values = np.where(design.is_used[:, None], values, 0).astype(float, copy=False)
        coef = design.fit(values)
        values -= design.terms @ coef
        return cls(design, coef[: design.n_perturbations], values)

    def from_controls(self) -> np.ndarray:
        """Each cell less the controls of its batch."""
        return self.design.carries @ self.shift + self.residuals

    @property
    def _n_levels(self) -> int:
        return max(len(np.unique(self.design.levels.indices)), 1)

    @property
    def n_free(self) -> int:
        return max(self.design.is_used.sum() - np.count_nonzero(self.design.n_cells) - self._n_levels, 1)

    @cached_property
    def pooled_covariance(self) -> np.ndarray:
        return self.residuals.T @ self.residuals / self.n_free

    def unperturbed_covariance(self) -> tuple[np.ndarray, float]:
        """That of the controls, topped up with the pooled one in case they are few; and its degrees of freedom."""
        controls, n_pooled = self.residuals[self.design.is_control], _POOLED_CELLS * self.shift.shape[1]
        weight = max(len(controls) - self._n_levels, 0) + n_pooled
        covariance = (controls.T @ controls + n_pooled * self.pooled_covariance) / weight
        # Satterthwaite's rule, where the pooled covariance includes the controls.
        return covariance, min(weight**2 / (weight - n_pooled + n_pooled**2 / self.n_free), self.n_free)

    def pvalues(self) -> np.ndarray:
        """Hotelling's test of each shift. A perturbation's cells count as varying by no less than the controls do."""
        design, (covariance, dof) = self.design, self.unperturbed_covariance()
        whitening = whitener(covariance)
        size, pvalues = whitening.shape[1], np.full(design.n_perturbations, np.nan)
        if not 0 < size < dof:
            return pvalues
        white, is_tested = self.residuals @ whitening, design.n_cells >= MIN_TESTED_CELLS
        spread = design.carries.T @ _squares(white) / np.maximum(design.n_cells - 1, 1) / size
        variance = (design.noise + design.own_noise * np.maximum(spread - 1, 1e-12))[is_tested, None]
        if design.replicate is not None:
            # Along the principal axes of the replicates' means, their spreads add up independently.
            units = design.summed[:, design.terms.shape[1] :]
            means = units.T @ white / np.sqrt(np.maximum(units.sum(axis=0), 1))[:, None]
            axes = np.linalg.eigh(means.T @ means)[1]
            whitening, sums = whitening @ axes, design.summed.T @ (white @ axes)
            between = np.asarray(design.between_replicates(sums, design.solve(sums), np.ones(size)))[is_tested]
            variance = variance + between
            share = (between / variance).max(axis=1)
            dof = np.maximum(1 / (1 / dof + share**2 / design.replicate_dof) + size - 1, size)
        statistic = ((self.shift[is_tested] @ whitening) ** 2 / variance).sum(axis=1)
        # The perturbation's own spread is estimated too, which gives a few cells the long tail that they really have.
        both_dof = 1 / (1 / (dof - size + 1) + 1 / (size * design.n_cells[is_tested]))
        pvalues[is_tested] = fdtrc(size, both_dof, statistic / size * (dof - size + 1) / dof)
        return pvalues

    def drawn_in(self) -> "LatentFit":
        """The same for cells that are no further from the controls than a typical one of those."""
        design, whitening = self.design, whitener(self.pooled_covariance)
        lengths = np.sqrt(_squares(self.residuals @ whitening))
        longest = np.median(lengths[design.is_control if design.is_control.any() else design.is_used])
        cells = self.from_controls()
        lengths = np.sqrt(_squares(cells @ whitening))
        cells *= np.divide(longest, lengths, out=np.ones_like(lengths), where=lengths > longest)[:, None]
        return LatentFit.of(design, cells)


def directions(shift: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Each shift as a vector of length up to 1: its square is the share of the shift's that is not sampling `noise`."""
    squares = np.maximum(_squares(shift), 1e-100)
    return shift * np.sqrt(np.maximum(1 - noise / squares, 0) / squares)[:, None]


@dataclass(frozen=True)
class Departures:
    """Each perturbation against its controls. Where it has no cells, the figures mean nothing."""

    #: (perturbations, latents).
    shift: np.ndarray
    #: Mahalanobis's, by the cells' spread within perturbations, less what sampling noise adds to its square.
    distance: np.ndarray
    pvalue: np.ndarray
    padj: np.ndarray
    #: Their products are the similarities. They fade as the evidence of a shift does, and are 0 if it is no hit.
    direction: np.ndarray

    @classmethod
    def of(cls, fit: LatentFit) -> "Departures":
        """A hit must show in the cells' mean, and also once far cells are drawn in, so a few wild ones make none."""
        covariance, noise = fit.pooled_covariance, fit.design.noise
        white = fit.shift @ whitener(covariance)
        distance = np.sqrt(np.maximum(_squares(white) - max(white.shape[1], 1) * noise, 0))
        pvalue = np.maximum(fit.pvalues(), fit.drawn_in().pvalues())
        padj = adjusted(pvalue)
        direction = directions(fit.shift, max(np.trace(covariance), 1e-100) * noise)
        return cls(fit.shift, distance, pvalue, padj, direction * np.fmax(1 - padj / HIT, 0)[:, None])


def tree(direction: np.ndarray) -> np.ndarray:
    """Average linkage on one less the similarity, for two perturbations or more."""
    from scipy.cluster.hierarchy import linkage

    similarity = (direction @ direction.T)[np.triu_indices(len(direction), 1)]
    return linkage(np.maximum(1 - similarity, 0), "average")


def blocks(direction: np.ndarray, ranked: np.ndarray) -> np.ndarray:
    """Number the blocks of alike perturbations from 0, the largest first. One that is like no other has −1.

    The first of the `ranked` rows are clustered. Each other joins a cluster if it is like their common direction, and
    those that are left take the next turn. So only a few hundred are ever compared in pairs.
    """
    from scipy.cluster.hierarchy import fcluster

    block, waiting = np.arange(len(direction)), ranked[direction[ranked].any(axis=1)]
    while len(waiting) > 1:
        first, waiting = np.split(waiting, [MAX_MAPPED])
        cluster = fcluster(tree(direction[first]), 1 - _ALIKE, "distance") - 1
        founder = first[np.unique(cluster, return_index=True)[1]]
        centres = group_sums(direction[first], cluster, len(founder))
        likeness, sizes = direction[waiting] @ centres.T / np.sqrt(_squares(centres)), np.bincount(cluster)
        # A small cluster's direction is less sure, and noise would otherwise keep every splinter of a block growing.
        joins, best = likeness.max(axis=1) >= _ALIKE, (likeness * sizes / (sizes + 1)).argmax(axis=1)
        block[first], block[waiting[joins]] = founder[cluster], founder[best[joins]]
        waiting = waiting[~joins]
    sizes = np.bincount(block)
    return np.where(sizes > 1, np.argsort(np.argsort(-sizes, kind="stable")), -1)[block]


def escape_probabilities(fit: LatentFit, is_hit: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each cell, the probability that it is a draw from its batch's controls. NaN if it carries several.

    Both Gaussians have the controls' covariance. Each hit's mean and share of escapes are found by EM. The mean lies at
    least one standard deviation from the controls', and its row of `expected` counts towards it as one cell for each
    latent. A cell is judged by the mean of the others, or it would look perturbed merely by being unusual. The cells of
    a perturbation that is no hit are like the controls.
    """
    design, whitening = fit.design, whitener(fit.unperturbed_covariance()[0])
    n_carried = np.diff(design.carries.indptr)
    escape = np.where(design.is_used & (n_carried <= 1), 1.0, np.nan)
    rows = np.flatnonzero((n_carried == 1) & (design.carries @ is_hit > 0))
    carries = sparse.csr_array(design.carries[rows])
    z, group, expected = fit.from_controls()[rows] @ whitening, carries.indices, expected @ whitening
    squares, sizes, prior_cells = _squares(z), carries.sum(axis=0), z.shape[1]

    is_perturbed = np.full(len(rows), 0.5)
    for _ in range(_EM_ROUNDS):
        carries.data = is_perturbed
        n_perturbed = carries.sum(axis=0)
        weight = n_perturbed + prior_cells
        mean = (carries.T @ z + prior_cells * expected) / weight[:, None]
        # A slight shift of all the cells looks just like a clear one of a few, and such cells are like the controls.
        mean /= np.clip(np.linalg.norm(mean, axis=1, keepdims=True), 1e-100, 1)
        from_mean = squares - 2 * np.einsum("ij,ij->i", z, mean.take(group, axis=0)) + _squares(mean)[group]
        from_others = from_mean / (1 - is_perturbed / weight[group]) ** 2
        log_odds = np.log((n_perturbed + 1) / (sizes - n_perturbed + 1))
        is_perturbed = expit(log_odds[group] + (squares - from_others) / 2)
    escape[rows] = 1 - is_perturbed
    return escape
