import numpy as np
import pytest
from scipy import sparse, stats

from sc_cirrl._comparison import Design
from sc_cirrl._latents._map import Departures, LatentFit, blocks


def regression(z, group, batch=None, replicate=None):
    carries = sparse.csr_array((np.ones(len(group)), (np.arange(len(group)), group)))[:, 1:]
    return LatentFit.of(Design.of(carries, np.ones(len(z), bool), batch, replicate), z)


def shifts(*arguments, **keywords):
    return Departures.of(regression(*arguments, **keywords))


def test_with_many_cells_it_is_the_chi_squared_test():
    rng, group = np.random.default_rng(0), np.repeat([0, 1], [20_000, 3000])
    z = rng.normal(size=(len(group), 3)) @ rng.normal(size=(3, 3))
    z[group == 1] = 0.9 * z[group == 1] + 0.02 * z[0]
    shift = z[group == 1].mean(0) - z[group == 0].mean(0)
    statistic = shift @ np.linalg.solve(np.cov(z[group == 0].T), shift) / (1 / 3000 + 1 / 20_000)
    assert regression(z, group).pvalues()[0] == pytest.approx(stats.chi2.sf(statistic, 3), rel=0.02)


def test_the_distance_is_the_true_one_for_small_and_large_groups():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(502), [5000, 5000, *[10] * 500])
    z = rng.normal(size=(len(group), 10)) + np.outer(group > 0, np.eye(10)[0]) * 2
    distances = shifts(z @ rng.normal(size=(10, 10)), group).distance
    np.testing.assert_allclose([distances[0], (distances[1:] ** 2).mean() ** 0.5], 2, atol=0.06)


@pytest.mark.parametrize("size", [2, 16])
@pytest.mark.parametrize("n_cells", [3, 12])
def test_wild_cells_make_no_hits_and_no_blocks(size, n_cells):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(2001), [10_000, *[n_cells] * 2000])
    found = shifts(rng.lognormal(0, 1.5, (len(group), size)), group)
    assert (found.pvalue < 0.05).mean() < 0.06
    assert found.padj.min() > 0.05
    assert (blocks(found.direction, np.argsort(found.pvalue)) < 0).all()


def test_p_values_of_gaussian_cells_are_nearly_uniform_and_tiny_groups_get_none():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(2003), [20_000, 1, 2, *[30] * 2000])
    found = shifts(rng.normal(size=(len(group), 8)), group)
    assert np.isnan(found.pvalue[:2]).all()
    assert not found.direction[:2].any()
    assert 0.025 < (found.pvalue[2:] < 0.05).mean() < 0.055


def test_a_perturbation_in_one_batch_has_the_noise_of_that_batchs_controls():
    rng, batch = np.random.default_rng(0), np.repeat(np.arange(400), 50)
    group = np.where(np.arange(len(batch)) % 50 < 10, 0, batch + 1)
    z = rng.normal(size=(len(batch), 4)) + rng.normal(size=(400, 4))[batch]
    assert (shifts(z, group, batch).pvalue < 0.05).mean() < 0.07


def test_few_controls_give_a_valid_test_or_none():
    rng, group = np.random.default_rng(0), np.repeat([0, 1], [12, 30])
    pvalues = np.array([shifts(rng.normal(size=(42, 8)), group).pvalue[0] for _ in range(100)])
    assert (pvalues < 0.05).mean() < 0.08
    assert np.isnan(shifts(rng.normal(size=(32, 32)), group[10:]).pvalue).all()


def test_wells_that_differ_along_one_program_make_no_hits():
    rng, well = np.random.default_rng(0), np.repeat(np.arange(330), 40)
    group = np.maximum(well // 3 - 9, 0)
    z = rng.normal(size=(len(well), 8)) + np.outer(rng.normal(0, 0.3, 330)[well], np.ones(8))
    z[group == 1, 0] += 1.5
    assert (shifts(z, group).pvalue[1:] < 0.05).mean() > 0.5
    found = shifts(z, group, replicate=well)
    assert (found.pvalue[1:] < 0.05).mean() < 0.06
    assert found.padj[0] < 0.01


def test_blocks_reach_beyond_the_clearest_perturbations():
    kind = np.concatenate([np.arange(400) % 2, [1, 2, 3, 3, 3, 4, 4]])
    direction = np.eye(5, 4)[kind] * 0.9
    assert blocks(direction, np.arange(len(kind))).tolist() == np.array([1, 0, -1, 2, -1])[kind].tolist()
