"""Cells' predictions and their errors, given where each label lies against the training controls."""

from dataclasses import replace

import numpy as np

from sc_cirrl._data import Labels
from sc_cirrl._effects import Misses, Posterior, Shifts
from sc_cirrl._pipeline._comparing import stored_labels
from sc_cirrl._pipeline._effects import process_of
from sc_cirrl._store import Result
from sc_cirrl._utils._groups import group_means, group_sums
from sc_cirrl._utils._messages import listing

#: The share of a cell's residual variance by which the response's level may differ between screens that look alike.
_LEVEL_SHARE = 0.05


def _label_shifts(
    result: Result, codes: np.ndarray, n_labels: int, own_controls: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each label's shift in the read-outs, and its sampling variances. The reference is label 0, or else training's."""
    effects, sizes = result.model.effects, np.bincount(codes + 1, minlength=n_labels + 1)[1:]
    assert effects is not None
    means = group_means(result.summary, codes + 1, n_labels + 1)[1:]
    origin, n_controls = (means[0], sizes[0]) if own_controls and sizes[0] else (effects.origin, effects.n_controls)
    noise = np.divide(1, sizes, out=np.full(n_labels, np.inf), where=sizes > 0) + 1 / n_controls
    return means - origin, effects.readouts.sampling(noise)


def far_variance(result: Result) -> tuple[Labels, np.ndarray]:
    """What each label adds to each response's squared error by being unlike anything in training."""
    labels, effects = stored_labels(result), result.model.effects
    assert effects is not None
    return labels, effects.far_variance(*_label_shifts(result, labels.codes, len(labels.names), own_controls=True))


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
    # What the controls are predicted, and what they measured. An intercept that suits perturbed cells parts the two.
    of_controls = np.array([[head.origin[:-1] @ head.coef + head.intercept, head.origin[-1]] for head in model.heads]).T
    averaged = group_means(result.predicted - result.offset, group, n_labels + 1)[:-1] - of_controls[0]
    # A target's own transcript misleads the predictions. Depth's part of the artefacts is in the response too.
    coef, hits_gene = (
        process.coef[-1],
        (labels.carries @ model.preprocessor.targeted(labels.target_names)).sum(axis=1) > 0,
    )
    of_latents, of_score, _ = np.split(
        group_means(result.artefacts, group, n_labels + 1)[:-1], [model.n_latent, -len(model.heads)], axis=1
    )
    misled = hits_gene[:, None] * (of_latents @ coef[:-1] + of_score * coef[-1])
    shifts = Shifts(
        *_label_shifts(result, labels.codes, n_labels, own_controls=False),
        is_own=(labels.carries @ model.preprocessor.targets_response(labels.target_names)).toarray(),
        overlap=effects.trained.overlap(labels.carries, labels.target_names),
        added_variance=result.added_risk,
    )
    forecast = process.informed(shifts, averaged - misled)
    change = forecast.value - averaged
    change[0] = 0
    change = np.vstack([change + of_controls[1] - of_controls[0], np.zeros(len(model.heads))])

    if len(rows := np.flatnonzero(labelled & (labels.codes >= 0))):
        residuals = result.observed[rows] - result.predicted[rows] - change[group[rows]]
        level = result.added_variance[rows].mean(axis=0) + _LEVEL_SHARE * effects.cell_variance
        posterior = Posterior.of(forecast, _misses(residuals, group[rows], n_labels, effects.cell_variance, level))
        change[:-1] += posterior.correction + posterior.level
    predicted = result.predicted + change.astype(result.predicted.dtype)[group]
    observed = np.where(labelled[:, None], np.nan, result.observed)
    return replace(result, reading=replace(result.reading, is_adapted=True), predicted=predicted, observed=observed)
