"""The long table, the plots, and saving."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

from sc_cirrl import get, pl, sim, tl

ODD = r"$\alpha/β (1)"


@pytest.fixture(scope="module")
def result():
    adata = sim.screen(n_cells=3000, n_genes=80, n_perturbations=6, n_null=2, n_batches=2, density=0.6)
    adata.obs["target"] = adata.obs["target"].cat.rename_categories({"gene5": ODD})
    adata.var["name"], adata.var_names = adata.var_names, [f"ENSG{i:011}" for i in range(adata.n_vars)]
    tl.fit(adata, env_key="target", gene_symbols="name", batch_key="batch")
    return tl.fold_changes(adata, groupby="batch")


def test_the_long_table_has_every_pair_with_its_values(result):
    table = get.fold_changes(result)
    rows = table["perturbation"].astype(str) + " (" + table["group"].astype(str) + ")"
    pairs = result.obs_names.get_indexer(rows), result.var_names.get_indexer(table["gene"])
    assert len(table) == result.X.size == len(set(zip(*pairs, strict=True)))
    np.testing.assert_array_equal(table["log2_fold_change"], result.X[pairs])
    for layer in ("low", "high", "padj", "observed", "explained", "padj_differs"):
        np.testing.assert_array_equal(table[layer], result.layers[layer][pairs])
    own = table[table["is_own_gene"]]
    assert len(own) == 10 and own["symbol"].tolist() == own["perturbation"].tolist()
    assert table.groupby(rows)["padj"].is_monotonic_increasing.all()


def test_keeping_hits_perturbations_and_genes(result):
    hits = get.fold_changes(result, fdr=0.05)
    assert (~hits["is_own_gene"]).sum() == result.obs["n_hits"].sum() > 0
    assert (
        len(get.fold_changes(result, fdr=0.05, min_log2_fold_change=1)) == (hits["log2_fold_change"].abs() >= 1).sum()
    )
    some = get.fold_changes(result, groups=["gene0", "gene1 (batch1)"], genes=["gene0", result.var_names[1]])
    assert len(some) == 6 and set(some["symbol"]) == {"gene0", "gene1"}
    assert list(get.fold_changes(result, min_log2_fold_change=99).columns) == list(hits.columns)


@pytest.mark.parametrize("function", [get.fold_changes, pl.fold_changes])
def test_bad_arguments_are_named(result, original, function):
    with pytest.raises(KeyError, match=r"`genes`.*'TP53'"):
        function(result, genes="TP53")
    with pytest.raises(ValueError, match="`fdr`"):
        function(result, fdr=5)
    with pytest.raises(ValueError, match="not the cells"):
        function(original)


def test_it_is_saved_whole(result, tmp_path):
    result.copy().write_h5ad(tmp_path / "result.h5ad")
    saved = ad.read_h5ad(tmp_path / "result.h5ad")
    pd.testing.assert_frame_equal(get.fold_changes(saved), get.fold_changes(result), check_categorical=False)


def test_the_volcano_has_every_gene_and_names_the_target(result):
    ax = pl.fold_changes(result, groups="gene0 (batch1)")
    drawn = np.vstack([points.get_offsets() for points in ax.collections])
    np.testing.assert_allclose(np.sort(drawn[:, 0]), np.sort(result.to_df().loc["gene0 (batch1)"]))
    assert ax.texts[0].get_text() == "gene0"
    pl.fold_changes(result, groups=f"{ODD} (batch1)").figure.canvas.draw()


def test_the_heat_map_shows_the_rows_with_hits(result):
    ax = pl.fold_changes(result)
    ax.figure.canvas.draw()
    rows, genes = ([label.get_text() for label in labels] for labels in (ax.get_yticklabels(), ax.get_xticklabels()))
    assert set(rows) == set(result.obs_names[result.obs["n_hits"] > 0])
    shown, values = ax.images[0].get_array(), result.to_df().set_axis(list(result.var["symbol"]), axis=1)
    np.testing.assert_allclose(shown, np.ma.array(values.loc[rows, genes], mask=shown.mask))
    assert pl.fold_changes(result, groups="null0", genes=["gene0", "gene1", "gene2"]).images[0].get_shape() == (2, 3)


def test_no_hits_are_said_so(result):
    assert pl.fold_changes(result, groups=["null0", "null1"], fdr=1e-9).get_title().startswith("No hits")
