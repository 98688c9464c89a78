"""What is known of cells without reading the matrix."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sc_cirrl._data._labels import MISSING, factorise
from sc_cirrl._data._screen import Screen


def evenly_spaced(n: int, size: int) -> np.ndarray:
    """At most `size` of the positions below `n`."""
    return np.arange(min(n, size)) * n // max(min(n, size), 1)


@dataclass(frozen=True)
class Annotations:
    """Arrays with an entry for each of some cells. A slice of them travels with each block of the matrix."""

    #: The cells' positions in the screen, sorted.
    rows: np.ndarray
    #: From `depth_key`, or NaN.
    depth: np.ndarray
    batch: np.ndarray
    #: (cells, responses): those responses that are not read from the block.
    values: np.ndarray
    is_selected: np.ndarray
    #: (cells, all responses): each cell's antibody offset, if some response has one.
    background: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, some: np.ndarray | slice) -> "Annotations":
        return replace(self, **{name: values[some] for name, values in vars(self).items() if values is not None})

    def selecting(self, is_selected: np.ndarray) -> "Annotations":
        return replace(self, is_selected=is_selected)

    def with_logs(self, is_count: np.ndarray) -> "Annotations":
        """The same cells with log1p of some responses. A negative count is a code for a missing one."""
        values = self.values.copy()
        values[:, is_count] = np.log1p(np.where(values[:, is_count] < 0, np.nan, values[:, is_count]))
        return replace(self, values=values)

    def thinned(self, size: int) -> "Annotations":
        """At most `size` of the cells, evenly spaced."""
        return self if len(self) <= size else self[evenly_spaced(len(self), size)]


def _read_depth(screen: Screen, key: str, is_selected: np.ndarray) -> np.ndarray:
    depth = pd.to_numeric(screen.obs(key, "depth_key"), errors="coerce").to_numpy(float, na_value=np.nan)
    is_valid = (depth >= 0) & (depth < np.inf)
    if n_bad := (is_selected & ~is_valid).sum():
        raise ValueError(f"depth_key={key!r} is missing, negative or not a number in {n_bad:,} cells.")
    return np.where(is_valid, depth, 0)


def _read_batches(screen: Screen, key: str, is_selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    codes, names = factorise(screen.obs(key, "batch_key"))
    if n_missing := np.isin(names, list(MISSING))[codes[is_selected]].sum():
        raise ValueError(f"{n_missing:,} cells have no batch in {key!r}. Label them or drop them.")
    return codes, names


def batch_categorical(codes: np.ndarray, names: np.ndarray | None) -> pd.Categorical | None:
    return None if names is None else pd.Categorical.from_codes(codes, pd.Index(names, dtype=object))


def annotate(
    screen: Screen, depth_key: str | None, batch_key: str | None, values: np.ndarray, is_selected: np.ndarray
) -> tuple[Annotations, np.ndarray | None]:
    """Every cell's annotations, and the names of the batches if there are any."""
    n = len(is_selected)
    depth = np.full(n, np.nan) if depth_key is None else _read_depth(screen, depth_key, is_selected)
    batch, names = (np.zeros(n, np.intp), None) if batch_key is None else _read_batches(screen, batch_key, is_selected)
    return Annotations(np.arange(n), depth, batch, values, is_selected), names
