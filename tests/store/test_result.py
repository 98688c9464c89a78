"""A result holds all that its tables need, and a model nothing that grows with its responses' gaps."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import assert_refused, fit

from sc_cirrl import get, sim, tl
from sc_cirrl._comparison import compare
from sc_cirrl._pipeline._comparing import Compared
from sc_cirrl._store import read_result


def tables(adata):
    return tl.effects(adata), tl.rank_perturbations(adata), get.errors(adata), get.perturbations(adata).obs


def assert_same_tables(first, second):
    for ours, theirs in zip(tables(first), tables(second), strict=True):
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-6)


def test_no_table_reads_the_matrix_or_the_columns_of_the_fit(counts):
    fit(counts, env_key="guide", target_key="target", batch_key="batch", response=["gene3", "fitness"], min_cells=5)
    bare = ad.AnnData(obs=counts.obs.filter(like="cirrl"), obsm=counts.obsm.copy(), uns=counts.uns)
    assert_same_tables(bare, counts)


def test_normalising_and_filtering_change_no_table(fitted):
    changed = fitted.copy()
    sc.pp.normalize_total(changed)
    sc.pp.log1p(changed)
    assert_same_tables(changed[5:, :20], fitted[5:])


def test_cells_can_be_split_and_joined(fitted):
    assert_same_tables(ad.concat([fitted[:700], fitted[700:]], uns_merge="same"), fitted)


def test_screens_that_were_predicted_apart_can_be_joined(fitted, counts):
    parts = [tl.predict(part, fitted, copy=True) for part in (counts[:700], counts[700:])]
    joined, whole = tl.effects(ad.concat(parts, uns_merge="same")), tl.effects(tl.predict(counts, fitted, copy=True))
    pd.testing.assert_series_equal(
        *(table.set_index("perturbation")["effect"] for table in (joined, whole)), check_like=True, atol=0.02
    )


@pytest.mark.filterwarnings("ignore:.*[Zz]arr.*")
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_a_fitted_file_opens_lazily(fitted, suffix, tmp_path):
    getattr(fitted, f"write_{suffix}")(path := tmp_path / f"fitted.{suffix}")
    assert_same_tables(ad.experimental.read_lazy(path), fitted)


def test_the_labels_of_predict_are_kept_in_a_subset(fitted, counts):
    counts.obs = counts.obs.rename(columns={"target": "other"})
    tl.predict(counts, fitted, env_key="other")
    assert len(tl.effects(counts[counts.obs["other"] != "gene0"])) == 11


def test_editing_the_predictions_changes_no_effect(fitted):
    before = tl.effects(fitted)
    fitted.obs["cirrl_pred"] += fitted.obs["target"] == "gene0"
    pd.testing.assert_frame_equal(tl.effects(fitted), before)


@pytest.mark.parametrize(("column", "value"), [("target", "gene5"), ("fitness", 0.0)])
def test_edited_labels_or_responses_ask_for_a_new_prediction(fitted, column, value):
    fitted.obs.loc[fitted.obs["target"] == "gene0", column] = value
    assert_refused(fitted, f"'{column}' changed since", tl.effects)
    tl.predict(fitted, fitted)
    assert len(tl.effects(fitted)) == 11 + (column == "fitness")


def test_a_key_leaves_another_tools_slots_alone(counts):
    counts.obsm["X_pca"] = np.zeros((counts.n_obs, 2))
    assert_refused(counts, "would overwrite 'X_pca'", key_added="pca")
    joined = ad.concat([fit(counts, key_added="mine")])
    assert "mine" in fit(joined, key_added="mine").uns


def test_gaps_in_the_responses_do_not_enlarge_the_model():
    def n_bytes(entry):
        return sum(map(n_bytes, entry.values())) if isinstance(entry, dict) else getattr(entry, "nbytes", 0)

    adata = sim.screen(n_cells=3000, n_genes=40, n_perturbations=100, n_proteins=20)
    whole = n_bytes(fit(adata, response="protein", n_latent=16).uns["cirrl"])
    adata.obsm["protein"] = adata.obsm["protein"].mask(np.random.default_rng(0).random((3000, 20)) < 0.01)
    assert n_bytes(fit(adata, response="protein", n_latent=16).uns["cirrl"]) < 1.05 * whole


def null_z(adata, values):
    """The z-scores of the perturbation `null0` in a fit's values, as they are stored and as they are compared."""
    compared = Compared.of(result := read_result(adata, None), 10)
    found = [compare(compared.design, getattr(cells, values)) for cells in (result, compared)]
    return [(each.shift / each.variance**0.5)[compared.perturbations.get_loc("null0")] for each in found]


@pytest.mark.parametrize("is_logged", [False, True])
def test_depth_alone_moves_nothing_that_is_compared(is_logged):
    adata = sim.screen(n_cells=9000, n_genes=100, n_perturbations=4, n_null=1, density=0.5, control_fraction=0.3)
    adata.X, is_null = adata.X.toarray(), (adata.obs["target"] == "null0").to_numpy()
    adata.X[is_null] = np.random.default_rng(0).binomial(adata.X[is_null].astype(int), 0.4)
    if is_logged:
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
    fit(adata, response=[f"gene{i}" for i in range(20, 40)], n_steps=200)
    for values in ("observed", "score", "latents"):
        stored, compared = (np.mean(z**2) for z in null_z(adata, values))
        assert compared < 2.2
        assert stored > 4 or values != "observed"


def test_a_targets_own_transcript_moves_nothing_that_is_compared():
    adata = sim.screen(n_cells=9000, n_genes=60, n_perturbations=4, n_null=1, density=0.6)
    gene = adata.var["score_weight"].abs().idxmax()
    adata.X, adata.var_names = adata.X.toarray(), adata.var_names.where(adata.var_names != gene, "null0")
    adata.X[(adata.obs["target"] == "null0").to_numpy(), adata.var_names.get_loc("null0")] = 0
    fit(adata, response="score", depth_key="depth", n_steps=200)
    for values in ("score", "latents"):
        stored, compared = (np.mean(z**2) for z in null_z(adata, values))
        assert stored > 10 * compared
        assert compared < 6


@pytest.mark.parametrize("is_new", [False, True])
def test_the_fall_of_an_abundant_gene_raises_no_other_in_values_that_came_normalised(is_new):
    adata = sim.screen(n_cells=6000, n_genes=60, n_perturbations=4, n_null=1, density=0.6)
    x, is_null = adata.X.toarray(), (adata.obs["target"] == "null0").to_numpy()
    x[:, 59] = np.random.default_rng(0).poisson(np.where(is_null, 0.16, 0.8) * x.sum(axis=1))
    adata.X = np.log1p(200 * x / x.sum(axis=1, keepdims=True))
    fit(adata, response=[f"gene{i}" for i in range(20, 30)])
    stored, compared = null_z(tl.predict(adata, adata, copy=True) if is_new else adata, "observed")
    assert stored.min() > 3
    assert np.mean(compared**2) < 2.2
