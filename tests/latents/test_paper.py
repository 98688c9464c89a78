import numpy as np
import pytest
import torch
from helpers import assert_same_predictions, predicted
from scipy.special import gamma as gamma_function

from sc_cirrl import sim, tl
from sc_cirrl._latents._paper import elbow, energy_score

SCM = {"env_key": "env", "response": "y", "holdout": "test"}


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
