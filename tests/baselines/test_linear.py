import numpy as np
from helpers import cells_of
from hypothesis import given
from hypothesis import strategies as st
from ivmodels.models.anchor_regression import AnchorRegression
from sklearn.linear_model import Ridge

from sc_cirrl._baselines._methods import anchor_path, ridge_path

seeds = st.integers(0, 10_000)


def draw(seed):
    rng, env = np.random.default_rng(seed), np.repeat(np.arange(4), [120, 60, 90, 40])
    table = (rng.normal(size=(len(env), 4)) + rng.normal(size=(4, 4))[env]) @ (np.eye(4) + np.triu(np.ones((4, 4))))
    return table[:, :3], table[:, 3], env


@given(seeds, st.floats(0.5, 30))
def test_anchor_regression_agrees_with_ivmodels(seed, gamma):
    x, y, env = draw(seed)
    theirs = AnchorRegression(gamma=gamma).fit(x, y, Z=np.eye(4)[env][:, 1:])
    ours = anchor_path(cells_of(x, y, env), [gamma])[:, 0]
    np.testing.assert_allclose(ours, [*theirs.coef_, theirs.intercept_], atol=1e-6)


@given(seeds)
def test_ridge_agrees_with_scikit_learn(seed):
    x, y, env = draw(seed)
    theirs = Ridge(0.1 * len(y) * x.var(0).mean()).fit(x, y)
    ours = ridge_path(cells_of(x, y, env), [0.1])[:, 0]
    np.testing.assert_allclose(ours, [*theirs.coef_, theirs.intercept_], atol=1e-8)
