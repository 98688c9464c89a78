import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from helpers import SHARED, assert_refused, needs_shared
from reading import opened, prepared, processed, read

import sc_cirrl


@pytest.fixture(scope="module")
def halves():
    adata = processed(sc_cirrl.sim.screen(n_cells=4000, n_genes=80, n_perturbations=12, density=0.6), "")
    return adata[::2].copy(), adata[1::2].copy()


def test_genes_are_aligned_by_name(halves):
    data, other = prepared(halves[0]), halves[1]
    extra = ad.AnnData(np.ones((other.n_obs, 1), np.float32), obs=other.obs[[]])
    np.testing.assert_array_equal(
        read(opened(ad.concat([extra, other[:, ::-1]], axis=1), data), "x"), read(opened(other, data), "x")
    )


@pytest.mark.parametrize("response", ["fitness", "gene3"])
@pytest.mark.parametrize("steps", ["", "log", "1e4", "1e4 log2", "median log", "median root"])
def test_another_scale_is_converted(halves, response, steps):
    data = prepared(processed(halves[0], "1e4 log"), response=response)
    right, new = (opened(processed(halves[1], each), data) for each in ("1e4 log", steps))
    for part in ("x", "y", "depth"):
        np.testing.assert_allclose(read(new, part), read(right, part), atol=1e-3)


@pytest.mark.parametrize("steps", ["", "log", "1e4 log2", "median log scale", "median root"])
@pytest.mark.parametrize("n_cells", [1, 6, 40, 300])
def test_any_few_cells_are_read_as_in_the_fit(halves, steps, n_cells):
    adata = processed(halves[0], steps)
    data = prepared(adata, response="gene0")
    for start in range(0, 1600, 400):
        new = opened(adata[start : start + n_cells], data)
        for part in ("x", "y"):
            np.testing.assert_array_equal(read(new, part), getattr(data.sample, part)[start : start + n_cells])


@pytest.mark.parametrize("steps", ["", "median log"])
def test_a_few_very_sparse_cells_pass(steps):
    adata = processed(sc_cirrl.sim.screen(n_cells=1500, n_genes=500, n_perturbations=5, density=0.02), "")
    adata = processed(adata[adata.X.any(axis=1)], steps)
    data = prepared(adata)
    for n_cells in (30, 100, 300):
        np.testing.assert_array_equal(read(opened(adata[:n_cells], data), "x"), data.sample.x[:n_cells])


def test_files_scaled_apart_are_put_on_one_scale(halves):
    data = prepared(processed(halves[0], "1e4 log scale"))
    some = halves[1][halves[1].obs["target"].isin(["gene1", "gene2", "gene3"])]
    x = read(opened(processed(some, "1e4 log scale"), data), "x")
    unscaled = read(opened(processed(some, "1e4 log"), prepared(processed(halves[0], "1e4 log"))), "x")
    assert np.median(np.abs(x - unscaled).mean(axis=0)) < 0.01


@pytest.mark.parametrize(
    ("trained", "new", "message"),
    [
        ("", "1e4 log", "fitted on raw counts, but these data are log1p values"),
        ("", "median", "not logged"),
        ("1e4 log", "pearson", "negative values"),
        ("log", "1e4 log", "divided by depth"),
        ("1e4 log scale", "1e4 log", "scaled gene by gene.*, but"),
        ("pearson", "", "raw counts"),
        ("pearson", "1e4 log", "never negative"),
    ],
)
def test_a_scale_that_cannot_be_converted_is_refused(halves, trained, new, message):
    assert_refused(processed(halves[1], new), message, opened, data=prepared(processed(halves[0], trained)))


def test_another_total_shows_in_a_panel_too(halves):
    data = prepared(processed(halves[0], "1e4 log")[:, ::2])
    assert_refused(processed(halves[1], "median log")[:, ::2].copy(), "far smaller", opened, data=data)
    doubled = processed(halves[1], "1e4")[:, ::2].copy()
    doubled.X = np.log1p(2 * doubled.X)
    assert_refused(doubled, "about 2 times", opened, data=data)


def test_a_files_own_pca_is_refused(halves):
    first, second, both = (processed(adata, "1e4 log") for adata in (*halves, ad.concat(halves)))
    for adata in (first, second, both):
        adata.obsm["X_pca"] = sc.pp.pca(adata.X, n_comps=10)
    assert_refused(second, "own PCA", opened, data=prepared(first, obsm="X_pca"))
    shared = prepared(both[:2000], obsm="X_pca", holdout=["gene1"])
    for adata in (both, both[2000:]):
        np.testing.assert_array_equal(read(opened(adata, shared), "x"), adata.obsm["X_pca"])


@pytest.mark.parametrize("mixing", ["polynomial", "relu"])
def test_a_tenfold_shift_passes(mixing):
    adata = sc_cirrl.sim.scm(n_cells=400, n_test_cells=400, mixing=mixing)
    data, shifted = prepared(adata, env_key="env", response="y", holdout=["test"]), adata[adata.obs["env"] == "test"]
    new = opened(ad.AnnData(shifted.X, var=shifted.var), data)
    np.testing.assert_allclose(read(new, "x"), shifted.X, rtol=1e-6)
    assert not read(new, "added_variance").any()


@needs_shared
@pytest.mark.parametrize(
    ("name", "env_key", "control", "response", "trained_on", "depth_key"),
    [
        ("papalexi2021_thp1", "grna_target", "non-targeting", "CYBA", "bio_rep == 'rep_1'", "response_n_umis"),
        ("ishikawa2023_ipsc", "ko_gene", "control", "ID1", "day == day.iloc[0]", None),
        ("frangieh2021_melanoma", "gene", "quiet", "STAT1", "culture != 'ifn'", "total_counts"),
        ("sachs2005_flow", "condition", "cd3_cd28", "mek", "condition.str.len() < 14", None),
        ("replogle2022_rpe1", "gene", "non-targeting", "EIF1", "split == 'train'", None),
    ],
)
def test_real_replicates_perturbations_and_cells_pass_unchanged(
    name, env_key, control, response, trained_on, depth_key
):
    adata = processed(ad.read_h5ad(SHARED / f"{name}.h5ad"), "")
    if depth_key:
        adata.X *= (adata.obs[depth_key].median() / adata.obs[depth_key]).to_numpy(np.float32)[:, None]
    adata.X = adata.X if name == "replogle2022_rpe1" else np.log1p(adata.X)
    is_trained = adata.obs.eval(trained_on).to_numpy()
    data = prepared(adata[is_trained], env_key=env_key, control=control, response=response)
    rest = adata[~is_trained, adata.var_names != response].copy()
    perturbations = rest.obs.groupby(env_key, observed=True).indices.values()
    for rows in [slice(None), *perturbations, *([cell] for cell in range(0, rest.n_obs, rest.n_obs // 10))]:
        np.testing.assert_array_equal(read(opened(rest[rows], data), "x"), rest.X[rows])


@pytest.mark.parametrize("how", ["dropped", "padded"])
def test_missing_genes_are_marked_and_leave_the_depth_alone(halves, how):
    data, whole = prepared(halves[0]), halves[1]
    gone = np.arange(80) % 8 == 5
    fewer = whole[:, ~gone].copy() if how == "dropped" else ad.AnnData(whole.X * ~gone, obs=whole.obs, var=whole.var)
    new = opened(fewer, data)
    np.testing.assert_array_equal(new.is_present, ~gone)
    np.testing.assert_allclose(
        read(new, "x").mean(axis=0), read(opened(whole, data), "x").mean(axis=0) * ~gone, atol=0.02
    )


def test_too_many_missing_genes_are_refused(halves):
    data, other = prepared(halves[0]), halves[1].copy()
    assert_refused(other[:, :30].copy(), "lack 50 of the 80 genes", opened, data=data)
    other.var_names = other.var_names.str.upper()
    assert_refused(other, "another letter case", opened, data=data)


def test_another_cell_lines_silent_genes_are_not_padding(halves):
    data, rng, other = prepared(halves[0]), np.random.default_rng(0), halves[1].copy()
    other.X = rng.poisson(other.X * np.exp(2.5 * rng.normal(size=80)) * (np.arange(80) != 7)).astype(np.float32)
    assert opened(other, data).is_present.all()


@pytest.mark.parametrize(("labels", "is_measured"), [(["gene3"], True), (["gene3", "non-targeting"], False)])
def test_a_response_of_zeros_is_unmeasured_only_if_the_controls_have_none(halves, labels, is_measured):
    new = halves[1][halves[1].obs["target"].isin(labels)].copy()
    new.X[:, 3] = 0
    y = read(opened(new, prepared(halves[0], response="gene3")), "y")
    np.testing.assert_array_equal(y, np.full(y.shape, 0 if is_measured else np.nan))


@pytest.mark.parametrize("n_cells", [1, 20, 2000])
def test_a_code_for_missing_is_refused_in_new_data(halves, n_cells):
    new = halves[1].copy()
    new.obs.loc[new.obs_names[:n_cells], "fitness"] = -999
    new.X[:20, 3] = -999
    for response in ("fitness", "gene3"):
        data = prepared(halves[0], response=response, exclude="gene3")
        assert_refused(
            new[:, new.var_names != "gene3"].copy() if response == "fitness" else new,
            "is -999 in the cells 'cell1'",
            opened,
            data=data,
        )
