"""From stored values to those that the model sees: undo their scale, bring each cell to one depth, and log."""

from dataclasses import dataclass, replace

import numpy as np

from sc_cirrl._data._blocks import (
    Annotations,
    Block,
    dense,
    refuse_values,
    row_totals,
    scale_rows,
    take_columns,
)
from sc_cirrl._data._genes import Survey
from sc_cirrl._data._scales import Scale, least_positive
from sc_cirrl._utils._arrays import some_columns


@dataclass(frozen=True)
class Normaliser:
    """Reads some genes of a matrix. Its arrays have an entry for each of them, and then for any others in the depth."""

    names: np.ndarray
    symbols: np.ndarray
    #: Where they are in the matrix at hand.
    columns: np.ndarray
    n_read: int
    stored: Scale
    output: Scale
    #: The depth that cells are brought to, for each gene that is read; or `None` to leave them.
    target_depth: np.ndarray | None
    #: Each gene's share of the training cells' depth, or 0. They add up to less than 1 where new data lack genes.
    share: np.ndarray
    #: Whether a cell's depth comes from `obs`, not from a sum of its genes.
    uses_depth_key: bool
    #: Whether each gene is left out of its own depth, as a response is.
    leaves_own_out: bool
    #: The total that the training cells had been normalised to, if there was one.
    total: float | None
    #: Whether the training cells came divided by their depth.
    is_normalised: bool

    @classmethod
    def of(cls, survey: Survey, read: np.ndarray, stored: Scale, output: Scale) -> "Normaliser":
        """One that changes the scale, and divides by nothing. The scales have an entry for every column."""
        return cls(
            names=survey.columns.ids[read],
            symbols=survey.columns.symbols[read],
            columns=read,
            n_read=len(read),
            stored=stored[read],
            output=output[read],
            target_depth=None,
            share=np.zeros(len(read)),
            uses_depth_key=False,
            leaves_own_out=False,
            total=survey.total,
            is_normalised=survey.is_normalised,
        )

    def dividing(self, survey: Survey, counted: np.ndarray | None, *, leaves_own_out: bool = False) -> "Normaliser":
        """Also bring cells to the survey's median depth: the sum of the columns `counted`, or else `depth_key`."""
        read, summed = self.columns[: self.n_read], self.columns[:0] if counted is None else counted
        columns = np.append(read, np.setdiff1d(summed, read))
        share = np.where(np.isin(columns, summed), np.maximum(survey.mean[columns], 1e-12), 0)
        # The output's scaling of single genes matters only for those that are read.
        own = np.minimum(np.arange(len(columns)), self.n_read - 1)
        dividing = replace(
            self,
            names=survey.columns.ids[columns],
            symbols=survey.columns.symbols[columns],
            columns=columns,
            stored=self.stored if self.stored.floor is None else survey.scale[columns],
            output=self.output[own],
            share=share / (share.sum() or 1),
            uses_depth_key=counted is None,
            leaves_own_out=leaves_own_out,
        )
        depths = survey.given_depth[:, None] if counted is None else dividing.depth(survey.cells, survey.values)
        medians = [np.median(depth[depth > 0]) if depth.any() else 1 for depth in depths.T]
        return replace(dividing, target_depth=np.resize(np.array(medians, np.float32), self.n_read).astype(float))

    def _taking(self, read: np.ndarray, others: np.ndarray) -> "Normaliser":
        genes = np.append(read, others)
        return replace(
            self,
            **{
                name: getattr(self, name)[genes]
                for name in ("names", "symbols", "columns", "stored", "output", "share")
            },
            n_read=len(read),
            target_depth=None if self.target_depth is None else self.target_depth[read],
        )

    def reading(self, genes: np.ndarray) -> "Normaliser":
        """Read only the genes at these positions, with the same depth."""
        return self._taking(genes, np.setdiff1d(np.flatnonzero(self.share), genes))

    def at(self, columns: np.ndarray) -> "Normaliser":
        """For another matrix, which has each gene in this column or, at −1, lacks it."""
        found = np.flatnonzero(columns >= 0)
        return replace(self, columns=columns)._taking(found[found < self.n_read], found[found >= self.n_read])

    @property
    def is_identity(self) -> bool:
        return self.target_depth is None and self.stored.matches(self.output)

    @property
    def keeps_given_total(self) -> bool:
        """Whether the values that it gives depend on how the user normalised the cells."""
        return self.target_depth is None and self.stored.curve not in ("counts", "unknown")

    def _sum(self, block: Block, genes: np.ndarray) -> np.ndarray:
        columns = self.columns[genes]
        if self.stored.is_straight:
            # Whole numbers add up exactly in float32, in any order.
            totals = row_totals(block, columns, np.float32 if self.stored.curve == "counts" else np.float64)
        else:
            totals = row_totals(
                self.stored[genes].undo(take_columns(block, columns, may_pad=True)), np.arange(len(genes))
            )
        if not np.isfinite(totals).all():
            refuse_values(take_columns(block, columns), self.names[genes])
            raise ValueError("The model was fitted on log values, but some of these are too large to be logs.")
        return totals

    def depth(self, cells: Annotations, block: Block) -> np.ndarray:
        """Each cell's depth, in one column; or in one for each gene that is read, if that is left out of its own."""
        if self.uses_depth_key:
            return cells.depth[:, None]
        counted, n = np.flatnonzero(self.share), self.n_read
        if not self.leaves_own_out:
            return self._sum(block, counted)[:, None] / self.share.sum()
        own = self.stored[:n].linear(dense(take_columns(block, self.columns[:n]))).astype(float)
        own = np.where(np.isfinite(own) & (self.share[:n] > 0), own, 0)
        totals = self._sum(block, counted[counted >= n]) + own.sum(axis=1)
        present = (self.share.sum() - self.share[:n]) / np.maximum(1 - self.share[:n], 1e-12)
        return np.maximum(totals[:, None] - own, 0) / np.maximum(present, 1e-12)

    def _normalised(self, values: Block, depth: np.ndarray | None) -> Block:
        """In place, where that is possible."""
        if self.is_identity:
            return values
        values = self.stored[: self.n_read].undo(values)
        if depth is not None and self.target_depth is not None:
            target = self.target_depth[: depth.shape[1]]
            factor = target / np.where(depth > 0, depth, target)
            if depth.shape[1] == 1:
                scale_rows(values, factor[:, 0])
            else:
                values = dense(values) * factor.astype(np.float32)
        return self.output[: self.n_read].apply(values)

    @property
    def _refuses_negatives(self) -> bool:
        return self.stored.is_straight and not self.output.is_straight

    def predictors(self, cells: Annotations, block: Block) -> tuple[Block, np.ndarray | None]:
        """The normalised genes, dense or sparse, and the depth that they were divided by."""
        values = take_columns(block, self.columns[: self.n_read], may_pad=True)
        refuse_values(values, self.names, negative=self._refuses_negatives)
        depth = None if self.target_depth is None else self.depth(cells, block)
        return self._normalised(values, depth), None if depth is None else depth[:, 0]

    def responses(self, cells: Annotations, block: Block) -> np.ndarray:
        """The normalised genes, with NaN where a value is unknown."""
        values = dense(take_columns(block, self.columns[: self.n_read]))
        values[np.isinf(values)] = np.nan
        refuse_values(np.nan_to_num(values), self.names, negative=self._refuses_negatives)
        return dense(self._normalised(values, None if self.target_depth is None else self.depth(cells, block)))

    def linear(self, values: np.ndarray) -> np.ndarray:
        """The genes that were read, with the model's scale undone."""
        return self.output[: self.n_read].linear(values)

    def __str__(self) -> str:
        stored = "values" if self.stored.curve == "unknown" else str(self.stored)
        if self.target_depth is None:
            return f"{stored}, " + ("as they are" if self.is_identity else f"as {self.output}")
        source = "`depth_key`" if self.uses_depth_key else f"the sum of {np.count_nonzero(self.share):,} genes"
        return f"{stored}, scaled to a depth of {np.median(self.target_depth):,.0f} by {source}, as {self.output}"


@dataclass(frozen=True)
class DepthSummary:
    """Each cell's log depth, share of genes detected and mean value. No response takes part in them."""

    #: The columns of x that they are taken from.
    genes: np.ndarray
    #: Where depth shows: as "divisor" of counts, in the "unit" of normalised values, or else in the "total".
    source: str
    scale: Scale

    @classmethod
    def of(cls, genes: np.ndarray, predictors: Normaliser, survey: Survey) -> "DepthSummary | None":
        """`None` if the values do not tell the depth."""
        if predictors.stored.curve == "counts" and predictors.target_depth is not None:
            return cls(genes, "divisor", predictors.output)
        if not survey.is_sequencing or predictors.output.floor is not None:
            return None
        return cls(genes, "unit" if survey.is_normalised else "total", predictors.output)

    def among(self, is_present: np.ndarray) -> "DepthSummary":
        """The same, for an x that has only some of its columns."""
        return replace(self, genes=(np.cumsum(is_present) - 1)[self.genes[is_present[self.genes]]])

    def __call__(self, x: np.ndarray, divisor: np.ndarray | None) -> np.ndarray:
        x = some_columns(x, self.genes)
        if self.source == "divisor" and divisor is not None:
            log_depth = np.log1p(divisor)
        elif self.source == "unit":
            log_depth = -np.log(np.clip(self.scale.linear(least_positive(x)[:, None])[:, 0], 1e-3, 1e6))
        else:
            log_depth = np.log1p(np.clip(self.scale.linear(x).sum(axis=1), 0, 1e12))
        n_detected, sums = (x != 0).sum(axis=1, dtype=np.int32), x @ np.ones(x.shape[1], x.dtype)
        return np.column_stack([log_depth, n_detected / x.shape[1], sums / x.shape[1]]).astype(np.float32)
