import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_refused, fit

from sc_cirrl import get, pl, sim, tl

HELD = ["gene1", "gene2", "gene5"]


@pytest.fixture(scope="module")
def panel_once():
    adata = sim.screen(n_cells=3000, n_genes=60, n_perturbations=14, n_proteins=12, density=0.6)
    adata.obsm["protein"].iloc[::2, 0] = np.nan
    adata.obsm["protein"].iloc[:100, 1] = np.nan
    adata.obsm["protein"]["protein2"] *= 1000
    return fit(adata, response="protein", holdout=HELD, n_steps=None)


@pytest.fixture
def panel(panel_once):
    return panel_once.copy()


def test_one_model_holds_them_all(panel):
    assert [name for name in panel.obs if name.startswith("cirrl")] == ["cirrl_env"]
    assert get.predictions(panel).notna().all(axis=None)
    np.testing.assert_allclose(get.predictions(panel, observed=True), panel.obsm["protein"], rtol=1e-6)
    assert get.responses(panel)["beats_mean"].mean() > 0.7


@pytest.mark.parametrize("position", [0, 2])
def test_a_response_does_as_well_as_alone(panel, position):
    name = get.predictions(panel).columns[position]
    together = get.errors(panel, response=name).loc[HELD, "mse"].mean()
    alone = fit(panel, response=f"protein:protein{position}", holdout=HELD, n_steps=None)
    assert together < 1.07 * get.errors(alone).loc[HELD, "mse"].mean()
    assert "cirrl_pred" not in alone.obsm


@pytest.mark.parametrize("table", [get.errors, get.intervals, get.shifts, get.gene_effects, get.gamma_path])
def test_a_table_covers_all_responses_or_the_one_named(panel, table):
    names = get.predictions(panel).columns
    everything = table(panel)
    assert everything.index.unique("response").tolist() == names.tolist()
    pd.testing.assert_frame_equal(everything.loc[names[3]], table(panel, response=names[3]), check_index_type=False)


def test_each_keeps_its_own_gamma(panel):
    before = get.predictions(panel)
    tl.set_gamma(panel, 0, response=before.columns[4])
    is_changed = (get.predictions(panel) - before).abs().max() > 1e-6 * before.std()
    assert np.flatnonzero(is_changed).tolist() == [4]
    assert get.responses(panel)["gamma"].iloc[4] == 0


def test_they_are_predicted_from_a_saved_model(panel, tmp_path):
    get.model(panel).write_h5ad(tmp_path / "model.h5ad")
    new = tl.predict(ad.AnnData(panel.X, var=panel.var), ad.read_h5ad(tmp_path / "model.h5ad"), copy=True)
    np.testing.assert_allclose(get.predictions(new), get.predictions(panel), rtol=1e-4, atol=1e-4)


def test_what_needs_one_response_asks_for_it(panel):
    for call in (get.risk_bound, pl.ood_mse, pl.gamma_path, pl.gene_effects):
        assert_refused(panel, "Choose one with `response=`", call)
        assert call(panel, response=get.predictions(panel).columns[0])


def test_a_response_that_cannot_be_learnt_is_named(counts):
    counts.obs["flat"] = 1.0
    assert_refused(counts, "'flat' is constant", response=["fitness", "flat"])
    counts.obs["score"] = counts.obs["score"].where(counts.obs["target"] != "non-targeting")
    assert_refused(counts, "'score' is measured in fewer than 10 control", response=["fitness", "score"])


def test_a_comparison_of_many_has_a_short_verdict(panel):
    table = tl.compare(
        panel, env_key="target", response="protein", holdout=HELD, simple_baselines=False, baselines="ridge"
    )
    assert get.summary(table).index.names == ["response", "method"]
    assert get.verdict(table).startswith("12 responses.")
