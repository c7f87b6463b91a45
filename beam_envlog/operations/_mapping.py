"""A user's function on each episode, as a step."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode, block_of, episodes_of
from beam_envlog._model._gathering import joined
from beam_envlog._system._flags import Flag, Kind
from beam_envlog.operations._registry import EDITING, StepFlag, register
from beam_envlog.operations._step import Step, name_of_function, undigested
from beam_envlog.operations._user_code import UserFunction, reference_of

_HELD_BYTES = 8 << 20


@register(
    StepFlag(
        Flag(
            "--map",
            Kind("MODULE:FUNCTION"),
            "Apply your function to each Episode. Repeatable.",
            "function",
            UserFunction,
        ),
        (EDITING, 90),
        each=True,
    )
)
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

    def as_json(self) -> dict[str, Any]:
        entry = super().as_json()
        if reference := reference_of(self.function):
            entry["function"]["value"] = reference
        return entry

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Self:
        return super().from_json(undigested(arguments, "function", UserFunction))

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
