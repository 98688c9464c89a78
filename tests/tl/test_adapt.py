import numpy as np
import pytest
from helpers import assert_refused, assert_same_predictions, fit, predicted

from sc_cirrl import get, sim, tl


@pytest.fixture
def new(fitted):
    new = fitted[fitted.obs["target"].isin(["gene1", "gene2"])].copy()
    new.obs["known"] = new.obs.groupby("target", observed=True).cumcount() < 10
    return new


def adapted(new, reference, **arguments):
    return tl.adapt(new, reference, env_key="target", copy=True, **arguments)


def test_ten_labels_remove_a_direct_effect(new, fitted):
    new.obs["fitness"] += 6 * (new.obs["target"] == "gene1")
    errors = get.errors(adapted(new, fitted, labelled="known"))
    assert abs(errors.loc["gene1", "bias"]) < 1
    assert errors.loc["gene2", "mse"] < 1.15 * get.errors(fitted).loc["gene2", "mse"]
    assert errors["n_cells"].sum() == new.n_obs - 20


def test_labels_correct_the_slope_of_a_perturbation_that_is_missed(new, fitted):
    is_moved, is_known = new.obs["target"] == "gene1", new.obs.groupby("target", observed=True).cumcount() < 30
    new.obs["fitness"] += is_moved * (3 - 2 * predicted(new, fitted))
    cells = adapted(new, fitted, labelled=is_known).obs[is_moved & ~is_known]
    best_by_offset = (cells["fitness"] - predicted(new, fitted)[is_moved & ~is_known]).var()
    assert ((cells["fitness"] - cells["cirrl_pred"]) ** 2).mean() < 0.75 * best_by_offset


@pytest.mark.parametrize("labelled", [None, "known"])
def test_unlabelled_responses_are_never_read(new, fitted, labelled):
    before = adapted(new, fitted, labelled=labelled)
    new.obs.loc[~new.obs["known"] | (labelled is None), "fitness"] += 2
    assert_same_predictions(adapted(new, fitted, labelled=labelled), before)


def test_each_perturbation_is_corrected_from_its_own_cells(new, fitted):
    new.obs.loc[new.obs_names[:5], "target"] = np.nan
    together, first = adapted(new, fitted), new.obs["target"] == "gene1"
    # Depth's technical effect is estimated from all the new cells.
    alone = adapted(new[first].copy(), fitted)
    np.testing.assert_allclose(alone.obs["cirrl_pred"], together.obs["cirrl_pred"][first], atol=0.02)
    change = together.obs["cirrl_pred"].to_numpy() - predicted(new, fitted)
    assert not change[:5].any()
    assert change[5:].all()


def test_refusals(new, fitted):
    arguments = {"reference": fitted, "env_key": "target"}
    assert_refused(adapted(new, fitted), "were adapted", tl.set_gamma, gamma=0)
    assert_refused(new, "for 214 cells", tl.adapt, labelled=[0, 1], **arguments)
    assert_refused(new, "not a column", tl.adapt, reference=fitted, env_key="nope")
    del new.obs["fitness"]
    assert_refused(new, "20 cells are marked as labelled", tl.adapt, labelled="known", **arguments)


def test_labels_are_believed_even_if_every_training_perturbation_was_easy():
    adata = sim.scm(intervene_on_response=False, eta=2, rng=1)
    adata.obs.loc[adata.obs["env"] == "test", "y"] += 4
    tl.fit(adata, env_key="env", response="y", holdout="test", gamma=10)
    new = adata[adata.obs["env"] == "test"].copy()
    tl.adapt(new, adata, env_key="env", labelled=np.arange(new.n_obs) < 10)
    assert abs(get.errors(new).loc["test", "bias"]) < 0.6


def test_without_labels_a_group_moves_by_the_correction_of_its_effect(fitted):
    new = fitted[fitted.obs["target"].isin(["non-targeting", "gene1", "gene2"])].copy()
    means = adapted(new, fitted).obs.groupby("target", observed=True)["cirrl_pred"].mean()
    effects = tl.effects(tl.predict(new, fitted, copy=True)).set_index("perturbation")["predicted"]
    np.testing.assert_allclose(means[effects.index] - means["non-targeting"], effects, atol=0.06)


def test_each_response_uses_the_labels_that_it_has(counts):
    reference = fit(counts, response=["fitness", "score"], holdout="gene1")
    new = reference[reference.obs["target"] == "gene1"].copy()
    new.obs["fitness"], new.obs["score"] = new.obs["fitness"] + 5, np.nan
    blind, told = (
        get.predictions(adapted(new, reference, labelled=mask)) for mask in (None, np.arange(new.n_obs) < 10)
    )
    assert (told - blind).mean().tolist() == [pytest.approx(5, abs=0.8), pytest.approx(0, abs=1e-6)]
