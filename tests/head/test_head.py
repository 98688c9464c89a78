from dataclasses import replace

import numpy as np
import pytest
from helpers import one_fold_each
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import sc_cirrl
from sc_cirrl._head import Drig, Regression, conformal_bound, environment_sums, excess_error

seeds = st.integers(0, 10_000)


def draw(seed, spread=(1, 2, 3, 2.5)):
    rng = np.random.default_rng(seed)
    env = np.repeat(np.arange(4), [120, 60, 90, 40])
    table = rng.normal(size=(len(env), 4)) * np.array(spread)[env, None] + rng.normal(size=(4, 4))[env] * (
        spread[1] > 1
    )
    table = table @ (np.eye(4) + np.triu(rng.normal(size=(4, 4)), 1)) + 5
    return table[:, :3], table[:, 3], env


def regression_of(inputs, y, env, weights="cells", is_own=None, folds=None):
    """The last input plays the score."""
    n_envs = env.max() + 1
    (sums,) = environment_sums(inputs[:, :-1], inputs[:, -1:], y[:, None], env, n_envs)
    return Regression(sums, folds or one_fold_each(n_envs), np.arange(n_envs) == is_own, weights, 1)


def solve(inputs, y, env, gamma, weights="cells"):
    head = regression_of(inputs, y, env, weights).head(gamma)
    return head.coef, head.intercept


def default_head(*data, **arguments):
    return replace(regression_of(*data, **arguments).head(), gamma=1.0, is_default=True)


def loss(coef, z, y, env, gamma, weights):
    errors = (y - y[env == 0].mean() - (z - z[env == 0].mean(0)) @ coef) ** 2
    risks = np.bincount(env, errors) / np.bincount(env)
    return risks[0] + gamma * np.average(risks - risks[0], weights=np.bincount(env) if weights == "cells" else None)


@given(seeds, st.sampled_from([0, 1]))
def test_gamma_0_and_1_are_least_squares(seed, gamma):
    z, y, env = draw(seed)
    rows = (env == 0) | bool(gamma)
    expected = np.linalg.lstsq((z - z[env == 0].mean(0))[rows], (y - y[env == 0].mean())[rows])[0]
    coef, intercept = solve(z, y, env, gamma)
    np.testing.assert_allclose(coef, expected, atol=1e-8)
    assert (z @ coef + intercept)[env == 0].mean() == pytest.approx(y[env == 0].mean())


@given(seeds, st.floats(0, 20), st.sampled_from(["cells", "uniform"]))
def test_the_head_minimises_its_loss(seed, gamma, weights):
    data = draw(seed)
    head, best = regression_of(*data, weights).head(gamma), minimize(loss, np.zeros(3), (*data, gamma, weights))
    np.testing.assert_allclose(head.coef, best.x, atol=1e-3)
    assert head.worst_case()[0] == pytest.approx(best.fun, rel=1e-6)


def test_the_default_is_the_score_alone_or_without_one_the_pooled_regression():
    z, y, env = draw(0)
    assert default_head(z, y, env).coef.tolist() == [0, 0, 1]
    np.testing.assert_allclose(default_head(z * [1, 1, 0], y, env).coef, [*solve(z[:, :2], y, env, 1)[0], 0], atol=1e-9)


@given(seeds, st.floats(0, 40))
def test_errors_between_the_knots_are_near_the_exact_ones(seed, gamma):
    regression = regression_of(*draw(seed))
    between, exact = regression.head().at(gamma), regression.head(gamma)
    np.testing.assert_array_equal(between.coef, exact.coef)
    np.testing.assert_allclose(between.left_out_mse, exact.left_out_mse, rtol=0.15)
    assert between.worst_case()[0] == pytest.approx(exact.worst_case()[0], rel=0.1)


@given(seeds, st.floats(0, 20))
def test_predictions_ignore_affine_maps_of_the_latents(seed, gamma):
    z, y, env = draw(seed)
    rng = np.random.default_rng(seed + 1)
    mapped = z @ np.linalg.qr(rng.normal(size=(3, 3))).Q * [0.01, 1, 50] + rng.normal(size=3)
    (coef, intercept), (mapped_coef, mapped_intercept) = (solve(a, y, env, gamma) for a in (z, mapped))
    np.testing.assert_allclose(z @ coef + intercept, mapped @ mapped_coef + mapped_intercept, atol=1e-5)


@given(seeds)
def test_leaving_out_from_sums_equals_refitting(seed):
    z, y, env = draw(seed)
    coef, intercept = solve(z[env < 3], y[env < 3], env[env < 3], 2)
    residuals = (y - z @ coef - intercept)[env == 3]
    assert regression_of(z, y, env).head(2).left_out_mse[3] == pytest.approx((residuals**2).mean(), rel=1e-6)


def test_the_worst_case_risk_is_the_risk_at_the_extreme_shift():
    adata = sc_cirrl.sim.scm(n_cells=100_000, n_test_cells=300_000, eta=[2, 5], rng=3)
    z, y, env = adata.obsm["X_true"], adata.obs["y"].to_numpy(), adata.obs["env"].cat.codes.to_numpy()
    head = regression_of(z[env < 5], y[env < 5], env[env < 5]).head(5)
    coef, intercept, (risk, holds) = head.coef, head.intercept, head.worst_case()
    weaker, extreme = (((y - z @ coef - intercept)[env == test] ** 2).mean() for test in (5, 6))
    assert holds
    assert weaker < risk == pytest.approx(extreme, rel=0.03)


def test_an_indefinite_problem_is_refused_well_short_of_its_pole():
    head = regression_of(*draw(0, spread=(1, 0.7, 0.7, 0.7))).head(1)
    limit, problem = head.max_gamma, Drig(*head.moments[-1])
    pole = next(g for g in np.arange(1, 50, 0.01) if np.linalg.eigvalsh(problem.moment(g)[:3, :3])[0] < 0)
    assert 1 < limit < 1 + 0.8 * (pole - 1)
    assert not head.worst_case()[1]
    assert np.isfinite(head.at(limit).coef).all()
    assert head.at("auto").gamma <= limit
    with pytest.raises(ValueError, match=f"largest stable value is {limit:g}"):
        head.at(2 * pole)


@pytest.mark.parametrize(("n", "level"), [(9, 0.9), (19, 0.5), (30, 0.8)])
def test_the_conformal_bound_covers_as_claimed(n, level):
    draws = np.random.default_rng(0).lognormal(size=(4000, n + 1))
    covered = np.mean([row[-1] <= conformal_bound(row[:-1], level) for row in draws])
    assert level - 0.02 <= covered <= level + 1 / (n + 1) + 0.02
    assert conformal_bound(draws[0, :8], 0.9) == np.inf


def test_sums_skip_each_responses_own_missing_cells():
    rng = np.random.default_rng(0)
    latents, score, y = rng.normal(size=(3, 200, 3))
    env, y[rng.random(200) < 0.3, 1:] = rng.integers(-1, 4, 200), np.nan
    y[rng.random(200) < 0.7, 2] = np.nan
    sums = list(environment_sums(latents, score, y, env, 4))
    for r in range(3):
        table = np.column_stack([np.ones(200), latents, score[:, r], y[:, r]])[(env == 2) & ~np.isnan(y[:, r])]
        np.testing.assert_allclose(sums[r][2], table.T @ table)


def test_guides_are_pooled_by_their_cells():
    z, y, env = draw(0)
    folds = replace(one_fold_each(4), target=np.array([-1, 0, 0, 1]))
    head = default_head(z, y, env, folds=folds)
    mse = head.left_out_mse
    np.testing.assert_allclose(head.target_mse, [(60 * mse[1] + 90 * mse[2]) / 150, mse[3]])


def test_only_an_explicit_gamma_trains_on_the_responses_own_perturbation():
    z, y, env = draw(0)
    z[:, -1] = 0
    head = default_head(z, y, env, is_own=3)
    np.testing.assert_allclose(head.coef, default_head(z[env < 3], y[env < 3], env[env < 3]).coef)
    np.testing.assert_allclose(head.at(2).coef, solve(z, y, env, 2)[0])
    assert len(head.at(2).target_mse) == 2


def test_a_score_is_kept_only_if_the_latents_miss_something():
    rng, env = np.random.default_rng(0), np.arange(3000) % 6
    z = rng.normal(size=(3000, 2))
    truth = np.column_stack([z[:, 0], z[:, 0] + 0.3 * z[:, 1] ** 2])
    scores, y = truth + 0.1 * rng.normal(size=z.shape), truth + rng.normal(size=z.shape)
    found = [regression_of(np.column_stack([z, scores[:, r]]), y[:, r], env).needs_score() for r in range(2)]
    assert found == [False, True]


def test_only_the_default_follows_a_residual_that_all_perturbations_share():
    rng, env = np.random.default_rng(0), np.arange(6000) % 12
    inputs = rng.normal(size=(6000, 3))
    head = default_head(inputs, inputs[:, -1] + 0.5 * (env > 0) + 0.1 * rng.normal(size=6000), env)
    assert head.intercept == pytest.approx(0.5, abs=0.02)
    assert head.target_mse.mean() == pytest.approx(0.01, rel=0.1)
    assert head.at(1).intercept == pytest.approx(0, abs=0.02)


def test_an_excess_error_is_found_where_it_is_real_and_seldom_by_chance():
    squares = np.random.default_rng(0).normal(size=(200, 2000)) ** 2
    assert np.mean(excess_error(squares) > 0) < 0.03
    assert excess_error(3 * squares).mean() == pytest.approx(2, abs=0.05)
