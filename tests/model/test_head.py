import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ivmodels.models.anchor_regression import AnchorRegression
from scipy.optimize import approx_fprime, minimize

import sc_cirrl
from sc_cirrl._baselines import _classical as _baselines
from sc_cirrl._head._calibration import conformal_bound
from sc_cirrl._head._head import Head, moment_sums
from sc_cirrl._latents._recovery._decoder import polynomial_error
from sc_cirrl._utils._types import Cells

seeds = st.integers(0, 10_000)


def draw(seed, spread=(1, 2, 3, 2.5)):
    rng = np.random.default_rng(seed)
    env = np.repeat(np.arange(4), [120, 60, 90, 40])
    table = rng.normal(size=(len(env), 4)) * np.array(spread)[env, None] + rng.normal(size=(4, 4))[env] * (
        spread[1] > 1
    )
    table = table @ (np.eye(4) + np.triu(rng.normal(size=(4, 4)), 1)) + 5
    return table[:, :3], table[:, 3], env


def head_of(z, y, env, weights="cells", shrinkage=0.0):
    sums = moment_sums(z, y, env, env.max() + 1)
    return Head(sums, sums, np.arange(env.max() + 1) - 1, weights, shrinkage)


def loss(coef, z, y, env, gamma, weights):
    errors = (y - y[env == 0].mean() - (z - z[env == 0].mean(0)) @ coef) ** 2
    risks = np.bincount(env, errors) / np.bincount(env)
    return risks[0] + gamma * np.average(risks - risks[0], weights=np.bincount(env) if weights == "cells" else None)


@given(seeds, st.sampled_from([0, 1]))
def test_gamma_0_and_1_are_least_squares(seed, gamma):
    z, y, env = draw(seed)
    rows = (env == 0) | bool(gamma)
    expected = np.linalg.lstsq((z - z[env == 0].mean(0))[rows], (y - y[env == 0].mean())[rows])[0]
    coef, intercept = head_of(z, y, env).solve(gamma)
    np.testing.assert_allclose(coef, expected, atol=1e-8)
    assert (z @ coef + intercept)[env == 0].mean() == pytest.approx(y[env == 0].mean())


@given(seeds, st.floats(0, 20), st.sampled_from(["cells", "uniform"]))
def test_the_head_minimises_its_loss(seed, gamma, weights):
    data = draw(seed)
    head, best = head_of(*data, weights), minimize(loss, np.zeros(3), (*data, gamma, weights))
    np.testing.assert_allclose(head.solve(gamma)[0], best.x, atol=1e-3)
    assert head.worst_case_risk(gamma) == pytest.approx(best.fun, rel=1e-6)


def test_the_shrunken_head_minimises_its_penalised_loss():
    z, y, env = draw(0)
    scale = ((z - z[env == 0].mean(0)) ** 2).mean(0)
    best = minimize(lambda b: loss(b, z, y, env, 4, "cells") + 3 * scale @ (b - [1, 0, 0]) ** 2, np.zeros(3))
    np.testing.assert_allclose(head_of(z, y, env, shrinkage=3).solve(4)[0], best.x, atol=1e-4)


@given(seeds, st.floats(0, 20))
def test_predictions_ignore_affine_maps_of_the_latents(seed, gamma):
    z, y, env = draw(seed)
    rng = np.random.default_rng(seed + 1)
    mapped = z @ np.linalg.qr(rng.normal(size=(3, 3))).Q * [0.01, 1, 50] + rng.normal(size=3)
    (coef, intercept), (mapped_coef, mapped_intercept) = (head_of(a, y, env).solve(gamma) for a in (z, mapped))
    np.testing.assert_allclose(z @ coef + intercept, mapped @ mapped_coef + mapped_intercept, atol=1e-5)


@given(seeds)
def test_leaving_out_by_subtraction_equals_refitting(seed):
    z, y, env = draw(seed)
    coef, intercept = head_of(z[env < 3], y[env < 3], env[env < 3]).solve(2)
    residuals = (y - z @ coef - intercept)[env == 3]
    mse, mean = head_of(z, y, env).left_out(2)
    np.testing.assert_allclose([mse[3], mean[3]], [(residuals**2).mean(), residuals.mean()], atol=1e-8)


def test_the_worst_case_risk_is_the_risk_at_the_extreme_shift():
    adata = sc_cirrl.sim.scm(n_cells=100_000, n_test_cells=300_000, eta=[2, 5], rng=3)
    z, y, env = adata.obsm["X_true"], adata.obs["y"].to_numpy(), adata.obs["env"].cat.codes.to_numpy()
    head = head_of(z[env < 5], y[env < 5], env[env < 5])
    coef, intercept = head.solve(5)
    weaker, extreme = (((y - z @ coef - intercept)[env == test] ** 2).mean() for test in (5, 6))
    assert head.worst_case_holds
    assert weaker < head.worst_case_risk(5) == pytest.approx(extreme, rel=0.03)


def test_an_indefinite_problem_is_refused_well_short_of_its_pole():
    head = head_of(*draw(0, spread=(1, 0.7, 0.7, 0.7)))
    limit = head.problem.max_gamma
    pole = next(g for g in np.arange(1, 50, 0.01) if np.linalg.eigvalsh(head.problem.moment(g)[:3, :3])[0] < 0)
    assert 1 < limit < 1 + 0.8 * (pole - 1)
    assert not head.worst_case_holds
    assert np.isfinite(head.solve(limit)[0]).all()
    assert head.choose_gamma() <= limit
    with pytest.raises(ValueError, match=f"largest stable value is {limit:g}"):
        head.solve(2 * pole)


@given(seeds, st.floats(0.5, 30))
def test_anchor_regression_agrees_with_ivmodels(seed, gamma):
    z, y, env = draw(seed)
    theirs = AnchorRegression(gamma=gamma).fit(z, y, Z=np.eye(4)[env][:, 1:])
    ours = _baselines.anchor_path(Cells(z, y, env, env), [gamma])[:, 0]
    np.testing.assert_allclose(ours, [*theirs.coef_, theirs.intercept_], atol=1e-6)


@given(seeds)
def test_ridge_agrees_with_scikit_learn(seed):
    from sklearn.linear_model import Ridge

    z, y, env = draw(seed)
    theirs = Ridge(0.1 * len(y) * z.var(0).mean()).fit(z, y)
    np.testing.assert_allclose(
        _baselines.ridge_path(Cells(z, y, env, env), [0.1])[:, 0], [*theirs.coef_, theirs.intercept_], atol=1e-8
    )


@pytest.mark.parametrize(("n", "level"), [(9, 0.9), (19, 0.5), (30, 0.8)])
def test_the_conformal_bound_covers_as_claimed(n, level):
    draws = np.random.default_rng(0).lognormal(size=(4000, n + 1))
    covered = np.mean([row[-1] <= conformal_bound(row[:-1], level) for row in draws])
    assert level - 0.02 <= covered <= level + 1 / (n + 1) + 0.02
    assert conformal_bound(draws[0, :8], 0.9) == np.inf


def test_the_polynomial_decoders_gradient():
    rng = np.random.default_rng(0)
    z, x = rng.normal(size=(100, 2)), rng.normal(size=(100, 3))
    numerical = approx_fprime(z.ravel(), lambda flat: polynomial_error(flat.reshape(z.shape), x)[0], 1e-6)
    np.testing.assert_allclose(polynomial_error(z, x)[1].ravel(), numerical, atol=1e-5)
