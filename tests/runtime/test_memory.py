from types import SimpleNamespace

import psutil
import pytest

from scalerfm._runtime import memory
from scalerfm._runtime.memory import LIBRARY_BYTES, budget, parse_size

GB = 10**9


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """A machine with 64 GB free, of which this process holds 1. The function writes a group's files."""
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=GB))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    monkeypatch.setattr(psutil, "Process", lambda: process)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")

    def write(version, group, limit, usage, active=0, inactive=0, shared=0):
        cache = (active + inactive + shared) * GB
        if version == 1:
            folder = tmp_path / "memory" / group
            membership = "5:cpu,cpuacct:/other\n4:memory:/pod/task\n0::/\n"
            files = {
                "memory.limit_in_bytes": limit * GB if limit else 2**63 - 4096,
                "memory.usage_in_bytes": usage * GB,
                "memory.stat": f"inactive_file 0\ntotal_cache {cache}\n"
                f"total_active_file {active * GB}\ntotal_inactive_file {inactive * GB}",
            }
        else:
            folder = tmp_path / group
            membership = "0::/pod/task\n"
            files = {
                "memory.max": limit * GB if limit else "max",
                "memory.current": usage * GB,
                "memory.stat": f"file {cache}\nactive_file {active * GB}\ninactive_file {inactive * GB}",
            }
        (tmp_path / "membership").write_text(membership)
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(f"{content}\n")

    return write


def free():
    return (budget("1TB") - LIBRARY_BYTES) / GB


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("group", ["", "pod", "pod/task"])
def test_a_containers_other_processes_count_and_its_reclaimable_cache_does_not(
    version, group, cgroups
):
    cgroups(version, group, limit=16, usage=10)
    assert free() == 6
    assert budget(None) == LIBRARY_BYTES + 0.7 * (6 * GB)
    assert budget("2GB") == 2 * GB
    cgroups(version, group, limit=16, usage=16, active=2, inactive=3, shared=4)
    assert free() == 5
    cgroups(version, group, limit=16, usage=17)
    assert free() == 0


@pytest.mark.parametrize("version", [1, 2])
def test_the_group_with_the_least_left_decides(version, cgroups):
    cgroups(version, "pod/task", limit=None, usage=2)
    assert free() == 64
    cgroups(version, "pod/task", limit=8, usage=2)
    assert free() == 6
    cgroups(version, "pod", limit=32, usage=29)
    assert free() == 3


def test_a_group_that_hides_its_usage_still_holds_this_process(cgroups, tmp_path):
    cgroups(2, "", limit=8, usage=5)
    (tmp_path / "memory.current").unlink()
    (tmp_path / "memory.stat").unlink()
    assert free() == 7


def test_without_control_groups_the_machine_decides(cgroups):
    assert free() == 64


def test_sizes_are_decimal_or_binary():
    sizes = [parse_size(size) for size in (None, 5, "1e3", "2GB", "512 MiB", "1.5k")]
    assert sizes == [None, 5, 1_000, 2 * GB, 2**29, 1_500]
