"""Holds lists of ids and labels against the sources before the work, as far as that is cheap."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from beam_envlog._formats._abilities import declared_cameras
from beam_envlog._formats._range import EpisodeRange, spans_of
from beam_envlog._formats._segment import Damaged, Empty, LostSegment, ReadOptions
from beam_envlog._lists import _locating
from beam_envlog._lists._id_files import ListRow
from beam_envlog._model import _episode_keys, _facts, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._legend import Legend
from beam_envlog._passes._loop import blaming
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog.errors import DamageError, UsageError
from beam_envlog.operations._editing._mapping import MapEpisodes
from beam_envlog.operations._operation import Describe, Filter, Operation, Reshape
from beam_envlog.operations._picking import _listed
from beam_envlog.operations._picking._listed import ByListedIds
from beam_envlog.operations._picking._scored import only_gives_scores

_MOST_EPISODES, _MOST_BYTES = 20_000, 256 << 20  # Listing more than this is left to the job's workers.
_MOST_LOCATED, _MOST_DECODED = 1_000_000, 1 << 30  # The same goes for finding the episodes that have a list's keys.


class Listing:
    """The episodes of some plans' sources, also those that are not selected. It reads only once it is asked."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._plans, self.ranges = plans, list(map(_all_episodes, plans))
        self.blocks_of = functools.cache(lambda episodes: list(_listed_blocks(episodes)))
        self.count = sum(episodes.count for episodes in self.ranges)
        self.is_cheap = sum(map(_bytes_to_list, self.ranges)) <= _MOST_BYTES
        self._taken: dict[int, ListRow] = {}

    @functools.cached_property
    def _episodes(self) -> list[tuple[int, int, ListRow]]:
        """Each with the number of its plan and its origin. Where listing is costly, only the usual ids are known."""
        found = []
        for number, episodes in enumerate(self.ranges):
            listed: dict[int, ListRow] = {}
            for block in self.blocks_of(episodes) if self.is_cheap else ():
                listed |= zip(block.values("origin"), _locating.rows_of(block, block.values("key")))
            for segment, first_index, start, stop in episodes.spans:
                source = segment.source_name
                for origin in range(first_index + start, first_index + stop):
                    row = listed.get(origin) or ListRow(segment.episode_id(origin - first_index))
                    found.append((number, origin, row if row.source else row._replace(source=source)))
        return found

    @functools.cached_property
    def rows(self) -> list[ListRow]:
        return [row for _, _, row in self._episodes]

    def keys_at(self, places: list[int]) -> dict[int, ListRow] | None:
        due = [(place, *self._episodes[place][:2]) for place in places if place not in self._taken]
        wanted = [
            episodes.only(np.array([origin for _, own, origin in due if own == number], np.int64))
            for number, episodes in enumerate(self.ranges)
        ]
        if sum(map(_bytes_to_decode, wanted)) > _MOST_DECODED:
            return None
        taken = [with_keys(episodes, plan.options) for episodes, plan in zip(wanted, self._plans)]
        self._taken |= {place: taken[number].get(origin, self.rows[place]) for place, number, origin in due}
        return self._taken

    def locate(self, rows: dict[int, ListRow]) -> _locating.Located:
        return _locating.locate(rows, self.rows, self.keys_at) if rows and self.count <= _MOST_LOCATED else {}

    def located(self, operation: ByListedIds, may_be_renamed: bool) -> ByListedIds:
        is_affordable = (
            self.count <= _MOST_LOCATED if operation.keyed else self.count <= _MOST_EPISODES and self.is_cheap
        )
        if operation.is_located or not is_affordable:
            return operation
        return operation.located(self.rows, self.keys_at, may_be_renamed)


def with_keys(episodes: EpisodeRange, options: ReadOptions) -> dict[int, ListRow]:
    """By origin, each episode that can be read, as a list names it. Cameras stay unread."""
    found: dict[int, ListRow] = {}

    def take(part: EpisodeRange) -> None:
        cameras = tuple(map(_tree.name_of, declared_cameras(part.spans[0].segment)))
        for item in part.read(ReadOptions(unused=cameras, max_episode_steps=options.max_episode_steps)):
            if isinstance(item, Block):
                found.update(zip(item.values("origin"), _locating.rows_of(item, _episode_keys.keys_of(item))))

    for part in episodes.by_listing():
        try:
            take(part)
        except (DamageError, UsageError):
            for origin in (own for own in part.indices().tolist() if own not in found):
                with contextlib.suppress(DamageError, UsageError):
                    take(part.part(origin, origin + 1))
    return found


def located(operation: Operation, plan: Plan) -> Operation:
    """For an operation that is to follow those of the plan."""
    if not isinstance(operation, ByListedIds):
        return operation
    return Listing([plan]).located(operation, _may_rename(plan.operations))


def with_pieces_after_cuts(plan: Plan) -> Plan:
    """Rows that name pieces wait for the last operation that may cut, unless the episodes are read as pieces."""
    cuts = [n for n, own in enumerate(plan.operations) if isinstance(own, Reshape | MapEpisodes)] or [0]
    last = cuts[-1]
    early = {
        n: own
        for n, own in enumerate(plan.operations[: cuts[0]])
        if isinstance(own, ByListedIds) and any(_locating.piece_of(row.id) for row in own.listed)
    }
    if not early or plan.options.max_episode_steps:
        return plan
    blocks = _listed_blocks(plan.episodes) if any(source.logs is not None for source in plan.sources) else ()
    if any((block.fact("first_step") != _facts.WHOLE).any() for block in blocks):
        return plan
    parts = {n: own.around_a_cut() for n, own in early.items()}
    before = (parts[n][0] if n in parts else own for n, own in enumerate(plan.operations[: last + 1]))
    after = (later for _, later in parts.values())
    return dataclasses.replace(plan, operations=(*before, *after, *plan.operations[last + 1 :]))


def checked(plan: Plan, may_lack_episodes: bool = False) -> Plan:
    """Raises for a row that names no episode or several, or tells the operations what the job has still to find out.

    With `may_lack_episodes`, as in an append, a row may name an episode whose source is gone.
    """
    if not any(isinstance(operation, ByListedIds) for operation in plan.operations):
        return plan
    chosen, listing = plan.episodes, Listing([plan])
    (every,) = listing.ranges
    others = every.only(np.setdiff1d(every.indices(), chosen.indices())) if chosen.count < every.count else None
    knows_chosen = chosen.count <= _MOST_EPISODES and _bytes_to_list(chosen) <= _MOST_BYTES
    # A trial on a few episodes of a large source is not held up for the rest.
    knows_others = others is None or _bytes_to_list(others) <= max(_MOST_BYTES, chosen.decoded_bytes)
    listings = [(block, chosen.listing_of(block)) for block in listing.blocks_of(chosen)] if knows_chosen else []
    unread = list(_listed_blocks(others)) if others and knows_others and not may_lack_episodes else []
    operations: list[Operation] = []
    for operation in plan.operations:
        if isinstance(operation, ByListedIds):
            operation = listing.located(operation, _may_rename(operations))
            seen = {_listed.of_source(_files.shown(source.location)) for source in plan.sources}
            # Only the job can take the keys that are still needed, and it sees none of the episodes that are not
            # chosen.
            for block, listed_as in () if operation.needs_keys else listings:
                seen.update(operation.sightings(block, operation.applies_to(listed_as)))
            seen.update(*(operation.sightings(block, is_meant=False) for block in unread))
            keeps_ids = not plan.options.max_episode_steps and all(map(_keeps_ids, operations))
            is_settled = knows_chosen and keeps_ids and not operation.needs_keys
            is_open = bool(others) and not operation.keyed.keys() <= operation.meant.keys()
            may_be_unknown = may_lack_episodes or not knows_others or is_open
            if is_settled:
                with blaming(operation):
                    operation.refuse_shared_ids(seen)
                    if not may_be_unknown:
                        operation.refuse_unknown_ids(seen)
            sighted = None if may_be_unknown else frozenset() if is_settled else _listed.as_elsewhere(seen)
            operation = operation.replace(sighted=sighted, is_settled=is_settled)
        operations.append(operation)
    return dataclasses.replace(plan, operations=tuple(operations))


def with_sightings_in(operation: ByListedIds, plans: Sequence[Plan]) -> ByListedIds:
    """For an operation that follows the user's own transforms, which may have dropped the episodes that its rows
    name.
    """
    listing = Listing(plans)
    operation = listing.located(operation, may_be_renamed=True)
    if not listing.is_cheap:
        return operation.replace(sighted=None)
    blocks = (block for episodes in listing.ranges for block in listing.blocks_of(episodes))
    return operation.replace(sighted=frozenset().union(*(operation.sightings(own, is_meant=False) for own in blocks)))


def _all_episodes(plan: Plan) -> EpisodeRange:
    """Also those that the job does not select."""
    every = EpisodeRange(spans_of(own for source in plan.sources for own in source.segments), plan.episodes.meaning)
    return plan.episodes if plan.episodes.count == every.count else every


def _may_rename(operations: Sequence[Operation]) -> bool:
    return any(isinstance(operation, MapEpisodes) for operation in operations)


def _keeps_ids(operation: Operation) -> bool:
    """Whether the episodes still have the ids and the lengths with which they were read."""
    return isinstance(operation, Filter | Describe | ByListedIds) or only_gives_scores(operation)


def _bytes_to_list(episodes: EpisodeRange) -> int:
    return round(sum(span.decoded_bytes for span in episodes.spans if span.segment.lists_by_reading))


def _bytes_to_decode(episodes: EpisodeRange) -> float:
    """Roughly, for episodes that are picked from their segments."""
    indices = episodes.indices()
    counts = (np.diff(indices.searchsorted([span.indices.start, span.indices.stop]))[0] for span in episodes.spans)
    return sum(n * span.segment.decoded_bytes / span.segment.num_episodes for n, span in zip(counts, episodes.spans))


def _listed_blocks(episodes: EpisodeRange) -> Iterator[Block]:
    """They hold only facts. The job itself will meet any damage."""
    for span in episodes.spans:
        part = episodes.part(span.indices.start, span.indices.stop)
        try:
            items = [] if isinstance(span.segment, LostSegment) else list(map(_bare, part.read(ReadOptions())))
        except DamageError:
            items = []
        numbers = part.indices().tolist() if not items else ()
        yield from items or (stand_in(Empty(n, span.segment.episode_id(n - span.first_index))) for n in numbers)


def _bare(item: Block | Damaged | Empty) -> Block:
    if not isinstance(item, Block):
        return stand_in(item)
    facts = {name: item.fact(name) for name in ("id", "first_step", "origin", "source", "num_steps")}
    keys = _episode_keys.keys_of(item) if item.knows("key") else ""
    return Block(facts | _facts.as_facts(len(item), {"key": keys}), {}, Legend())


def stand_in(item: Damaged | Empty) -> Block:
    """For an episode of which only the id is known."""
    facts = _facts.new_facts(1, index=item.episode_index, id=item.episode_id, num_steps=0)
    return Block(facts, {}, Legend())
