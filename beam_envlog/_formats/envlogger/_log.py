"""Plans the reading of logs."""

import dataclasses
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._segment import ReadOptions, Source
from beam_envlog._formats.envlogger import _index, _specs
from beam_envlog._formats.envlogger._alignment import SHIFTED
from beam_envlog._formats.envlogger._index import STEPS, ShardFiles
from beam_envlog._formats.envlogger._shard import Shard, ShardReader
from beam_envlog._formats.envlogger._values import decode_data
from beam_envlog._formats.envlogger.riegeli._file import ChunkError, RiegeliFile
from beam_envlog._model import _columns
from beam_envlog._model._tree import Tree
from beam_envlog._system import _cache, _files, _machine
from beam_envlog.errors import DamageError, _MalformedError

LOG_METADATA = "metadata.riegeli"


class Log(NamedTuple):
    location: str
    shards: list[tuple[str, ShardFiles]]  # by name


def read_metadata(log: str) -> Any:
    location = _files.join(log, LOG_METADATA)
    try:
        file = RiegeliFile(_files.Window(location, _files.size(location)))
        records = list(file)
        if file.end_of_chunks() < file.size:
            raise ChunkError(file.end_of_chunks(), "is cut short")
        return decode_data(records[0]) if records else None
    except FileNotFoundError:
        return None
    except (ChunkError, _MalformedError) as error:
        raise DamageError(f"{_files.shown(location)}: {error}") from None


def plan_logs(logs: Sequence[Log], notes: list[str]) -> list[tuple[Source, list[Shard]]]:
    plan_id = uuid.uuid4().hex

    def describe(log: Log) -> Source:
        try:
            return Source(log.location, "envlogger", read_metadata(log.location))
        except DamageError as error:
            notes.append(f"{error}. The log's metadata and specs are left out; its episodes do not need them.")
            return Source(log.location, "envlogger", None)

    def plan(job: tuple[str, str, ShardFiles]) -> tuple[Shard, list[str]]:
        return _plan_shard(*job, plan_id)

    jobs = [(shown, *shard) for log in logs for shown in [_files.shown(log.location)] for shard in log.shards]
    # Threads help where they wait for a store or for Brotli. On tiny shards they only fight for the GIL.
    if any(_files.is_remote(log.location) for log in logs):
        threads = 32
    else:
        threads = _machine.usable_cores() if sum(job[2].size(STEPS) for job in jobs) > len(jobs) << 18 else 1
    sources = _files.in_parallel(describe, logs, threads)
    planned = _files.in_parallel(plan, jobs, threads)
    notes.extend(f"{_files.shown(shard.files.folder)}: {'; '.join(faults)}." for shard, faults in planned if faults)

    shards = (shard for shard, _ in planned)
    by_log = [[shard for _, shard in zip(log.shards, shards) if shard.num_episodes] for log in logs]
    for own, source in zip(by_log, sources):
        if any(shard.shortest == 1 for shard in own):
            filler = _filler([own, *by_log], source.metadata)
            own[:] = [dataclasses.replace(shard, filler=filler) if shard.shortest == 1 else shard for shard in own]
    return list(zip(sources, by_log))


def _plan_shard(log: str, name: str, files: ShardFiles, plan_id: str) -> tuple[Shard, list[str]]:
    index = _index.read_index(files)
    _cache.indexes.put((plan_id, files.folder), index, index.nbytes)
    lengths, steps = np.diff(index.bounds), int(index.bounds[-1])
    shard = Shard(
        files,
        name,
        log,
        plan_id,
        num_episodes=len(lengths),
        num_steps=steps,
        shortest=int(lengths.min(initial=steps)),
        longest=int(lengths.max(initial=0)),
        step_bytes=max(1, index.step_bytes, files.size(STEPS) // max(steps, 1)),
        intact=not index.faults,
        metadata_in_steps=index.metadata_in_steps,
    )
    return shard, index.faults


def _filler(logs: Sequence[Sequence[Shard]], metadata: Any) -> dict[str, Tree]:
    """The final row for episodes of one step, which have no action or reward to take a type from.

    It follows the first longer episode, and the specs only if there is none, because specs are often wrong.
    """
    values = [_specs.example_value(_specs.encoded_spec(metadata, name)) for name in SHIFTED]
    for shard in (shard for shards in logs for shard in shards if shard.longest > 1):
        bounds = shard.index().bounds
        episode = int(np.argmax(np.diff(bounds) > 1))
        try:
            step = ShardReader(shard, episode + 1, 0, ReadOptions(), None).step(int(bounds[episode]) + 1)
        except DamageError:
            continue
        match step:
            case ((_, reward, discount, *_), action, *_):
                values = [action, reward, discount]
                break
    return {name: _columns.from_values([_columns.zero_like(value)]) for name, value in zip(SHIFTED, values)}
