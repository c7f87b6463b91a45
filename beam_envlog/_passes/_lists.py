"""Holds lists of ids and labels against the sources before the work, as far as that is cheap."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from beam_envlog._formats._range import EpisodeRange, spans_of
from beam_envlog._formats._segment import Damaged, Empty, LostSegment, ReadOptions
from beam_envlog._model import _facts
from beam_envlog._model._block import Block
from beam_envlog._model._legend import Legend
from beam_envlog._passes._loop import blaming
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog.errors import DamageError
from beam_envlog.operations._operation import Describe, Filter, Operation
from beam_envlog.operations._picking import _listed
from beam_envlog.operations._picking._listed import ByListedIds

_MOST_EPISODES, _MOST_BYTES = 20_000, 256 << 20  # Listing more than this is left to the job's workers.


def checked(plan: Plan, may_lack_episodes: bool = False) -> Plan:
    """Raises for a row that names no episode or several, or tells the operations what the job has still to find out.

    With `may_lack_episodes`, as in an append, a row may name an episode whose source is gone.
    """
    if not any(isinstance(operation, ByListedIds) for operation in plan.operations):
        return plan
    chosen = plan.episodes
    every = _all_episodes(plan)
    others = every.only(np.setdiff1d(every.indices(), chosen.indices())) if chosen.count < every.count else None
    knows_chosen = chosen.count <= _MOST_EPISODES and _bytes_to_list(chosen) <= _MOST_BYTES
    # A trial on a few episodes of a large source is not held up for the rest.
    knows_others = others is None or _bytes_to_list(others) <= max(_MOST_BYTES, chosen.decoded_bytes)
    listings = [(block, chosen.listing_of(block)) for block in _listed_blocks(chosen)] if knows_chosen else []
    unread = list(_listed_blocks(others)) if others and knows_others and not may_lack_episodes else []
    operations: list[Operation] = []
    for operation in plan.operations:
        if isinstance(operation, ByListedIds):
            seen = {_listed.of_source(_files.shown(source.location)) for source in plan.sources}
            seen.update(*(operation.sightings(block, operation.applies_to(listed_as)) for block, listed_as in listings))
            seen.update(*(operation.sightings(block, is_meant=False) for block in unread))
            keeps_ids = not plan.options.max_episode_steps and all(map(_keeps_ids, operations))
            is_settled, may_be_unknown = knows_chosen and keeps_ids, may_lack_episodes or not knows_others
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
    sources = list(map(_all_episodes, plans))
    if sum(map(_bytes_to_list, sources)) > _MOST_BYTES:
        return operation.replace(sighted=None)
    seen = (operation.sightings(block, is_meant=False) for episodes in sources for block in _listed_blocks(episodes))
    return operation.replace(sighted=frozenset().union(*seen))


def _all_episodes(plan: Plan) -> EpisodeRange:
    """Also those that the job does not select."""
    return EpisodeRange(spans_of(own for source in plan.sources for own in source.segments), plan.episodes.meaning)


def _keeps_ids(operation: Operation) -> bool:
    """Whether the episodes still have the ids and the lengths with which they were read."""
    return isinstance(operation, Filter | Describe | ByListedIds)


def _bytes_to_list(episodes: EpisodeRange) -> int:
    return round(sum(span.decoded_bytes for span in episodes.spans if span.segment.lists_by_reading))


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
    return Block(
        {name: item.fact(name) for name in ("id", "first_step", "origin", "source", "num_steps")}, {}, Legend()
    )


def stand_in(item: Damaged | Empty) -> Block:
    """For an episode of which only the id is known."""
    facts = _facts.new_facts(1, index=item.episode_index, id=item.episode_id, num_steps=0)
    return Block(facts, {}, Legend())
