from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from helpers import SHARED, needs_shared, relabel
from scipy import sparse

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
        assert 0.02 < (table.filter(like="null", axis=0)["pvalue"] < 0.05).mean() < 0.07
        assert len(hits) > 300
        assert hits.str.startswith("null").mean() < 0.05


def test_the_heat_map_of_2000_draws_the_clearest_and_zooms_in(large):
    ax, table = pl.perturbations(large[0]), get.perturbations(large[0])
    assert "The 300 clearest of 2,000" in ax.get_title()
    assert table.obsp["similarity"].nnz == 300**2
    np.testing.assert_allclose(
        np.sort(ax.images[0].get_array().ravel()), np.sort(table.obsp["similarity"].data), atol=1e-12
    )
    assert np.mean([name.startswith("null") for name in names(ax)]) < 0.1
    assert 20 < len(names(ax)) <= 50
    assert sorted(names(pl.perturbations(large[0], groups=["gene1", "null1"]))) == ["gene1", "null1"]
    with pytest.raises(KeyError, match="absent"):
        pl.perturbations(large[0], groups=["absent"])


@needs_shared
def test_the_interferon_knockouts_form_one_block_through_interferon_genes():
    adata, knockouts = ad.read_h5ad(SHARED / "papalexi2021_thp1.h5ad"), ["IFNGR1", "IFNGR2", "JAK2", "STAT1"]
    tl.fit(adata, env_key="grna_target", depth_key="response_n_umis", batch_key="bio_rep")
    table = get.perturbations(adata)
    assert table.obs.loc[knockouts, "block"].tolist() == ["1"] * 4
    assert table[knockouts].obsp["similarity"].toarray().min() > 0.9
    assert table[["UBE2L6", "JAK2"]].obsp["similarity"][0, 1] < 0.2
    assert np.ptp(np.flatnonzero(np.isin(names(pl.perturbations(adata)), knockouts))) == 3
    change = get.programs(adata) @ table["JAK2"].obsm["shift"][0]
    assert {"PSMB9", "UBE2L6", "STAT1"} <= set(change.nsmallest(5).index)
    assert "UBE2L6↑" in names(pl.programs(adata))[0]


@pytest.fixture
def wide():
    """Cells whose perturbation does nothing, for tests to alter."""
    return sim.screen(n_cells=5000, n_genes=120, n_perturbations=5, n_null=4, density=0.7)


def thin(adata, rows, columns, share):
    adata.X = adata.X.toarray() if sparse.issparse(adata.X) else adata.X
    block = np.ix_(np.asarray(rows), np.broadcast_to(columns, adata.n_vars))
    adata.X[block] = np.random.default_rng(0).binomial(adata.X[block].astype(int), share)


def test_depth_and_a_targets_own_transcript_make_no_hits_or_likenesses(wide):
    genes = wide.to_df().iloc[:, 20:].mean().nlargest(8).index[-2:]
    thin(wide, wide.obs["target"].isin(["null0", "null1"]), True, 0.5)
    for null, gene in zip(["null2", "null3"], genes, strict=True):
        thin(wide, wide.obs["target"] == null, wide.var_names == gene, 0.05)
        relabel(wide, {null: gene})
    tl.fit(wide, env_key="target")
    table = get.perturbations(wide)[["null0", "null1", *genes]]
    assert table.obs["padj"].min() > 0.01
    assert table.obs["block"].isna().all()


def test_shallow_cells_do_not_shape_the_latents_into_a_hit():
    adata = sim.screen(n_cells=7000, n_genes=500, n_perturbations=5, n_null=6, density=0.3, rng=1)
    thin(adata, adata.obs["target"].isin(shallow := ["null0", "null1", "null2"]), True, 0.5)
    tl.fit(adata, env_key="target")
    assert get.perturbations(adata).obs.loc[shallow, "padj"].min() > 0.01


def test_guides_agree_unless_one_does_nothing(wide):
    guide = wide.obs["target"].astype(str) + "_" + np.resize(["a", "b"], wide.n_obs)
    wide.obs["guide"] = guide
    relabel(wide, {"null0": "gene1"})
    tl.fit(wide, env_key="guide", target_key="target")
    guides, targets = get.perturbations(wide).obs, get.perturbations(wide, by="target").obs
    assert guides.loc["null0_a", "target"] == "gene1"
    assert guides.loc["gene0_a", "agreement"] > 0.8
    assert abs(guides.loc["null0_a", "agreement"]) < 0.2
    assert guides.loc["gene0_a", "block"] == guides.loc["gene0_b", "block"]
    assert targets.loc["gene0", "n_cells"] == (wide.obs["target"] == "gene0").sum()
    assert targets["agreement"].isna().all()


def test_contexts_get_rows_of_their_own(wide, tmp_path):
    wide.obs["line"] = np.resize(["a", "b"], wide.n_obs)
    target = wide.obs["target"].astype(str)
    is_a = wide.obs["line"] == "a"
    wide.obs["target"] = target.mask(is_a & (target == "gene4"), None).mask(is_a & (target == "null0"), "gene4")
    tl.fit(wide, env_key="target")
    (table := get.perturbations(wide, groupby="line")).write_h5ad(tmp_path / "table.h5ad")
    assert table.obs.loc["gene4 (b)", "padj"] < 1e-6 < 0.01 < table.obs.loc["gene4 (a)", "padj"]
    assert table.obs.loc["gene1 (a)", ["label", "group"]].tolist() == ["gene1", "a"]
    assert "null0 (a)" not in table.obs_names
    assert table[["gene1 (a)", "gene1 (b)"]].obsp["similarity"][0, 1] > 0.8
    assert pl.programs(wide, groupby="line").has_data()


def test_many_guides_in_a_cell_give_a_row_for_each_target(wide):
    rng, target = np.random.default_rng(0), wide.obs["target"].astype(str)
    inert = ["+".join(f"inert{i}" for i in rng.choice(60, 4, replace=False)) for _ in target]
    wide.obs["guides"] = target + "+" + inert
    tl.fit(wide, env_key="guides", sep="+")
    table = get.perturbations(wide).obs
    assert (table.filter(like="gene", axis=0)["padj"] < 0.01).all()
    assert (table.filter(like="inert", axis=0)["padj"] < 0.05).sum() <= 1
    for plot in (pl.latents, pl.perturbations, pl.programs):
        assert plot(wide).has_data()
    with pytest.raises(ValueError, match="several targets"):
        tl.escapes(wide)


def test_programs_lead_back_to_the_genes(logged):
    tl.fit(logged, env_key="target", transform="none")
    table, programs = get.perturbations(logged), get.programs(logged)
    strongest, means = (
        table.obs["distance"].idxmax(),
        logged.to_df().groupby(logged.obs["target"], observed=True).mean(),
    )
    change = programs @ (table[strongest].X[0] - table["non-targeting"].X[0])
    assert change.corr(means.loc[strongest] - means.loc["non-targeting"]) > 0.85
    assert list(programs) == list(table.var_names)


def test_old_models_have_programs_if_they_kept_the_genes_covariance():
    assert np.isfinite(get.programs(ad.read_h5ad(FORMAT_1.with_name("format_2") / "autoencoder.h5ad"))).all(axis=None)
    with pytest.raises(ValueError, match="Fit it again"):
        get.programs(ad.read_h5ad(FORMAT_1 / "paper.h5ad"))


@pytest.mark.parametrize("plot", [pl.latents, pl.elbow, pl.history, pl.perturbations, pl.programs])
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
