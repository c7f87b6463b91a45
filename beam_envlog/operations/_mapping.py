"""A user's function on each episode, as a step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode, block_of, episodes_of
from beam_envlog._model._gathering import joined
from beam_envlog.operations._step import Step, name_of_function

_HELD_BYTES = 8 << 20


@dataclass(frozen=True)
class MapEpisodes(Step):
    drops = is_costly = runs_user_code = True
    function: Callable[[Episode], Any]

    @property
    def description(self) -> str:
        return f"map {name_of_function(self.function)}"

    @property
    def cuts(self) -> bool:
        return True

    def apply(self, block: Block) -> Iterator[Block]:
        held: list[Block] = []
        size = 0
        for episode, origin in zip(episodes_of(block), block.values("origin")):
            result = self.function(episode)
            items: Any = [result] if isinstance(result, Episode | dict) else () if result is None else result
            for item in items:
                held.append(block_of(item).replace(origin=origin, range_start=block.range_start))
                size += held[-1].nbytes
                if size >= _HELD_BYTES:
                    yield from joined(held)
                    held, size = [], 0
        yield from joined(held)
