"""Matrices in files: reading rows, telling damage, and finding the same file from a worker.

zarr reads a lost chunk as zeros and raises nothing, so damage has to be looked for.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._data._blocks import Block, csr

CSR_PARTS = ("data", "indices", "indptr")


@contextmanager
def naming_damage() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"The matrix cannot be read; its file may be truncated, damaged or closed: {error}") from error


def refuse_lost_chunks(group: Any) -> None:
    """Zarr leaves out a chunk of zeros, but none of a sparse matrix's three arrays has one."""
    for name in CSR_PARTS:
        part = group[name]
        if not hasattr(part, "nchunks") or group["data"].size <= 1:
            continue
        # Some versions of zarr count a sharded array's files, and others the chunks within them.
        n_files = -(-part.size // (getattr(part, "shards", None) or part.chunks)[0])
        if n_files != part.nchunks_initialized < part.nchunks:
            raise ValueError(f"Chunks of {part.path} are missing from the zarr store. Copy or write it again.")


def check_pointers(indptr: np.ndarray, n_values: int) -> None:
    if (np.diff(indptr) < 0).any() or indptr[-1] > n_values:
        raise ValueError("its `indptr` is out of order, as when a chunk of it is lost")


def is_canonical(block: sparse.csr_array) -> bool:
    """Whether each row's columns rise, within the matrix. Its first and last then tell the range."""
    if not block.has_canonical_format:
        return False
    is_filled = np.diff(block.indptr) > 0
    first, last = block.indices[block.indptr[:-1][is_filled]], block.indices[block.indptr[1:][is_filled] - 1]
    return bool(first.min(initial=0) >= 0 and last.max(initial=0) < max(block.shape[1], 1))


def canonical(block: sparse.csr_array) -> sparse.csr_array:
    """The block with sorted columns and one entry for each value, as the transforms act on each entry."""
    check_pointers(block.indptr, len(block.indices))
    if is_canonical(block):
        return block
    if not 0 <= block.indices.min() <= block.indices.max() < block.shape[1]:
        raise ValueError("its `indices` are out of range")
    merged = block.copy()
    merged.sum_duplicates()
    # Repeated entries are legal, but not in the patterns that a lost chunk leaves.
    in_first_column = (block.indices == 0).sum() - (merged.indices == 0).sum()
    if in_first_column > max(8, 0.9 * (block.nnz - merged.nnz)) and block.shape[1] > 1:
        raise ValueError("its `indices` have a run of zeros, as when a chunk of them is lost")
    if np.diff(block.indptr).max() > 16 * max(np.diff(merged.indptr).max(), 1):
        raise ValueError("its `indptr` gives one cell the values of many, as when a chunk of it is lost")
    return merged


def read_rows(element: Any, start: int, stop: int, n_columns: int) -> Block:
    """Rows of a dense array, or of a mapping that has CSR's three arrays."""
    if hasattr(element, "shape"):
        return element[start:stop]
    indptr = element["indptr"][start : stop + 1]
    check_pointers(indptr, element["data"].shape[0])
    span = slice(int(indptr[0]), int(indptr[-1]))
    return csr(element["data"][span], element["indices"][span], indptr - indptr[0], n_columns)


@dataclass(frozen=True)
class OpenCsr:
    """A CSR matrix in an open HDF5 or zarr group, of any version of anndata."""

    group: Any
    shape: tuple[int, int]
    is_sparse = True

    @cached_property
    def _parts(self) -> Any:
        """HDF5 would copy each chunk through a cache, which doubles the time of a pass."""
        if not isinstance(self.group, h5py.Group):
            return self.group
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_chunk_cache(0, 0, 0)
        return {name: h5py.Dataset(h5py.h5d.open(self.group.id, name.encode(), access)) for name in CSR_PARTS}

    def __getitem__(self, rows: slice) -> Block:
        return read_rows(self._parts, *rows.indices(self.shape[0])[:2], self.shape[1])


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    if Path(path).is_dir():
        import zarr

        yield zarr.open(path, mode="r")
        return
    with suppress(ImportError):
        import hdf5plugin  # noqa: F401 - registers zstd and other filters
    try:
        file = h5py.File(path, "r")
    except BlockingIOError:  # the user has it open with backed="r+"
        file = h5py.File(path, "r", locking=False)
    with file:
        yield file


@dataclass(frozen=True)
class AtPath:
    """Rows of a dense or CSR matrix in a file, which is opened only when they are read."""

    path: str
    element: str
    shape: tuple[int, int]
    chunks: tuple[int, ...] | None
    start: int = 0

    def __getitem__(self, rows: slice) -> "AtPath":
        start, stop, _ = rows.indices(self.shape[0])
        return replace(self, start=self.start + start, shape=(stop - start, self.shape[1]))

    def read(self) -> Block:
        with _opened(self.path) as root:
            element = root[self.element] if self.element else root
            return read_rows(element, self.start, self.start + self.shape[0], self.shape[1])


def computed(piece: Any) -> Any:
    """Read a lazy piece in this process. dask's default may be a cluster, where a relative path means another file."""
    if isinstance(piece, AtPath):
        return piece.read()
    if not hasattr(piece, "compute"):
        return piece
    import dask

    distributed = sys.modules.get("distributed")
    is_persisted = distributed is not None and bool(distributed.futures_of(piece))
    # Asked for "synchronous" by name, some versions of dask warn if there is a cluster.
    return piece.compute(scheduler=None if is_persisted else dask.get)


def in_memory(frame: Any) -> pd.DataFrame:
    """A data frame, or anndata's lazy stand-in for one read in this process."""
    if isinstance(frame, pd.DataFrame):
        return frame
    import dask

    with dask.config.set(scheduler=dask.get):
        return frame.to_memory()


def _absolute_path(element: Any) -> str | None:
    """The path of an open element's file, unless it has none or the working directory has changed since."""
    if not isinstance(element, h5py.HLObject):
        root = getattr(getattr(element, "store", None), "root", None)
        return str(root.absolute()) if isinstance(root, Path) else None
    file, path = element.file, Path(element.file.filename).absolute()
    if file.driver != "sec2" or not path.exists():
        return None
    file.flush()
    return str(path) if os.path.samestat(os.fstat(file.id.get_vfd_handle()), path.stat()) else None


def _means_the_same_elsewhere(array: Any) -> bool:
    """Whether an array can be sent, and holds no relative path and no result that lives on the cluster."""
    from cloudpickle import Pickler
    from distributed import Future

    class Inspector(Pickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, Future) or (isinstance(part, Path) and not part.is_absolute()):
                raise TypeError
            return super().reducer_override(part)

    try:
        Inspector(io.BytesIO(), buffer_callback=lambda _: None).dump(array)
    except TypeError:
        return False
    return True


def for_workers(array: Any) -> Any:
    """A stand-in for an array on disk or in dask that a worker can read by itself, or `None` if there is none."""
    element = array.group if isinstance(array, OpenCsr) else array
    if path := _absolute_path(element):
        return AtPath(path, element.name.strip("/"), array.shape, getattr(array, "chunks", None))
    return array if _means_the_same_elsewhere(array) else None
