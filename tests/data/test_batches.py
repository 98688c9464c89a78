import numpy as np
import pytest
from helpers import assert_refused, assert_same_predictions, fit, predicted
from reading import assert_same_sample, opened, prepared, read

import sc_cirrl


@pytest.fixture(scope="module")
def halves():
    """Three batches, whose responses lie at −2, 0 and 2."""
    adata = sc_cirrl.sim.screen(n_cells=6000, n_genes=60, n_perturbations=8, n_batches=3, density=0.6)
    adata.obs["fitness"] += 2.0 * (adata.obs["batch"].cat.codes - 1)
    adata.obs["batch"] = adata.obs["batch"].astype(str)
    return adata[::2].copy(), adata[1::2].copy()


def test_every_batchs_controls_share_one_mean(halves):
    sample, batch = prepared(halves[0], batch_key="batch").sample, halves[0].obs["batch"].to_numpy()
    means = [np.c_[sample.x, sample.y][(sample.env == 0) & (batch == name)].mean(axis=0) for name in set(batch)]
    np.testing.assert_allclose(means[1:], means[:-1], atol=1e-5)


def test_training_cells_are_predicted_as_in_the_fit(logged):
    fit(logged, batch_key="batch", max_cells=600)
    few = logged[(logged.obs["target"] == "gene0") & (logged.obs["batch"] == "batch2")].copy()
    del few.obs["target"]
    for new in (logged, few):
        assert_same_predictions(predicted(new, logged), new)


def test_more_cells_of_the_same_batches_keep_the_stored_levels(halves):
    data = prepared(halves[0], batch_key="batch")
    new = opened(halves[1], data)
    np.testing.assert_array_equal(read(new, "y_offset"), data.preprocessor.batches.levels.y[new.batch.codes])
    assert not read(new, "added_variance").any()


@pytest.mark.parametrize("names", [["a", "b", "c"], ["batch2", "batch3", "batch1"]])
@pytest.mark.parametrize("known", ["response", "controls", "nothing"])
def test_a_new_batch_is_levelled_or_its_level_is_uncertain(halves, names, known):
    data, new = prepared(halves[0], batch_key="batch"), halves[1].copy()
    level = 2.0 * (new.obs["batch"].str[-1].astype(int).to_numpy() - 2)
    new.obs["batch"] = new.obs["batch"].map(dict(zip(["batch1", "batch2", "batch3"], names, strict=True)))
    new.obs = new.obs[["batch", "target", "fitness"][: {"nothing": 1, "controls": 2, "response": 3}[known]]]
    found = opened(new, data)
    error, variance = read(found, "y_offset")[:, 0] - level, read(found, "added_variance")[:, 0]
    assert (error**2 < 9 * variance).all()
    assert variance.max() < (0.05 if known == "response" else 20)
    if known != "nothing":
        controls = read(found, "x")[(new.obs["target"] == "non-targeting") & (level == 2)]
        np.testing.assert_allclose(controls.mean(axis=0), data.preprocessor.batches.x_centre, atol=1e-5)


def test_a_batch_without_the_response_is_predicted_with_that_uncertainty(halves):
    adata = halves[0].copy()
    adata.obs["fitness"] = adata.obs["fitness"].where(is_measured := adata.obs["batch"] != "batch2")
    variance = read(prepared(adata, batch_key="batch"), "added_variance")[:, 0]
    np.testing.assert_array_equal(variance > 1, ~is_measured)


def test_faulty_batches_are_named(logged, caplog):
    logged.obs["lane"] = np.where(logged.obs["target"] == "gene0", "bare", "full")
    assert read(prepared(logged, batch_key="lane"), "added_variance")[logged.obs["lane"] == "bare"].all()
    assert "wider intervals: 'bare'" in caplog.text
    assert list(prepared(logged, batch_key="lane", holdout=["gene0"]).preprocessor.batches.names) == ["full"]
    logged.obs.loc["cell0", "batch"] = np.nan
    assert_refused(logged, "1 cells have no value of batch_key", prepared, batch_key="batch")


@pytest.mark.parametrize("is_new", [False, True])
def test_a_levels_uncertainty_falls_smoothly_with_its_controls(halves, is_new):
    adata, variances = halves[0], []
    is_control = ((adata.obs["target"] == "non-targeting") & (adata.obs["batch"] == "batch3")).to_numpy()
    reference = prepared(adata[adata.obs["batch"] != "batch3"], batch_key="batch")
    for n_controls in (0, 3, 9, 10, 11):
        some = adata[~is_control | (is_control.cumsum() <= n_controls)]
        data = opened(some, reference) if is_new else prepared(some, batch_key="batch")
        offset, variance = (read(data, part)[:, 0] for part in ("y_offset", "added_variance"))
        last, first = (np.flatnonzero(some.obs["batch"] == name)[0] for name in ("batch3", "batch1"))
        assert (offset[last] - offset[first] - 4) ** 2 < 9 * (variance[last] + 0.15)
        variances.append(variance[last])
    assert variances[0] > 1 > variances[1] > variances[2] >= variances[3] > variances[2] - 0.05


def test_each_combination_of_several_columns_is_a_batch(halves):
    adata = halves[0].copy()
    adata.obs["donor"] = np.resize(["a", "b"], adata.n_obs)
    adata.obs["both"] = adata.obs["batch"] + adata.obs["donor"]
    data = prepared(adata, batch_key=["batch", "donor"])
    assert_same_sample(data, prepared(adata, batch_key="both"))
    np.testing.assert_array_equal(read(opened(adata, data), "x"), data.sample.x)


@pytest.mark.parametrize("response", ["gene4", "fitness"])
def test_zeros_in_a_whole_batch_were_not_measured(halves, response):
    adata, is_bare = halves[0].copy(), (halves[0].obs["batch"] == "batch2").to_numpy()
    adata.X = adata.X.toarray()
    adata.X[is_bare, 4], adata.obs["fitness"] = 0, adata.obs["fitness"] * ~is_bare
    whole = prepared(halves[1], response=response, batch_key="batch")
    for data in (prepared(adata, response=response, batch_key="batch"), opened(adata, whole)):
        np.testing.assert_array_equal(np.isnan(read(data, "y")[:, 0]), is_bare)
    if response == "fitness":
        np.testing.assert_allclose(read(data, "x")[is_bare, 4], whole.preprocessor.batches.x_centre[4], rtol=1e-6)
