"""What new data's differences cost, and whether the intervals allow for it."""

import anndata as ad
import numpy as np
import pytest
from helpers import assert_refused

from sc_cirrl import get, sim, tl


@pytest.fixture(scope="module")
def halves():
    adata = sim.screen(n_cells=6000, n_genes=80, n_perturbations=12, n_batches=2, density=0.6)
    adata.X = adata.X.toarray()
    train = adata[::2].copy()
    for key in ("fitness", "score", "gene15"):
        tl.fit(train, env_key="target", response=key, key_added=key)
    return train, adata[1::2].copy()


def blind(new, train, key="fitness", keep=("target",)):
    """The cells predicted without their response, and their squared error."""
    truth = get.predictions(tl.predict(new, train, key=key, copy=True), observed=True)[key]
    new = ad.AnnData(new.X, obs=new.obs[list(keep)], var=new.var)[:, new.var_names != key].copy()
    tl.predict(new, train, key=key)
    table = get.intervals(new)
    return new, ((table["pred"] - truth) ** 2).mean(), truth.between(table["lower"], table["upper"]).mean()


def added(new, key="fitness"):
    return new.obsm[f"{key}_added_variance"].mean()


def test_more_cells_of_the_same_screen_add_nothing(halves):
    assert added(blind(halves[1], halves[0])[0]) == 0


@pytest.mark.parametrize("how", ["dropped", "padded"])
def test_a_few_missing_genes_are_imputed_at_a_known_cost(halves, how, caplog):
    (train, whole), gone = halves, np.arange(80) % 8 == 5
    fewer = whole[:, ~gone].copy() if how == "dropped" else ad.AnnData(whole.X * ~gone, obs=whole.obs, var=whole.var)
    (new, error, _), before = blind(fewer, train), blind(whole, train)[1]
    assert "Imputed 10 predictors" in caplog.text
    assert error == pytest.approx(before + added(new), rel=0.08)
    assert error < 1.15 * before


def test_genes_that_carry_the_prediction_cannot_be_missing(halves):
    train, new = halves
    fewer = new[:, new.var["score_weight"] == 0].copy()
    assert_refused(fewer, "lack 5 of the 80 genes.*carry", tl.predict, reference=train, key="score")


@pytest.mark.parametrize("key", ["fitness", "gene15"])
@pytest.mark.parametrize("keep", [["target"], []], ids=["labelled", "unlabelled"])
@pytest.mark.parametrize("share", [0.3, 0.1])
def test_intervals_hold_at_a_lower_depth(halves, share, keep, key):
    train, shallow = halves[0], halves[1].copy()
    shallow.X = np.random.default_rng(0).binomial(shallow.X.astype(int), share)
    new, error, covered = blind(shallow[shallow.X.sum(axis=1) > 3].copy(), train, key, keep)
    assert covered > 0.85
    assert get.risk_bound(new, level=0.5) < 2.5 * error


def test_another_cell_line_is_reported_and_its_intervals_hold(halves, caplog):
    (train, other), rng = (halves[0], halves[1].copy()), np.random.default_rng(0)
    other.X = rng.poisson(other.X * np.exp(rng.normal(size=80))).astype(np.float32)
    assert blind(other, train, "gene15")[2] > 0.85
    assert "standard deviations from the training controls" in caplog.text


def test_only_the_batch_that_differs_gets_wider_intervals(halves):
    train, new = halves[0].copy(), halves[1].copy()
    tl.fit(train, env_key="target", response="fitness", batch_key="batch", key_added="fitness")
    is_shallow = (new.obs["batch"] == "batch2").to_numpy()
    new.X[is_shallow] = np.random.default_rng(0).binomial(new.X[is_shallow].astype(int), 0.3)
    variance = blind(new, train, keep=["target", "batch"])[0].obsm["fitness_added_variance"]
    assert variance[is_shallow].min() > 4 * variance[~is_shallow].max()


def test_the_split_says_whether_a_new_cells_perturbation_was_trained_on(halves):
    train, new = halves[0][halves[0].obs["target"] != "gene2"].copy(), halves[1].copy()
    tl.fit(train, env_key="target", response="fitness", holdout="gene1", n_steps=5)
    split = get.errors(tl.predict(new, train, key="cirrl", copy=True))["split"]
    assert split[["non-targeting", "gene0", "gene1", "gene2"]].tolist() == ["control", "seen", "holdout", "unseen"]
