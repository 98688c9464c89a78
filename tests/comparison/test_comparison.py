import numpy as np
import pytest
from scipy import sparse, stats

from sc_cirrl._comparison import Design, adjusted, compare, pvalue_of_differing


def labelled(group, **arguments):
    """Group 0 is the controls, and −1 takes no part."""
    return Design.of(group[:, None] == np.arange(1, group.max() + 1), group >= 0, **arguments)


def test_one_label_in_each_cell_gives_welchs_difference():
    rng = np.random.default_rng(0)
    group = rng.integers(-1, 4, 5000)
    y = rng.normal(size=(5000, 1)) * (1 + group[:, None] ** 2) + 100
    found = compare(labelled(group), y)
    for label in (1, 2, 3):
        ours, controls = y[group == label, 0], y[group == 0, 0]
        assert found.shift[label - 1, 0] == pytest.approx(ours.mean() - controls.mean(), abs=1e-6)
        assert found.variance[label - 1, 0] == pytest.approx(stats.sem(ours) ** 2 + stats.sem(controls) ** 2, rel=0.1)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_it_is_least_squares_also_from_streamed_sums(is_weighted):
    rng = np.random.default_rng(0)
    carries, batch = rng.random((3000, 6)) < 0.3, rng.integers(3, size=3000)
    carries[carries[:, 5], :5] = False  # this one shares no cell
    weights, x = rng.uniform(1, 5, 3000) ** is_weighted, sparse.csr_array(rng.poisson(1, (3000, 2)).astype(float))
    design = Design.of(carries, np.ones(3000, bool), batch).weighted(weights)
    sums = sum(design.sums(rows, x[rows]) for rows in np.array_split(np.arange(3000), 4)).toarray()
    terms = np.column_stack([carries, np.eye(3)[batch]])
    inverse = np.linalg.inv(terms.T * weights @ terms)
    np.testing.assert_allclose(design.solve(sums)[:6], (inverse @ terms.T @ x)[:6], atol=1e-4)
    np.testing.assert_allclose(design.noise, np.diag(inverse)[:6], rtol=1e-3)


def test_each_column_skips_its_own_missing_cells():
    rng = np.random.default_rng(0)
    group, y = rng.integers(4, size=400), rng.normal(size=(400, 3))
    y[::3, 1], y[group == 2, 2] = np.nan, np.nan
    found = compare(labelled(group), y)
    alone = compare(labelled(group[~np.isnan(y[:, 1])]), y[~np.isnan(y[:, 1]), 1:2])
    np.testing.assert_allclose(found.pvalue[:, 1], alone.pvalue[:, 0])
    assert (found.n_cells[1, 2], found.variance[1, 2]) == (0, np.inf)
    assert np.isnan(found.pvalue[1, 2])


def test_a_batchs_level_grows_less_sure_smoothly_as_its_controls_dwindle():
    def noise(n_controls):
        group = np.repeat([0, 1, 0, 2], [500, 100, n_controls, 100])
        return labelled(group, batch=(np.arange(len(group)) >= 600).astype(int)).noise[1]

    assert [noise(n) for n in (9, 10, 50)] == pytest.approx([0.01 + 1 / n for n in (9, 10, 50)], rel=0.02)
    assert noise(0) > 9


def test_targets_that_always_come_together_are_not_told_apart():
    carries = np.repeat([[0, 0], [1, 1]], 100, axis=0)
    y = np.random.default_rng(0).normal(size=(200, 1)) + carries[:, :1]
    assert (compare(Design.of(carries, np.ones(200, bool)), y).pvalue > 0.5).all()


@pytest.mark.parametrize("size", [3, 10, 50])
def test_small_groups_of_skewed_cells_give_no_more_small_pvalues_than_they_should(size):
    rng = np.random.default_rng(size)
    group = np.append(np.zeros(2000, int), np.repeat(np.arange(1, 201), size))
    y = np.log1p(5 * rng.negative_binomial(0.3, 0.3 / (0.3 + np.geomspace(0.01, 2, 100)), (len(group), 100)))
    pvalue = compare(labelled(group), y).pvalue
    assert all(np.mean(pvalue < level) < 1.2 * level for level in (0.05, 0.001))


@pytest.mark.parametrize("are_shared", [False, True], ids=["wells", "donors"])
def test_the_spread_between_replicates_enters_the_error(are_shared):
    rng = np.random.default_rng(0)
    group, copy = rng.integers(30, size=9000), rng.integers(4, size=9000)
    y = (
        rng.normal(size=(9000, 200))
        + rng.normal(0, 0.3, (120, 200))[4 * group + copy]
        + 2.0 * are_shared * copy[:, None]
    )
    found = compare(labelled(group, replicate=copy if are_shared else 4 * group + copy), y)
    assert np.mean(found.shift**2) / found.variance.mean() == pytest.approx(0.9, abs=0.15)
    assert np.mean(found.pvalue < 0.05) < 0.06
    assert np.mean(compare(labelled(group), y).pvalue < 0.05) > 0.06


def test_differing_is_the_z_test_for_two_contexts():
    values, variances = np.array([[1.0, 1], [0, 0], [7, 7]]), np.array([[0.1, 0.1], [0.15, np.inf], [np.inf] * 2])
    np.testing.assert_allclose(pvalue_of_differing(values, variances), [2 * stats.norm.sf(2), np.nan])


def test_the_adjustment_is_scipys_over_the_tests_that_were_made():
    pvalues = np.random.default_rng(0).random((50, 2)) ** 3
    pvalues[::5, 0] = np.nan
    for found, column in zip(adjusted(pvalues).T, pvalues.T, strict=True):
        np.testing.assert_allclose(found[~np.isnan(column)], stats.false_discovery_control(column[~np.isnan(column)]))
        assert np.isnan(found[np.isnan(column)]).all()
