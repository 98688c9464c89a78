"""A result whose predictions are corrected for each perturbation."""

from dataclasses import replace

import numpy as np

from sc_cirrl._effects import Shifts, own_corrections
from sc_cirrl._pipeline._correcting import Spread, corrected, summarised_shifts
from sc_cirrl._store import Result
from sc_cirrl._utils._groups import group_means
from sc_cirrl._utils._linear import column_scale
from sc_cirrl._utils._messages import listing


def _corrections(result: Result, response: int, shifts: Shifts | None, labelled: np.ndarray) -> np.ndarray:
    """What to add to the prediction of each cell that has a perturbation."""
    head, is_assigned, labels = result.model.heads[response], result.env.codes >= 0, result.env.categories
    group, predicted = result.env.codes[is_assigned].astype(np.intp), result.predicted[is_assigned, response]
    levelled = predicted - result.offset[is_assigned, response]
    averaged = group_means(levelled, group, len(labels)) - head.control_mean[-1]
    correction = corrected(result.model, response, head, averaged, shifts, np.full(len(labels), -1))
    blind = (correction.value * (labels != result.model.labelling.control_name))[group]
    if not labelled[is_assigned].any():
        return blind
    residuals = np.where(labelled, result.observed[:, response], np.nan)[is_assigned] - predicted - blind
    spread, latent_sd = Spread.of(head), column_scale(np.diag(head.problem.pooled)[:-2])
    features = np.column_stack([levelled / spread.response**0.5, result.latents[is_assigned] / latent_sd])
    prior = correction.error.plus(correction.amplified)
    return blind + own_corrections(features, residuals, group, prior, spread.residual)


def adapted(result: Result, labelled: np.ndarray) -> Result:
    """Use the responses of the `labelled` cells alone. Groups are placed against the training controls."""
    model, is_assigned = result.model, result.env.codes >= 0
    responses = model.positions(None)
    if n_missing := np.isnan(result.observed[labelled]).all(1).sum():
        raise ValueError(
            f"{n_missing:,} cells are marked as labelled but have no value of {listing(model.responses, 3)}."
        )
    if not is_assigned.any():
        raise ValueError(f"No cell has a perturbation in {model.labelling.env_key!r}, so there is nothing to adapt to.")
    shifts = summarised_shifts(model, result.env.categories, against_training=True)
    centred, predicted = result.centred_on_controls(), result.predicted.copy()
    for response in responses:
        corrections = _corrections(centred, response, shifts, labelled)
        predicted[is_assigned, response] = centred.predicted[is_assigned, response] + corrections
    observed = np.where(labelled[:, None], np.nan, result.observed)
    return replace(result, model=replace(model, adapted=True), predicted=predicted, observed=observed)
