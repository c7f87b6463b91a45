"""A range of episodes: all that a worker needs to read them, and its division into smaller ones."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from beam_envlog._formats import _keying, _segment_reading
from beam_envlog._formats._abilities import Locator, LogShard, NumbersEpisodes, RandomAccess, episode_bytes, may_grow
from beam_envlog._formats._segment import Item, ReadOptions, Segment
from beam_envlog._model import _columns, _facts, _naming, _rows, _tree
from beam_envlog._model._block import BLOCK_BYTES, Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import FLAGS, Legend
from beam_envlog._model._tree import Tree
from beam_envlog._system import _files
from beam_envlog.errors import DamageError

_MOST_SPANS = 5000  # This keeps each range a small element.
_MOST_BUNDLED = 512


class Span(NamedTuple):
    """The episodes `start` to `stop` of one segment, whose episode 0 has the index `first_index`."""

    segment: Segment
    first_index: int
    start: int
    stop: int

    @property
    def indices(self) -> range:
        return range(self.first_index + self.start, self.first_index + self.stop)

    def episode_bytes(self) -> Array:
        return episode_bytes(self.segment)[self.start : self.stop]

    @property
    def decoded_bytes(self) -> float:
        is_whole = self.stop - self.start == self.segment.num_episodes
        return self.segment.decoded_bytes if is_whole else float(self.episode_bytes().sum())

    def check(self) -> None:
        for stamp in self.segment.stamps:
            stamp.check(may_grow(self.segment))


def spans_of(segments: Iterable[Segment]) -> tuple[Span, ...]:
    """All episodes of these segments, numbered through from 0."""
    filled = [segment for segment in segments if segment.num_episodes]
    first_indices = itertools.accumulate((segment.num_episodes for segment in filled), initial=0)
    return tuple(Span(segment, first, 0, segment.num_episodes) for segment, first in zip(filled, first_indices))


@dataclass(frozen=True, eq=False)
class EpisodeRange:
    spans: tuple[Span, ...]  # They are in the order of their indices.
    meaning: Legend  # Labels are numbered, and dimensions ordered, as in this union of all sources.
    wanted: Array | None = None  # If it is given, only these sorted indices are read.

    @property
    def start(self) -> int:
        return self.spans[0].indices.start if self.spans else 0

    @property
    def stop(self) -> int:
        return self.spans[-1].indices.stop if self.spans else 0

    @property
    def count(self) -> int:
        return sum(span.stop - span.start for span in self.spans) if self.wanted is None else len(self.wanted)

    @functools.cached_property
    def decoded_bytes(self) -> int:
        return round(sum(span.decoded_bytes for span in self.spans))

    def indices(self) -> Array:
        if self.wanted is not None:
            return self.wanted
        return np.concatenate(
            [np.zeros(0, np.int64), *(np.arange(s.indices.start, s.indices.stop) for s in self.spans)]
        )

    def part(self, start: int, stop: int) -> "EpisodeRange":
        low = bisect.bisect_right(self.spans, start, key=lambda span: span.indices.stop)
        high = bisect.bisect_left(self.spans, stop, key=lambda span: span.indices.start)
        spans = list(self.spans[low:high])
        if spans:  # Only the first and the last can be cut.
            spans[0] = spans[0]._replace(start=max(spans[0].start, start - spans[0].first_index))
            spans[-1] = spans[-1]._replace(stop=min(spans[-1].stop, stop - spans[-1].first_index))
        wanted = None if self.wanted is None else self.wanted[slice(*self.wanted.searchsorted([start, stop]))]
        part = EpisodeRange(tuple(spans) if start < stop else (), self.meaning)
        return part if wanted is None else part.only(wanted)

    def only(self, indices: Array) -> "EpisodeRange":
        wanted = np.unique(indices)
        spans = []
        for span in self.spans:
            if len(own := wanted[slice(*wanted.searchsorted([span.indices.start, span.indices.stop]))]):
                spans.append(
                    span._replace(start=int(own[0]) - span.first_index, stop=int(own[-1]) + 1 - span.first_index)
                )
        return EpisodeRange(tuple(spans), self.meaning, wanted)

    def by_source(self) -> dict[str, "EpisodeRange"]:
        """By the name of each log or dataset."""
        groups = itertools.groupby(self.spans, lambda span: span.segment.source or span.segment.location)
        runs = ((source, list(spans)) for source, spans in groups)
        return {_files.shown(source): self.part(own[0].indices.start, own[-1].indices.stop) for source, own in runs}

    def rates(self) -> dict[float | None, str]:
        """The rates that its episodes have, each with the name of a source that has it."""
        found: dict[float | None, str] = {}
        for segment, first_index, start, stop in self.spans:
            if segment.rates is None:
                own = segment.legend.values("fps") or [None]
            else:
                numbers = self.part(first_index + start, first_index + stop).indices() - first_index
                own = [rate or None for rate in np.unique(segment.rates[numbers]).tolist()]
            found = dict.fromkeys(own, segment.source_name) | found
        return found

    def by_listing(self) -> list["EpisodeRange"]:
        """Runs of episodes that are of one source, and to which a recipe gives the same operations."""
        groups = itertools.groupby(self.spans, lambda span: (span.segment.source_name, span.segment.listed_as))
        runs = (list(spans) for _, spans in groups)
        return [self.part(own[0].indices.start, own[-1].indices.stop) for own in runs]

    def listing_of(self, block: Block) -> frozenset[str]:
        """The `listed_as` of the segment that a block has been read from."""
        place = bisect.bisect_right(self.spans, int(block.fact("origin")[0]), key=lambda span: span.indices.stop)
        return self.spans[place].segment.listed_as

    def listed_under(self, pattern: str | None) -> "EpisodeRange":
        """The episodes that a recipe lists under this path or glob. None stands for all."""
        spans = tuple(span for span in self.spans if pattern is None or pattern in span.segment.listed_as)
        if len(spans) == len(self.spans):
            return self
        part = EpisodeRange(spans, self.meaning)
        return part if self.wanted is None else part.only(np.intersect1d(self.wanted, part.indices()))

    def split(self, count: int) -> list["EpisodeRange"]:
        """About `count` ranges of equal bytes, cut inside segments as well as between them."""
        sizes = [span.decoded_bytes for span in self.spans]
        share = max(sum(sizes), 1) / count
        cuts, done = {self.start, self.stop}, 0.0
        for number, (span, size) in enumerate(zip(self.spans, sizes)):
            shares = range(max(1, math.ceil(done / share)), min(count, math.ceil((done + size) / share)))
            targets = [number * share - done for number in shares]
            # So small a segment is not worth reading its index for.
            if (targets and size < share / 50) or number % _MOST_SPANS == 0:
                cuts.add(span.indices.start)
            if targets and size >= share / 50:
                edges = np.cumsum([0, *span.episode_bytes().tolist()])
                middles = (edges[:-1] + edges[1:]) / 2 * (size / max(edges[-1], 1))
                cuts.update((span.indices.start + middles.searchsorted(targets)).tolist())
            done += size
        return [part for edges in itertools.pairwise(sorted(cuts)) if (part := self.part(*edges)).count]

    def read(self, options: ReadOptions, cached: bool = False) -> Iterator[Item]:
        """`cached` is for random access."""
        spans: Iterable[Span] = self.spans
        if not cached and any(span.segment.requests_are_slow for span in self.spans):
            spans = _files.ahead(_fetched, spans)
        for bundle in _bundles(spans, options):
            for span in bundle:
                if not span.segment.requests_are_slow:  # Otherwise the check after reading must do.
                    span.check()
            try:
                for item in _with_parents(_items(bundle, options, cached), bundle):
                    if isinstance(item, Block):
                        yield from self._finished(item, bundle, options)
                    elif self.wanted is None or item.episode_index in self.wanted:
                        yield item
            except (DamageError, FileNotFoundError):
                _check(bundle)
                raise
            _check(bundle)

    def read_rows(self, index: int, start: int, stop: int, options: ReadOptions) -> Tree:
        """The columns of some rows that an episode has, typed by their own values. Pictures are still encoded."""
        own = self.part(index, index + 1)
        ((segment, first_index, number, _),) = own.spans
        columns = None
        if segment.legend.is_aligned_with(self.meaning):
            if not segment.requests_are_slow:
                _check(list(own.spans))
            columns = _segment_reading.read_rows(segment, number, start, stop, first_index, options)
        if columns is None:
            whole = dataclasses.replace(options, skip_damaged=False, max_episode_steps=None)
            (block,) = (item for item in own.read(whole, cached=True) if isinstance(item, Block))
            columns = _tree.sliced(block.columns, slice(start, stop))
        if options.fields is not None:
            columns = _tree.selected(columns, (*options.fields, *FLAGS))
        return _tree.pruned(_columns.as_columns(columns))

    def locators(self, indices: Array, names: tuple[str, ...]) -> list[dict[str, Locator]]:
        """For each of these sorted indices. A field whose values change on the way to `meaning` has none."""
        found: list[dict[str, Locator]] = []
        for span in self.part(int(indices[0]), int(indices[-1]) + 1).only(indices).spans:
            segment, legend = span.segment, span.segment.legend
            changed = {*legend.renumberings(self.meaning), *legend.realigned(self.meaning)}
            own = indices[slice(*indices.searchsorted([span.indices.start, span.indices.stop]))]
            numbers, unchanged = (own - span.first_index).tolist(), tuple(n for n in names if n not in changed)
            try:
                found += (
                    segment.locators(numbers, unchanged) if isinstance(segment, RandomAccess) else [{} for _ in own]
                )
            finally:
                span.check()
        return found

    def _finished(self, block: Block, bundle: list[Span], options: ReadOptions) -> Iterator[Block]:
        """Does what is the same for every format."""
        block = block.replace(range_start=self.start, number=_numbers(block.fact("origin"), bundle))
        block = block.guarded(functools.partial(_check, bundle)).with_keys(
            functools.partial(_keying.keyed, bundle, options)
        )
        blocks = [block] if self.wanted is None else block.filter(np.isin(block.fact("index"), self.wanted))
        if (rates := bundle[0].segment.rates) is not None:
            first = bundle[0].first_index
            blocks = [run for own in blocks for run in _by_rate(own, rates[own.fact("origin") - first])]
        if options.fields is not None:
            select = functools.partial(_tree.selected, names=(*options.fields, *FLAGS))
            blocks = [block.with_fields(select) for block in blocks]
        if not block.legend.is_aligned_with(self.meaning):
            blocks = [_naming.aligned(run, self.meaning) for block in blocks for run in block.runs()]
        limit = None if isinstance(bundle[0].segment, LogShard) else options.max_episode_steps
        for part in blocks:
            yield from _rows.cut_long(part, limit) if limit else [part]


def _fetched(span: Span) -> Span:
    return span._replace(segment=span.segment.fetched()) if isinstance(span.segment, LogShard) else span


def _bundles(spans: Iterable[Span], options: ReadOptions) -> Iterator[list[Span]]:
    """Puts small neighbours together, as the cost of a block hardly depends on its size."""

    def key(span: Span) -> tuple[Hashable, frozenset[str]]:
        segment = span.segment
        return segment.bundle_key(options) if isinstance(segment, LogShard) else None, segment.listed_as

    for (bundle_key, _), group in itertools.groupby(spans, key):
        bundle, size = [], 0
        for span in group:
            bundle.append(span)
            size += span.segment.decoded_bytes + span.segment.stored_bytes
            if bundle_key is None or size >= BLOCK_BYTES or len(bundle) == _MOST_BUNDLED:
                yield bundle
                bundle, size = [], 0
        if bundle:
            yield bundle


def _items(bundle: list[Span], options: ReadOptions, cached: bool) -> Iterable[Item]:
    if len(bundle) > 1 and isinstance(shard := bundle[0].segment, LogShard):
        if not options.skip_damaged:
            return [shard.read_together(bundle, options)]
        with contextlib.suppress(DamageError):
            return [shard.read_together(bundle, options).load()]
    return (
        item
        for segment, first_index, start, stop in bundle
        for item in _segment_reading.read_episodes(segment, start, stop, first_index, options, cached)
    )


def _with_parents(items: Iterable[Item], bundle: list[Span]) -> Iterable[Item]:
    """A bundle is of one source, so a stem has the same folders throughout."""
    by_stem = {stem: own for span in bundle for stem, own in (span.segment.id_parents or {}).items()}

    def named(item: Item) -> Item:
        if not isinstance(item, Block):
            return item._replace(episode_id=by_stem.get(_facts.stem_of(item.episode_id), "") + item.episode_id)
        parents = [by_stem.get(_facts.stem_of(id), "") for id in item.values("id")]
        return item.replace(id=list(map(operator.add, parents, item.values("id"))), id_parents=parents)

    return map(named, items) if by_stem else items


def _numbers(origins: Array, bundle: list[Span]) -> Array:
    """Only the shards of logs come in bundles, and they have no numbers of their own."""
    if len(bundle) == 1:
        segment, numbers = bundle[0].segment, origins - bundle[0].first_index
        if isinstance(segment, NumbersEpisodes):
            return segment.numbers_in_source(numbers)
        return np.asarray(segment.first_in_source + numbers)
    starts, shifts = np.array([(s.indices.start, s.segment.first_in_source - s.first_index) for s in bundle]).T
    return np.asarray(origins + shifts[starts.searchsorted(origins, "right") - 1])


def _check(bundle: list[Span]) -> None:
    for span in bundle:
        span.check()


def _by_rate(block: Block, rates: Array) -> Iterator[Block]:
    """Runs of the block's episodes, each with its own rate. It decodes nothing."""
    for rate, slots in itertools.groupby(range(len(block)), rates.tolist().__getitem__):
        yield block.take(list(slots)).replace(legend=block.legend.with_value("fps", rate or None))
