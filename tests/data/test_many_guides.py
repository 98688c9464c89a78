import numpy as np
import pandas as pd
import pytest
from helpers import assert_refused, fit
from reading import assert_same_sample, opened, prepared, read

from sc_cirrl import pp, sim, tl

MANY = {"env_key": "perturbation", "sep": "+"}


@pytest.fixture(scope="module")
def crowded():
    """Every cell has about eight inert guides beside its own, and none is a control."""
    adata = sim.screen(n_cells=3000, n_genes=60, n_perturbations=8, n_batches=2, density=0.6)
    inert = pd.DataFrame(np.random.default_rng(0).random((3000, 200)) < 0.04, adata.obs_names).add_prefix("inert")
    adata.obsm["guides"] = pd.get_dummies(adata.obs["target"].astype(str)).drop(columns="non-targeting").join(inert)
    pp.label_cells(adata, guides="guides")
    return adata[adata.obs["perturbation"].notna()].copy()


def test_all_cells_train_in_the_environments_of_their_strongest_targets(crowded):
    data = prepared(crowded, **MANY)
    names, sizes = data.split.table["label"].to_numpy(), np.bincount(data.split.env)
    assert len(data.sample.x) == crowded.n_obs
    np.testing.assert_array_equal(data.split.table["n_cells"], sizes)
    assert sizes[0] >= 0.2 * crowded.n_obs
    assert sizes.min() >= 10
    for env in (1, 2, 3):
        np.testing.assert_array_equal(data.split.env == env, crowded.obs["target"] == names[env])


def test_cells_with_a_held_out_target_influence_nothing(crowded):
    is_held = (crowded.obsm["guides"]["gene1"] | crowded.obsm["guides"]["inert7"]).to_numpy()
    data = prepared(crowded, **MANY, holdout=["gene1", "inert7"], max_cells=1500)
    assert_same_sample(data, prepared(crowded[~is_held].copy(), **MANY, max_cells=1500))
    assert data.split.table.query("split == 'holdout'")["label"].tolist() == ["gene1", "inert7"]


def test_a_response_is_not_learnt_from_any_cell_that_targets_it(crowded):
    y = prepared(crowded, **MANY, response="gene5").sample.y[:, 0]
    np.testing.assert_array_equal(np.isnan(y), crowded.obsm["guides"]["gene5"])


def test_batches_are_levelled_by_all_their_cells(crowded):
    data = prepared(crowded, **MANY, batch_key="batch")
    means = pd.DataFrame(data.sample.x).groupby(data.sample.batch).mean()
    np.testing.assert_allclose(means.iloc[0], means.iloc[1], atol=1e-4)
    renamed = crowded.copy()
    renamed.obs["batch"] = renamed.obs["batch"].cat.rename_categories(["a", "b"])
    np.testing.assert_allclose(read(opened(renamed, data), "x"), data.sample.x, atol=1e-4)


def test_the_fit_predicts_and_cross_validation_is_refused_by_name(crowded):
    obs = fit(crowded.copy(), **MANY, n_steps=None).obs
    assert (obs["cirrl_pred"] - obs["fitness"]).var() < 0.9 * obs["fitness"].var()
    assert_refused(crowded, "many guides in a cell", tl.cross_validate, response="fitness", **MANY)
