"""A user's function on each episode, as an operation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode, block_made_of, episodes_of
from beam_envlog._model._gathering import joined
from beam_envlog._system import _files
from beam_envlog._system._flags import Flag, Kind
from beam_envlog.errors import UsageError
from beam_envlog.operations._operation import Operation, name_of_function, undigested
from beam_envlog.operations._registry import EDITING, OperationFlag, register
from beam_envlog.operations._user_code import FUNCTION, UserFunction, reference_of

_HELD_BYTES = 8 << 20
DEPENDS = Flag(
    "--depends",
    Kind("FILE", join=tuple, is_path=True),
    "A file that --map or --reader reads. --resume and --append then see if it changes. Repeatable.",
)


def _digest(path: str) -> str:
    if _files.kind(location := _files.locate(path)) != "file":
        raise UsageError(f"{_files.shown(location)}: `MapEpisodes.depends` names this, and there is no such file.")
    return _files.sha256(location, _files.size(location))


def described_files(paths: Sequence[str]) -> dict[str, Any]:
    """For a manifest."""
    return {"sha256": sorted(map(_digest, paths)), "value": [_files.shown(_files.locate(path)) for path in paths]}


@register(
    OperationFlag(
        Flag(
            "--map",
            FUNCTION,
            "Apply your function to each Episode. Repeatable.",
            "function",
            UserFunction,
        ),
        (EDITING, 90),
        [DEPENDS],
        each=True,
    )
)
@dataclass(frozen=True)
class MapEpisodes(Operation):
    drops = is_costly = runs_user_code = True
    function: Callable[[Episode], Any]
    depends: tuple[str, ...] = ()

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
        if entry.pop("depends"):
            entry["depends"] = described_files(self.depends)
        return entry

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Self:
        def restore(reference: str) -> UserFunction:
            function = UserFunction(reference)
            function.__name__ = arguments["function"]["function"]  # An append compares the name that was typed.
            return function

        return super().from_json(undigested(undigested(arguments, "function", restore), "depends", tuple))

    def apply(self, block: Block) -> Iterator[Block]:
        held: list[Block] = []
        size = 0
        for episode, origin in zip(episodes_of(block), block.values("origin")):
            result = self.function(episode)
            items: Any = [result] if isinstance(result, Episode | dict) else () if result is None else result
            for item in items:
                held.append(block_made_of(item, episode).replace(origin=origin, range_start=block.range_start))
                size += held[-1].nbytes
                if size >= _HELD_BYTES:
                    yield from joined(held)
                    held, size = [], 0
        yield from joined(held)
