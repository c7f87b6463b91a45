"""Sets a field or metadata to the value of an expression."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._model import _facts, _groups, _roles, _rows, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import FLAGS, METADATA, Legend, Note
from beam_envlog._model._tree import Tree
from beam_envlog._model._vectors import numbers
from beam_envlog._system._flags import Flag, Kind
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import along_rows, bare_block
from beam_envlog.operations._editing import _retasking, _task_trail
from beam_envlog.operations._expressions import _following
from beam_envlog.operations._expressions._evaluation import by_position
from beam_envlog.operations._expressions._expression import Computed, Expression, parse
from beam_envlog.operations._operation import (
    Edit,
    Operation,
    Uses,
)
from beam_envlog.operations._registry import EDITING, OperationFlag, register


def _assignment(text: str) -> tuple[str, str]:
    name, expression = text.split("=", 1)
    if not name.strip() or not expression.strip() or expression.startswith("="):
        raise ValueError
    return name.strip(), expression.strip()


_ASSIGNMENT = Kind("NAME=EXPR", _assignment, "of the form 'reward=clip(reward, -1, 1)'")


@functools.lru_cache(maxsize=256)
def _target(name: str) -> tuple[str, tuple[Any, ...]]:
    """The field that a name such as `action[:, 6]` means, and the index after it, if it has one."""
    field, bracket, rest = (part.strip() for part in name.partition("["))
    if not all(field.split("/")) or field == METADATA:
        raise UsageError(f"{name!r} cannot name a field. Use one such as action or metadata/success.")
    if field[-1] in "+-*%<>!:&|^":
        raise UsageError(f"{name}= is no assignment. Write it out, as in reward=reward + 1.")
    if "." in field and field.partition(".")[0] in (METADATA, "steps", "observation", "action") and not bracket:
        raise _dots_refused(field)
    if not bracket:
        return field, ()
    index = parse(f"_[{rest}").constant_index()
    if not isinstance(index, tuple) or len(index) < 2 or index[0] not in (slice(None), ...):
        raise UsageError(
            f"{name} cannot be set. Dimensions are set in all rows, as in action[:, 6], and a field in a group is "
            "named with slashes. To change only some rows, use where(condition, new, old)."
        )
    return field.removeprefix("steps.").replace(".", "/"), index


def _dots_refused(name: str) -> UsageError:
    remedy = name.removeprefix("steps.").replace(".", "/")
    return UsageError(f"The name to set is written with slashes: {remedy}, not {name}.")


@register(
    OperationFlag(
        Flag(
            "--set",
            _ASSIGNMENT,
            "Set a field, dimensions such as action[:, 6], or metadata/NAME. Repeatable.",
            ("name", "expression"),
        ),
        (EDITING, 30),
        each=True,
    )
)
@dataclass(frozen=True)
class SetField(Edit):
    """Adds or replaces a field, or with the name `metadata/...` metadata. One value fills every row.

    A name such as `action[:, 6]` or `action[:, 'gripper']` sets only those dimensions.

        SetField("reward", "clip(reward, -1, 1)")
    """

    name: str
    expression: str

    def __post_init__(self) -> None:
        if _target(self.name)[1] and self._field.startswith(f"{METADATA}/"):
            raise UsageError(f"{self.name} cannot be set. Metadata is set as a whole.")
        list(parse(self.expression).results(bare_block(), per_row=True))

    @property
    def _field(self) -> str:
        return _target(self.name)[0]

    @property
    def spans_rows(self) -> bool:
        return parse(self.expression).sees_whole_episode

    @property
    def description(self) -> str:
        return f"set {self.name}={self.expression}"

    @property
    def uses(self) -> Uses:
        return Uses.of(self.expression, names=[self._field] if _target(self.name)[1] else [])

    def narrowed(self, wanted: Collection[str]) -> Operation | None:
        return self if _tree.overlaps(self._field, wanted) or _tasks.can_hold_task(self._field) else None

    def apply(self, block: Block) -> Iterator[Block]:
        is_of_metadata = self._field.startswith(f"{METADATA}/")
        holds_task = _tasks.can_hold_task(self._field)
        uses_task = _task_trail.is_among(block, self.uses.names)
        for run in [block] if is_of_metadata and not (holds_task or uses_task) else block.runs():
            results = [self._with_metadata(run)] if is_of_metadata else self._with_field(run)
            if holds_task:
                yield from _retasking.finished(run, results, self._field)
            else:
                yield from _task_trail.computed(run, results, self._field, self.uses.names) if uses_task else results

    def _with_metadata(self, block: Block) -> Block:
        values = (
            np.array(v) if isinstance(v, tuple | np.ndarray) else v for v in parse(self.expression).by_episode(block)
        )
        trees = (self._with({METADATA: old}, value) for old, value in zip(block.values("metadata"), values))
        return block.replace(
            legend=block.legend.without_notes(self._field), metadata=[tree[METADATA] for tree in trees]
        )

    def _with(self, tree: Tree, value: Any) -> Tree:
        path = _tree.find(tree, self._field) or tuple(self._field.split("/"))
        group, dot, _ = str(path[0]).partition(".")
        if dot and path[0] not in tree and isinstance(tree.get(group), dict | tuple):
            raise _dots_refused(self._field)
        for depth in range(1, len(path)):
            if not isinstance(_tree.get(tree, path[:depth]), dict | tuple | None):
                raise UsageError(
                    f"{self._field} cannot be set, as {_tree.name_of(path[:depth])} is no group. Rename it."
                )
        return _tree.replaced(tree, path, value)

    def _legend(self, computed: Computed) -> Legend:
        before = computed.block.legend
        notes = {self._field + rest: note for rest, note in computed.notes.items()}
        if (old := before.note(self._field)).dimensions and old.dimensions == notes.get(self._field, Note()).dimensions:
            notes[self._field] = notes[self._field]._replace(details=old.details)
        legend = before.without_notes(self._field).with_notes(
            {name: own._replace(role="") for name, own in notes.items()}
        )
        # A field that is changed stays what it was. One that is made under a role's usual name becomes all of that
        # role.
        if self._field in self.uses.names or self._field not in _roles.USUAL_FIELDS.values():
            legend = _roles.stated(legend, {self._field: old.role})
        if computed.goes_with_action and not _tree.is_within(
            self._field, (*legend.action_fields, *FLAGS, "observation")
        ):
            legend = legend.replace(action_fields=(*legend.action_fields, self._field))
        deltas = {
            own.name for name in self.uses.names for own in before.groups.get(name, ()) if own.kind == _groups.DELTA
        }
        is_difference = (
            parse(self.expression).has_difference
            or not set(self.uses.names).isdisjoint(before.difference_fields)
            or any(own.name in deltas and not own.kind for own in legend.groups.get(self._field, ()))
        )
        if is_difference and _tree.is_within(self._field, legend.action_fields):
            legend = legend.replace(difference_fields=(*legend.difference_fields, self._field))
        return legend

    def _within_field(self, computed: Computed) -> Computed:
        """The whole field, with the computed values in the dimensions that are set. Its names stay."""
        block, index = computed.block, _target(self.name)[1]
        column, note = (
            _tree.get(block.columns, _tree.find(block.columns, self._field) or ("",)),
            block.legend.note(self._field),
        )
        if not isinstance(column, np.ndarray) or not isinstance(computed.column, np.ndarray):
            raise UsageError(
                f"{self.description}: episode {block.ids[0]} lacks a field. Use `FillField`, or filter it out."
            )
        old = numbers((self._field,), column, "for some of its dimensions to be set")
        values = numbers((self.expression,), computed.column, "to be set in a vector")
        with np.errstate(all="ignore"):
            fits = old.dtype.kind == "f" or (values.astype(old.dtype) == values).all()
        new = old.astype(old.dtype if fits else np.result_type(old, values))
        try:
            place = by_position(index, note.dimensions or ())
            if not (target := new[place]).size:
                raise IndexError("it names no dimension")
            is_narrower = values.shape[1:] == (1,) and target.ndim == 1
            new[place] = values[:, 0] if is_narrower else along_rows(values, target) if values.ndim == 1 else values
        except (IndexError, ValueError) as error:
            cause = str(error).rstrip(".?")
            raise UsageError(
                f"{self.description}: {self._field} has the shape {list(old.shape[1:])}, and {cause}."
            ) from None
        if old.ndim == 2:
            note = note._replace(groups=self._groups_after(note, computed.members, old.shape[1], place))
            # The components of a rotation that are put into another order take their names along.
            names, given = np.array([note.dimensions or ()], object), computed.notes.get("", Note()).dimensions or ()
            is_rotation = computed.members and all(own and own[0].rotation for own in computed.members)
            if is_rotation and names.size and sorted(given) == sorted(names[place].ravel()):
                names[place] = given
                note = note._replace(dimensions=tuple(names[0]))
        return Computed(block, new, block.legend.goes_with_action((self._field,)), {"": note})

    def _groups_after(self, note: Note, new: _groups.Members, width: int, index: Any) -> _groups.Groups:
        members = list(_groups.members(note.groups, width) or [None] * width)
        places, expression = np.arange(width)[np.newaxis][index].ravel().tolist(), parse(self.expression)
        is_from_itself = expression.names == {self._field} and not expression.has_difference
        for place, member in zip(places, new if len(new) == len(places) else [None] * len(places)):
            members[place] = _following.after_setting(members[place], member, is_from_itself)
        return _groups.of_members(members)

    def _with_field(self, block: Block) -> Iterator[Block]:
        for computed in parse(self.expression).columns(block):
            computed = self._within_field(computed) if _target(self.name)[1] else computed
            part = computed.block.replace(legend=self._legend(computed))
            if isinstance(computed.column, np.ndarray) and computed.column.dtype != object:
                _refuse_loss_on_filler(part, self._field, computed.column, parse(self.expression))
            columns = _rows.blank_filler(part, self._with(part.columns, computed.column))
            if _tree.is_within(self._field, ["reward"]):
                yield _rows.with_totals(part.with_rows(columns))
            elif self._field == "is_terminal":
                _refuse_early_terminals(part, columns)
                ended = part.fact("ending") != "unfinished"
                endings = _facts.endings_of(_facts.flag_at(columns, self._field, part.last_rows), ended)
                yield _with_discounts_as_ended(part, part.with_columns(columns, ending=endings))
            else:
                yield part.with_columns(columns)


def _refuse_loss_on_filler(block: Block, name: str, column: Array, expression: Expression) -> None:
    """Raises if the expression gives something only for the closing row, which has no action."""
    others = {own for own in expression.names if not _tree.is_within(own, (*block.legend.action_fields, METADATA))}
    if not (others and len(block.filler_rows) and _tree.is_within(name, block.legend.action_fields)):
        return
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
    if is_lost.any():
        raise UsageError(
            f"In episode {block.ids[int(is_lost.argmax())]}, {expression.text!r} gives {name} a value on the closing "
            "row, which has no action, so it would be lost. To give it to the action that led there, look a row ahead, "
            "as in shift(is_terminal, 1). To leave that row out, write where(is_last, 0, ...)."
        )


def _with_discounts_as_ended(before: Block, block: Block) -> Block:
    """The last action has the discount 0 exactly where its episode is terminated."""
    discount, is_terminated = block.columns.get("discount"), block.fact("ending") == "terminated"
    has_changed = is_terminated != (before.fact("ending") == "terminated")
    if not isinstance(discount, np.ndarray) or discount.dtype == object or not has_changed.any():
        return block
    discount, last_actions = discount.copy(), np.maximum(block.last_rows - block.fact("has_filler"), block.bounds[:-1])
    discount[last_actions[has_changed]] = along_rows(~is_terminated[has_changed], discount)
    return block.with_columns(block.columns | {"discount": discount})


def _refuse_early_terminals(block: Block, columns: Tree) -> None:
    is_early = _facts.flag_at(columns, "is_terminal", np.arange(block.num_rows)) & ~_rows.marks(
        block.last_rows, block.num_rows
    )
    if is_early.any():
        slot = int(block.bounds.searchsorted(is_early.argmax(), "right")) - 1
        raise UsageError(
            f"In episode {block.ids[slot]}, is_terminal would be set before the last row, where it ends nothing. "
            "`TerminateEpisodes` ends an episode where a condition holds. To keep the rows, give the flag another name."
        )
