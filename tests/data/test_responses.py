import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_refused, assert_same_predictions, fit
from reading import opened, prepared, read

from sc_cirrl import get, tl


@pytest.mark.parametrize("name", ["CD86", "protein:CD86", "X_scores:1"])
def test_obsm_columns(counts, name):
    counts.obsm["protein"] = counts.obs[["score", "fitness"]].set_axis(["CD3", "CD86"], axis=1)
    counts.obsm["X_scores"] = counts.obsm["protein"].to_numpy()
    np.testing.assert_allclose(prepared(counts, response=name).sample.y[:, 0], counts.obs["fitness"], rtol=1e-6)


def test_an_obsm_entry_means_all_its_columns(counts):
    counts.obsm["protein"] = counts.obs[["score", "fitness"]].set_axis(["CD3", "gene7"], axis=1)
    data = prepared(counts, response=["protein", "CD3", "var:gene7"])
    assert data.preprocessor.responses == ["CD3", "gene7", "var:gene7"]
    np.testing.assert_array_equal(data.sample.y[:, :2], counts.obsm["protein"])
    np.testing.assert_array_equal(read(opened(counts, data), "y"), data.sample.y)


def test_protein_counts_are_logged_and_obs_never_is(counts):
    counts.obs["whole"] = np.random.default_rng(0).poisson(np.exp(3 + counts.obs["fitness"] / 2))
    counts.obsm["protein"] = counts.obs[["whole"]].set_axis(["CD3"], axis=1)
    data, whole = prepared(counts, response=["CD3", "whole"]), counts.obs["whole"]
    np.testing.assert_array_equal(data.sample.y.T, [np.log1p(whole), whole])
    np.testing.assert_array_equal(prepared(counts, response="CD3", transform="none").sample.y[:, 0], whole)
    counts.obsm["protein"] = np.log1p(counts.obsm["protein"])
    assert_refused(counts, "raw counts of 'CD3'", opened, data=data)


def test_a_response_inside_the_embedding_is_no_predictor(counts):
    counts.obsm["protein"] = counts.obs[["score", "fitness", "depth"]].set_axis(["CD3", "CD86", "CD4"], axis=1)
    assert list(prepared(counts, response="CD86", obsm="protein").preprocessor.genes) == ["CD3", "CD4"]


def test_a_gene_can_be_predicted_from_an_embedding(counts):
    data = prepared(counts, response="gene20", obsm="X_true")
    np.testing.assert_array_equal(data.sample.y, prepared(counts, response="gene20").sample.y)
    np.testing.assert_array_equal(read(opened(counts, data), "y"), data.sample.y)
    assert np.isnan(read(opened(ad.AnnData(obs=counts.obs[[]], obsm=counts.obsm), data), "y")).all()


def test_a_protein_in_another_modality(counts, mudata):
    protein = ad.AnnData(counts.obs[["fitness"]].astype(np.float32).set_axis(["CD86"], axis=1).iloc[:99:-1])
    mdata = mudata.MuData({"adt": protein, "gene": ad.AnnData(counts.X, obs=counts.obs[[]], var=counts.var[[]])})
    mdata.obs["target"] = counts.obs["target"]
    observed = fit(mdata, response="adt")["gene"].obs["cirrl_observed"]
    np.testing.assert_allclose(observed, counts.obs["fitness"].mask(np.arange(1500) < 100), rtol=1e-6)
    assert_same_predictions(tl.predict(counts, mdata, copy=True), mdata["gene"])


def test_several_responses_never_predict_each_other(counts):
    data = prepared(counts, response=["gene20", "fitness", "gene21"])
    assert not {"gene20", "gene21"} & set(data.preprocessor.predictors.names)
    new = opened(counts[:, counts.var_names != "gene20"], data)
    np.testing.assert_array_equal(read(new, "x"), data.sample.x)
    np.testing.assert_allclose(read(new, "y"), data.sample.y * [np.nan, 1, 1], atol=0.15)  # the depth lacks gene20


def test_ambiguous_responses(counts):
    counts.var["symbol"] = ["TP53", "TP53", *counts.var_names[2:]]
    assert_refused(counts, "'var:gene0', 'var:gene1'", prepared, response="TP53", gene_symbols="symbol")
    counts.obs["gene20"] = counts.obs["fitness"]
    assert_refused(counts, "'var:gene20', 'obs:gene20'", prepared, response="gene20")
    np.testing.assert_array_equal(prepared(counts, response="obs:gene20").sample.y[:, 0], counts.obs["fitness"])


def test_unusable_responses(counts):
    counts.obs["flat"], counts.obs["huge"], counts.obs["absent"] = 0.1, np.inf, np.nan
    assert_refused(counts, "'flat' is constant", response=["fitness", "flat"])
    assert_refused(counts, "'absent'", response="absent")
    assert_refused(counts, "infinite", response="huge")
    assert_refused(counts, "must be numeric", response="batch")


@pytest.mark.parametrize(("value", "n_cells"), [(-999, 1), (-999, 100), (-999, 900), (1e6, 3)])
def test_wild_responses_are_refused_by_cell(counts, value, n_cells):
    counts.obs.loc[counts.obs_names[7 : 7 + n_cells], "fitness"] = value
    assert_refused(counts, "in the cells 'cell7'", prepared, max_cells=300)


def test_long_tails_and_strong_perturbations_are_not_wild(counts):
    rng = np.random.default_rng(0)
    tails = {f"tail{i}": np.exp(1.5 * rng.normal(size=1500)) for i in range(20)}
    strong = counts.obs["fitness"] + 500 * (counts.obs["target"] == "gene3")
    counts.obs = counts.obs.assign(**tails, strong=strong, rare=(rng.random(1500) < 0.01) * rng.gamma(2, size=1500))
    assert prepared(counts, response=[*tails, "strong", "rare"]).sample.y.shape == (1500, 22)


@pytest.mark.parametrize("response", ["fitness", "gene20"])
def test_cells_with_a_response_are_sampled_first_and_the_rest_predicted(logged, response):
    logged.obs["fitness"] = logged.obs["fitness"].where(np.arange(1500) % 2 == 0)
    logged.X[1::2, 20] = np.nan if response == "gene20" else 0
    assert not np.isnan(prepared(logged, response=response, max_cells=400).sample.y).any()
    assert fit(logged, response=response).obs["cirrl_pred"].notna().all()
    assert get.errors(logged)["n_cells"].sum() == 750


def test_a_code_is_refused_in_held_out_cells_and_among_counts(counts):
    counts.obsm["adt"] = pd.DataFrame({"CD3": np.random.default_rng(0).geometric(0.001, 1500)}, counts.obs_names)
    counts.obsm["adt"].loc[counts.obs["target"] == "gene1", "CD3"] = -999
    assert_refused(counts, "'CD3' is -999", prepared, response="CD3", holdout=["gene1"])


def test_a_rare_second_mode_is_data(counts):
    rng = np.random.default_rng(0)
    counts.obs["gfp"] = np.where(rng.random(1500) < 0.03, rng.lognormal(9, 0.3, 1500), rng.normal(100, 30, 1500))
    counts.obs["dose"], counts.obs["infected"] = rng.choice([0, 0.1, 1, 10, 100], 1500), np.arange(1500) < 2
    data = prepared(counts, response=["gfp", "dose", "infected"])
    for y in (data.sample.y, read(opened(counts, data), "y")):
        np.testing.assert_array_equal(y, counts.obs[["gfp", "dose", "infected"]].astype(float))


@pytest.mark.parametrize("depth_key", [None, "depth"])
def test_a_response_is_the_same_whichever_others_are_listed(counts, depth_key):
    alone = prepared(counts, response="gene20", depth_key=depth_key).sample.y
    together = prepared(counts, response=["gene20", *counts.var_names[:15]], depth_key=depth_key).sample.y
    np.testing.assert_allclose(together[:, :1], alone, rtol=1e-6)


@pytest.mark.parametrize("n_antibodies", [4, 7])
def test_a_panel_tells_each_cells_background_and_which_have_no_counts(counts, n_antibodies):
    panel = np.random.default_rng(0).poisson(30, (1500, n_antibodies)) * (np.arange(1500) % 10 > 0)[:, None]
    table = pd.DataFrame(panel, counts.obs_names).add_prefix("CD")
    counts.obsm["adt"] = table.assign(alive=(counts.obs["fitness"] > 0).astype(int), note="text")
    data = prepared(counts, response=["CD1", "alive"])
    for source in (data, opened(counts, data)):
        y, background = read(source, "y"), read(source, "background")
        np.testing.assert_allclose(y.T, [np.log1p(table["CD1"].where(panel.any(axis=1))), counts.obsm["adt"]["alive"]])
        np.testing.assert_allclose(background[:, 0], np.log1p(table.drop(columns="CD1")).median(axis=1), rtol=1e-6)
        assert not background[:, 1].any()
