import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, assert_refused, assert_same_model, fit, relabel
from scipy import stats
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression

from sc_cirrl import get, sim, tl
from sc_cirrl.tl import _compare


def test_each_perturbation_is_scored_once_by_a_fit_that_held_it_out(comparison, counts):
    ours = comparison.query("method == 'cirrl' and gamma.isna()").set_index("perturbation")
    assert sorted(ours.index) == sorted(f"gene{i}" for i in range(12))
    fold = ours.index[ours["fold"] == 0]
    np.testing.assert_allclose(
        ours.loc[fold, "mse"], get.errors(fit(counts, holdout=fold, n_steps=None)).loc[fold, "mse"]
    )


def test_the_controls_mean_by_hand(comparison, counts):
    y, labels = counts.obs["fitness"], counts.obs["target"]
    expected = ((y - y[labels == "non-targeting"].mean()) ** 2).groupby(labels, observed=True).mean()
    found = comparison.query("method == 'control_mean'").set_index("perturbation")["mse"]
    np.testing.assert_allclose(found, expected[found.index])


def test_the_summary_is_a_paired_t_interval(comparison):
    mse = comparison[comparison["gamma"].isna()].pivot(index="perturbation", columns="method", values="mse")
    row = get.summary(comparison).loc["ridge"]
    interval = stats.ttest_rel(mse["ridge"], mse["cirrl"]).confidence_interval()
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(tuple(interval))
    assert row["worst_fifth_mse"] == pytest.approx(np.sort(mse["ridge"])[-2:].mean())
    assert "mean is not beaten" not in get.verdict(comparison)


def test_an_unpredictable_response_is_called_so(counts, caplog):
    counts.obs["fitness"] = np.random.default_rng(1).normal(size=counts.n_obs)
    fit(counts, n_steps=None)
    assert "The mean is not beaten" in caplog.text
    table = tl.cross_validate(counts, env_key="target", response="fitness", n_folds=2)
    assert "The mean is not beaten" in get.verdict(table)
    summary = get.summary(table)["mean_mse"]
    assert summary["cirrl"] < 1.05 * summary["perturbed_mean"]


def test_a_combination_is_never_scored_with_one_of_its_targets_in_training(counts, monkeypatch):
    relabel(counts, {"gene9": "gene0+gene1", "gene10": "gene2+gene0", "gene11": "gene3+gene1"})
    splits, score = [], _compare.score_split

    def spy(contest, is_held, is_scored):
        targets = [frozenset(np.flatnonzero(row)) for row in contest.problem.labels.carries.toarray()]
        splits.append((targets, is_held, is_scored))
        return score(contest, is_held, is_scored)

    monkeypatch.setattr(_compare, "score_split", spy)
    table = tl.cross_validate(counts, **QUICK, sep="+", n_folds=3, simple_baselines=False)
    assert (table.query("method == 'cirrl'")["perturbation"].value_counts() == 1).sum() == 12
    for targets, is_held, is_scored in splits:
        trained = set().union(*(targets[env] for env in np.flatnonzero(~is_held)))
        assert all(targets[env].isdisjoint(trained) for env in np.flatnonzero(is_scored))


def test_effects_are_scored_against_the_controls(comparison, counts):
    means = counts.obs.groupby("target", observed=True)["fitness"].mean()
    rows = comparison.query("method == 'control_mean'").set_index("perturbation")
    np.testing.assert_allclose(rows["observed_effect"], (means - means["non-targeting"])[rows.index])
    np.testing.assert_allclose(rows["effect"], 0, atol=1e-9)
    summary = get.summary(comparison)
    assert summary.loc["control_mean", "effect_mse"] == pytest.approx((rows["observed_effect"] ** 2).mean())


def test_no_method_is_under_the_noise_floor(comparison):
    mse = comparison[comparison["gamma"].isna()].pivot(index="perturbation", columns="method", values="mse")
    assert (mse.idxmin(axis=1) == "noise_floor").all()


def test_guides_count_once_in_the_summary(comparison):
    guides = pd.concat(comparison.assign(perturbation=comparison["perturbation"] + guide) for guide in "abc")
    pd.testing.assert_frame_equal(get.summary(guides), get.summary(comparison))


def test_a_far_better_baseline_is_called_so():
    table = pd.DataFrame({"response": "y", "perturbation": "p", "gamma": np.nan, "method": ["cirrl", "ridge"]})
    assert "Not clearly better: ridge (0.1 times the error)" in get.verdict(table.assign(mse=[1, 0.1]))


class Broken(DummyRegressor):
    def predict(self, x):
        return np.full(len(x), np.nan)


def test_a_baseline_that_fails_stays_in_the_table(counts):
    table = tl.compare(counts, **QUICK, holdout=["gene1", "gene2"], baselines=Broken(), simple_baselines=False)
    assert get.summary(table).loc["Broken", "verdict"] == "failed"
    assert "Failed: Broken" in get.verdict(table)


def test_a_comparison_can_keep_its_fit(counts, fitted):
    tl.compare(counts, env_key="target", response="fitness", holdout=["gene1", "gene2"], key_added="cirrl")
    assert_same_model(counts, fitted)


def test_any_regressor_can_join(counts):
    table = tl.cross_validate(
        counts,
        **QUICK,
        n_folds=2,
        baselines=[LinearRegression(), {"zero": DummyRegressor(strategy="constant", constant=0)}],
    )
    zero = table.query("method == 'zero'").set_index("perturbation")["mse"]
    np.testing.assert_allclose(
        zero, (counts.obs["fitness"] ** 2).groupby(counts.obs["target"], observed=True).mean()[zero.index]
    )
    assert "LinearRegression" in set(table["method"])


def test_the_papers_baselines_on_its_simulation():
    methods = ["erm", "irm", "linear_drig", "anchor", "oracle"]
    table = tl.compare(
        sim.scm(n_cells=600, rng=1), env_key="env", response="y", holdout="test", gamma=10, baselines=methods
    )
    mse = table.set_index("method")["mse"]
    assert mse["cirrl"] == pytest.approx(mse["oracle"], rel=0.01)
    assert mse["cirrl"] < mse["erm"] < mse["control_mean"]
    assert mse["irm"] != mse["erm"]
    assert set(methods) < set(mse.index)


def test_refusals(counts):
    assert_refused(counts, "Did you mean 'ridge'", tl.cross_validate, **QUICK, baselines="rige")
    assert_refused(counts, "n_folds", tl.cross_validate, **QUICK, n_folds=1)
    assert_refused(
        counts[counts.obs["target"].isin(["gene0", "non-targeting"])].copy(), "at least 2", tl.cross_validate, **QUICK
    )
    with pytest.raises(TypeError, match="Did you mean 'batch_key'"):
        tl.cross_validate(counts, **QUICK, batchkey="batch")
