import numpy as np
import pytest
from scipy import stats

from sc_cirrl._effects import Design, Grouping, LeftOut, correct
from sc_cirrl._effects._correction import _posterior
from sc_cirrl._effects._mixture import Mixture
from sc_cirrl._effects._model_error import ModelError


def left_out(averaged, residual, target=None, n_cells=1000):
    ones = np.ones(len(averaged))
    target = np.arange(len(ones)) if target is None else target
    return LeftOut(
        Design.of_predictions(averaged, 1),
        averaged + residual,
        residual,
        n_cells * ones,
        ones,
        target,
        ones > 0,
        1e4,
        1,
    )


def corrected(rows, averaged=(1.0,)):
    return correct(rows, Design.of_predictions(np.array(averaged), 1), np.full(len(averaged), -1), np.empty(0))


def test_the_posterior_is_that_of_a_gaussian_process():
    rng = np.random.default_rng(0)
    terms, values, weights, prior_sd = rng.normal(size=(6, 9)), rng.normal(size=6), rng.random(6), rng.random(9)
    prior = np.diag(prior_sd**2)
    gain = prior @ terms.T @ np.linalg.inv(terms @ prior @ terms.T + np.diag(1 / weights))
    coef, spread = _posterior(terms, values, weights, prior_sd)
    np.testing.assert_allclose(coef, gain @ values)
    np.testing.assert_allclose(spread @ spread.T, prior - gain @ terms @ prior, atol=1e-12)


def test_a_mixture_of_one_gaussian_is_gaussian():
    error = Mixture(np.array([[4.0, 1e4]]), np.array([[1.0, 0]]))
    assert error.margin(0.9) == pytest.approx(stats.norm.ppf(0.95, scale=2), rel=1e-4)
    assert error.pvalue(np.array([-3.0])) == pytest.approx(2 * stats.norm.sf(1.5))


def test_the_scale_of_errors_is_learnt_apart_from_noise_and_direct_effects():
    rng, ones = np.random.default_rng(0), np.ones(2000)
    errors = rng.normal(0, np.hypot(0.06, 0.05), 2000) + (np.arange(2000) < 200) * rng.normal(size=2000)
    error = ModelError.unknown(1).learn(errors, ones, 0.05**2 * ones, ones)
    assert 0.04 < error.typical**0.5 < 0.08
    assert error.direct_chances.sum() == pytest.approx(0.1, abs=0.03)
    assert (np.abs(errors) < error.of(ones).plus(0.05**2).margin(0.9)).mean() == pytest.approx(0.9, abs=0.03)


def test_a_slope_is_learnt_in_spite_of_direct_effects():
    rng = np.random.default_rng(0)
    averaged = rng.normal(size=30)
    residual = 0.3 * averaged + rng.normal(0, 0.04, 30)
    residual[np.argsort(averaged)[-3:]] -= 2
    assert corrected(left_out(averaged, residual)).value == pytest.approx(0.3, abs=0.04)


def test_guides_of_one_target_are_one_perturbation():
    averaged, residual = np.random.default_rng(0).normal(0, 0.5, (2, 4))
    guides = left_out(averaged.repeat(10), residual.repeat(10), np.arange(4).repeat(10), n_cells=100)
    merged, split = corrected(left_out(averaged, residual)), corrected(guides)
    np.testing.assert_allclose([split.value, split.error.margin(0.9)], [merged.value, merged.error.margin(0.9)])


def test_a_fold_is_corrected_without_the_perturbations_hidden_from_it():
    averaged, residual = np.random.default_rng(0).normal(0, 0.5, (2, 9))
    fold = np.arange(9) % 3
    before, after = (
        correct(left_out(averaged, values), Design.of_predictions(averaged, 1), fold, fold == np.arange(3)[:, None])
        for values in (residual, residual + (fold == 0))
    )
    np.testing.assert_array_equal(before.value == after.value, fold == 0)
    np.testing.assert_array_equal(before.error.margin(0.9) == after.error.margin(0.9), fold == 0)


def test_a_group_is_compared_with_the_controls_of_its_batch():
    rng = np.random.default_rng(0)
    group, batch = np.repeat([0, 0, 1], [2000, 100, 100]), np.repeat([0, 1, 1], [2000, 100, 100])
    values = rng.normal(size=2200) + 5 * batch
    means = Grouping(group, batch, 2).means(values, 1)
    assert means.shift[1] == pytest.approx(values[2100:].mean() - values[2000:2100].mean())
    assert means.shift_error(means.n_cells)[1] == pytest.approx(1 / 100 + 1 / 100, rel=0.15)
