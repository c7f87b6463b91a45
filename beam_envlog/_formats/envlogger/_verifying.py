"""Checks every hash of a shard, and its index against its steps."""

import itertools
from collections.abc import Callable

import numpy as np

from beam_envlog._formats.envlogger._index import (
    EPISODES,
    FILES,
    FIRST,
    METADATA,
    OFFSETS,
    STEPS,
    UNKNOWN,
    ShardFiles,
    collect_step_types,
    read_table,
)
from beam_envlog._formats.envlogger._steps import StepColumns
from beam_envlog._formats.envlogger._values import decode_data
from beam_envlog._formats.envlogger.riegeli._file import ChunkError, Records
from beam_envlog._model._columns import Array
from beam_envlog._system import _files
from beam_envlog.errors import _MalformedError

_REBUILT = "Converting rebuilds the index in memory and keeps every whole step"


def verify_shard(files: ShardFiles) -> tuple[int, list[str]]:
    """Returns the number of indexed episodes, and what is wrong."""
    problems = [f"{_files.shown(files.location(name))}: missing" for name in FILES if not files.has(name)]
    types = [np.zeros(0, np.int8)]

    def decode_steps(records: Records, count: int) -> None:
        columns = StepColumns(count, len(records.data), lambda path: True)
        columns.add(records.data, records.bounds, 0, count)
        types.append(collect_step_types(columns.finish(), count))
        if (types[-1] == UNKNOWN).any():
            raise _MalformedError("holds records that are not steps")

    def decode_metadata(records: Records, count: int) -> None:
        for number in range(count):
            decode_data(records.record(number))

    decoders = {STEPS: decode_steps, METADATA: decode_metadata}
    positions = {name: _scan(files, name, decoders.get(name), problems) for name in FILES}
    faults: list[str] = []
    offsets, episodes = read_table(files, OFFSETS, faults), read_table(files, EPISODES, faults)
    if problems:  # The comparison would only repeat them.
        return len(episodes), problems

    firsts, listed = np.flatnonzero(np.concatenate(types) == FIRST), episodes[episodes[:, 1] >= 0, 1]
    if not np.array_equal(offsets, positions[STEPS]):
        faults.append(f"the {len(offsets):,} offsets do not match the {len(positions[STEPS]):,} steps on disk")
    if not np.array_equal(episodes[:, 0], firsts):
        faults.append(f"the {len(episodes):,} indexed episodes do not match the {len(firsts):,} FIRST steps on disk")
    if not np.isin(listed, positions[METADATA]).all():
        faults.append("the index points at episode metadata that is not on disk")
    advice = f"Was the writer killed? {_REBUILT}"
    return len(episodes), [f"{_files.shown(files.folder)}: {'; '.join(faults)}. {advice}"] * bool(faults)


def _scan(files: ShardFiles, name: str, decode: Callable[[Records, int], None] | None, problems: list[str]) -> Array:
    """Reads a whole file, past any damage. Returns the position of each record."""
    file, position, found = files.open(name), 0, []
    positions = [np.zeros(0, np.int64)]
    while position < file.size:
        header = None
        try:
            if not (header := file.header(position)):
                found.append(f"the chunk at byte {position} is cut short")
                break
            records = file.records(header)
            if decode:
                decode(records, header.records)
            positions.append(position + np.arange(header.records))
            padding = itertools.takewhile(header.end.__gt__, file.blocks(header.data_end))
            if any(file.interrupted_chunk(block) is None for block in padding):
                raise _MalformedError("is padded with a block header that fails its checksum")
        except ChunkError as error:
            found.append(str(error))
        except _MalformedError as error:
            found.append(str(ChunkError(position, error)))
        position = header.end if header else file.next_chunk_after(position)
    problems += [f"{_files.shown(files.location(name))}: {problem}" for problem in found]
    return np.concatenate(positions)
