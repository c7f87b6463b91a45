"""Puts single episodes back into blocks."""

import itertools

from beam_envlog._model._block import BLOCK_BYTES, Block, stacked
from beam_envlog._model._episode import Episode, place_of

_MOST_LOOSE_EPISODES = 2048


class Gatherer:
    """Untouched neighbours are taken from their block in one piece. The order stays."""

    def __init__(self) -> None:
        self._loose: list[tuple[Block, list[int]]] = []
        self._nbytes = 0

    def add(self, episode: Episode) -> list[Block]:
        """Returns the blocks that are complete."""
        block, slot = place_of(episode)
        if self._loose and self._loose[-1][0] is block:
            self._loose[-1][1].append(slot)
            return []
        is_full = self._nbytes >= BLOCK_BYTES or len(self._loose) >= _MOST_LOOSE_EPISODES
        done = self.finish() if is_full else []
        self._loose.append((block, [slot]))
        self._nbytes += block.nbytes
        return done

    def finish(self) -> list[Block]:
        blocks = [block.take(slots) for block, slots in self._loose]
        self._loose, self._nbytes = [], 0
        return joined(blocks)


def joined(blocks: list[Block]) -> list[Block]:
    """Makes one block of each run of single episodes that have the same legend."""
    result: list[Block] = []
    for (is_single, *_), group in itertools.groupby(blocks, lambda b: (len(b) == 1, b.legend, b.range_start)):
        run = list(group)
        result += [stacked(run)] if is_single else run
    return result
