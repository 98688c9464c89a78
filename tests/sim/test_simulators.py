import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sc_cirrl import sim


def drives(adata, env):
    """ε + δ in one environment, from the structural equations."""
    cells = adata[adata.obs["env"] == env]
    values = np.column_stack([cells.obsm["X_true"], cells.obs["y"]])
    return values - values @ adata.uns["scm"]["dag"].T


@pytest.mark.parametrize("kind", ["gaussian", "chi2", "student"])
def test_the_test_shift_has_eta_times_the_training_moment(kind):
    adata = sim.scm(n_cells=10, n_test_cells=200_000, eta=20, test_shift=kind, dof=10)
    truth, test = adata.uns["scm"], drives(adata, "test")
    means, mean = truth["shift_means"], 20**0.5 * truth["shift_means"].mean(0)
    covariance = (
        truth["noise_covariance"]
        + 20 * (truth["shift_covariances"].mean(0) + means.T @ means / 5)
        - np.outer(mean, mean)
    )
    np.testing.assert_allclose(test.mean(0), mean, atol=0.05)
    np.testing.assert_allclose(np.cov(test.T), covariance * (1.25 if kind == "student" else 1), atol=0.4)
    assert (stats.kurtosis(test).max() > 0.5) == (kind != "gaussian")
    assert (np.abs(stats.skew(test)).max() > 0.3) == (kind == "chi2")


def test_shifts_can_spare_the_response():
    adata = sim.scm(n_cells=20_000, n_test_cells=20_000, intervene_on_response=False)
    own = [drives(adata, env)[:, -1] for env in ("control", "env1", "test")]
    np.testing.assert_allclose(
        [(values**2).mean() for values in own], adata.uns["scm"]["noise_covariance"][-1, -1], rtol=0.05
    )


def test_polynomial_features_span_the_monomials():
    assert np.linalg.matrix_rank(sim.scm(degree=3, n_features=30, n_cells=50, n_test_cells=0).X) == 9
    with pytest.raises(ValueError, match="n_features of 14 or more"):
        sim.scm(n_latent=4)


def test_a_screen_has_the_density_and_knockdowns_asked_for():
    adata = sim.screen(n_cells=6000, n_genes=300, n_perturbations=10, density=0.1)
    assert adata.X.nnz / (6000 * 300) == pytest.approx(0.1, rel=0.2)
    np.testing.assert_array_equal(adata.obs["depth"], np.ravel(adata.X.sum(1)))
    assert adata[adata.obs["target"] == "gene0", "gene0"].X.mean() < 0.5 * adata[:, "gene0"].X.mean()


def test_a_screen_written_in_blocks_is_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr("sc_cirrl.sim._truth._BLOCK_VALUES", 5000)
    size = {"n_cells": 500, "n_genes": 40, "n_perturbations": 60}
    on_disk, in_memory = sim.screen(**size, path=tmp_path / "a.h5ad").to_memory(), sim.screen(**size)
    np.testing.assert_array_equal(on_disk.X.toarray(), in_memory.X.toarray())
    np.testing.assert_array_equal(on_disk.obs, in_memory.obs)


def test_a_screen_beyond_memory_is_refused():
    with pytest.raises(ValueError, match="path="):
        sim.screen(n_cells=10**9, n_genes=20_000)


@pytest.mark.parametrize("density", [0.1, 0.8])
def test_true_effects_are_the_means_of_very_many_cells(density):
    size = {"n_genes": 20, "n_perturbations": 5, "n_null": 1, "n_proteins": 3, "n_batches": 2}
    adata = sim.screen(n_cells=210_000, **size, density=density)
    truth = adata.uns["true_effects"]
    means = adata.obs[["fitness", "score"]].join(adata.obsm["protein"]).groupby(adata.obs["target"].astype(str)).mean()
    np.testing.assert_allclose((means - means.loc["non-targeting"]).loc[truth.index], truth, atol=0.035)
    assert (truth.abs().max() > 0.06).all()
    assert (truth.loc["null0"] == 0).all()


def test_true_effects_do_not_depend_on_the_cells_drawn_and_are_saved(tmp_path):
    size = {"n_genes": 20, "n_perturbations": 5, "n_proteins": 2}
    sim.screen(n_cells=50, **size).write_h5ad(tmp_path / "few.h5ad")
    few, many = ad.read_h5ad(tmp_path / "few.h5ad"), sim.screen(n_cells=500, n_null=2, **size)
    # The score is left out because its units follow the median depth.
    pd.testing.assert_frame_equal(*(a.uns["true_effects"].drop(columns="score").head(5) for a in (few, many)))
