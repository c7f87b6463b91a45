"""A user's function on each episode, as an operation."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode, block_made_of, episodes_of
from beam_envlog._model._gathering import joined
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog._system._flags import Flag, Kind
from beam_envlog.errors import UsageError
from beam_envlog.operations._editing import _task_trail
from beam_envlog.operations._operation import (
    Operation,
    stored_value,
)
from beam_envlog.operations._registry import EDITING, OperationFlag, register
from beam_envlog.operations._user_code import FUNCTION, UserFunction, describe_function, name_of_function, reference_of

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
            lambda given: given if callable(given) else UserFunction(given),
        ),
        (EDITING, 90),
        [DEPENDS],
        each=True,
    )
)
class MapEpisodes(Operation):
    """Applies a function that gives an episode, several, or None. Unlike beam.Map, it lets a writer resume.

    `depends` names the files that the function reads, so that resuming and appending see if they change.

        MapEpisodes(lambda episode: episode.slice(0, 100))
    """

    is_costly = True

    def __init__(self, function: Callable[[Episode], Any], *, depends: PathLike | Iterable[PathLike] = ()) -> None:
        paths = [depends] if isinstance(depends, str | os.PathLike) else depends
        self.function, self.depends = function, tuple(os.fspath(path) for path in paths)

    @property
    def description(self) -> str:
        return f"map {name_of_function(self.function)}"

    def _arguments(self) -> dict[str, Any]:
        reference = reference_of(self.function)
        function = describe_function(self.function) | ({"value": reference} if reference else {})
        return {"function": function} | ({"depends": described_files(self.depends)} if self.depends else {})

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Self:
        function = UserFunction(stored_value(cls, arguments, "function"))
        function.__name__ = arguments["function"]["function"]  # An append compares the name that was typed.
        return cls(function, depends=stored_value(cls, arguments, "depends") if "depends" in arguments else ())

    def apply(self, block: Block) -> Iterator[Block]:
        held: list[Block] = []
        size = 0
        for slot, (episode, origin) in enumerate(zip(episodes_of(block), block.values("origin"))):
            result = self.function(episode)
            items: Any = [result] if isinstance(result, Episode | dict) else () if result is None else result
            for item in items:
                made = block_made_of(item, episode)
                made = made if item is episode else _task_trail.mapped(block.take([slot]), made)
                held.append(made.replace(origin=origin, range_start=block.range_start))
                size += held[-1].nbytes
                if size >= _HELD_BYTES:
                    yield from joined(held)
                    held, size = [], 0
        yield from joined(held)


def before_users_code(operations: Iterable[Operation]) -> list[Operation]:
    """What a user's function gives cannot be foreseen, so only the operations before it are tried in advance."""
    return list(itertools.takewhile(lambda operation: not isinstance(operation, MapEpisodes), operations))
