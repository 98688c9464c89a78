import os
from functools import partial
from operator import attrgetter
from pathlib import Path

import anndata as ad
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from helpers import QUICK, assert_same_model, assert_same_predictions, fit
from sklearn.linear_model import Ridge

from sc_cirrl import cli, tl
from sc_cirrl._data import Problem, Screen, Selection, _matrix, prepare
from sc_cirrl._utils._cluster import run_tasks

pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


@pytest.fixture(scope="module")
def client():
    # A free port for the scheduler's HTTP server, as each test process may start a cluster of its own.
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0", host="127.0.0.1") as cluster,
        Client(cluster) as client,
    ):
        yield client


def as_anndata_07(path):
    """The oldest files have no encoding at their root, nor on a dense matrix."""
    with h5py.File(path, "r+") as file:
        file.attrs.clear()
        file["X"].attrs.clear()
    return ad.read_h5ad(path, backed="r")


def persisted(path):
    adata = ad.read_h5ad(path)
    adata.X = da.from_array(adata.X.toarray(), chunks=(500, -1)).persist()
    return adata


OPENERS = {
    "memory": ad.read_h5ad,
    "backed": partial(ad.read_h5ad, backed="r"),
    "writable": partial(ad.read_h5ad, backed="r+"),
    "lazy": ad.experimental.read_lazy,
    "lazy by absolute path": lambda path: ad.experimental.read_lazy(Path(path).absolute()),
    "anndata 0.7": as_anndata_07,
    "persisted": persisted,
}


def n_tasks(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
def test_workers_read_the_same_file(counts, opener, client, tmp_path, monkeypatch):
    """The file is opened by a relative path, and the workers' directory has another of that name."""
    monkeypatch.setattr(_matrix, "_BLOCK_ROWS", 256)
    counts.X = counts.X.toarray() if opener == "anndata 0.7" else counts.X
    for folder, adata in (("here", counts), ("there", counts[::-1].copy())):
        (tmp_path / folder).mkdir()
        adata.write_h5ad(tmp_path / folder / "a.h5ad")
    client.run(os.chdir, tmp_path / "there")
    monkeypatch.chdir(tmp_path / "here")
    before, arguments = n_tasks(client), {"response": "gene20", "batch_key": "batch"}
    adata = OPENERS[opener]("a.h5ad")
    problem = Problem.of(Screen.of(adata), Selection("target", **arguments), client)
    expected, nothing_held = (
        prepare(Problem.of(Screen.of(counts), problem.selection), np.zeros(13, bool), True, 0),
        np.zeros(13, bool),
    )
    np.testing.assert_array_equal(
        np.vstack(list(prepare(problem, nothing_held, True, 0).stream.map(attrgetter("x")))), expected.sample.x
    )
    assert n_tasks(client) >= before + 4
    (on_a_worker,) = run_tasks(prepare, [(problem.portable(), nothing_held, True, 0)], client)
    np.testing.assert_array_equal(on_a_worker.sample.x, expected.sample.x)


def test_a_fit_and_a_prediction_are_the_same_on_a_cluster(counts, client, tmp_path, monkeypatch):
    monkeypatch.setattr(_matrix, "_BLOCK_ROWS", 256)
    counts.write_h5ad(path := tmp_path / "a.h5ad")
    arguments = {"response": "gene20", "batch_key": "batch"}
    assert_same_model(fit(ad.read_h5ad(path, backed="r"), client=client, **arguments), fit(counts, **arguments))
    tl.predict(new := ad.experimental.read_lazy(path), counts, client=client)
    assert_same_predictions(new, counts)


def test_a_worker_that_dies_mid_run_changes_nothing(counts, client, tmp_path):
    marker = tmp_path / "died"

    class Fatal(Ridge):
        def fit(self, x, y):
            if not marker.exists():
                marker.touch()
                os._exit(1)
            return super().fit(x, y)

    arguments = QUICK | {"n_folds": 3, "simple_baselines": False}
    survived = tl.cross_validate(counts, **arguments, baselines={"mine": Fatal()}, client=client)
    assert marker.exists()
    pd.testing.assert_frame_equal(
        survived, tl.cross_validate(counts, **arguments, baselines={"mine": Ridge()}), atol=1e-5
    )


def test_the_command_line_uses_a_scheduler(counts, client, tmp_path):
    counts.write_h5ad(tmp_path / "a.h5ad")
    before, command = n_tasks(client), ["fit", str(tmp_path / "a.h5ad"), "--env-key", "target", "--response", "fitness"]
    assert (
        cli.main([*command, "--n-folds", "2", "--out", str(tmp_path / "out"), "--scheduler", client.scheduler.address])
        == 0
    )
    assert n_tasks(client) > before
    assert_same_predictions(pd.read_csv(tmp_path / "out" / "predictions.csv")["pred"], fit(counts, n_steps=None))
