"""Sets a field or metadata to the value of an expression."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._model import _facts, _rows, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode
from beam_envlog._model._legend import FLAGS, METADATA, Legend
from beam_envlog._model._tree import Tree
from beam_envlog._system._flags import Flag, Kind
from beam_envlog.errors import UsageError
from beam_envlog.operations._expressions._expression import parse
from beam_envlog.operations._filtering import bare_block, names_in
from beam_envlog.operations._registry import EDITING, StepFlag, register
from beam_envlog.operations._step import Step, result


def _assignment(text: str) -> tuple[str, str]:
    name, expression = text.split("=", 1)
    if not name.strip() or not expression.strip() or expression.startswith("="):
        raise ValueError
    return name.strip(), expression.strip()


_ASSIGNMENT = Kind("NAME=EXPR", _assignment, "of the form 'reward=clip(reward, -1, 1)'")


@register(
    StepFlag(
        Flag("--set", _ASSIGNMENT, "Add or replace a field, or metadata/NAME. Repeatable.", ("name", "expression")),
        (EDITING, 30),
        each=True,
    )
)
@dataclass(frozen=True)
class SetField(Step):
    takes_metadata = True
    name: str
    expression: str

    def __post_init__(self) -> None:
        if not all(self.name.split("/")) or self.name == METADATA:
            raise UsageError(f"{self.name!r} cannot name a field. Use one such as action or metadata/success.")
        if "." in self.name and self.name.partition(".")[0] in (METADATA, "steps", "observation", "action"):
            remedy = self.name.removeprefix("steps.").replace(".", "/")
            raise UsageError(f"The name to set is written with slashes: {remedy}, not {self.name}.")
        list(parse(self.expression).results(bare_block(), per_row=True))

    @property
    def description(self) -> str:
        return f"set {self.name}={self.expression}"

    @property
    def names(self) -> tuple[str, ...]:
        return names_in(self.expression)

    @property
    def expressions(self) -> tuple[str, ...]:
        return (self.expression,)

    def apply(self, block: Block) -> Iterator[Block]:
        if not self.name.startswith(f"{METADATA}/"):
            return super().apply(block)
        values = (
            np.array(v) if isinstance(v, tuple | np.ndarray) else v for v in parse(self.expression).by_episode(block)
        )
        trees = (self._with({METADATA: old}, value) for old, value in zip(block.values("metadata"), values))
        metadata = [tree[METADATA] for tree in trees]
        return iter([block.replace(legend=self._legend(block), metadata=metadata)])

    def _legend(self, block: Block) -> Legend:
        return _tasks.with_task_set(block.legend.without_notes(self.name), self.name)

    def _with(self, tree: Tree, value: Any) -> Tree:
        path = _tree.find(tree, self.name) or tuple(self.name.split("/"))
        for depth in range(1, len(path)):
            if not isinstance(_tree.get(tree, path[:depth]), dict | tuple | None):
                raise UsageError(f"{self.name} cannot be set, as {_tree.name_of(path[:depth])} is no group. Rename it.")
        return _tree.replaced(tree, path, value)

    def change(self, block: Block) -> Iterator[Block]:
        for part, column, goes_with_action in parse(self.expression).columns(block):
            legend = self._legend(part)
            if goes_with_action and not _tree.is_within(self.name, (*legend.action_fields, *FLAGS, "observation")):
                legend = legend.replace(action_fields=(*legend.action_fields, self.name))
            part = part.replace(legend=legend)
            columns = _rows.blank_filler(part, self._with(part.columns, column))
            if _tree.is_within(self.name, ["reward"]):
                yield _rows.with_totals(part.with_rows(columns))
            elif self.name == "is_terminal":
                ended = part.fact("ending") != "unfinished"
                endings = _facts.endings_of(_facts.flag_at(columns, self.name, part.last_rows), ended)
                yield part.with_columns(columns, ending=endings)
            else:
                yield part.with_columns(columns)


def set_field(episode: Episode, name: str, expression: str) -> Episode:
    """Adds or replaces a field, or with the name `metadata/...` metadata. One value fills every row.

    set_field(episode, "reward", "clip(reward, -1, 1)")
    """
    return result(SetField(name, expression), episode)
