"""`tl.fold_changes` on the inputs that make false hits, and against a known truth."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from sc_cirrl import get, tl

N_GENES = 120
#: Counts in a cell of average depth, from the most abundant gene to the scarcest.
MEANS = np.geomspace(20, 0.1, N_GENES)
PROGRAM = np.where(np.arange(N_GENES) % 4 == 0, 0.3, 0) * np.resize([1, 1, 1, 1, -1, -1, -1, -1], N_GENES)


def screen(sizes, effect=lambda obs, log_rate: None, n_controls=1000, seed=0, **columns):
    """Overdispersed counts with one program. `effect` changes the cells' log rates in place."""
    rng = np.random.default_rng(seed)
    sizes = {"control": n_controls} | sizes
    obs = pd.DataFrame({"target": rng.permutation(np.repeat(list(sizes), list(sizes.values())))}).rename(index=str)
    obs = obs.assign(depth=rng.lognormal(0, 0.3, len(obs)), **{k: rng.choice(v, len(obs)) for k, v in columns.items()})
    log_rate = np.log(MEANS) + np.outer(rng.normal(size=len(obs)), PROGRAM) + rng.normal(0, 0.3, (len(obs), N_GENES))
    effect(obs, log_rate)
    counts = rng.poisson(np.exp(log_rate) * obs[["depth"]].to_numpy()).astype(np.float32)
    return ad.AnnData(counts, obs=obs, var=pd.DataFrame(index=[f"g{i}" for i in range(N_GENES)]))


def nulls(n, size=100):
    return {f"null{i}": size for i in range(n)}


def scale(log_rate, cells, genes, factor):
    log_rate[np.ix_(np.asarray(cells), np.atleast_1d(genes))] += np.log(factor)


def changes(adata, fit=None, **settings):
    tl.fit(adata, **{"env_key": "target", "depth_key": "depth"} | (fit or {}))
    return tl.fold_changes(adata, **settings)


def null_hits(result):
    return result.obs.loc[result.obs_names.str.startswith("null"), "n_hits"].sum()


def mixed_effects(obs, log_rate):
    scale(log_rate, obs["target"] == "direct", [1, 101], 0.25)
    scale(log_rate, obs["target"] == "g5", 5, 0.25)
    for i in range(4):
        log_rate[obs["target"] == f"program{i}"] += (i + 1) / 2 * PROGRAM


@pytest.fixture(scope="module")
def mixed():
    sizes = {"direct": 1000, "g5": 200} | {f"program{i}": 60 for i in range(4)} | nulls(10)
    adata = screen(sizes, mixed_effects, n_controls=3000)
    return adata, changes(adata)


def test_observed_is_summed_counts_over_summed_depth(mixed):
    adata, result = mixed
    sums = adata.to_df().assign(depth=adata.obs["depth"]).groupby(adata.obs["target"], observed=True).sum()
    rates = sums.drop(columns="depth").replace(0, 0.5).div(sums["depth"], axis=0)
    expected = np.log2(rates / rates.loc["control"]).loc[result.obs_names]
    np.testing.assert_allclose(result.layers["observed"], expected, atol=1e-4)


def test_a_fourfold_knockdown_reads_minus_two_in_scarce_and_abundant_genes(mixed):
    table = get.fold_changes(mixed[1], groups="direct", fdr=0.05).set_index("gene")
    assert set(table.index) == {"g1", "g101"}
    np.testing.assert_allclose(table["log2_fold_change"], -2, atol=0.3)
    np.testing.assert_allclose(table["explained"], 0, atol=0.05)


def test_a_change_through_a_program_is_explained_and_beats_the_plain_one(mixed):
    result = mixed[1][[f"program{i}" for i in range(4)]]
    truth = np.outer([0.5, 1, 1.5, 2], PROGRAM) / np.log(2)
    errors = {layer: ((result.to_df(layer) - truth) ** 2).mean(axis=None) for layer in (None, "explained", "observed")}
    assert max(errors[None], errors["explained"]) < 0.15 * errors["observed"]
    is_hit = result.layers["padj"] < 0.05
    assert is_hit[1:][truth[1:] != 0].mean() > 0.8 and (truth[is_hit] == 0).mean() < 0.05


def test_intervals_cover_the_truth():
    rng, names = np.random.default_rng(1), [f"p{i:02}" for i in range(40)]
    truth = np.outer(rng.normal(size=40), PROGRAM) + rng.normal(0, 0.5, (40, N_GENES)) * (
        rng.random((40, N_GENES)) < 0.05
    )

    def effect(obs, log_rate):
        for name, shift in zip(names, truth, strict=True):
            log_rate[obs["target"] == name] += shift

    layers = changes(screen(dict.fromkeys(names, 80), effect))[names].layers
    is_covered = (layers["low"] <= truth / np.log(2)) & (truth / np.log(2) <= layers["high"])
    assert 0.85 < is_covered[layers["padj"] < 0.05].mean() < 0.97 and is_covered.mean() > 0.88


def test_a_hits_interval_leaves_out_zero(mixed):
    table = get.fold_changes(mixed[1])
    assert (table["low"] * table["high"] > 0).equals(table["padj"] < 0.05) and null_hits(mixed[1]) == 0


def test_the_own_gene_says_how_well_a_guide_worked(mixed):
    obs, own = mixed[1].obs, mixed[1].layers["is_own_gene"]
    assert own.nnz == 1 and own[obs.index.get_loc("g5"), 5]
    assert obs.loc["g5", "own_low"] < -2 < obs.loc["g5", "own_high"] < -1.7 and obs.loc["g5", "own_padj"] < 1e-9
    assert obs.loc["g5", "n_hits"] == 0 and obs["own_padj"].drop("g5").isna().all()


@pytest.mark.parametrize("depth_key", ["depth", None])
def test_an_own_transcript_is_no_evidence_about_other_genes_or_perturbations(depth_key):
    def effect(obs, log_rate):
        scale(log_rate, obs["target"].str.startswith("g4"), 4, 0.02)

    adata = screen({f"g4_{i}": 1000 for i in range(4)} | nulls(8), effect, n_controls=4000)
    result = changes(adata, {"depth_key": depth_key})
    assert result.obs["n_hits"].sum() == 0 and result.layers["is_own_gene"].nnz == 4
    assert np.abs(result.to_df().iloc[:4, 5:40]).max(axis=None) < 0.06
    assert abs(result.to_df("observed").iloc[:4, 5:40].mean(axis=None)) < 0.015


def test_perturbations_that_act_alike_lend_each_other_strength():
    pathway = np.where(np.arange(N_GENES) % 4 == 1, 0.2, 0) * np.random.default_rng(0).choice([-1, 1], N_GENES)

    def error(alike):
        def effect(obs, log_rate):
            log_rate[obs["target"].isin(["weak", *alike])] += pathway

        result = changes(screen({"weak": 30, "a": 300, "b": 300} | nulls(6), effect))
        return ((result.to_df().loc["weak"] - pathway / np.log(2)) ** 2).sum()

    assert error(["a", "b"]) < 0.7 * error([])


def test_tiny_groups_and_odd_cells_make_no_hits():
    adata = screen({f"null{i}": 1 + i % 6 for i in range(150)} | {"null_odd": 30, "other": 100})
    adata.X[np.flatnonzero(adata.obs["target"] == "null_odd")[0], 100] = 500
    result = changes(adata)
    assert null_hits(result) == 0 and np.isfinite(result.X).all()
    np.testing.assert_array_equal(np.isnan(result.layers["padj"]).all(axis=1), result.obs["n_cells"] < 3)


@pytest.mark.parametrize("is_logged", [False, True])
def test_shallow_cells_make_no_hits(is_logged):
    def effect(obs, log_rate):
        obs.loc[obs["target"] < "null4", "depth"] *= np.where(
            obs["target"][obs["target"] < "null4"] == "control", 1, 0.25
        )

    adata = screen(nulls(8, 200), effect)
    if is_logged:
        adata.X = np.log1p(1e4 * adata.X / adata.X.sum(axis=1, keepdims=True))
    assert null_hits(changes(adata, {"depth_key": None})) == 0


def test_one_abundant_gene_falls_and_no_other_rises():
    def effect(obs, log_rate):
        log_rate[:, 0] += np.log(20)
        scale(log_rate, obs["target"] == "globin", 0, 0.2)

    result = changes(screen({"globin": 400} | nulls(6), effect), {"depth_key": None})
    assert get.fold_changes(result, fdr=0.05)["gene"].tolist() == ["g0"]


def test_a_gene_that_is_off_in_the_controls_and_one_that_is_always_off():
    adata = screen({"on": 100} | nulls(6))
    adata.X[adata.obs["target"] != "on", 3] = adata.X[:, 7] = 0
    result = changes(adata)
    assert get.fold_changes(result, fdr=0.05)[["perturbation", "gene"]].to_numpy().tolist() == [["on", "g3"]]
    assert result.to_df().loc["on", "g3"] > 8 and not result[:, "g7"].X.any()
    assert all(np.isfinite(result.layers[layer]).all() for layer in ("low", "high", "padj", "observed", "explained"))


def test_the_error_of_few_controls_is_not_every_perturbations_hit():
    result = changes(screen(nulls(60), n_controls=20))
    assert null_hits(result) == 0
    assert (result.X[:, :80] ** 2).mean() < 0.1 * (result.layers["observed"][:, :80] ** 2).mean()


@pytest.mark.parametrize("n_controls", [0, 2, 9])
def test_a_batch_with_few_controls(n_controls):
    def effect(obs, log_rate):
        is_control = obs["target"] == "control"
        obs["batch"] = np.where(
            obs["target"].str.startswith("null") | is_control & (is_control.cumsum() <= n_controls), "b", "a"
        )
        log_rate[obs["batch"] == "b"] += np.random.default_rng(1).normal(0, 0.4, N_GENES)
        scale(log_rate, obs["target"] == "real", 9, 0.25)

    result = changes(screen({"real": 100, "other": 100} | nulls(20), effect), {"batch_key": "batch"})
    assert null_hits(result) <= 20  # one gene by chance, in all of them
    assert result.to_df().loc["real", "g9"] == pytest.approx(-2, abs=0.3)


def test_a_fold_change_is_relative_to_the_batchs_own_level():
    def effect(obs, log_rate):
        obs["batch"] = obs["batch"].mask(obs["target"] == "real", "b")
        scale(log_rate, obs["batch"] == "b", 9, 5)
        scale(log_rate, obs["target"] == "real", 9, 0.25)

    result = changes(screen({"real": 200} | nulls(6), effect, batch=["a", "b"]), {"batch_key": "batch"})
    assert result.to_df().loc["real", "g9"] == pytest.approx(-2, abs=0.2) and null_hits(result) == 0


@pytest.mark.parametrize("n_nulls", [3, 20])
def test_the_spread_between_wells_enters_the_error(n_nulls):
    def effect(obs, log_rate):
        obs["well"] = obs["target"] + obs["well"]
        wells, rng = pd.factorize(obs["well"])[0], np.random.default_rng(1)
        log_rate += (
            rng.normal(0, 0.15, (wells.max() + 1, N_GENES)) + np.outer(rng.normal(0, 0.5, wells.max() + 1), PROGRAM)
        )[wells]
        scale(log_rate, obs["target"] == "real", 9, 0.1)

    adata = screen({"real": 300} | nulls(n_nulls, 300), effect, well=["1", "2", "3"])
    assert null_hits(changes(adata)) > 10 * n_nulls
    result = tl.fold_changes(adata, replicate_key="well")
    assert null_hits(result) <= 0.1 * n_nulls and result.to_df().loc["real", "g9"] < -0.5


def test_many_guides_in_every_cell():
    def effect(obs, log_rate):
        names = np.array(["a", "b", *nulls(40)])
        carries = np.random.default_rng(1).random((len(obs), len(names))) < 0.12
        carries[:, 2] |= carries[:, 0] & (np.arange(len(obs)) % 2 == 0)
        carries[~carries.any(axis=1), -1] = True
        obs["target"] = ["+".join(names[row]) for row in carries]
        scale(log_rate, carries[:, 0], 9, 0.25)
        scale(log_rate, carries[:, 1], 9, 2)

    result = changes(screen({}, effect, n_controls=4000), {"sep": "+"})
    assert result.n_obs == 42 and null_hits(result) <= 1
    np.testing.assert_allclose(result.to_df().loc[["a", "b"], "g9"], [-2, 1], atol=0.2)


def test_as_many_idle_guides_in_every_cell_make_no_hits():
    # With no controls and one number of guides, the level of a cell without any is all but unknown.
    def effect(obs, log_rate):
        rng, names = np.random.default_rng(1), list(nulls(400))
        obs["target"] = ["+".join(set(rng.choice(names, 20))) for _ in range(len(obs))]

    assert null_hits(changes(screen({}, effect, n_controls=8000), {"sep": "+"})) <= 1


def test_contexts():
    def effect(obs, log_rate):
        obs["line"] = obs["line"].mask(obs["target"] == "only", "x")
        scale(log_rate, obs["line"] == "y", [9, 10], 4)
        scale(log_rate, obs["target"] == "both", 9, 0.25)
        scale(log_rate, (obs["target"] == "one") & (obs["line"] == "y"), 10, 0.25)

    result = changes(screen({"both": 400, "one": 400, "only": 50} | nulls(6), effect, line=["x", "y"]), groupby="line")
    assert result.n_obs == 17 and result.obs.loc["only (x)", ["perturbation", "group"]].tolist() == ["only", "x"]
    table = get.fold_changes(result).set_index(["perturbation", "group", "gene"])
    pairs = [("both", "x", "g9"), ("both", "y", "g9"), ("one", "x", "g10"), ("one", "y", "g10")]
    np.testing.assert_allclose(table.loc[pairs, "log2_fold_change"], [-2, -2, 0, -2], atol=0.25)
    assert set(table.index[table["padj_differs"] < 0.05]) == set(pairs[2:])
    assert np.isnan(result["only (x)"].layers["padj_differs"]).all()


def test_guides_by_label_or_by_target():
    def effect(obs, log_rate):
        obs["guide"] = obs["target"] + obs["guide"]
        scale(log_rate, obs["guide"] == "g5/good", 5, 0.125)

    adata = screen({"g5": 400} | nulls(3), effect, guide=["/good", "/dud"])
    by_guide = changes(adata, {"env_key": "guide", "target_key": "target"}).obs
    assert by_guide.loc[["g5/good", "g5/dud"], "own_log2_fold_change"].tolist() == pytest.approx([-3, 0], abs=0.25)
    by_target = tl.fold_changes(adata, by="target").obs
    assert by_target.loc["g5", ["n_cells", "own_log2_fold_change"]].tolist() == pytest.approx([400, -0.83], abs=0.2)


@pytest.mark.parametrize("form", ["sparse", "logged", "backed", "cluster"])
def test_the_form_of_the_matrix_does_not_matter(mixed, form, tmp_path):
    adata, expected = mixed[0].copy(), mixed[1]
    adata.X = np.log1p(adata.X) if form == "logged" else sparse.csr_matrix(adata.X)
    if form in ("backed", "cluster"):
        adata.write_h5ad(tmp_path / "cells.h5ad")
        adata = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    if form == "cluster":
        from dask.distributed import Client

        with Client(processes=False, n_workers=1, threads_per_worker=2, dashboard_address=None) as client:
            result = tl.fold_changes(adata, client=client)
    else:
        result = tl.fold_changes(adata)
    if adata.isbacked:
        adata.file.close()
    np.testing.assert_allclose(result.X, expected.X, atol=2e-3)


def test_after_normalising_and_filtering(mixed):
    adata = mixed[0][::2, :110].copy()
    adata.X = np.log1p(adata.X / adata.obs[["depth"]].to_numpy(np.float32))
    result = tl.fold_changes(adata)
    assert result.n_vars == 110 and null_hits(result) == 0
    assert result.to_df().loc["direct", "g1"] == pytest.approx(-2, abs=0.15)


@pytest.mark.parametrize("n_genes", [1, 2, N_GENES])
def test_one_perturbation_and_few_genes(mixed, n_genes):
    result = tl.fold_changes(mixed[0][mixed[0].obs["target"].isin(["control", "direct"]), 1 : 1 + n_genes])
    assert result.X[0, 0] == pytest.approx(-2, abs=0.1) and result.layers["padj"][0, 0] < 1e-9


def test_new_cells_after_predict(mixed):
    new = screen({"direct": 300} | nulls(3), mixed_effects, seed=1)
    tl.predict(new, mixed[0])
    assert tl.fold_changes(new).to_df().loc["direct", "g1"] == pytest.approx(-2, abs=0.2)


def test_values_that_are_not_expression_are_refused(mixed):
    adata = mixed[0].copy()
    adata.X = np.random.default_rng(0).normal(size=adata.shape)
    with pytest.raises(ValueError, match="counts"):
        tl.fold_changes(adata)


def test_a_perturbation_without_counts_is_named(mixed):
    adata = mixed[0].copy()
    tl.fit(adata, env_key="target")
    adata.X[adata.obs["target"] == "g5"] = 0
    with pytest.raises(ValueError, match="'g5' have no counts"):
        tl.fold_changes(adata)
