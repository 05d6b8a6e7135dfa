"""The memory and cores that this process may use. In a container, that is less than the machine has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")


def host_memory(root: Path = _ROOT) -> tuple[int, int]:
    """Total and available bytes. Page cache that the kernel can drop counts as available."""
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for group in _control_groups(root, "memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        if limit and limit[0] < machine.total:
            used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes") or [0]
            total = min(total, limit[0])
            available = min(available, limit[0] - max(0, used[0] - _reclaimable(group)))
    return total, max(0, available)


def usable_cores(root: Path = _ROOT) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        share = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(share) == 2:  # an unlimited quota is `max` or -1, which leaves the period alone
            cores = min(cores, math.ceil(share[0] / share[1]))
    return max(1, cores)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and each one above it, since any of them may set the limit.

    A container sees its own group at the mount point, whatever path /proc gives; that is the last one here.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")  # v2 names no controller
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _reclaimable(group: Path) -> int:
    # The file lists leave out tmpfs and shared memory, which `file` and `cache` include though they cannot be dropped.
    words = _text(group / "memory.stat").split()
    stat = dict(zip(words[::2], words[1::2], strict=False))
    return sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in _text(file).split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
