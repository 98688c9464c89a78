"""One iterator over row blocks, for every kind of storage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeVar

import h5py
import numpy as np
import pandas as pd
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from sc_cirrl._data._blocks import Annotations, Block, as_float32, csr, stack
from sc_cirrl._data._files import (
    CSR_PARTS,
    OpenCsr,
    canonical,
    check_pointers,
    computed,
    for_workers,
    is_canonical,
    naming_damage,
    read_rows,
    refuse_lost_chunks,
)
from sc_cirrl._utils._cluster import run_on_threads, run_tasks
from sc_cirrl._utils._memory import require_memory
from sc_cirrl._utils._messages import progress_bar

Result = TypeVar("Result")
Some = TypeVar("Some", bound=Annotations)

BLOCK_VALUES = 2**24
_BLOCK_ROWS = 2**12
#: The most that is kept in memory of a matrix on disk.
HELD_BYTES = 8e8


def _narrowed(values: np.ndarray) -> np.ndarray:
    low, high = values.min(initial=0), values.max(initial=0)
    if not 0 <= low <= high < 2**16:
        return values.copy()
    whole = values.astype(np.uint8 if high < 2**8 else np.uint16)
    return whole if np.array_equal(whole, values) else values.copy()


@dataclass(frozen=True)
class Packed:
    """A block in as few bytes as hold it exactly. Sparse counts take three bytes each, not eight."""

    shape: tuple[int, int]
    #: The dense values, or CSR's three arrays by name.
    parts: Any
    nbytes: int

    @classmethod
    def of(cls, block: Block) -> "Packed":
        if isinstance(block, np.ndarray) and np.count_nonzero(block[::16]) > 0.3 * block[::16].size:
            return cls(block.shape, values := _narrowed(block), values.nbytes)
        rows = sparse.csr_array(block)
        indices = rows.indices.astype(np.uint16 if rows.shape[1] <= 2**16 else np.int32)
        parts = {"data": _narrowed(rows.data), "indices": indices, "indptr": rows.indptr}
        return cls(rows.shape, parts, sum(part.nbytes for part in parts.values()))


class PackedRows:
    """Packed blocks, one under the other, that are sliced as one matrix."""

    def __init__(self, blocks: list[Packed]) -> None:
        self.blocks, self.edges = blocks, np.cumsum([0, *(block.shape[0] for block in blocks)])
        self.shape = (int(self.edges[-1]), blocks[0].shape[1])
        self.is_sparse = all(isinstance(block.parts, dict) for block in blocks)

    def __getitem__(self, rows: slice) -> Block:
        start, stop, _ = rows.indices(self.shape[0])
        pieces = [
            read_rows(block.parts, max(start - first, 0), min(stop, last) - first, self.shape[1])
            for block, (first, last) in zip(self.blocks, pairwise(self.edges), strict=True)
            if first < stop and last > start
        ]
        return stack(pieces)


def _loaded_by_column(array: Any, name: str) -> sparse.csc_array:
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


def _by_row(array: Any) -> sparse.csr_array:
    """A sparse matrix in memory as CSR, on the same arrays if it is that already."""
    if array.format in ("csr", "csc"):
        check_pointers(array.indptr, len(array.indices))
    if array.format == "csc":
        array = canonical(sparse.csr_array(array.T)).T
    array = array.tocsr()
    return csr(array.data, array.indices, array.indptr, array.shape[1])


@dataclass(frozen=True)
class Matrix:
    """A cells × features array in memory, in an HDF5 or zarr file, or in dask."""

    array: Any
    #: Whether its blocks are known to be `canonical`, so that no pass has to look again.
    is_sound: bool = False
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
        if isinstance(array, CSRDataset):
            return cls(OpenCsr(array.group, array.shape))
        if isinstance(array, CSCDataset) or getattr(getattr(array, "_meta", None), "format", None) == "csc":
            array = _loaded_by_column(array, name)
        with naming_damage():
            return cls(rows := _by_row(array), is_canonical(rows)) if sparse.issparse(array) else cls(array)

    @property
    def n_columns(self) -> int:
        return self.array.shape[1]

    @property
    def _is_array(self) -> bool:
        return isinstance(self.array, np.ndarray) or sparse.issparse(self.array)

    @property
    def in_memory(self) -> bool:
        return self._is_array or isinstance(self.array, PackedRows)

    @property
    def block_rows(self) -> int:
        is_sparse = sparse.issparse(self.array) or getattr(self.array, "is_sparse", False)
        n_rows = int(np.clip(BLOCK_VALUES * (4 if is_sparse else 1) // max(1, self.n_columns), 1, _BLOCK_ROWS))
        # Blocks end where the storage's own chunks do, so that no chunk is decoded twice.
        chunks = getattr(self.array, "chunksize", None) or getattr(self.array, "chunks", None)
        if chunks and chunks[0] * self.n_columns <= 8 * BLOCK_VALUES:
            return max(1, n_rows // chunks[0]) * chunks[0]
        return n_rows

    def holds(self, rows: np.ndarray) -> bool:
        return self.held_rows is None or bool(np.isin(rows, self.held_rows).all())

    def on(self, client: Any) -> "Matrix":
        """The same matrix, with its blocks handled by a cluster. What its workers cannot read is read here and sent."""
        if client is None or self.in_memory or (stand_in := for_workers(self.array)) is None:
            return replace(self, client=client)
        return Matrix(stand_in, client=client, travels=True)

    def portable(self) -> "Matrix":
        """The same matrix, for a task that runs on one worker."""
        if self.in_memory or self.travels:
            return replace(self, client=None)
        if (stand_in := for_workers(self.array)) is not None:
            return Matrix(stand_in, travels=True)
        blocks: list[Packed] = []
        what = "The workers cannot open this matrix themselves, and sending it to them"
        for block in map(Packed.of, self.blocks()):
            n_bytes = 2 * block.nbytes * self.array.shape[0] / block.shape[0]
            require_memory(n_bytes, what, "Open it by an absolute path.")
            blocks.append(block)
        return Matrix(PackedRows(blocks), is_sound=True)

    def map(self, function: Callable[[Some, Block], Result], cells: Some) -> Iterator[Result]:
        """Yield `function(some cells, their float32 block)` until `cells` is used up. Blocks must not be written to."""
        positions = cells.rows if self.held_rows is None else np.searchsorted(self.held_rows, cells.rows)
        # Any rows of an array in memory are cheap to gather, so its blocks are full however few cells are wanted.
        number = (np.arange(len(positions)) if self._is_array else positions) // self.block_rows
        edges = [*np.flatnonzero(np.diff(number, prepend=-1)), len(positions)]
        if self.client is not None:
            tasks = ((function, cells[a:b], self.is_sound, *self._cut(positions[a:b])) for a, b in pairwise(edges))
            results = run_tasks(_apply, tasks, self.client)
        else:  # each thread reads its own blocks, while they are still in its cache
            spans = [(function, cells, positions, slice(a, b)) for a, b in pairwise(edges)]
            results = run_on_threads(self._read_and_apply, spans)
        return iter(progress_bar(results, "reading", len(edges) - 1))

    def _read_and_apply(self, function: Callable, cells: Annotations, positions: np.ndarray, some: slice) -> Any:
        return _apply(function, cells[some], self.is_sound, *self._cut(positions[some]))

    def read(self, cells: Annotations) -> Block:
        """A few cells, as one block."""
        return stack(list(self.map(_unchanged, cells)))

    def blocks(self) -> Iterator[Block]:
        """Every row, in float32 blocks that must not be written to."""
        for start in range(0, self.array.shape[0], self.block_rows):
            positions = np.arange(start, min(start + self.block_rows, self.array.shape[0]))
            yield _apply(_unchanged, None, self.is_sound, *self._cut(positions))

    @naming_damage()
    def _cut(self, positions: np.ndarray) -> tuple[Any, np.ndarray | None]:
        """The piece of the array to read, and the rows of it that are wanted."""
        start, stop = int(positions[0]), int(positions[-1]) + 1
        wanted = None if stop - start == len(positions) else positions - start
        is_flat_file = isinstance(self.array, h5py.Dataset) and self.array.chunks is None
        if wanted is not None and (self._is_array or (is_flat_file and 4 * len(positions) < stop - start)):
            return self.array[positions], None
        if sparse.issparse(self.array):
            parts = {name: getattr(self.array, name) for name in CSR_PARTS}
            return read_rows(parts, start, stop, self.n_columns), None
        piece = self.array[start:stop]
        must_read_here = self.client is not None and not self.travels
        return computed(piece) if must_read_here else piece, wanted


def _unchanged(_: Any, block: Block) -> Block:
    return block


def _apply(
    function: Callable[[Any, Block], Result], cells: Any, is_sound: bool, piece: Any, wanted: np.ndarray | None
) -> Result:
    with naming_damage():
        block = computed(piece)
        if not sparse.issparse(block):
            block = np.asarray(block)
        elif not is_sound:
            block = canonical(_by_row(block))
    return function(cells, as_float32(block if wanted is None else block[wanted]))
