from dataclasses import replace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import cells_of
from scipy.spatial.distance import cdist
from sklearn.linear_model import BayesianRidge

from sc_cirrl import get, sim, tl
from sc_cirrl._predictor import Novelty, Standardiser
from sc_cirrl._predictor._networks import Examples, backpropagate
from sc_cirrl._predictor._ridge import RidgeSolver, conjugate_gradients, fit_ridges
from sc_cirrl._utils._networks import Training, adamw, forward, new_layers

AS_IS = Standardiser(np.float32(0), np.float32(1))


@pytest.mark.parametrize(("n_responses", "n_side"), [(1, 0), (3, 2)])
def test_the_written_gradients_are_torchs(n_responses, n_side):
    rng = np.random.default_rng(0)
    layers = new_layers(2, [5, 7, 4, n_responses + n_side], rng) | {"gain": np.zeros((2, 1, n_responses))}
    layers = {name: rng.normal(size=array.shape) for name, array in layers.items()}
    batch = Examples(*(rng.normal(size=(2, 30, n)) for n in (5, n_responses, n_responses + n_side)))
    batch.y[:, :4, 0] = np.nan
    gradients = {name: np.empty_like(array) for name, array in layers.items()}
    backpropagate(layers, batch, 0.3, gradients)

    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in layers.items()}
    inputs, from_others, y = map(torch.tensor, (batch.inputs, batch.from_others, batch.y))
    scaled = torch.nn.functional.pad(from_others * leaves["gain"], (0, n_side))
    errors = (forward(leaves, inputs) + scaled - y)[~y.isnan()]
    norms = torch.cat([leaves["weight0"], leaves["skip"]], 2).norm(dim=2)
    (errors.square().sum() / 30 + 0.3 * norms.sum()).backward()
    for name, leaf in leaves.items():
        np.testing.assert_allclose(gradients[name], leaf.grad, rtol=1e-6, atol=1e-8)


def test_the_descent_is_torchs_adamw():
    ours, theirs = np.array([3.0, -1.0]), torch.tensor([3.0, -1.0], dtype=torch.float64, requires_grad=True)
    settings = {"n_steps": 40, "learning_rate": 0.05, "weight_decay": 0.1, "training": Training(schedule="constant")}
    adamw(ours, lambda: (4 * ours**3, {"loss": ours[:1] ** 4}), **settings)
    optimiser = torch.optim.AdamW([theirs], 0.05, weight_decay=0.1)
    for _ in range(40):
        optimiser.zero_grad()
        (theirs**4).sum().backward()
        optimiser.step()
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)


def test_conjugate_gradients_solve_each_column():
    rng = np.random.default_rng(0)
    gram, penalty, cross = np.cov(rng.normal(size=(8, 50))), rng.random((8, 3)), rng.normal(size=(8, 3))
    expected = [np.linalg.solve(gram + np.diag(own), column) for own, column in zip(penalty.T, cross.T, strict=True)]
    np.testing.assert_allclose(conjugate_gradients(gram, penalty, cross, 0 * cross).T, expected, atol=1e-8)


def test_a_penalty_for_each_gene_beats_one_for_all_on_a_sparse_truth():
    rng = np.random.default_rng(0)
    x, truth = rng.normal(size=(600, 200)), (np.arange(200) < 4) * 0.5
    y = x @ truth + rng.normal(size=600)
    ours = RidgeSolver(x.T @ x / 600, 600)(x.T @ y[:, None] / 600, np.array([y @ y / 600])).coef[:, 0]
    assert ((ours - truth) ** 2).sum() < 0.5 * ((BayesianRidge().fit(x, y).coef_ - truth) ** 2).sum()


@pytest.mark.parametrize("missing", [0.1, 0.7])
def test_ridges_are_not_shrunk_by_missing_values(missing):
    rng = np.random.default_rng(0)
    x, truth = rng.normal(size=(4000, 5)).astype(np.float32), rng.normal(size=(5, 3))
    y = (x @ truth + 0.1 * rng.normal(size=(4000, 3))).astype(np.float32)
    y[:, 1:][rng.random((4000, 2)) < missing] = np.nan
    coef = fit_ridges(x, AS_IS, y, np.ones((1, 4000), np.float32), np.ones((1, 5), bool)).coef[0]
    np.testing.assert_allclose(coef, truth, atol=0.04)


def test_each_models_ridge_fills_in_missing_values_as_if_it_were_alone():
    rng = np.random.default_rng(0)
    x = (1 + rng.normal(size=(900, 6))).astype(np.float32)
    y = (x - 1) @ rng.normal(size=(6, 4)) + rng.normal(size=(900, 4))
    y = np.where(rng.random(y.shape) < 0.1, np.nan, y).astype(np.float32)
    weights, is_allowed = np.float32([np.arange(900) < 500, np.ones(900)]), np.arange(6) >= [[2], [0]]
    together = fit_ridges(x, AS_IS, y, weights, is_allowed).coef[0]
    alone = fit_ridges(x[:500, 2:], AS_IS, y[:500], weights[:1, :500], is_allowed[:1, 2:]).coef[0]
    np.testing.assert_allclose(together[2:], alone, atol=1e-4)


def test_novelty_is_the_distance_to_the_nearest_centre_of_the_other_folds():
    rng = np.random.default_rng(0)
    centres, points = rng.normal(size=(3, 5, 4)), rng.normal(size=(20, 4))
    known = [centres[[1, 2]], centres[[0, 2]], centres[[0, 1]], centres]
    expected = [cdist(points, own.reshape(-1, 4), "sqeuclidean").min(1) / 2 for own in known]
    np.testing.assert_allclose(Novelty(centres, 2.0)(points), expected)


def test_a_folds_ridge_is_blind_to_its_cells_and_to_genes_not_allowed():
    rng = np.random.default_rng(0)
    cells = cells_of(*rng.normal(size=(2, 400, 3)).astype(np.float32), np.arange(400) % 4)
    changed = replace(cells, y=np.where(cells.fold[:, None] == 0, 9, cells.y))
    weights, is_allowed = np.float32([cells.visible_to(0), np.ones(400)]), np.array([[1, 0, 1], [1, 1, 1]], bool)
    before, after = (fit_ridges(cells.x, AS_IS, part.y, weights, is_allowed).coef for part in (cells, changed))
    np.testing.assert_array_equal(before[0], after[0])
    assert not before[0, 1].any()
    assert not np.allclose(before[1], after[1])


def test_it_learns_what_ridge_cannot(logged):
    logged.obs["bent"] = 3 * np.abs(logged.X[:, 5] - np.median(logged.X[:, 5])) + 0.1 * logged.obs["fitness"]
    table = tl.cross_validate(logged, env_key="target", response="bent", n_folds=2, mask_var=logged.var_names[3:20])
    mse = get.summary(table)["mean_mse"]
    assert mse["cirrl"] < 0.5 * mse["ridge"]


def test_far_from_the_training_cells_it_extrapolates_like_ridge(logged):
    rng = np.random.default_rng(0)
    logged.X = rng.normal(size=logged.shape)
    logged.X[(logged.obs["target"] == "gene0").to_numpy(), :5] += 25
    logged.obs["line"] = logged.X[:, :5].sum(1) + rng.normal(size=logged.n_obs)
    tl.fit(logged, env_key="target", response="line", holdout="gene0")
    assert abs(get.errors(logged).loc["gene0", "bias"]) < 0.06 * 125


@pytest.mark.parametrize("curve", [0, 0.3])
def test_stage_2_is_kept_only_for_a_response_that_the_latents_do_not_explain(curve):
    rng, env = np.random.default_rng(1), np.arange(2400) % 8
    z = 0.5 * rng.normal(size=(2400, 2)) + 1.5 * rng.normal(size=(8, 2))[env]
    y = z[:, 0] + curve * z[:, 1] ** 2 + 0.2 * rng.normal(size=2400)
    x = z @ rng.normal(size=(2, 20)) + 0.01 * rng.normal(size=(2400, 20))
    adata = ad.AnnData(x, obs=pd.DataFrame({"env": env, "y": y}).rename(index=str))
    tl.fit(adata, env_key="env", response="y", control=0, mask_obs=np.arange(2400) < 1600)
    assert get.responses(adata).loc["y", "uses_score"] == bool(curve)
    assert ((adata.obs["cirrl_pred"] - y)[1600:] ** 2).mean() < 2 * 0.2**2


@pytest.mark.parametrize("seed", range(4))
def test_a_state_that_one_perturbation_alone_reaches_is_predicted_by_the_models_that_saw_it(seed):
    rng, env = np.random.default_rng(seed), np.arange(1800) % 6
    z = 0.4 * rng.normal(size=(1800, 2)) + np.array([[0, 0], [1, 0], [-1, 1], [0, -1], [0, 6], [0, -6]])[env]
    y = z[:, 0] + 0.3 * z[:, 1] ** 2 + 0.2 * rng.normal(size=1800)
    x = z @ rng.normal(size=(2, 20)) + 0.02 * rng.normal(size=(1800, 20))
    adata = ad.AnnData(x, obs=pd.DataFrame({"env": env, "y": y}).rename(index=str))
    tl.fit(adata, env_key="env", response="y", control=0, mask_obs=np.arange(1800) < 900)
    assert ((adata.obs["cirrl_pred"] - y)[900:] ** 2).mean() < 0.01 * y.var()


@pytest.mark.parametrize("seed", [0, 100])
def test_a_chance_gain_in_four_environments_does_not_keep_stage_2(seed):
    tl.fit(adata := sim.scm(rng=seed, n_test_cells=10), env_key="env", response="y", holdout="test")
    assert adata.uns["cirrl"]["predictor"] is None
