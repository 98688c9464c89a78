from dataclasses import replace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_refused, fit
from reading import assert_same_sample, opened, prepared, processed, read

from sc_cirrl import get
from sc_cirrl._data._scales import Record, identify


@pytest.mark.parametrize("depth_key", [None, "size"])
def test_counts_are_normalised_without_the_response_or_abundant_genes(counts, depth_key):
    x = counts.X = np.random.default_rng(0).poisson(np.append(40, np.ones(59)), (1500, 60))
    counts.obs["size"] = np.random.default_rng(0).integers(500, 900, counts.n_obs)
    depth = counts.obs["size"].to_numpy() if depth_key else np.delete(x, [0, 20], axis=1).sum(1)
    data, expected = (
        prepared(counts, response="gene20", depth_key=depth_key),
        np.log1p(x.T * np.median(depth) / depth).T,
    )
    np.testing.assert_allclose(data.sample.y[:, 0], expected[:, 20], rtol=1e-5)
    np.testing.assert_allclose(data.sample.x, np.delete(expected, 20, axis=1), rtol=1e-5)
    np.testing.assert_allclose(data.sample.depth[:, 0], np.log1p(depth), rtol=1e-5)
    np.testing.assert_array_equal(read(opened(counts[:, counts.var_names != "gene20"], data), "x"), data.sample.x)


@pytest.mark.parametrize(
    ("steps", "curve", "base"),
    [
        ("", "counts", np.e),
        ("median", "linear", np.e),
        ("log2", "log", 2),
        ("1e4 log", "log", np.e),
        ("1e4 log round", "log", np.e),
        ("median log3 filter", "log", 3),
        ("root", "root", np.e),
        ("pearson", "unknown", np.e),
    ],
)
def test_scales_are_recognised(counts, steps, curve, base):
    scale = identify(processed(counts, steps).X, Record())
    assert (scale.curve, np.exp(scale.slope)) == (curve, pytest.approx(base, rel=1e-3))


@pytest.mark.parametrize("step", ["scale", "divide"])
def test_the_scaling_of_each_gene_is_undone(counts, step):
    scaled = processed(counts, f"1e4 log2 {step}").X
    scale = identify(scaled, Record())
    assert scale.is_exact.mean() > 0.9
    expected = processed(counts, "1e4").X
    np.testing.assert_allclose(scale.linear(scaled)[:, scale.is_exact], expected[:, scale.is_exact], rtol=0.01)


@pytest.mark.parametrize("correction", ["a few halves", "shrunk", "ambient"])
def test_fractional_counts_are_counts(counts, correction):
    whole, x = prepared(counts, response="gene5"), counts.X.toarray().astype(np.float32)
    ambient = np.random.default_rng(0).uniform(0, 0.2, x.shape)
    counts.X = {"a few halves": x + 0.5 * (ambient < 0.002), "shrunk": 0.98 * x, "ambient": (x - ambient).clip(0)}[
        correction
    ]
    assert np.abs(prepared(counts, response="gene5").sample.y - whole.sample.y).mean() < 0.06


@pytest.mark.parametrize(("transform", "function"), [("none", lambda x: x), ("log1p", np.log1p)])
def test_transform_overrides_the_guess(counts, transform, function):
    y = prepared(counts, response="gene20", transform=transform).sample.y
    np.testing.assert_allclose(y, function(counts.X[:, 20].toarray()), rtol=1e-6)


def test_cells_without_counts_are_left_out(counts, caplog):
    rest, counts.X = prepared(counts[200:].copy(), response="gene20"), counts.X.toarray()
    counts.X[:200] = 0
    assert_same_sample(prepared(counts, response="gene20"), rest)
    assert "200 cells with no counts" in caplog.text
    assert get.errors(fit(counts, response="gene20"))["n_cells"].sum() == 1300


@pytest.mark.parametrize("form", ["column", "array", "shuffled series"])
def test_mask_obs_is_the_same_as_a_subset(counts, form):
    counts.obs["kept"] = mask = counts.obs["batch"] == "batch1"
    given = {"column": "kept", "array": mask.to_numpy(), "shuffled series": mask.sample(frac=1, random_state=0)}[form]
    data = prepared(counts, mask_obs=given, batch_key="batch", max_cells=500)
    assert_same_sample(data, prepared(counts[mask].copy(), batch_key="batch", max_cells=500))
    np.testing.assert_array_equal(read(data, "is_usable"), mask)


def test_faulty_masks_are_refused(counts):
    assert_refused(counts, "matched by its index", prepared, mask_obs=pd.Series(np.ones(counts.n_obs, bool)))
    assert_refused(counts, "for 1,500 cells", prepared, mask_obs=[True, False])
    assert_refused(counts, "must be boolean", prepared, mask_obs="fitness")
    assert_refused(counts, "must be boolean", prepared, mask_var="score_weight")
    assert_refused(counts, "do not have: 'nope'", prepared, exclude="nope")
    assert_refused(counts, "No predictors", prepared, mask_var=np.zeros(60, bool))


def test_masks_and_exclusions(counts):
    assert list(prepared(counts, mask_var=["gene1", "gene2", "gene3"], exclude="gene2").preprocessor.genes) == [
        "gene1",
        "gene3",
    ]
    mask = pd.Series(np.arange(60) < 30, counts.var_names)
    assert list(prepared(counts, mask_var=mask.sort_index()).preprocessor.genes) == list(counts.var_names[:30])


@pytest.mark.parametrize("is_variable", [True, False])
def test_the_choice_of_predictors_leaves_the_response_alone(counts, is_variable):
    counts.var["highly_variable"] = np.arange(60) < 10
    counts.var.loc["gene20", "highly_variable"] = is_variable
    few, every = prepared(counts, response="gene20"), prepared(counts, response="gene20", mask_var=None)
    assert (list(few.preprocessor.genes), len(every.preprocessor.genes)) == (list(counts.var_names[:10]), 59)
    np.testing.assert_array_equal(few.sample.y, every.sample.y)


def test_guides_and_antibodies_are_neither_predictors_nor_depth(counts):
    extra = np.random.default_rng(0).poisson(300, (counts.n_obs, 3))
    kinds = ["Gene Expression"] * 60 + ["CRISPR Guide Capture", "Antibody Capture", "Antibody Capture"]
    var = pd.DataFrame({"feature_types": kinds}, [*counts.var_names, "sg1", "CD3", "CD4"])
    both = ad.AnnData(np.hstack([counts.X.toarray(), extra]), obs=counts.obs, var=var)
    assert_same_sample(prepared(both, response="gene20"), prepared(counts, response="gene20"))
    data = prepared(both, response="CD4")
    np.testing.assert_allclose(data.sample.y[:, 0], np.log1p(extra[:, 2]), rtol=1e-6)
    np.testing.assert_array_equal(read(opened(both, data), "y"), data.sample.y)


def test_genes_left_only_in_raw(logged):
    first_40 = list(logged.var_names[:40])
    of_response, of_predictors = prepared(logged, response="gene50", mask_var=first_40), prepared(logged)
    everything, logged.raw = list(logged.var_names), logged.copy()
    subset = processed(logged[:, :40], "scale")
    assert_same_sample(data := prepared(subset, response="gene50"), of_response)
    assert_same_sample(prepared(subset, mask_var=everything), of_predictors)
    for part in ("x", "y"):
        np.testing.assert_array_equal(read(opened(subset, data), part), getattr(data.sample, part))


def test_gene_symbols(counts):
    named, plain = counts.copy(), prepared(counts, response="gene3")
    counts.var["symbol"], counts.var_names = counts.var_names, [f"ENSG{i:05}" for i in range(60)]
    assert_refused(counts, "gene_symbols='symbol'", prepared, response="gene3")
    assert_refused(counts, "Did you mean 'gene3'", prepared, response="GENE3", gene_symbols="symbol")
    assert_same_sample(by_symbol := prepared(counts, response="gene3", gene_symbols="symbol"), plain)
    assert_refused(counts, "gene_symbols='symbol'", opened, data=plain)
    for new in (opened(named, by_symbol), opened(counts, plain, gene_symbols="symbol")):
        np.testing.assert_array_equal(read(new, "x"), plain.sample.x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"depth_key": "depth"}, "only counts are divided"),
        ({"depth_key": "depth", "transform": "log1p"}, "does not divide by depth"),
        ({"obsm": "X_true", "mask_var": ["gene1"]}, "`mask_var` does not apply"),
        ({"obsm": "X_true", "layer": "counts"}, "'layer' would do nothing"),
        ({"obsm": "X_true", "transform": "log1p"}, "'transform' would do nothing"),
    ],
)
def test_settings_that_do_not_apply_are_refused(logged, arguments, message):
    assert_refused(logged, message, prepared, **arguments)


@pytest.mark.parametrize("objective", ["auto", "paper"])
def test_degenerate_genes_fit(logged, objective):
    logged.X[:, 0], logged.X[:, 1], logged.X[:, 2] = 0.7, 0, logged.X[:, 3]
    logged.X[(logged.obs["target"] == "non-targeting").to_numpy(), 4] = 0
    errors = get.errors(fit(logged, objective=objective, n_steps=150))
    assert errors["mse"].mean() < logged.obs["fitness"].var()
    assert np.isfinite(fit(logged[:55].copy(), objective=objective, min_cells=2).obs["cirrl_pred"]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_bad_predictors_are_named(logged, value):
    data = prepared(logged)
    logged.X[5, [7, 9]] = value
    assert_refused(logged, "'gene7', 'gene9' have NaN or infinite", prepared)
    assert_refused(logged, "'gene7', 'gene9'", opened, data=data)


@pytest.mark.parametrize("step", ["scale", "divide"])
def test_scanpys_record_undoes_the_scaling_of_every_gene(counts, step):
    scaled = processed(counts, f"1e4 log2 {step}")
    predictors = prepared(scaled).preprocessor.predictors
    assert predictors.stored.is_exact.all()
    is_clipped = scaled.X == 10
    linear = np.where(is_clipped, 0, predictors.stored.linear(scaled.X))
    np.testing.assert_allclose(linear, processed(counts, "1e4").X * ~is_clipped, rtol=1e-3)


def test_a_record_counts_unless_the_values_contradict_it(counts):
    adata = processed(counts, "1e4 log2")
    adata.layers["counts"], adata.layers["natural"] = counts.X, processed(counts, "1e4 log").X
    adata.X = adata.X * np.random.default_rng(0).uniform(0.8, 1.2, adata.shape)
    found = [str(prepared(adata, layer=layer).preprocessor.predictors.stored) for layer in (None, "counts", "natural")]
    assert found == ["log values to base 2", "raw counts", "log1p values"]


def test_a_few_markers_in_whole_numbers_are_not_divided_by_their_sum(counts):
    adata = counts[:, :11].copy()
    adata.X = np.rint(np.random.default_rng(0).lognormal(4, 1, adata.shape))
    data = prepared(adata, response="gene3")
    np.testing.assert_allclose(data.sample.y[:, 0], np.log1p(adata.X[:, 3]), rtol=1e-6)
    assert data.stream.thinned(0) is None


@pytest.mark.parametrize(("steps", "depth_key"), [("", None), ("", "size"), ("1e4 log", None), ("1e4 log scale", None)])
def test_thinned_cells_are_like_cells_that_were_sequenced_less(counts, steps, depth_key):
    rng, total = np.random.default_rng(1), counts.X.toarray().sum(axis=1).astype(int)
    counts.obs["size"] = total + (unseen := rng.poisson(rng.uniform(0, 500, 1500)))
    shallow, share = counts.copy(), rng.uniform(0.2, 1, 1500)
    shallow.X = rng.binomial(counts.X.toarray().astype(int), share[:, None])
    shallow.obs["size"] = shallow.X.sum(axis=1) + rng.binomial(unseen, share)
    data = prepared(processed(counts, steps), depth_key=depth_key)
    thinned, expected = replace(data, stream=data.stream.thinned(0)), opened(processed(shallow, steps), data)
    np.testing.assert_allclose(read(thinned, "depth").mean(axis=0), read(expected, "depth").mean(axis=0), atol=0.06)
    assert prepared(processed(counts, "log")).stream.thinned(0) is None
