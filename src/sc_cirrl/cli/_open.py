"""Opening a screen read-only, with its matrices left on disk."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import anndata as ad
import h5py


def _on_disk(element: Any) -> Any:
    if hasattr(element, "shape"):
        return element
    # zarr reads a missing chunk as zeros. A sparse matrix stores no zeros, so here it can only be a lost file.
    if hasattr(values := element["data"], "nchunks") and values.size and values.nchunks_initialized < values.nchunks:
        raise OSError(f"chunks of {element.name} are missing")
    return ad.io.sparse_dataset(element)


def _anndata(group: Any) -> ad.AnnData:
    """Unlike `read_h5ad(backed="r")`, this leaves a layer on disk too, and skips the graphs and `raw`."""
    slots = {name: ad.io.read_elem(group[name]) for name in ("obs", "var", "uns", "obsm") if name in group}
    layers = {name: _on_disk(group["layers"][name]) for name in group.get("layers", ())}
    return ad.AnnData(_on_disk(group["X"]) if "X" in group else None, layers=layers, **slots)


def _read(path: Path, files: ExitStack) -> Any:
    if path.is_dir():
        import zarr

        root: Any = zarr.open_group(path, mode="r")
    else:
        root = files.enter_context(h5py.File(path, "r"))
    if "mod" in root:
        import mudata

        # mudata 0.3 warns that it will stop copying the modalities' columns; the file's own `obs` replaces them.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            mdata = mudata.MuData({name: _anndata(root["mod"][name]) for name in root["mod"]})
        mdata.obs = ad.io.read_elem(root["obs"]).reindex(mdata.obs_names)
        return mdata
    return _anndata(root) if "encoding-type" in root.attrs else ad.read_h5ad(path)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """An h5ad, zarr or h5mu file as an AnnData or MuData. What is written to it stays in memory."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file at {path}.")
    with ExitStack() as files:
        try:
            data = _read(path, files)
        except ImportError as error:
            raise ValueError(f"Reading {path} needs the package {error.name}. Install it with pip.") from error
        except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"{path} cannot be read as h5ad, zarr or h5mu; it may be truncated: {error}") from error
        yield data
