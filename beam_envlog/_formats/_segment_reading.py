"""Reads the episodes of any segment: a few megabytes at a time, lazily, and around those that are damaged."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from beam_envlog._formats._abilities import (
    KeepsState,
    KnowsSizes,
    Lister,
    LogShard,
    MakesBlocks,
    RandomAccess,
    RunReader,
    even_sizes,
    plain_lister,
)
from beam_envlog._formats._segment import (
    WITH_THE_STEPS,
    Damaged,
    Empty,
    EpisodesDamageError,
    Item,
    ReadOptions,
    Segment,
    damage,
)
from beam_envlog._model import _columns, _facts, _tree
from beam_envlog._model._block import Block, group_by_size, stacked
from beam_envlog._model._columns import Array
from beam_envlog._model._tree import Tree
from beam_envlog._system import _files, _meter, _stored_paths
from beam_envlog.errors import _SKIP_ADVICE, DamageError

_SPARSE = 16  # Where fewer than one episode in this many is wanted, each is decoded alone.


def read_episodes(
    segment: Segment, start: int, stop: int, first_index: int, options: ReadOptions, cached: bool = False
) -> Iterator[Item]:
    """Yields episodes `start` to `stop`, with indices such that the segment's first is `first_index`.

    `cached` asks to share what is decoded with later reads, for random access.
    """
    if isinstance(segment, MakesBlocks):
        group, sizes = segment.grouper(start, stop, first_index, options, cached)
    else:
        group, sizes = _grouper(segment, start, stop, first_index, options, cached)
    check = functools.partial(_check_pictures, segment.location) if options.checks_pictures else Block.load
    for low, high in group_by_size(sizes, segment.block_bytes, start):
        if options.skip_damaged:
            yield from _salvage(group, check, low, high, first_index, segment.episode_id)
        else:
            yield from group(low, high)


def read_rows(
    segment: Segment, number: int, start: int, stop: int, first_index: int, options: ReadOptions
) -> Tree | None:
    """The columns of the rows `start` to `stop` of one episode, or None if that takes the whole episode."""
    if isinstance(segment, LogShard):
        return segment.read_rows(number, start, stop, first_index, options)
    if not isinstance(segment, RandomAccess):
        return None
    with _blaming(first_index, number, number + 1), _meter.timing("decoding"):
        return segment.decode_rows(number, start, stop, options)


def loader(decode: Callable[[int, int], Block], start: int, stop: int) -> Callable[[Array], Block]:
    """For `Block.lazy`, from a function that decodes a run of the episodes `start` to `stop`."""

    def load(slots: Array) -> Block:
        low, high = int(slots.min()), int(slots.max()) + 1
        with _meter.timing("decoding"):
            if len(slots) < high - low and (len(slots) * _SPARSE < high - low or stop - start < 4 * _SPARSE):
                return stacked([decode(start + slot, start + slot + 1) for slot in slots.tolist()])
            return decode(start + low, start + high).take(slots - low)

    return load


def _grouper(
    segment: Segment, start: int, stop: int, first_index: int, options: ReadOptions, cached: bool
) -> tuple[RunReader, Array]:
    sizes: Array = np.zeros(stop - start)
    if stop - start > 1:  # A segment may have to read its index to know them.
        sizes = (segment.sizes_as_read(options) if isinstance(segment, KnowsSizes) else even_sizes(segment))[start:stop]
    if isinstance(segment, KeepsState):
        lister, sizes = segment.lister(options, cached), np.maximum(sizes, segment.least_episode_bytes)
    else:
        lister = plain_lister(segment, options)
    return functools.partial(_group, segment, lister, first_index), sizes


def _group(segment: Segment, lister: Lister, first_index: int, start: int, stop: int) -> Iterator[Block | Empty]:
    with _blaming(first_index, start, stop), _meter.timing("decoding"):
        listing = lister(start, stop)
    facts = _with_usual_facts(segment, listing.facts, first_index, start, stop)

    def decode(low: int, high: int) -> Block:
        with _blaming(first_index, low, high):
            return listing.decode(low, high)

    has_steps = facts["num_steps"] > 0
    edges = [0, *(np.flatnonzero(np.diff(has_steps)) + 1).tolist(), stop - start]
    for low, high in itertools.pairwise(edges):
        own = {name: values[low:high] for name, values in facts.items()}
        if has_steps[low]:
            yield Block.lazy(own, listing.legend or segment.legend, loader(decode, start + low, start + high))
        else:
            yield from map(Empty, own["index"].tolist(), own["id"])


def _with_usual_facts(
    segment: Segment, known: Mapping[str, Any], first_index: int, start: int, stop: int
) -> _facts.Facts:
    given = {"source": segment.source_name, **known, "split": segment.split}
    if not segment.keeps_indices:
        given["index"] = given["origin"] = np.arange(start, stop) + first_index
        if isinstance(given["source"], np.ndarray):  # An episode that was made in Python has none.
            dataset = segment.source_name
            given["source"] = _facts.mapped(
                given["source"], lambda own: _stored_paths.restored(own, dataset) or dataset
            )
    if "id" not in given:
        given["id"] = list(map(segment.episode_id, range(start, stop)))
    facts = _facts.new_facts(stop - start, **given)
    return {name: values for name, values in facts.items() if given.get(name) is not WITH_THE_STEPS}


@contextlib.contextmanager
def _blaming(first_index: int, start: int, stop: int) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        first, last = (error.first, error.last) if isinstance(error, EpisodesDamageError) else (start, stop - 1)
        raise damage(str(error).rstrip("."), first_index + first, first_index + last) from None


def _salvage(
    read: RunReader,
    check: Callable[[Block], object],
    start: int,
    stop: int,
    first_index: int,
    id_of: Callable[[int], str],
) -> Iterator[Item]:
    """Decodes a group of episodes at once, and halves it until the damaged ones stand alone."""
    kept: list[Block | Empty] | None = []
    try:
        for item in read(start, stop):
            if isinstance(item, Block):
                check(item)
            if kept and stop - start == 1:  # The pieces of one episode are too large to keep together.
                kept = None
            if kept is not None:
                kept.append(item)
    except DamageError as error:
        if stop - start == 1:
            yield Damaged(first_index + start, id_of(start), str(error).removesuffix(_SKIP_ADVICE).strip())
        else:
            yield from _salvage(read, check, start, (start + stop) // 2, first_index, id_of)
            yield from _salvage(read, check, (start + stop) // 2, stop, first_index, id_of)
    else:
        yield from read(start, stop) if kept is None else kept


def _check_pictures(location: str, block: Block) -> None:
    try:
        for _, column in _tree.leaves(tuple(block.trees)):
            for image in column if _columns.is_encoded(column) else ():
                if image is not None:
                    image.check()
    except DamageError as error:
        if str(error).endswith(_SKIP_ADVICE):  # A video names its own file.
            raise
        raise DamageError(f"{_files.shown(location)}: {error}") from None
