"""One pass over a range: reads it, applies the operations, and tallies what became of each source episode."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any

import numpy as np

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import Damaged, Empty, Item, ReadOptions
from beam_envlog._model._block import Block
from beam_envlog._passes import _dimensions, _lists, _names
from beam_envlog._passes._loop import Loop
from beam_envlog._passes._recording import Recorder
from beam_envlog._passes._tally import NO_STEPS, READING, Outcome, Tally
from beam_envlog._passes._unused import without_unused
from beam_envlog.errors import UsageError
from beam_envlog.operations._operation import Operation
from beam_envlog.operations._picking._listed import ByListedIds

_UNREAD = -1


def refuse_cuts(block: Block, options: ReadOptions, operations: Iterable[Operation]) -> None:
    """Raises if reading has cut an episode, and one of the operations would make something else of its pieces."""
    operation = next((operation for operation in operations if operation.spans_rows), None)
    if operation and ((block.fact("first_step") == 0) & (block.lengths == options.max_episode_steps)).any():
        raise UsageError(
            f"{operation.title}: this needs whole episodes, and `max_episode_steps={options.max_episode_steps}` cuts "
            "some. "
            "Apply it in a run of its own, and cut its output. To treat each piece as an episode, cut first."
        )


class Pass:
    """Iterate `blocks` to its end, and then call `finish`."""

    def __init__(
        self,
        episodes: EpisodeRange,
        options: ReadOptions,
        operations: Sequence[Operation],
        tally: Tally,
        makes_entries: bool = False,
    ) -> None:
        self._recorder = Recorder(episodes, options, operations) if makes_entries else None
        self._episodes, self._options, self._tally = episodes, options, tally
        self._loop = Loop(operations, tally, on_arrival=self._note_arrival)
        # For each source episode, this is the furthest position that any of its pieces has reached.
        self._reached = np.full(episodes.stop - episodes.start, _UNREAD, np.int16)
        self._skipped: list[Damaged | Empty] = []
        self._spanning = (
            [operation for operation in operations if operation.spans_rows] if options.max_episode_steps else []
        )
        self._lists = [
            (n, operation)
            for n, operation in enumerate(operations)
            if isinstance(operation, ByListedIds) and not operation.is_settled
        ]

    def _note_arrival(self, block: Block, position: int) -> None:
        places = block.fact("origin") - self._episodes.start
        self._reached[places] = np.maximum(self._reached[places], position)

    def items(self, cached: bool = False) -> Iterator[Item]:
        operations = self._loop.operations
        for part in (
            self._episodes.by_listing() if any(operation.only for operation in operations) else [self._episodes]
        ):
            listed_as = part.spans[0].segment.listed_as if part.spans else frozenset()
            yield from part.read(without_unused(self._options, operations, listed_as), cached)

    def results(self, item: Item) -> Iterator[Block]:
        item = self._recorder.watched(item) if self._recorder else item
        if isinstance(item, Block):
            self._look_at(item, listed_as := self._episodes.listing_of(item))
            return self._loop.run(item, listed_as)
        self._skipped.append(item)
        for position, operation in self._lists:
            self._tally.sightings.setdefault(position, set()).update(operation.sightings(_lists.stand_in(item), False))
        return iter(())

    def _look_at(self, block: Block, listed_as: Set[str]) -> None:
        """Checks episodes as they are read, before any operation has dropped one."""
        refuse_cuts(
            block, self._options, [operation for operation in self._spanning if operation.applies_to(listed_as)]
        )
        if names := self._options.unconfirmed:
            seen = self._tally.seen_names.setdefault(READING, set(self._options.fields or ()) - names)
            _names.look_for(names, block, _names.Reading(), seen)
        for position, operation in self._lists:
            if position or not operation.applies_to(listed_as):
                self._tally.sightings.setdefault(position, set()).update(operation.sightings(block, is_meant=False))

    def blocks(self, on_progress: Callable[[int], None] = lambda count: None) -> Iterator[Block]:
        done = self._episodes.start - 1
        for item in self.items():
            indices = item.fact("origin") if isinstance(item, Block) else np.array([item.episode_index])
            yield from self.results(item)
            on_progress(len(np.unique(indices[indices > done])))
            done = int(indices[-1])

    def finish(self) -> Tally:
        """Completes the tally. The loop has counted pieces, and here an episode is written if any piece of it is."""
        tally, reached, end = self._tally, self._reached, len(self._loop.operations)
        counts = np.bincount(reached[reached != _UNREAD], minlength=end + 1).tolist()
        tally.damaged = [item for item in self._skipped if isinstance(item, Damaged)]
        tally.read, tally.written = sum(counts) + len(self._skipped), counts[end]
        dropped: Counter[Outcome] = Counter(dict(enumerate(counts[:end])))
        dropped[NO_STEPS] = len(self._skipped) - len(tally.damaged)
        tally.dropped = +dropped
        if self._recorder:
            tally.entries = [entries := self._recorder.finish()]
            positions = reached[entries["origin"] - self._episodes.start]
            is_dropped = (positions != _UNREAD) & (positions != end)
            entries["outcome"][is_dropped] = positions[is_dropped]
        return tally


class Summed:
    """What an accumulator has made of some ranges, and their tallies. An accumulator has `add` and `merge`."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.accumulator, self.tallies = make(), list[Tally]()

    def add(
        self,
        episodes: EpisodeRange,
        options: ReadOptions,
        operations: Sequence[Operation],
        on_progress: Callable[[int], None],
    ) -> None:
        reading = Pass(episodes, options, operations, tally := Tally(episodes.start))
        for block in reading.blocks(on_progress):
            self.accumulator.add(block)
            _dimensions.note(tally, block)
        self.tallies.append(reading.finish())

    def merge(self, other: "Summed") -> None:
        self.accumulator.merge(other.accumulator)
        self.tallies += other.tallies
