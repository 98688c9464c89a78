"""Independent tasks, run here or on the user's dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

Result = TypeVar("Result")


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
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
            futures = [client.submit(_Sealed(function, task), pure=False) for task in wave]
        try:
            yield from (future.result() for future in futures)
        finally:
            client.cancel(futures)


class _Sealed:
    """A call whose arguments dask must not look into: it would take their dask arrays for work of its own."""

    def __init__(self, function: Callable[..., Any], task: tuple) -> None:
        self.function, self.task = function, task

    def __call__(self) -> Any:
        return self.function(*self.task)
