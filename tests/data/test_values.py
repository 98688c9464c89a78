import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_refused, assert_same_model, assert_same_predictions, fit, predicted

import sc_cirrl
from sc_cirrl import get, tl


@pytest.mark.parametrize("depth_key", [None, "size"])
def test_counts_are_normalised_without_the_response(counts, depth_key):
    x = counts.X.toarray()
    counts.obs["size"] = np.random.default_rng(0).integers(500, 900, counts.n_obs)
    depth = counts.obs["size"].to_numpy() if depth_key else np.delete(x, 20, axis=1).sum(1)
    fit(counts, response="gene20", depth_key=depth_key)
    np.testing.assert_allclose(counts.obs["cirrl_observed"], np.log1p(x[:, 20] * np.median(depth) / depth), rtol=1e-5)
    assert_same_predictions(predicted(counts[:, counts.var_names != "gene20"].copy(), counts), counts)


def test_an_obs_response_is_never_transformed(counts):
    counts.obs["whole"] = counts.obs["fitness"].abs().round().astype(int)
    np.testing.assert_array_equal(fit(counts, response="whole").obs["cirrl_observed"], counts.obs["whole"])


@pytest.mark.parametrize(("transform", "function"), [("none", lambda x: x), ("log1p", np.log1p)])
def test_transform_overrides_the_guess(counts, transform, function):
    fit(counts, response="gene20", transform=transform)
    np.testing.assert_allclose(counts.obs["cirrl_observed"], function(counts.X[:, 20].toarray()[:, 0]), rtol=1e-6)


def test_counts_and_logs_are_not_mixed_up(original, logged):
    of_counts, of_logs = fit(original.copy()), fit(logged)
    assert_refused(logged.copy(), "fitted on raw counts", tl.predict, reference=of_counts)
    assert_refused(original.copy(), "fitted on normalised values", tl.predict, reference=of_logs)
    empty = ad.AnnData(np.zeros((2, 60)), var=logged.var)
    assert np.isfinite([predicted(empty, of_counts), predicted(empty, of_logs)]).all()


@pytest.mark.parametrize("form", ["log", "linear", "depth_key"])
def test_a_constant_total_does_not_give_the_response_away(form):
    rng = np.random.default_rng(0)
    x = rng.poisson(rng.gamma(8, 20, (3000, 6))).astype(float)  # independent genes
    obs = pd.DataFrame({"target": rng.choice(["ctrl", *"abcd"], 3000), "total": x.sum(1)}, np.arange(3000).astype(str))
    share = 1e3 * x / x.sum(1, keepdims=True)
    adata = ad.AnnData({"log": np.log1p(share), "linear": share, "depth_key": x}[form], obs=obs)

    def unexplained(**arguments):
        errors = get.errors(fit(adata, response="0", holdout="a", n_steps=None, **arguments))
        return errors.loc["a", "mse"] / adata.obs["cirrl_observed"].var()

    if form != "depth_key":
        assert unexplained(transform="none") < 0.2
    assert unexplained(depth_key="total" if form == "depth_key" else None) > 0.75
    assert_same_predictions(predicted(adata[:, 1:].copy(), adata), adata)


def test_gene_symbols(counts):
    plain = fit(counts.copy(), response="gene3")
    counts.var["symbol"], counts.var_names = counts.var_names, [f"ENSG{i:05}" for i in range(60)]
    assert_refused(counts, "gene_symbols='symbol'", response="gene3")
    assert_refused(counts, "Did you mean 'gene3'", response="GENE3", gene_symbols="symbol")
    assert_same_model(fit(counts, response="gene3", gene_symbols="symbol"), plain)
    assert_same_predictions(predicted(plain, counts), plain)
    assert_same_predictions(predicted(counts, plain, gene_symbols="symbol"), plain)


def test_ambiguous_responses(counts):
    counts.var["symbol"] = ["TP53", "TP53", *counts.var_names[2:]]
    assert_refused(counts, "'var:gene0', 'var:gene1'", response="TP53", gene_symbols="symbol")
    counts.obs["gene20"] = counts.obs["fitness"]
    assert_refused(counts, "'var:gene20', 'obs:gene20'", response="gene20")
    assert fit(counts, response="obs:gene20").obs["cirrl_observed"].equals(counts.obs["fitness"])


@pytest.mark.parametrize("is_variable", [True, False])
def test_the_response_is_read_but_never_a_predictor(counts, is_variable):
    counts.var["highly_variable"] = np.arange(60) < 10
    counts.var.loc["gene20", "highly_variable"] = is_variable
    assert set(get.gene_effects(fit(counts, response="gene20")).index) == {f"gene{i}" for i in range(10)}
    assert len(get.gene_effects(fit(counts, response="gene20", mask_var=None))) == 59


def test_masks_and_exclusions(counts):
    fit(counts, mask_var=["gene1", "gene2", "gene3"], exclude="gene2")
    assert set(get.gene_effects(counts).index) == {"gene1", "gene3"}
    assert_same_predictions(predicted(counts[:, ["gene3", "gene1"]].copy(), counts), counts)
    assert_refused(counts, "do not have: 'nope'", exclude="nope")
    assert_refused(counts, "No predictors", mask_var=np.zeros(60, bool))
    assert_refused(counts, "must be boolean", mask_var="score_weight")


def test_new_genes_are_aligned_by_name(fitted):
    extra = ad.AnnData(np.ones((fitted.n_obs, 1), np.float32), obs=fitted.obs[[]], var=pd.DataFrame(index=["new"]))
    assert_same_predictions(predicted(ad.concat([extra, fitted[:, ::-1]], axis=1), fitted), fitted)
    assert_refused(fitted[:, 2:].copy(), "lack 2 of the 60 .* 'gene0', 'gene1'", tl.predict, reference=fitted)


@pytest.mark.parametrize("objective", ["auto", "paper"])
def test_degenerate_genes_fit(logged, objective):
    logged.X[:, 0], logged.X[:, 1], logged.X[:, 2] = 0.7, 0, logged.X[:, 3]
    logged.X[(logged.obs["target"] == "non-targeting").to_numpy(), 4] = 0
    errors = get.errors(fit(logged, objective=objective, n_steps=150))
    assert errors["mse"].mean() < logged.obs["fitness"].var()
    wide = sc_cirrl.sim.screen(n_cells=120, n_genes=400, n_perturbations=4)
    assert np.isfinite(fit(wide, objective=objective).obs["cirrl_pred"]).all()


def test_unusable_responses(counts):
    counts.obs["flat"], counts.obs["huge"] = 0.1, np.inf
    assert_refused(counts, "constant", response="flat")
    assert_refused(counts, "infinite", response="huge")
    assert_refused(counts, "must be numeric", response="batch")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_bad_predictors_are_named(logged, value):
    reference = fit(logged.copy())
    logged.X[5, [7, 9]] = value
    assert_refused(logged, "'gene7', 'gene9' have NaN or infinite")
    assert_refused(logged, "'gene7', 'gene9'", tl.predict, reference=reference)


@pytest.mark.parametrize("response", ["fitness", "gene20"])
def test_cells_without_a_response_are_only_predicted(logged, response):
    rest = fit(logged[100:].copy(), response=response)
    if response == "fitness":
        logged.obs.loc[logged.obs_names[:100], "fitness"] = np.nan
    else:
        logged.X[:100, 20] = np.nan
    assert_same_model(fit(logged, response=response), rest)
    assert logged.obs["cirrl_pred"].notna().all()
    assert get.errors(logged)["n_cells"].sum() == 1400


def test_padding_with_uninformative_genes_costs_nothing():
    adata = sc_cirrl.sim.screen(n_cells=4000, n_genes=100, n_perturbations=20, density=0.6)
    noise = ad.AnnData(np.random.default_rng(0).poisson(0.5, (4000, 3000)).astype(np.float32), obs=adata.obs[[]])
    padded = ad.concat([adata, noise], axis=1, merge="first")
    holdout = [f"gene{i}" for i in range(8)]
    plain, wide = (
        get.errors(fit(a, depth_key="depth", holdout=holdout, n_steps=None)).loc[holdout, "mse"].mean()
        for a in (adata, padded)
    )
    assert wide < 1.03 * plain
    assert get.gene_effects(padded).index.isin(noise.var_names).sum() < 10


def test_a_sample_skips_cells_whose_gene_response_is_missing(logged):
    rest = fit(logged[::2].copy(), response="gene20", max_cells=400)
    logged.X[1::2, 20] = np.nan
    assert_same_model(fit(logged, response="gene20", max_cells=400), rest)
