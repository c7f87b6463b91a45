"""The cores and memory that this process may really use, container limits included."""

import contextlib
import math
import os
from pathlib import Path

import psutil


def _control_group(*names: str) -> list[int]:
    with contextlib.suppress(OSError, ValueError):  # A file may be absent, or say "max".
        return [int(word) for name in names for word in Path("/sys/fs/cgroup", name).read_text().split()]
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
