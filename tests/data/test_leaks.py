import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import assert_refused
from reading import prepared, processed, ridge

import sc_cirrl


def explained(data):
    """R² of the response from the predictors, the depth summaries and the sums that a constant total would fix."""
    x, y = data.sample.x.astype(float), data.sample.y[:, 0]
    total = data.preprocessor.predictors.linear(data.sample.x).sum(axis=1, dtype=float)
    x = np.column_stack([x, data.sample.depth, total, total**2])
    x = (x - x.mean(axis=0)) / np.maximum(x.std(axis=0), 1e-3 * np.abs(x).mean(axis=0))
    return 1 - np.var(y[1::2] - x[1::2] @ ridge(x[::2], y[::2])) / np.var(y[1::2])


@pytest.fixture(scope="module")
def independent():
    """Genes that say nothing of each other, of which the first is a good part of the total."""
    rng = np.random.default_rng(0)
    x = rng.poisson(
        np.append(rng.gamma(3, 3, (3000, 1)), np.tile(np.geomspace(4, 0.2, 59), (3000, 1)), axis=1)
        * rng.gamma(30, 1 / 30, (3000, 1))
    )
    obs = pd.DataFrame({"target": rng.choice(["ctrl", *"abcd"], 3000), "total": x.sum(1)}, np.arange(3000).astype(str))
    return ad.AnnData(x.astype(np.float32), obs=obs)


@pytest.mark.parametrize(
    "steps",
    [
        "median",
        "median log",
        "median log2",
        "median log3 filter",
        "median root",
        "median log round",
        "median log scale",
        "median log filter divide",
        "median scale",
    ],
)
def test_a_total_that_includes_the_response_is_undone(independent, steps):
    adata = processed(independent, steps)
    assert explained(prepared(adata, response="0")) < 0.05
    np.testing.assert_array_equal(prepared(adata, response="0").sample.y[:, 0], adata.X[:, 0])


def test_the_leak_is_there_to_close(independent):
    assert explained(prepared(processed(independent, "median log"), response="0", transform="none")) > 0.8


def test_a_depth_key_that_is_the_total_is_not_used(independent):
    assert explained(prepared(independent, response="0", depth_key="total")) < 0.05


def test_a_wide_matrix_is_renormalised_too():
    adata = processed(sc_cirrl.sim.screen(n_cells=800, n_genes=3000, n_perturbations=5), "1e4 log")
    predictors = prepared(adata, response="gene10").preprocessor.predictors
    assert predictors.target_depth == pytest.approx(np.median(1e4 - np.expm1(adata.X[:, 10])), rel=1e-4)


@pytest.mark.filterwarnings("ignore:'@' is faster on contiguous")  # numba, compiling scanpy's `regress_out`
@pytest.mark.parametrize(
    "steps", ["log centre", "log centre scale", "pearson", "median asinh", "median log regress", "downsample"]
)
def test_a_leak_that_cannot_be_closed_is_refused(independent, steps):
    assert_refused(processed(independent, steps), "give.* away.*counts", prepared, response="0")


def test_a_constant_length_is_refused_once_genes_are_dropped(independent):
    assert_refused(processed(independent, "log unit_length")[:, :15].copy(), "give.* away", prepared, response="0")


def test_a_large_response_is_found_in_the_total_of_a_subset():
    adata, rng = (
        processed(sc_cirrl.sim.screen(n_cells=2000, n_genes=600, n_perturbations=5), ""),
        np.random.default_rng(0),
    )
    adata.X[:, 0] = rng.poisson(adata.X.sum(axis=1) * rng.gamma(3, 0.05, 2000))
    third = processed(adata, "1e4 log")[:, ::3].copy()
    assert (
        explained(prepared(third, response="gene0"))
        < 0.05
        < explained(prepared(third, response="gene0", transform="none"))
    )


def test_values_normalised_by_a_whole_transcriptome_are_kept():
    panel = processed(sc_cirrl.sim.screen(n_cells=1500, n_genes=1000, n_perturbations=5), "1e4 log")[:, 5::10].copy()
    np.testing.assert_array_equal(prepared(panel, response="gene55").sample.x, np.delete(panel.X, 5, axis=1))


@pytest.mark.parametrize("fitted_on", ["", "1e4 log", "1e4 log scale"])
@pytest.mark.parametrize("n_genes", [300, 2000])
def test_a_score_is_not_predicted_from_its_own_genes(fitted_on, n_genes):
    counts = sc_cirrl.sim.screen(n_cells=2000, n_genes=n_genes, n_perturbations=5)
    logs, own = processed(counts, "1e4 log"), list(counts.var_names[20:220:10])
    sc.tl.score_genes(logs, own)
    counts.obs["signature"] = logs.obs["score"]
    adata = processed(counts, fitted_on)
    assert_refused(adata, "computed from the predictors.*'gene1[0-9]0'", prepared, response="signature")
    assert not set(own) & set(prepared(adata, response="signature", exclude=own).preprocessor.genes)


@pytest.mark.parametrize("seed", range(4))
def test_honest_responses_pass(seed):
    screen = sc_cirrl.sim.screen(n_cells=2000, n_genes=[20, 60, 200, 600][seed], n_batches=2, density=0.6, rng=seed)
    screen.obs["state"], screen.obs["second"] = screen.obsm["X_true"][:, 0], screen.obs["batch"] == "batch2"
    for adata in (screen, processed(screen, "1e4 log")):
        assert prepared(adata, response=["score", "fitness", "state", "second"]).sample.y.shape == (2000, 4)
    noiseless = sc_cirrl.sim.scm(n_cells=400, rng=seed)
    assert prepared(noiseless, env_key="env", response="y").preprocessor.predictors.is_identity


@pytest.mark.parametrize(("steps", "response"), [("1e4 log", "gene30"), ("1e4 log scale", "gene5")])
def test_an_embedding_computed_with_the_response_is_refused(counts, steps, response):
    adata = processed(counts, steps)
    adata.obsm["with"] = sc.pp.pca(adata.X, n_comps=20)
    adata.obsm["without"] = sc.pp.pca(adata[:, adata.var_names != response].X, n_comps=20)
    assert_refused(adata, f"computed with '{response}'", prepared, response=response, obsm="with")
    for key in ("without", "X_true"):
        assert prepared(adata, response=response, obsm=key).sample.x.shape[1] == adata.obsm[key].shape[1]


@pytest.mark.filterwarnings("ignore:.*mask_var:FutureWarning")
def test_scanpys_loadings_tell_what_its_pca_used(logged):
    sc.pp.pca(logged, n_comps=3)
    assert_refused(logged, "computed with 'gene55'", prepared, response="gene55", obsm="X_pca")
    sc.pp.pca(logged, n_comps=3, mask_var=logged.var_names != "gene55")
    assert prepared(logged, response="gene55", obsm="X_pca").sample.x.shape == (1500, 3)


def test_an_embedding_of_logs_is_refused_beside_counts_too(counts):
    counts.obsm["X_pca"] = sc.pp.pca(processed(counts, "1e4 log").X, n_comps=10)
    assert_refused(counts, "computed with 'gene10'", prepared, response="gene10", obsm="X_pca")


@pytest.mark.parametrize("n_measured", [1900, 1100, 600])
def test_each_response_is_audited_on_its_own_cells(n_measured):
    adata = sc_cirrl.sim.screen(n_cells=2000, n_genes=150, n_perturbations=5, density=0.5)
    score = processed(adata, "1e4 log").X[:, 40:60].mean(axis=1)
    adata.obs["signature"] = np.where(np.random.default_rng(0).permutation(2000) < n_measured, score, np.nan)
    assert_refused(adata, "'signature' was computed", prepared, response=["fitness", "signature"])
    adata.obs["gappy"] = adata.obs["score"].where(adata.obs["signature"].notna())
    assert prepared(adata, response=["fitness", "gappy"]).sample.y.shape == (2000, 2)


@pytest.mark.filterwarnings("ignore:'@' is faster on contiguous")
def test_raw_serves_where_a_step_cannot_be_undone(independent):
    logs, regressed = processed(independent, "median log"), processed(independent, "median log regress scale")
    regressed.raw = logs
    np.testing.assert_array_equal(prepared(regressed, response="0").sample.x, prepared(logs, response="0").sample.x)


def test_a_twin_of_the_response_is_no_predictor(counts):
    counts.var_names = ["TP53", "TP53-1", "NKX2-1", "NKX2-5", *counts.var_names[4:]]
    assert prepared(counts, response=["TP53", "NKX2-1"]).preprocessor.genes[0] == "NKX2-5"
