"""Cells' predictions and their errors, given where each label lies against the training controls."""

from dataclasses import replace

import numpy as np

from sc_cirrl._comparison import Design
from sc_cirrl._data import Labels, incidence
from sc_cirrl._effects import Misses, Posterior, Shifts, own_slopes
from sc_cirrl._pipeline._comparing import stored_labels
from sc_cirrl._pipeline._effects import process_of
from sc_cirrl._store import Artefacts, Result
from sc_cirrl._utils._arrays import column_scale, group_means, members
from sc_cirrl._utils._messages import listing

#: A few labelled cells can tell the slopes on only the leading latents.
_N_LATENTS = 8


def _label_means(values: np.ndarray, labels: Labels) -> np.ndarray:
    return group_means(values, labels.codes + 1, len(labels.names) + 1)[1:]


def _label_shifts(result: Result, labels: Labels, *, own_controls: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each label's shift in the read-outs from the training controls or from its own, and its sampling variances."""
    effects, sizes, is_used = result.model.effects, labels.sizes(), labels.codes >= 0
    assert effects is not None
    # Every label is a group here, the controls too, so the intercept is 0.
    rows = np.flatnonzero(is_used)
    design = Design.of(incidence(rows, labels.codes[rows], (len(is_used), len(sizes))), is_used)
    means = _label_means(result.summary, labels)
    origin, n_controls = (means[0], sizes[0]) if own_controls and sizes[0] else (effects.origin, effects.n_controls)
    coef, noise = np.pad(means, ((0, 1), (0, 0))), design.own_noise + 1 / n_controls
    return means - origin, effects.readouts.sampling_in(design, result.summary, coef, noise)


def _misled(result: Result, labels: Labels, coef: np.ndarray) -> np.ndarray:
    """What a label's own transcript adds to its predictions. Other labels' artefacts are in the response too."""
    model = result.model
    artefacts = Artefacts.of(_label_means(result.artefacts, labels), len(model.heads))
    targets_a_gene = (labels.carries @ model.preprocessor.targeted(labels.target_names)).sum(axis=1) > 0
    return targets_a_gene[:, None] * (artefacts.latents @ coef[:-1] + artefacts.left_out_score * coef[-1])


def far_variance(result: Result) -> tuple[Labels, np.ndarray]:
    """What each label adds to each response's squared error by being unlike anything in training."""
    labels, effects = stored_labels(result), result.model.effects
    assert effects is not None
    return labels, effects.far_variance(*_label_shifts(result, labels, own_controls=True))


def _add_own_slopes(
    result: Result, predicted: np.ndarray, labelled: np.ndarray, codes: np.ndarray, missed: np.ndarray
) -> None:
    """Correct `predicted` within each label, along itself and the latents. `missed` is as in `own_slopes`."""
    heads, latents = result.model.heads, result.latents[:, :_N_LATENTS]
    sd = column_scale(np.array([np.diag(head.moments[-1, 1]) for head in heads]))
    for rows, of_label in zip(members(codes, len(missed)), missed, strict=True):
        if len(rows) > 1 and labelled[rows].any():
            residuals = np.where(labelled[rows, None], result.observed[rows] - predicted[rows], np.nan)
            levelled = (predicted[rows] - result.offset[rows]) / sd[:, -1]
            predicted[rows] += own_slopes(levelled, latents[rows] / sd[0, : latents.shape[1]], residuals, of_label)


def adapted(result: Result, labelled: np.ndarray) -> Result:
    """Use the responses of the `labelled` cells alone."""
    model = result.model
    model.positions(None)
    if n_missing := np.isnan(result.observed[labelled]).all(1).sum():
        raise ValueError(
            f"{n_missing:,} cells are marked as labelled but have no value of {listing(model.responses, 3)}."
        )
    if (result.env.codes < 0).all():
        env_key = result.reading.labelling.env_key
        raise ValueError(f"No cell has a perturbation in {env_key!r}, so there is nothing to adapt to.")
    process, labels = process_of(model), stored_labels(result)
    effects, n_labels = process.model, len(labels.names)
    group = np.where(labels.codes < 0, n_labels, labels.codes)
    # An intercept that suits perturbed cells predicts the controls off their measured mean.
    predicted_level = np.array([head.origin[:-1] @ head.coef + head.intercept for head in model.heads])
    measured_level = np.array([head.origin[-1] for head in model.heads])
    averaged = _label_means(result.predicted - result.offset, labels) - predicted_level
    shifts = Shifts(
        *_label_shifts(result, labels, own_controls=False),
        is_own=(labels.carries @ model.preprocessor.targets_response(labels.target_names)).toarray(),
        overlap=effects.trained.overlap(labels.carries, labels.target_names),
        added_variance=result.added_risk,
    )
    forecast = process.informed(shifts, averaged - _misled(result, labels, process.coef[-1]))
    change = np.zeros((n_labels + 1, len(model.heads)))  # the last row is for the cells without a label
    change[1:-1] = (forecast.value - averaged)[1:]
    change[:-1] += measured_level - predicted_level

    predicted = result.predicted + change[group]
    if len(rows := np.flatnonzero(labelled & (labels.codes >= 0))):
        residuals = result.observed[rows] - predicted[rows]
        misses = Misses.of_cells(residuals, group[rows], forecast, result.added_variance[rows].mean(axis=0))
        posterior = Posterior.of(forecast, misses)
        predicted += np.pad(posterior.correction + posterior.level, ((0, 1), (0, 0)))[group]
        _add_own_slopes(result, predicted, labelled, labels.codes, posterior.mean_square / effects.cell_variance)
    observed = np.where(labelled[:, None], np.nan, result.observed)
    return replace(result, reading=replace(result.reading, is_adapted=True), predicted=predicted, observed=observed)
