"""A user's function on each episode, as a step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from beam_envlog._model import _columns, _meaning, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode, block_of, episodes_of
from beam_envlog._model._gathering import joined
from beam_envlog._model._legend import Legend
from beam_envlog._system import _files
from beam_envlog._system._flags import Flag, Kind
from beam_envlog.errors import UsageError
from beam_envlog.operations import _counting
from beam_envlog.operations._registry import EDITING, StepFlag, register
from beam_envlog.operations._step import Step, name_of_function, undigested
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
    StepFlag(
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
class MapEpisodes(Step):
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
        size, block = 0, block.replace(legend=block.legend.replace(confirmed=frozenset()))
        has_meaning = bool(block.legend.dimension_names or block.legend.fps)
        for episode, origin in zip(episodes_of(block), block.values("origin")):
            result = self.function(episode)
            items: Any = [result] if isinstance(result, Episode | dict) else () if result is None else result
            for item in items:
                made = block_of(item).replace(origin=origin, range_start=block.range_start)
                held.append(self._with_meaning(block_of(episode), made) if has_meaning else made)
                size += held[-1].nbytes
                if size >= _HELD_BYTES:
                    yield from joined(held)
                    held, size = [], 0
        yield from joined(held)

    def _with_meaning(self, given: Block, made: Block) -> Block:
        """Names and the rate stay unless the function sets them, and a warning says where they may be untrue."""
        before, legend = given.legend, made.legend
        if legend == Legend() and not legend.confirmed:  # The function has built an episode from nothing.
            legend = Legend().with_value("fps", before.fps).with_dimension_names(before.dimension_names)
            legend = _meaning.without_misfits(legend, given.columns, made.columns)
        kept, offset = [], max(made.values("first_step")[0], 0) - max(given.values("first_step")[0], 0)
        is_slice, has_same_rows = "slice" in legend.confirmed, made.num_rows == given.num_rows
        for field, names in before.dimension_names.items():
            if "names" not in legend.confirmed and legend.dimension_names.get(field) == names:
                old, new = (_tree.get(own.columns, _tree.find(own.columns, field) or (field,)) for own in (given, made))
                # Where the rows are others, the field may have been replaced or not, and the rate is the concern.
                if old is not None and (has_same_rows or is_slice):
                    kept += [] if _columns.equal(old[offset : offset + made.num_rows], new) else [field]
        doubts = [f"replaced {', '.join(kept)}, whose dimensions keep their names"] if kept else []
        if before.fps and legend.fps == before.fps and not (has_same_rows or is_slice or "fps" in legend.confirmed):
            doubts.append(f"changed the number of rows, while the rate stays {before.fps:g} a second")
        if doubts:
            what = f"Episodes in which {name_of_function(self.function)} {', and '.join(doubts)}"
            _counting.count(1, what, "Say what is true with episode.replace(names=..., fps=...).")
        return made.replace(legend=legend)
