"""Times whole processes, and watches the memory of all that they start."""

import contextlib
import functools
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[1]
Command = Sequence[object]


class Run(NamedTuple):
    seconds: float
    cpu: float  # of the process and all that it started
    peak_bytes: int  # resident, summed over all processes, so pages that they share count more than once
    output: str


@functools.cache
def python(environment: str) -> list[object]:
    if environment == "ours":
        return [sys.executable]
    if environment in ("lerobot", "minari", "torchcodec"):
        return [ROOT / "tests" / "recording" / "with-peer", environment]
    if environment == "envlogger":
        return [ROOT / "tests" / "recording" / "with-envlogger", "1.2"]
    return [
        Path(subprocess.check_output([ROOT / ".ci" / "environment", environment], text=True).strip(), "bin", "python")
    ]


def run(command: Command, cores: int | None = None, open_files: int | None = None, memory: bool = False) -> Run:
    def confine() -> None:
        if cores:
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        if open_files:
            resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))

    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, spent, peak = time.perf_counter(), sum(os.times()[2:4]), 0
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors, preexec_fn=confine)
        while memory and process.poll() is None:  # watching costs time, so timed runs go without
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(process.pid)
                peak = max(peak, sum(each.memory_info().rss for each in (parent, *parent.children(recursive=True))))
            time.sleep(0.02)
        status = process.wait()
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{errors.read()[-3000:]}")
        return Run(seconds, sum(os.times()[2:4]) - spent, peak, output.read())


def medians(*contenders: Callable[[], float], rounds: int = 5) -> list[float]:
    """Runs the contenders in turn, so that a busy moment of the machine hits them alike."""
    results = [[contender() for contender in contenders] for _ in range(rounds)]
    return [sorted(column)[rounds // 2] for column in zip(*results)]
