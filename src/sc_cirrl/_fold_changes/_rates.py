"""From cells to each perturbation's observed change in each gene's rate, and the sampling noise of that.

A rate is summed counts over summed depth, which has no bias at any depth. A change is relative: -0.75 is a fourfold
knockdown. All comes from sums and from a sample of cells, so the matrix is read once.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from sc_cirrl._comparison import Design
from sc_cirrl._utils._cluster import in_blocks

#: A mean over the controls' spread is skewed one way, and over its own spread twice as far the other way. With this
#: share of its own variance the skewness cancels, and one odd cell cannot move a group by two standard errors.
_OWN_SHARE = 1 / 3
#: The sample from which the programs are extended to all genes: this many values, but no fewer cells than this.
_SAMPLE_VALUES, _MIN_SAMPLE_CELLS = 2**25, 2000
#: Beyond this many standard deviations, one cell could make a program of a few scarce genes.
_MAX_RESIDUAL = 6
_SPARE_PROGRAMS, _PROGRAM_STEPS = 8, 6
_PAIRS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Tally:
    """What to take from a block of cells. It is all that a worker needs."""

    #: (cells, sums): the design's terms and units.
    summed: sparse.csr_array
    #: (cells, perturbations + 1), with every cell in the last column.
    groups: sparse.csr_array
    is_sampled: np.ndarray

    @classmethod
    def of(cls, design: Design, n_genes: int) -> "Tally":
        n_sampled, is_sampled = max(_SAMPLE_VALUES // n_genes, _MIN_SAMPLE_CELLS), np.zeros_like(design.is_used)
        is_sampled[np.random.default_rng(0).permutation(np.flatnonzero(design.is_used))[:n_sampled]] = True
        groups = design.terms[:, : design.n_perturbations + 1]
        return cls(design.summed.astype(np.float32), groups.astype(np.float32), is_sampled)

    def __call__(self, rows: np.ndarray, values: Any, depth: np.ndarray) -> tuple[Any, Any, Any]:
        """A block's part of each field of `Sums`. Cells without depth add nothing."""
        weights = np.divide(1, depth, out=np.zeros(len(depth)), where=depth > 0)
        counts = _add_up(self.summed[rows], depth > 0, values)
        return counts, _add_up(self.groups[rows], weights, values**2), values[self.is_sampled[rows]]


def _add_up(by: sparse.csr_array, weights: np.ndarray, values: Any) -> Any:
    return sparse.csr_array(by.T @ sparse.diags_array(weights.astype(np.float32))) @ values


@dataclass(frozen=True)
class Sums:
    tally: Tally
    #: (sums, genes).
    counts: np.ndarray
    #: (perturbations + 1, genes): of squared counts over depth.
    squares: np.ndarray
    #: The sampled cells' values, in blocks.
    sample: list[Any]

    @classmethod
    def empty(cls, tally: Tally, n_genes: int) -> "Sums":
        counts, squares = (np.zeros((by.shape[1], n_genes), np.float32) for by in (tally.summed, tally.groups))
        return cls(tally, counts, squares, [])

    def add(self, counts: Any, squares: Any, sample: Any) -> None:
        self.sample.append(sample)
        for total, part in ((self.counts, counts), (self.squares, squares)):
            if sparse.issparse(part):
                starts = np.repeat(np.arange(len(total)) * total.shape[1], np.diff(part.indptr))
                np.add.at(total.ravel(), starts + part.indices, part.data)
            else:
                total += part


@dataclass(frozen=True)
class Observed:
    """Relative changes and their noise. The first three are float32 (perturbations, genes)."""

    change: np.ndarray
    #: The variance of `change` if the perturbation does nothing, and if it does as observed.
    null_variance: np.ndarray
    variance: np.ndarray
    #: (genes,): an unperturbed cell's counts for a unit of depth, and its standard deviation over that.
    rate: np.ndarray
    spread: np.ndarray
    #: (genes,): whether any cell has a count.
    is_detected: np.ndarray
    #: (perturbations,): the typical `null_variance` over `spread` squared, and the part that is its reference's.
    noise: np.ndarray
    reference_noise: np.ndarray
    #: (genes, programs): each gene's correlation with each program among cells.
    programs: np.ndarray

    def leave_out_of_depth(self, own: sparse.csr_array, in_depth: np.ndarray) -> None:
        """Take each perturbation's own genes out of a depth that sums `in_depth`, so their fall raises no other."""
        shares = self.rate * in_depth / max(self.rate @ in_depth, 1e-30)
        rest = 1 - own @ shares
        now = rest - own.multiply(self.change) @ shares
        for row in np.flatnonzero((rest < 1) & (np.minimum(rest, now) > 0.5)):
            self.change[row] = (1 + self.change[row]) * (rest[row] / now[row]) - 1


@dataclass(frozen=True)
class _CellVariance:
    """A count's variance over its cell's depth: a part like a Poisson's, and one that goes with the mean squared.

    So shallow cells, and batches in which a gene is high, get the noise that they have.
    """

    linear: np.ndarray
    quadratic: np.ndarray

    @classmethod
    def of(cls, pooled: np.ndarray, rate: np.ndarray, depth: float, are_counts: bool) -> "_CellVariance":
        linear = np.minimum(pooled / rate, 1 if are_counts else np.inf)
        quadratic = np.maximum(pooled / rate - linear, 0) / rate / depth
        return cls(linear.astype(np.float32), quadratic.astype(np.float32))

    def per_count(self, rate: np.ndarray, depth: np.ndarray | float) -> np.ndarray:
        return self.linear + self.quadratic * rate * depth

    def __call__(self, rate: np.ndarray, depth: np.ndarray | float) -> np.ndarray:
        return rate * self.per_count(rate, depth)


def _extend_programs(residuals: np.ndarray, latents: np.ndarray) -> np.ndarray:
    """Factor analysis of standardised (cells, genes), by subspace iteration from the genes' regression on the latents.

    That regression alone would count a gene's own noise as a program's, since the latents contain it. Spare
    directions find what varies outside the model's genes, and those that independent genes could give are dropped.
    """
    n_cells, n_genes = residuals.shape
    start = np.hstack([latents, np.random.default_rng(0).normal(size=(n_cells, _SPARE_PROGRAMS))], dtype=np.float32)
    programs, own_sd = residuals.T @ start[:, : max(n_genes // 2, 1)], np.ones((n_genes, 1), np.float32)
    for step in range(_PROGRAM_STEPS):
        scores = residuals @ (np.linalg.qr(programs / own_sd)[0] / own_sd)
        variances, axes = np.linalg.eigh(scores.T @ scores / n_cells)
        is_kept = variances > (1 + np.sqrt(n_genes / n_cells)) ** 2 if step > 1 else variances > 1e-3
        lengths = np.sqrt(np.maximum(variances[is_kept] - 1, 1e-3)) / variances[is_kept]
        programs = residuals.T @ (scores @ (axes[:, is_kept] * lengths / n_cells).astype(np.float32))
        own_sd = np.sqrt(own_share(programs))[:, None]
    return programs


def own_share(programs: np.ndarray) -> np.ndarray:
    """The share of each gene's variance among cells that the programs leave. Counting noise always leaves some."""
    return np.maximum(1 - (programs**2).sum(axis=1), 0.1)


def observe(design: Design, sums: Sums, depth: np.ndarray, latents: np.ndarray, *, are_counts: bool) -> Observed:
    """Compare the rates by `design`, in which every perturbation has some depth. `latents` is (cells, latents)."""
    depth = np.where(design.is_used, depth, 0)
    design, n, n_genes = design.weighted(depth), design.n_perturbations, sums.counts.shape[1]
    # A sum of cells varies as one cell does whose depth is their `weighted_depth`.
    n_cells, total, squared = ((x @ design.carries).astype(np.float32)[:, None] for x in (depth > 0, depth, depth**2))
    own_depth, weighted_depth = total / n_cells, squared / total
    mean_depth, all_weighted_depth = float(depth[depth > 0].mean()), float(depth @ depth / depth.sum())
    reference = np.maximum(design.noise - design.own_noise, 1 / depth.sum()).astype(np.float32)[:, None]
    n_free = max(np.count_nonzero(depth) - n - max(design.levels.shape[1], 1), 1)

    sampled = np.flatnonzero(sums.tally.is_sampled)
    sampled_terms, sampled_depth = design.terms[sampled].astype(np.float32), depth[sampled, None].astype(np.float32)
    residuals = np.vstack([block.toarray() if sparse.issparse(block) else block for block in sums.sample])
    change, null_variance, variance = (np.empty((n, n_genes), np.float32) for _ in range(3))
    rate, spread = np.empty((2, n_genes), np.float32)

    def compare(columns: np.ndarray) -> np.ndarray:
        """Fill in these genes, and return each perturbation's sums over them."""
        genes = slice(columns[0], columns[-1] + 1)
        counts, squares = sums.counts[:, genes], sums.squares[:, genes]
        coef = design.solve(counts.astype(float))
        mean = np.maximum(counts[n], 1e-12) / float(depth.sum())
        pooled = (squares[n] - np.einsum("ij,ij->j", coef, counts[: len(coef)])) / n_free
        pooled = np.where(counts[n] > 0, np.maximum(pooled, 1e-4 * mean**2 * mean_depth), mean)
        of_cell = _CellVariance.of(pooled, mean, mean_depth, are_counts)

        own_rate, half_count = counts[:n] / total, of_cell.linear * reference / 2
        expected = np.maximum(own_rate - coef[:n], 0, dtype=np.float32)
        difference, expected = own_rate - expected, np.maximum(expected, half_count)
        common = np.maximum(expected + difference * (reference / (reference + 1 / total)), half_count)
        if_null, if_observed = of_cell(common, weighted_depth), of_cell(own_rate, weighted_depth)
        scatter = (squares[:n] - counts[:n] * own_rate) / np.maximum(n_cells - 1, 1)
        scatter *= of_cell.per_count(own_rate, weighted_depth) / of_cell.per_count(own_rate, own_depth)
        own = np.maximum(scatter, if_observed / 2)
        of_reference = reference * of_cell(common, all_weighted_depth)
        between = design.between_replicates(counts, coef, pooled * all_weighted_depth / mean_depth)
        null = (if_null + _OWN_SHARE * (own - if_null)) / total + of_reference + between
        if np.isfinite(design.replicate_dof):  # as wide as makes a normal's tail that of Student's t
            student = difference**2 / null * (between / null) ** 2 / design.replicate_dof + 1e-9
            null *= student / np.log1p(student)

        change[:, genes] = difference / expected
        null_variance[:, genes] = null / expected**2
        variance[:, genes] = (own / total + between + of_reference * (own_rate / common) ** 2) / expected**2
        rate[genes] = np.maximum(design.unperturbed(coef), 0)
        cell_variance = of_cell(np.maximum(mean, half_count.min(axis=0)), mean_depth)
        spread[genes] = np.sqrt(cell_variance / mean_depth) / np.maximum(rate[genes], half_count.min(axis=0))
        fitted = sampled_depth * (sampled_terms @ coef.astype(np.float32))
        sd = np.sqrt(sampled_depth * of_cell(mean, sampled_depth))
        residuals[:, genes] = np.clip((residuals[:, genes] - fitted) / (sd + 1e-20), -_MAX_RESIDUAL, _MAX_RESIDUAL)
        weights = 1 / (if_null + if_observed)
        parts = (scatter * weights, if_observed * weights, between / cell_variance * mean_depth * np.ones((n, 1)))
        return np.stack([part.sum(axis=1) for part in parts])

    step = max(_PAIRS_AT_ONCE // len(sums.counts), 16)
    scatter, if_observed, between = np.sum(list(in_blocks(compare, np.arange(n_genes), step)), axis=0)
    # Cells that scatter more in all genes, as shallow ones do once normalised, count fully and not by `_OWN_SHARE`.
    excess = np.maximum(scatter / np.maximum(if_observed, 1e-30), 1)
    null_variance *= (excess / (1 + _OWN_SHARE * (excess - 1)))[:, None]
    is_detected = sums.counts[n] > 0
    between /= max(is_detected.sum(), 1)

    residuals[sampled_depth[:, 0] == 0] = 0
    programs = _extend_programs(residuals, latents[sampled] - latents[sampled].mean(axis=0))
    of_cells = (weighted_depth / total + reference * all_weighted_depth)[:, 0]
    # The controls have at least as many replicates as any perturbation, and so at most half of its spread.
    reference_noise = reference[:, 0] * all_weighted_depth + between.min() / 2
    noise, reference_noise = np.array([of_cells + between, reference_noise], np.float32)
    return Observed(change, null_variance, variance, rate, spread, is_detected, noise, reference_noise, programs)
