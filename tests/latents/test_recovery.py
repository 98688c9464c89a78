import numpy as np
import pytest
import torch
from helpers import cells_of

from sc_cirrl import sim
from sc_cirrl._latents import learn_representation
from sc_cirrl._latents._charts import Surface, lbfgs
from sc_cirrl._latents._recovery import Gaussianity
from sc_cirrl._utils._networks import Training


def recovered(responses=lambda y: y, **setting):
    """The latents of a simulation's training cells, once they are known to be the true ones up to an affine map."""
    adata = sim.scm(n_test_cells=10, **setting)
    adata = adata[adata.obs["split"] == "train"]
    env = np.unique(adata.obs["env"].cat.codes, return_inverse=True)[1]
    cells = cells_of(np.array(adata.X, np.float32), responses(adata.obs[["y"]].to_numpy()), env)
    found = learn_representation(
        cells,
        np.arange(adata.n_vars),
        objective="auto",
        n_latent=None,
        training=Training(),
        rng=np.random.default_rng(0),
    )
    z, truth = found.encoder(cells.x, cells.depth), np.asarray(adata.obsm["X_true"])
    assert found.recipe == "recovered"
    assert z.shape == truth.shape
    assert found.programs.shape == (adata.n_vars, z.shape[1])
    design = np.column_stack([z, np.ones(len(z))])
    assert ((truth - design @ np.linalg.lstsq(design, truth)[0]).var(0) / truth.var(0)).mean() < 0.02
    return z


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
    recovered(**setting)


@pytest.mark.parametrize(
    "responses", [np.square, lambda y: np.where(y > 0, y, np.nan), lambda y: np.hstack([y, y > 0, 0 * y])]
)
def test_a_polynomial_mixing_is_solved_whatever_the_responses(responses):
    np.testing.assert_array_equal(recovered(responses), recovered(lambda y: y[:, :0]))


def test_the_search_gives_up_a_response_that_is_not_gaussian():
    recovered(lambda y: np.hstack([y * y, np.where(y > 0, y, np.nan)]), mixing="relu", n_latent=1, n_cells=600)


def test_noisy_counts_lie_on_no_surface(logged):
    assert Surface.of(logged.X) is None


def test_non_gaussianity_is_calibrated_and_scale_free():
    rng = np.random.default_rng(0)
    measure, env = Gaussianity.of(3, 20, rng), np.arange(100) // 10
    values = torch.as_tensor(rng.normal(size=(40, 100, 20, 3)), dtype=torch.float32)
    assert 0.7 < measure(values, env).mean() < 1.2
    np.testing.assert_allclose(measure(0.01 * values + 0.1, env), measure(values, env), rtol=1e-2)
    assert measure(values.exp(), env).min() > 10


def test_a_descent_records_the_losses_of_its_own_steps():
    def objective(point):
        return np.cosh(point).sum(), np.sinh(point)

    start = np.array([[1.0, -2.0, 3.0]])
    by_length = [objective(lbfgs(objective, start, n_steps).point)[0] for n_steps in (1, 2, 3)]
    np.testing.assert_allclose(lbfgs(objective, start, 3).losses, [objective(start)[0], *by_length])
