"""The level of new data: each batch's by its own controls, and what is left uncertain."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from sc_cirrl._data._batches import Batches, Levels, measured_means, refuse_short_batches, variance_of_another
from sc_cirrl._data._profile import Profile, shift_size
from sc_cirrl._data._stream import Chunk, Stream
from sc_cirrl._utils._groups import group_sums
from sc_cirrl._utils._messages import listing, logger

#: A shift of the controls is reported from this `shift_size` on: a tenth of a standard deviation in a typical gene.
_NOTABLE_SHIFT = 0.01


@dataclass(frozen=True)
class Means:
    """The means of some cells in each batch, before levelling, and the numbers of cells behind them."""

    x: np.ndarray
    n_cells: np.ndarray
    y: np.ndarray
    n_measured: np.ndarray

    @classmethod
    def of(cls, stream: Stream, rows: np.ndarray, n_batches: int, shape: tuple[int, int]) -> "Means":
        """`shape` gives the number of predictors and of responses."""
        sums = [np.zeros((n_batches, size)) for size in (shape[0], 1, shape[1], shape[1])]
        for parts in stream.map(partial(_batch_sums, stream.cells.batch.astype(np.int32), n_batches), rows):
            sums = [total + part for total, part in zip(sums, parts, strict=True)]
        x, n_cells, y, n_measured = sums
        return cls(x / np.maximum(n_cells, 1), n_cells[:, 0], y / np.maximum(n_measured, 1), n_measured)


def _batch_sums(batches: np.ndarray, n_batches: int, chunk: Chunk) -> tuple[np.ndarray, ...]:
    batch, x = batches[chunk.rows][chunk.is_usable], chunk.x[chunk.is_usable]
    y, n_measured = measured_means(chunk.y[chunk.is_usable], batch, n_batches)
    return group_sums(x, batch, n_batches), np.bincount(batch, minlength=n_batches)[:, None], y * n_measured, n_measured


@dataclass(frozen=True)
class Leveller:
    """Compares new controls with the training ones, in the predictors that the new data have."""

    profile: Profile
    present: np.ndarray
    #: (present genes, responses).
    loadings: np.ndarray
    is_gene: np.ndarray
    min_cells: int

    def _is_another_sample(self, shift: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
        """Whether two means differ by no more than sampling would make them. Few genes give a noisy distance."""
        limit = 1.3 + 5 * np.sqrt(2 / len(self.present))
        return self.profile.factors[self.present].distance(shift) * n_cells < limit

    def _like_the_genes(self, shift: np.ndarray, n_cells: float) -> np.ndarray:
        """How far an unmeasured response may have moved, if it is among the tenth of like genes that moved most."""
        marginals, variance = self.profile.unlevelled, self.profile.factors.variance[self.present]
        squares = shift**2 - 3 * variance / n_cells
        estimate = np.quantile(squares / variance, 0.9) * marginals.responses.variance
        for response in np.flatnonzero(self.is_gene):
            gaps = np.abs(marginals.genes.mean[self.present] - marginals.responses.mean[response])
            alike = np.argsort(gaps, kind="stable")[: max(10, len(gaps) // 20)]
            estimate[response] = max(estimate[response], np.quantile(squares[alike], 0.9))
        return np.maximum(estimate, 0)

    def without_batches(self, controls: Means, cells: Means) -> np.ndarray:
        """The variance that a shift of the whole screen adds. It is reported, and never centred away."""
        profile, has_controls = self.profile, controls.n_cells[0] >= self.min_cells
        means, variance = controls if has_controls else cells, profile.factors.variance[self.present]
        shift, n_cells = (
            means.x[0] - profile.control_x[self.present],
            1 / (1 / max(means.n_cells[0], 1) + 1 / profile.n_controls),
        )
        size = shift_size(shift, variance, n_cells)
        if has_controls:
            is_shifted = size > _NOTABLE_SHIFT and not self._is_another_sample(shift, n_cells)
        else:  # a perturbation moves some genes of a transcriptome, and another cell line most
            is_shifted = size > max(0.5, 4 * profile.strongest_shift) and n_cells > 30 and len(shift) >= 30
        if not is_shifted:
            return np.zeros(len(self.is_gene))
        logger.info(
            f"These {'controls' if has_controls else 'cells'} lie {np.sqrt(size):.2f} standard deviations from the training "
            "controls in a typical gene, so the bounds widen. To level batches or cell lines, fit with `batch_key=`."
        )
        expected = shift @ self.loadings
        shown = (controls.y[0] - profile.control_y - expected) ** 2
        feared = self._like_the_genes(shift, n_cells) + shift**2 @ self.loadings**2
        return np.where(controls.n_measured[0] >= self.min_cells, shown, feared)

    def _is_misnamed(self, batches: Batches, stored: int, mean: np.ndarray) -> bool:
        """Without controls: whether the cells are more like another training batch than the one they are named for."""
        shifts = mean - (batches.x_centre + batches.x_offset)[:, self.present]
        return bool(self.profile.factors[self.present].distance(shifts).argmin() != stored)

    def with_batches(self, batches: Batches, names: np.ndarray, controls: Means, cells: Means) -> Levels:
        """A batch keeps the stored levels of its name unless its own controls contradict them."""
        stored, position = batches.levels(names), batches.positions(names)
        x, y, variance = stored.x[:, self.present], stored.y.copy(), stored.variance.copy()
        own_x, own_y = controls.x - batches.x_centre[self.present], controls.y - batches.y_centre
        n_cells = 1 / (1 / np.maximum(controls.n_cells, 1) + 1 / batches.n_controls[position])
        has_controls = controls.n_cells >= self.min_cells
        is_new = has_controls & ((position < 0) | ~self._is_another_sample(own_x - x, n_cells))
        for batch in np.flatnonzero(is_new):
            x[batch], y[batch] = own_x[batch], 0
            variance[batch] = np.maximum(batches.y_uncertainty, self._like_the_genes(own_x[batch], n_cells[batch]))

        error = self.profile.unlevelled.responses.variance / np.maximum(controls.n_measured, 1)
        is_contradicted = (own_y - y) ** 2 > 9 * error * (controls.n_cells / n_cells)[:, None]
        is_own = (controls.n_measured >= self.min_cells) & ((variance > 0) | is_new[:, None] | is_contradicted)
        y, variance = np.where(is_own, own_y, y), np.where(is_own, error, variance)

        unexplained = batches.y_offset - batches.x_offset[:, self.present] @ self.loadings
        unlevelled = np.maximum(variance_of_another(unexplained, batches.y_uncertainty), batches.y_uncertainty)
        is_unsure = ~has_controls & (position < 0)
        for batch in np.flatnonzero(~has_controls & (position >= 0) & (cells.n_cells >= 30)):
            is_unsure[batch] = self._is_misnamed(batches, position[batch], cells.x[batch])
        variance[is_unsure] = unlevelled + y[is_unsure] ** 2
        if is_new.any():
            logger.info(f"Levelled these batches by their own controls: {listing(names[is_new])}.")
        if is_unsure.any():
            logger.info(
                f"With too few controls to level them, these batches get wider intervals: {listing(names[is_unsure])}."
            )
        return Levels(x.astype(np.float32), y, variance)


def levels_of_format_1(batches: Batches, names: np.ndarray, controls: Means, min_cells: int) -> Levels:
    """Such a model knows a batch by its name, and centres only the predictors of a new one."""
    levels, is_new = batches.levels(names), batches.positions(names) < 0
    refuse_short_batches(names[is_new & (controls.n_cells < max(min_cells, 1))], min_cells)
    levels.x[is_new] = controls.x[is_new] - batches.x_centre
    return levels
