"""From cells to each perturbation's observed change in each gene's rate, and the sampling noise of that.

A rate is summed counts over summed depth, which has no bias at any depth. A change is relative: -0.75 is a fourfold
knockdown. All comes from sums and from a sample of cells, so the matrix is read once.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from sc_cirrl._comparison import MIN_TESTED_CELLS, Design, adjusted, pvalue_of_differing
from sc_cirrl._fold_changes._patterns import extend_programs
from sc_cirrl._utils._cluster import in_slices

#: A mean over the controls' spread is skewed one way, and over its own spread twice as far the other way. With this
#: share of its own variance the skewness cancels, and one odd cell cannot move a group by two standard errors.
_OWN_SHARE = 1 / 3
#: The sample from which the programs are extended to all genes: this many values, but no fewer cells than this.
_SAMPLE_VALUES, _MIN_SAMPLE_CELLS = 2**25, 2000
#: Beyond this many standard deviations, one cell could make a program of a few scarce genes.
_MAX_RESIDUAL = 6
#: Up to this many sparse cells are faster to add to the total one by one than to each other first.
_FEW_CELLS = 8
_PAIRS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Tally:
    """What to take from a block of cells. It is all that a worker needs."""

    #: (cells, sums): the design's terms and units.
    summed: sparse.csr_array
    is_used: np.ndarray
    is_sampled: np.ndarray

    @classmethod
    def of(cls, design: Design, n_genes: int) -> "Tally":
        n_sampled, is_sampled = max(_SAMPLE_VALUES // n_genes, _MIN_SAMPLE_CELLS), np.zeros_like(design.is_used)
        is_sampled[np.random.default_rng(0).permutation(np.flatnonzero(design.is_used))[:n_sampled]] = True
        return cls(design.summed.astype(bool), design.is_used, is_sampled)

    def __call__(self, rows: np.ndarray, values: Any, depth: np.ndarray) -> tuple[list[tuple[np.ndarray, Any]], Any]:
        """Rows to add to `Sums.totals`, each with its position there; and the sampled cells. No depth, no part."""
        by_sum = self.summed[rows].multiply(depth[:, None] > 0).T.tocsr()  # in this order, the totals stay in the cache
        sums, cells = (index.astype(np.int32) for index in by_sum.nonzero())
        both, per_depth = values.astype(np.complex64), (1 / np.where(depth > 0, depth, np.inf)).astype(np.float32)
        if sparse.issparse(values):
            both.data.imag = values.data**2 * per_depth.repeat(np.diff(values.indptr))
        else:
            both.imag = values**2 * per_depth[:, None]
        is_few = (np.bincount(sums)[sums] <= _FEW_CELLS) & sparse.issparse(values)
        positions, codes = np.unique(sums[~is_few], return_inverse=True)
        members = np.ones(len(codes), np.complex64), (codes.astype(np.int32), cells[~is_few])
        added = sparse.csr_array(members, (len(positions), len(rows))) @ both
        by_depth = np.array([self.summed.shape[1]]), (depth * self.is_used[rows]).astype(np.complex64)[None] @ both
        return [(positions, added), (sums[is_few], both[cells[is_few]]), by_depth], values[self.is_sampled[rows]]


@dataclass(frozen=True)
class Sums:
    tally: Tally
    #: (sums + 1, genes): of counts, and as the imaginary part of squared counts over depth. One addition serves both.
    #: The last row is of all cells, each times its depth.
    totals: np.ndarray
    #: The sampled cells' values, in blocks.
    sample: list[Any]

    @classmethod
    def empty(cls, tally: Tally, n_genes: int) -> "Sums":
        return cls(tally, np.zeros((tally.summed.shape[1] + 1, n_genes), np.complex64), [])

    def add(self, parts: list[tuple[np.ndarray, Any]], sample: Any) -> None:
        self.sample.append(sample)
        for positions, part in parts:
            if sparse.issparse(part):
                starts = (positions.astype(np.intp) * part.shape[1]).repeat(np.diff(part.indptr))
                np.add.at(self.totals.ravel(), starts + part.indices, part.data)
            else:
                self.totals[positions] += part


@dataclass(frozen=True)
class Observed:
    """Relative changes and their noise, in float32. The first three are (perturbations, genes)."""

    change: np.ndarray
    #: The variance of `change` if the perturbation does nothing, and if it does as observed.
    null_variance: np.ndarray
    variance: np.ndarray
    #: (genes,): the typical reference's counts for a unit of depth, and a cell's standard deviation over that.
    rate: np.ndarray
    spread: np.ndarray
    #: (genes,): whether any cell has a count, and what half a count is worth in values that are not counts.
    is_detected: np.ndarray
    half_count: np.ndarray
    #: (perturbations,): the summed depth.
    depth: np.ndarray
    #: (perturbations,): the typical `null_variance` over `spread` squared, and the part that is its reference's.
    noise: np.ndarray
    reference_noise: np.ndarray
    #: The part that all of them share, as through the controls.
    common_noise: float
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
        # A spread beyond the mean itself comes from a few cells in which the gene is on, and goes with their number.
        quadratic = np.clip((pooled / rate - 1) / rate / depth, 0, 1) * are_counts
        return cls((pooled / rate - quadratic * rate * depth).astype(np.float32), quadratic.astype(np.float32))

    def per_count(self, rate: np.ndarray, depth: np.ndarray | float) -> np.ndarray:
        return self.linear + self.quadratic * rate * depth

    def __call__(self, rate: np.ndarray, depth: np.ndarray | float) -> np.ndarray:
        return rate * self.per_count(rate, depth)


class _Comparison:
    """The comparison of rates by a design, some genes at a time. Arrays by perturbation are columns."""

    def __init__(self, design: Design, sums: Sums, depth: np.ndarray, are_counts: bool) -> None:
        self.design, self.totals, self.are_counts = design.weighted(depth), sums.totals, are_counts
        by_perturbation = ((x @ design.carries).astype(np.float32)[:, None] for x in (depth > 0, depth, depth**2))
        self.n_cells, self.total, squared = by_perturbation
        self.all_total, self.all_mean = float(depth.sum()), float(depth[depth > 0].mean())
        #: A sum of cells varies as one cell does whose depth is their mean weighted by depth.
        self.weighted, self.all_weighted = squared / self.total, float(depth @ depth) / self.all_total
        #: One over the depth of the reference.
        reference = np.maximum(self.design.noise - self.design.own_noise, 1 / self.all_total)
        self.reference = reference.astype(np.float32)[:, None]
        self.n_free = max(np.count_nonzero(depth) - design.n_perturbations - max(design.levels.shape[1], 1), 1)

        sampled, shape = np.flatnonzero(sums.tally.is_sampled), (design.n_perturbations, sums.totals.shape[1])
        self.sampled_terms, self.sampled_depth = design.terms[sampled], depth[sampled, None].astype(np.float32)
        #: `compare` fills these in, and turns the sample into its standardised residuals.
        self.sample = np.vstack([block.toarray() if sparse.issparse(block) else block for block in sums.sample])
        self.change, self.null_variance, self.variance = (np.empty(shape, np.float32) for _ in range(3))
        self.rate, self.spread, self.half_count = np.empty((3, shape[1]), np.float32)

    def common(self) -> float:
        """The part of `reference` that is common: the mean covariance between two perturbations' coefficients."""
        n, least = len(self.total), float(self.reference.min())
        of_sum = self.design.solve(1.0 * (np.arange(self.design.terms.shape[1]) < n)[:, None])[:n].sum()
        return float(np.clip((of_sum - self.design.noise.sum()) / (n * (n - 1)), 0, least)) if n > 1 else least

    def compare(self, genes: slice) -> np.ndarray:
        """Returns three sums over these genes for each perturbation.

        They are its cells' scatter, what that should be, and its variance between replicates over that of a cell.
        """
        n, design = len(self.total), self.design
        counts, squares = self.totals[:-1, genes].real.copy(), self.totals[: n + 1, genes].imag.copy()
        coef = design.solve(counts.astype(float))
        mean = np.where(counts[n] > 0, counts[n], 1) / self.all_total
        pooled = (squares[n] - np.einsum("ij,ij->j", coef, counts[: len(coef)])) / self.n_free
        pooled = np.where(counts[n] > 0, np.maximum(pooled, 1e-4 * mean**2 * self.all_mean), mean)  # never constant
        of_cell = _CellVariance.of(pooled, mean, self.all_mean, self.are_counts)
        # That takes odd cells to be of any depth. Where they are the deep ones, a sum varies more.
        by_depth, summed = self.totals[-1, genes], mean * self.all_total
        actual = (by_depth.imag - mean * (2 * by_depth.real - summed * self.all_weighted)) / self.all_mean
        assumed = (squares[n] - mean * summed) * of_cell(mean, self.all_weighted) / of_cell(mean, self.all_mean)
        widening = np.maximum(actual / np.where(assumed > 1e-4 * squares[n], assumed, np.inf), 1)
        of_cell = _CellVariance(of_cell.linear * widening, of_cell.quadratic * widening)
        between = np.float32(design.between_replicates(counts, coef, of_cell(mean, self.all_weighted)))

        # What the same cells would have without the perturbation, and the rate of both if it does nothing.
        own_rate, least = counts[:n] / self.total, np.minimum(of_cell.linear * self.reference / 2, mean)
        expected = np.maximum(own_rate - coef[:n], 0, dtype=np.float32)
        difference, expected = own_rate - expected, np.maximum(expected, least)
        common = np.maximum(expected + difference * (self.reference / (self.reference + 1 / self.total)), least)

        if_null, if_observed = of_cell(common, self.weighted), of_cell(own_rate, self.weighted)
        scatter = widening * (squares[:n] - counts[:n] * own_rate) / np.maximum(self.n_cells - 1, 1)
        scatter *= of_cell.per_count(own_rate, self.weighted) / of_cell.per_count(own_rate, self.total / self.n_cells)
        own = np.maximum(scatter, if_observed / 2)  # a few cells can be alike by chance
        of_reference = self.reference * of_cell(common, self.all_weighted)
        null = (if_null + _OWN_SHARE * (own - if_null)) / self.total + of_reference + between
        # Few cells or replicates leave it uncertain. Widen it until a normal has the tail of Satterthwaite's t.
        per_dof = _OWN_SHARE**2 / np.maximum(self.n_cells - 1, 1) + (between / null) ** 2 / design.replicate_dof
        student = difference**2 / null * per_dof + 1e-9
        null *= student / np.log1p(student)

        self.change[:, genes] = difference / expected
        self.null_variance[:, genes] = null / expected**2
        self.variance[:, genes] = (own / self.total + between + of_reference * (own_rate / common) ** 2) / expected**2
        some = slice(None, None, 1 + n // 200)
        self.rate[genes] = np.median(expected[some], axis=0)
        self.half_count[genes] = 0.5 if self.are_counts else of_cell.linear / 2
        usual = of_cell(np.median(common[some], axis=0), self.all_mean) / self.all_mean
        self.spread[genes] = np.sqrt(usual) / self.rate[genes]
        residuals = self.sample[:, genes] - self.sampled_depth * (self.sampled_terms @ coef)
        sd = np.sqrt(self.sampled_depth * of_cell(mean, self.sampled_depth))
        self.sample[:, genes] = np.clip(residuals / np.where(sd > 0, sd, np.inf), -_MAX_RESIDUAL, _MAX_RESIDUAL)
        weights = np.minimum(self.spread[genes], _MAX_RESIDUAL) ** 2 / (
            if_null + if_observed
        )  # scarce genes show depth
        parts = scatter * weights, if_observed * weights, np.broadcast_to(between / usual, own.shape)
        return np.stack([part.sum(axis=1) for part in parts])


def observe(design: Design, sums: Sums, depth: np.ndarray, latents: np.ndarray, *, are_counts: bool) -> Observed:
    """Compare the rates by `design`, in which every perturbation has some depth. `latents` is (cells, latents)."""
    rates = _Comparison(design, sums, np.where(design.is_used, depth, 0), are_counts)
    is_detected, step = sums.totals[design.n_perturbations].real > 0, max(_PAIRS_AT_ONCE // len(sums.totals), 16)
    scatter, if_observed, between = np.sum(list(in_slices(rates.compare, len(is_detected), step)), axis=0)
    if not are_counts:  # normalising hid the depth, but shallow cells still scatter more in all genes
        rates.null_variance *= np.maximum(scatter / np.maximum(if_observed, 1e-30), 1)[:, None]

    between /= max(is_detected.sum(), 1)
    of_reference, sampled = rates.reference[:, 0] * rates.all_weighted, latents[sums.tally.is_sampled]
    return Observed(
        change=rates.change,
        null_variance=rates.null_variance,
        variance=rates.variance,
        rate=rates.rate,
        spread=rates.spread,
        is_detected=is_detected,
        half_count=rates.half_count,
        depth=rates.total[:, 0],
        noise=((rates.weighted / rates.total)[:, 0] + of_reference + between).astype(np.float32),
        # Controls seldom have fewer replicates than every perturbation, so half of the least spread bounds theirs.
        reference_noise=(of_reference + between.min() / 2).astype(np.float32),
        common_noise=rates.common() * rates.all_weighted + float(between.min()) / 2,
        programs=extend_programs(rates.sample, sampled - sampled.mean(axis=0)),
    )


def padj_differs(contexts: list[Observed], rows: list[np.ndarray], n_cells: list[np.ndarray]) -> np.ndarray:
    """For the contexts' stacked rows: is the observed change the same in all? Adjusted over all pairs."""
    shape = (len(contexts), len(n_cells[0]), len(contexts[0].rate))
    changes, variances = np.zeros(shape, np.float32), np.full(shape, np.inf, np.float32)
    for i, observed in enumerate(contexts):
        changes[i, rows[i]] = observed.change
        variances[i, rows[i]] = np.where(
            observed.is_detected, np.fmax(observed.variance, observed.null_variance), np.inf
        )
        variances[i, n_cells[i] < MIN_TESTED_CELLS] = np.inf
    pvalues = [pvalue_of_differing(changes[:, i], variances[:, i].astype(float)) for i in range(shape[1])]
    return adjusted(np.ravel(pvalues)).astype(np.float32).reshape(shape[1:])[np.concatenate(rows)]
