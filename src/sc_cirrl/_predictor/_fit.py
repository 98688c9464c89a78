"""Training the predictor, in steps: ridges, then networks on what they chose, then how far to trust the networks."""

from dataclasses import replace

import numpy as np
import pandas as pd

from sc_cirrl._predictor._ensemble import Models, Predictor
from sc_cirrl._predictor._examples import make_examples, side_targets
from sc_cirrl._predictor._fold_ridges import fold_ridges
from sc_cirrl._predictor._inputs import GENES_FOR_ONE_RESPONSE, Inputs
from sc_cirrl._predictor._networks import train_networks
from sc_cirrl._predictor._novelty import Novelty
from sc_cirrl._predictor._standardising import Standardised, Standardiser
from sc_cirrl._predictor._trust import blend_sample, fit_blend
from sc_cirrl._utils._cells import Cells
from sc_cirrl._utils._settings import Training

N_LATENT_INPUTS = 8


def fit_predictor(
    cells: Cells,
    latents: np.ndarray,
    is_allowed: np.ndarray,
    training: Training,
    rng: np.random.Generator,
    *,
    swaps_genes: bool,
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
    x, y = Standardised(cells.x, genes), responses(cells.y)

    ridges = fold_ridges(x, y, weights, is_allowed)
    inputs = Inputs.of(ridges)
    examples = make_examples(x, contexts(context), y, weights, ridges, inputs)
    examples = replace(examples, y=np.hstack([y, side_targets(Standardiser.of(latents)(latents), y, cells.env)]))
    descent = train_networks(examples, weights, inputs.shown_coef, training, rng, swaps_genes=swaps_genes)
    low, high = examples.inputs.min(1, keepdims=True), examples.inputs.max(1, keepdims=True)
    novelty = Novelty.fit(examples.inputs[-1], weights[-1], cells.fold, cells.folds.n_folds, rng)
    models = Models(genes, contexts, inputs, descent.weights, low, high, novelty)

    some = blend_sample(cells.env, rng)
    blend = fit_blend(
        models(cells.x[some], context[some]), y[some], cells.env[some], cells.fold[some], (~np.isnan(y)).sum(0)
    )
    return Predictor(models, blend, responses.scale, n_latent), descent.history()
