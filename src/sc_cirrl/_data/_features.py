"""What a fitted model reads from a screen, and how it finds the same in new data."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data._genes import locate
from sc_cirrl._data._matrix import Block, Matrix
from sc_cirrl._data._reader import Reader, Transform


@dataclass(frozen=True)
class Features:
    """A `Reader` by name instead of by position."""

    #: The predictors, then any other genes that count towards the depth.
    names: np.ndarray
    symbols: np.ndarray
    n_predictors: int
    transform: Transform
    uses_depth_key: bool

    @classmethod
    def of(cls, reader: Reader, symbols: np.ndarray) -> "Features":
        sums_panel = reader.transform.target_sum is not None and not reader.uses_depth_key
        needed = np.append(reader.columns, np.setdiff1d(reader.panel, reader.columns)) if sums_panel else reader.columns
        return cls(reader.names[needed], symbols[needed], len(reader.columns), reader.transform, reader.uses_depth_key)

    def reader(self, names: list[np.ndarray], response_column: int | None = None) -> Reader:
        """A reader for data whose columns go by these names: the index, then any symbols."""
        panel = locate([self.names, self.symbols], names)
        columns = panel[: self.n_predictors]
        return Reader(names[0], columns, panel, self.transform, self.uses_depth_key, response_column, checks_kind=True)


def _response_only(reader: Reader, cells: pd.DataFrame, block: Block) -> np.ndarray:
    return reader.read(cells, block)[1]


def without_predictors(reader: Reader) -> Reader:
    return replace(reader, columns=reader.columns[:0])


def read_response(matrix: Matrix, reader: Reader, cells: pd.DataFrame, client: Any) -> pd.DataFrame:
    """Fill in a gene response, for a model whose predictors are in another matrix."""
    return cells.assign(y=np.concatenate(list(matrix.map(partial(_response_only, reader), cells, client))))
