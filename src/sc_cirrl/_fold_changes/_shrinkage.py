"""Each change's posterior, given all the others.

In units of each gene's spread among cells, a perturbation's observed changes are

    patterns @ strengths + direct changes + programs @ sampling noise + each gene's own noise.

The first two terms are real. The strengths are normal, and the direct changes have heavy tails. A round fits the
strengths, then each direct change to what the perturbation's other genes leave unexplained. The first round's patterns
are the cells' programs. It shows what the other perturbations do, which gives the second round more patterns.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from sc_cirrl._comparison import adjusted
from sc_cirrl._fold_changes._patterns import PatternFit, gene_variances, own_share, shared_weights
from sc_cirrl._fold_changes._priors import SCALES, direct_likelihood, direct_posterior, scale_posterior
from sc_cirrl._fold_changes._rates import Observed
from sc_cirrl._utils._cluster import run_on_threads

#: A hit's `padj` is below this, and so its 90% interval leaves out 0.
FDR, _Z90 = 0.05, 1.6448536269514722
#: A block of perturbations takes its patterns from the other blocks.
_MIN_BLOCKS, _PAIRS_IN_BLOCK = 16, 2**20
#: No one gene sways a pattern by much more than this many standard errors.
_MAX_Z = 4
#: Patterns are estimated and linear, so a direct change may well be this share of what they predict.
_PATTERN_ERROR = 0.5

#: The scales of the direct changes: by perturbation, and by gene relative to those.
Scales = tuple[np.ndarray, np.ndarray]


class _Block:
    """Every so-manyth perturbation, in units of the genes' spread. Its arrays are views of the whole table's."""

    regression: PatternFit
    #: (perturbations, SCALES): the posterior of the strengths' scale.
    strength_scales: np.ndarray
    real_share: np.ndarray

    def __init__(self, observed: Observed, own: sparse.csr_array, work: list[np.ndarray], rows: slice) -> None:
        self.observed, self.own, self.rows = observed, own[rows], rows
        #: Beside the estimate, what the perturbation's other genes leave of each change, and the variance of that.
        self.estimate, self.residual, self.variance = (array[rows] for array in work)
        #: The error in the controls' rates, and the part of `observed.noise` that knowing it removes.
        self.control_error = self.noise_removed = np.zeros_like(observed.spread)

    def is_evidence(self) -> np.ndarray:
        return ~self.own.toarray() & self.observed.is_detected

    def change(self) -> np.ndarray:
        return self.observed.change[self.rows] / self.observed.spread - self.control_error

    def noise(self) -> np.ndarray:
        typical, spread = self.observed.noise[self.rows, None], self.observed.spread
        # Where the controls were low by chance, a group that is as low does not have their small variance.
        least = typical * np.clip(self.control_error * spread, 0, 1)
        noise = np.maximum(self.observed.null_variance[self.rows] / spread**2, least)
        return noise * np.maximum(1 - self.noise_removed / typical, 1e-3)

    def regress(self, patterns: np.ndarray) -> np.ndarray:
        """Returns the log likelihood of the strengths' scale."""
        change, programs = self.change(), self.observed.programs
        self.variance[:] = np.maximum(self.noise() * own_share(programs), (change / _MAX_Z) ** 2)
        weights, noise = self.is_evidence() / self.variance, self.observed.noise[self.rows]
        self.regression = PatternFit.of(change, weights, patterns, programs.shape[1], noise)
        return self.regression.log_likelihood()

    def subtract(self, strength_scales: np.ndarray) -> None:
        """Predict each change from the perturbation's other genes, by the formulas for leaving one out."""
        self.strength_scales, patterns = strength_scales[self.rows], self.regression.patterns
        strengths, covariance, self.real_share = self.regression.with_noise(self.strength_scales)
        variance = gene_variances(covariance, patterns)
        leverage = np.minimum(variance / self.variance * self.is_evidence(), 0.98)
        self.residual[:] = (self.change() - strengths @ patterns.T) / (1 - leverage)
        self.estimate[:] = self.regression.real(self.strength_scales)[0] @ patterns.T
        self.estimate -= self.real_share * leverage * self.residual
        self.variance[:] = self.noise() * own_share(self.observed.programs) + variance / (1 - leverage)

    def likelihood(self, scale: np.ndarray, of_genes: bool) -> np.ndarray:
        """Of the scale of each perturbation's direct changes given the genes' scales, or the other way round."""
        parts = self.residual**2 / self.variance, (scale[self.rows, None] if of_genes else scale) / self.variance
        return direct_likelihood(*(part.T if of_genes else part for part in (*parts, self.is_evidence())))

    def add_direct(self, scales: Scales) -> tuple[np.ndarray, np.ndarray]:
        """Complete the estimate. Returns the share of each residual that is noise, and the direct change's variance."""
        scale = np.outer(scales[0][self.rows], scales[1]) + (_PATTERN_ERROR * self.estimate) ** 2
        share, variance = direct_posterior(self.residual**2 / self.variance, scale / self.variance)
        of_patterns = 1 - self.noise() * own_share(self.observed.programs) / self.variance
        self.estimate += self.residual * (1 - share + share * self.real_share * of_patterns)
        return share, variance * self.variance


def _each(function: Callable[[_Block], Any], blocks: list[_Block]) -> list[Any]:
    return list(run_on_threads(function, [(block,) for block in blocks]))


def _by_row(parts: list[np.ndarray]) -> np.ndarray:
    """The blocks' rows, in the table's order."""
    joined = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    for start, part in enumerate(parts):
        joined[start :: len(parts)] = part
    return joined


def _correct_controls(blocks: list[_Block]) -> None:
    """Take what all perturbations have in common as the controls' sampling error, as far as that can explain it."""
    observed = blocks[0].observed
    own_noise = np.maximum(observed.noise - observed.common_noise, 1e-3 * observed.noise)[:, None]

    def sums(block: _Block) -> np.ndarray:
        change, is_evidence = block.change(), block.is_evidence()
        size = np.mean(change**2 * is_evidence, axis=1, keepdims=True)
        weights = is_evidence / np.maximum(size, observed.noise[block.rows, None])
        weighted = weights * change
        parts = weights, weighted, weights**2, weights * weighted, weighted**2, weights**2 * own_noise[block.rows]
        return np.stack([part.sum(axis=0) for part in parts])

    weight, total, *moments, least = np.sum(_each(sums, blocks), axis=0) + 1e-9
    common, of_controls = total / weight, observed.common_noise
    scatter = moments[2] - 2 * common * moments[1] + common**2 * moments[0]
    variance = np.maximum(scatter, least) / weight**2 + of_controls
    # What they really have in common has a prior like that of direct changes, with one scale for all fold changes.
    z2, ratio = common[None] ** 2 / variance, 1 / (variance * observed.spread**2)[None]
    scale = scale_posterior(direct_likelihood(z2, ratio, observed.is_detected[None])) @ SCALES
    share = (of_controls / variance * direct_posterior(z2, scale * ratio)[0][0]).astype(np.float32)
    for block in blocks:
        block.control_error, block.noise_removed = share * common, share * of_controls


def _fit(blocks: list[_Block], patterns: Callable[[_Block], np.ndarray], by_gene: np.ndarray) -> Scales:
    """A round up to the direct changes, from a guess of the genes' scales."""
    of_strengths = scale_posterior(_by_row(_each(lambda block: block.regress(patterns(block)), blocks)))
    _each(lambda block: block.subtract(of_strengths), blocks)
    likelihood = _by_row(_each(lambda block: block.likelihood(by_gene, of_genes=False), blocks))
    by_perturbation = (scale_posterior(likelihood, of_strengths @ np.log(SCALES)) @ SCALES).astype(np.float32)
    typical = np.exp(np.log(by_perturbation).mean())
    likelihood = np.sum(_each(lambda block: block.likelihood(by_perturbation / typical, of_genes=True), blocks), axis=0)
    by_gene = scale_posterior(likelihood, np.log(blocks[0].observed.spread)) @ SCALES / typical
    return by_perturbation, by_gene.astype(np.float32)


def _with_shared(blocks: list[_Block], scales: Scales, estimate: np.ndarray) -> Callable[[_Block], np.ndarray]:
    """Complete the first round. Returns what gives a block its patterns for the second."""
    observed = blocks[0].observed

    def standardise(block: _Block) -> None:
        block.add_direct(scales)
        z = block.estimate * block.is_evidence() / np.sqrt(observed.noise[block.rows, None])
        block.estimate[:] = np.arcsinh(z / _MAX_Z)

    _each(standardise, blocks)
    weights = shared_weights(estimate, observed.programs)
    shared = estimate.T @ weights
    return lambda block: np.hstack([observed.programs, shared - block.estimate.T @ weights[block.rows]])


def _row_adjusted(z: np.ndarray) -> np.ndarray:
    """Benjamini and Hochberg's adjustment of each row of |z|, by counting in bins, which is faster than sorting."""
    edges = np.arange(0, 14, 0.02)
    bins = np.minimum(z / edges[1], len(edges) - 1).astype(np.intp) + np.arange(len(z))[:, None] * len(edges)
    counts = np.bincount(bins.ravel(), minlength=len(z) * len(edges)).reshape(len(z), -1)
    ranks = np.maximum(counts[:, ::-1].cumsum(axis=1)[:, ::-1], 1)
    return np.minimum.accumulate(2 * ndtr(-edges) * z.shape[1] / ranks, axis=1).astype(np.float32).ravel()[bins]


def _finish(block: _Block, scales: Scales, own_padj: sparse.csr_array) -> None:
    """Complete the second round, and write the layers over the block's arrays."""
    observed, rows, patterns, spread = block.observed, block.rows, block.regression.patterns, block.observed.spread
    share, variance = block.add_direct(scales)
    strengths, covariance = block.regression.real(block.strength_scales)
    variance += share * gene_variances(covariance, patterns)
    # A target's own gene borrows nothing: its prior is as wide as a complete knockdown.
    change, estimate, own = block.change(), block.estimate, block.own.nonzero()
    noise = block.noise()[own]
    share[own] = noise / (noise + change[own] ** 2 + spread[own[1]] ** -2)
    estimate[own], variance[own] = (1 - share[own]) * change[own], (1 - share[own]) * noise

    # The posterior cannot see that perturbations share their reference's error, so a hit must also stand out from that.
    null_variance = observed.null_variance[rows]
    reference = null_variance * (observed.reference_noise / observed.noise)[rows, None] / spread**2
    variance += share * reference
    size = np.abs(estimate)
    from_controls = np.clip(size + np.sign(estimate) * block.control_error, 0, size)  # corrected or not
    padj = np.maximum(ndtr(-size / np.sqrt(variance)), _row_adjusted(from_controls / np.sqrt(reference)))
    padj[own] = own_padj[rows].toarray()[own]

    # A clear change has the variance of its own rate. For a fall that is smaller, and so is the shrinkage.
    as_observed = (1 - share) * np.clip(estimate * change / (change**2 + 1e-20), 0, 1)
    factor = 1 + as_observed * (observed.variance[rows] / null_variance - 1)
    sd = spread * np.sqrt(variance * factor)
    estimate += (change - estimate) * np.maximum(1 - factor, 0)
    # A fall is a share of the corrected rate, which it cannot exceed.
    estimate /= np.where(estimate < 0, np.maximum(1 + block.control_error * spread, 0.1), 1)
    ratio = np.where(observed.is_detected, np.maximum(1 + estimate * spread, np.minimum(sd, 1) / 2), 1)
    margin = np.float32(_Z90 / np.log(2)) * np.sqrt(np.log1p((sd / ratio) ** 2))  # of a log-normal with these moments
    explained = strengths @ np.linalg.lstsq(observed.programs, patterns)[0].T @ observed.programs.T
    if_none = np.minimum(observed.half_count / observed.rate / observed.depth[rows, None], 1)

    block.estimate[:] = np.log2(ratio)
    block.residual[:] = np.log2(np.maximum(1 + explained * spread, np.minimum(ratio, 0.5)))
    # The end nearer to 0 must agree with the test, which takes the variance under no change.
    size = np.abs(block.estimate)
    inner = np.where(padj < FDR, np.minimum(margin, 0.99 * size), np.maximum(margin, size))
    block.variance[:] = block.estimate - np.where(ratio > 1, inner, margin)
    observed.variance[rows] = block.estimate + np.where(ratio > 1, margin, inner)
    observed.change[rows] = np.log2(np.where(observed.change[rows] > -1, 1 + observed.change[rows], if_none))
    null_variance[:] = np.where(observed.is_detected, padj, 1)


def shrink(observed: Observed, own: sparse.csr_array) -> dict[str, np.ndarray]:
    """The layers of `tl.fold_changes`, with its `X` as "log2_fold_change". They overwrite `observed`, to save memory.

    `own` is boolean (perturbations, genes). These pairs are no evidence about any other, and are tested on their own.
    """
    shape, pairs = observed.change.shape, own.nonzero()
    own_pvalues = 2 * ndtr(-np.abs(observed.change[pairs]) / np.sqrt(observed.null_variance[pairs]))
    own_padj = sparse.csr_array((adjusted(own_pvalues), pairs), shape)
    estimate, explained, low = work = [np.empty(shape, np.float32) for _ in range(3)]
    n_blocks = min(shape[0], max(_MIN_BLOCKS, estimate.size // _PAIRS_IN_BLOCK))
    blocks = [_Block(observed, own, work, slice(start, None, n_blocks)) for start in range(n_blocks)]

    _correct_controls(blocks)
    scales = _fit(blocks, lambda _: observed.programs, np.ones(shape[1], np.float32))
    scales = _fit(blocks, _with_shared(blocks, scales, estimate), scales[1])
    _each(lambda block: _finish(block, scales, own_padj), blocks)
    return {
        "log2_fold_change": estimate,
        "low": low,
        "high": observed.variance,
        "padj": observed.null_variance,
        "observed": observed.change,
        "explained": explained,
    }
