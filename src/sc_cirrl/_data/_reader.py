"""Some columns of a matrix, normalised: by position in a `Reader`, and by name in a stored `Panel`."""

from dataclasses import dataclass, field

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._blocks import Block, dense, refuse_values, row_totals, scale_rows, take_columns
from sc_cirrl._data._genes import Columns
from sc_cirrl._data._transform import Transform


@dataclass(frozen=True)
class Reader:
    #: The names of all the matrix's columns, for messages.
    names: np.ndarray
    columns: np.ndarray
    #: The columns whose sum is a cell's depth, where the transform needs that.
    depth_columns: np.ndarray
    #: Any scaling of single genes in it has an entry for each of the matrix's columns.
    transform: Transform = field(default_factory=Transform)
    #: The share of the training cells' depth that `depth_columns` make up. It is below 1 where new data lack genes.
    depth_share: float = 1.0

    @property
    def sums_depth(self) -> bool:
        return self.transform.target_sum is not None and not self.transform.uses_depth_key

    def depth(self, cells: Annotations, block: Block) -> np.ndarray | None:
        """Each cell's depth, if the transform divides by it."""
        if not self.sums_depth:
            return cells.depth if self.transform.uses_depth_key else None
        if self.transform.stored.is_linear:
            totals = row_totals(block, self.depth_columns)
        else:
            linear = self.transform.stored[self.depth_columns].undo(take_columns(block, self.depth_columns))
            totals = row_totals(linear, np.arange(linear.shape[1]))
        if not np.isfinite(totals).all():
            refuse_values(take_columns(block, self.depth_columns), self.names[self.depth_columns])
            raise ValueError("The model was fitted on log values, but these are too large to be logs.")
        return totals / self.depth_share

    def _normalised(self, values: Block, depth: np.ndarray | None) -> Block:
        transform = self.transform[self.columns]
        values = transform.stored.undo(values)
        if depth is not None and transform.target_sum is not None:
            scale_rows(values, transform.target_sum / np.where(depth > 0, depth, transform.target_sum))
        return transform.output.apply(values)

    def predictors(self, cells: Annotations, block: Block) -> tuple[Block, np.ndarray | None]:
        """The normalised columns, as sparse as they were stored, and the depth that they were divided by."""
        values, transform = take_columns(block, self.columns), self.transform
        refuse_values(
            values, self.names[self.columns], negative=transform.stored.is_linear and not transform.output.is_linear
        )
        depth = self.depth(cells, block)
        return self._normalised(values, depth), depth

    def responses(self, cells: Annotations, block: Block) -> np.ndarray:
        """The normalised columns, with NaN where a value is unknown."""
        depth = self.depth(cells, block)
        y = dense(self._normalised(dense(take_columns(block, self.columns)), depth)).astype(np.float64)
        y[np.isinf(y)] = np.nan
        if depth is not None:
            y[depth <= 0] = np.nan
        return y


@dataclass(frozen=True)
class Panel:
    """A `Reader` by name instead of by position."""

    #: The genes that are read, then any others that count towards the depth.
    names: np.ndarray
    symbols: np.ndarray
    n_read: int
    #: Each gene's share of the training cells' depth: 0 for one that does not count towards it.
    share: np.ndarray
    transform: Transform

    @classmethod
    def of(cls, reader: Reader, columns: Columns, abundance: np.ndarray) -> "Panel":
        """`abundance` is in proportion to the linear values of each of the matrix's columns."""
        counted = reader.depth_columns if reader.sums_depth else reader.depth_columns[:0]
        needed = np.append(reader.columns, np.setdiff1d(counted, reader.columns))
        share = np.where(np.isin(needed, counted), np.maximum(abundance[needed], 1e-12), 0)
        return cls(
            columns.ids[needed],
            columns.symbols[needed],
            len(reader.columns),
            share / (share.sum() or 1),
            reader.transform[needed],
        )

    def reader(self, columns: Columns, found: np.ndarray) -> Reader:
        """A reader of those genes that new data have. `found` gives each gene's column there, or −1."""
        is_found = found >= 0
        gene_at = np.zeros(len(columns.ids), np.intp)
        gene_at[found[is_found]] = np.flatnonzero(is_found)
        read = found[: self.n_read]
        depth_share = 1 - self.share[~is_found].sum()
        return Reader(
            columns.ids, read[read >= 0], found[is_found & (self.share > 0)], self.transform[gene_at], depth_share
        )
