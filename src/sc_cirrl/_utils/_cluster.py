"""Independent tasks, run here, on a few threads or on the user's dask cluster."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import scipy.linalg  # noqa: F401 - loads scipy's BLAS, so that the controller finds it
from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")

#: Each thread holds a block in memory, and reading the file soon becomes the limit.
_MAX_THREADS = 4

_controller = cache(ThreadpoolController)  # finding the libraries is slow
_lock = threading.Lock()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Make matrix products round alike on any machine.

    A thread restores just the limits that it lowered itself: OpenBLAS's is for the process, and only the thread that
    set it may restore it, while MKL's is for each thread.
    """
    with ExitStack() as limit:
        with _lock:
            libraries = _controller().select(user_api="blas").info()
            unlimited = [library["filepath"] for library in libraries if library["num_threads"] != 1]
            limit.enter_context(_controller().select(filepath=unlimited).limit(limits=1))
        yield


def n_threads() -> int:
    """The cores that this process may use, within `OMP_NUM_THREADS`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, int(asked) if asked.isdigit() else cores, _MAX_THREADS))


def run_on_threads(function: Callable[..., Result], tasks: Sequence[tuple]) -> Iterator[Result]:
    """Yield `function(*task)` for each task, in order, taking up only a few tasks at a time."""
    with one_blas_thread():
        if (threads := min(n_threads(), len(tasks))) <= 1:
            yield from run_tasks(function, tasks)
            return
        running: deque[Future[Result]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for task in tasks:
                running.append(pool.submit(_Sealed(function, task)))
                if len(running) > 2 * threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()


def in_slices(function: Callable[[slice], Result], n: int, size: int = 4096) -> Iterator[Result]:
    """Yield `function(a slice)` until `n` positions are used up, on every thread allowed."""
    return run_on_threads(function, [(slice(start, min(start + size, n)),) for start in range(0, n, size)])


@contextmanager
def in_background(function: Callable[..., Result], *arguments: Any) -> Iterator[Callable[[], Result]]:
    """Yield what gives the call's result. If a second thread is allowed, the call runs there meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        call = _Sealed(function, arguments)
        yield pool.submit(call).result if n_threads() > 1 else call


def run_tasks(function: Callable[..., Result], tasks: Iterable[tuple], client: Any = None) -> Iterator[Result]:
    """Yield `function(*task)` for each task, in order.

    Inputs travel in the task graph, never by `scatter`, so that the scheduler can rerun what a dead worker held.
    """
    if client is None:
        yield from (function(*task) for task in tasks)
        return
    import dask

    pending = iter(tasks)
    while wave := list(islice(pending, 8 * max(1, sum(client.nthreads().values())))):
        # Workers may be threads of this process, and one that finishes must not lift the limit from the others.
        with one_blas_thread():
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
                futures = [client.submit(_Sealed(function, task), pure=False) for task in wave]
            try:
                yield from (future.result() for future in futures)
            finally:
                client.cancel(futures)


class _Sealed:
    """A call for another thread. Dask must not see its arguments: it would take dask arrays for work of its own."""

    def __init__(self, function: Callable[..., Any], task: tuple) -> None:
        self.function, self.task = function, task

    def __call__(self) -> Any:
        with one_blas_thread():
            return self.function(*self.task)
