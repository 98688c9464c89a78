"""Opening a screen read-only, with its matrices left on disk."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import anndata as ad
import h5py
import zarr

from sc_cirrl.cli._formats import UnsupportedError, require_filters, unsupported

_ZARR_MARKERS = ("zarr.json", ".zgroup")


class _ZippedFolder(zarr.storage.ZipStore):
    """An archive whose zarr store may be a folder inside it. anndata insists on finding a group at the top, too."""

    folder = PurePosixPath()

    async def get(self, key: str, *arguments: Any, **keywords: Any) -> Any:
        return await super().get(str(self.folder / key) if key in _ZARR_MARKERS else key, *arguments, **keywords)


def _root(path: Path, files: ExitStack) -> Any:
    """The top group of an HDF5 file, a zarr folder or a zipped one."""
    if path.is_dir():
        if any((path / name).exists() for name in _ZARR_MARKERS):
            return zarr.open_group(path, mode="r")
    elif h5py.is_hdf5(path):
        require_filters(file := files.enter_context(h5py.File(path, "r")))
        return file
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            groups = [name.parent for name in map(PurePosixPath, archive.namelist()) if name.name in _ZARR_MARKERS]
        if groups:
            store = files.enter_context(closing(_ZippedFolder(path, mode="r")))
            store.folder = min(groups, key=lambda group: len(group.parts))
            return zarr.open_group(store, mode="r", path="/".join(store.folder.parts))
    raise unsupported(path)


def _matrix(group: Any, name: str) -> Any:
    element = group.get(name)
    if element is None or element.attrs.get("encoding-type") == "null":
        return None
    return element if hasattr(element, "shape") else ad.io.sparse_dataset(element)


def _anndata(group: Any) -> ad.AnnData:
    """Unlike `read_h5ad(backed="r")`, this leaves the layers on disk too, and skips the graphs."""
    slots = {name: ad.io.read_elem(group[name]) for name in ("obs", "var", "uns", "obsm") if name in group}
    slots["layers"] = {name: _matrix(group["layers"], name) for name in group.get("layers", ())}
    if (raw := _matrix(group, "raw/X")) is not None:
        slots["raw"] = {"X": raw, "var": ad.io.read_elem(group["raw/var"])}
    return ad.AnnData(_matrix(group, "X"), **slots)


def _mudata(group: Any) -> Any:
    try:
        import mudata
    except (ImportError, TypeError) as error:  # TypeError: mudata 0.4 beside anndata 0.14
        raise UnsupportedError(f"Reading h5mu needs mudata ({error}): pip install mudata 'anndata<0.14'") from error
    parts = {name: _anndata(group["mod"][name]) for name in group["mod"]}
    # mudata warns about how it gathers the modalities' columns; the file's own `obs` replaces them.
    with warnings.catch_warnings(action="ignore"):
        mdata = mudata.MuData(parts)
    mdata.obs = ad.io.read_elem(group["obs"]).reindex(mdata.obs_names)
    return mdata


def _read(path: Path, files: ExitStack) -> Any:
    root = _root(path, files)
    if "mod" in root:
        return _mudata(root)
    if "obs" not in root:
        raise unsupported(path, root)
    if isinstance(root["obs"], h5py.Dataset):  # before anndata 0.7, a layout that only anndata's own reader knows
        return ad.read_h5ad(path)
    return _anndata(root)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """An h5ad, zarr or h5mu file as an AnnData or MuData. What is written to it stays in memory."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file at {path}.")
    with ExitStack() as files:
        try:
            with warnings.catch_warnings(action="ignore", category=ad.OldFormatWarning):
                data = _read(path.resolve(), files)
        except (UnsupportedError, PermissionError):
            raise
        except (OSError, KeyError, ValueError, TypeError, RuntimeError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} cannot be read as h5ad, zarr or h5mu; it may be truncated: {error}") from error
        yield data
