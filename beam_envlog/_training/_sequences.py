"""Training batches through a shuffle buffer.

Episodes are decoded in small units, in random order. A unit gives up its shuffled sequences evenly while the next
`buffer_bytes` are read, and is then dropped. So the buffer mixes all that it holds, and starts giving at once.
"""

import dataclasses
import functools
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import Empty, ReadOptions, blocks_with_warnings
from beam_envlog._model import _columns, _rows, _tree, _types
from beam_envlog._model._block import BLOCK_BYTES, Block, all_groups, merge, spans
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._passes._results import Results
from beam_envlog.errors import DataWarning, UsageError

_MANY_EPISODES = 100  # With this many for each learner, shares of equal bytes are nearly equal in sequences too.
Sequences = Iterator[tuple["_Unit", int]]  # Each sequence is given by its unit and its first row.
BUFFER_BYTES = 1 << 30
_DRAWS = 256  # This many sequences are shared out among the sources at a time.
_LEAST_UNITS = 64  # With this many, even a small log is mixed, and its first batch comes early.
_ENOUGH_EPISODES = 16  # A buffer that holds this many mixes well enough for any size of batch.


class Share(NamedTuple):
    episodes: EpisodeRange
    parts: Mapping[int, slice] = {}  # By index, its sequences of the episodes that a neighbour has some of.
    size: int = 0  # These two count sequences. They are 0 where nothing depends on them.
    largest_size: int = 0


class Chosen(NamedTuple):
    """Some results of operations. In the blocks that it gives, each has its position for its index."""

    results: Results
    positions: Array  # These are sorted and distinct.
    origins: Array
    lengths: Array

    def _places(self, episodes: EpisodeRange) -> Array:
        low, high = self.origins.searchsorted([episodes.start, episodes.stop])
        return np.asarray(low + np.flatnonzero(np.isin(self.origins[low:high], episodes.indices())))

    def listed(self, episodes: EpisodeRange) -> Block:
        """Without their steps."""
        own = self._places(episodes)
        facts = {"index": self.positions[own], "origin": self.origins[own], "num_steps": self.lengths[own]}
        return Block(facts, None, Legend())

    def read(self, episodes: EpisodeRange) -> Iterator[Block]:
        blocks = self.results.blocks(self.positions[own]) if len(own := self._places(episodes)) else ()
        return (block.replace(index=positions) for positions, block in blocks)


def share_of(episodes: EpisodeRange, options: ReadOptions, settings: "Settings") -> Share:
    """The shares are disjoint and complete, and differ by one sequence at most."""
    (rank, count), chosen = settings.share, settings.chosen
    if not episodes.count:
        raise UsageError("There are no episodes to sample from.")
    if count == 1:
        return Share(episodes)
    counting_reads_all = options.skip_damaged or any(span.segment.lists_by_reading for span in episodes.spans)
    is_large = episodes.count >= _MANY_EPISODES * count
    if (
        not (settings.epochs or chosen)
        and counting_reads_all
        and is_large
        and len(shares := episodes.split(count)) == count
    ):
        return Share(shares[rank])

    blocks = [chosen.listed(episodes)] if chosen else (own for own in episodes.read(options) if isinstance(own, Block))
    listed = [np.stack([own.fact("origin"), own.fact("index"), settings.count_sequences(own)]) for own in blocks]
    origins, indices, counts = np.concatenate([np.zeros((3, 0), np.int64), *listed], axis=1)
    if (total := int(counts.sum())) < count:
        raise UsageError(f"There are {total} sequences for {count} learners. Use a smaller sequence_length or stride.")
    low, high, ends = rank * total // count, (rank + 1) * total // count, counts.cumsum()
    first, last = ends.searchsorted([low, high - 1], "right").tolist()
    edges = np.flatnonzero(np.isin(origins, origins[[first, last]])).tolist()  # A source episode may give several.
    starts = {int(indices[own]): int(ends[own] - counts[own]) for own in edges}
    parts = {index: slice(max(low - start, 0), max(high - start, 0)) for index, start in starts.items()}
    return Share(episodes.only(origins[first : last + 1]), parts, high - low, -(-total // count))


@dataclass(frozen=True)
class Settings:
    batch_size: int
    sequence_length: int
    seed: int | None
    epochs: int | None
    stride: int
    buffer_bytes: int
    threads: int
    share: tuple[int, int]
    mask: bool = False
    pad: bool = False
    buffer_is_stated: bool = False
    num_sources: int = 1  # Each of them has a buffer of `buffer_bytes`.
    repeats: Mapping[int, int] = field(default_factory=dict)  # By index, how often to give an episode, if not once.
    chosen: Chosen | None = None  # Without it, the episodes are given as they are stored.

    def __post_init__(self) -> None:
        for name in ("batch_size", "sequence_length", "epochs", "stride", "buffer_bytes", "threads"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"{name} must be 1 or more, not {value}.")
        if not 0 <= self.share[0] < self.share[1]:
            raise UsageError(f"share is (rank, count) with 0 <= rank < count, not {self.share}.")

    def count_starts(self, block: Block) -> Array:
        """For each episode, on how many of its rows a sequence starts."""
        shortest = 1 if self.pad else self.sequence_length
        return np.asarray(np.maximum((block.lengths - shortest) // self.stride + 1, 0))

    def times(self, block: Block) -> Array:
        return np.array([self.repeats.get(index, 1) for index in block.values("index")])

    def count_sequences(self, block: Block) -> Array:
        return self.count_starts(block) * (self.times(block) if self.repeats else 1)


class _Unit:
    """Some decoded episodes, and the rows at which their sequences start."""

    def __init__(self, block: Block, settings: Settings, parts: Mapping[int, slice]) -> None:
        self.tree = _tree.map_leaves(_columns.decoded, block.compacted(waste=1.1).columns)
        if settings.mask or settings.pad:
            if "mask" in self.tree:
                raise UsageError("Batches would get the field mask, and there already is one. Read without it.")
            self.tree["mask"] = ~_rows.marks(block.filler_rows, block.num_rows)
        self.type = _columns.type_of(self.tree)
        self.columns = [_tree.get(self.tree, path) for path, _ in _types.leaf_types(self.type)]
        counts = settings.count_starts(block)
        self.starts: Array = (
            np.repeat(block.bounds[:-1], counts) + spans(np.zeros_like(counts), counts) * settings.stride
        )
        if settings.repeats:
            self.starts = np.repeat(self.starts, np.repeat(settings.times(block), counts))
        if parts and not parts.keys().isdisjoint(indices := block.values("index")):
            by_episode = np.split(self.starts, settings.count_sequences(block).cumsum()[:-1])
            self.starts = np.concatenate([own[parts.get(index, ...)] for index, own in zip(indices, by_episode)])
        self.bounds = block.bounds
        self.nbytes = _columns.size_in_bytes(self.tree) + 2 * self.starts.nbytes


@dataclass
class _Draining:
    unit: _Unit
    starts: Array
    admitted: int  # This many bytes were read before it.
    given: int = 0


def sample(
    sources: Sequence[tuple[EpisodeRange, float]], options: ReadOptions, settings: Settings
) -> Iterator[dict[Any, Any]]:
    """Each source comes with its share of the sequences."""
    rng = np.random.default_rng(None if settings.seed is None else [settings.seed, settings.share[0]])
    shares = [share_of(own, options, settings) for own, _ in sources]
    if len(shares) == 1:
        # It takes one sequence to start a batch, so that is all that a smaller share may have to add.
        before_last = (shares[0].largest_size * (settings.epochs or 0) - 1) // settings.batch_size * settings.batch_size
        return _batches(_sequences(shares[0], options, settings, rng, before_last + 1), settings)
    held = max(1, settings.buffer_bytes // len(sources))
    own = dataclasses.replace(settings, buffer_bytes=held, num_sources=len(sources))
    streams = [
        functools.partial(_sequences, share, options, rng=source_rng, least=share.largest_size * (own.epochs or 0))
        for share, source_rng in zip(shares, rng.spawn(len(shares)))
    ]
    if settings.share[1] > 1:  # Learners that take the sources in the same turns end together.
        rng = np.random.default_rng(settings.seed or 0)
    return _batches(_weighted(streams, np.array([weight for _, weight in sources]), own, rng), settings)


def _sequences(share: Share, options: ReadOptions, settings: Settings, rng: Any, least: int) -> Sequences:
    """If the epochs give fewer than `least`, the last few are given again."""
    ranges = _divide(share.episodes, settings)
    capacity = max(1, min(sum(part.decoded_bytes for part in ranges), settings.buffer_bytes))
    units = _units(ranges, functools.partial(_load, options, settings, share.parts), settings, rng)
    sequences = _mix(_checked(units, share.episodes.count, settings), capacity, rng)
    total = share.size * (settings.epochs or 0)
    return _with_repeated_end(sequences, total, least - total) if least > total > 0 else sequences


def _with_repeated_end(sequences: Sequences, total: int, repeated: int) -> Sequences:
    yield from itertools.islice(sequences, total - repeated)
    yield from 2 * list(sequences)


def _checked(units: Iterator[_Unit], num_episodes: int, settings: Settings) -> Iterator[_Unit]:
    """Checks that enough episodes like the first fit the buffer. Only decoding shows what they take."""
    for unit in itertools.islice(units, 1):
        size = unit.nbytes // (len(unit.bounds) - 1)
        wanted = min(num_episodes, -(-min(settings.batch_size, _ENOUGH_EPISODES) // settings.num_sources))
        if (held := max(1, settings.buffer_bytes // size)) < wanted:
            cause = f"an episode takes about {size / 2**20:,.1f} MiB, so the buffer holds only {held}"
            remedy = "Use `episodes.samples`, which shuffles all rows, or fewer `fields`"
            if not settings.buffer_is_stated:
                raise UsageError(f"Batches would be hardly mixed: {cause}. {remedy}, or give `buffer_bytes`.")
            message = f"Batches are hardly mixed: {cause}. {remedy}, or more `buffer_bytes`."
            warnings.warn(message, DataWarning, stacklevel=1)
        yield unit
        del unit  # The buffer decides how long it is kept.
    yield from units


def _weighted(streams: Sequence[Callable[..., Sequences]], weights: Array, settings: Settings, rng: Any) -> Sequences:
    """Sources that run out start again, until the last has been given `epochs` times."""
    running, unfinished = [stream(settings) for stream in streams], set(range(len(streams)))
    given = np.zeros(len(streams), np.int64)
    for total in itertools.count(_DRAWS, _DRAWS):
        due = (weights / weights.sum() * total).astype(np.int64)
        for number in rng.permutation(np.repeat(np.arange(len(streams)), due - given)).tolist():
            if (sequence := next(running[number], None)) is None:
                unfinished.remove(number)
                if not unfinished:
                    return
                running[number] = streams[number](dataclasses.replace(settings, epochs=None))
            yield sequence or next(running[number])
        given = due


def _divide(episodes: EpisodeRange, settings: Settings) -> list[EpisodeRange]:
    units = max(_LEAST_UNITS, episodes.decoded_bytes // max(1, min(BLOCK_BYTES, settings.buffer_bytes // 16)))
    return episodes.split(min(units, episodes.stop - episodes.start))


def _load(options: ReadOptions, settings: Settings, parts: Mapping[int, slice], episodes: EpisodeRange) -> _Unit | None:
    shortest = 1 if settings.pad else settings.sequence_length
    if settings.chosen:
        items = settings.chosen.read(episodes)
    else:
        items = blocks_with_warnings(item for item in episodes.read(options) if not isinstance(item, Empty))
    blocks = all_groups(kept.load() for block in items for kept in block.filter(block.lengths >= shortest))
    return _Unit(merge(blocks), settings, parts) if blocks else None


def _units(
    ranges: list[EpisodeRange], load: Callable[[EpisodeRange], _Unit | None], settings: Settings, rng: Any
) -> Iterator[_Unit]:
    order = rng.spawn(1)[0]  # How far the threads run ahead must not change what the mixing draws.
    kept: dict[int, _Unit | None] | None = {}
    kept_bytes = 0
    pool = ThreadPoolExecutor(settings.threads, thread_name_prefix="sample_batches")
    try:
        for epoch in range(settings.epochs) if settings.epochs else itertools.count():
            numbers = order.permutation(len(ranges)).tolist()
            if epoch and kept is not None:
                yield from (unit for number in numbers if (unit := kept[number]))
                continue
            found = False
            futures = (pool.submit(load, ranges[number]) for number in numbers)
            ahead: deque[Future[_Unit | None]] = deque(itertools.islice(futures, settings.threads))
            for number in numbers:
                unit = ahead.popleft().result()
                ahead.extend(itertools.islice(futures, 1))
                kept_bytes += unit.nbytes if unit else 0
                kept = None if kept_bytes > settings.buffer_bytes else kept
                if kept is not None:
                    kept[number] = unit
                if unit:
                    found = True
                    yield unit
            if not found:
                raise UsageError(f"No episode has {settings.sequence_length} steps. Use a smaller sequence_length.")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _mix(units: Iterator[_Unit], capacity: int, rng: Any) -> Sequences:
    held: deque[_Draining] = deque()

    def release(now: int) -> Sequences:
        owners, due = list(held), []
        for item in owners:
            stop = len(item.starts) * min(now - item.admitted, capacity) // capacity
            due.append(item.starts[item.given : stop])
            item.given = stop
        while held and now - held[0].admitted >= capacity:
            held.popleft()
        order = rng.permutation(sum(map(len, due)))
        whose = np.repeat(np.arange(len(due)), [len(starts) for starts in due])[order]
        return zip([owners[number].unit for number in whose.tolist()], np.concatenate(due)[order].tolist())

    read = step = 0
    for unit in units:
        held.append(_Draining(unit, rng.permutation(unit.starts), read))
        read, step = read + unit.nbytes, max(step, unit.nbytes)
        yield from release(read)
    while held:
        read += max(step, capacity // _LEAST_UNITS)
        yield from release(read)


def _batches(sequences: Sequences, settings: Settings) -> Iterator[dict[Any, Any]]:
    length = settings.sequence_length
    common: _types.Type | None = None
    fitting: dict[int, bool] = {}  # The keys are the ids of types, which `known` keeps alive.
    known: dict[_types.Type, _types.Type] = {}
    while chosen := list(itertools.islice(sequences, settings.batch_size)):
        for unit, _ in chosen:
            if id(unit.type) not in fitting:
                unit.type = known.setdefault(unit.type, unit.type)
                common = _types.union(common or unit.type, unit.type)
                fitting = {id(type_): _types.to_json(type_) == _types.to_json(common) for type_ in known}
        assert common is not None
        rows = []
        for unit, start in chosen:
            stop = start + length
            if settings.pad:
                stop = min(stop, int(unit.bounds[unit.bounds.searchsorted(start, "right")]))
            if fitting[id(unit.type)]:
                columns = [column[start:stop] for column in unit.columns]
            else:
                columns = _widened(unit, slice(start, stop), common)
            missing = start + length - stop
            rows.append([_columns.extended(column, missing) for column in columns] if missing else columns)
        yield _stacked(rows, common)


def _stacked(rows: list[list[Array]], type_: _types.Type) -> Any:
    columns = (np.concatenate(parts).reshape(len(rows), *parts[0].shape) for parts in zip(*rows))
    return _types.build_tree(type_, lambda path, leaf: next(columns))


def _widened(unit: _Unit, rows: slice, common: _types.Type) -> list[Array]:
    part = _tree.map_leaves(lambda column: column[rows], unit.tree)
    return [column for _, column in _tree.leaves(_columns.conform(part, unit.type, common, rows.stop - rows.start))]
