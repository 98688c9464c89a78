from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.linear_model import Ridge

from sc_cirrl._effects import Estimate, Forecast, Misses, Posterior, own_slopes
from sc_cirrl._effects._errors import Errors, fitted_scale


def drawn(errors, rng):
    kind = rng.choice(len(errors.variances), errors.variances.shape[1:], p=errors.chances.ravel())
    return rng.normal(0, np.sqrt(np.take_along_axis(errors.variances, kind[None], 0)[0]))


def forecast_of(expected):
    nothing = np.zeros(expected.shape)
    return Forecast(nothing, expected, nothing, nothing, nothing, np.ones(expected.shape[1]))


@pytest.mark.parametrize("level", [0.1, 0.9, 0.999])
def test_the_margin_holds_the_mixture_with_that_chance(level):
    errors = Errors.of(np.array([[1e-6], [0.02], [50]]))
    for row, margin in enumerate(errors.margin(level)[:, 0]):
        sd = np.sqrt(errors.variances[:, row, 0])
        exact = optimize.brentq(lambda m, sd=sd: 2 * errors.chances.ravel() @ stats.norm.sf(m / sd) - 1 + level, 0, 1e3)
        assert margin == pytest.approx(exact, rel=2e-3)


def test_each_responses_scale_is_recovered_and_an_unmeasured_one_borrows_the_others():
    rng, scales, expected = np.random.default_rng(0), np.array([2, 5, 20, 5, 5]), np.full((250, 5), 0.01)
    noise = np.full(expected.shape, 0.002)
    errors = drawn(Errors.of(expected * scales).plus(noise), rng)
    noise[:, -1] = np.inf
    np.testing.assert_allclose(np.log(fitted_scale(errors, expected, noise)), np.log(scales), atol=0.5)


def test_measured_cells_beat_both_the_forecast_and_their_own_mean_and_find_their_level():
    rng, forecast = np.random.default_rng(0), forecast_of(np.full((2000, 2), 0.1))
    truth, noise = drawn(forecast.errors(), rng), np.full((2000, 2), 0.1)
    seen = truth + rng.normal(0, 0.1**0.5, truth.shape)
    posterior = Posterior.of(forecast, Misses(seen + np.array([3, 0]), noise, np.full(2, 100.0)))
    left = posterior.correction - truth
    np.testing.assert_allclose(posterior.level, [3, 0], atol=0.05)
    assert (left**2).mean() < 0.7 * min((truth**2).mean(), ((seen - truth) ** 2).mean())
    assert (np.abs(left) < posterior.errors.margin(0.9)).mean() == pytest.approx(0.9, abs=0.025)


def test_being_far_widens_a_clear_effect_only_outwards():
    value, variance = np.array([[1.0], [-1], [0.01]]), np.full((3, 1), 0.01)
    near, far = (Estimate(value, Errors.of(variance), variance, np.array(extra)).interval(0.9) for extra in (0, 4))
    assert (np.hstack(far) != np.hstack(near)).tolist() == [[False, True], [True, False], [True, True]]


def test_own_slopes_are_a_ridge_regression_on_each_responses_known_cells():
    rng = np.random.default_rng(0)
    predicted, latents, residuals = rng.normal(size=(40, 2)), rng.normal(size=(40, 4)), rng.normal(size=(40, 2))
    residuals[10:, 0] = residuals[25:, 1] = np.nan
    added = own_slopes(predicted, latents, residuals, missed := np.array([0.6, 3]))
    for r, n_known in enumerate((10, 25)):
        x = np.column_stack([predicted[:, r], latents / 2])
        x -= x.mean(axis=0)
        ridge = Ridge(3 * (1 + missed[r]) / missed[r], fit_intercept=False).fit(x[:n_known], residuals[:n_known, r])
        np.testing.assert_allclose(added[:, r], ridge.predict(x), atol=1e-10)


def test_far_from_training_a_few_noisy_cells_hardly_move_a_forecast_unless_they_contradict_it():
    forecast = replace(forecast_of(np.full((20, 1), 0.01)), far_variance=np.full((20, 1), 1.5))
    noise, value = np.full((20, 1), 0.2), np.zeros((20, 1))
    value[:2, 0] = 2 * np.sqrt(0.2), -6 * np.sqrt(0.2)
    by_chance, contradicting = Posterior.of(forecast, Misses(value, noise, np.zeros(1))).trust[:2, 0]
    assert by_chance < 0.15
    assert contradicting > 0.85
