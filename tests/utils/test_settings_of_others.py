"""We borrow BLAS's threads and torch's defaults, and must give them back."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from distributed import Client, LocalCluster
from threadpoolctl import ThreadpoolController

from sc_cirrl._utils._cluster import one_blas_thread, run_on_threads, run_tasks
from sc_cirrl._utils._training import torch_defaults


def blas_threads():
    return {library["num_threads"] for library in ThreadpoolController().select(user_api="blas").info()}


@pytest.fixture
def two_blas_threads():
    """As a process starts: with several threads, and no thread in charge of the limit."""
    blas = ThreadpoolController().select(user_api="blas")
    with ThreadPoolExecutor(1) as pool:
        limit = pool.submit(blas.limit, limits=2).result()
    if blas_threads() != {2}:
        limit.restore_original_limits()
        pytest.skip("this BLAS has no limit for the whole process")
    yield
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limit.restore_original_limits).result()


def test_blas_is_restored_when_the_first_thread_in_is_not_the_last_out(two_blas_threads):
    first_is_in, second_is_in = threading.Event(), threading.Event()

    def first():
        with one_blas_thread():
            first_is_in.set()
            second_is_in.wait()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(first)
        first_is_in.wait()
        with one_blas_thread():
            second_is_in.set()
            other.result()
        assert blas_threads() == {2}


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_blas_has_one_thread_in_each_task_and_is_restored_after_them(two_blas_threads, monkeypatch):
    monkeypatch.setattr("sc_cirrl._utils._cluster.n_threads", lambda: 3)
    assert list(run_on_threads(blas_threads, [()] * 6)) == [{1}] * 6
    settings = {"n_workers": 1, "threads_per_worker": 3, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"}
    with LocalCluster(processes=False, protocol="tcp", **settings) as cluster, Client(cluster) as client:
        assert list(run_tasks(blas_threads, [()] * 12, client)) == [{1}] * 12
        assert blas_threads() == {2}


@pytest.mark.parametrize("device", [None, "meta"])
def test_torchs_defaults_are_set_aside_again_and_again(device):
    torch.set_default_device(device)
    try:
        for _ in range(2):
            with torch_defaults():
                assert torch.ones(1).device.type == "cpu"
            assert torch.ones(1).device.type == (device or "cpu")
    finally:
        torch.set_default_device(None)
