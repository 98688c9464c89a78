"""A first look at a few cells, with all their genes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sc_cirrl._data._annotations import Annotations, evenly_spaced
from sc_cirrl._data._storage._blocks import Block, dense
from sc_cirrl._data._values._identify import constant_total, identify
from sc_cirrl._data._values._transform import UNKNOWN, Scale

_MAX_CELLS, _MIN_CELLS, _MAX_VALUES = 2000, 400, 2**23


def survey_size(n_columns: int) -> int:
    return int(np.clip(_MAX_VALUES // n_columns, _MIN_CELLS, _MAX_CELLS))


@dataclass(frozen=True)
class Survey:
    cells: Annotations
    #: (cells, columns of the matrix) as stored, with zeros for what is not finite.
    values: np.ndarray
    scale: Scale
    #: The same values with the scale undone.
    linear: np.ndarray
    #: The sum of a cell's genes, if all cells were normalised to one.
    total: float | None

    @classmethod
    def of(cls, cells: Annotations, block: Block, is_gene: np.ndarray) -> "Survey":
        """`is_gene` marks the columns that tell the scale. An embedding has none."""
        values = dense(block)
        values = values if np.isfinite(values.sum()) else np.nan_to_num(values, posinf=0, neginf=0)
        if not is_gene.any():
            return cls(cells, values, UNKNOWN, values, None)
        genes = slice(None) if is_gene.all() else is_gene
        scale = identify(values[:, genes])[np.maximum(np.cumsum(is_gene) - 1, 0)]
        linear = scale.linear(values)
        total = None if scale.curve in ("counts", "unknown") else constant_total(linear[:, genes])
        return cls(cells, values, scale, linear, total)

    @cached_property
    def is_normalised(self) -> bool:
        """Whether cells were divided by their depth, so that the linear values are no longer whole numbers."""
        some = self.linear[evenly_spaced(len(self.linear), _MIN_CELLS)]
        if self.scale.curve == "counts" or not len(positive := some[some > 0]):
            return False
        low = positive[positive <= max(np.median(positive), 10)]
        return bool(np.mean((np.abs(low - np.rint(low)) < 0.03) & (low > 0.5)) < 0.7)

    @cached_property
    def is_sequencing(self) -> bool:
        """Whether the values come from counts low enough for their sampling to show."""
        return bool(np.mean(self.linear == 0) > 0.1 and self.linear.min() >= 0)
