import numpy as np
import pytest
from scipy import stats

from sc_cirrl._latents import Contrast


def contrast(z, group, batch=None):
    return Contrast.of(z, group, 0, np.zeros(len(z), int) if batch is None else batch)


def test_with_one_latent_and_no_clipping_it_is_the_t_test(monkeypatch):
    monkeypatch.setattr("sc_cirrl._latents._distances._UNCLIPPED_SHARE", 1)
    group, z = np.repeat([0, 1], [40, 8]), np.random.default_rng(0).normal(size=(48, 1))
    z[0], z[40:] = 5, z[40:] + 0.7
    assert contrast(z, group).pvalues()[1] == pytest.approx(stats.ttest_ind(z[:40, 0], z[40:, 0]).pvalue)


def test_the_distance_is_the_true_one_for_small_and_large_groups():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(502), [5000, 5000, *[10] * 500])
    z = rng.normal(size=(len(group), 10)) + np.outer(group > 0, np.eye(10)[0]) * 2
    distances = contrast(z @ rng.normal(size=(10, 10)), group).distances()
    np.testing.assert_allclose([*distances[:2], (distances[2:] ** 2).mean() ** 0.5], [0, 2, 2], atol=0.06)


@pytest.mark.parametrize("size", [2, 16])
def test_wild_cells_make_no_hits(size):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(2001), [10_000, *[12] * 2000])
    pvalues = contrast(rng.lognormal(0, 1.5, (len(group), size)), group).pvalues()[1:]
    assert 0.03 < (pvalues < 0.05).mean() < 0.07
    assert (pvalues < 0.001).mean() < 0.004


def test_a_perturbation_in_one_batch_has_the_noise_of_that_batchs_controls():
    rng, batch = np.random.default_rng(0), np.repeat(np.arange(400), 50)
    group = np.where(np.arange(len(batch)) % 50 < 10, 0, batch + 1)
    z = rng.normal(size=(len(batch), 4)) + rng.normal(size=(400, 4))[batch]
    stratified = contrast(z, group, batch)
    np.testing.assert_allclose(stratified.matching.noise[1:], 1 / 40 + 1 / 10)
    assert (stratified.pvalues()[1:] < 0.05).mean() < 0.07


def test_few_controls_give_a_valid_test_or_none():
    rng, group = np.random.default_rng(0), np.repeat([0, 1], [12, 30])
    pvalues = np.array([contrast(rng.normal(size=(42, 32)), group).pvalues()[1] for _ in range(400)])
    assert 0.02 < (pvalues < 0.05).mean() < 0.08
    assert np.isnan(contrast(rng.normal(size=(32, 4)), group[10:]).pvalues()).all()
