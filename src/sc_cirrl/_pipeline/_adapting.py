"""Cells' predictions and their errors, given where each label lies against the training controls."""

from dataclasses import replace

import numpy as np

from sc_cirrl._effects import Misses, Posterior, Shifts
from sc_cirrl._pipeline._comparing import stored_labels
from sc_cirrl._pipeline._effects import process_of
from sc_cirrl._store import Result
from sc_cirrl._utils._groups import group_means, group_sums
from sc_cirrl._utils._messages import listing

#: The share of a cell's residual variance by which the response's level may differ between screens that look alike.
_LEVEL_SHARE = 0.05


def _label_readouts(result: Result, group: np.ndarray, n_groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Each group's shift in the read-outs from the training controls, and its sampling variances."""
    effects, sizes = result.model.effects, np.maximum(np.bincount(group, minlength=n_groups), 1)
    assert effects is not None
    shifts = group_means(result.summary, group, n_groups) - effects.origin
    return shifts, effects.readouts.sampling(1 / sizes + 1 / effects.n_controls)


def far_variance(result: Result) -> tuple[np.ndarray, np.ndarray]:
    """(labels + 1, responses): what each label adds to the squared error by being unlike anything in training.

    Also returns each cell's row, which is the last for a cell without a label.
    """
    effects, codes, n_labels = result.model.effects, result.env.codes, len(result.env.categories)
    assert effects is not None
    group = np.where(codes < 0, n_labels, codes)
    far = effects.far_variance(*_label_readouts(result, group, n_labels + 1))
    far[-1] = 0
    return far, group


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
    shifts = Shifts(
        *(part[:-1] for part in _label_readouts(result, group, n_labels + 1)),
        is_own=(labels.carries @ model.preprocessor.targets_response(labels.target_names)).toarray(),
        overlap=effects.trained.overlap(labels.carries, labels.target_names),
        added_variance=result.added_risk,
    )
    forecast = process.informed(shifts, averaged)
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
