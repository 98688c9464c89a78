import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_refused, assert_same_model, assert_same_predictions, fit

from sc_cirrl import get, tl


@pytest.mark.parametrize("name", ["CD86", "protein:CD86", "X_scores:1"])
def test_obsm_columns(counts, name):
    counts.obsm["protein"] = counts.obs[["score", "fitness"]].set_axis(["CD3", "CD86"], axis=1)
    counts.obsm["X_scores"] = counts.obsm["protein"].to_numpy()
    np.testing.assert_allclose(fit(counts, response=name).obs["cirrl_observed"], counts.obs["fitness"], rtol=1e-6)


def test_a_response_inside_the_embedding_is_no_predictor(counts):
    counts.obsm["protein"] = counts.obs[["score", "fitness", "depth"]].set_axis(["CD3", "CD86", "CD4"], axis=1)
    assert set(get.gene_effects(fit(counts, response="CD86", obsm="protein")).index) == {"CD3", "CD4"}


def test_a_protein_in_another_modality(counts, mudata):
    counts.obs["fitness"] = counts.obs["fitness"].astype(np.float32)
    protein = ad.AnnData(counts.obs[["fitness"]].set_axis(["CD86"], axis=1).iloc[:99:-1])
    rna = ad.AnnData(counts.X, obs=counts.obs[[]], var=counts.var[[]])
    mdata = mudata.MuData({"adt": protein, "rna": rna})
    mdata.obs["target"] = counts.obs["target"]
    fit(mdata, response="adt:CD86")
    assert_same_model(mdata["rna"], fit(counts[100:].copy()))
    assert get.errors(mdata)["n_cells"].sum() == 1400
    assert_same_predictions(tl.predict(counts, mdata, copy=True), mdata["rna"])


def test_several_responses_get_their_own_keys_and_never_predict_each_other(counts):
    fit(counts, response=["gene20", "gene21", "fitness"])
    new = tl.predict(ad.AnnData(counts.X, var=counts.var)[:, np.r_[:20, 22:60]].copy(), counts, copy=True)
    for key in ("cirrl_gene20", "cirrl_gene21", "cirrl_fitness"):
        np.testing.assert_allclose(new.obs[f"{key}_pred"], counts.obs[f"{key}_pred"], atol=1e-5)
        assert isinstance(get.errors(counts, key=key), pd.DataFrame)
    assert_refused(counts, "Choose a model with `key=`", get.errors)


def test_one_bad_response_leaves_nothing_behind(counts):
    counts.obs["flat"] = 1.0
    assert_refused(counts, "constant", response=["fitness", "flat"])
