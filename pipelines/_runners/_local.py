"""Runs a pipeline on this machine, and watches its worker processes from outside."""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
import types
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil
import pyarrow as pa

from beam_envlog._formats._abilities import largest_episode_bytes
from beam_envlog._formats._segment import too_long
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _cache, _files, _machine, _meter
from beam_envlog._system._limits import COPIES_IN_FLIGHT
from beam_envlog._write import _resuming
from beam_envlog.errors import DataWarning, JobError
from beam_envlog.operations._common import at_least_one
from beam_envlog.pipelines._console import progress_bar
from beam_envlog.pipelines._failures import as_job_error
from beam_envlog.pipelines._runners import _worker

# A fork inherits Beam, whose import is most of a short run. Only on Linux is it safe.
_CAN_FORK = sys.platform == "linux"
_UNUSED_BY_US = ("apache_beam.io.gcp.bigquery", "boto3", "bson", "IPython", "pandas", "pymongo")
_CLOSING_SECONDS = 30
_WORKER_BYTES = 500 << 20
_LEAST_WORK_BYTES = 16 << 20  # Less work than this is done before another worker has started.


def choose_workers(plan: Plan, is_plain: bool) -> int:
    """What cores and memory allow. Raises if not even one worker could hold the largest episode."""
    largest, episodes = 0, plan.episodes
    for segment, _, start, stop in episodes.spans:
        size, step_bytes = largest_episode_bytes(segment), max(1, segment.decoded_bytes // (segment.num_steps or 1))
        size = min(size, (plan.options.max_episode_steps or size) * step_bytes)
        if size * COPIES_IN_FLIGHT > _machine.usable_memory() and stop - start == segment.num_episodes:
            raise too_long(f"{_files.shown(segment.location)}: an episode", size, size // step_bytes)
        largest = max(largest, size)
    by_memory = _machine.usable_memory(free=True) // (_WORKER_BYTES + COPIES_IN_FLIGHT * largest)
    by_work = episodes.decoded_bytes // _LEAST_WORK_BYTES if is_plain else episodes.count
    return max(1, min(_machine.usable_cores(), by_memory, by_work, episodes.count))


def works_alone(workers: int | None, beam_options: Sequence[str], may_fork: bool, runs_user_code: bool) -> bool:
    """Whether the command does the job itself, which spares it Beam's import and a process.

    The user's code may crash or print, and a bucket may hang, so jobs with those keep a worker that can be killed.
    """
    return workers == 1 and not beam_options and may_fork and not runs_user_code


@contextlib.contextmanager
def working_alone(episodes: int) -> Iterator[tuple[Callable[[str, int], None], Counter[str]]]:
    """Gives the function that counts the episodes of each stage, and the counts. The times join them at the end."""
    counts = Counter[str]()
    _meter.drain()
    with progress_bar(episodes) as show:

        def advance(stage: str, amount: int) -> None:
            counts[stage] += amount
            show(counts)

        yield advance, counts
    counts.update({f"{phase}_us": round(seconds * 1e6) for phase, seconds in _meter.drain().items()})


def import_beam(is_shared: bool) -> None:
    """Unless the user's code may use Beam too, it goes without the optional parts that take a third of the time."""
    hidden = [name for name in _UNUSED_BY_US if not is_shared and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()  # Importing makes many objects and no garbage.
    try:
        importlib.import_module("beam_envlog.transforms")
        importlib.import_module("beam_envlog.pipelines._runners._beam_internals")
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        gc.enable()


class LocalRun:
    """Worker processes, which are killed on leaving the `with` block, and one pipeline to run on them.

    `may_fork` says that no connection to a store, and none of the user's code, is loaded in this process yet.
    """

    def __init__(self, workers: int, may_fork: bool, runs_user_code: bool = True) -> None:
        self._count, self._runs_user_code = workers, runs_user_code
        self._method = "fork" if may_fork and _CAN_FORK else "spawn"
        self._workers: dict[Any, Any] = {}  # The processes are kept by their connections.
        self._closing = threading.Event()  # Beam has no more work for them

    def __enter__(self) -> "LocalRun":
        self._stack = contextlib.ExitStack()
        os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112
        if self._method == "fork":
            import_beam(self._runs_user_code)
        context: Any = multiprocessing.get_context(self._method)
        with _as_parent_of_workers():
            for _ in range(self._count):
                ours, theirs = context.Pipe()
                inherited = [*self._workers, ours] if self._method == "fork" else []
                process = context.Process(target=_worker.serve, args=(theirs, inherited))
                process.start()
                self._workers[ours] = process
                theirs.close()
        from beam_envlog.pipelines._runners._beam_internals import private_host

        self._host = self._stack.enter_context(private_host())
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._workers.values():
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
        for process in self._workers.values():
            process.join()
        self._stack.close()

    def pipeline(self, beam_options: Sequence[str] = ()) -> Any:
        from beam_envlog.pipelines._runners._beam_internals import make_pipeline
        from beam_envlog.transforms._parcel import SCRATCH

        starters = [functools.partial(_send, connection) for connection in self._workers]
        pipeline = make_pipeline(starters, self._host, beam_options, self._closing.set)
        setattr(pipeline, SCRATCH, self._stack.enter_context(tempfile.TemporaryDirectory(prefix="beam_envlog-")))
        return pipeline

    def run(self, pipeline: Any, episodes: int | None) -> Any:
        """Returns the pipeline's result, or raises as soon as any worker fails."""
        from beam_envlog.pipelines._runners._beam_internals import serving_on

        _free_previewed_data()
        outcome: list[Any] = []
        finished, announce = multiprocessing.Pipe(duplex=False)

        def drive() -> None:
            try:
                with serving_on(self._host):
                    outcome.append(pipeline.run())
            except BaseException as error:
                outcome.append(error)
            announce.send(None)

        threading.Thread(target=drive, daemon=True).start()
        try:
            self._watch(finished, episodes)
        except JobError:  # As Beam closes its servers, a worker may find its connection broken.
            if not (self._closing.is_set() and finished.poll(_CLOSING_SECONDS)) or isinstance(
                outcome[0], BaseException
            ):
                raise
        if isinstance(outcome[0], BaseException):
            for connection in multiprocessing.connection.wait(list(self._workers), timeout=0.5):
                self._receive(connection)  # A worker may know more.
            raise as_job_error(outcome[0])
        for connection in self._workers:
            with contextlib.suppress(JobError):
                self._receive(connection)  # A worker may have sent some last warnings.
        return outcome[0]

    def _watch(self, finished: Any, episodes: int | None) -> None:
        counts: dict[Any, dict[str, int]] = {}
        with progress_bar(episodes) as show:
            while not finished.poll():
                ready = multiprocessing.connection.wait([*self._workers, finished], timeout=0.5)
                for connection, process in self._workers.items():
                    if connection in ready or not process.is_alive():
                        counts[connection] = self._receive(connection) or counts.get(connection, {})
                show(sum(map(Counter, counts.values()), Counter()))

    def _receive(self, connection: Any) -> dict[str, int] | None:
        """Handles what a worker has sent, and returns its newest counts."""
        counts, process = None, self._workers[connection]
        try:
            while connection.poll():
                match connection.recv():
                    case ("progress", counts):
                        pass
                    case ("warning", message):
                        warnings.warn(message, DataWarning, stacklevel=1)
                    case ("failure", error):
                        raise error
        except (EOFError, OSError):
            process.join(5)
        if process.is_alive():
            return counts
        if process.exitcode is not None and process.exitcode >= 0:
            raise JobError(
                f"Worker {process.pid} exited with status {process.exitcode}. Check your own code for an exit."
            )
        raise JobError(
            f"Worker {process.pid} was killed by {signal.Signals(-process.exitcode).name}. If memory ran out, "
            "use fewer `workers=` or `max_episode_steps=`."
        )


def _free_previewed_data() -> None:
    """From here on only the workers read."""
    _cache.chunks.clear()
    pa.default_memory_pool().release_unused()


@contextlib.contextmanager
def _as_parent_of_workers() -> Iterator[None]:
    """They inherit that Ctrl-C is ignored, and do not run the user's main script again."""
    is_main_thread, main = threading.current_thread() is threading.main_thread(), sys.modules["__main__"]
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN) if is_main_thread else None
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        if handler is not None:
            signal.signal(signal.SIGINT, handler)


@contextlib.contextmanager
def supervised_pipeline(workers: int | None, beam_options: Sequence[str]) -> Iterator[Any]:
    from beam_envlog.transforms._flow import jobs

    at_least_one(workers=workers)
    pipeline = None
    try:
        with LocalRun(workers or _machine.usable_cores(), may_fork=False) as run:
            yield (pipeline := run.pipeline(beam_options))
            pipeline.result = run.run(pipeline, None)
    except BaseException:
        for job in jobs.get(pipeline, ()) if pipeline else ():
            _resuming.abandon(job)
        raise


def _send(connection: Any, address: str, worker_id: str) -> None:
    connection.send((address, worker_id))
