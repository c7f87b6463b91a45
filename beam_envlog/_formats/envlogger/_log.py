"""Recognises logs, and plans their reading."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._reader import Found, Loss, Planning, Reader, Source, Verdict
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats.envlogger import _index, _small, _specs
from beam_envlog._formats.envlogger._index import EPISODES, FILES, METADATA, STEPS, ShardFiles
from beam_envlog._formats.envlogger._shard import Shard, ShardReader
from beam_envlog._formats.envlogger._values import decode_data
from beam_envlog._formats.envlogger._verifying import verify_shard
from beam_envlog._formats.envlogger.riegeli._file import ChunkError, RiegeliFile
from beam_envlog._model import _columns, _tree
from beam_envlog._model._block import BLOCK_BYTES
from beam_envlog._model._legend import ACTION_FIELDS
from beam_envlog._model._tree import Tree
from beam_envlog._system import _cache, _files, _machine, _stamps
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import DamageError, UsageError, _MalformedError

LOG_METADATA = "metadata.riegeli"
_WIDE_STEP_BYTES, _BLOCK_BYTES_PER_FIELD, _LARGEST_BLOCK_BYTES = 4096, 48 << 10, 96 << 20
_CARRIED_BYTES = 2 << 20  # This many bytes of small files from a store travel with the plan, and are not fetched again.
_CARRIED_FILE_BYTES = 8 << 10  # Each range of a shard has its own copy.


class Log(NamedTuple):
    location: str
    shards: list[tuple[str, ShardFiles]]  # Each comes with its name.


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


class LogReader(Reader):
    is_log = True
    own_files = re.compile(r".*\.riegeli", re.DOTALL)

    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        if not files.keys().isdisjoint(FILES):
            sizes = tuple(files[name].size if name in files else None for name in FILES)
            return [Found(folder, ShardFiles(folder, sizes, files[STEPS].modified if STEPS in files else 0))]
        if LOG_METADATA in files:
            return [Found(folder)]
        if "trajectories.riegeli" in files:
            cause = "found trajectories.riegeli, a format from before EnvLogger's first release, which cannot be read."
            raise UsageError(f"{_files.shown(folder)}: {cause}")
        return []

    def plan_all(self, found: Sequence[Found], planning: Planning) -> list[Source]:
        logs = _logs(found)

        def describe(log: Log) -> Any:
            try:
                return read_metadata(log.location)
            except DamageError as error:
                planning.notes.append(
                    f"{error}. The log's metadata and specs are left out; its episodes do not need them."
                )
                return None

        jobs = [(_files.shown(log.location), *shard, planning.id) for log in logs for shard in log.shards]
        # Threads help where they wait for a store or for Brotli. On tiny shards they only fight for the GIL.
        if any(_files.store_of(log.location).requests_are_slow for log in logs):
            threads = 32
        else:
            threads = _machine.usable_cores() if sum(job[2].size(STEPS) for job in jobs) > len(jobs) << 18 else 1
        described = _files.in_parallel(describe, logs, threads)
        carried = _carried([job[2] for job in jobs])
        planned = _files.in_parallel(lambda job: _plan_shard(*job, carried), jobs, threads)
        planning.notes += [note for _, note in planned if note]

        shards = (shard for shard, _ in planned)
        by_log = [[shard for _, shard in zip(log.shards, shards) if shard.num_episodes] for log in logs]
        for own, metadata in zip(by_log, described):
            if own and (size := _block_bytes(own[0])) > BLOCK_BYTES:
                own[:] = [dataclasses.replace(shard, block_bytes=size) for shard in own]
            if any(shard.shortest == 1 for shard in own):
                filler = _filler([own, *by_log], metadata)
                own[:] = [dataclasses.replace(shard, filler=filler) if shard.shortest == 1 else shard for shard in own]
        return [
            Source(
                log.location,
                own,
                final_step="filler",
                metadata=metadata,
                specs=functools.partial(_specs.example_values, metadata),
                describe=_specs.described,
            )
            for log, own, metadata in zip(logs, by_log, described)
        ]

    def verify(self, found: Sequence[Found]) -> Iterator[Verdict]:
        for log in _logs(found):
            results = _files.in_parallel(verify_shard, [files for _, files in log.shards], _machine.usable_cores())
            problems = [problem for _, own in results for problem in own]
            try:
                read_metadata(log.location)
            except DamageError as error:
                problems.append(str(error))
            yield Verdict(_files.shown(log.location), "log", sum(count for count, _ in results), problems)


def _logs(found: Sequence[Found]) -> list[Log]:
    folders = {_files.resolved(one.location): one.location for one in found if one.detail is None}
    logs = {location: Log(location, []) for location in folders.values()}
    for folder, files, _ in sorted((one for one in found if one.detail), key=lambda one: _files.shown(one.location)):
        log, is_link = _files.parent(folder), os.path.islink(folder)
        if log not in logs:
            log = folders.get(_files.resolved(log)) or (_files.parent(os.path.realpath(folder)) if is_link else log)
        name = _files.basename(os.path.realpath(folder) if is_link else folder)
        logs.setdefault(log, Log(log, [])).shards.append((name, files))
    return list(logs.values())


def _carried(shards: Sequence[ShardFiles]) -> tuple[str, ...]:
    small = [files for files in shards if _files.store_of(files.folder).requests_are_slow and files.is_small]
    for names in ((STEPS, EPISODES, METADATA), (EPISODES, METADATA), (EPISODES,)):
        if sum(files.size(name) for files in small for name in names) <= _CARRIED_BYTES:
            return names
    return ()


def _plan_shard(
    log: str, name: str, files: ShardFiles, plan_id: str, carried: tuple[str, ...]
) -> tuple[Shard, str | None]:
    whole = files.fetched() if files.is_small else files
    index, size = (files.is_small and _small.read_intact_index(whole)) or _index.read_index(whole), files.size(STEPS)
    digest = _stamps.digest(files.location(STEPS), size, whole.contents[0])
    if _files.store_of(files.folder).requests_are_slow:
        kept = (
            c if name in carried and len(c) <= _CARRIED_FILE_BYTES else b"" for name, c in zip(FILES, whole.contents)
        )
        files = files._replace(contents=tuple(kept))
    _cache.indexes.put((plan_id, files.folder), index, index.nbytes)
    lengths, steps = (index.bounds[1:] - index.bounds[:-1]).tolist(), int(index.bounds[-1])
    step_bytes = max(1, index.step_bytes, files.size(STEPS) // max(steps, 1))
    shard = Shard(
        location=files.folder,
        stamps=(Stamp(files.location(STEPS), size, files.modified, digest),) if files.has(STEPS) else (),
        num_episodes=len(lengths),
        num_steps=steps,
        stored_bytes=sum(size or 0 for size in files.sizes),
        decoded_bytes=steps * step_bytes,
        files=files,
        name=name,
        log=log,
        source=log,
        plan_id=plan_id,
        shortest=min(lengths, default=steps),
        longest=max(lengths, default=0),
        step_bytes=step_bytes,
        indexed=index.settled if index.faults else None,
        metadata_in_steps=index.metadata_in_steps,
    )
    note = f"{_files.shown(files.folder)}: {'; '.join(index.faults)}." if index.faults else None
    return shard, Loss(note) if index.is_lossy else note


def _block_bytes(shard: Shard) -> int:
    """A block costs as much for each field as many kilobytes do, so steps with many fields get larger blocks."""
    if shard.step_bytes > _WIDE_STEP_BYTES:
        with contextlib.suppress(DamageError):  # Reading will say so, or skip it.
            fields = sum(1 for _ in _tree.leaves(ShardReader(shard, 1, 0, ReadOptions(), False).step(0)))
            return min(fields * _BLOCK_BYTES_PER_FIELD, _LARGEST_BLOCK_BYTES)
    return BLOCK_BYTES


def _filler(logs: Sequence[Sequence[Shard]], metadata: Any) -> dict[str, Tree]:
    """The final row for episodes of one step, which have no action or reward to take a type from.

    It follows the first longer episode, and the specs only if there is none, because specs are often wrong.
    """
    values = [_specs.example_value(_specs.encoded_spec(metadata, name)) for name in ACTION_FIELDS]
    for shard in (shard for shards in logs for shard in shards if shard.longest > 1):
        bounds = shard.index().bounds
        episode = int(np.argmax(np.diff(bounds) > 1))
        try:
            step = ShardReader(shard, episode + 1, 0, ReadOptions(), True).step(int(bounds[episode]) + 1)
        except DamageError:
            continue
        match step:
            case ((_, reward, discount, *_), action, *_):
                values = [action, reward, discount]
                break
    return {name: _columns.from_values([_columns.zero_like(value)]) for name, value in zip(ACTION_FIELDS, values)}
