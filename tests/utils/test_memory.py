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


def test_a_parents_limit_binds_and_cached_files_are_free(cgroups):
    cgroups(".", {"membership": "0::/job/step"})
    stat = f"anon 1\nactive_file {10 * MB}\ninactive_file {20 * MB}"
    cgroups("job", {"memory.max": 100 * MB, "memory.current": 90 * MB, "memory.stat": stat})
    cgroups("job/step", {"memory.max": "max", "memory.current": 90 * MB, "memory.stat": stat})
    assert _memory.available_memory()[0] == 40 * MB
    _memory.require_memory(39 * MB, "This", "")
    with pytest.raises(ValueError, match="container's memory limit"):
        _memory.require_memory(41 * MB, "This", "")


def test_a_version_1_container_sees_its_group_as_the_root(cgroups):
    cgroups(".", {"membership": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/"})
    stat = f"inactive_file 1\ntotal_inactive_file {5 * MB}"
    cgroups("memory", {"memory.limit_in_bytes": 50 * MB, "memory.usage_in_bytes": 20 * MB, "memory.stat": stat})
    assert _memory.available_memory()[0] == 35 * MB


@pytest.mark.parametrize(("variable", "share"), [("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", 4)])
def test_a_slurm_allocation(cgroups, monkeypatch, variable, share):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    monkeypatch.setenv(variable, str((psutil.Process().memory_info().rss + 200 * MB) // 2**20 // share))
    assert _memory.available_memory()[0] == pytest.approx(200 * MB, rel=0.1)
    monkeypatch.setenv(variable, "0")  # Slurm's word for the whole node
    assert _memory.available_memory()[1] == "on this machine"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_a_ulimit(cgroups, monkeypatch):
    import resource

    limits = {resource.RLIMIT_AS: psutil.Process().memory_info().vms + 200 * MB}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY),) * 2)
    assert _memory.available_memory()[0] == pytest.approx(200 * MB, rel=0.1)
