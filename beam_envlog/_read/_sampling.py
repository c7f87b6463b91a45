"""Training batches through a shuffle buffer.

Episodes are decoded in small units, in random order. A unit gives up its shuffled sequences evenly while the next
`buffer_bytes` are read, and is then dropped. So the buffer mixes all that it holds, and starts giving at once.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._segment import BLOCK_BYTES, ReadOptions
from beam_envlog._model import _columns, _tree, _types
from beam_envlog._model._batch import Batch, Gatherer, merge
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode
from beam_envlog._read._plan import EpisodeRange, Plan
from beam_envlog.errors import UsageError

_LEAST_UNITS = 64  # so that even a small log is mixed, and its first batch comes early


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

    def __post_init__(self) -> None:
        for name in ("batch_size", "sequence_length", "epochs", "stride", "buffer_bytes", "threads"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"{name} must be 1 or more, not {value}.")
        if not 0 <= self.share[0] < self.share[1]:
            raise UsageError(f"share is (rank, count) with 0 <= rank < count, not {self.share}.")


class _Unit:
    """Some decoded episodes, and the rows at which their sequences start."""

    def __init__(self, batch: Batch, settings: Settings) -> None:
        self.type, self.tree = batch.type, _tree.map_leaves(_columns.decoded, _tree.pruned(batch.columns))
        if any(leaf.kind == "image" for _, leaf in _types.leaf_types(self.type)):
            self.type = _columns.type_of(self.tree)
        self.columns = [_tree.get(self.tree, path) for path, _ in _types.leaf_types(self.type)]
        counts = np.maximum(0, (batch.lengths - settings.sequence_length) // settings.stride + 1)
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        self.starts: Array = np.repeat(batch.bounds[:-1], counts) + within * settings.stride
        self.nbytes = _columns.size_in_bytes(self.tree) + 2 * self.starts.nbytes


@dataclass
class _Draining:
    unit: _Unit
    starts: Array
    admitted: int  # bytes read before it
    given: int = 0


def sample(plan: Plan, options: ReadOptions, indices: range, settings: Settings) -> Iterator[dict[Any, Any]]:
    ranges, total = _divide(plan, indices, settings)
    rng = np.random.default_rng(None if settings.seed is None else [settings.seed, settings.share[0]])
    load = functools.partial(_load, options, settings)
    return _batches(_mix(_units(ranges, load, settings, rng), min(total, settings.buffer_bytes), rng), settings)


def _divide(plan: Plan, indices: range, settings: Settings) -> tuple[list[EpisodeRange], int]:
    rank, count = settings.share
    if len(indices) < count:
        raise UsageError(f"There are {len(indices)} episodes to sample from, and at least {count} are needed.")
    total = plan.decoded_bytes(min(indices[0], indices[-1]), max(indices[0], indices[-1]) + 1) // abs(indices.step)
    if indices.step != 1:
        return [plan.range(index, index + 1) for index in indices[rank::count]], max(1, total // count)
    # The shares must not depend on settings that may differ between learners.
    shares = plan.split(indices.start, indices.stop, count)
    own = indices[len(indices) * rank // count : len(indices) * (rank + 1) // count]
    start, stop = shares[rank][:2] if len(shares) == count else (own.start, own.stop)
    total = max(1, plan.decoded_bytes(start, stop))
    units = max(_LEAST_UNITS, total // max(1, min(BLOCK_BYTES, settings.buffer_bytes // 16)))
    return plan.split(start, stop, min(units, stop - start)), total


def _load(options: ReadOptions, settings: Settings, episodes: EpisodeRange) -> _Unit | None:
    gatherer = Gatherer()
    for episode in episodes.read(options, object()):
        if isinstance(episode, Episode) and episode.num_steps >= settings.sequence_length:
            gatherer.add(episode)
    batches = gatherer.take()
    return _Unit(merge(batches), settings) if batches else None


def _units(
    ranges: list[EpisodeRange], load: Callable[[EpisodeRange], _Unit | None], settings: Settings, rng: Any
) -> Iterator[_Unit]:
    order = rng.spawn(1)[0]  # how far the threads run ahead must not change what the mixing draws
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


def _mix(units: Iterator[_Unit], capacity: int, rng: Any) -> Iterator[tuple[_Unit, int]]:
    held: deque[_Draining] = deque()

    def release(now: int) -> Iterator[tuple[_Unit, int]]:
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


def _batches(sequences: Iterator[tuple[_Unit, int]], settings: Settings) -> Iterator[dict[Any, Any]]:
    length = settings.sequence_length
    common: _types.Type | None = None
    fitting: dict[int, bool] = {}  # by the id of a type, which `known` keeps alive
    known: dict[_types.Type, _types.Type] = {}
    while chosen := list(itertools.islice(sequences, settings.batch_size)):
        for unit, _ in chosen:
            if id(unit.type) not in fitting:
                unit.type = known.setdefault(unit.type, unit.type)
                common = _types.union(common or unit.type, unit.type)
                fitting = {id(type_): _types.to_json(type_) == _types.to_json(common) for type_ in known}
        assert common is not None
        rows = [
            [column[start : start + length] for column in unit.columns]
            if fitting[id(unit.type)]
            else _widened(unit, slice(start, start + length), common)
            for unit, start in chosen
        ]
        yield _stacked(rows, common)


def _stacked(rows: list[list[Array]], type_: _types.Type) -> Any:
    columns = (np.concatenate(parts).reshape(len(rows), *parts[0].shape) for parts in zip(*rows))
    return _types.build_tree(type_, lambda path, leaf: next(columns))


def _widened(unit: _Unit, rows: slice, common: _types.Type) -> list[Array]:
    part = _tree.map_leaves(lambda column: column[rows], unit.tree)
    return [column for _, column in _tree.leaves(_columns.conform(part, unit.type, common, rows.stop - rows.start))]
