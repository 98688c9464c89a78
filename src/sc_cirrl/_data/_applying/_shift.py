"""How far new controls lie from the training ones, and what that may do to a response."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from sc_cirrl._data._batches import measured_means
from sc_cirrl._data._profile import Factors, Profile
from sc_cirrl._data._stream import Chunk, Stream
from sc_cirrl._utils._groups import group_sums
from sc_cirrl._utils._messages import logger

#: A shift of the controls counts from this many standard deviations in a typical gene.
_NOTABLE_SHIFT = 0.1
#: Without controls, a shift tells another cell line only in this many cells and genes.
_ENOUGH_TO_TELL = 30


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


def effective_size(n_cells: np.ndarray, n_others: np.ndarray | int) -> np.ndarray:
    """The number of cells whose mean is as noisy as the difference of two groups' means."""
    return 1 / (1 / np.maximum(n_cells, 1) + 1 / n_others)


@dataclass(frozen=True)
class Reference:
    """The training cells, in the predictors that the new data have."""

    profile: Profile
    present: np.ndarray
    #: (present genes, responses).
    loadings: np.ndarray
    is_gene: np.ndarray
    #: The cells that it takes to trust a mean.
    min_cells: int

    @property
    def factors(self) -> Factors:
        return self.profile.factors[self.present]

    def is_chance(self, shift: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
        """Whether two means differ by no more than sampling would make them. Few genes give a noisy distance."""
        return self.factors.distance(shift) * n_cells < 1.3 + 5 * np.sqrt(2 / len(self.present))

    def _standardised(self, shift: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
        """Each gene's squared shift beyond chance, over its variance. A gene that was hardly detected counts less."""
        variance = self.factors.variance
        return (shift**2 - variance / n_cells) / np.maximum(variance, 0.2 * np.median(variance))

    def feared_square(self, shift: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
        """The squared shift of each response, if it is among the tenth of like genes that moved most."""
        genes, responses = self.profile.unlevelled.genes, self.profile.unlevelled.responses
        square = np.quantile(self._standardised(shift, n_cells / 3), 0.9) * responses.variance
        for response in np.flatnonzero(self.is_gene):
            gaps = np.abs(genes.mean[self.present] - responses.mean[response])
            alike = np.argsort(gaps, kind="stable")[: max(10, len(gaps) // 20)]
            among_alike = np.quantile((shift**2 - 3 * self.factors.variance / n_cells)[alike], 0.9)
            square[response] = max(square[response], among_alike)
        return np.maximum(square, 0)

    def _is_another_cell_line(self, shift: np.ndarray, n_cells: np.ndarray) -> bool:
        """A perturbation moves cells mostly along the ways that they vary anyway. Another cell line does not."""
        is_far = self.factors.distance(shift) > max(0.5, 4 * self.profile.strongest_shift)
        return bool(is_far and np.minimum(n_cells, len(shift)) >= _ENOUGH_TO_TELL)

    def variance_of_shift(self, controls: Means, cells: Means) -> np.ndarray:
        """What a shift of a whole screen adds to each squared error. It is reported, and never centred away."""
        profile, has_controls = self.profile, controls.n_cells[0] >= self.min_cells
        means = controls if has_controls else cells
        shift, n_cells = (
            means.x[0] - profile.control_x[self.present],
            effective_size(means.n_cells[0], profile.n_controls),
        )
        size = np.sqrt(max(self._standardised(shift, n_cells).mean(), 0))
        if has_controls:
            is_shifted = size > _NOTABLE_SHIFT and not self.is_chance(shift, n_cells)
        else:
            is_shifted = self._is_another_cell_line(shift, n_cells)
        if not is_shifted:
            return np.zeros(len(self.is_gene))
        logger.info(
            f"These {'controls' if has_controls else 'cells'} lie {size:.2f} standard deviations from the training "
            "controls in a typical gene, and the bounds allow for it. To level them, fit with `batch_key=`."
        )
        shown = (controls.y[0] - profile.control_y - shift @ self.loadings) ** 2
        feared = self.feared_square(shift, n_cells) + shift**2 @ self.loadings**2
        return np.where(controls.n_measured[0] >= self.min_cells, shown, feared)
