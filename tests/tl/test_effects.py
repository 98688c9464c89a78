import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_refused, fit
from scipy import stats

from sc_cirrl import get, sim, tl

CONTROL = "non-targeting"


def experiment(n_perturbations, n_null, **sizes):
    """A model of half the perturbations, and the other cells with the true effects of theirs."""
    adata = sim.screen(n_perturbations=n_perturbations, n_null=n_null, **sizes)
    labels = adata.obs["target"].astype(str)
    trained = [f"gene{i}" for i in range(n_perturbations // 2)]
    is_trained = labels.isin(trained) | ((labels == CONTROL) & (np.arange(adata.n_obs) % 2 == 0))
    return fit(adata[is_trained].copy(), n_steps=None), adata[~is_trained].copy(), adata.uns["true_effects"]["fitness"]


def effects(new, reference, n_measured=0, **arguments):
    new = new.copy()
    new.obs["fitness"] = new.obs["fitness"].where(new.obs.groupby("target", observed=True).cumcount() < n_measured)
    tl.predict(new, reference)
    return tl.effects(new, **arguments).set_index("perturbation").sort_index()


def covers(table, truth):
    return truth[table.index].between(table["effect_low"], table["effect_high"])


def mse(estimates, truth):
    return ((estimates - truth[estimates.index]) ** 2).mean()


def differences(adata, values):
    means = adata.obs[values].groupby(adata.obs["target"].astype(str)).mean()
    return (means - means[CONTROL]).drop(CONTROL)


@pytest.fixture(scope="module")
def small():
    return [experiment(40, 10, n_cells=12_000, n_genes=80, rng=seed) for seed in range(3)]


@pytest.fixture(scope="module")
def large():
    return experiment(2000, 400, n_cells=100_000, n_genes=50, density=0.6)


def test_twenty_unseen_perturbations_beat_averaging_and_are_covered(small):
    ratios, covered = [], []
    for reference, new, truth in small:
        table = effects(new, reference).filter(like="gene", axis=0)
        averaged = differences(tl.predict(new, reference, copy=True), "cirrl_pred")
        mediated = table.index[differences(new, "direct_effect")[table.index] == 0]
        ratios.append(mse(table["effect"][mediated], truth) / mse(averaged[mediated], truth))
        covered += list(covers(table, truth))
        assert table[["observed", "explained", "unexplained"]].isna().all(axis=None)
        pd.testing.assert_series_equal(table["effect"], table["predicted"], check_names=False)
    assert stats.gmean(ratios) < 0.7
    assert np.mean(covered) >= 0.8


@pytest.mark.parametrize("n_measured", [0, 10, np.inf])
def test_two_thousand_perturbations_are_covered_with_few_false_discoveries(large, n_measured):
    reference, new, truth = large
    table = effects(new, reference, n_measured)
    hits, is_null = table[table["padj"] < 0.05], table.index.str.startswith("null")
    assert 0.85 < covers(table, truth).mean() < 0.96
    assert len(hits) > 150
    assert (np.sign(hits["effect"]) != np.sign(truth[hits.index])).mean() < 0.1
    assert (table["pvalue"][is_null] < 0.05).mean() < 0.08


def test_more_measured_cells_give_less_error_than_either_source_alone(small):
    errors = pd.DataFrame(
        {"n": n} | {name: mse(table[name], truth) for name in ("effect", "predicted", "observed")}
        for reference, new, truth in small
        for n in (5, 10, 50)
        for table in [effects(new, reference, n)]
    )
    errors = errors.groupby("n").mean()
    assert errors["effect"].is_monotonic_decreasing
    assert (errors["effect"] < 0.9 * errors[["predicted", "observed"]].min(axis=1)).all()


def test_with_every_cell_measured_it_is_welchs_comparison(small):
    reference, new, _ = small[0]
    table, y = effects(new, reference, np.inf), new.obs["fitness"].groupby(new.obs["target"].astype(str))
    np.testing.assert_allclose(table["effect"], differences(new, "fitness"), atol=1e-6)
    np.testing.assert_allclose(table["explained"] + table["unexplained"], table["observed"], atol=1e-6)
    welch = stats.norm.ppf(0.95) * np.hypot(y.sem().drop(CONTROL), y.sem()[CONTROL])
    assert ((table["effect_high"] - table["effect"]) / welch).between(0.97, 1.15).all()
    ranking = tl.rank_perturbations(tl.predict(new, reference, copy=True))
    np.testing.assert_allclose(ranking["effect"], table["unexplained"][ranking.index], atol=1e-6)


@pytest.mark.parametrize("controls_measured", [True, False])
def test_the_level_of_a_new_experiment_is_no_effect(small, controls_measured):
    covered = []
    for reference, new, truth in small:
        moved = new.copy()
        moved.obs["fitness"] = (new.obs["fitness"] + 3).where(controls_measured | (new.obs["target"] != CONTROL))
        table = effects(moved, reference, 20)
        assert abs((table["effect"] - truth).mean()) < 0.2
        covered += list(covers(table, truth))
    assert np.mean(covered) >= 0.8


def test_shallow_controls_in_small_groups_are_neither_hits_nor_unlike_training(small):
    tables, rng = [], np.random.default_rng(0)
    for reference, new, _ in small:
        controls = new[new.obs["target"] == CONTROL].copy()
        controls.X = controls.X.toarray()
        controls.X[:300] = rng.binomial(controls.X[:300].astype(int), 0.4)
        controls.obs["target"] = [f"posing{i // 3}" if i < 300 else CONTROL for i in range(controls.n_obs)]
        tables.append(effects(controls, reference))
    table = pd.concat(tables)
    assert table["unlike_training"].mean() < 0.1
    assert (table["padj"] < 0.05).mean() <= 0.01


def test_a_perturbation_unlike_the_training_ones_gets_a_wider_interval(small):
    reference, new, _ = small[0]
    odd = new.copy()
    odd.X = odd.X.toarray()
    odd.X[(odd.obs["target"] == "null0").to_numpy(), 40:60] += 3
    before, after = (effects(cells, reference).loc["null0"] for cells in (new, odd))
    assert after["effect_high"] - after["effect_low"] > 2 * (before["effect_high"] - before["effect_low"])
    assert (before["unlike_training"], after["unlike_training"]) == (False, True)

    is_shown = new.obs["target"].isin([CONTROL, "null0"])
    usual, far = (tl.predict(cells[is_shown].copy(), reference, copy=True) for cells in (new, odd))
    assert get.shifts(far)["unlike_training"].to_dict() == {CONTROL: False, "null0": True}
    assert get.risk_bound(far) > 1.5 * get.risk_bound(usual)
    width = get.intervals(far).eval("upper - lower").groupby(far.obs["target"], observed=True).mean()
    assert width["null0"] > 1.5 * width[CONTROL]


def test_intervals_hold_in_a_shallower_screen(small):
    covered = []
    for reference, new, truth in small:
        thin = new.copy()
        thin.X.data = np.random.default_rng(0).binomial(thin.X.data.astype(int), 0.15).astype(np.float32)
        covered += list(covers(effects(thin, reference).filter(like="gene", axis=0), truth))
    assert np.mean(covered) >= 0.8


def test_a_training_perturbation_is_predicted_without_its_own_response(counts):
    moved = counts.copy()
    moved.obs["fitness"] += 3 * (moved.obs["target"] == "gene7")
    before, after = (tl.effects(fit(a, n_steps=None)).set_index("perturbation").loc["gene7"] for a in (counts, moved))
    assert after["effect"] - before["effect"] == pytest.approx(3)
    # Its response still enters the unit in which the networks train.
    assert after["predicted"] == pytest.approx(before["predicted"], abs=0.2)


def test_a_perturbation_in_one_batch_is_compared_with_that_batch():
    adata = sim.screen(n_cells=4000, n_genes=60, n_perturbations=10, n_batches=2)
    is_second = adata.obs["batch"] == "batch2"
    adata.obs["fitness"] += 4 * is_second
    adata = adata[is_second | (adata.obs["target"] != "gene0")].copy()
    table = tl.effects(fit(adata, batch_key="batch")).set_index("perturbation")
    own_batch = differences(adata[adata.obs["batch"] == "batch2"], "fitness")["gene0"]
    assert table.loc["gene0", "effect"] == pytest.approx(
        own_batch, abs=0.02
    )  # the controls set a batch's level with a weak prior
    assert table.loc["gene0", "predicted"] == pytest.approx(own_batch, abs=1)


def test_a_subset_gives_the_effects_of_its_own_cells(small):
    reference, new, _ = small[0]
    subset = tl.predict(new, reference, copy=True)[::2].copy()
    anew = tl.effects(tl.predict(subset, reference, copy=True))
    np.testing.assert_allclose(tl.effects(subset)["predicted"], anew["predicted"], atol=0.06)


def test_several_responses_and_a_file(counts, tmp_path):
    table = tl.effects(fit(counts, response=["fitness", "gene3"]))
    assert table["response"].tolist() == ["fitness"] * 12 + ["gene3"] * 12
    assert table.query("targets_response")[["response", "perturbation"]].to_numpy().tolist() == [["gene3", "gene3"]]
    counts.write_h5ad(tmp_path / "fitted.h5ad")
    one = tl.effects(ad.read_h5ad(tmp_path / "fitted.h5ad"), response="gene3")
    pd.testing.assert_frame_equal(one, table[12:].reset_index(drop=True))


@pytest.mark.parametrize("settings", [{"obsm": "X_true"}, {"objective": "paper", "n_latent": 3}])
def test_other_kinds_of_model(counts, settings):
    table = tl.effects(fit(counts, **settings))
    assert table.notna().all(axis=None)


def test_one_training_perturbation_and_a_group_of_one_cell(counts):
    reference = fit(counts[counts.obs["target"].isin([CONTROL, "gene0"])].copy())
    is_first = counts.obs.groupby("target", observed=True).cumcount() == 0
    table = effects(counts[is_first | (counts.obs["target"] != "gene5")], reference)
    assert table.loc["gene5", "n_cells"] == 1
    assert (table["effect_high"] - table["effect_low"]).between(0.3, 30).all()


def test_refusals(fitted):
    is_control = fitted.obs["target"] == CONTROL
    assert_refused(tl.predict(fitted[~is_control], fitted, copy=True), "include 0 .'non-targeting'", tl.effects)
    assert_refused(fitted[is_control].copy(), "all controls", tl.effects)
    assert_refused(tl.predict(ad.AnnData(fitted.X, var=fitted.var), fitted, copy=True), "no labels", tl.effects)
    assert_refused(tl.adapt(fitted, fitted, env_key="target", copy=True), "instead of `adapt`", tl.effects)
    assert_refused(fitted, "Did you mean 'fitness'", tl.effects, response="fitnes")
    assert_refused(fitted, "between 0 and 1", tl.effects, level=90)
    assert_refused(fit(fitted, response=None, n_steps=None), "without a response", tl.effects)


@pytest.fixture(scope="module")
def replicates():
    """One screen in two halves, with a direct effect of `null0` that the genes do not show."""
    adata = sim.screen(n_cells=10_000, n_genes=60, n_perturbations=12, n_null=3)
    adata.obs["fitness"] += 3 * (adata.obs["target"] == "null0")
    return fit(adata[:5000].copy(), n_steps=None), adata[5000:].copy()


def test_a_trained_perturbation_brings_its_own_miss_to_a_new_screen(replicates):
    table, measured = effects(*replicates[::-1]), differences(replicates[1], "fitness")
    assert table.loc["null0", ["effect", "predicted"]].tolist() == pytest.approx([3, 0], abs=0.7)
    assert table.loc["null0", "padj"] < 0.05
    assert mse(table["effect"], measured) < 0.1 * mse(table["predicted"], measured)


def test_a_hits_interval_excludes_zero(large):
    table = effects(large[1], large[0]).query("padj < 0.05")
    assert (table["effect_low"] * table["effect_high"] > 0).all()


@pytest.mark.parametrize("n_measured", [0, np.inf])
def test_contexts_are_estimated_apart_and_compared(n_measured):
    adata = sim.screen(n_cells=10_000, n_genes=60, n_perturbations=12, n_null=3)
    reference, new = fit(adata[:5000].copy(), n_steps=None), adata[5000:].copy()
    new.obs["fitness"] += 3 * (new.obs["target"] == "null0")
    new.obs["line"] = np.resize(["a", "b"], new.n_obs)
    strongest = adata.uns["true_effects"]["fitness"].idxmax()
    in_b, labels = new.obs["line"] == "b", new.obs["target"].astype(str)
    posing = labels.index[in_b & (labels == CONTROL)][:150]
    new.obs["target"] = labels.mask(labels.index.isin(posing), strongest)
    new = new[~(in_b & (labels.isin([strongest, "null1"])))].copy()
    table = effects(new, reference, n_measured, groupby="line")
    assert table.loc[["null1"], "group"].tolist() == ["a"]
    assert table.loc[["null1"], "padj_differs"].isna().all()
    assert table.pivot(columns="group", values="effect").diff(axis=1)["b"].abs().idxmax() == strongest
    assert (table["padj_differs"].drop([strongest, "null1"]) > 0.05).all()
    if n_measured:
        assert table.loc[strongest, "padj_differs"].max() < 0.01
        ranking = tl.rank_perturbations(tl.predict(new, reference, copy=True), groupby="line")
        assert [ranking.loc[line].index[0] for line in "ab"] == ["null0", "null0"]


def test_guides_are_merged_by_target(counts):
    fit(counts, env_key="guide", target_key="target")
    table = tl.effects(counts, by="target").set_index("perturbation")
    np.testing.assert_allclose(table["effect"], differences(counts, "fitness")[table.index], atol=1e-5)


def test_a_response_that_is_constant_in_one_context_has_no_hit_there(counts):
    counts.obs["fitness"] *= counts.obs["batch"] == "batch1"
    table = tl.effects(fit(counts, response="fitness"), groupby="batch").query("group == 'batch2'")
    np.testing.assert_allclose(table[["effect", "effect_low", "effect_high"]], 0, atol=1e-4)
    assert (table["padj"] > 0.5).all()
