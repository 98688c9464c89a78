import numpy as np
import pytest
from helpers import cells_of

from sc_cirrl._effects import Design, GeneModel
from sc_cirrl._effects._programs import OWN_SHARE, Programs
from sc_cirrl._utils._groups import group_means

N_GENES, N_CELLS = 40, 40_000


@pytest.fixture(scope="module")
def factor_model():
    """Two programs, each gene's noise, and cells in which no perturbation does anything."""
    rng = np.random.default_rng(0)
    loadings, noise_sd = 0.25 * rng.normal(size=(2, N_GENES)), rng.uniform(0.8, 1.2, N_GENES)
    z = rng.normal(size=(N_CELLS, 2))
    return loadings, noise_sd, z, (z @ loadings + noise_sd * rng.normal(size=(N_CELLS, N_GENES))).astype(np.float32)


def gene_model(x, y):
    env = np.arange(len(x)) % 4
    return GeneModel.fit(cells_of(x, y, env), group_means(x, env, 4), np.bincount(env), np.zeros((4, x.shape[1]), bool))


def averaged_and_corrected(x, y, shift):
    """The least-squares prediction of a noiseless shift's effect, and the same with the shrinkage undone."""
    genes, averaged = gene_model(x, y), shift @ np.linalg.lstsq(x, y)[0]
    shifts = genes.basis.summarise(shift[None], np.array([1e-6]), np.zeros((1, len(shift)), bool))
    return averaged, averaged + Design.of_shifts(np.zeros(1), shifts, genes, 0).prior[0]


def test_programs_recover_the_noise_and_the_shared_covariance(factor_model):
    loadings, noise_sd, _, x = factor_model
    programs = Programs.fit(np.cov(x.T), len(x))
    found = programs.axes * programs.noise_sd[:, None]
    np.testing.assert_allclose(programs.noise_sd, noise_sd, rtol=0.04)
    np.testing.assert_allclose(found * programs.signal @ found.T, loadings.T @ loadings, atol=0.04)


def test_imputing_and_whitening_agree_with_the_dense_covariance(factor_model):
    x = factor_model[3].astype(float)
    programs, is_missing = Programs.fit(np.cov(x.T), len(x)), np.arange(N_GENES) < 2
    covariance = programs.axes * programs.signal @ programs.axes.T + OWN_SHARE * np.eye(N_GENES)
    expected = covariance[:2, 2:] @ np.linalg.solve(covariance[2:, 2:], x[0, 2:])
    np.testing.assert_allclose(programs.imputed(x[:1], is_missing[None])[0], np.r_[expected, x[0, 2:]], atol=1e-8)
    np.testing.assert_allclose((programs.whitened(x[:1]) ** 2).sum(), x[0] @ np.linalg.solve(covariance, x[0]))


def test_the_shrinkage_of_a_program_is_undone(factor_model):
    loadings, _, z, x = factor_model
    averaged, corrected = averaged_and_corrected(x, z[:, 0], loadings[0])
    assert averaged < 0.75
    assert corrected == pytest.approx(1, abs=0.06)


def test_a_response_that_is_a_sum_of_genes_has_no_shrinkage_to_undo(factor_model):
    loadings, _, _, x = factor_model
    averaged, corrected = averaged_and_corrected(x, x[:, :3].sum(1), loadings[0])
    assert corrected == pytest.approx(averaged, abs=0.01)


def test_effects_on_the_response_and_unmeasured_cells_do_not_enter(factor_model):
    _, _, z, x = factor_model
    env = np.arange(len(x)) % 4
    slopes = gene_model(x, np.column_stack([z[:, 0], z[:, 0] + 5 * env, np.where(env == 1, np.nan, z[:, 0])]))
    plain, shifted, gapped = slopes.basis.program_slopes.T
    np.testing.assert_allclose(shifted, plain, atol=1e-4)
    np.testing.assert_allclose(gapped, plain, atol=0.015)
