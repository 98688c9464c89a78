"""From a stored block to normalised predictors and a response."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from sc_cirrl._data._matrix import Block, dense, stored_values, take_columns
from sc_cirrl._utils._messages import listing

TransformName = Literal["auto", "none", "log1p", "log_normalize"]


def is_whole(block: Block) -> bool:
    values = stored_values(block)
    return bool(values.min(initial=0) >= 0 and (values == np.rint(values)).all())


def row_totals(block: Block, columns: np.ndarray, *, unlog: bool = False) -> np.ndarray:
    """Sum some columns in float64, where the order of the terms no longer shows in a float32 result."""
    block = take_columns(block, columns) if isinstance(block, np.ndarray) else block
    with np.errstate(over="ignore", invalid="ignore"):
        if unlog:
            block = np.expm1(block) if isinstance(block, np.ndarray) else block.expm1()
        if isinstance(block, np.ndarray):
            return block.sum(axis=1, dtype=np.float64)
        is_wanted = np.zeros(block.shape[1])
        is_wanted[columns] = 1
        return block @ is_wanted if np.isfinite(block.data).all() else block[:, columns] @ np.ones(len(columns))


def refuse_values(block: Block, names: np.ndarray, *, negative: bool = False) -> None:
    """Refuse NaN and infinite values, and negative ones if asked, naming the columns."""
    values = stored_values(block)
    checks = {"NaN or infinite values": ~np.isfinite(values)}
    if negative:
        checks["negative values, which cannot be logged"] = values < 0
    for fault, is_bad in checks.items():
        if is_bad.any():
            columns = np.flatnonzero(is_bad.any(0)) if isinstance(block, np.ndarray) else block.indices[is_bad]
            raise ValueError(
                f"The predictors {listing(names[np.unique(columns)])} have {fault}. Mend them, or `exclude=` them."
            )


@dataclass(frozen=True)
class Transform:
    """x → log1p(expm1(x) · target_sum / depth), with each of the three steps optional."""

    unlog: bool = False
    target_sum: float | None = None
    log: bool = False
    #: Whether the training data were counts, which new data must match; `None` if either will do.
    expects_counts: bool | None = None
    #: Whether a gene response gets these steps too. It does not when they only close a leak.
    applies_to_response: bool = True

    def __call__(self, block: Block, depth: np.ndarray | None) -> Block:
        """Transform a block that the caller owns, in place. A sparse one stays sparse."""
        values = stored_values(block)
        if self.unlog:
            np.expm1(values, out=values)
        if self.target_sum is not None and depth is not None:
            factor = (self.target_sum / np.where(depth > 0, depth, self.target_sum)).astype(np.float32)
            values *= factor[:, None] if isinstance(block, np.ndarray) else np.repeat(factor, np.diff(block.indptr))
        if self.log:
            np.log1p(values, out=values)
        return block

    def check_kind(self, block: Block) -> None:
        """Refuse counts given to a model of normalised values, and the reverse."""
        if self.expects_counts is None or not stored_values(block).any() or is_whole(block) == self.expects_counts:
            return
        fitted, given = (
            ("raw counts", "not whole numbers") if self.expects_counts else ("normalised values", "raw counts")
        )
        raise ValueError(
            f"The model was fitted on {fitted}, but these data are {given}. Give it {fitted}, with `layer=`."
        )


@dataclass(frozen=True)
class Reader:
    """Reads the predictors and the response out of row blocks.

    What it needs from `obs` comes with each block, as the columns `depth`, `y` and `batch` of a table of cells.
    """

    names: np.ndarray
    columns: np.ndarray
    #: The columns whose sum is the depth, unless `uses_depth_key`.
    panel: np.ndarray
    transform: Transform = Transform()
    uses_depth_key: bool = False
    response_column: int | None = None
    checks_kind: bool = False
    #: What to subtract from the predictors of each batch.
    batch_offset: np.ndarray | None = None

    def read(self, cells: pd.DataFrame, block: Block) -> tuple[Block, np.ndarray]:
        """The transformed predictors, as sparse as they were stored, and the response (NaN where unknown)."""
        x = take_columns(block, self.columns)
        if self.checks_kind:
            refuse_values(x, self.names[self.columns])
            self.transform.check_kind(x)
        refuse_values(x, self.names[self.columns], negative=self.transform.log and not self.transform.unlog)
        depth = self.depth(cells, block)
        return self.transform(x, depth), self._response(cells, block, depth)

    def __call__(self, cells: pd.DataFrame, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The dense predictors, centred by batch, and the response."""
        sparse_x, y = self.read(cells, block)
        x = dense(sparse_x)
        if self.batch_offset is not None:
            x -= self.batch_offset[cells["batch"].to_numpy()]
        return x, y

    def depth(self, cells: pd.DataFrame, block: Block) -> np.ndarray | None:
        """Each cell's depth, if the transform divides by it."""
        if self.transform.target_sum is None:
            return None
        if self.uses_depth_key:
            return cells["depth"].to_numpy()
        totals = row_totals(block, self.panel, unlog=self.transform.unlog)
        if not np.isfinite(totals).all():
            refuse_values(take_columns(block, self.panel), self.names[self.panel])
            raise ValueError("The model was fitted on log values, but these are too large to be logs.")
        return totals

    def _response(self, cells: pd.DataFrame, block: Block, depth: np.ndarray | None) -> np.ndarray:
        if self.response_column is None:
            return cells["y"].to_numpy()
        y = dense(take_columns(block, np.array([self.response_column])))
        with np.errstate(invalid="ignore", divide="ignore"):
            y = dense(self.transform(y, depth)) if self.transform.applies_to_response else y
        return np.where(np.isinf(y[:, 0]), np.nan, y[:, 0].astype(np.float64))
