"""Makes the entries of the episodes that a pass reads. It decodes nothing for that."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np

from beam_envlog._formats._abilities import may_grow, settled_episodes
from beam_envlog._formats._range import EpisodeRange, Span
from beam_envlog._formats._segment import Damaged, Item, ReadOptions
from beam_envlog._model import _episode_keys
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._passes import _fingerprints
from beam_envlog._passes._entries import DAMAGED, EMPTY, OPEN, RICH, STORED_KEY, UNKNOWN, UNREADABLE, Entries
from beam_envlog._passes._unused import without_unused
from beam_envlog.operations._operation import Operation


class Recorder:
    """Pass each item through `watched`, and then call `finish`.

    A log is only ever added to, so its episodes get no fingerprints but for those that may still be recorded.

    Args:
        is_thorough: It also takes what is needed only to compare episodes with earlier entries.
    """

    def __init__(
        self,
        episodes: EpisodeRange,
        options: ReadOptions,
        operations: Sequence[Operation],
        is_thorough: bool = False,
        takes_pictures: bool = True,
    ) -> None:
        self._spans, self._options, self._origins = episodes.spans, options, episodes.indices()
        self._is_thorough, self._takes_pictures = is_thorough, takes_pictures
        self._entries, self._hashed_rows = Entries(len(self._origins)), np.zeros(len(self._origins), np.int64)
        # Which names were confirmed differs from run to run, and the hashed fields must not.
        confirmed = [own.replace(unconfirmed=frozenset()) if own.unconfirmed else own for own in operations]
        self._skipped = functools.cache(lambda listed_as: without_unused(options, confirmed, listed_as).unused)
        for segment, first_index, start, stop in self._spans:
            if (settled := max(start, settled_episodes(segment))) < stop:
                bounds = self._origins.searchsorted([first_index + settled, first_index + stop])
                self._entries["flags"][slice(*bounds)] = OPEN

    def _span_of(self, origin: int) -> Span:
        return self._spans[bisect.bisect_right(self._spans, origin, key=lambda span: span.indices.stop)]

    def _rows_of(self, block: Block) -> Array:
        return np.asarray(self._origins.searchsorted(block.fact("origin")))

    def watched(self, item: Item) -> Item:
        """The same item, whose episodes are entered as far as they get decoded."""
        entries = self._entries
        if not isinstance(item, Block):
            row, span = self._origins.searchsorted(item.episode_index), self._span_of(item.episode_index)
            entries["outcome"][row] = DAMAGED if isinstance(item, Damaged) else EMPTY
            entries["flags"][row] |= UNREADABLE * isinstance(item, Damaged)
            if not may_grow(span.segment):
                entries["id"][row] = span.segment.episode_id(item.episode_index - span.first_index)
            return item
        rows, segment = self._rows_of(item), self._span_of(int(item.fact("origin")[0])).segment
        if self._options.max_episode_steps:
            np.add.at(entries["length"], rows, item.lengths)
        else:
            entries["length"][rows] = item.lengths
        if not may_grow(segment):
            entries["id"][rows], entries["source"][rows] = item.plain_ids, item.fact("source")
            if not self._options.max_episode_steps:
                entries["first_step"][rows] = item.fact("first_step")
        if has_keys := item.knows("key") and type(item.fact("key")[0]) is str and all(item.values("key")):
            entries["key"][rows] = _fingerprints.key_numbers(_episode_keys.keys_of(item))
            entries["flags"][rows] |= STORED_KEY
        is_seen = np.zeros(len(item), bool)

        def see(slots: Array, block: Block) -> Block:
            block = _episode_keys.settled(block)
            entries["key"][rows[slots]] = _fingerprints.key_numbers(block.values("key"))
            is_due = ~is_seen[slots]
            is_seen[slots] = True
            if may_grow(segment) and not self._is_thorough:
                is_due &= entries["flags"][rows[slots]] & OPEN != 0
            for run in (run for part in block.filter(is_due) for run in part.runs()):
                self._hash(run, self._skipped(segment.listed_as), has_keys, may_grow(segment))
            return block

        return item.watched(see)

    def _hash(self, run: Block, skipped: Sequence[str], has_stored_keys: bool, is_log: bool) -> None:
        """The hashes of an episode's pieces add up."""
        entries, rows = self._entries, self._rows_of(run)
        np.add.at(self._hashed_rows, rows, run.lengths)
        np.add.at(entries["details"], rows, _fingerprints.details(run, skipped, has_stored_keys))
        if is_log:
            return
        if (scores := _fingerprints.scores(run)) is not None:
            np.add.at(entries["scores"], rows, scores)
        if self._takes_pictures:
            np.add.at(entries["pictures"], rows, _fingerprints.pictures(run, skipped))
        is_open = run.fact("ending") == "unfinished"
        entries["flags"][rows] = entries["flags"][rows] & ~OPEN | OPEN * is_open
        if (is_start := (run.fact("first_step") <= 0) & (is_open | self._is_thorough)).any():
            entries["start"][rows[is_start]] = _fingerprints.starts(run, skipped)[is_start]
        if self._is_thorough:
            entries["flags"][rows[_fingerprints.are_rich(run, skipped)]] |= RICH

    def finish(self) -> Entries:
        """The episodes that were read count as written."""
        entries = self._entries
        entries.columns["origin"] = self._origins
        for name in {"details", "pictures"} & entries.columns.keys():
            entries[name][self._hashed_rows != entries["length"]] = UNKNOWN
        if "start" in entries.columns and not self._is_thorough:  # A first piece looks unfinished.
            entries["start"][~entries.has(OPEN)] = UNKNOWN
        return entries


def of_arrivals(block: Block, is_thorough: bool) -> Entries:
    """For episodes that come through the user's code, and have their keys. Their indices stand for origins."""
    parts = []
    for run in block.runs():
        is_rich = _fingerprints.are_rich(run, ()) if is_thorough else np.zeros(len(run), bool)
        columns = {
            "origin": run.fact("index"),
            "id": np.where(run.fact("is_named"), run.fact("id"), ""),
            "source": run.fact("source"),
            "first_step": run.fact("first_step"),
            "key": _fingerprints.key_numbers(run.values("key")).astype(np.uint64),
            "details": _fingerprints.details(run, (), with_numbers=True),
            "pictures": _fingerprints.pictures(run, ()),
            "flags": (RICH * is_rich | OPEN * (run.fact("ending") == "unfinished")).astype(np.int16),
        }
        if (scores := _fingerprints.scores(run)) is not None:  # Such an episode cannot be converted again.
            columns["details"] = columns["details"] + scores
        parts.append(Entries(len(run), columns))
    return Entries.join(parts)
