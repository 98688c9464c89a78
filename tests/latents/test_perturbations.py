from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from helpers import SHARED, needs_shared

from sc_cirrl import get, pl, sim, tl

FORMAT_1 = Path(__file__).parents[1] / "store" / "format_1"


def names(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def fitted_and_new(**setting):
    adata = sim.screen(**setting)
    train, new = adata[::2].copy(), adata[1::2].copy()
    tl.fit(train, env_key="target", min_cells=3, n_latent=16)
    tl.predict(new, train)
    return train, new


@pytest.fixture(scope="module")
def large():
    return fitted_and_new(n_cells=80_000, n_genes=100, n_perturbations=1000, n_null=1000)


def test_the_table_describes_the_cells_that_are_present(fitted):
    some = fitted[fitted.obs["target"] != "gene0"][::2]
    table, by_target = get.perturbations(some), some.obs["target"].astype(str)
    assert set(table.obs_names) == set(by_target)
    for label, split in {"gene1": "holdout", "gene3": "train", "non-targeting": "control"}.items():
        z = some.obsm["X_cirrl"][by_target == label]
        assert table.obs.loc[label, ["n_cells", "split"]].tolist() == [len(z), split]
        np.testing.assert_allclose(table[label].X[0], z.mean(0), atol=1e-5)
        np.testing.assert_allclose(table[label].obsm["covariance"][0], np.cov(z.T), atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_scanpy_clusters_and_anndata_writes_the_table(fitted, tmp_path):
    sc.pp.neighbors(table := get.perturbations(fitted), n_neighbors=4, use_rep="X", method="gauss")
    table.write_h5ad(tmp_path / "table.h5ad")
    assert ad.read_h5ad(tmp_path / "table.h5ad").obsp["distances"].shape == (13, 13)


def test_without_controls_there_is_no_distance(fitted):
    some = fitted[fitted.obs["target"] != "non-targeting"]
    assert get.perturbations(some).obs[["distance", "padj"]].isna().all(axis=None)
    assert "their average" in pl.perturbations(some).get_title()
    assert pl.latents(some).has_data()


def test_control_guides_are_not_hits_among_20_perturbations():
    # Few cells and many genes, where latents fitted to every label would make hits of them all.
    runs = [fitted_and_new(n_cells=2000, n_genes=300, n_perturbations=5, n_null=15, rng=seed) for seed in range(8)]
    for screens in zip(*runs, strict=True):
        tables = ad.concat([get.perturbations(adata) for adata in screens], index_unique="-").obs
        assert (tables.filter(like="null", axis=0)["pvalue"] < 0.05).mean() < 0.1
        assert (tables.filter(like="gene", axis=0)["padj"] < 0.05).mean() > 0.7


def test_control_guides_that_each_lie_in_one_batch_are_not_hits():
    pvalues = []
    for seed in range(4):
        adata = sim.screen(n_cells=2000, n_genes=300, n_perturbations=5, n_null=15, rng=seed)
        target = adata.obs["target"]
        adata.obs["plate"] = np.where(target == "non-targeting", np.arange(adata.n_obs), target.cat.codes) % 10
        tl.fit(adata, env_key="target", batch_key="plate")
        pvalues += list(get.perturbations(adata).obs.filter(like="null", axis=0)["pvalue"])
    assert np.mean(np.less(pvalues, 0.05)) < 0.12


def test_control_guides_are_not_hits_among_2000_perturbations(large):
    for adata in large:
        table = get.perturbations(adata).obs
        hits = table.index[table["padj"] < 0.05]
        assert 0.03 < (table.filter(like="null", axis=0)["pvalue"] < 0.05).mean() < 0.07
        assert len(hits) > 300
        assert hits.str.startswith("null").mean() < 0.05


def test_the_heat_map_of_2000_names_a_few_and_zooms_in(large):
    ax = pl.perturbations(large[0])
    assert ax.images[0].get_array().shape == (2000, 2000)
    assert 20 < len(names(ax)) <= 50
    assert sorted(names(pl.perturbations(large[0], groups=["gene1", "null1"]))) == ["gene1", "null1"]
    with pytest.raises(KeyError, match="absent"):
        pl.perturbations(large[0], groups=["absent"])


@needs_shared
def test_the_interferon_knockouts_form_one_block():
    adata = ad.read_h5ad(SHARED / "papalexi2021_thp1.h5ad")
    tl.fit(adata, env_key="grna_target", depth_key="response_n_umis", batch_key="bio_rep")
    ax = pl.perturbations(adata)
    block = np.flatnonzero(np.isin(names(ax), ["IFNGR1", "IFNGR2", "JAK2", "STAT1"]))
    assert np.ptp(block) == 3
    assert ax.images[0].get_array()[np.ix_(block, block)].min() > 0.9


@pytest.mark.parametrize("plot", [pl.latents, pl.elbow, pl.history, pl.perturbations])
def test_plots_need_no_response_and_no_second_latent(counts, plot):
    tl.fit(counts, env_key="target", n_latent=1)
    assert plot(counts).has_data()


@pytest.mark.parametrize("plot", [pl.latents, pl.elbow, pl.history, pl.perturbations])
@pytest.mark.parametrize("recipe", ["ensemble", "paper", "recovered", "batches"])
def test_plots_draw_models_of_format_1(recipe, plot):
    assert plot(ad.read_h5ad(FORMAT_1 / f"{recipe}.h5ad")).has_data()


def test_the_history_plot_has_both_stages(fitted):
    curves = {line.get_label().partition("\n")[0]: line.get_ydata() for line in pl.history(fitted).lines}
    prior = fitted.uns["cirrl"]["history"]["prior"]
    np.testing.assert_allclose(curves["L_G"], prior / prior.iloc[0])
    assert {"L_DPA", "response MSE / variance"} < curves.keys()
