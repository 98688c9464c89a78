"""Each change's posterior, given all the others.

In units of each gene's spread among cells, a perturbation's observed changes are

    patterns @ strengths + direct changes + programs @ sampling noise + each gene's own noise.

The first two terms are real. The patterns are the cells' programs, and then also what the other perturbations do. Their
strengths are normal, and the direct changes have heavy tails. A round fits the strengths, then each direct change to
what the perturbation's other genes leave unexplained: one sweep of expectation propagation. There are two rounds, as
the first must show what the other perturbations do.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from sc_cirrl._comparison import adjusted
from sc_cirrl._fold_changes._priors import SCALES, direct_likelihood, direct_posterior, scale_posterior
from sc_cirrl._fold_changes._rates import Observed, own_share
from sc_cirrl._utils._cluster import n_threads, run_on_threads

_Z90 = 1.6448536269514722
_MAX_SHARED_PATTERNS = 24
#: A block of perturbations takes its patterns from the other blocks.
_MIN_BLOCKS, _PAIRS_IN_BLOCK = 16, 2**20
#: Until the first round has judged it, no change counts for more than this many standard errors.
_FIRST_MAX_Z = 4


def _products(patterns: np.ndarray) -> np.ndarray:
    """(pairs of patterns, genes), in the order of `np.triu_indices`. It makes all rows' quadratic forms one product."""
    rows, size = np.ascontiguousarray(patterns.T), patterns.shape[1]
    products, start = np.empty((size * (size + 1) // 2, len(patterns)), np.float32), 0
    for i in range(size):
        np.multiply(rows[i], rows[i:], out=products[start : (start := start + size - i)])
    return products


def _gene_variances(covariances: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """(perturbations, genes): the variance of `patterns @ strengths`, from the strengths' covariances."""
    i, j = np.triu_indices(patterns.shape[1])
    return np.maximum((covariances[:, i, j] * np.where(i == j, 1, 2)).astype(np.float32) @ _products(patterns), 0)


@dataclass(frozen=True)
class _Regression:
    """Some perturbations' weighted regressions on the patterns, of which the first are programs and so also noise.

    Along `axes` the real strengths are independent a posteriori, whatever the scale of their prior.
    """

    patterns: np.ndarray
    axes: np.ndarray
    information: np.ndarray
    evidence: np.ndarray
    #: Given the real strengths on `axes`, the noise along the programs has mean `noise - overlap @ strengths`.
    noise: np.ndarray
    overlap: np.ndarray
    noise_covariance: np.ndarray

    @classmethod
    def of(
        cls, change: np.ndarray, weights: np.ndarray, patterns: np.ndarray, k: int, noise: np.ndarray
    ) -> "_Regression":
        """Along each of the first `k` patterns, each perturbation's mean has the variance `noise`."""
        size = patterns.shape[1]
        gram, (i, j) = np.empty((len(change), size, size)), np.triu_indices(size)
        gram[:, i, j] = gram[:, j, i] = weights @ _products(patterns).T
        moments = ((weights * change) @ patterns)[..., None].astype(float)
        covariance = np.linalg.inv(gram[:, :k, :k] + np.eye(k) / noise[:, None, None])
        overlap, mean = covariance @ gram[:, :k], covariance @ moments[:, :k]
        information, axes = np.linalg.eigh(gram - gram[..., :k] @ overlap)
        evidence = axes.swapaxes(1, 2) @ (moments - gram[..., :k] @ mean)
        # Patterns may repeat each other, and what rounding leaves along their difference is no evidence.
        is_seen = information > 1e-6 * information[:, -1:]
        parts = (axes, information * is_seen, evidence[..., 0] * is_seen, mean[..., 0], overlap @ axes, covariance)
        return cls(patterns, *(part.astype(np.float32) for part in parts))

    def _variances(self) -> np.ndarray:
        """(perturbations, SCALES, axes)."""
        return 1 / (1 / SCALES[:, None] + self.information[:, None])

    def log_likelihood(self) -> np.ndarray:
        variances = self._variances()
        return (self.evidence[:, None] ** 2 * variances + np.log(variances / SCALES[:, None])).sum(axis=2) / 2

    def real(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance of the real strengths, averaged over the posterior of their scale."""
        first, second = (np.einsum("ps,psa->pa", scales, self._variances() ** power) for power in (1, 2))
        variances = first + (second - first**2) * self.evidence**2
        mean = np.einsum("pia,pa->pi", self.axes, first * self.evidence).astype(np.float32)
        return mean, (self.axes * variances[:, None]) @ self.axes.swapaxes(1, 2)

    def with_noise(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The same of the strengths plus their noise, and the share of any more evidence that would count as real."""
        variances, k = np.einsum("ps,psa->pa", scales, self._variances()), self.noise.shape[1]
        axes = self.axes.copy()
        axes[:, :k] -= self.overlap
        mean = np.einsum("pia,pa->pi", axes, variances * self.evidence).astype(np.float32)
        mean[:, :k] += self.noise
        weighted, gram = axes * variances[:, None].astype(np.float32), self.patterns.T @ self.patterns
        covariance = weighted @ axes.swapaxes(1, 2)
        covariance[:, :k, :k] += self.noise_covariance
        real = (gram @ weighted * self.axes).sum(axis=(1, 2)) / ((gram * covariance).sum(axis=(1, 2)) + 1e-30)
        return mean, covariance, np.clip(real, 0, 1)[:, None]


class _Block:
    """Every so-manyth perturbation, in units of the genes' spread. Its arrays are views of the whole table's."""

    regression: _Regression
    #: (perturbations, SCALES): the posterior of the strengths' scale.
    scales: np.ndarray
    real_share: np.ndarray

    def __init__(self, observed: Observed, own: sparse.csr_array, work: list[np.ndarray], rows: slice) -> None:
        self.observed, self.own, self.rows = observed, own[rows], rows
        #: Beside the estimate, what the perturbation's other genes leave of each change, and the variance of that.
        self.estimate, self.residual, self.variance = (array[rows] for array in work)
        #: The error in the controls' rates, and the part of `observed.noise` that knowing it removes.
        self.control_error = self.noise_removed = np.zeros_like(observed.spread)
        self.variance[:] = np.maximum(self.own_noise(), (self.change() / _FIRST_MAX_Z) ** 2)

    def is_evidence(self) -> np.ndarray:
        return ~self.own.toarray() & self.observed.is_detected

    def change(self) -> np.ndarray:
        change, error = self.observed.change[self.rows], self.control_error
        return (change - error * np.minimum((1 + change) / (1 + error), 1)) / self.observed.spread

    def noise(self, of: np.ndarray) -> np.ndarray:
        """A part of each change's variance, from that part of `observed.noise`."""
        share = (of[self.rows, None] - self.noise_removed) / self.observed.noise[self.rows, None]
        return self.observed.null_variance[self.rows] * share / self.observed.spread**2

    def own_noise(self) -> np.ndarray:
        return self.noise(self.observed.noise) * own_share(self.observed.programs)

    def regress(self, patterns: np.ndarray) -> np.ndarray:
        weights, noise = self.is_evidence() / self.variance, self.observed.noise[self.rows]
        self.regression = _Regression.of(self.change(), weights, patterns, self.observed.programs.shape[1], noise)
        return self.regression.log_likelihood()

    def subtract(self, scales: np.ndarray) -> None:
        """Predict each change from the perturbation's other genes, by the formulas for leaving one out."""
        self.scales, patterns = scales[self.rows], self.regression.patterns
        strengths, covariance, self.real_share = self.regression.with_noise(self.scales)
        weights, variance = self.is_evidence() / self.variance, _gene_variances(covariance, patterns)
        left_out = 1 / np.maximum(1 - weights * variance, 0.02)
        self.residual[:] = (self.change() - strengths @ patterns.T) * left_out
        self.estimate[:] = self.regression.real(self.scales)[0] @ patterns.T
        self.estimate -= self.real_share * variance * weights * self.residual
        self.variance[:] = self.own_noise() + variance * left_out

    def likelihood(self, scale: np.ndarray, of_genes: bool) -> np.ndarray:
        """Of the scale of each perturbation's direct changes given the genes' scales, or the other way round."""
        parts = self.residual**2 / self.variance, (scale[self.rows, None] if of_genes else scale) / self.variance
        return direct_likelihood(*(part.T if of_genes else part for part in (*parts, self.is_evidence())))

    def add_direct(self, by_perturbation: np.ndarray, by_gene: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Complete the estimate. Returns the share of each residual that is noise, and the direct change's variance."""
        ratio, noise = np.outer(by_perturbation[self.rows], by_gene) / self.variance, self.own_noise()
        share, variance = direct_posterior(self.residual**2 / self.variance, ratio)
        variance *= self.variance
        self.estimate += self.residual * (1 - share + share * self.real_share * (1 - noise / self.variance))
        self.variance[:] = noise + self.variance * (1 - share) / (share + 1e-9)
        return share, variance


def _each(function: Callable[[_Block], Any], blocks: list[_Block]) -> list[Any]:
    return list(run_on_threads(function, ((block,) for block in blocks), n_threads()))


def _by_row(parts: list[np.ndarray]) -> np.ndarray:
    """The blocks' rows, in the table's order."""
    joined = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    for start, part in enumerate(parts):
        joined[start :: len(parts)] = part
    return joined


def _fit(blocks: list[_Block], patterns: Callable[[_Block], np.ndarray], by_gene: np.ndarray) -> tuple[np.ndarray, ...]:
    """A round up to the direct changes: returns their scales by perturbation, and by gene relative to those."""
    scales = scale_posterior(_by_row(_each(lambda block: block.regress(patterns(block)), blocks)))
    _each(lambda block: block.subtract(scales), blocks)
    likelihood = _by_row(_each(lambda block: block.likelihood(by_gene, of_genes=False), blocks))
    by_perturbation = (scale_posterior(likelihood) @ SCALES).astype(np.float32)
    typical = np.exp(np.log(by_perturbation).mean())
    likelihood = np.sum(_each(lambda block: block.likelihood(by_perturbation / typical, of_genes=True), blocks), axis=0)
    by_gene = scale_posterior(likelihood, np.log(blocks[0].observed.spread)) @ SCALES / typical
    return by_perturbation, by_gene.astype(np.float32)


def _correct_controls(blocks: list[_Block], scales: tuple[np.ndarray, ...]) -> None:
    """Finish the first round, and take what all perturbations have left in common as the controls' sampling error.

    Where that is more than the controls' noise can explain, the excess is a real effect that all of them have.
    """
    observed = blocks[0].observed

    def sums(block: _Block) -> np.ndarray:
        own_noise = np.maximum(observed.noise - observed.reference_noise, 1e-3 * observed.noise)[block.rows, None]
        weights = block.add_direct(*scales)[0] * block.is_evidence() / own_noise
        block.estimate *= block.is_evidence()
        return np.stack([weights.sum(axis=0), (weights * (block.change() - block.estimate)).sum(axis=0)])

    weight, total = np.sum(_each(sums, blocks), axis=0)
    weight += 1e-9
    common, of_controls = total / weight, observed.reference_noise.min()
    variance = 1 / weight + of_controls
    share = of_controls / variance / max(np.mean(common**2 / variance, where=observed.is_detected), 1)
    for block in blocks:
        block.control_error = np.maximum(share * common * observed.spread, -0.5)
        block.noise_removed = share * of_controls


def _shared_patterns(estimate: np.ndarray, observed: Observed) -> Callable[[_Block], np.ndarray]:
    """For a block: the programs, and the other blocks' leading singular vectors with as much weight in all."""
    size = min(_MAX_SHARED_PATTERNS, -(-len(estimate) // 4), -(-estimate.shape[1] // 2))
    estimate /= np.sqrt(observed.noise)[:, None]
    sketch = np.random.default_rng(0).standard_normal((2 * size, estimate.shape[1]), np.float32)
    for _ in range(3):
        sketch = (rows := np.linalg.qr(estimate @ sketch.T)[0]).T @ estimate
    rows = rows @ np.linalg.eigh(sketch @ sketch.T)[1][:, -size:]
    rows *= np.sqrt(max((observed.programs**2).sum(), 1) / (((shared := estimate.T @ rows) ** 2).sum() + 1e-20))
    shared = estimate.T @ rows
    return lambda block: np.hstack([observed.programs, shared - block.estimate.T @ rows[block.rows]])


def _row_adjusted(z: np.ndarray) -> np.ndarray:
    """Benjamini and Hochberg's adjustment of each row of |z|, by counting in bins, which is faster than sorting."""
    edges = np.arange(0, 14, 0.02)
    bins = np.minimum(z / edges[1], len(edges) - 1).astype(np.intp) + np.arange(len(z))[:, None] * len(edges)
    counts = np.bincount(bins.ravel(), minlength=len(z) * len(edges)).reshape(len(z), -1)
    ranks = np.maximum(counts[:, ::-1].cumsum(axis=1)[:, ::-1], 1)
    return np.minimum.accumulate(2 * ndtr(-edges) * z.shape[1] / ranks, axis=1).astype(np.float32).ravel()[bins]


def _finish(block: _Block, scales: tuple[np.ndarray, ...]) -> None:
    """Complete the second round, and write the layers over the block's arrays."""
    observed, rows, patterns = block.observed, block.rows, block.regression.patterns
    share, variance = block.add_direct(*scales)
    strengths, covariance = block.regression.real(block.scales)
    variance += share * _gene_variances(covariance, patterns)
    change, estimate, reference = block.change(), block.estimate, block.noise(observed.reference_noise)
    # A target's own gene borrows nothing: its prior is as wide as a complete knockdown.
    own, noise = block.own.nonzero(), block.noise(observed.noise)
    share[own] = noise[own] / (noise[own] + change[own] ** 2 + observed.spread[own[1]] ** -2)
    estimate[own], variance[own] = (1 - share[own]) * change[own], (1 - share[own]) * noise[own]

    # The posterior cannot see that perturbations share their reference's error, so a hit must also stand out from that.
    variance += share * reference
    wrong_sign = ndtr(-np.abs(estimate) / np.sqrt(variance))
    padj = np.maximum(wrong_sign, _row_adjusted(np.abs(estimate) / np.sqrt(reference)))

    as_observed = (1 - share) * np.clip(estimate * change / (change**2 + 1e-20), 0, 1)
    variance *= 1 + as_observed * (observed.variance[rows] / observed.null_variance[rows] - 1)
    sd = np.sqrt(variance) * observed.spread
    ratio = np.where(observed.is_detected, np.maximum(1 + estimate * observed.spread, np.minimum(sd, 1) / 2), 1)
    margin = _Z90 / np.float32(np.log(2)) * np.sqrt(np.log1p((sd / ratio) ** 2))  # of a log-normal with these moments
    programs = observed.programs
    along = strengths @ np.linalg.lstsq(programs, patterns)[0].T @ programs.T
    half_count = np.minimum(observed.null_variance[rows], 1) / 2

    block.estimate[:] = np.log2(ratio)
    block.residual[:] = np.log2(np.maximum(1 + along * observed.spread, np.minimum(ratio, 0.5)))
    block.variance[:] = block.estimate - margin
    observed.variance[rows] = block.estimate + margin
    observed.change[rows] = np.log2(np.where(observed.change[rows] > -1, 1 + observed.change[rows], half_count))
    observed.null_variance[rows] = padj


def shrink(observed: Observed, own: sparse.csr_array) -> dict[str, np.ndarray]:
    """The layers of `tl.fold_changes`, with its `X` as "log2_fold_change". They overwrite `observed`, to save memory.

    `own` is boolean (perturbations, genes). These pairs are no evidence about any other, and are tested on their own.
    """
    shape, pairs = observed.change.shape, own.nonzero()
    own_pvalues = 2 * ndtr(-np.abs(observed.change[pairs]) / np.sqrt(observed.null_variance[pairs]))
    estimate, explained, low = work = [np.empty(shape, np.float32) for _ in range(3)]
    n_blocks = min(shape[0], max(_MIN_BLOCKS, estimate.size // _PAIRS_IN_BLOCK))
    blocks = [_Block(observed, own, work, slice(start, None, n_blocks)) for start in range(n_blocks)]

    scales = _fit(blocks, lambda _: observed.programs, np.ones(shape[1], np.float32))
    _correct_controls(blocks, scales)
    scales = _fit(blocks, _shared_patterns(estimate, observed), scales[1])
    _each(lambda block: _finish(block, scales), blocks)
    observed.null_variance[pairs] = adjusted(own_pvalues)
    return {
        "log2_fold_change": estimate,
        "low": low,
        "high": observed.variance,
        "padj": observed.null_variance,
        "observed": observed.change,
        "explained": explained,
    }
