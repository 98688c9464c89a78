"""A fitted model applied to another screen, with what that screen's differences add to its errors."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from sc_cirrl._data import Labels, Screen, open_screen
from sc_cirrl._head import excess_error, stand_in_ratio
from sc_cirrl._pipeline._encoding import Pass, Reference, Stages, require_room_for_results
from sc_cirrl._store import Model, Reading, Result, check_writable, find_all, read_model
from sc_cirrl._utils._cluster import one_blas_thread
from sc_cirrl._utils._messages import listing, logger

#: The share of a prediction's variance that may be lost with missing genes.
_MAX_LOST = 0.2


def models_for(new: Any, reference: Any, key: str | None, modality: str | None) -> tuple[Screen, dict[str, Model]]:
    """The screen to predict, and the models to apply to it: the one named, or all of them."""
    models = {name: read_model(holder, name) for holder, name in find_all(reference, key)}
    fitted_in = next(iter(models.values())).params.get("modality")
    screen = Screen.of(new, modality or (fitted_in if fitted_in in getattr(new, "mod", ()) else None))
    check_writable(screen.adata, list(models))
    if screen.adata.n_obs == 0:
        raise ValueError("There are no cells to predict.")
    return screen, models


def _cost_of_missing_genes(model: Model, is_present: np.ndarray) -> np.ndarray:
    """What filling them in adds to each response's squared error. Refuses if they carry much of a prediction."""
    if is_present.all():
        return np.zeros(len(model.heads))
    genes, decoder = model.genes, model.representation.decoder
    weights = (genes.on_predictions(model.heads) if model.heads else genes.on_latents) / genes.sd[:, None]
    lost = decoder.variance_given(is_present, weights)
    if model.heads:
        predicted, observed = np.transpose([head.spread() for head in model.heads])
        shares = lost / np.maximum(predicted, 0.1 * observed)  # a response that is hardly predicted has little to lose
    else:
        shares = lost.sum(keepdims=True) / decoder.variance_given(np.zeros_like(is_present), weights).sum()
    missing = np.flatnonzero(~is_present)
    missing = missing[np.argsort(-(decoder.own_variance * weights[:, shares.argmax()] ** 2)[missing], kind="stable")]
    names = listing(model.preprocessor.genes[missing])
    if shares.max() > _MAX_LOST:
        raise ValueError(
            f"The data lack {len(missing):,} of the {len(is_present):,} genes that the model needs, or have them only "
            f"as zeros, and they carry {min(shares.max(), 1):.0%} of a prediction: {names}. "
            "Refit with `mask_var=` set to the genes that both screens have."
        )
    logger.info(f"Imputed {len(missing):,} predictors that are missing or all zero: {names}.")
    return lost[: len(model.heads)]


def _with_excess_error(result: Result, reference: Reference, is_present: np.ndarray) -> Result:
    """Add to each batch's squared errors what its measured controls show or, without those, what its genes do.

    One rule covers a lower depth, another cell line and another protocol.
    """
    model, rows, added = result.model, reference.rows, result.added_variance
    usual = np.array([head.left_out_mse[0] for head in model.heads])
    squares = (result.observed[rows] - result.predicted[rows]) ** 2 - added[rows]
    measured = np.where(reference.are_controls[:, None], squares / usual, np.nan)
    residuals = model.representation.decoder.residuals(reference.x)
    stand_ins = stand_in_ratio(residuals[:, is_present], model.genes.control_error[is_present])
    batch = np.zeros(len(added), int) if result.batch is None else result.batch.codes
    shares, added = np.zeros(len(usual)), added.copy()
    for code in np.unique(batch[rows]):
        own = batch[rows] == code
        is_measured = (~np.isnan(measured[own])).sum(axis=0) >= max(model.preprocessor.min_cells, 2)
        share = np.where(is_measured, excess_error(measured[own]), excess_error(stand_ins[own]))
        added[batch == code] += share * usual
        shares = np.maximum(shares, share)
    if shares.any():
        shift = (reference.x.mean(axis=0) - model.genes.control_mean) / model.genes.sd
        logger.info(
            f"These cells are unlike the training screen, so the intervals allow for up to {1 + shares.max():.2g} "
            f"times the squared error. They lie {np.median(np.abs(shift[is_present])):.2f} standard deviations from "
            "the training controls in a typical gene. If they are another batch or cell line, fit with `batch_key=`."
        )
    return replace(result, added_variance=added)


@one_blas_thread()
def apply_model(screen: Screen, model: Model, locations: dict[str, Any], client: Any) -> Result:
    n_cells, n_genes = screen.adata.n_obs, len(model.genes.sd)
    require_room_for_results(n_cells, len(model.responses))
    new = open_screen(screen, model.preprocessor, locations, client)
    lost = _cost_of_missing_genes(model, new.is_present)
    nothing = np.empty(0, object)
    labels = new.labels or Labels(np.full(n_cells, -1), nothing, nothing, sparse.csr_array((0, 0), dtype=bool))
    training_env = np.append(model.training_env(labels.names, new.labelling.control_name), -1)[labels.codes]

    stages = Stages(model.preprocessor, model.representation, model.predictor)
    axes = np.zeros((n_genes, 0), np.float32) if model.effects is None else model.effects.axes
    reading, fold = Reading(new.labelling, new.locations, is_new=True), model.blind_folds(training_env)
    cells = Pass(new.stream, reading, labels, new.batch, fold, new.is_present, np.ones(n_cells, bool))
    encoded, reference = cells.encode(stages, axes, model.genes)
    logger.info(
        f"Predicted {listing(model.responses, 3)} in {n_cells:,} cells."
        if model.heads
        else f"Embedded {n_cells:,} cells."
    )
    result = Result.of(model, replace(encoded, added_variance=encoded.added_variance + lost.astype(np.float32)))
    return _with_excess_error(result, reference, new.is_present) if model.heads else result
