"""Sets a field or metadata to the value of an expression."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._model import _facts, _rows, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode
from beam_envlog._model._legend import FLAGS, METADATA, Legend, Note
from beam_envlog._model._tree import Tree
from beam_envlog._system._flags import Flag, Kind
from beam_envlog.errors import UsageError
from beam_envlog.operations import _counting, _retasking
from beam_envlog.operations._expressions._expression import Computed, Expression, parse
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
    def reads_only_its_names(self) -> bool:
        return not parse(self.expression).uses_all_steps

    @property
    def description(self) -> str:
        return f"set {self.name}={self.expression}"

    @property
    def names(self) -> tuple[str, ...]:
        return names_in(self.expression)

    @property
    def expressions(self) -> tuple[str, ...]:
        return (self.expression,)

    def narrowed(self, wanted: Collection[str]) -> Step | None:
        return self if _tree.overlaps(self.name, wanted) or _tasks.can_hold_task(self.name) else None

    def apply(self, block: Block) -> Iterator[Block]:
        is_of_metadata = self.name.startswith(f"{METADATA}/")
        if not _tasks.can_hold_task(self.name):
            return iter([self._with_metadata(block)]) if is_of_metadata else super().apply(block)
        runs = ((run, [self._with_metadata(run)] if is_of_metadata else self.change(run)) for run in block.runs())
        return (result for run, results in runs for result in _retasking.finished(run, results, self.name))

    def _with_metadata(self, block: Block) -> Block:
        values = (
            np.array(v) if isinstance(v, tuple | np.ndarray) else v for v in parse(self.expression).by_episode(block)
        )
        trees = (self._with({METADATA: old}, value) for old, value in zip(block.values("metadata"), values))
        return block.replace(legend=block.legend.without_notes(self.name), metadata=[tree[METADATA] for tree in trees])

    def _with(self, tree: Tree, value: Any) -> Tree:
        path = _tree.find(tree, self.name) or tuple(self.name.split("/"))
        for depth in range(1, len(path)):
            if not isinstance(_tree.get(tree, path[:depth]), dict | tuple | None):
                raise UsageError(f"{self.name} cannot be set, as {_tree.name_of(path[:depth])} is no group. Rename it.")
        return _tree.replaced(tree, path, value)

    def _legend(self, computed: Computed) -> Legend:
        before = computed.block.legend
        notes = {self.name + rest: note for rest, note in computed.notes.items()}
        if (old := before.note(self.name)).dimensions and old.dimensions == notes.get(self.name, Note()).dimensions:
            notes[self.name] = notes[self.name]._replace(details=old.details)
        legend = before.without_notes(self.name).with_notes(notes)
        if computed.goes_with_action and not _tree.is_within(self.name, (*legend.action_fields, *FLAGS, "observation")):
            legend = legend.replace(action_fields=(*legend.action_fields, self.name))
        is_difference = "diff" in parse(self.expression).functions or set(self.names) & set(before.difference_fields)
        if is_difference and _tree.is_within(self.name, legend.action_fields):
            legend = legend.replace(difference_fields=(*legend.difference_fields, self.name))
        return legend

    def change(self, block: Block) -> Iterator[Block]:
        for computed in parse(self.expression).columns(block):
            part = computed.block.replace(legend=self._legend(computed))
            if isinstance(computed.column, np.ndarray) and computed.column.dtype != object:
                _counting.count(
                    _count_lost_on_filler(part, self.name, computed.column, parse(self.expression)),
                    f"Episodes in which a value of {self.name} was lost on the closing row, which has no action",
                    "In the expression, shift(is_terminal, 1) marks the action that led to that row.",
                )
            columns = _rows.blank_filler(part, self._with(part.columns, computed.column))
            if _tree.is_within(self.name, ["reward"]):
                yield _rows.with_totals(part.with_rows(columns))
            elif self.name == "is_terminal":
                _warn_of_early_terminals(part, columns)
                ended = part.fact("ending") != "unfinished"
                endings = _facts.endings_of(_facts.flag_at(columns, self.name, part.last_rows), ended)
                yield part.with_columns(columns, ending=endings)
            else:
                yield part.with_columns(columns)


def _count_lost_on_filler(block: Block, name: str, column: Array, expression: Expression) -> int:
    """The episodes in which the expression gives something only for the closing row, which has no action."""
    others = {own for own in expression.names if not _tree.is_within(own, (*block.legend.action_fields, METADATA))}
    if not (others and len(block.filler_rows) and _tree.is_within(name, block.legend.action_fields)):
        return 0
    table, rows = column.reshape(len(column), -1), block.last_rows
    is_lost = block.fact("has_filler") & (block.lengths > 1)
    is_lost &= table[rows].any(axis=1) & (table[rows] != table[rows - 1]).any(axis=1)
    if others.isdisjoint(("is_terminal", "is_last")):
        # Any other function of the observation loses something only if it has a condition that no other row meets.
        is_lost &= expression.has_condition
        old = _tree.get(block.columns, _tree.find(block.columns, name) or (name,))
        is_comparable = isinstance(old, np.ndarray) and old.shape == column.shape
        unchanged = old.reshape(table.shape) if is_comparable else table[block.by_row(block.bounds[:-1])]
        has_effect = (table != unchanged).any(axis=1) & ~_rows.marks(rows, block.num_rows)
        is_lost &= ~np.logical_or.reduceat(has_effect, block.bounds[:-1])
    return int(is_lost.sum())


def _warn_of_early_terminals(block: Block, columns: Tree) -> None:
    is_early = _facts.flag_at(columns, "is_terminal", np.arange(block.num_rows)) & ~_rows.marks(
        block.last_rows, block.num_rows
    )
    _counting.count(
        int(np.logical_or.reduceat(is_early, block.bounds[:-1]).sum()),
        "Episodes in which is_terminal was set before the last row, where it ends nothing",
        "`TerminateEpisodes` ends an episode where a condition holds.",
    )


def set_field(episode: Episode, name: str, expression: str) -> Episode:
    """Adds or replaces a field, or with the name `metadata/...` metadata. One value fills every row.

    set_field(episode, "reward", "clip(reward, -1, 1)")
    """
    return result(SetField(name, expression), episode)
