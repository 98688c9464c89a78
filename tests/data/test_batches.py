import numpy as np
import pytest
from helpers import assert_refused, assert_same_predictions, fit, predicted
from reading import opened, prepared, read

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
    np.testing.assert_array_equal(read(new, "y_offset"), data.schema.batches.y_offset[new.batch])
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
        np.testing.assert_allclose(controls.mean(axis=0), data.schema.batches.x_centre, atol=1e-5)


def test_a_batch_without_the_response_is_predicted_with_that_uncertainty(halves):
    adata = halves[0].copy()
    adata.obs["fitness"] = adata.obs["fitness"].where(is_measured := adata.obs["batch"] != "batch2")
    variance = read(prepared(adata, batch_key="batch"), "added_variance")[:, 0]
    np.testing.assert_array_equal(variance > 1, ~is_measured)


def test_faulty_batches_are_named(logged):
    logged.obs["lane"] = np.where(logged.obs["target"] == "gene0", "bare", "full")
    assert_refused(logged, "fewer than 10: 'bare'", prepared, batch_key="lane")
    assert list(prepared(logged, batch_key="lane", holdout=["gene0"]).schema.batches.names) == ["full"]
    logged.obs.loc["cell0", "batch"] = np.nan
    assert_refused(logged, "1 cells have no batch", prepared, batch_key="batch")
