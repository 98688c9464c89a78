import shutil
import subprocess
import sys

import anndata as ad
import h5py
import numpy as np
import pytest

from sc_cirrl.cli._open import opened

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr.*")


def assert_on_disk(matrix, expected):
    assert isinstance(matrix, ad.abc.CSRDataset)
    np.testing.assert_array_equal(matrix[:].toarray(), expected.toarray())


def test_raw_and_layers_stay_on_disk_when_x_is_null(counts, tmp_path):
    counts.raw = counts
    few = counts[:, :10].copy()
    few.layers["counts"] = few.X
    few.write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        del file["X"]
        ad.io.write_elem(file, "X", None)
    with opened(path) as adata:
        assert adata.X is None
        assert_on_disk(adata.layers["counts"], few.X)
        assert_on_disk(adata.raw.X, counts.X)
        assert adata.raw.var_names.equals(counts.var_names)


def test_a_file_from_anndata_0_7_stays_on_disk(tmp_path):
    x = np.arange(6, dtype="float32").reshape(3, 2)
    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        file["X"] = x
        for name, index, columns in (("obs", ["a", "b", "c"], ["gene"]), ("var", ["g", "h"], [])):
            file[f"{name}/_index"] = index
            file[name].attrs.update({"_index": "_index", "column-order": columns})
            file[name].attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0"})
        file["obs/gene"], file["obs/__categories/gene"] = np.int8([1, 0, 1]), ["NT", "JAK2"]
        file["obs/gene"].attrs["categories"] = file["obs/__categories/gene"].ref
    with opened(path) as adata:
        assert isinstance(adata.X, h5py.Dataset)
        np.testing.assert_array_equal(adata.X, x)
        assert adata.obs["gene"].tolist() == ["JAK2", "NT", "JAK2"]


@pytest.mark.parametrize("layout", [("a.zarr", "."), (".", "a.zarr")])
def test_zipped_zarr(counts, tmp_path, layout):
    counts.write_zarr(tmp_path / "a.zarr")
    shutil.make_archive(tmp_path / "packed", "zip", tmp_path / layout[0], layout[1])
    with opened(tmp_path / "packed.zip") as adata:
        assert_on_disk(adata.X, counts.X)


def test_zstd_opens_without_the_user_importing_the_plugin(counts, tmp_path):
    counts.write_h5ad(path := tmp_path / "a.h5ad", compression=pytest.importorskip("hdf5plugin").FILTERS["zstd"])
    program = "import sys, sc_cirrl.cli._open as o\nwith o.opened(o.Path(sys.argv[1])) as a: print(a.X[:].sum())"
    printed = subprocess.run([sys.executable, "-c", program, path], check=True, capture_output=True, text=True).stdout
    assert float(printed) == counts.X.sum()


def test_a_missing_plugin_is_named(counts, tmp_path):
    counts.write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        file.create_dataset("uns/packed", (9,), "f4", compression=511, allow_unknown_filter=True)
    with pytest.raises(ValueError, match=r"filter 511.*hdf5plugin"), opened(path):
        pass


@pytest.mark.parametrize(
    ("name", "member", "call"),
    [
        ("a.h5", "matrix/barcodes", "read_10x_h5"),
        ("a.h5", "GRCh38/barcodes", "read_10x_h5"),
        ("a.loom", "row_attrs/Gene", "read_loom"),
        ("filtered/matrix.mtx.gz", None, "read_10x_mtx"),
        ("filtered", None, "read_10x_mtx"),
        ("a.csv", None, "read_csv"),
    ],
)
def test_other_formats_are_named_with_their_conversion(tmp_path, name, member, call):
    (tmp_path / "filtered").mkdir()
    for text in ("filtered/matrix.mtx.gz", "a.csv"):
        (tmp_path / text).write_text("1,2\n")
    if member:
        with h5py.File(tmp_path / name, "w") as file:
            file[member] = ["a"]
    with pytest.raises(ValueError, match=f"scanpy.{call}") as refusal, opened(tmp_path / name):
        pass
    assert "truncated" not in str(refusal.value)
