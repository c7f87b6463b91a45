"""Runs our command for the benchmarks."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from processes import ROOT, Run, run
from workloads import HOME

HERE, OUT = ROOT / "benchmarks", HOME / f"out-{os.getpid()}"
OURS = Path(sys.executable).with_name("beam-envlog")
Rows = Iterator[list[str]]


def convert(log: Path, *flags: object, workers: int = 1, keep: bool = False, **limits: Any) -> Run:
    if not keep:
        shutil.rmtree(OUT, ignore_errors=True)
    return run([OURS, "convert", log, "-o", OUT, "--workers", workers, *flags], **limits)


def timed(log: Path, *flags: object, **options: Any) -> Callable[[], float]:
    return lambda: convert(log, *flags, **options).seconds


def cpu(log: Path, *flags: object, **options: Any) -> Callable[[], float]:
    return lambda: convert(log, *flags, **options).cpu


def converted(log: Path, name: str, *flags: object) -> Path:
    """A dataset to read from. It is made again in each run."""
    shutil.rmtree(HOME / name, ignore_errors=True)
    convert(log, *flags, workers=2)
    return OUT.rename(HOME / name)


def written() -> dict[str, Any]:
    return dict(json.loads((OUT / "manifest.json").read_text()))


def against(theirs: float, ours: float) -> str:
    return f"{ours:.2f} s, **{theirs / ours:.3g}x**"


def relative(base: float, ours: float) -> str:
    return f"{ours:.2f} s, **{ours / base:.2f}**"
