"""Telling the user what a file is, when the command cannot read it as it stands."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py

_BY_SUFFIX = {
    ".mtx": ("a Matrix Market file", "read_10x_mtx({folder!r}, gex_only=False)"),
    ".csv": ("a CSV table", "read_csv({path!r})"),
    ".tsv": ("a tab-separated table", "read_csv({path!r}, delimiter='\\t')"),
    ".txt": ("a text table", "read_text({path!r})"),
}
_R_SUFFIXES = {".rds", ".rda", ".rdata", ".h5seurat"}


class UnsupportedError(ValueError):
    """A sound file that needs a conversion or a package, as opposed to a damaged one."""


def _needs_converting(path: Path, kind: str, call: str) -> UnsupportedError:
    call = call.format(path=str(path), folder=str(path if path.is_dir() else path.parent))
    return UnsupportedError(f"{path} is {kind}. Convert it in Python: scanpy.{call}.write_h5ad('screen.h5ad')")


def unsupported(path: Path, root: Any = None) -> UnsupportedError:
    """The error for a file that holds no AnnData; `root` is its top group, if it has one."""
    if root is not None and "row_attrs" in root:
        return _needs_converting(path, "a loom file", "read_loom({path!r})")
    if root is not None and any(f"{name}/barcodes" in root for name in root):
        return _needs_converting(path, "a 10x Genomics h5 file", "read_10x_h5({path!r}, gex_only=False)")
    if path.is_dir() and any(path.glob("*matrix.mtx*")):
        return _needs_converting(path, "a 10x Genomics mtx folder", _BY_SUFFIX[".mtx"][1])
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _BY_SUFFIX:
        return _needs_converting(path, *_BY_SUFFIX[suffix])
    if suffix in _R_SUFFIXES:
        return UnsupportedError(f"{path} is an R file. Save it as h5ad in R, with anndataR or zellkonverter.")
    return UnsupportedError(f"{path} is not an h5ad, zarr or h5mu file.")


def require_filters(file: h5py.File) -> None:
    """Load the plugin for compression such as zstd, or name it: HDF5's own error looks like damage."""
    filters: set[int] = set()

    def collect(_: str, element: Any) -> None:
        if isinstance(element, h5py.Dataset):
            properties = element.id.get_create_plist()
            filters.update(properties.get_filter(i)[0] for i in range(properties.get_nfilters()))

    file.visititems(collect)
    if not all(map(h5py.h5z.filter_avail, filters)):
        with suppress(ImportError):
            import hdf5plugin  # noqa: F401
    if missing := [code for code in filters if not h5py.h5z.filter_avail(code)]:
        raise UnsupportedError(
            f"{file.filename} is compressed with HDF5 filter {missing[0]}, which needs a plugin. "
            "For zstd, Blosc and LZ4: pip install hdf5plugin"
        )
