"""Writes a dataset in this process, without Beam."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from beam_envlog._formats import _registry
from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode
from beam_envlog._model._facts import WHOLE
from beam_envlog._passes import _fitting
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog._write import _publishing, _resuming, _stages
from beam_envlog._write._job import Job, Staged
from beam_envlog._write._sharding import Sharding
from beam_envlog._write._stages import Prepared
from beam_envlog._write.folder import _folder
from beam_envlog._write.staging._staging import EpisodeStager
from beam_envlog.errors import UsageError
from beam_envlog.operations._editing._describing import SetRobotType
from beam_envlog.operations._operation import Operation


def write_episodes(
    episodes: Iterable[Episode],
    path: PathLike,
    *,
    format: str = "parquet",
    num_shards: int | None = None,
    shard_size: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    splits: Mapping[str, float] | None = None,
    split_by: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    append: bool = False,
    robot_type: str | None = None,
    **options: Any,
) -> str:
    """Writes any iterable of episodes as a dataset, a few megabytes at a time, and returns the path of its manifest.

    Their order stays, and an index that would break it is raised. Other arguments are those of the format's transform,
    such as `WriteEpisodesToParquet`. `resume` needs what `open_episodes` gives. `robot_type` says which kind of
    robot recorded the episodes.

        write_episodes((Episode.from_rollout(*play()) for _ in range(200)), "out", format="tfrecord")
    """
    location = _files.locate(path)
    writer, sharding = _registry.writer(format, location, **options), Sharding.of(locals())
    job = Job(location, writer, sharding, overwrite, resume, append).started(detached=False)
    plan, order = episodes.__plan__() if hasattr(episodes, "__plan__") else (None, None)
    operations = [] if robot_type is None else [SetRobotType(robot_type)]
    if plan and order is None:
        prepared = _stages.prepare(job, plan.then(*operations))
    else:
        _folder.check_overlap(location, plan.folders if plan else ())
        prepared = _stages.prepare_for_any(job, operations, ())
    try:
        if prepared.is_done:
            _stages.tidy(prepared.job, prepared.provenance.remembered)
        elif plan and order is None:
            run(prepared, plan)
        else:
            _stages.begin(prepared.job, None)
            _finish(prepared, [_stage_any(prepared.job, prepared.provenance.operations, episodes)], _no_progress)
    except BaseException:
        _resuming.abandon(prepared.job)
        raise
    return job.manifest_location


def _no_progress(stage: str, episodes: int) -> None:
    pass


def run(prepared: Prepared, plan: Plan, on_progress: Callable[[str, int], None] = _no_progress) -> None:
    """Goes through all stages, as a runner would."""
    job, provenance, ranges, _ = prepared
    _stages.begin(job, provenance.terms)
    fitted, reading = _fitting.on_all(plan, provenance.operations), functools.partial(on_progress, "read")
    _finish(prepared, [_stages.stage(job, part, plan.options, fitted, reading) for part in ranges], on_progress)


def _finish(prepared: Prepared, staged: list[Staged], on_progress: Callable[[str, int], None]) -> None:
    job, provenance, assembling = prepared.job, prepared.provenance, functools.partial(on_progress, "assembled")
    blueprints, tally = _stages.lay_out(job, provenance, staged)
    on_progress("to assemble", sum(blueprint.part.episodes for blueprint in blueprints if blueprint.tables))
    batches = (_stages.assemble(job, batch, assembling) for batch in _stages.batches(blueprints))
    _publishing.publish(job, provenance, [blueprint for batch in batches for blueprint in batch], tally)


def _stage_any(job: Job, operations: Sequence[Operation], episodes: Iterable[Episode]) -> Staged:
    stager = EpisodeStager(job, operations, 0, _Numbering().numbered)
    for episode in episodes:
        if not isinstance(episode, Episode):
            raise UsageError(
                f"write_episodes takes Episodes, not {type(episode).__name__}. Make them with Episode.from_rollout."
            )
        stager.add(episode)
    return stager.finish()


class _Numbering:
    """Makes the indices rise, as files are in index order. The pieces of an episode keep sharing theirs."""

    def __init__(self) -> None:
        self._index, self._last_episode, self._last_first_step = -1, (0, ""), WHOLE

    def numbered(self, block: Block) -> Block:
        indices, ids = [], []
        for index, name, first_step, is_named in zip(*map(block.values, ("index", "id", "first_step", "is_named"))):
            is_next_piece = (index, name) == self._last_episode and first_step > self._last_first_step > WHOLE
            if not is_next_piece:
                self._index = max(self._index + 1, index)
            self._last_episode, self._last_first_step = (index, name), first_step
            indices.append(self._index)
            ids.append(name if is_named else str(self._index))
        return block.replace(index=indices, id=ids, range_start=0)
