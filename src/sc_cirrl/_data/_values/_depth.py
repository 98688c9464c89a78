"""How deeply each cell was read, and whether it was read at all."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._storage._blocks import Block, take_columns
from sc_cirrl._data._values._transform import Scale

#: In a narrower matrix, a row of zeros is a measurement like any other. More so if `depth_key` says that it is.
_GENES_TO_TELL_EMPTY, _GENES_TO_OVERRULE_DEPTH = 10, 50
_INFINITY = np.float32(np.inf).view(np.uint32)


def has_counts(genes: np.ndarray, cells: Annotations, block: Block, glimpse: np.ndarray) -> np.ndarray:
    """Mark the cells that are not empty, by `depth_key` and by these columns.

    `glimpse` is any one of a cell's values in them, or a sum of some. Only a cell where it is 0 is looked at whole.
    """
    is_counted = cells.depth != 0
    if len(genes) >= (_GENES_TO_TELL_EMPTY if np.isnan(cells.depth).all() else _GENES_TO_OVERRULE_DEPTH):
        suspects = np.flatnonzero(glimpse == 0)
        is_detected = abs(take_columns(block[suspects], genes)) > 0  # before summing, or one NaN would hide the rest
        is_counted[suspects] &= is_detected.sum(axis=1) > 0
    return is_counted


def least_positive(x: np.ndarray) -> np.ndarray:
    """Each cell's least positive value, which is what normalisation made of a single count; inf if it has none."""
    # Positive floats sort as their bits do. Less one, the bits of zero wrap round to lie above those of infinity.
    bits = np.ascontiguousarray(x, np.float32).view(np.uint32) - np.uint32(1)
    return (bits.min(axis=1, initial=_INFINITY - 1) + np.uint32(1)).view(np.float32)


@dataclass(frozen=True)
class DepthSummary:
    """Each cell's log depth, share of genes detected and mean value. No response takes part in them."""

    #: The columns of x that they are taken from.
    genes: np.ndarray
    #: Where depth shows: as "divisor" of counts, in the "unit" of normalised values, or else in the "total".
    source: str
    scale: Scale

    def __call__(self, x: np.ndarray, divisor: np.ndarray | None) -> np.ndarray:
        x = x if len(self.genes) == x.shape[1] else x.take(self.genes, axis=1)
        if self.source == "divisor" and divisor is not None:
            log_depth = np.log1p(divisor)
        elif self.source == "unit":
            least = least_positive(x)[:, None]
            log_depth = -np.log(np.clip(self.scale.linear(least)[:, 0], 1e-3, 1e6))
        else:
            log_depth = np.log1p(np.clip(self.scale.linear(x).sum(axis=1), 0, 1e12))
        return np.column_stack([log_depth, np.count_nonzero(x, axis=1) / x.shape[1], x.mean(axis=1)]).astype(np.float32)
