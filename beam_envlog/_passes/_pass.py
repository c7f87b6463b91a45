"""One pass over a range: reads it, applies the steps, and tallies what became of each episode."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import Damaged, Empty, Item, ReadOptions
from beam_envlog._model._block import Block
from beam_envlog._passes._accounting import DAMAGED, NO_STEPS, WRITTEN
from beam_envlog._passes._loop import Recipe
from beam_envlog._passes._tally import Tally
from beam_envlog.operations._step import Step


class Pass:
    """Iterate `blocks` to its end, and then take the `tally`."""

    def __init__(self, episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step]) -> None:
        self._episodes, self._options, self._steps = episodes, options, steps
        self._recipe = Recipe(steps, range(episodes.start, episodes.stop))
        self._skipped: list[Damaged | Empty] = []

    def items(self) -> Iterator[Item]:
        return self._episodes.read(self._options)

    def results(self, item: Item) -> Iterator[Block]:
        if isinstance(item, Block):
            return self._recipe.run(item)
        self._skipped.append(item)
        return iter(())

    def blocks(self, on_progress: Callable[[int], None] = lambda count: None) -> Iterator[Block]:
        done = self._episodes.start - 1
        for item in self.items():
            indices = item.fact("origin") if isinstance(item, Block) else np.array([item.episode_index])
            yield from self.results(item)
            on_progress(len(np.unique(indices[indices > done])))
            done = int(indices[-1])

    def tally(self, tally: Tally) -> Tally:
        start, passed = self._episodes.start, self._recipe.passed
        outcomes = [*(step.description for step in self._steps), WRITTEN]
        counts = np.bincount(passed[passed >= 0], minlength=len(outcomes)).tolist()
        tally.damaged = [item for item in self._skipped if isinstance(item, Damaged)]
        tally.read, tally.written = sum(counts) + len(self._skipped), counts[-1]
        for outcome, count in [*zip(outcomes, counts[:-1]), (NO_STEPS, len(self._skipped) - len(tally.damaged))]:
            if count:
                tally.dropped[outcome] += count
        tally.counts, tally.found_ids = self._recipe.counts, self._recipe.found_ids
        for segment, first_index, low, high in self._episodes.spans:
            for origin in range(first_index + max(low, segment.settled_episodes), first_index + high):
                tally.outcomes[origin] = outcomes[passed[origin - start]] if passed[origin - start] >= 0 else DAMAGED
        return tally
