"""The parts of the shrinkage, against answers computed another way."""

import numpy as np
import pytest
from scipy import stats

from sc_cirrl._fold_changes import _priors
from sc_cirrl._fold_changes._patterns import PatternFit, extend_programs, gene_variances
from sc_cirrl._fold_changes._priors import SCALES, direct_likelihood, direct_posterior, scale_posterior
from sc_cirrl._fold_changes._shrinkage import _row_adjusted


def test_the_regression_is_the_gaussian_posterior():
    rng, k, noise, level = np.random.default_rng(0), 2, 0.3, 12
    patterns, change = rng.normal(size=(15, 5)).astype(np.float32), rng.normal(size=15)
    variance, scale = rng.uniform(0.5, 2, 15), SCALES[level]
    regression = PatternFit.of(change[None], 1 / variance[None], patterns, k, np.array([noise]))

    def covariance(scale):
        return scale * patterns @ patterns.T + noise * patterns[:, :k] @ patterns[:, :k].T + np.diag(variance)

    likelihood = np.array([stats.multivariate_normal(cov=covariance(s)).logpdf(change) for s in SCALES])
    np.testing.assert_allclose(np.diff(regression.log_likelihood()[0]), np.diff(likelihood), atol=1e-3)
    is_level, precision = np.eye(len(SCALES))[[level]], np.linalg.inv(covariance(scale))
    for prior, method in (
        (np.full(5, scale), regression.real),
        (scale + noise * (np.arange(5) < k), regression.with_noise),
    ):
        mean, spread, *_ = method(is_level)
        gain = prior[:, None] * patterns.T @ precision
        np.testing.assert_allclose(mean[0], gain @ change, atol=1e-4)
        np.testing.assert_allclose(spread[0], np.diag(prior) - gain @ patterns * prior, atol=1e-4)
        np.testing.assert_allclose(
            gene_variances(spread, patterns)[0], np.diag(patterns @ spread[0] @ patterns.T), atol=1e-4
        )


@pytest.mark.parametrize("z", [0.5, 3, 8])
def test_a_direct_changes_posterior_is_that_by_integration(z):
    ratio, grid = 0.2, np.linspace(-20, 20, 40_001)
    prior = stats.norm.pdf(grid[:, None], scale=np.sqrt(ratio * _priors._WIDTHS)) @ _priors._WEIGHTS
    weights = prior * stats.norm.pdf(z - grid)
    mean = np.average(grid, weights=weights)
    share, variance = direct_posterior(np.array([[z**2]]), np.array([[ratio]]))
    assert z * (1 - share[0, 0]) == pytest.approx(mean, rel=1e-3)
    assert variance[0, 0] == pytest.approx(np.average((grid - mean) ** 2, weights=weights), rel=1e-2)


def test_each_rows_scale_is_recovered():
    rng, truth = np.random.default_rng(0), np.exp([-1.0, 0, 1, 2, 3])[:, None]
    widths = rng.choice(_priors._WIDTHS, (5, 5000), p=_priors._WEIGHTS / _priors._WEIGHTS.sum())
    z2 = (1 + truth * widths) * rng.chisquare(1, widths.shape)
    z2[:, :1000], is_evidence = 1e4, np.arange(5000) >= 1000
    scales = scale_posterior(direct_likelihood(z2, np.ones(z2.shape), is_evidence)) @ SCALES
    np.testing.assert_allclose(scales, truth[:, 0], rtol=0.3)


def test_programs_reach_genes_outside_the_latents_and_leave_out_a_genes_own_noise():
    rng, truth = np.random.default_rng(0), np.zeros((40, 2))
    truth[:10, 0], truth[25:, 1] = 0.6, 0.5
    cells = rng.normal(size=(5000, 2)) @ truth.T + rng.normal(size=(5000, 40)) * np.sqrt(1 - (truth**2).sum(axis=1))
    programs = extend_programs(cells.astype(np.float32), cells[:, [0, 15]])
    np.testing.assert_allclose(programs @ programs.T, truth @ truth.T, atol=0.1)


def test_the_binned_adjustment_is_benjamini_and_hochbergs():
    z = np.abs(np.random.default_rng(0).normal(0, [[1], [3]], (2, 500)))
    exact = stats.false_discovery_control(2 * stats.norm.sf(z), axis=1)
    assert (_row_adjusted(z) >= exact * (1 - 1e-6)).all()
    np.testing.assert_allclose(_row_adjusted(z), exact, rtol=0.25, atol=1e-30)
