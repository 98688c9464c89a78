import warnings

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import assert_refused, assert_same_model, assert_same_predictions, fit, predicted
from scipy import sparse

from sc_cirrl import get, tl
from sc_cirrl._data import _matrix, _screening

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr.*")
ARGUMENTS = {"response": "gene20", "holdout": "gene1", "batch_key": "batch", "max_cells": 1000}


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


@pytest.fixture
def expected(original, monkeypatch):
    """A fit that screens its genes; later ones also work in small blocks, and cache nothing."""
    monkeypatch.setattr(_screening, "SMALL_PANEL", 20)
    result = fit(original.copy(), **ARGUMENTS)
    monkeypatch.setattr(_matrix, "_BLOCK_ROWS", 256)
    monkeypatch.setattr(_matrix, "_CACHE_BYTES", 1)
    return result


@pytest.mark.parametrize("form", FORMS)
def test_every_array_type_gives_the_same_fit(counts, original, expected, form):
    counts.X = FORMS[form](counts.X)
    assert_same_model(fit(counts, **ARGUMENTS), expected)
    assert_same_predictions(counts, expected)
    np.testing.assert_array_equal(_matrix.dense(counts.to_memory().X), original.X.toarray())


@pytest.mark.parametrize("form", ["dense", "csr_array", "csc"])
@pytest.mark.parametrize("opener", ["backed", "lazy h5ad", "lazy zarr"])
def test_files_give_the_same_fit(counts, expected, form, opener, tmp_path):
    counts.X = FORMS[form](counts.X)
    path = tmp_path / ("a.zarr" if "zarr" in opener else "a.h5ad")
    (counts.write_zarr if "zarr" in opener else counts.write_h5ad)(path)

    def reopen():
        return ad.read_h5ad(path, backed="r") if opener == "backed" else ad.experimental.read_lazy(path)

    on_disk, new = fit(reopen(), **ARGUMENTS), reopen()
    tl.predict(new, on_disk)
    assert_same_model(on_disk, expected)
    assert_same_predictions(new, expected)
    pd.testing.assert_frame_equal(get.errors(on_disk), get.errors(expected), atol=1e-4)


def test_cross_validation_on_disk(counts, tmp_path):
    counts.write_h5ad(tmp_path / "a.h5ad")
    backed = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
    tables = [
        tl.cross_validate(a, env_key="target", response="fitness", n_folds=2, n_steps=5) for a in (counts, backed)
    ]
    pd.testing.assert_frame_equal(*tables, atol=1e-5)
    assert_refused(backed, "cannot be copied", copy=True)
    assert_refused(backed[:500], "view of a backed")


def test_sparse_data_is_never_dense_whole(counts, monkeypatch):
    monkeypatch.setattr(_matrix, "_BLOCK_ROWS", 256)
    heights, toarray = [], sparse.csr_array.toarray
    monkeypatch.setattr(sparse.csr_array, "toarray", lambda x: heights.append(x.shape[0]) or toarray(x))
    fit(counts)
    assert max(heights) == 256


def test_layers_and_obsm(logged):
    plain = fit(logged.copy())
    logged.layers["values"], logged.obsm["X_values"], logged.X = logged.X, logged.X, np.zeros(logged.shape)
    for where in ({"layer": "values"}, {"obsm": "X_values"}):
        assert_same_model(fit(logged, **where), plain)
        assert_same_predictions(predicted(logged, logged), plain)
    assert_refused(logged, "Did you mean 'values'", layer="value")


def test_a_gene_can_be_predicted_from_an_embedding(counts):
    observed = fit(counts.copy(), response="gene20").obs["cirrl_observed"]
    assert fit(counts, response="gene20", obsm="X_true").obs["cirrl_observed"].equals(observed)
    assert tl.predict(counts, counts, copy=True).obs["cirrl_observed"].equals(observed)
    assert_same_predictions(predicted(ad.AnnData(obs=counts.obs[[]], obsm=counts.obsm), counts), counts)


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
    assert_refused(counts, "GB is free. Lower `max_cells`")
