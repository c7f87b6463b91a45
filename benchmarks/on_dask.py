"""Beam's Dask runner on this machine, against the command's own workers."""

import contextlib
import sys
import threading
from collections.abc import Iterator

import psutil
from converting import Rows, convert, relative, timed, written
from processes import ROOT, medians
from workloads import HOME, repeated, workload

sys.path.append(str(ROOT / "tests" / "runners"))


@contextlib.contextmanager
def _cluster() -> Iterator[tuple[list[str], psutil.Process]]:
    """Gives the flags for a scheduler with two workers on loopback, and the scheduler's process."""
    from hosts import running

    (file := HOME / "scheduler.json").unlink(missing_ok=True)
    shared = ["--scheduler-file", str(file), "--host", "127.0.0.1", "--no-dashboard"]
    shared += ["--dashboard-address", "127.0.0.1:0"]
    dask, log = [sys.executable, "-m", "dask"], HOME / "dask.log"
    with (
        running([*dask, "scheduler", "--port", "0", *shared], log) as scheduler,
        running([*dask, "worker", "--nworkers", "2", "--nthreads", "1", *shared], log),
    ):
        flags = ["--", "--runner=DaskRunner", f"--dask_scheduler_file={file}"]
        convert(ROOT / "examples" / "cartpole", *flags, workers=2)  # The workers have then imported all that they need.
        yield flags, scheduler


def dask(repeat: int) -> Rows:
    """Two Dask workers against `--workers 2`, by the clock"""
    log = workload("walker", 10 * repeat)
    shards = repeated(ROOT / "tests" / "data" / "recorded" / "envlogger-1.2" / "many_shards", 100_000)
    with _cluster() as (flags, scheduler):
        local, there = medians(timed(log, workers=2), timed(log, *flags, workers=2), rounds=3)
        done, sizes = threading.Event(), list[int]()

        def watch() -> None:
            while not done.wait(0.05):
                sizes.append(scheduler.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        convert(shards, *flags, workers=2)
        done.set()
    if written()["episodes"]["written"] != 200_000:
        sys.exit("The shards were not all converted.")
    yield ["ten times walker, locally", "on Dask", "the scheduler's peak memory for 100,000 shards"]
    yield [f"{local:.1f} s", relative(local, there), f"{max(sizes) / 2**20:.0f} MiB"]
