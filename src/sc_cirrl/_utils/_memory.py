"""The memory that this process may still take: on a cluster or in a container, far less than the machine has."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _room_in_cgroup(folder: Path, limit: str, usage: str, prefix: str) -> int:
    statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    # Cached files count as used, but the kernel drops them before it kills anything.
    cache = sum(int(statistics.get(f"{prefix}{name}_file", 0)) for name in ("active", "inactive"))
    return int((folder / limit).read_text()) - int((folder / usage).read_text()) + cache


def _cgroup_rooms() -> Iterator[int]:
    """The room under each control group that holds this process, in version 2 or 1: a parent's limit binds too."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, files = _CGROUPS, ("memory.max", "memory.current", "")
        elif "memory" in controllers.split(","):
            root, files = _CGROUPS / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        else:
            continue
        for group in (own := Path(path.lstrip("/")), *own.parents):
            with suppress(OSError, ValueError):  # a container sees only its own group, and no limit is spelt "max"
                yield _room_in_cgroup(root / group, *files)


def _ulimit_rooms() -> Iterator[int]:
    if sys.platform == "linux":  # other systems do not enforce these
        import resource

        used = psutil.Process().memory_info()
        for kind, n_bytes in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - n_bytes


def _slurm_rooms() -> Iterator[int]:
    """Without control groups, Slurm polls a job's resident memory and kills it when that is over."""

    def number(name: str) -> int:
        return int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0

    if megabytes := number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE"):
        yield megabytes * 2**20 - psutil.Process().memory_info().rss


def available_memory() -> tuple[int, str]:
    """The bytes that can still be taken, and where they are: on the machine, or under the tightest limit."""
    rooms = {
        "on this machine": [psutil.virtual_memory().available],
        "under this job's or container's memory limit": [*_cgroup_rooms(), *_slurm_rooms()],
        "under this process's memory limit (ulimit)": [*_ulimit_rooms()],
    }
    return min((max(0, room), where) for where, found in rooms.items() for room in found)


def require_memory(n_bytes: float, what: str, advice: str) -> None:
    """Refuse at once a request that the free memory cannot hold."""
    available, where = available_memory()
    if n_bytes > available:
        raise ValueError(
            f"{what} needs about {n_bytes / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB is free {where}. {advice}"
        )
