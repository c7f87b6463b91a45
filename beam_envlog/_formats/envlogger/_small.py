"""Plans a small shard in which all is as the writer left it, with few calls, as a log can have many thousands."""

import itertools

import numpy as np

from beam_envlog._formats.envlogger._index import (
    EPISODES,
    FIRST,
    LAST,
    METADATA,
    OFFSETS,
    STEPS,
    ShardFiles,
    ShardIndex,
    early_metadata,
    usual_step_bytes,
)
from beam_envlog._formats.envlogger._records import Anchors
from beam_envlog._formats.envlogger._values import decode_index, decode_record, decode_step_types
from beam_envlog._formats.envlogger.riegeli._file import ChunkError, Records, RiegeliFile
from beam_envlog._model._columns import Array
from beam_envlog._system import _files
from beam_envlog.errors import _MalformedError

_NO_ANCHORS = Anchors(*np.zeros((2, 0), np.int64))


class _DoubtError(Exception):
    """The thorough way must look at this shard."""


def read_intact_index(files: ShardFiles) -> ShardIndex | None:
    """What `read_index` gives for a shard without faults, or None. The files have been fetched."""
    try:
        return _read(files) if None not in files.sizes else None
    except (_DoubtError, ChunkError, _MalformedError):
        return None


def _expect(condition: object) -> None:
    if not condition:
        raise _DoubtError


def _chunks(file: RiegeliFile) -> tuple[list[int], list[int]]:
    """Where each starts, and the number of its first record, and then of all."""
    starts, counts, end = file.scan(0)
    _expect(end == file.size)
    return starts, list(itertools.accumulate(counts, initial=0))


def _records(file: RiegeliFile, position: int) -> Records:
    records, end = file.run(position)
    _expect(end == file.size)
    return records


def _table(files: ShardFiles, name: str, width: int) -> Array:
    _expect(files.size(name))
    return decode_index(*_records(files.open(name), 0), width)


def _positions(starts: list[int], numbers: list[int]) -> list[int]:
    return [start + n for start, low, high in zip(starts, numbers, numbers[1:]) for n in range(high - low)]


def _read(files: ShardFiles) -> ShardIndex:
    _expect(files.size(STEPS))
    steps, table = files.open(STEPS), _table(files, EPISODES, 2).tolist()
    (starts, numbers), firsts, listed = _chunks(steps), table[::2], [place for place in table[1::2] if place >= 0]
    bounds = [*firsts, numbers[-1]]
    _expect(firsts and firsts[0] == 0 and all(low < high for low, high in itertools.pairwise(bounds)))

    chunk = sum(number <= firsts[-1] for number in numbers) - 1
    tail = _records(steps, starts[chunk])
    types = decode_step_types(*tail)[firsts[-1] - numbers[chunk] :]
    _expect(FIRST not in types[1:])
    # On a store, the offsets are not worth a request if the steps end where an episode does.
    if types[-1] != LAST or not _files.store_of(files.folder).requests_are_slow:
        _expect(_table(files, OFFSETS, 1).tolist() == _positions(starts, numbers))

    metadata, places = _NO_ANCHORS, [-1] * len(firsts)
    if files.has_metadata:
        own_starts, own_numbers = _chunks(files.open(METADATA))
        _expect(listed == _positions(own_starts, own_numbers))
        metadata, counter = Anchors(np.array(own_starts), np.array(own_numbers[:-1])), itertools.count()
        places = [next(counter) if place >= 0 else -1 for place in table[1::2]]
    else:
        _expect(not listed and early_metadata(decode_record(*tail, firsts[-1] - numbers[chunk])) is None)
    anchors, step_bytes = Anchors(np.array(starts), np.array(numbers[:-1])), -(-len(tail.data) // tail.size)
    if len(starts) > 1:
        step_bytes = max(step_bytes, usual_step_bytes(files, anchors))
    return ShardIndex(np.array(bounds), anchors, np.array(places), metadata, [], step_bytes, False, len(firsts) - 1)
