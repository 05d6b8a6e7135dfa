import os
from types import SimpleNamespace

import psutil
import pytest

from tunewright.hardware import host_memory, usable_cores

GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A host with 64 cores and 100 GiB, 80 of them free, and the given cgroup files."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100 * GIB, available=80 * GIB))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)

    def build(membership, files):
        named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in {"proc/self/cgroup": membership, **named}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return build


def test_without_limits_the_machine_counts(machine):
    root = machine("0::/", {"memory.max": "max", "cpu.max": "max 100000"})
    assert host_memory(root) == host_memory(root / "no-cgroups") == (100 * GIB, 80 * GIB)
    assert usable_cores(root) == 64


def test_v2_counts_page_cache_but_not_shared_memory_as_available(machine):
    stat = f"anon {3 * GIB}\nfile {12 * GIB}\nshmem {2 * GIB}\nactive_file {4 * GIB}\ninactive_file {6 * GIB}"
    root = machine("0::/", {"memory.max": 16 * GIB, "memory.current": 15 * GIB, "memory.stat": stat})
    assert host_memory(root) == (16 * GIB, 11 * GIB)


def test_a_limit_on_a_parent_group_binds(machine):
    files = {"job/memory.max": 8 * GIB, "job/memory.current": GIB, "job/step/memory.max": "max"}
    root = machine("0::/job/step", {**files, "job/cpu.max": "250000 100000"})
    assert host_memory(root) == (8 * GIB, 7 * GIB)
    assert usable_cores(root) == 3


def test_v1_in_a_container_whose_group_is_the_mount_point(machine):
    files = {
        "memory/memory.limit_in_bytes": 32 * GIB,
        "memory/memory.usage_in_bytes": 30 * GIB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {20 * GIB}\ntotal_active_file {GIB}",
        "cpu/cpu.cfs_quota_us": 400000,
        "cpu/cpu.cfs_period_us": 100000,
    }
    root = machine("9:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc", files)
    assert host_memory(root) == (32 * GIB, 23 * GIB)
    assert usable_cores(root) == 4


def test_v1_markers_for_no_limit(machine):
    files = {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
    root = machine("9:memory:/\n4:cpu:/", files)
    assert host_memory(root) == (100 * GIB, 80 * GIB)
    assert usable_cores(root) == 64
