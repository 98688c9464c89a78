"""Some columns of a matrix, normalised: by position in a `Reader`, and by name in a stored `Panel`."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._genes import Columns
from sc_cirrl._data._storage._blocks import Block, dense, refuse_values, row_totals, take_columns
from sc_cirrl._data._values._survey import Survey
from sc_cirrl._data._values._transform import Transform


@dataclass(frozen=True)
class Reader:
    #: The names of all the matrix's columns, for messages.
    names: np.ndarray
    columns: np.ndarray
    #: The columns whose sum is a cell's depth, where the transform needs that.
    depth_columns: np.ndarray
    #: Any scaling of single genes in it has an entry for each of the matrix's columns.
    transform: Transform
    #: The share of the training cells' depth that `depth_columns` make up. It is below 1 where new data lack genes.
    depth_share: float = 1.0

    @property
    def sums_depth(self) -> bool:
        return self.transform.target_sum is not None and not self.transform.uses_depth_key

    def depth(self, cells: Annotations, block: Block) -> np.ndarray | None:
        """Each cell's depth, if the transform divides by it."""
        if not self.sums_depth:
            return cells.depth if self.transform.uses_depth_key else None
        if self.transform.stored.is_straight:
            totals = row_totals(block, self.depth_columns)
        else:
            linear = self.transform.stored[self.depth_columns].undo(take_columns(block, self.depth_columns))
            totals = row_totals(linear, np.arange(linear.shape[1]))
        if not np.isfinite(totals).all():
            refuse_values(take_columns(block, self.depth_columns), self.names[self.depth_columns])
            raise ValueError("The model was fitted on log values, but some of these are too large to be logs.")
        return totals / self.depth_share

    def predictors(self, cells: Annotations, block: Block) -> tuple[Block, np.ndarray | None]:
        """The normalised columns, as sparse as they were stored, and the depth that they were divided by."""
        values = take_columns(block, self.columns)
        refuse_values(values, self.names[self.columns], negative=self.transform.refuses_negatives)
        depth = self.depth(cells, block)
        return self.transform[self.columns](values, depth), depth

    def responses(self, cells: Annotations, block: Block) -> np.ndarray:
        """The normalised columns, with NaN where a value is unknown."""
        values = dense(take_columns(block, self.columns))
        values[np.isinf(values)] = np.nan
        if self.transform.refuses_negatives:
            refuse_values(np.nan_to_num(values), self.names[self.columns], negative=True)
        return dense(self.transform[self.columns](values, self.depth(cells, block)))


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
    #: The total that every training cell had been normalised to, if there was one.
    total: float | None = None
    #: Whether the training cells came divided by their depth.
    is_normalised: bool = True

    @classmethod
    def of(cls, reader: Reader, columns: Columns, survey: Survey) -> "Panel":
        counted = reader.depth_columns if reader.sums_depth else reader.depth_columns[:0]
        needed = np.append(reader.columns, np.setdiff1d(counted, reader.columns))
        share = np.where(
            np.isin(needed, counted), np.maximum(survey.linear.mean(axis=0, dtype=float)[needed], 1e-12), 0
        )
        return cls(
            names=columns.ids[needed],
            symbols=columns.symbols[needed],
            n_read=len(reader.columns),
            share=share / (share.sum() or 1),
            transform=reader.transform[needed],
            total=survey.total,
            is_normalised=survey.is_normalised,
        )

    def linear(self, values: np.ndarray) -> np.ndarray:
        """The genes that were read, with the model's scale undone."""
        return self.transform.output[np.arange(self.n_read)].linear(values)

    def reader(self, columns: Columns, found: np.ndarray) -> Reader:
        """A reader of those genes that new data have. `found` gives each gene's column there, or −1."""
        is_found = found >= 0
        gene_at = np.zeros(len(columns.ids), np.intp)
        gene_at[found[is_found]] = np.flatnonzero(is_found)
        read, counted = found[: self.n_read], found[is_found & (self.share > 0)]
        return Reader(columns.ids, read[read >= 0], counted, self.transform[gene_at], 1 - self.share[~is_found].sum())
