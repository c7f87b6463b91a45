"""Runs a pipeline on a Dask cluster, and watches it as the local runner watches its workers."""

import contextlib
import logging
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files, _installation
from beam_envlog._write._job import Job
from beam_envlog.errors import JobError, UsageError
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._console import progress_bar
from beam_envlog.pipelines._failures import as_job_error
from beam_envlog.pipelines._runners import _dask_checks

_POLL_SECONDS, _QUIET_POLL_SECONDS = 1.0, 3.0  # The second is for when no progress is shown.
_STOPPING_SECONDS = 10


class DaskCluster:
    """It has what the commands use of `Cluster`."""

    runner = "DaskRunner"
    template = hashed_slots = None
    may_be_running = is_detached = False  # Dask forgets a job as soon as its client has gone.

    def __init__(self, options: Any) -> None:
        self._distributed = _installation.require("distributed", "--runner=DaskRunner")
        import dask
        from apache_beam.runners.dask.dask_runner import DaskOptions

        for name in ("distributed", "tornado"):  # They would tell of every lost connection at length.
            logging.getLogger(name).setLevel(logging.CRITICAL)
        # It is the only method for bags, and Dask would import pandas to find that out.
        dask.config.set({"dataframe.shuffle.method": "tasks"})
        self._options, own = options, options.view_as(DaskOptions)
        if not (own.address or own.scheduler_file or dask.config.get("scheduler-address", None)):
            raise UsageError(
                "--runner=DaskRunner needs --dask_client_address or --dask_scheduler_file. For this machine's own "
                "cores, leave the runner out."
            )
        own.npartitions, own.partition_size = None, 1  # Our graph says itself how many partitions it wants.
        self._place = own.address or own.scheduler_file or dask.config.get("scheduler-address")
        given = {name: getattr(own, name) for name in ("address", "scheduler_file", "timeout")}
        self._connection = {name: value for name, value in given.items() if value}
        self._client: Any = None
        self._checked: set[str] = set()

    def slots(self) -> int:
        """Connects, and waits for a first worker. More may come at any time."""
        if self._client is None:
            self._connect()
        if not self._client.nthreads():
            _console.note(f"Waiting for the first worker of {self._place}. Ctrl-C stops that.")
            self._client.wait_for_workers(1)
        return max(1, sum(self._client.nthreads().values()))

    def _connect(self) -> None:
        file = self._connection.get("scheduler_file")
        if file and not _files.kind(_files.locate(file)):  # Dask would wait for it without a word.
            _console.note(f"Waiting for a scheduler to write {file}. Ctrl-C stops that.")
        try:
            self._client = self._distributed.Client(**self._connection, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            cause = str(error).rstrip(".")
            raise UsageError(f"{self._place}: no Dask scheduler answers ({cause}). Check the address.") from None

    def check(self, plans: Sequence[Plan], job: Job | None = None) -> None:
        self._needs = _dask_checks.needs_of(plans, job)
        _dask_checks.check_scheduler(self._client)
        with _dask_checks.with_probe(self._needs, job) as needs:
            self._checked = set(self._client.nthreads())
            _dask_checks.check_workers(self._client, needs, list(self._checked))

    @contextlib.contextmanager
    def pipeline(self) -> Iterator[Any]:
        import apache_beam as beam
        from apache_beam.runners.dask.dask_runner import DaskRunner

        yield beam.Pipeline(DaskRunner(), self._options)  # Beam does not know this runner by its short name.

    def run(self, pipeline: Any, episodes: int) -> Counter[str]:
        """Returns what the workers have counted."""
        before, result = self._counts(), None
        try:
            result = pipeline.run()
            (self._ends,) = result.futures
            counted = self._watch(before, episodes)
            self._ends.result()
        except BaseException as error:
            if result is not None:
                self._stop(result)
            if isinstance(error, Exception):
                raise self._explained(error) from None
            raise
        return counted

    def answer(self) -> Any:
        (only,) = self._ends.result()
        return only.value

    def _counts(self) -> dict[str, Counter[str]]:
        """For each worker, since it has started."""
        from beam_envlog.transforms._metrics import progress

        return {address: Counter(own) for address, own in self._client.run(progress, on_error="ignore").items()}

    def _watch(self, before: dict[str, Counter[str]], episodes: int) -> Counter[str]:
        latest, had_workers = dict(before), True
        with progress_bar(episodes) as show:
            while True:
                with contextlib.suppress(TimeoutError):
                    self._ends.exception(_POLL_SECONDS if sys.stderr.isatty() else _QUIET_POLL_SECONDS)
                is_done, workers = self._ends.done(), set(self._client.nthreads())
                if late := workers - self._checked:
                    _dask_checks.check_workers(self._client, self._needs, list(late))
                    self._checked |= late
                if had_workers and not workers:
                    _console.note("No Dask worker is left. The job goes on when one comes; Ctrl-C cancels it.")
                latest, had_workers = latest | self._counts(), bool(workers)
                counted = sum(latest.values(), Counter[str]()) - sum(before.values(), Counter[str]())
                if is_done:
                    return counted
                show(counted)

    def _stop(self, result: Any) -> None:
        """Tasks notice at their next block that they are cancelled, and nothing is cleaned up before they have."""
        with contextlib.suppress(Exception):
            result.cancel()
            deadline = time.monotonic() + _STOPPING_SECONDS
            while time.monotonic() < deadline:
                time.sleep(0.2)
                if not any(self._client.run(_has_cancelled_tasks, on_error="ignore").values()):
                    return

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, self._distributed.KilledWorker):
            return JobError(
                f"{error.allowed_failures + 1} Dask workers died on the same part of the job. If memory ran out, give "
                "them more or fewer threads, or use `max_episode_steps=`. If they were pre-empted, raise Dask's "
                "distributed.scheduler.allowed-failures."
            )
        if self._client.status != "running" or isinstance(error, self._distributed.CancelledError):
            return JobError(f"{self._place}: the Dask scheduler has gone, or has cancelled the job. See its log.")
        return as_job_error(error)


def _has_cancelled_tasks(dask_worker: Any) -> bool:
    return any(task.state == "cancelled" for task in list(dask_worker.state.executing))
