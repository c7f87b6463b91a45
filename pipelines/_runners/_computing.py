"""Runs a pipeline whose result is one value, for the commands that only look at data."""

import contextlib
import dataclasses
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from beam_envlog._passes._job_input import JobInput
from beam_envlog._system import _files
from beam_envlog.operations._step import Step
from beam_envlog.pipelines._runners import _local


class Computer:
    def __init__(self, run: _local.LocalRun, workers: int) -> None:
        self._run, self._workers = run, workers
        self.pipeline = run.pipeline()

    def planned(self, job_input: JobInput) -> JobInput:
        """With the workers that will share its ranges."""
        return dataclasses.replace(job_input, workers=self._workers)

    def result(self, single: Any, episodes: int) -> Any:
        """Runs the pipeline, which reads this many episodes, and returns the one element of `single`."""
        from beam_envlog.transforms._shapes import call

        with tempfile.TemporaryDirectory() as folder:
            single | "Save" >> call(_save, path := Path(folder, "result"))
            self._run.run(self.pipeline, episodes)
            return pickle.loads(path.read_bytes())


def _save(value: Any, path: Path) -> None:
    path.write_bytes(pickle.dumps(value))


@contextlib.contextmanager
def computer(
    job_inputs: Sequence[JobInput], step_classes: Sequence[type[Step]], workers: int | None
) -> Iterator[Computer]:
    """Enter it before the user's code is loaded, as the workers are forked then."""
    is_plain = not any(own.is_costly for own in step_classes)
    workers = workers or max(_local.choose_workers(job_input, is_plain) for job_input in job_inputs)
    may_fork = all(_files.store_of(root).allows_forking for job_input in job_inputs for root in job_input.roots)
    with _local.LocalRun(workers, may_fork, any(own.runs_user_code for own in step_classes)) as run:
        yield Computer(run, workers)
