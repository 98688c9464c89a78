import numpy as np
import pytest
import torch
from helpers import assert_same_predictions, predicted
from scipy.special import gamma as gamma_function

from sc_cirrl import get, sim, tl
from sc_cirrl._latents._paper import elbow, energy_score
from sc_cirrl._latents._recovery._gaussianity import Gaussianity

SCM = {"env_key": "env", "response": "y", "holdout": "test"}


def r2(adata):
    train = adata[adata.obs["split"] == "train"]
    design, truth = np.column_stack([train.obsm["X_cirrl"], np.ones(train.n_obs)]), np.asarray(train.obsm["X_true"])
    return 1 - ((truth - design @ np.linalg.lstsq(design, truth)[0]).var(0) / truth.var(0)).mean()


def test_the_energy_score_of_a_gaussian():
    draws = torch.as_tensor(np.random.default_rng(0).normal(size=(1, 150_000, 3)))
    half_mean_distance = gamma_function(2) / gamma_function(1.5)
    assert energy_score(draws[0, :50_000], draws[:, 50_000:]).item() == pytest.approx(half_mean_distance, rel=0.01)


def test_the_autoencoder_beats_principal_components():
    adata, rng = sim.scm(n_test_cells=10), np.random.default_rng(0)
    tl.fit(adata, **SCM, objective="paper", n_latent=2)
    x = adata.X[:10_000] - adata.X[:10_000].mean(0)
    axes = np.linalg.svd(x, full_matrices=False).Vh[:2]
    left = x - x @ axes.T @ axes
    first, second = rng.multivariate_normal(
        np.zeros(10), np.cov(left.T), (2, len(x)), method="eigh", check_valid="ignore"
    )
    of_components = np.linalg.norm(left - first, axis=1).mean() - np.linalg.norm(first - second, axis=1).mean() / 2
    assert adata.uns["cirrl"]["history"]["dpa"].iloc[-1] < 0.6 * of_components


def test_the_published_settings_run_and_predict_one_cell_at_a_time():
    adata = sim.scm(n_cells=100, n_test_cells=20)
    published = {
        "width": 400,
        "depth": 2,
        "batch_norm": True,
        "skip": False,
        "learning_rate": 1e-4,
        "schedule": "constant",
    }
    tl.fit(adata, **SCM, objective="paper", n_latent=2, batch_size=500, n_steps=30, env_weights="uniform", **published)
    history = adata.uns["cirrl"]["history"]
    assert history["loss"].iloc[-1] < history["loss"].iloc[0]
    np.testing.assert_allclose(history["loss"], history["dpa"] + 0.1 * history["prior"], rtol=1e-5)
    assert_same_predictions(predicted(adata[:1].copy(), adata), adata[:1])


def test_the_published_encoder_never_sees_the_response():
    first, second = sim.scm(n_cells=200), sim.scm(n_cells=200)
    second.obs["y"] = second.obs["y"].to_numpy()[::-1]
    for adata in (first, second):
        tl.fit(adata, **SCM, objective="paper", n_steps=20)
    np.testing.assert_array_equal(first.obsm["X_cirrl"], second.obsm["X_cirrl"])


def test_the_elbow():
    assert elbow(np.array([10, 1.2, 1.1, 1.05, 1])) == 1
    assert elbow(np.array([10, 6.5, 5, 3.6, 2.3, 1])) == 2


def test_non_gaussianity_is_calibrated_and_scale_free():
    rng = np.random.default_rng(0)
    measure, values = (
        Gaussianity.of(3, 20, rng),
        torch.as_tensor(rng.normal(size=(40, 100, 20, 3)), dtype=torch.float32),
    )
    env = np.arange(100) // 10
    assert 0.7 < measure(values, env).mean() < 1.2
    np.testing.assert_allclose(measure(0.01 * values + 0.1, env), measure(values, env), rtol=1e-2)
    assert measure(values.exp(), env).min() > 10


@pytest.mark.parametrize(
    "setting",
    [
        {"n_latent": 1},
        {"degree": 3, "rng": 1},
        {"n_latent": 5, "n_features": 600, "rng": 2},
        {"n_latent": 3, "n_features": 100, "noise": 0.1},
        {"mixing": "relu", "rng": 3},
        {"n_envs": 600, "n_cells": 20},
    ],
    ids=str,
)
def test_the_default_recovers_the_latents_and_their_number(setting):
    adata = sim.scm(**setting)
    tl.fit(adata, **SCM)
    assert adata.uns["cirrl"]["recipe"] == "recovered"
    assert adata.obsm["X_cirrl"].shape == adata.obsm["X_true"].shape
    assert r2(adata) > 0.98


def test_noisy_counts_get_the_ensemble(fitted):
    assert fitted.uns["cirrl"]["recipe"] == "ensemble"
    assert np.isfinite(fitted.uns["cirrl"]["history"]["dpa"].iloc[-1])


def test_the_ensemble_learns_what_ridge_cannot(logged):
    logged.obs["bent"] = 3 * np.abs(logged.X[:, 5] - np.median(logged.X[:, 5])) + 0.1 * logged.obs["fitness"]
    summary = get.summary(
        tl.cross_validate(logged, env_key="target", response="bent", n_folds=2, mask_var=logged.var_names[3:20])
    )
    assert summary.loc["cirrl", "mean_mse"] < 0.5 * summary.loc["ridge", "mean_mse"]


def test_far_from_the_training_cells_it_extrapolates_like_ridge(logged):
    rng = np.random.default_rng(0)
    logged.X = rng.normal(size=logged.shape)
    logged.X[(logged.obs["target"] == "gene0").to_numpy(), :5] += 25
    logged.obs["line"] = logged.X[:, :5].sum(1) + rng.normal(size=logged.n_obs)
    tl.fit(logged, env_key="target", response="line", holdout="gene0")
    assert abs(get.errors(logged).loc["gene0", "bias"]) < 0.06 * 125
