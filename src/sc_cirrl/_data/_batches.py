"""Levelling each batch by its own controls."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sc_cirrl._utils._groups import group_means, group_sums
from sc_cirrl._utils._messages import listing


@dataclass(frozen=True)
class Levels:
    """What to subtract from the cells of each of a screen's batches."""

    #: (batches, genes), float32.
    x: np.ndarray
    #: (batches, responses), with the variance of each that is not known exactly.
    y: np.ndarray
    variance: np.ndarray


def measured_means(y: np.ndarray, batch: np.ndarray, n_batches: int) -> tuple[np.ndarray, np.ndarray]:
    """(batches, responses): the mean of the measured values, and their number."""
    counts = group_sums((~np.isnan(y)).astype(float), batch, n_batches)
    return group_sums(np.nan_to_num(y), batch, n_batches) / np.maximum(counts, 1), counts


def refuse_short_batches(names: np.ndarray, min_cells: int, lacking: str = "controls") -> None:
    if len(names):
        raise ValueError(
            f"A batch is levelled by its own {lacking}, and these have fewer than {min_cells}: {listing(names)}. "
            "Merge them, leave them out with `mask_obs=`, or check `env_key` and `control`."
        )


def _response_levels(
    y: np.ndarray, batch: np.ndarray, is_control: np.ndarray, names: np.ndarray, min_cells: int
) -> tuple[np.ndarray, np.ndarray]:
    """The average batch's control mean of each response, and each batch's offset from it: NaN if it is unknown."""
    means, counts = measured_means(y[is_control], batch[is_control], len(names))
    is_known = counts >= max(min_cells, 1)
    in_others = measured_means(y[~is_control], batch[~is_control], len(names))[1]
    is_short = (~is_known & (in_others >= max(min_cells, 1))).any(axis=1)
    refuse_short_batches(names[is_short], min_cells, "controls with a measured response")
    centre = (means * is_known).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)
    return centre, np.where(is_known, means - centre, np.nan)


def variance_of_another(offsets: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    """The expected square of one more batch's offset, from the centred offsets of those that are known."""
    n_known = (~np.isnan(offsets)).sum(axis=0)
    squares = np.nansum(offsets**2, axis=0) * (n_known + 1) / np.maximum(n_known * (n_known - 1), 1)
    return np.where(n_known > 1, squares, fallback)


@dataclass(frozen=True)
class Batches:
    """How far each training batch's controls lie from the average batch's, in the predictors and the responses."""

    names: np.ndarray
    #: The controls behind each batch's offsets.
    n_controls: np.ndarray
    x_centre: np.ndarray
    x_offset: np.ndarray
    y_centre: np.ndarray
    #: NaN where a batch's controls lack the response.
    y_offset: np.ndarray
    #: What it adds to the squared error not to know a batch's level of the response.
    y_uncertainty: np.ndarray

    @classmethod
    def fit(
        cls, x: np.ndarray, y: np.ndarray, batch: np.ndarray, is_control: np.ndarray, names: np.ndarray, min_cells: int
    ) -> "Batches":
        counts = np.bincount(batch[is_control], minlength=len(names))
        trained = np.flatnonzero(counts)
        means = group_means(x[is_control], batch[is_control], len(names))[trained]
        y_centre, y_offset = _response_levels(y, batch, is_control, names, min_cells)
        x_offset = (means - means.mean(axis=0)).astype(np.float32)
        uncertainty = variance_of_another(y_offset, fallback=np.ma.masked_invalid(y).var(axis=0).filled(0))
        return cls(
            names[trained], counts[trained], means.mean(axis=0), x_offset, y_centre, y_offset[trained], uncertainty
        )

    def positions(self, names: np.ndarray) -> np.ndarray:
        """Where each of these batches is stored, or −1."""
        return pd.Index(self.names).get_indexer(pd.Index(names))

    def levels(self, names: np.ndarray) -> Levels:
        """The stored offsets of batches with these names. Any other is taken for the average batch."""
        known = self.positions(names)
        x = np.where(known[:, None] >= 0, self.x_offset[known], 0)
        y = np.where(known[:, None] >= 0, self.y_offset[known], np.nan)
        return Levels(x, np.nan_to_num(y), np.isnan(y) * self.y_uncertainty)
