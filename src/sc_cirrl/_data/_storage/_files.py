"""Matrices in files, and how a worker finds the same file."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from scipy import sparse

from sc_cirrl._data._storage._blocks import Block
from sc_cirrl._data._storage._damage import check_pointers


def _read_rows(element: Any, start: int, stop: int, n_columns: int) -> Block:
    if hasattr(element, "shape"):
        return element[start:stop]
    indptr = element["indptr"][start : stop + 1]
    check_pointers(indptr, element["data"].shape[0])
    span = slice(int(indptr[0]), int(indptr[-1]))
    # scipy gives both index arrays the wider of their two types.
    pointers = (indptr - indptr[0]).astype(np.int32 if span.stop - span.start < 2**31 else np.int64)
    return sparse.csr_array((element["data"][span], element["indices"][span], pointers), (stop - start, n_columns))


@dataclass(frozen=True)
class OpenCsr:
    """A CSR matrix in an open HDF5 or zarr group, of any version of anndata."""

    group: Any
    shape: tuple[int, int]
    is_sparse = True

    def __getitem__(self, rows: slice) -> Block:
        return _read_rows(self.group, *rows.indices(self.shape[0])[:2], self.shape[1])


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
    """Rows of a dense or CSR matrix in a file, which is opened only when they are computed, as with dask."""

    path: str
    element: str
    shape: tuple[int, int]
    chunks: tuple[int, ...] | None
    start: int = 0

    def __getitem__(self, rows: slice) -> "AtPath":
        start, stop, _ = rows.indices(self.shape[0])
        return replace(self, start=self.start + start, shape=(stop - start, self.shape[1]))

    def compute(self, scheduler: str | None = None) -> Block:
        with _opened(self.path) as root:
            element = root[self.element] if self.element else root
            return _read_rows(element, self.start, self.start + self.shape[0], self.shape[1])


def computed(piece: Any) -> Any:
    """Read a lazy piece in this process. dask's default may be a cluster, where a relative path means another file."""
    if not hasattr(piece, "compute"):
        return piece
    distributed = sys.modules.get("distributed")
    is_persisted = distributed is not None and bool(distributed.futures_of(piece))
    return piece.compute(scheduler=None if is_persisted else "synchronous")


def in_memory(frame: Any) -> pd.DataFrame:
    """A data frame, or anndata's lazy stand-in for one read in this process."""
    if isinstance(frame, pd.DataFrame):
        return frame
    import dask

    with dask.config.set(scheduler="synchronous"):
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
