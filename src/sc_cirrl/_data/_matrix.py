"""One iterator over row blocks, for every kind of storage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar

import h5py
import numpy as np
import pandas as pd
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from sc_cirrl._data._blocks import Block, dense, take_columns
from sc_cirrl._utils._cluster import run_tasks
from sc_cirrl._utils._memory import require_memory
from sc_cirrl._utils._messages import progress_bar

if TYPE_CHECKING:
    from sc_cirrl._data._annotations import Annotations

Result = TypeVar("Result")

_BLOCK_VALUES = 2**24
_BLOCK_ROWS = 2**14
_CACHE_BYTES = 6e8


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"The matrix cannot be read; its file may be truncated, damaged or closed: {error}") from error


@dataclass(frozen=True)
class Matrix:
    """A cells × features array in memory, in an HDF5 or zarr file, or in dask."""

    array: Any
    #: The dask scheduler for reads; tasks that already run on a worker must not call the cluster again.
    scheduler: str | None = None
    #: If set, `array` holds only these cells.
    cached_rows: np.ndarray | None = None
    client: Any = None

    @classmethod
    def of(cls, array: Any, name: str) -> "Matrix":
        if array is None:
            raise ValueError(f"{name} is empty. Name the matrix to use with `layer=` or `obsm=`.")
        if isinstance(array, CSCDataset):
            what = f"{name} is stored by column (CSC), so it must be loaded whole, which"
            require_memory(24 * array.group["data"].shape[0], what, "Save it as CSR.")
            array = array.to_memory()
        if isinstance(array, pd.DataFrame):
            array = array.to_numpy()
        if len(array.shape) != 2 or np.dtype(array.dtype).kind not in "biuf":
            raise ValueError(f"{name} must be a matrix of numbers, not {array.dtype} of shape {array.shape}.")
        return cls(array.tocsr() if sparse.issparse(array) else array)

    @property
    def n_columns(self) -> int:
        return self.array.shape[1]

    @property
    def in_memory(self) -> bool:
        return isinstance(self.array, np.ndarray) or sparse.issparse(self.array)

    def on(self, client: Any) -> "Matrix":
        return replace(self, client=client)

    def portable(self) -> "Matrix":
        """The same matrix in a form that can be sent to a worker: an open file becomes a path that it opens."""
        from anndata.experimental import read_elem_lazy

        array = self.array
        if isinstance(array, CSRDataset | h5py.Dataset):
            element = array.group if isinstance(array, CSRDataset) else array
            array = read_elem_lazy(element, chunks=(self._block_rows(), self.n_columns))
        return Matrix(array, "synchronous", self.cached_rows)

    def map(self, function: Callable[["Annotations", Block], Result], cells: "Annotations") -> Iterator[Result]:
        """Yield `function(some cells, their float32 block)` until `cells` is used up."""
        matrix = self if self.client is None else self.portable()
        rows = cells.rows
        positions = rows if self.cached_rows is None else np.searchsorted(self.cached_rows, rows)
        edges = [*np.flatnonzero(np.diff(positions // self._block_rows(), prepend=-1)), len(rows)]
        tasks = ((function, cells[a:b], *matrix._cut(positions[a:b]), matrix.scheduler) for a, b in pairwise(edges))
        return iter(progress_bar(run_tasks(_apply, tasks, self.client), "reading", len(edges) - 1))

    def blocks(self) -> Iterator[Block]:
        """Every row, in float32 blocks that must not be written to."""
        n_rows, step = self.array.shape[0], self._block_rows()
        for start in range(0, n_rows, step):
            yield _apply(lambda _, block: block, None, self.array[start : start + step], None, self.scheduler)

    def columns(self, columns: np.ndarray) -> np.ndarray:
        """Some columns of every row, as a dense array."""
        return np.vstack([dense(take_columns(block, columns)) for block in self.blocks()])

    def _block_rows(self) -> int:
        n_rows = int(np.clip(_BLOCK_VALUES // max(1, self.n_columns), 1, _BLOCK_ROWS))
        # Blocks end where the storage's own chunks do, so that no chunk is decoded twice.
        chunks = getattr(self.array, "chunksize", None) or getattr(self.array, "chunks", None)
        if chunks and chunks[0] <= 8 * n_rows:
            return max(1, n_rows // chunks[0]) * chunks[0]
        return n_rows

    @_naming_damage()
    def _cut(self, positions: np.ndarray) -> tuple[Any, np.ndarray | None]:
        """The piece of the array to read, and the rows of it that are wanted."""
        start, stop = int(positions[0]), int(positions[-1]) + 1
        if stop - start == len(positions):
            return self.array[start:stop], None
        is_flat_file = isinstance(self.array, h5py.Dataset) and self.array.chunks is None
        if self.in_memory or (is_flat_file and 4 * len(positions) < stop - start):
            return self.array[positions], None
        return self.array[start:stop], positions - start


def _apply(
    function: Callable[[Any, Block], Result],
    cells: Any,
    piece: Any,
    wanted: np.ndarray | None,
    scheduler: str | None,
) -> Result:
    with _naming_damage():
        block = piece.compute(scheduler=scheduler) if hasattr(piece, "compute") else piece
        block = sparse.csr_array(block) if sparse.issparse(block) else np.asarray(block)
        if not isinstance(block, np.ndarray):
            block.check_format()
    block = block if wanted is None else block[wanted]
    if not (isinstance(block, np.ndarray) or block.has_canonical_format):
        block = block.copy()
        block.sum_duplicates()  # the transform acts on each stored value
    with np.errstate(over="ignore"):  # too large for float32 becomes inf, which is refused by name
        block = block.astype(np.float32, copy=False)
    return function(cells, block)
