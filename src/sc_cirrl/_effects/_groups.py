"""Each perturbation's mean of a value of its cells, against the controls of its own batches."""

from dataclasses import dataclass

import numpy as np

#: A small group's variance is pulled towards the pooled one, as if by this many more cells.
_PRIOR_CELLS = 10
#: A batch with fewer controls is compared with all the controls.
_MIN_BATCH_CONTROLS = 10


@dataclass(frozen=True)
class GroupMeans:
    """A row for each group, the controls first. A group without a value has the mean 0."""

    n_cells: np.ndarray
    mean: np.ndarray
    #: Of one cell.
    variance: np.ndarray
    #: By how much 1 / (the number of controls) grows, as only those of the group's own batches count.
    fewer_controls: np.ndarray

    @property
    def shift(self) -> np.ndarray:
        return self.mean - self.mean[0]

    def error(self, n_cells: np.ndarray) -> np.ndarray:
        """The variance of each mean if it were taken over `n_cells`, with that of its batches' levels."""
        return self.variance / np.maximum(n_cells, 1) + self.variance[0] * self.fewer_controls

    def shift_error(self, n_cells: np.ndarray) -> np.ndarray:
        return self.error(n_cells) + self.variance[0] / max(n_cells[0], 1)


@dataclass(frozen=True)
class Grouping:
    """Each cell's group, with 0 for the controls and −1 for none, and its batch."""

    group: np.ndarray
    batch: np.ndarray
    n_groups: int

    def means(self, values: np.ndarray, prior_variance: float) -> GroupMeans:
        """Skip NaN. `prior_variance` stands in for that of a cell where there are too few to tell."""
        is_used = (self.group >= 0) & ~np.isnan(values)
        values, group, batch = values[is_used].astype(float), self.group[is_used], self.batch[is_used]
        n_cells, fewer_controls = np.bincount(group, minlength=self.n_groups), np.zeros(self.n_groups)
        if batch.any():
            values, fewer_controls = _levelled(values, group, batch, n_cells)
        mean = np.bincount(group, values, self.n_groups) / np.maximum(n_cells, 1)
        squares, dof = np.bincount(group, (values - mean[group]) ** 2, self.n_groups), np.maximum(n_cells - 1, 0)
        pooled = (squares.sum() + prior_variance) / (dof.sum() + 1)
        # Two fewer degrees of freedom give the variance of Student's t. A small group that happens to look quiet
        # would still give a false discovery, so none counts as quieter than the controls.
        variance = (squares + _PRIOR_CELLS * pooled) / (dof + _PRIOR_CELLS - 2)
        return GroupMeans(n_cells, mean, np.maximum(variance, variance[0]), fewer_controls)


def _levelled(
    values: np.ndarray, group: np.ndarray, batch: np.ndarray, n_cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Move each batch so that its controls have the mean of all controls. Also return `fewer_controls`."""
    is_control, n_batches = group == 0, batch.max() + 1
    n_controls = np.bincount(batch[is_control], minlength=n_batches)
    if not (has_own := n_controls >= _MIN_BATCH_CONTROLS).any():
        return values, np.zeros(len(n_cells))
    per_control = has_own / np.maximum(n_controls, 1)
    level = np.bincount(batch[is_control], values[is_control] - values[is_control].mean(), n_batches) * per_control
    counts = np.bincount(group * n_batches + batch, minlength=len(n_cells) * n_batches).reshape(-1, n_batches)
    shares = counts / np.maximum(n_cells, 1)[:, None]
    return values - level[batch], np.maximum(shares**2 @ per_control - 1 / n_cells[0], 0)
