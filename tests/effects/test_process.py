from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from sc_cirrl._effects import EffectsModel, Process, Readouts, Shifts, Trained, _process, choose_axes

N_TRAINED, N_CONTROLS, N_CELLS = 30, 400, 100
#: The score alone, for each of three folds and for all.
HEADS = np.ones((4, 1, 2))


@pytest.fixture
def model():
    """The predictions miss a smooth function of the shifts."""
    rng = np.random.default_rng(0)
    shifts, score = rng.normal(size=(N_TRAINED, 3)), rng.normal(0, 0.3, (N_TRAINED, 2))
    trained = Trained(
        target_names=np.arange(N_TRAINED).astype(str),
        target_pairs=np.tile(np.arange(N_TRAINED)[:, None], 2),
        fold=np.arange(N_TRAINED) % 3,
        readouts=shifts,
        latents=np.zeros((N_TRAINED, 0)),
        left_out_score=score,
        score=score,
        effect=score + 0.5 * shifts[:, :2] + rng.normal(0, 0.1, score.shape),
        n_measured=np.full(score.shape, N_CELLS),
        is_own=np.zeros(score.shape, bool),
    )
    readouts = Readouts(np.eye(50, 3), np.ones(3), np.ones(3))
    return EffectsModel(readouts, np.zeros((3, 2)), np.zeros(3), N_CONTROLS, trained, np.ones(2), np.ones(2))


def exactly(readouts, overlap=None):
    overlap = sparse.csr_array((len(readouts), N_TRAINED)) if overlap is None else overlap
    return Shifts(readouts, np.full(readouts.shape, 1e-12), np.zeros((len(readouts), 2), bool), overlap, np.zeros(2))


def with_effect(model, row, change):
    effect = model.trained.effect.copy()
    effect[row] += change
    return replace(model, trained=replace(model.trained, effect=effect))


def test_the_features_give_the_dense_gaussian_process_and_its_leave_one_out_errors(model):
    process, trained = Process(model, HEADS), model.trained
    patterns = model.readouts.as_patterns(trained.readouts) / process._basis[0]
    left, variance = process._left_out(process._weights)
    for r in range(2):
        predicted = (1 + _process._SLOPE) * trained.score[:, r]
        slope = _process._SLOPE_SD * predicted
        shared = process._amplitude[r] * (_process._kernel(patterns, patterns) + _process._COMMON_MISS) + np.outer(
            slope, slope
        )
        misses, covariance = trained.effect[:, r] - predicted, shared + 1 / N_CONTROLS
        for row in range(N_TRAINED):
            others = np.arange(N_TRAINED) != row
            noisy = covariance[np.ix_(others, others)] + np.diag(1 / process._weights[others, r])
            weights = np.linalg.solve(noisy, shared[row, others])
            assert left[row, r] == pytest.approx(misses[row] - weights @ misses[others], abs=1e-5)
            assert variance[row, r] == pytest.approx(shared[row, row] - weights @ shared[row, others], abs=1e-5)


def test_misses_that_follow_the_shifts_are_corrected_in_new_perturbations(model):
    new = np.random.default_rng(1).normal(size=(200, 3))
    forecast = Process(model, HEADS).blind(exactly(new), np.zeros((200, 2)), np.full(200, -1))
    assert ((forecast.value - 0.5 * new[:, :2]) ** 2).mean() < 0.25 * np.var(0.5 * new)


def test_a_direct_effect_is_inherited_by_its_target_and_not_by_its_neighbour(model):
    twins = exactly(model.trained.readouts[[0, 0]], sparse.csr_array(([1.0], ([0], [0])), (2, N_TRAINED)))
    before, after = (
        Process(each, HEADS).informed(twins, np.zeros((2, 2))) for each in (model, with_effect(model, 0, 5))
    )
    np.testing.assert_allclose(after.value - before.value, [[5, 5], [0, 0]], atol=0.25)


def test_nothing_is_inherited_where_the_target_moves_the_genes_the_other_way(model):
    turned = exactly(-model.trained.readouts, sparse.eye_array(N_TRAINED, format="csr"))
    before, after = (
        Process(each, HEADS).informed(turned, model.trained.score) for each in (model, with_effect(model, 0, 5))
    )
    np.testing.assert_allclose(after.value[0], before.value[0], atol=0.1)


def test_a_shift_is_unexplored_only_beyond_training_and_beyond_its_sampling_error(model):
    flat = replace(model, trained=replace(model.trained, readouts=model.trained.readouts * [1, 1, 0]))
    shifts, variances = np.array([[4.0, 0, 0], [0, 0, 4], [0, 0, 4]]), np.outer([1e-4, 1e-4, 9], np.ones(3))
    assert flat.far_variance(shifts, variances).any(axis=1).tolist() == [False, True, False]


def test_the_correction_undoes_the_shrinkage_of_a_regression_on_noisy_cells():
    rng = np.random.default_rng(0)
    loadings, own_variance, state = rng.normal(0, 0.1, (200, 1)), np.ones(200), rng.normal(size=(20_000, 1))
    x = state @ loadings.T + rng.normal(size=(20_000, 200))
    readouts = Readouts.of(choose_axes(x, np.arange(len(x)) % 2, loadings, own_variance), loadings, own_variance)
    slopes, shift = readouts.slopes(x @ readouts.axes, state), loadings.T @ readouts.axes
    assert (shift @ slopes).item() < 0.7
    assert (shift @ slopes + readouts.understated(shift, slopes)).item() == pytest.approx(1, abs=0.1)


def test_the_readouts_keep_the_length_of_any_shift():
    rng = np.random.default_rng(0)
    loadings, x = rng.normal(size=(1000, 5)), rng.normal(size=(500, 1000))
    axes = choose_axes(x, np.arange(500) % 10, loadings, np.ones(1000))
    assert axes.shape == (1000, 64)
    assert ((x @ axes) ** 2).sum() == pytest.approx((x**2).sum(), rel=0.05)
