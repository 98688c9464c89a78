"""Opening a screen read-only, with its matrices left on disk; or saying how to convert a file of another kind."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import anndata as ad
import h5py
import pandas as pd
import zarr

_ZARR_MARKERS = ("zarr.json", ".zgroup")
_R_SUFFIXES = {".rds", ".rda", ".rdata", ".h5seurat"}
#: The separators of columns, each with its decimal mark.
_DIALECTS = [(",", "."), ("\t", "."), (";", ","), (";", "."), ("\t", ","), (r"\s+", ".")]
_SAVE = "write_h5ad('screen.h5ad')"


class UnsupportedError(ValueError):
    """A sound file that needs a conversion or a package, as opposed to a damaged one."""


def _mtx_advice(matrix: Path) -> str:
    """Unlike scanpy's reader, this takes GEO's files too: prefixed, and gzipped in either of Cell Ranger's layouts."""
    prefix = matrix.name.partition(".mtx")[0].removesuffix("matrix")
    beside = {path.name.removesuffix(".gz"): str(path) for path in matrix.parent.iterdir()}
    cells, features, genes = (beside.get(f"{prefix}{name}.tsv") for name in ("barcodes", "features", "genes"))
    if not cells or not (genes := features or genes):
        return f"Put {prefix}barcodes.tsv and {prefix}features.tsv beside it, and run this again to see its conversion."
    n_columns = pd.read_table(genes, header=None, nrows=1).shape[1]
    columns = ["gene_ids", "gene", "feature_types"][:n_columns] if n_columns > 1 else ["gene"]
    return (
        "Convert it in Python: import anndata, pandas, scipy.io; "
        f"obs = pandas.read_table({cells!r}, names=['cell'], usecols=[0], index_col='cell'); "
        f"var = pandas.read_table({genes!r}, names={columns}, usecols=range({len(columns)}), index_col='gene'); "
        "var.index = anndata.utils.make_index_unique(var.index.astype(str)).rename(None); "
        f"anndata.AnnData(scipy.io.mmread({str(matrix)!r}).T.tocsr(), obs=obs, var=var).{_SAVE}"
    )


def _table_advice(path: Path) -> str:
    """The dialect is the one under which the first rows have the most columns of numbers. The others are labels."""
    advice, most = "It needs one row of column names at the top, plain numbers, and UTF-8 text.", 0
    for sep, decimal in _DIALECTS:
        with suppress(ValueError):
            top = pd.read_csv(path, sep=sep, decimal=decimal, nrows=100)
            genes = top.select_dtypes("number").dropna(axis=1, how="all").columns
            is_unnamed = top.columns.str.startswith("Unnamed: ")
            if len(genes) > most and not is_unnamed[1:].any():
                most, labels = len(genes), [name for name in top.columns[~is_unnamed] if name not in genes]
                options = f"sep={sep!r}, decimal={decimal!r}" + ", index_col=0" * bool(is_unnamed[0])
                advice = (
                    f"If it has a row for each cell, convert it in Python: import anndata, pandas; labels = {labels}; "
                    f"table = pandas.read_csv({str(path)!r}, {options}).rename(index=str); "
                    f"anndata.AnnData(table.drop(columns=labels).astype('float32'), obs=table[labels]).{_SAVE}"
                )
    return advice


def _unsupported(path: Path, root: Any = ()) -> UnsupportedError:
    """The error for a file that holds no AnnData; `root` is its top group, if it has one."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with_scanpy = "Convert it in Python: import scanpy; scanpy."
    if "row_attrs" in root:
        what = f"a loom file. {with_scanpy}read_loom({str(path)!r}).{_SAVE}"
    elif any(f"{name}/barcodes" in root for name in root):
        what = f"a 10x Genomics h5 file. {with_scanpy}read_10x_h5({str(path)!r}, gex_only=False).{_SAVE}"
    elif matrices := [path] if suffix == ".mtx" else sorted([*path.glob("*.mtx"), *path.glob("*.mtx.gz")]):
        path, what = matrices[0], f"a Matrix Market file. {_mtx_advice(matrices[0])}"
    elif suffix in (".csv", ".tsv", ".txt"):
        what = f"a text table. {_table_advice(path)}"
    elif suffix in _R_SUFFIXES:
        what = "an R file. Save it as h5ad in R, with anndataR or zellkonverter."
    else:
        what = "not an h5ad, zarr or h5mu file."
    return UnsupportedError(f"{path} is {what}")


def _require_filters(file: h5py.File) -> None:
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
        _require_filters(file := files.enter_context(h5py.File(path, "r")))
        return file
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            groups = [name.parent for name in map(PurePosixPath, archive.namelist()) if name.name in _ZARR_MARKERS]
        if groups:
            store = files.enter_context(closing(_ZippedFolder(path, mode="r")))
            store.folder = min(groups, key=lambda group: len(group.parts))
            return zarr.open_group(store, mode="r", path="/".join(store.folder.parts))
    raise _unsupported(path)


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
    obs = ad.io.read_elem(group["obs"])
    rows = obs.index.get_indexer(mdata.obs_names)
    mdata.obs = obs.iloc[rows]
    for name in set(group.get("obsm", ())) - set(parts):  # the others mark each modality's cells
        values = ad.io.read_elem(group["obsm"][name])
        mdata.obsm[name] = values.iloc[rows] if isinstance(values, pd.DataFrame) else values[rows]
    return mdata


def _read(path: Path, files: ExitStack) -> Any:
    root = _root(path, files)
    if "mod" in root:
        return _mudata(root)
    if "obs" not in root:
        raise _unsupported(path, root)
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
            if isinstance(error, BlockingIOError) or "lock file" in str(error) or "already open" in str(error):
                raise ValueError(f"{path} is open for writing in another program. Close it there.") from error
            raise ValueError(f"{path} cannot be read as h5ad, zarr or h5mu; it may be truncated: {error}") from error
        yield data
