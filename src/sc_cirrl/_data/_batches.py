"""Levelling each batch by its own controls.

A batch's level is how far its controls lie from the average batch's. It is taken whole from `min_cells` controls on.
From fewer it is shrunk in proportion, unless it is plainly more than their noise, and its uncertainty is carried.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sc_cirrl._data._blocks import evenly_spaced
from sc_cirrl._utils._arrays import group_sums
from sc_cirrl._utils._messages import listing, logger

#: Zeros alone mean that something was not measured, if this many cells should have had more.
EXPECTED_DETECTIONS = 40
#: From this many cells on, a mean is sure enough to compare.
CELLS_FOR_MEANS = 30


@dataclass(frozen=True)
class Totals:
    """(batches, columns): sums over some cells, with the number of values that are known and that are not zero."""

    sums: np.ndarray
    n_known: np.ndarray
    n_detected: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, batch: np.ndarray, n_batches: int) -> "Totals":
        is_known = ~np.isnan(values)
        values = np.where(is_known, values, 0)
        return cls(*(group_sums(part, batch, n_batches).astype(float) for part in (values, is_known, values != 0)))

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(self.sums + other.sums, self.n_known + other.n_known, self.n_detected + other.n_detected)

    @property
    def means(self) -> np.ndarray:
        return self.sums / np.maximum(self.n_known, 1)

    def are_padding(self, share_detected: np.ndarray) -> np.ndarray:
        return (self.n_detected == 0) & (self.n_known * share_detected > EXPECTED_DETECTIONS)


@dataclass(frozen=True)
class Levels:
    """What to subtract from the cells of each of a screen's batches."""

    #: (batches, genes), float32.
    x: np.ndarray
    #: (batches, responses), with the variance of each that is not known well.
    y: np.ndarray
    y_error: np.ndarray


def _weight(square: np.ndarray, n_cells: np.ndarray, min_cells: int) -> np.ndarray:
    """How much to take of a level whose square is this many times a cell's variance."""
    beyond_noise = 1 - 1 / np.maximum(square * n_cells, 1)
    return np.clip(np.maximum(n_cells / max(min_cells, 1), beyond_noise), 0, 1)


def _centre(controls: Totals, min_cells: int) -> np.ndarray:
    weights = np.minimum(controls.n_known, max(min_cells, 1))
    return (weights * controls.means).sum(axis=0) / np.maximum(weights.sum(axis=0), 1)


def _chance_distance(x: np.ndarray, variance: np.ndarray) -> float:
    """Five standard deviations above the mean of `Batches.distance` for one cell. Correlated genes make that wide."""
    z = (x - x.mean(axis=0)) / np.sqrt(variance).astype(np.float32)
    products = z[: len(z) // 2] @ z[len(z) // 2 :].T
    return float(1.3 + 5 * np.sqrt(2 * np.mean(products**2)) / x.shape[1])


@dataclass(frozen=True)
class Batches:
    """The training batches' levels, and what it takes to find those of new ones."""

    names: np.ndarray
    n_controls: np.ndarray
    levels: Levels
    #: The average batch's control means, and a cell's variance about its batch's.
    x_centre: np.ndarray
    x_variance: np.ndarray
    y_centre: np.ndarray
    y_variance: np.ndarray
    #: The expected square of one more batch's level of each response.
    y_uncertainty: np.ndarray
    #: The `distance` that sampling alone does not reach, for means as noisy as a single cell.
    chance_distance: float

    @classmethod
    def fit(
        cls, x: np.ndarray, y: np.ndarray, batch: np.ndarray, is_control: np.ndarray, names: np.ndarray, min_cells: int
    ) -> "Batches":
        trained, batch = np.unique(batch, return_inverse=True)
        n_cells, n_controls = (np.bincount(batch[cells], minlength=len(trained)) for cells in (..., is_control))
        x_sums = group_sums(x, np.where(is_control, batch, len(trained)), len(trained) + 1).astype(float)[:-1]
        of_x = Totals(x_sums, n_controls[:, None], n_controls[:, None])
        of_y, all_y = Totals.of(y[is_control], batch[is_control], len(trained)), Totals.of(y, batch, len(trained))
        few = evenly_spaced(len(x), 1000)
        within = x[few] - (group_sums(x, batch, len(trained)) / n_cells[:, None].astype(np.float32))[batch[few]]
        # A gene that is hardly ever detected would make one cell look far out.
        x_variance = np.maximum(within.var(axis=0), max(0.2 * np.median(within.var(axis=0)), 1e-12)).astype(float)
        y_variance = np.nansum((y - all_y.means[batch]) ** 2, axis=0) / np.maximum(all_y.n_known.sum(axis=0), 1)

        y_centre, n_known = _centre(of_y, min_cells), (of_y.n_known > 0).sum(axis=0)
        squares = ((of_y.means - y_centre) ** 2 * (of_y.n_known > 0)).sum(axis=0)
        uncertainty = np.where(n_known > 1, squares * (n_known + 1) / np.maximum(n_known**2 - n_known, 1), y_variance)
        batches = cls(
            names=names[trained],
            n_controls=n_controls,
            levels=Levels(np.empty(0), np.empty(0), np.empty(0)),
            x_centre=_centre(of_x, min_cells),
            x_variance=x_variance,
            y_centre=y_centre,
            y_variance=y_variance,
            y_uncertainty=uncertainty,
            chance_distance=_chance_distance(within[::4], x_variance),
        )
        levels = batches._own_levels(of_x, of_y, np.arange(x.shape[1]), min_cells)
        # The left-out errors already hold the noise of a level from enough controls.
        error = np.maximum(levels.y_error - y_variance / max(min_cells, 1), 0)
        _log_short(batches.names[n_controls < min_cells], min_cells)
        return replace(batches, levels=replace(levels, y_error=error))

    def distance(self, shift: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """The mean square of each row, in units of a cell's variance."""
        return (shift**2 / self.x_variance[genes]).mean(axis=-1)

    def _own_levels(self, of_x: Totals, of_y: Totals, genes: np.ndarray, min_cells: int) -> Levels:
        x, y = of_x.means - self.x_centre[genes], of_y.means - self.y_centre
        x *= _weight(self.distance(x, genes), of_x.n_known[:, 0], min_cells)[:, None]
        n_known = np.where(np.isnan(y), 0, of_y.n_known)
        y = np.where(n_known > 0, y, 0)
        weight = _weight(y**2 / np.maximum(self.y_variance, 1e-300), n_known, min_cells)
        left = (1 - weight) ** 2 * np.maximum(self.y_uncertainty, y**2)
        return Levels(x.astype(np.float32), weight * y, left + weight**2 * self.y_variance / np.maximum(n_known, 1))

    def stored_levels(self, names: np.ndarray) -> Levels:
        """Those of batches with these names. Any other is taken for the average batch."""
        position = pd.Index(self.names).get_indexer(pd.Index(names))
        is_known, levels = position[:, None] >= 0, self.levels
        x, y = (np.where(is_known, level[position], 0) for level in (levels.x, levels.y))
        return Levels(x, y, np.where(is_known, levels.y_error[position], self.y_uncertainty))

    def new_levels(
        self, names: np.ndarray, of_x: Totals, of_y: Totals, cells: Totals, genes: np.ndarray, min_cells: int
    ) -> Levels:
        """A batch keeps the stored levels of its name, unless its own controls contradict them.

        `of_x` and `of_y` are from each batch's controls, and `cells` from a few of all its cells. They have `genes`.
        """
        stored, own = self.stored_levels(names), self._own_levels(of_x, of_y, genes, min_cells)
        position, n_controls = pd.Index(self.names).get_indexer(pd.Index(names)), of_x.n_known[:, 0]
        noise = 1 + n_controls / np.maximum(self.n_controls[position], 1)  # the stored level has its own
        has_enough = n_controls >= max(min_cells, 1)
        is_far = self.distance(own.x - stored.x[:, genes], genes) * n_controls > self.chance_distance * noise
        is_new = (position < 0) | (has_enough & is_far)
        is_contradicted = (own.y - stored.y) ** 2 > 9 * own.y_error * noise[:, None]
        is_contradicted &= (of_y.n_known >= min_cells) & np.isfinite(self.y_centre)
        is_own = is_new[:, None] | is_contradicted | (own.y_error < stored.y_error)
        y, error = np.where(is_own, own.y, stored.y), np.where(is_own, own.y_error, stored.y_error)

        # Without controls to confirm it, a name is doubted if its cells are more like another training batch.
        means, is_doubted = (self.x_centre + self.levels.x)[:, genes], np.zeros(len(names), bool)
        for batch in np.flatnonzero(~is_new & ~has_enough & (cells.n_known[:, 0] >= CELLS_FOR_MEANS)):
            distances = self.distance(cells.means[batch] - means, genes)
            is_doubted[batch] = distances.min() < distances[position[batch]]
        error = np.where(is_doubted[:, None] & ~is_own, self.y_uncertainty + y**2, error)
        if (is_new & has_enough).any():
            logger.info(f"Levelled these batches by their own controls: {listing(names[is_new & has_enough])}.")
        _log_short(names[(is_new & ~has_enough) | is_doubted], min_cells)
        return Levels(np.where(is_new[:, None], own.x, stored.x[:, genes]), y, error)


def _log_short(names: np.ndarray, min_cells: int) -> None:
    if len(names):
        logger.info(
            f"With under {min_cells} controls to level them, these batches get wider intervals: {listing(names)}."
        )
