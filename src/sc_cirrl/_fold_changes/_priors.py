"""Priors whose scales are estimated from all perturbations and genes together: empirical Bayes.

A scale is a variance, in units of a gene's variance among cells. Each perturbation and each gene has its own, on the
grid `SCALES`, and their logs are normal with a fitted mean and spread.
"""

from functools import cache

import numpy as np
from scipy import sparse

_LOG_SCALES = np.arange(-13, 5)
SCALES = np.exp(_LOG_SCALES)

#: A direct change is a mixture of normals with these multiples of its scale. A small share comes from a tail as heavy
#: as Cauchy's, so that a clear change is hardly shrunk, however quiet its perturbation and its gene.
_WIDTHS = np.exp(np.arange(-2.5, 18, 2.5)).astype(np.float32)
_WEIGHTS = np.where(_WIDTHS > 1, _WIDTHS**-1 + 0.01 * _WIDTHS**-0.5, _WIDTHS**0.3)

#: The likelihood is tabulated by log(1 + z²), and by the log of a scale over the noise, with this many bins to a unit.
_Z_BINS, _RATIO_BINS = 8, 2
_MAX_Z, _MAX_RATIO = 10, 24
_PAIRS_IN_CACHE = 2**15


def scale_posterior(log_likelihood: np.ndarray, trend: np.ndarray | None = None) -> np.ndarray:
    """(units, SCALES), from their log likelihoods. The prior's mean is a line in `trend`, or a constant."""
    likelihood = np.exp(np.maximum(log_likelihood - log_likelihood.max(axis=1, keepdims=True), -200, dtype=float))
    terms = np.column_stack([np.ones(len(likelihood))] + ([] if trend is None else [trend]))
    solver, mean, variance = np.linalg.pinv(terms), np.full(len(terms), _LOG_SCALES.mean()), _LOG_SCALES.var()
    for _ in range(30):
        squares = (_LOG_SCALES - mean[:, None]) ** 2
        posterior = likelihood * np.exp(-squares / variance / 2) + 1e-300
        posterior /= posterior.sum(axis=1, keepdims=True)
        mean = terms @ (solver @ (posterior @ _LOG_SCALES))
        variance = ((posterior * squares).sum() + 4) / (len(terms) + 2)  # a few units cannot show that all are alike
    return posterior


def _mixture(z2: np.ndarray, ratio: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For a squared z-score and a scale over its noise: the log likelihood, and two moments of the share of noise."""
    widest, exponent = 1 / (1 + _WIDTHS[-1] * ratio), z2 / -2
    total, first, second = (np.zeros(np.broadcast(z2, ratio).shape, np.float32) for _ in range(3))
    for width, weight in zip(_WIDTHS, _WEIGHTS, strict=True):
        share = 1 / (1 + width * ratio)
        density = np.exp(np.maximum(exponent * (share - widest), -40))
        density *= weight * np.sqrt(share)
        for moment in (total, first, second):
            moment += density
            density *= share
    return np.log(total) + exponent * widest, first / total, second / total


def direct_posterior(z2: np.ndarray, ratio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share of a residual that is noise, and the direct change's variance over that of the noise."""
    share, variance = np.empty((2, *z2.shape), np.float32)
    for start in range(0, len(z2), step := max(_PAIRS_IN_CACHE // z2.shape[1], 1)):
        rows = slice(start, start + step)
        _, first, second = _mixture(z2[rows], np.clip(ratio[rows], 1e-10, 1e4))
        share[rows], variance[rows] = first, 1 - first + np.maximum(second - first**2, 0) * z2[rows]
    return share, variance


@cache
def _table() -> np.ndarray:
    """(ratio bins × z bins + 1, SCALES): the log likelihood if the ratio is times each scale. The last row is 0."""
    ratios = np.exp(np.arange(-_MAX_RATIO * _RATIO_BINS, _MAX_RATIO * _RATIO_BINS + 1) / _RATIO_BINS)
    z2 = np.expm1(np.arange(_MAX_Z * _Z_BINS + 1) / _Z_BINS)
    table = _mixture(z2[:, None], np.minimum(ratios[:, None, None] * SCALES, 1e12))[0].reshape(-1, len(SCALES))
    return np.vstack([table - table.max(axis=1, keepdims=True), np.zeros(len(SCALES))]).astype(np.float32)


def direct_likelihood(z2: np.ndarray, ratio: np.ndarray, is_evidence: np.ndarray) -> np.ndarray:
    """(rows, SCALES): the log likelihood of each row of residuals, if its `ratio` were times that scale."""
    z_bin = np.rint(np.minimum(np.log1p(z2), _MAX_Z) * _Z_BINS)
    ratio_bin = np.rint((np.clip(np.log(ratio), -_MAX_RATIO, _MAX_RATIO) + _MAX_RATIO) * _RATIO_BINS)
    bins = np.where(is_evidence, ratio_bin * (_MAX_Z * _Z_BINS + 1) + z_bin, len(_table()) - 1).astype(np.int32)
    starts = np.arange(0, bins.size + 1, bins.shape[1], dtype=np.int32)
    counts = sparse.csr_array((np.ones(bins.size, np.float32), bins.ravel(), starts), (len(bins), len(_table())))
    return counts @ _table()
