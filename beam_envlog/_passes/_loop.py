"""Runs blocks through steps, and keeps account of what became of each source episode."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._system import _meter
from beam_envlog.operations._counting import Counts, counting_into
from beam_envlog.operations._filtering import FilterByIds
from beam_envlog.operations._step import Step

UNREAD = -1


class Recipe:
    """One pass over the source episodes whose origins are in `origins`."""

    def __init__(self, steps: Sequence[Step], origins: range) -> None:
        self._steps, self._start = steps, origins.start
        # How many steps each episode, or the luckiest of its pieces, has passed.
        self.passed: Array = np.full(len(origins), UNREAD, np.int16)
        self.counts: Counts = Counter()
        self.found_ids: dict[str, set[str]] = {}  # by the description of the step that lists them

    def run(self, block: Block, depth: int = 0) -> Iterator[Block]:
        places = block.fact("origin") - self._start
        self.passed[places] = np.maximum(self.passed[places], depth)
        if depth == len(self._steps):
            yield block
            return
        step, results = self._steps[depth], None
        if isinstance(step, FilterByIds):
            self.found_ids.setdefault(step.description, set()).update(step.found_in(block))
        while True:
            with _meter.timing("transforms"), counting_into(self.counts):
                results = results or step.apply(block)
                result = next(results, None)
            if result is None:
                return
            yield from self.run(result, depth + 1)
