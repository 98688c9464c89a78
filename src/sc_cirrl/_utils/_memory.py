"""The memory that this process may still take: on a cluster or in a container, far less than the machine has."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _job_limits() -> Iterator[int]:
    """What psutil does not know: the limits of this process's control groups and their parents, and Slurm's."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        own = Path(line.split(":", 2)[2].lstrip("/"))
        for group in (own, *own.parents):
            for file in (_CGROUPS / group / "memory.max", _CGROUPS / "memory" / group / "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):  # only one version's file exists, and no limit is spelt "max"
                    yield int(file.read_text())
    per_node, per_cpu, n_cpus = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if megabytes := per_node or per_cpu * n_cpus:
        yield megabytes * 2**20


def available_memory() -> tuple[int, str]:
    """The bytes that can still be taken, and where they are: on the machine, or under the tightest limit."""
    process = psutil.Process()
    used = process.memory_info()
    rooms = [(psutil.virtual_memory().available, "on this machine")]
    rooms += [(limit - used.rss, "under this job's or container's memory limit") for limit in _job_limits()]
    if sys.platform == "linux":  # other systems do not enforce these
        for kind, n_bytes in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                rooms.append((limit - n_bytes, "under this process's memory limit (ulimit)"))
    room, where = min(rooms)
    return max(0, room), where


def require_memory(n_bytes: float, what: str, advice: str) -> None:
    """Refuse at once a request that the free memory cannot hold."""
    available, where = available_memory()
    if n_bytes > available:
        raise ValueError(
            f"{what} needs about {n_bytes / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB is free {where}. {advice}"
        )
