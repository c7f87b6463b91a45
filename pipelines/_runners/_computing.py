"""Runs a pipeline whose result is one value, for the commands that only look at data."""

import contextlib
import dataclasses
import hmac
import pickle
import secrets
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog.errors import Error
from beam_envlog.operations._editing._mapping import MapEpisodes
from beam_envlog.operations._operation import Operation
from beam_envlog.pipelines._runners import _cluster, _local
from beam_envlog.pipelines._runners._cluster import Cluster
from beam_envlog.pipelines._runners._dask_cluster import DaskCluster


@dataclasses.dataclass(frozen=True)
class Computer:
    runner: _local.LocalRun | Cluster | DaskCluster | None  # With None, the command does the work itself.
    pipeline: Any
    workers: int | None

    def planned(self, plan: Plan) -> Plan:
        """With the workers that will share its ranges."""
        is_hashed = isinstance(self.runner, Cluster) and bool(self.runner.hashed_slots)
        return dataclasses.replace(plan, workers=self.workers, is_hashed=is_hashed)

    def result(self, single: Any, episodes: int) -> Any:
        """Runs the pipeline, which reads this many episodes, and returns the one element of `single`."""
        from beam_envlog.transforms._dask import Answer
        from beam_envlog.transforms._shapes import call

        assert self.runner
        if isinstance(self.runner, DaskCluster):
            single | "Answer" >> call(Answer)
            self.runner.run(self.pipeline, episodes)
            return self.runner.answer()
        with tempfile.TemporaryDirectory() as own:
            folder = self.runner.shared_folder if isinstance(self.runner, Cluster) else None
            location = _files.join(_files.locate(folder or own), f"beam_envlog-{uuid.uuid4().hex}")
            key = secrets.token_bytes(32)
            single | "Save" >> call(_save, location, key)
            self.runner.run(self.pipeline, episodes)
            if not _files.kind(location):
                raise Error(
                    "The workers' result did not get here. Give --temp_location a folder that they share with you."
                )
            content = _files.read(location)
            _files.delete(location)
            return _verified(content, key, location)


def _save(value: Any, location: str, key: bytes) -> None:
    """Others may be able to write to a cluster's folder, so the result is signed with a key that only the job has."""
    content = pickle.dumps(value)
    _files.write(location, hmac.digest(key, content, "sha256") + content)


def _verified(signed: bytes, key: bytes, location: str) -> Any:
    signature, content = signed[:32], memoryview(signed)[32:]
    if not hmac.compare_digest(signature, hmac.digest(key, content, "sha256")):
        raise Error(
            f"{_files.shown(location)}: this is not what the workers wrote. Give --temp_location your own folder."
        )
    return pickle.loads(content)


@contextlib.contextmanager
def computer(
    plans: Sequence[Plan],
    operation_classes: Sequence[type[Operation]],
    workers: int | None,
    beam_options: Sequence[str],
) -> Iterator[Computer]:
    """Enter it before the user's code is loaded, as local workers are forked then."""
    roots = [root for plan in plans for root in plan.roots]
    has_reader = any(plan.has_reader for plan in plans)
    runs_user_code = has_reader or MapEpisodes in operation_classes
    if cluster := _cluster.choose(beam_options, roots, runs_user_code):
        slots = cluster.slots()
        cluster.check(plans)
        with cluster.pipeline() as pipeline:
            yield Computer(cluster, pipeline, workers or slots)
        return
    is_plain = not has_reader and not any(own.is_costly for own in operation_classes)
    workers = workers or max(_local.choose_workers(plan, is_plain) for plan in plans)
    may_fork = not has_reader and all(_files.store_of(root).allows_forking for root in roots)
    if _local.works_alone(workers, beam_options, may_fork, runs_user_code):
        yield Computer(None, None, workers)
        return
    with _local.LocalRun(workers, may_fork, runs_user_code) as run:
        yield Computer(run, run.pipeline(beam_options), workers)
