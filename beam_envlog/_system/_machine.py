"""The cores and memory that this process may really use, container limits included."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of control groups: the files of the limit and of the use, and how its statistics' names start.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _control_group(*names: str) -> list[int]:
    with contextlib.suppress(OSError, ValueError):  # A file may be absent, or say "max".
        return [int(word) for name in names for word in (_GROUPS / name).read_text().split()]
    return []


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _control_group("cpu.max") or _control_group("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 and quota[0] > 0 else cores


def usable_memory(*, free: bool = False) -> int:
    """Bytes in all, or only those that are free now."""
    memory = psutil.virtual_memory()
    limits = _control_group("memory.max") + _control_group("memory/memory.limit_in_bytes")
    if hasattr(psutil, "RLIMIT_AS"):  # Batch schedulers set this limit.
        limits += [size for size in psutil.Process().rlimit(psutil.RLIMIT_AS)[:1] if size > 0]
    return int(min([memory.available if free else memory.total, *limits]))


def memory_left() -> int:
    """Bytes that could still be filled, on the machine and in each control group that this process is in."""
    return max(0, min([int(psutil.virtual_memory().available), *_left_in_groups()]))


def _left_in_groups() -> Iterator[int]:
    lines = []
    with contextlib.suppress(OSError):
        lines = _OWN_GROUPS.read_text().splitlines()
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller not in _MEMORY_FILES:
            continue
        limit, use, prefix = _MEMORY_FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (_GROUPS / controller / group for group in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # A file may be absent, or say "max".
                left = int((folder / limit).read_text()) - int((folder / use).read_text())
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                # The system drops the pages of a disk's files when it needs the memory.
                yield left + sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
