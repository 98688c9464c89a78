"""Training the predictor, in steps: ridges, then networks on what they chose, then how far to trust the networks."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from sc_cirrl._predictor._ensemble import Blend, Models, Opinions, Predictor
from sc_cirrl._predictor._fold_ridges import fold_ridges
from sc_cirrl._predictor._inputs import GENES_FOR_ONE_RESPONSE, Inputs, Standardiser
from sc_cirrl._predictor._networks import Examples, train_networks
from sc_cirrl._predictor._novelty import Novelty
from sc_cirrl._predictor._ridge import Ridges
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._groups import balanced_sample, group_means
from sc_cirrl._utils._linear import principal_axes
from sc_cirrl._utils._settings import Training

N_LATENT_INPUTS = 8
#: The networks have half the say at this many times the typical squared distance from the training cells, or when
#: their predictions vary by this many times the ridge's squared error.
HALF_TRUST_NOVELTY, HALF_TRUST_VARIANCE = 24.0, 2.0
#: A side target's variance, beside 1 for a response.
SIDE_WEIGHT, _N_SIDE_TARGETS = 0.1, 7
_FEW_CELLS = 2500
_CELLS_FOR_BLEND = 4000


def _examples(
    x: np.ndarray, context: np.ndarray, y: np.ndarray, weights: np.ndarray, ridges: Ridges, inputs: Inputs
) -> Examples:
    """Take each cell's own response back out of the ridge's prediction, or the networks would over-trust it."""
    shown, from_others = inputs.shown(x), np.ascontiguousarray(inputs.from_others(x))
    is_known = ~np.isnan(y)
    for model, weight in enumerate(weights):
        shown_dof = inputs.is_shown[model] @ ridges.dof[model, inputs.genes[model]]
        dof_per_weight = (ridges.dof[model].sum(0) - shown_dof) / np.maximum(weight @ is_known, 1e-9)
        leverage = np.minimum(np.outer(weight, dof_per_weight), 0.5)
        residual = np.where(is_known, y - from_others[model] - shown[model] @ inputs.shown_coef[model], 0)
        from_others[model] -= leverage / (1 - leverage) * residual
    return Examples(inputs.for_networks(shown, from_others, context), from_others, y)


def _side_targets(latents: np.ndarray, y: np.ndarray, env: np.ndarray) -> np.ndarray:
    """Where each cell's environment lies on average, along the main axes on which the environments differ.

    Learning these too gives the networks features that tell a shifted cell from a noisy one. A response counts twice
    as much as a latent.
    """
    codes = np.unique(env, return_inverse=True)[1]
    means = group_means(np.column_stack([latents, 2 * np.nan_to_num(y)]), codes, codes.max() + 1)
    means -= means.mean(0)
    values, axes = principal_axes(means.T @ means / len(means), min(_N_SIDE_TARGETS, len(means) - 1))
    return (means @ axes * np.sqrt(SIDE_WEIGHT / np.maximum(values, 1e-6)))[codes].astype(np.float32)


def _weigh(left_out: np.ndarray, env: np.ndarray, n_cells: int) -> tuple[float, float, float]:
    """The networks' and the ridge's shares, and the ridge's error, from columns of (network, ridge, response).

    On few cells the networks overfit, and their left-out fit within environments decides. On many it misleads,
    since it judges one network where five will predict, and the networks get the whole share.
    """
    if len(env) < 2:
        return 0.0, 1.0, 1.0
    within = left_out - group_means(left_out, env, env.max() + 1)[env]
    fitted = nnls(within[:, :2], within[:, 2])[0]
    trust = 1 / (1 + (n_cells / _FEW_CELLS) ** 2)
    network, ridge = trust * fitted / max(1, fitted.sum()) + (1 - trust) * np.array([1, 0])
    return network, ridge, max(np.var(within[:, 2] - within[:, 1]), 1e-6)


def _blend(opinions: Opinions, y: np.ndarray, env: np.ndarray, fold: np.ndarray, n_cells: np.ndarray) -> Blend:
    own = (fold, np.arange(len(y)))
    left_out = np.stack([opinions.network[own], opinions.ridge[own], y], axis=2)
    is_scored = ~np.isnan(y) & (fold >= 0)[:, None]
    weighed = [_weigh(left_out[rows, r], env[rows], n_cells[r]) for r, rows in enumerate(is_scored.T)]
    network_share, ridge_share, ridge_error = np.array(weighed, np.float32).T
    network_level, ridge_level = (
        part[:, env == 0].mean(1, keepdims=True) for part in (opinions.network, opinions.ridge)
    )
    half_trust_novelty = np.full(y.shape[1], HALF_TRUST_NOVELTY, np.float32)
    return Blend(network_level, ridge_level, network_share, ridge_share, half_trust_novelty, HALF_TRUST_VARIANCE * ridge_error)


def _blend_sample(env: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Some cells, a quarter of them controls where there are that many."""
    return balanced_sample(np.where(env == 0, 0, 1 + env % 3), _CELLS_FOR_BLEND, rng)


def fit_predictor(
    cells: Cells, latents: np.ndarray, is_allowed: np.ndarray, training: Training, rng: np.random.Generator
) -> tuple[Predictor, pd.DataFrame]:
    """Train on the cells that have a response, each model on its `is_allowed` genes. Also return the history."""
    if not (has_response := ~np.isnan(cells.y).all(1)).all():
        cells, latents = cells[has_response], latents[has_response]
    is_visible = [*(cells.visible_to(fold) for fold in range(cells.folds.n_folds)), np.ones(len(latents), bool)]
    weights = (cells.weights * is_visible).astype(np.float32)
    # The latents of a panel that is seen whole would add nothing, and would give its swapped genes away.
    n_latent = N_LATENT_INPUTS if cells.x.shape[1] > GENES_FOR_ONE_RESPONSE else 0
    context = np.column_stack([latents[:, :n_latent], cells.depth])
    genes, contexts = Standardiser.of_genes(cells.x, weights[-1]), Standardiser.of(context)
    responses = Standardiser.of(cells.y)
    x, y = genes(cells.x), responses(cells.y)

    ridges = fold_ridges(x, y, weights, is_allowed)
    inputs = Inputs.of(ridges)
    examples = _examples(x, contexts(context), y, weights, ridges, inputs)
    examples = replace(examples, y=np.hstack([y, _side_targets(Standardiser.of(latents)(latents), y, cells.env)]))
    del x  # as large as the sample
    descent = train_networks(examples, weights, inputs.shown_coef, training, rng)
    low, high = examples.inputs.min(1, keepdims=True), examples.inputs.max(1, keepdims=True)
    novelty = Novelty.fit(examples.inputs[-1], weights[-1], cells.fold, cells.folds.n_folds, rng)
    models = Models(genes, contexts, inputs, descent.weights, low, high, novelty)

    some = _blend_sample(cells.env, rng)
    blend = _blend(
        models(cells.x[some], context[some]), y[some], cells.env[some], cells.fold[some], (~np.isnan(y)).sum(0)
    )
    return Predictor(models, blend, responses.scale, n_latent), descent.history()
