"""Cells' predictions and their errors, given where each label lies against the training controls."""

from dataclasses import replace

import numpy as np

from sc_cirrl._data import Labels
from sc_cirrl._effects import Misses, Posterior, Shifts
from sc_cirrl._pipeline._comparing import stored_labels
from sc_cirrl._pipeline._effects import process_of
from sc_cirrl._store import Result
from sc_cirrl._utils._arrays import group_means, group_sums
from sc_cirrl._utils._messages import listing

#: The share of a cell's residual variance by which the response's level may differ between screens that look alike.
_LEVEL_SHARE = 0.05


def _label_means(values: np.ndarray, labels: Labels) -> np.ndarray:
    return group_means(values, labels.codes + 1, len(labels.names) + 1)[1:]


def _label_shifts(result: Result, labels: Labels, *, own_controls: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each label's shift in the read-outs from the training controls or from its own, and its sampling variances."""
    effects, sizes, means = result.model.effects, labels.sizes(), _label_means(result.summary, labels)
    assert effects is not None
    origin, n_controls = (means[0], sizes[0]) if own_controls and sizes[0] else (effects.origin, effects.n_controls)
    noise = np.divide(1, sizes, out=np.full(len(sizes), np.inf), where=sizes > 0) + 1 / n_controls
    return means - origin, effects.readouts.sampling(noise)


def _misled(result: Result, labels: Labels, coef: np.ndarray) -> np.ndarray:
    """What a label's own transcript adds to its predictions. Other labels' artefacts are in the response too."""
    model, artefacts = result.model, _label_means(result.artefacts, labels)
    targets_a_gene = (labels.carries @ model.preprocessor.targeted(labels.target_names)).sum(axis=1) > 0
    of_latents, of_score, _ = np.split(artefacts, [model.n_latent, -len(model.heads)], axis=1)
    return targets_a_gene[:, None] * (of_latents @ coef[:-1] + of_score * coef[-1])


def far_variance(result: Result) -> tuple[Labels, np.ndarray]:
    """What each label adds to each response's squared error by being unlike anything in training."""
    labels, effects = stored_labels(result), result.model.effects
    assert effects is not None
    return labels, effects.far_variance(*_label_shifts(result, labels, own_controls=True))


def _misses(
    residuals: np.ndarray, group: np.ndarray, n_groups: int, cell_variance: np.ndarray, level: np.ndarray
) -> Misses:
    """From the labelled cells. They count as varying by no less than the training cells did."""
    is_known = ~np.isnan(residuals)
    known = np.where(is_known, residuals, 0)
    sizes, sums, squares = (group_sums(part, group, n_groups) for part in (1.0 * is_known, known, known**2))
    mean = sums / np.maximum(sizes, 1)
    variance = np.maximum((squares - sums * mean) / np.maximum(sizes - 1, 1), cell_variance)
    return Misses(mean, np.where(sizes > 0, variance / np.maximum(sizes, 1), np.inf), level)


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

    if len(rows := np.flatnonzero(labelled & (labels.codes >= 0))):
        residuals = result.observed[rows] - result.predicted[rows] - change[group[rows]]
        level = result.added_variance[rows].mean(axis=0) + _LEVEL_SHARE * effects.cell_variance
        posterior = Posterior.of(forecast, _misses(residuals, group[rows], n_labels, effects.cell_variance, level))
        change[:-1] += posterior.correction + posterior.level
    predicted = result.predicted + change.astype(result.predicted.dtype)[group]
    observed = np.where(labelled[:, None], np.nan, result.observed)
    return replace(result, reading=replace(result.reading, is_adapted=True), predicted=predicted, observed=observed)
