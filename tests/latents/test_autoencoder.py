import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import cells_of
from scipy.linalg import subspace_angles
from scipy.special import gamma as gamma_function
from sklearn.decomposition import PCA

from sc_cirrl import sim, tl
from sc_cirrl._latents import learn_representation
from sc_cirrl._latents._autoencoder import Axes, _Guidance
from sc_cirrl._latents._training import LATENT_SCALE
from sc_cirrl._utils._networks import Training

N_CELLS, N_GENES, N_ENVS = 4000, 80, 10
ENV = np.arange(N_CELLS) % N_ENVS


def screen(n_programs, seed=0):
    """Genes that share some programs, with noise of their own."""
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(N_CELLS, n_programs)) @ rng.normal(size=(n_programs, N_GENES))
    return 0.8 * shared / max(n_programs, 1) ** 0.5 + rng.normal(size=(N_CELLS, N_GENES))


def learn(x, n_latent=None, depth=None, **training):
    cells = cells_of(x.astype(np.float32), np.empty((len(x), 0)), ENV)
    cells = cells if depth is None else replace(cells, depth=depth[:, None].astype(np.float32))
    found = learn_representation(
        cells,
        np.arange(x.shape[1]),
        objective="auto",
        n_latent=n_latent,
        training=Training(**training),
        rng=np.random.default_rng(0),
    )
    assert found.recipe == "autoencoder"
    return found, found.encoder(cells.x, cells.depth)


def distance(z, env):
    """The Mahalanobis distance of an environment from the controls."""
    shift = z[env == ENV].mean(0) - z[ENV == 0].mean(0)
    return (shift @ np.linalg.solve(np.cov(z[ENV == 0].T), shift)) ** 0.5


@pytest.mark.parametrize(("n_programs", "size"), [(0, 2), (3, 3), (12, 12)])
def test_the_size_is_the_number_of_programs(n_programs, size):
    found, z = learn(screen(n_programs))
    assert z.shape[1] == size
    assert found.elbow.query("loss == 0")["n_latent"].min() == (n_programs or 1)


def test_a_small_panel_keeps_a_bottleneck():
    assert learn(screen(0)[:, :8] + np.eye(N_ENVS, 8)[ENV])[1].shape[1] == 4


def test_latents_are_centred_uncorrelated_and_in_order_of_importance():
    z = learn(screen(6))[1]
    np.testing.assert_allclose(z.mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(np.corrcoef(z.T), np.eye(6), atol=1e-3)
    assert (np.diff(z.std(0)) < 0).all()


def test_a_shift_that_principal_components_miss_gets_a_latent_unless_alpha_is_zero():
    x = screen(5)
    x[ENV == 3, :4] += 1
    components = PCA(5).fit_transform(x)
    assert distance(learn(x, 5)[1], 3) > 1.7 > 2 * distance(components, 3)
    assert subspace_angles(learn(x, 5, alpha=0)[1], components).max() < 0.1


def test_depth_is_kept_out_without_losing_a_perturbation_that_changes_it():
    rng = np.random.default_rng(1)
    depth = rng.uniform(-2, 2, N_CELLS) + 2 * (ENV == 1)
    x = screen(3) + np.outer(ENV == 1, rng.normal(0, 0.5, N_GENES))
    z = learn(x + np.outer(depth, rng.normal(size=N_GENES)), depth=depth)[1]
    np.testing.assert_allclose(z, learn(x, depth=depth)[1], atol=0.05)
    assert np.abs(np.corrcoef(depth[ENV != 1], z[ENV != 1].T)[0, 1:]).max() < 0.02
    assert distance(z, 1) == pytest.approx(distance(learn(x)[1], 1), rel=0.05)


def test_a_misread_or_constant_depth_does_no_harm():
    x, depth = screen(3) + 5, np.full(N_CELLS, 7.3)
    depth[:5] = -10
    np.testing.assert_allclose(learn(x, depth=depth)[1], learn(x)[1], atol=0.01)


def test_the_history_has_the_energy_scores_of_a_gaussian_screen():
    def half_mean_distance(size):
        return gamma_function((size + 1) / 2) / gamma_function(size / 2)

    x = screen(0)[:, :10]
    last = learn(x, 4)[0].history.iloc[-1]
    assert last["dpa"] == pytest.approx(half_mean_distance(6), rel=0.05)
    assert last["prior"] == pytest.approx(LATENT_SCALE * half_mean_distance(4), rel=0.05)
    assert last["loss"] == pytest.approx(last["dpa"] + 0.1 * last["prior"])


def test_training_fits_each_perturbation_its_own_spread():
    x = screen(4) * np.where(ENV < 5, 0.3, 1)[:, None] + np.eye(N_ENVS, N_GENES)[ENV]
    found = learn(x, 4)[0]
    assert len(found.history) >= 10
    assert (found.history.iloc[-1] < 0.995 * found.history.iloc[0])[["loss", "prior"]].all()
    assert found.gaussians.sd[:5, 0].max() < found.gaussians.sd[5:, 0].min()


def test_training_that_only_harms_keeps_the_start(monkeypatch):
    monkeypatch.setattr("sc_cirrl._latents._training._LEARNING_RATE", 3)
    wild, z = learn(screen(4))
    monkeypatch.setattr("sc_cirrl._latents._training._LEARNING_RATE", 0)
    assert wild.history["loss"].nunique() == 1
    np.testing.assert_array_equal(z, learn(screen(4))[1])


def test_the_decoder_and_the_gaussians_describe_the_cells():
    rng, depth = np.random.default_rng(1), np.random.default_rng(2).normal(size=N_CELLS)
    x = 3 + screen(4) + np.outer(ENV == 2, rng.normal(0, 0.3, N_GENES)) + np.outer(depth, rng.normal(0, 0.5, N_GENES))
    found, z = learn(x, depth=depth)
    decoder = found.decoder
    covariance = decoder.loadings @ decoder.loadings.T + np.diag(decoder.own_variance)
    assert np.linalg.norm(covariance - np.cov(x.T)) < 0.05 * np.linalg.norm(np.cov(x.T))
    np.testing.assert_allclose(decoder.mean, x.mean(0), atol=1e-4)
    np.testing.assert_allclose(found.programs * z.std(0), np.linalg.lstsq(z, x - x.mean(0))[0].T * z.std(0), atol=0.06)
    np.testing.assert_allclose(found.gaussians.mean[2], z[ENV == 2].mean(0), atol=1e-3)
    np.testing.assert_allclose(found.gaussians.sd[0], z[ENV == 0].std(0), rtol=0.15)


def test_a_mere_knockdown_gives_its_latent_one_gene():
    x, is_own = screen(0).astype(np.float32), np.eye(N_ENVS, N_GENES, dtype=bool)
    x[ENV == 3, 3] -= 2
    x -= x.mean(0)
    axes = Axes.of(x, np.random.default_rng(0))
    evidence = _Guidance.of(x, cells_of(x, x[:, :0], ENV), is_own, axes, None)
    assert not evidence.is_evident.any()
    np.testing.assert_allclose(evidence.means, -2 * axes.weight[[3]], rtol=0.15)


def test_the_default_fit_of_a_screen_needs_no_torch():
    script = (
        "import sys, sc_cirrl; a = sc_cirrl.sim.screen(n_cells=800, n_genes=60, n_perturbations=5);"
        "sc_cirrl.tl.fit(a, env_key='target'); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_chance_shifts_are_rarely_evident_even_in_sparse_genes():
    rng = np.random.default_rng(0)
    x = np.log1p(rng.poisson(np.exp(np.tile(screen(3), (10, 1)) - 3))).astype(np.float32)
    env = np.maximum(rng.permutation(len(x)) % 2400 - 400, 0)
    x[env > 1000, :10] += 1
    x -= x.mean(0)
    is_evident = _Guidance.of(
        x, cells_of(x, x[:, :0], env), np.zeros((2000, N_GENES), bool), Axes.of(x, rng), None
    ).is_evident
    assert is_evident[1001:].all()
    assert is_evident[:1001].sum() < 6


def test_none_of_thousands_of_idle_perturbations_is_evident():
    rng, env = np.random.default_rng(0), np.maximum(np.arange(60_000) % 6000 - 999, 0)
    x = rng.standard_normal((len(env), 20), np.float32)
    cells = cells_of(x, x[:, :0], env)
    assert not _Guidance.of(x, cells, np.zeros((5001, 20), bool), Axes.of(x, rng), None).is_evident.any()


def test_more_latents_than_directions_are_refused():
    x = np.column_stack([screen(0)[:, :3], np.ones((N_CELLS, 5))])
    assert np.isfinite(learn(x, 3)[1]).all()
    with pytest.raises(ValueError, match="more than the 3 directions"):
        learn(x, 4)


def test_the_response_does_not_shape_the_latents(counts):
    free = tl.fit(counts, env_key="target", copy=True)
    tl.fit(counts, env_key="target", response="fitness", n_steps=5)
    np.testing.assert_allclose(counts.obsm["X_cirrl"], free.obsm["X_cirrl"], atol=1e-4)


def test_the_latents_hold_the_true_programs_and_neither_depth_nor_batch():
    def explained(target):
        design = np.column_stack([adata.obsm["X_cirrl"], np.ones(adata.n_obs)])
        return 1 - (target - design @ np.linalg.lstsq(design, target)[0]).var(0) / target.var(0)

    adata = sim.screen(n_cells=4000, n_genes=300, n_perturbations=10, n_programs=4, n_batches=2)
    tl.fit(adata, env_key="target", batch_key="batch")
    assert explained(adata.obsm["X_true"]).min() > 0.6
    assert explained(adata.obs["batch"].cat.codes.to_numpy(float)) < 0.03
    assert explained(np.log(adata.obs["depth"].to_numpy())) < 0.1
