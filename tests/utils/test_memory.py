import sys

import psutil
import pytest

from sc_cirrl._utils import _memory

MB = 10**6


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(_memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(_memory, "_CGROUPS", tmp_path)
    for name in ("MEM_PER_NODE", "MEM_PER_CPU"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)

    def write(folder, files):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(f"{text}\n")

    return write


def limit_with_room(n_bytes):
    return psutil.Process().memory_info().rss + n_bytes


def test_a_parents_limit_binds(cgroups):
    cgroups(".", {"membership": "0::/job/step"})
    cgroups("job", {"memory.max": limit_with_room(200 * MB)})
    cgroups("job/step", {"memory.max": "max"})
    _memory.require_memory(180 * MB, "This", "")
    with pytest.raises(ValueError, match="container's memory limit"):
        _memory.require_memory(220 * MB, "This", "")


def test_a_version_1_container_sees_its_group_as_the_root(cgroups):
    cgroups(".", {"membership": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/"})
    cgroups("memory", {"memory.limit_in_bytes": limit_with_room(200 * MB)})
    assert _memory.available_memory()[0] == pytest.approx(200 * MB, rel=0.1)


@pytest.mark.parametrize(("variable", "share"), [("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", 4)])
def test_a_slurm_allocation(cgroups, monkeypatch, variable, share):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    monkeypatch.setenv(variable, str(limit_with_room(200 * MB) // 2**20 // share))
    assert _memory.available_memory()[0] == pytest.approx(200 * MB, rel=0.1)
    monkeypatch.setenv(variable, "0")  # Slurm's word for the whole node
    assert _memory.available_memory()[1] == "on this machine"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_a_ulimit(cgroups, monkeypatch):
    limits = {psutil.RLIMIT_AS: psutil.Process().memory_info().vms + 200 * MB}
    monkeypatch.setattr(psutil.Process, "rlimit", lambda _, kind: (limits.get(kind, psutil.RLIM_INFINITY),) * 2)
    assert _memory.available_memory()[0] == pytest.approx(200 * MB, rel=0.1)
