"""The levels of new batches: by their own controls where they have enough, and else with their uncertainty."""

import numpy as np

from sc_cirrl._data._applying._shift import Means, Reference, effective_size
from sc_cirrl._data._batches import Batches, Levels, refuse_short_batches, variance_of_another
from sc_cirrl._utils._messages import listing, logger

_CELLS_TO_TELL_BATCH = 30


def _by_controls(reference: Reference, batches: Batches, names: np.ndarray, controls: Means) -> Levels:
    """A batch keeps the stored levels of its name, unless its own controls contradict them."""
    stored, position, present = batches.levels(names), batches.positions(names), reference.present
    x, y, variance = stored.x[:, present], stored.y, stored.variance
    own_x, own_y = controls.x - batches.x_centre[present], controls.y - batches.y_centre
    n_cells = effective_size(controls.n_cells, batches.n_controls[position])
    is_new = (controls.n_cells >= reference.min_cells) & ((position < 0) | ~reference.is_chance(own_x - x, n_cells))
    for batch in np.flatnonzero(is_new):
        x[batch], y[batch] = own_x[batch], 0
        variance[batch] = np.maximum(batches.y_uncertainty, reference.feared_square(own_x[batch], n_cells[batch]))
    if is_new.any():
        logger.info(f"Levelled these batches by their own controls: {listing(names[is_new])}.")

    error = reference.profile.unlevelled.responses.variance / np.maximum(controls.n_measured, 1)
    is_contradicted = (own_y - y) ** 2 > 9 * error * (controls.n_cells / n_cells)[:, None]
    is_own = (controls.n_measured >= reference.min_cells) & ((variance > 0) | is_new[:, None] | is_contradicted)
    return Levels(x.astype(np.float32), np.where(is_own, own_y, y), np.where(is_own, error, variance))


def _is_unrecognised(reference: Reference, batches: Batches, names: np.ndarray, cells: Means) -> np.ndarray:
    """Mark the batches with a new name, or whose cells are more like another training batch than their namesake."""
    position, means = batches.positions(names), (batches.x_centre + batches.x_offset)[:, reference.present]
    nearest = np.array([reference.factors.distance(mean - means).argmin() for mean in cells.x])
    return (position < 0) | ((nearest != position) & (cells.n_cells >= _CELLS_TO_TELL_BATCH))


def batch_levels(reference: Reference, batches: Batches, names: np.ndarray, controls: Means, cells: Means) -> Levels:
    """`controls` and `cells` are the means of each new batch's controls, and of a few of all its cells."""
    levels = _by_controls(reference, batches, names, controls)
    is_unsure = (controls.n_cells < reference.min_cells) & _is_unrecognised(reference, batches, names, cells)
    if is_unsure.any():
        logger.info(
            f"With too few controls to level them, these batches get wider intervals: {listing(names[is_unsure])}."
        )
        # Left unlevelled, a batch's predictors move its predictions, rightly or not.
        unexplained = batches.y_offset - batches.x_offset[:, reference.present] @ reference.loadings
        variance = np.maximum(variance_of_another(unexplained, batches.y_uncertainty), batches.y_uncertainty)
        levels.variance[is_unsure] = variance + levels.y[is_unsure] ** 2
    return levels


def levels_of_format_1(batches: Batches, names: np.ndarray, controls: Means, min_cells: int) -> Levels:
    """Such a model knows a batch by its name, and centres only the predictors of a new one."""
    levels, is_new = batches.levels(names), batches.positions(names) < 0
    refuse_short_batches(names[is_new & (controls.n_cells < max(min_cells, 1))], min_cells)
    levels.x[is_new] = controls.x[is_new] - batches.x_centre
    return levels
