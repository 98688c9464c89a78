import os
from functools import partial

import anndata as ad
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from helpers import QUICK, assert_same_model, assert_same_predictions, fit
from sklearn.linear_model import Ridge

from sc_cirrl import cli, tl
from sc_cirrl._data import _matrix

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


@pytest.fixture(params=["memory", "backed", "lazy"])
def reopen(request, counts, tmp_path, monkeypatch):
    monkeypatch.setattr(_matrix, "_BLOCK_ROWS", 256)
    counts.write_h5ad(path := tmp_path / "a.h5ad")
    return {
        "memory": counts.copy,
        "backed": partial(ad.read_h5ad, path, backed="r"),
        "lazy": partial(ad.experimental.read_lazy, path),
    }[request.param]


def n_tasks(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_blocks_run_on_the_workers(counts, reopen, client):
    before, arguments = n_tasks(client), {"response": "gene20", "batch_key": "batch"}
    assert_same_model(fit(reopen(), client=client, **arguments), fit(counts.copy(), **arguments))
    tl.predict(new := reopen(), fit(counts, **arguments), client=client)
    assert_same_predictions(new, counts)
    assert n_tasks(client) >= before + 12


def test_folds_and_responses_run_on_the_workers(counts, reopen, client):
    tables = [tl.cross_validate(a, **QUICK, n_folds=2, client=c) for a, c in ((counts, None), (reopen(), client))]
    pd.testing.assert_frame_equal(*tables, atol=1e-5)
    there, here = fit(reopen(), response=["score", "gene20"], client=client), fit(counts, response=["score", "gene20"])
    for column in ("cirrl_score_pred", "cirrl_gene20_pred"):
        assert_same_predictions(there.obs[column], here.obs[column])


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
