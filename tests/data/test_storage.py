import warnings

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import assert_refused, assert_same_model, assert_same_predictions, fit
from reading import assert_same_sample, opened, prepared, read
from scipy import sparse

from sc_cirrl import get, sim, tl
from sc_cirrl._data import (
    Problem,
    Screen,
    Selection,
    _blocks,
    _files,
    _genes,
    _matrix,
    _sampling,
    _screening,
    _stream,
    prepare,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr.*")
ARGUMENTS = {"response": "gene20", "holdout": ["gene1"], "batch_key": "batch", "max_cells": 1000}


def read_only(x):
    x = x.toarray()
    x.flags.writeable = False
    return x


def long_indices(x):
    x = x.copy()
    x.indices, x.indptr = x.indices.astype(np.int64), x.indptr.astype(np.int64)
    return x


def split_entries(x):
    """Each count stored as two entries."""
    return sparse.csr_matrix((np.repeat(x.data / 2, 2), np.repeat(x.indices, 2), 2 * x.indptr), shape=x.shape)


FORMS = {
    "duplicate entries": split_entries,
    "dense": lambda x: x.toarray(),
    "fortran": lambda x: x.toarray(order="F"),
    "float64": lambda x: x.astype(np.float64),
    "uint16": lambda x: x.toarray().astype(np.uint16),
    "csc": sparse.csc_matrix,
    "csr_array": sparse.csr_array,
    "int64 indices": long_indices,
    "read-only": read_only,
    "dask": lambda x: da.from_array(x.toarray(), chunks=(170, 25)),
    "sparse dask": lambda x: da.from_array(x, chunks=(400, -1), asarray=False),
}


@pytest.fixture(params=[1e9, 2e5, 1], ids=["held whole", "sample held", "nothing held"])
def holding(request, monkeypatch):
    monkeypatch.setattr(_sampling, "HELD_BYTES", request.param)


@pytest.fixture
def expected(original, monkeypatch):
    """A reading that screens its genes; later ones also work in small blocks."""
    monkeypatch.setattr(_screening, "SMALL_PANEL", 20)
    result = prepared(original, **ARGUMENTS)
    monkeypatch.setattr(_matrix, "_BLOCK_ROWS", 256)
    return result


def assert_read_alike(adata, expected):
    data = prepared(adata, **ARGUMENTS)
    assert_same_sample(data, expected)
    for source in (data, opened(adata, data)):
        np.testing.assert_array_equal(read(source, "x"), read(expected, "x"))


def write(adata, path):
    (adata.write_zarr if path.suffix == ".zarr" else adata.write_h5ad)(path)
    return path


@pytest.mark.parametrize("form", FORMS)
def test_every_array_type_is_read_alike(counts, original, expected, form):
    counts.X = FORMS[form](counts.X)
    assert_read_alike(counts, expected)
    np.testing.assert_array_equal(_blocks.dense(counts.to_memory().X), original.X.toarray())


@pytest.mark.parametrize("form", ["dense", "csr_array", "csc"])
@pytest.mark.parametrize("opener", ["backed.h5ad", "lazy.h5ad", "lazy.zarr"])
def test_files_are_read_alike(counts, expected, form, opener, tmp_path):
    counts.X = FORMS[form](counts.X)
    path = write(counts, tmp_path / opener)
    assert_read_alike(
        ad.read_h5ad(path, backed="r") if "backed" in opener else ad.experimental.read_lazy(path), expected
    )


@pytest.mark.usefixtures("holding")
@pytest.mark.parametrize("threads", [1, 3])
def test_neither_threads_nor_memory_change_the_result(counts, expected, threads, tmp_path, monkeypatch):
    monkeypatch.setattr("sc_cirrl._utils._cluster.n_threads", lambda: threads)
    assert_read_alike(ad.read_h5ad(write(counts, tmp_path / "a.h5ad"), backed="r"), expected)


@pytest.mark.parametrize(("budget", "n_folds", "n_passes"), [(1e9, 3, 1), (2e5, 1, 2), (2e4, 1, 4)])
def test_a_file_is_read_no_more_often_than_it_must_be(counts, budget, n_folds, n_passes, tmp_path, monkeypatch):
    monkeypatch.setattr(_sampling, "HELD_BYTES", budget)
    monkeypatch.setattr(_screening, "SMALL_PANEL", 20)
    monkeypatch.setattr(_genes.Source, "survey_size", 100)
    lengths, read_rows = [], _files.read_rows
    monkeypatch.setattr(_files, "read_rows", lambda *given: lengths.append(given[2] - given[1]) or read_rows(*given))
    screen = Screen.of(ad.read_h5ad(write(counts, tmp_path / "a.h5ad"), backed="r"))
    problem = Problem.of(screen, Selection("target", ["gene20", "fitness"], batch_key="batch", max_cells=1000))
    for fold in range(n_folds):
        read(prepare(problem, np.arange(13) == fold + 1, True, 0), "x")
    assert sum(lengths) // counts.n_obs == n_passes


def test_a_lazy_csc_matrix_is_read_once(counts, monkeypatch):
    monkeypatch.setattr(_matrix, "_BLOCK_ROWS", 256)
    calls, by_column = [], da.from_array(counts.X.tocsc(), chunks=(-1, 20), asarray=False)
    counts.X = by_column.map_blocks(lambda block: calls.append(block.shape) or block, meta=by_column._meta)
    read(prepared(counts), "x")
    assert calls == [(1500, 20)] * 3


def sparse_on_disk(path):
    group = zarr.open_group(path, mode="r")
    return ad.AnnData(ad.io.sparse_dataset(group["X"]), obs=ad.io.read_elem(group["obs"]))


@pytest.mark.parametrize("opener", [ad.read_zarr, ad.experimental.read_lazy, sparse_on_disk])
@pytest.mark.parametrize("part", ["indices", "indptr"])
@pytest.mark.parametrize("chunk", [0, 1])
def test_a_lost_zarr_chunk_is_refused(counts, opener, part, chunk, tmp_path):
    path = write(counts, tmp_path / "a.zarr")
    ad.io.write_elem(
        zarr.open_group(path, mode="a", use_consolidated=False),
        "X",
        counts.X,
        dataset_kwargs={"chunks": (512 if part == "indptr" else 8192,)},
    )
    zarr.consolidate_metadata(path)
    next(file for file in (path / "X" / part).rglob(str(chunk)) if file.is_file()).unlink()
    with pytest.raises(ValueError, match=f"{part}|damaged"):
        prepared(opener(path))


def test_a_model_is_fitted_and_applied_on_disk(counts, tmp_path):
    path = write(counts, tmp_path / "a.h5ad")
    on_disk, new = fit(ad.read_h5ad(path, backed="r"), **ARGUMENTS), ad.experimental.read_lazy(path)
    tl.predict(new, on_disk)
    assert_same_model(on_disk, fit(counts, **ARGUMENTS))
    assert_same_predictions(new, counts)


def test_cross_validation_on_disk(counts, tmp_path):
    counts.write_h5ad(tmp_path / "a.h5ad")
    backed = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
    tables = [
        tl.cross_validate(a, env_key="target", response="fitness", n_folds=2, n_steps=5) for a in (counts, backed)
    ]
    pd.testing.assert_frame_equal(*tables, atol=1e-5)
    assert_refused(backed, "cannot be copied", copy=True)
    assert_refused(backed[:500], "view of a backed")


def test_sparse_data_is_never_dense_whole(monkeypatch):
    adata, heights, toarray = sim.screen(n_cells=10_000, n_genes=30), [], sparse.csr_array.toarray
    monkeypatch.setattr(sparse.csr_array, "toarray", lambda x: heights.append(x.shape[0]) or toarray(x))
    read(opened(adata, prepared(adata)), "x")
    assert max(heights) == _matrix._BLOCK_ROWS


def test_a_layer(logged):
    plain = prepared(logged)
    logged.layers["values"], logged.X = logged.X, np.zeros(logged.shape)
    assert_same_sample(data := prepared(logged, layer="values"), plain)
    np.testing.assert_array_equal(read(opened(logged, data), "x"), plain.sample.x)
    assert_refused(logged, "Did you mean 'values'", prepared, layer="value")


def test_a_view_leaves_its_parent_alone(fitted):
    before = fitted.copy()
    view = fit(fitted[:1000], response="score")
    tl.set_gamma(fitted[:1000], 0)
    assert view.uns["cirrl"]["params"]["response"] == "score"
    assert_same_model(fitted, before)
    pd.testing.assert_frame_equal(fitted.obs, before.obs)


def test_repeated_cell_names_follow_position(counts):
    plain = fit(counts.copy())
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        counts.obs_names = ["same"] * counts.n_obs
    assert_same_predictions(fit(counts), plain)
    pd.testing.assert_frame_equal(get.errors(counts), get.errors(plain))


def test_a_request_beyond_memory_is_refused(counts, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 1e6}))
    assert_refused(counts, "Lower `max_cells`")


@pytest.mark.parametrize("columns", [[], [3], [4, 0, 2], range(6)])
def test_sparse_columns_are_taken_as_dense_ones_are(columns):
    x = np.random.default_rng(0).poisson(0.4, (30, 6)).astype(np.float32)
    np.testing.assert_array_equal(
        _blocks.take_columns(sparse.csr_array(x), np.array(columns, int)).toarray(), x[:, columns]
    )


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_missing_value_does_not_make_a_cell_empty(counts, form):
    x, genes = np.ones((3, 20), np.float32), np.arange(1, 20)  # the first column is no gene
    x[1, 5], x[2, 1:] = np.nan, 0
    cells = Problem.of(Screen.of(counts), Selection("target", "fitness")).cells[:3]
    assert _stream.has_counts(genes, cells, form(x)).tolist() == [True, True, False]


def test_padded_columns_have_the_same_values_whatever_the_others_hold():
    x = np.random.default_rng(0).poisson(1, (50, 12)).astype(np.float32)
    x[:, 3], columns = np.nan, np.array([9, 0, 1, 2, 5, 7, 11])
    padded = _blocks.take_columns(sparse.csr_array(x), columns, may_pad=True)
    assert padded.nnz == np.count_nonzero(x)
    np.testing.assert_array_equal(padded.toarray(), x[:, columns])
