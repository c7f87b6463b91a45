"""Reads a shard's index, and completes it from the steps where the writer was killed or a file is broken."""

import contextlib
import functools
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats.envlogger._records import Anchors, RecordReader, UnreadableError
from beam_envlog._formats.envlogger._steps import StepColumns
from beam_envlog._formats.envlogger._values import decode_index
from beam_envlog._formats.envlogger.riegeli._file import ChunkError, RiegeliFile
from beam_envlog._model._columns import Array
from beam_envlog._system import _files
from beam_envlog.errors import _MalformedError

STEPS, OFFSETS, EPISODES, METADATA = FILES = (
    "steps.riegeli",
    "step_offsets.riegeli",
    "episode_index.riegeli",
    "episode_metadata.riegeli",
)
FIRST, LAST, UNKNOWN = 0, 2, -1
_SAMPLED_CHUNKS = 5
_SMALL_BYTES = 1 << 20  # A shard of up to this size is fetched whole.
_EMPTY_FILE_SIZE = 64  # An empty file has only its signature chunk.


class ShardFiles(NamedTuple):
    """A shard's folder with the size that each of `FILES` had when it was listed, or None if it was absent."""

    folder: str
    sizes: tuple[int | None, ...]
    modified: float = 0  # This is the time of the file of steps.
    contents: tuple[bytes, ...] = (b"",) * len(FILES)  # Only files that have been fetched have any content here.

    def size(self, name: str) -> int:
        return self.sizes[FILES.index(name)] or 0

    def has(self, name: str) -> bool:
        return self.sizes[FILES.index(name)] is not None

    def location(self, name: str) -> str:
        return _files.child(self.folder, name)

    def open(self, name: str) -> RiegeliFile:
        return RiegeliFile(self.window(name))

    def window(self, name: str, expected_end: int | None = None) -> _files.Window:
        return _files.Window(self.location(name), self.size(name), expected_end, self.contents[FILES.index(name)])

    @property
    def has_metadata(self) -> bool:
        return self.size(METADATA) > _EMPTY_FILE_SIZE

    @property
    def is_small(self) -> bool:
        return sum(filter(None, self.sizes)) <= _SMALL_BYTES

    def fetched(self) -> "ShardFiles":
        """With the files in memory, so that each is asked for only once. Small shards rarely need their offsets."""
        contents = (
            _files.read(self.location(name), 0, size or 0) if not known and self._is_due(name, size or 0) else known
            for name, known, size in zip(FILES, self.contents, self.sizes)
        )
        return self._replace(contents=tuple(contents))

    @staticmethod
    def _is_due(name: str, size: int) -> bool:
        return name != OFFSETS and size > (_EMPTY_FILE_SIZE if name == METADATA else 0)


@dataclass
class ShardIndex:
    bounds: Array  # It has the first step of each episode, then the number of steps.
    steps: Anchors
    metadata_numbers: Array  # It has each episode's record in the metadata file, or -1.
    metadata: Anchors
    faults: list[str] = field(default_factory=list)  # Each completes the sentence "<shard>: ...".
    step_bytes: int = 0
    metadata_in_steps: bool = False
    settled: int = 0  # A writer that is still running can no longer change this many episodes.
    is_lossy: bool = (
        False  # The faults have cost steps or metadata, and a writer that was killed does not explain them.
    )

    @functools.cached_property
    def metadata_count(self) -> int:
        return int(self.metadata_numbers.max(initial=-1)) + 1

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.bounds, self.metadata_numbers, *self.steps, *self.metadata))


def read_trusted_index(files: ShardFiles) -> ShardIndex:
    """Reads the index of a shard in which `read_index` has found no fault."""
    episodes = read_table(files, EPISODES, [])
    anchors, count = None, 0
    if files.is_small or files.size(STEPS) < 8 * files.size(OFFSETS):  # The chunk headers are quicker than the offsets.
        anchors, count, damaged = _extend(files.open(STEPS), Anchors.from_record_positions(episodes[:0, 0]), 0)
        anchors = None if damaged else anchors
    if anchors is None:
        offsets = read_table(files, OFFSETS, [])
        anchors, count = Anchors.from_record_positions(offsets), len(offsets)
    positions = episodes[:, 1]
    numbers = np.where(positions >= 0, np.cumsum(positions >= 0) - 1, -1)
    metadata = Anchors.from_record_positions(positions[positions >= 0])
    return ShardIndex(np.append(episodes[:, 0], count), anchors, numbers, metadata)


def read_index(files: ShardFiles) -> ShardIndex:
    """Reads the index and holds it against the end of the steps.

    The index files never show that a writer was killed. Only a FIRST step after the last indexed one does.
    """
    faults: list[str] = []
    episodes = read_table(files, EPISODES, faults)
    is_index_broken = bool(faults) and not _is_cut_off(files, EPISODES)
    offsets = read_table(files, OFFSETS, faults)
    anchors, count = Anchors.from_record_positions(offsets), len(offsets)
    if files.has(STEPS):
        anchors, count, _ = _extend(files.open(STEPS), anchors, count)
    starts = episodes[episodes[:, 0] < count, 0]
    lost = count < len(offsets) or len(starts) < len(episodes)
    if lost:
        faults.append(
            f"{STEPS} ends after {count:,} steps, before the index does. The rest, with "
            f"{len(episodes) - len(starts):,} whole episodes, is not on disk"
        )

    tail_start = int(starts[-1]) if len(starts) else 0
    reader = RecordReader(functools.partial(files.window, STEPS), anchors, count, count)
    in_steps = count > 0 and not files.has_metadata and _has_early_metadata(reader, tail_start)
    types, step_bytes = step_types(reader, tail_start, count)
    step_bytes = max(step_bytes, usual_step_bytes(files, anchors))
    opens = types == FIRST
    opens[1:] |= (types[1:] == UNKNOWN) & (types[:-1] == LAST)
    opens[:1] = not len(starts)
    found = tail_start + np.flatnonzero(opens)
    only_a_fragment = not count and files.size(STEPS) > _EMPTY_FILE_SIZE
    if (len(found) or count > len(offsets) or only_a_fragment) and not faults:
        faults.append("the writer was killed or is still running")
    if len(found):
        faults.append(f"episodes that the index lacks were recovered from the steps ({len(found):,})")

    unfinished = bool(count > len(offsets) or (len(types) and types[-1] != LAST))
    numbers, metadata, stored_metadata = _place_metadata(
        files, episodes[:, 1], len(found), unfinished and not lost, faults
    )
    has_lost_metadata = stored_metadata < np.count_nonzero(episodes[:, 1] >= 0)
    numbers = np.concatenate([numbers[: len(starts)], numbers[len(episodes) :]])
    bounds = np.concatenate([starts, found, [count]]).astype(np.int64)
    if bounds[0] > 0:
        faults.append(f"{bounds[0]:,} steps come before the first indexed episode and form an episode of their own")
        bounds, numbers = np.insert(bounds, 0, 0), np.insert(numbers, 0, -1)
    faults = faults if count or lost or only_a_fragment else []
    # The last indexed episode may still lack steps, and metadata is flushed on its own.
    settled = max(0, len(starts) - (not len(found)))
    waiting = np.flatnonzero((episodes[:settled, 1] >= 0) & (numbers[:settled] < 0))
    settled = int(waiting.min(initial=settled))
    # A writer lists only what it has stored. Where the index is cut off too, its machine has stopped.
    is_lossy = bool(lost or has_lost_metadata) and not any(_is_cut_off(files, name) for name in (OFFSETS, EPISODES))
    is_lossy |= is_index_broken and int(numbers.max(initial=-1)) + 1 < stored_metadata
    return ShardIndex(bounds, anchors, numbers, metadata, faults, step_bytes, in_steps, settled, is_lossy)


def _is_cut_off(files: ShardFiles, name: str) -> bool:
    with contextlib.suppress(ChunkError):
        return files.has(name) and files.open(name).end_of_chunks() < files.size(name)
    return False


def read_table(files: ShardFiles, name: str, faults: list[str]) -> Array:
    """The rows of an index file, up to the first that cannot be trusted."""
    row_shape = (2,) if name == EPISODES else ()
    parts = [np.zeros((0, *row_shape), np.int64)]
    if not files.has(name):
        faults.append(f"{name} is missing, so it was rebuilt in memory")
        return parts[0]
    try:
        for records in files.open(name).pieces():
            parts.append(decode_index(*records, 2).reshape(-1, 2) if row_shape else decode_index(*records, 1))
    except (ChunkError, _MalformedError) as error:
        faults.append(f"{name} is damaged ({error}), so it was rebuilt in memory")
    table = np.concatenate(parts)
    columns = [table[:, 0], table[table[:, 1] >= 0, 1]] if row_shape else [table]
    if any(len(column) and (column[0] < 0 or (column[1:] <= column[:-1]).any()) for column in columns):
        faults.append(f"{name} is out of order, so it was rebuilt in memory")
        return parts[0]
    return table


def _extend(file: RiegeliFile, anchors: Anchors, listed: int) -> tuple[Anchors, int, bool]:
    """Walks the chunk headers from the last anchor on disk to the end of the file.

    Returns all anchors, the number of whole records, and whether a header was damaged.
    """
    kept = int(anchors.positions.searchsorted(file.size))
    position, number = (int(anchors.positions[kept - 1]), int(anchors.numbers[kept - 1])) if kept else (0, 0)
    listed = int(anchors.numbers[kept]) if kept < len(anchors.numbers) else listed
    kept = max(kept - 1, 0)
    positions: list[int] = []
    numbers: list[int] = []
    damaged = False
    while position < file.size:
        starts, counts, position = file.scan(position)
        positions += starts
        numbers += itertools.accumulate(counts, initial=number)
        number = numbers.pop()
        try:
            if not (header := file.header(position)):
                break
            end, records = header.end, header.records
        except ChunkError:
            end, damaged = file.next_chunk_after(position), True
            # Where the offsets do not tell how many records are lost, one stands for them all.
            records = 0 if position == 0 and end == _EMPTY_FILE_SIZE else max(1, min(listed - number, end - position))
        if records:
            positions.append(position)
            numbers.append(number)
        position, number = end, number + records
    joined = (np.append(old[:kept], new).astype(np.int64) for old, new in zip(anchors, (positions, numbers)))
    return Anchors(*joined), number, damaged


def step_types(reader: RecordReader, start: int, stop: int) -> tuple[Array, int]:
    """The types of these steps, UNKNOWN where they cannot be read, and the mean size of a step."""
    types = [np.zeros(0, np.int8)]
    size = counted = 0
    while start < stop:
        try:
            chunk = reader.chunk_of(start)
            end = min(stop, chunk.stop)
            columns = StepColumns(end - start, 0, lambda path: path in ((), (0,), (0, 0)))
            try:
                columns.add(chunk.records.data, chunk.records.bounds, start - chunk.first, end - chunk.first)
                found = columns.finish()
            except _MalformedError as error:
                raise reader.unreadable(chunk, error) from None
            types.append(collect_step_types(found, end - start))
            size, counted = size + int(chunk.records.bounds[-1]), counted + chunk.stop - chunk.first
        except UnreadableError as error:
            end = min(stop, max(error.stop, start + 1))
            types.append(np.full(end - start, UNKNOWN, np.int8))
        start = end
    return np.concatenate(types), -(-size // max(counted, 1))


def usual_step_bytes(files: ShardFiles, anchors: Anchors) -> int:
    """From a few chunks all over the file, as its last episode may be lighter than the rest."""
    sizes = []
    for position in anchors.positions[:-1][:: len(anchors.positions) // _SAMPLED_CHUNKS + 1].tolist():
        with contextlib.suppress(ChunkError):
            header = RiegeliFile(files.window(STEPS, position + 256)).header(position)
            sizes += [header.decoded_size // header.records] if header and header.records else []
    return sorted(sizes)[len(sizes) // 2] if sizes else 0


def collect_step_types(columns: list[tuple[Any, ...]], rows: int) -> Array:
    types = np.full(rows, UNKNOWN, np.int8)
    for path, form, places, values, shapes in columns:
        if path == (0, 0) and form == "array" and shapes is None and values.dtype.kind in "iu" and values.ndim == 1:
            types[places if len(places) < rows else slice(None)] = np.where(
                (values >= FIRST) & (values <= LAST), values, np.int8(UNKNOWN)
            )
    return types


def _place_metadata(
    files: ShardFiles, positions: Array, recovered: int, last_is_open: bool, faults: list[str]
) -> tuple[Array, Anchors, int]:
    """The record numbers of the indexed episodes and then the recovered ones, the anchors, and the count of records."""
    has_record = positions >= 0
    anchors, listed = Anchors.from_record_positions(positions[has_record]), int(has_record.sum())
    count = 0
    if files.has_metadata:
        anchors, count, _ = _extend(files.open(METADATA), anchors, listed)
    numbers = np.where(has_record, np.cumsum(has_record) - 1, -1)
    if count < listed:
        faults.append(f"the metadata of {listed - count:,} episodes is not on disk and reads as None")
        numbers[numbers >= count] = -1
    # A record does not say whose it is, so spare ones are used only if every closed episode must have one.
    spare = max(0, count - listed)
    if spare and spare not in (recovered, recovered - last_is_open):
        faults.append(f"{spare:,} records of episode metadata cannot be matched to episodes without the index")
        spare = 0
    extra = itertools.chain(range(listed, listed + spare), itertools.repeat(-1))
    return np.append(numbers, np.fromiter(extra, np.int64, recovered)), anchors, count


def _has_early_metadata(reader: RecordReader, step: int) -> bool:
    try:
        return early_metadata(reader.value(step)) is not None
    except UnreadableError:
        return False


def early_metadata(first_step: Any) -> Any:
    """The earliest logs keep an episode's metadata in its first step."""
    match first_step:
        case (_, _, {"episode_metadata": metadata}):
            return metadata
    return None
