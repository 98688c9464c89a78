import gzip
import shutil
import subprocess
import sys
import warnings
from contextlib import chdir

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.io import mmwrite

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


def test_a_file_that_another_program_is_writing_is_not_called_damaged(counts, tmp_path):
    counts.write_h5ad(path := tmp_path / "a.h5ad")
    program = "import sys, h5py; file = h5py.File(sys.argv[1], 'r+'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", program, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(ValueError, match="open for writing in another program"), opened(path):
            pass


def test_a_mudatas_own_obsm_is_kept_with_its_cells(counts, mudata, tmp_path):
    mdata = mudata.MuData({"adt": counts[:100:-1, :3].copy(), "rna": counts[:-100, 3:].copy()})
    number = counts.obs_names.get_indexer(mdata.obs_names)[:, None].astype(float)
    mdata.obsm["array"], mdata.obsm["frame"] = number, pd.DataFrame({"number": number[:, 0]}, mdata.obs_names)
    mdata.write(tmp_path / "a.h5mu")
    with opened(tmp_path / "a.h5mu") as found:
        for name in ("array", "frame"):
            np.testing.assert_array_equal(np.ravel(found.obsm[name]), counts.obs_names.get_indexer(found.obs_names))


def converted_as_advised(path):
    with pytest.raises(ValueError, match="in Python: ") as refusal, opened(path):
        pass
    with chdir(path.parent), warnings.catch_warnings(action="ignore"):
        exec(str(refusal.value).partition("in Python: ")[2], {})
    return ad.read_h5ad(path.parent / "screen.h5ad")


@pytest.mark.parametrize("give_folder", [False, True])
@pytest.mark.parametrize(
    ("prefix", "genes", "n_columns", "gz"),
    [("", "features", 3, ".gz"), ("GSM1_a_", "features", 6, ".gz"), ("GSE2.", "genes", 2, ".gz"), ("", "genes", 1, "")],
)
def test_the_advice_for_mtx_files_runs(tmp_path, prefix, genes, n_columns, gz, give_folder):
    (folder := tmp_path / "Ann's run").mkdir()
    x, matrix = np.arange(6).reshape(2, 3), folder / f"{prefix}matrix.mtx{gz}"
    with (gzip.open if gz else open)(matrix, "wb") as file:
        mmwrite(file, sparse.coo_matrix(x.T))
    columns = [["E1", "E2", "E3"], ["JAK2", "TBCE", "TBCE"], *[["Gene Expression"] * 3] * 4]
    tables = {genes: columns[:n_columns] if n_columns > 1 else columns[1:2], "barcodes": [["AAC-1", "AAG-1"]]}
    for name, table in tables.items():
        pd.DataFrame(table).T.to_csv(folder / f"{prefix}{name}.tsv{gz}", sep="\t", header=False, index=False)
    adata = converted_as_advised(folder if give_folder else matrix)
    np.testing.assert_array_equal(adata.X.toarray(), x)
    assert [*adata.obs_names, *adata.var_names] == ["AAC-1", "AAG-1", "JAK2", "TBCE", "TBCE-1"]


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        ("a.csv", {"index": False}),
        ("a.csv.gz", {}),
        ("a.csv", {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"}),
        ("a.tsv", {"sep": "\t", "index_label": False}),
        ("a.txt", {"sep": " ", "index": False}),
    ],
)
def test_the_advice_for_a_table_with_labels_runs(tmp_path, name, dialect):
    table = pd.DataFrame({"target": ["NT", "JAK2", "NT"], "STAT1": [0.5, 1.5, 2.0], "IRF1": [1, 0, 3]})
    table.to_csv(tmp_path / name, **dialect)
    adata = converted_as_advised(tmp_path / name)
    assert adata.obs["target"].tolist() == table["target"].tolist()
    assert adata.to_df().to_dict("list") == table.drop(columns="target").to_dict("list")


def test_the_advice_for_a_10x_h5_file_runs(tmp_path):
    x = sparse.csr_matrix(np.arange(6, dtype="int32").reshape(2, 3))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, values in {"data": x.data, "indices": x.indices, "indptr": x.indptr, "shape": [3, 2]}.items():
            file[f"matrix/{name}"] = values
        file["matrix/barcodes"] = np.array(["A", "C"], "S")
        for name in ("id", "name", "feature_type", "genome"):
            file[f"matrix/features/{name}"] = np.array(["a", "b", "c"], "S")
    np.testing.assert_array_equal(converted_as_advised(tmp_path / "a.h5").X.toarray(), x.toarray())


@pytest.mark.parametrize(
    ("name", "advice"),
    [("a.loom", "read_loom"), ("a.rds", "zellkonverter"), ("a.mtx", "barcodes"), ("a.csv", "numbers")],
)
def test_other_files_are_named(tmp_path, name, advice):
    (tmp_path / name).write_text("text\n")
    if name == "a.loom":
        with h5py.File(tmp_path / name, "w") as file:
            file["row_attrs/Gene"] = ["a"]
    with pytest.raises(ValueError, match=advice), opened(tmp_path / name):
        pass
