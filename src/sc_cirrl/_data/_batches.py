"""Centring each batch on its own controls."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sc_cirrl._data._labels import UNASSIGNED, factorise
from sc_cirrl._data._matrix import Block, Matrix
from sc_cirrl._data._reader import Reader
from sc_cirrl._data._screen import Screen
from sc_cirrl._utils._groups import group_sums
from sc_cirrl._utils._messages import listing


def read_batches(screen: Screen, batch_key: str) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's batch as a code, and the batches' names."""
    codes, names = factorise(screen.obs(batch_key, "batch_key"))
    if (n_missing := np.isin(names, list(UNASSIGNED))[codes].sum()) > 0:
        raise ValueError(f"{n_missing:,} cells have no batch in {batch_key!r}. Label them or drop them.")
    return codes, names


def require_controls(controls: pd.DataFrame, names: np.ndarray, is_needed: np.ndarray | bool, min_cells: int) -> None:
    counts = np.bincount(controls["batch"], minlength=len(names))
    if (is_short := is_needed & (counts < max(min_cells, 1))).any():
        raise ValueError(
            f"A batch is centred on its own controls, and these have fewer than {min_cells}: "
            f"{listing(names[is_short])}. Merge or drop them, or check `env_key` and `control`."
        )


def _block_sums(reader: Reader, n_batches: int, cells: pd.DataFrame, block: Block) -> np.ndarray:
    x, y = reader(cells, block)
    columns = np.column_stack([x, np.nan_to_num(y), np.ones(len(y)), ~np.isnan(y)])
    return group_sums(columns, cells["batch"].to_numpy(), n_batches)


def _control_means(
    matrix: Matrix, reader: Reader, controls: pd.DataFrame, n_batches: int, client: Any
) -> tuple[np.ndarray, np.ndarray]:
    sums = np.asarray(sum(matrix.map(partial(_block_sums, reader, n_batches), controls, client)))
    return sums[:, :-3] / np.maximum(sums[:, -2:-1], 1), sums[:, -3] / np.maximum(sums[:, -1], 1)


@dataclass(frozen=True)
class Batches:
    """How far each batch's controls lie from the average batch's, in the predictors and in the response."""

    names: np.ndarray
    centre: np.ndarray
    x_offset: np.ndarray
    y_offset: np.ndarray

    @classmethod
    def fit(cls, matrix: Matrix, reader: Reader, controls: pd.DataFrame, names: np.ndarray, client: Any) -> "Batches":
        x, y = _control_means(matrix, reader, controls, len(names), client)
        return cls(names, x.mean(0), (x - x.mean(0)).astype(np.float32), y - y.mean())

    def extend(
        self, matrix: Matrix, reader: Reader, controls: pd.DataFrame, names: np.ndarray, *, min_cells: int, client: Any
    ) -> "Batches":
        """Offsets for the batches of new data: the stored ones if known, else the predictors' from new controls."""
        known = pd.Index(self.names).get_indexer(pd.Index(names))
        x_offset, y_offset, is_new = self.x_offset[known], self.y_offset[known], known < 0
        if is_new.any():
            controls = controls[is_new[controls["batch"]]]
            require_controls(controls, names, is_new, min_cells)
            x_offset[is_new] = _control_means(matrix, reader, controls, len(names), client)[0][is_new] - self.centre
            y_offset[is_new] = 0
        return Batches(names, self.centre, x_offset, y_offset)
