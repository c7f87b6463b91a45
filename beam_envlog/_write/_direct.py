"""Writes a dataset in this process, without Beam."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from beam_envlog._formats import _registry
from beam_envlog._formats._manifest import MANIFEST
from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode
from beam_envlog._model._facts import WHOLE
from beam_envlog._model._gathering import Gatherer
from beam_envlog._passes._tally import Tally
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog._write import _stages
from beam_envlog._write._job import Job, Staged
from beam_envlog._write.layout._sharding import Sharding
from beam_envlog._write.publishing import _folder, _publishing
from beam_envlog._write.resuming import _resuming
from beam_envlog._write.staging._staging import Stager
from beam_envlog.errors import UsageError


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
    overwrite: bool = False,
    resume: bool = False,
    append: bool = False,
    **options: Any,
) -> str:
    """Writes any iterable of episodes as a dataset, a few megabytes at a time, and returns the path of its manifest.

    Their order stays, and an index that would break it is raised. Other arguments are those of the format's transform,
    such as `WriteEpisodesToParquet`. `resume` needs what `open_episodes` gives.

        write_episodes((Episode.from_rollout(*play()) for _ in range(200)), "out", format="tfrecord")
    """
    location = _files.locate(path)
    writer, sharding = (
        _registry.writer(format, location, **options),
        Sharding(num_shards, shard_size, shuffle, seed, splits),
    )
    job = Job(location, writer, sharding, overwrite, resume, append).started(detached=False)
    job_input, is_in_order = episodes.__job_input__() if hasattr(episodes, "__job_input__") else (None, False)
    if job_input and is_in_order:
        job, provenance, ranges, is_done = _stages.prepare(job, job_input)
    else:
        _folder.check_overlap(location, job_input.folders if job_input else ())
        job, provenance, ranges, is_done = _stages.prepare_for_any(job, (), ())
    try:
        if is_done:
            _stages.tidy(job)
            return _files.join(location, MANIFEST)
        _stages.begin(job, provenance.terms)
        if job_input and is_in_order:
            staged = [_stages.stage(job, part, job_input.options, provenance.steps, lambda _: None) for part in ranges]
        else:
            staged = [_stage_any(job, episodes)]
        blueprints, tally = _stages.lay_out(job, provenance, staged)
        batches = (_stages.assemble(job, batch, lambda _: None) for batch in _stages.batches(blueprints))
        _publishing.publish(job, provenance, [blueprint for batch in batches for blueprint in batch], tally)
    except BaseException:
        _resuming.abandon(job)
        raise
    return _files.join(location, MANIFEST)


def _stage_any(job: Job, episodes: Iterable[Episode]) -> Staged:
    tally = Tally()
    stager = Stager(job, tally)
    for block in _numbered(_blocks(episodes)):
        _stages.stage_block(job, stager, tally, block)
    return stager.finish()


def _blocks(episodes: Iterable[Episode]) -> Iterator[Block]:
    gatherer = Gatherer()
    for episode in episodes:
        if not isinstance(episode, Episode):
            raise UsageError(
                f"write_episodes takes Episodes, not {type(episode).__name__}. Make them with Episode.from_rollout."
            )
        yield from gatherer.add(episode)
    yield from gatherer.finish()


def _numbered(blocks: Iterable[Block]) -> Iterator[Block]:
    """Makes the indices rise, as files are in index order. The pieces of an episode keep sharing theirs."""
    index, before = -1, (0, "", WHOLE)
    for block in blocks:
        indices, ids = [], []
        for key, is_named in zip(zip(*map(block.values, ("index", "id", "first_step"))), block.values("is_named")):
            if not (key[:2] == before[:2] and key[2] > before[2] > WHOLE):
                index = max(index + 1, key[0])
            before = key
            indices.append(index)
            ids.append(key[1] if is_named else str(index))
        yield block.replace(index=indices, id=ids, range_start=0)
