"""A fitted model applied to another screen."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data import Labels, NewData, Screen, open_new
from sc_cirrl._head import excess_error
from sc_cirrl._pipeline._encoding import Encoded, LabelSums, Stages, encode, require_room_for_results
from sc_cirrl._store import Model, Result, check_writable, find, find_all, read_model, read_result
from sc_cirrl._utils._cluster import one_blas_thread
from sc_cirrl._utils._messages import listing, logger


def models_for(new: Any, reference: Any, key: str | None, modality: str | None) -> tuple[Screen, dict[str, Model]]:
    """The screen to predict, and the models to apply to it: the one named, or all of them."""
    models = {name: read_model(holder, name) for holder, name in find_all(reference, key)}
    fitted_in = next(iter(models.values())).params.get("modality")
    screen = Screen.of(new, modality or (fitted_in if fitted_in in getattr(new, "mod", ()) else None))
    check_writable(screen.adata, list(models))
    if screen.adata.n_obs == 0:
        raise ValueError("There are no cells to predict.")
    return screen, models


def _open(screen: Screen, model: Model, locations: dict[str, Any], client: Any) -> NewData:
    """Open the data, with each gene's weight in the model, by which a missing one is judged."""
    loadings = model.loadings.of_latents
    if model.responses:
        coef, score_coef, _ = model.linear
        loadings = loadings @ coef.T + model.loadings.of_scores * score_coef
    return open_new(screen, model.schema, locations, loadings / model.loadings.gene_sd[:, None], client)


def _blind_folds(model: Model, labels: Labels) -> np.ndarray:
    """For each cell, the fold whose model never saw its perturbation; controls are dealt out as in the fit."""
    if model.predictor is None:
        return np.full(len(labels.codes), -1)
    folds, env = model.heads.folds, model.training_env(labels.names)
    fold = np.append(np.where(env > 0, folds.scored_in[env], -1), -1)[labels.codes]
    is_control = labels.codes == 0
    fold[is_control] = np.arange(is_control.sum()) % folds.n_folds
    return fold


def _with_added_error(result: Result, encoded: Encoded) -> Result:
    """Widen the bounds by what the data's differences should cost or, if it is more, by what their controls show."""
    model, added = result.model, encoded.added_variance
    is_control = np.asarray(result.env == model.labelling.control_name)
    residuals = result.observed[is_control] - result.predicted[is_control]
    excess = np.array([excess_error(model.heads[r], column) for r, column in enumerate(residuals.T)], np.float32)
    if excess.any():
        names = listing(np.array(model.responses)[excess > 0], 5)
        logger.info(f"These controls are predicted worse than the training ones, so the bounds widen for {names}.")
        added = np.maximum(added, excess)
    return replace(
        result, model=replace(model, added_risk=added.mean(0, dtype=float)), added=added if added.any() else None
    )


@one_blas_thread()
def apply_model(screen: Screen, model: Model, locations: dict[str, Any], client: Any) -> Result:
    n_cells, n_responses = screen.adata.n_obs, len(model.responses)
    require_room_for_results(n_cells, n_responses)
    new = _open(screen, model, locations, client)
    labels = new.labels or Labels(np.full(n_cells, -1), np.empty(0, object), [])
    model = replace(model, labelling=new.labelling or model.labelling, applied=True, adapted=False)
    stages = Stages(model.schema.latent_genes, model.weights, model.predictor, n_responses)
    encoded = encode(new.stream, stages, model.schema, labels, _blind_folds(model, labels))
    what = f"Predicted {listing(model.responses, 3)} in" if n_responses else "Embedded"
    logger.info(f"{what} {n_cells:,} cells.")
    result = encoded.result(replace(model, locations=new.locations, gene_means=encoded.gene_means))
    return _with_added_error(result, encoded)


def current_result(adata: Any, key: str | None) -> Result:
    """The stored result, with `gene_means` in the order of its labels and read anew if cells have been dropped."""
    result = read_result(adata, key)
    result = replace(result, env=result.env.remove_unused_categories())
    if (stored := result.gene_means) is None:
        return result
    codes, labels = result.env.codes, np.asarray(result.env.categories, dtype=object)
    rows, n_cells = pd.Index(stored.labels).get_indexer(labels), np.bincount(codes[codes >= 0], minlength=len(labels))
    means = stored.means[rows]
    if (rows < 0).any() or (stored.n_cells[rows] != n_cells).any():
        means = np.zeros(means.shape)
        new = _open(Screen.of(find(adata, key)[0]), result.model, result.model.locations, None)
        for part in new.stream.map(partial(LabelSums.of, codes)):
            means[part.labels] += part.sums / n_cells[part.labels, None]
    targeted = stored.targeted[rows] & (rows >= 0)[:, None]
    current = replace(stored, labels=labels, n_cells=n_cells, means=means, targeted_pairs=np.argwhere(targeted))
    return replace(result, model=replace(result.model, gene_means=current))
