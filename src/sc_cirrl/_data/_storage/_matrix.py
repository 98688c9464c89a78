"""One iterator over row blocks, for every kind of storage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar

import h5py
import numpy as np
import pandas as pd
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from sc_cirrl._data._storage._blocks import Block, as_float32, dense, stack, take_columns
from sc_cirrl._data._storage._damage import canonical, check_pointers, naming_damage, refuse_lost_chunks
from sc_cirrl._data._storage._files import OpenCsr, computed, for_workers
from sc_cirrl._data._storage._packed import Packed, PackedRows
from sc_cirrl._utils._cluster import n_threads, run_on_threads, run_tasks
from sc_cirrl._utils._memory import require_memory
from sc_cirrl._utils._messages import progress_bar

if TYPE_CHECKING:
    from sc_cirrl._data._annotations import Annotations

Result = TypeVar("Result")

BLOCK_VALUES = 2**24
_BLOCK_ROWS = 2**12


def _loaded_by_column(array: Any, name: str) -> sparse.csr_array:
    """Every block of rows would read the whole of a CSC matrix, so it is read once, if it fits."""
    what, advice = f"{name} is stored by column (CSC), so it must be loaded whole, which", "Save it as CSR."
    if isinstance(array, CSCDataset):
        require_memory(24 * array.group["data"].shape[0], what, advice)
        with naming_damage():
            return array.to_memory()
    pieces = []
    for piece in (array.blocks[:, j] for j in range(array.numblocks[1])):
        with naming_damage():
            pieces.append(sparse.csc_array(computed(piece)))
        require_memory(24 * pieces[-1].nnz * (array.numblocks[1] - len(pieces) + 1), what, advice)
    return sparse.hstack(pieces, format="csc")


def _is_by_column(array: Any) -> bool:
    return isinstance(array, CSCDataset) or getattr(getattr(array, "_meta", None), "format", None) == "csc"


@dataclass(frozen=True)
class Matrix:
    """A cells × features array in memory, in an HDF5 or zarr file, or in dask."""

    array: Any
    #: The cluster whose workers take the blocks.
    client: Any = None
    #: Whether a worker can read the array by itself.
    travels: bool = False
    #: If set, `array` holds only the cells at these positions.
    held_rows: np.ndarray | None = None

    @classmethod
    def of(cls, array: Any, name: str) -> "Matrix":
        if array is None:
            raise ValueError(f"{name} is empty. Name the matrix to use with `layer=` or `obsm=`.")
        if isinstance(array, pd.DataFrame):
            array = array.to_numpy()
        if len(array.shape) != 2 or np.dtype(array.dtype).kind not in "biuf":
            raise ValueError(f"{name} must be a matrix of numbers, not {array.dtype} of shape {array.shape}.")
        if isinstance(array, CSRDataset | CSCDataset):
            refuse_lost_chunks(array.group)
        if _is_by_column(array):
            array = _loaded_by_column(array, name)
        if sparse.issparse(array) and array.format in ("csr", "csc"):
            with naming_damage():
                check_pointers(array.indptr, len(array.indices))
                if array.format == "csc":
                    array = canonical(sparse.csr_array(array.T)).T
        if isinstance(array, CSRDataset):
            return cls(OpenCsr(array.group, array.shape))
        return cls(array.tocsr() if sparse.issparse(array) else array)

    @property
    def n_columns(self) -> int:
        return self.array.shape[1]

    @property
    def _is_array(self) -> bool:
        return isinstance(self.array, np.ndarray) or sparse.issparse(self.array)

    @property
    def in_memory(self) -> bool:
        return self._is_array or isinstance(self.array, PackedRows)

    def on(self, client: Any) -> "Matrix":
        """The same matrix, with its blocks handled by a cluster. What its workers cannot read is read here and sent."""
        if client is None or self.in_memory or (stand_in := for_workers(self.array)) is None:
            return replace(self, client=client)
        return Matrix(stand_in, client, travels=True)

    def portable(self) -> "Matrix":
        """The same matrix, for a task that runs on one worker."""
        if self.in_memory or self.travels:
            return replace(self, client=None)
        if (stand_in := for_workers(self.array)) is not None:
            return Matrix(stand_in, travels=True)
        blocks: list[Packed] = []
        for block in map(Packed.of, self.blocks()):
            what = "The workers cannot open this matrix themselves, and sending it to them"
            require_memory(
                2 * block.nbytes * self.array.shape[0] / block.shape[0], what, "Open it by an absolute path."
            )
            blocks.append(block)
        return Matrix(PackedRows(blocks))

    def map(self, function: Callable[["Annotations", Block], Result], cells: "Annotations") -> Iterator[Result]:
        """Yield `function(some cells, their float32 block)` until `cells` is used up. Blocks must not be written to."""
        positions = cells.rows if self.held_rows is None else np.searchsorted(self.held_rows, cells.rows)
        # Any rows of an array in memory are cheap to gather, so its blocks are full however few cells are wanted.
        number = (np.arange(len(positions)) if self._is_array else positions) // self.block_rows
        edges = [*np.flatnonzero(np.diff(number, prepend=-1)), len(positions)]
        tasks = ((function, cells[a:b], *self._cut(positions[a:b])) for a, b in pairwise(edges))
        if self.client is not None:
            results = run_tasks(_apply, tasks, self.client)
        else:
            results = run_on_threads(_apply, tasks, max(1, min(n_threads(), len(edges) - 1)))
        return iter(progress_bar(results, "reading", len(edges) - 1))

    def read(self, cells: "Annotations") -> Block:
        """A few cells, as one block."""
        return stack(list(self.map(_unchanged, cells)))

    def blocks(self) -> Iterator[Block]:
        """Every row, in float32 blocks that must not be written to."""
        for start in range(0, self.array.shape[0], self.block_rows):
            positions = np.arange(start, min(start + self.block_rows, self.array.shape[0]))
            yield _apply(_unchanged, None, *self._cut(positions))

    def columns(self, columns: np.ndarray) -> np.ndarray:
        """Some columns of every row, as a dense array."""
        return np.vstack([dense(take_columns(block, columns)) for block in self.blocks()])

    @property
    def block_rows(self) -> int:
        is_sparse = sparse.issparse(self.array) or getattr(self.array, "is_sparse", False)
        n_rows = int(np.clip(BLOCK_VALUES * (4 if is_sparse else 1) // max(1, self.n_columns), 1, _BLOCK_ROWS))
        # Blocks end where the storage's own chunks do, so that no chunk is decoded twice.
        chunks = getattr(self.array, "chunksize", None) or getattr(self.array, "chunks", None)
        if chunks and chunks[0] * self.n_columns <= 8 * BLOCK_VALUES:
            return max(1, n_rows // chunks[0]) * chunks[0]
        return n_rows

    @naming_damage()
    def _cut(self, positions: np.ndarray) -> tuple[Any, np.ndarray | None]:
        """The piece of the array to read, and the rows of it that are wanted."""
        start, stop = int(positions[0]), int(positions[-1]) + 1
        wanted = None if stop - start == len(positions) else positions - start
        is_flat_file = isinstance(self.array, h5py.Dataset) and self.array.chunks is None
        if wanted is not None and (self._is_array or (is_flat_file and 4 * len(positions) < stop - start)):
            return self.array[positions], None
        piece = self.array[start:stop]
        must_read_here = self.client is not None and not self.travels
        return computed(piece) if must_read_here else piece, wanted


def _unchanged(_: Any, block: Block) -> Block:
    return block


def _apply(function: Callable[[Any, Block], Result], cells: Any, piece: Any, wanted: np.ndarray | None) -> Result:
    with naming_damage():
        block = computed(piece)
        block = canonical(sparse.csr_array(block)) if sparse.issparse(block) else np.asarray(block)
    return function(cells, as_float32(block if wanted is None else block[wanted]))
