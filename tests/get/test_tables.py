import numpy as np
import pandas as pd
import pytest
from helpers import assert_refused, fit

from sc_cirrl import get, sim, tl
from sc_cirrl._pipeline._comparing import Compared
from sc_cirrl._store import read_result


@pytest.fixture(scope="module")
def large():
    adata = sim.screen(n_cells=20_000, n_genes=80, n_perturbations=200, density=0.6)
    return fit(adata, response="score", holdout=[f"gene{i}" for i in range(0, 200, 2)], n_steps=None, depth_key="depth")


def test_errors_describe_the_cells_that_are_left(fitted):
    part = fitted[(np.arange(fitted.n_obs) % 3 == 0) & (fitted.obs["target"] != "gene0")]
    error = part.obs["cirrl_pred"] - part.obs["fitness"]
    expected = pd.DataFrame({"mse": error**2, "bias": error}).groupby(part.obs["target"].astype(str)).mean()
    errors = get.errors(part)
    np.testing.assert_allclose(errors.loc[expected.index, ["mse", "bias"]], expected)
    assert "gene0" not in errors.index
    assert errors["n_cells"].sum() == part.n_obs
    assert get.risk_bound(get.model(part)) == get.risk_bound(get.model(fitted))


def test_error_intervals_cover_the_true_risk(large):
    noisy = large.copy()
    noisy.obs["cirrl_pred"] = noisy.obs["score"] + np.random.default_rng(0).normal(size=large.n_obs)
    errors = get.errors(noisy, level=0.9)
    assert 0.85 < ((errors["mse_low"] < 1) & (errors["mse_high"] > 1)).mean() < 0.97


def test_the_risk_bound_covers_new_perturbations(large):
    mse = get.errors(large).query("split == 'holdout'")["mse"]
    for level in (0.5, 0.9):
        assert level - 0.1 < (mse <= get.risk_bound(large, level=level)).mean() < level + 0.2


def test_prediction_intervals_cover_new_cells(large):
    held = large[large.obs["target"].isin(large.uns["cirrl"]["params"]["holdout"])]
    for level in (0.5, 0.9):
        table = get.intervals(held, level=level)
        assert held.obs["score"].between(table["lower"], table["upper"]).mean() == pytest.approx(level, abs=0.03)


def test_gene_effects_find_the_true_weights(large):
    effects, weights = get.gene_effects(large, gammas=[0, 1]), large.var["score_weight"]
    depth = large.obs["depth"].to_numpy()[:, None]
    spread = np.log1p(large.X.toarray() * np.median(depth) / depth).std(0)
    # The most abundant gene is in the score's depth and not in the model's, which makes up for that through it.
    weights, spread = weights[1:], spread[1:]
    assert set(effects.index[:4]) == set((weights * spread).abs().nlargest(4).index)
    np.testing.assert_allclose(effects.loc[weights.index, "gamma_1"], weights * spread, atol=0.06)
    # The default leans a little less on any one gene, which a perturbation may hit.
    np.testing.assert_allclose(effects.loc[weights.index, "effect"], weights * spread, atol=0.1)


def test_the_covering_gamma_follows_the_true_strength():
    adata = sim.scm(eta=[0, 3, 12], n_cells=5000, n_test_cells=5000)
    adata.obs.loc[adata.obs["split"] == "test", "y"] = np.nan
    tl.fit(adata, env_key="env", response="y")
    found = get.shifts(adata).loc[["test_0", "test_3", "test_12"], "covering_gamma"]
    np.testing.assert_allclose(found, [0, 3, 12], rtol=0.15, atol=0.1)


def test_the_gamma_path_equals_setting_gamma(fitted):
    path = get.gamma_path(fitted, gammas=[0]).set_index("perturbation")["mse"]
    tl.set_gamma(fitted, 0)
    errors = get.errors(fitted).loc[path.index]
    np.testing.assert_allclose(path, errors["left_out_mse"].fillna(errors["mse"]), rtol=1e-6)


def test_guides_of_one_target_count_once_in_the_bound(counts):
    fit(counts, env_key="guide", target_key="target", holdout=[f"gene{i}" for i in range(4)])
    assert get.responses(counts).loc["fitness", "n_targets"] == 8
    assert get.risk_bound(counts, level=0.9) == np.inf


def test_measured_controls_widen_the_bounds_in_a_screen_that_differs(fitted, counts):
    assert not tl.predict(counts, fitted, copy=True).obsm["cirrl_added_variance"].any()
    truth = counts.obs["fitness"] + 4
    counts.obs["fitness"] = truth.where(counts.obs["target"] == "non-targeting")
    tl.predict(counts, fitted)
    table = get.intervals(counts)
    assert truth.between(table["lower"], table["upper"]).mean() > 0.88
    assert 1 < get.risk_bound(counts) / ((truth - table["pred"]) ** 2).mean() < 1.5


def test_the_worst_case_is_shown_only_where_its_condition_holds(fitted):
    assert not fitted.uns["cirrl"]["worst_case_holds"]
    assert np.isnan(get.responses(fitted).loc["fitness", "worst_case_risk"])
    tl.fit(adata := sim.scm(eta=5, n_test_cells=20_000), env_key="env", response="y", holdout="test", gamma=5)
    mse = get.errors(adata).loc["test", "mse"]
    assert get.responses(adata).loc["y", "worst_case_risk"] == pytest.approx(mse, rel=0.1)


def test_predicting_the_training_cells_keeps_them_left_out(fitted):
    result, again = read_result(fitted, None), read_result(tl.predict(fitted, fitted, copy=True), None)
    blind, blind_again = (Compared.of(cells, 10).blind(result.model.heads) for cells in (result, again))
    np.testing.assert_allclose(blind_again, blind, atol=1e-4)
    left_out = result.left_out_score[:, 0] + result.model.heads[0].intercept_by_fit[result.fold]
    mse = (
        pd.Series((left_out - result.observed[:, 0]) ** 2).groupby(result.env.astype(str)).mean().drop("non-targeting")
    )
    errors = get.errors(fitted).loc[mse.index]
    np.testing.assert_allclose(mse, errors["left_out_mse"].fillna(errors["mse"]), rtol=1e-5)


def test_missing_pieces_are_named(counts, fitted):
    assert_refused(counts, "no model here", get.errors)
    assert_refused(fitted, "between 0 and 1", get.risk_bound, level=90)
    assert_refused(get.model(fitted), "no predictions", get.errors)
    del counts.obs["fitness"]
    assert_refused(tl.predict(counts, fitted, copy=True), "no value of 'fitness'", get.errors)
