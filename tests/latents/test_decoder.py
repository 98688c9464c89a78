import numpy as np
import pytest
from sklearn.decomposition import FactorAnalysis

from sc_cirrl._latents import Decoder

N_GENES = 30
IS_PRESENT = np.arange(N_GENES) % 3 > 0


def covariance(decoder):
    return decoder.loadings @ decoder.loadings.T + np.diag(decoder.own_variance)


@pytest.fixture
def decoder():
    rng = np.random.default_rng(0)
    return Decoder(rng.normal(size=N_GENES), rng.normal(size=(N_GENES, 4)), rng.uniform(0.5, 4, N_GENES))


@pytest.fixture
def x(decoder):
    return np.random.default_rng(1).multivariate_normal(decoder.mean, covariance(decoder), 5000).astype(np.float32)


def test_the_precision_is_the_inverse_covariance(decoder):
    precision = np.linalg.inv(covariance(decoder))
    np.testing.assert_allclose(decoder.precision_times(np.eye(N_GENES)), precision, atol=1e-10)
    np.testing.assert_allclose(decoder.precision_diagonal, np.diag(precision))
    np.testing.assert_allclose(decoder.variance, np.diag(covariance(decoder)))


def test_missing_genes_follow_the_conditional_gaussian(decoder, x):
    full, weights = covariance(decoder), np.random.default_rng(2).normal(size=(N_GENES, 3))
    slopes = np.linalg.solve(full[np.ix_(IS_PRESENT, IS_PRESENT)], full[IS_PRESENT])
    expected = decoder.mean + (x - decoder.mean)[:, IS_PRESENT] @ slopes
    np.testing.assert_allclose(decoder.fill(x * IS_PRESENT, IS_PRESENT), expected, atol=1e-4)
    left = full - full[:, IS_PRESENT] @ slopes
    np.testing.assert_allclose(decoder.variance_given(IS_PRESENT, weights), np.diag(weights.T @ left @ weights))
    nothing = np.zeros(N_GENES, bool)
    np.testing.assert_allclose(decoder.variance_given(nothing, weights), np.diag(weights.T @ full @ weights))


def test_the_fit_is_nearly_as_likely_as_scikit_learns_factor_analysis(x):
    centred = x - x.mean(0)
    ours = covariance(Decoder.fit(centred, x.mean(0)))
    theirs = FactorAnalysis(4, random_state=0).fit(x).get_covariance()
    deviance = [np.linalg.slogdet(c)[1] + np.trace(np.linalg.solve(c, np.cov(x.T))) for c in (ours, theirs)]
    of_independent_genes = np.log(x.var(0)).sum() + N_GENES
    assert of_independent_genes - deviance[0] > 0.98 * (of_independent_genes - deviance[1])


def test_programs_are_the_regression_of_the_genes_on_the_latents(decoder, x):
    weights, centred = np.random.default_rng(3).normal(size=(N_GENES, 3)), x - x.mean(0)
    expected = np.linalg.lstsq(centred @ weights, centred)[0].T
    np.testing.assert_allclose(decoder.programs(weights), expected, atol=0.01)


def test_constant_and_copied_genes_keep_a_variance(x):
    x[:, 0], x[:, 1] = 0, x[:, 2]
    fitted = Decoder.fit(x - x.mean(0), x.mean(0))
    assert (fitted.own_variance > 0).all()
    assert np.isfinite(fitted.precision_diagonal).all()


def test_a_residual_is_a_gene_less_its_mean_given_the_others(decoder, x):
    expected = x[:, 4] - decoder.fill(x, np.arange(N_GENES) != 4)[:, 4]
    np.testing.assert_allclose(decoder.residuals(x)[:, 4], expected, atol=1e-4)
    np.testing.assert_allclose(decoder.some_residuals(x, np.arange(11), np.full(11, 4)), expected[:11], atol=1e-4)


def test_independent_genes_get_hardly_any_factors():
    noise = np.random.default_rng(0).standard_normal((2000, 300), np.float32)
    assert Decoder.fit(noise, np.zeros(300)).own_variance.mean() > 0.95
