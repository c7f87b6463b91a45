"""Evaluates a checked expression on a block.

A dot or a bracket only ever looks up a key or a row. No attribute of any Python object is read.
"""

import ast
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from beam_envlog._model import _episode_keys, _groups, _stand_ins, _tree
from beam_envlog._model._block import SCORES, Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import FINAL_STEPS
from beam_envlog._model._legend import METADATA
from beam_envlog._model._tree import Path
from beam_envlog.errors import _suggestion
from beam_envlog.operations._expressions import _following
from beam_envlog.operations._expressions._functions import FUNCTIONS, OPERATORS, contains, negated
from beam_envlog.operations._expressions._values import Each, Group, Rows, for_each, row_by_row
from beam_envlog.operations._scores import _values as _score_values

FACTS = (
    "index",
    "number",
    "id",
    "key",
    "num_steps",
    "total_reward",
    "ending",
    "final_step",
    "source",
    "split",
    METADATA,
)
SCORE = "score."  # A checked expression has one name, with this start, for each score that it mentions.


class MixedTypesError(Exception):
    """The steps are needed, and the block's episodes differ in their types."""


class Evaluator:
    def __init__(self, block: Block, per_row: bool) -> None:
        self._block, self._per_row = block, per_row

    @functools.cached_property
    def _steps(self) -> Group:
        run = next(self._block.runs())
        if len(run) < len(self._block):
            raise MixedTypesError
        return Group(run.columns, ())

    def evaluate(self, node: ast.AST | None) -> Any:
        match node:
            case None:
                return None
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return self._name(name)
            case ast.Attribute(value=holder, attr=key):
                return self._look_up(self.evaluate(holder), key)
            case ast.Subscript(value=holder, slice=key):
                return self._look_up(self.evaluate(holder), self.evaluate(key))
            case ast.Slice(lower=start, upper=stop, step=step):
                return for_each(slice, *map(self.evaluate, (start, stop, step)))
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return for_each(lambda *values: values, *map(self.evaluate, items))
            case ast.Call(func=ast.Name(id=name), args=arguments):
                return self._applied(name, arguments)
            case ast.UnaryOp(op=operator, operand=operand):
                return self._applied(type(operator), [operand])
            case ast.BinOp(left=left, op=operator, right=right):
                return self._applied(type(operator), [left, right])
            case ast.BoolOp(op=operator, values=operands):
                return _combine(isinstance(operator, ast.And), map(self.evaluate, operands))
            case ast.Compare(left=left, ops=operators, comparators=rest):
                values = [self.evaluate(operand) for operand in (left, *rest)]
                return _combine(True, map(self._compare, operators, values, values[1:]))
            case ast.IfExp(test=test, body=chosen, orelse=otherwise):
                condition = self.evaluate(test)
                if (truth := _truth(condition)) is not None:
                    return self.evaluate(chosen if truth else otherwise)
                return FUNCTIONS["where"](condition, self.evaluate(chosen), self.evaluate(otherwise))
        raise TypeError(f"{type(node).__name__} is not allowed")

    def _applied(self, operation: str | type[ast.AST], nodes: list[ast.expr]) -> Any:
        operands = list(map(self.evaluate, nodes))
        result = (FUNCTIONS[operation] if isinstance(operation, str) else OPERATORS[operation])(*operands)
        if isinstance(result, Rows):
            result.members = _following.members_after(operation, operands, result)
        return result

    def _compare(self, operator: ast.AST, a: Any, b: Any) -> Any:
        if isinstance(operator, ast.In | ast.NotIn):
            found = contains(a, b, self._per_row)
            return found if isinstance(operator, ast.In) else negated(found)
        return OPERATORS[type(operator)](a, b)

    def _name(self, name: str) -> Any:
        if name.startswith(SCORE):
            return Each(_score_values.listed(self._block.fact(SCORES)[name.removeprefix(SCORE)]))
        if name == "id":
            return Each(self._block.ids)
        if name == "key":
            return Each(_episode_keys.keys_of(self._block))
        if name == "final_step":
            return Each([FINAL_STEPS[has_filler] for has_filler in self._block.values("has_filler")])
        if name == "total_reward":
            return Each(_total_rewards(self._block), (name,))
        if name in FACTS:
            return Each(self._block.values(name), (name,))
        return self._steps if name == "steps" else self._look_up(self._steps, name)

    def _look_up(self, holder: Any, key: Any) -> Any:
        if isinstance(holder, Group):
            if isinstance(key, Each | Rows):
                raise TypeError("a field's name must be written out")
            child, path = _tree.get(holder.tree, (key,)), (*holder.path, key)
            return self._rows(path, child) if isinstance(child, np.ndarray) else child and Group(child, path)
        if isinstance(holder, Rows) and isinstance(key, tuple) and key[:1] in ((slice(None),), (...,)):
            return _dimensions_of(holder, key)
        found = for_each(_item, holder, key)
        if isinstance(holder, Each | Rows):
            found.labels = holder.labels
        if isinstance(holder, Each) and holder.path and isinstance(key, str):
            found.path = (*holder.path, key)
            found.labels = self._block.legend.note(_tree.name_of(found.path)).labels
        return found

    def _rows(self, path: Path, column: Array) -> Rows:
        block, valid = self._block, None
        if column.dtype == object and column.ndim == 1:
            valid = np.fromiter((value is not None for value in column), bool, len(column))
        goes_with_action = block.legend.goes_with_action(path)
        if goes_with_action and len(block.filler_rows):
            valid = np.ones(len(column), bool) if valid is None else valid
            valid[block.filler_rows] = False
        valid = None if valid is None or valid.all() else valid
        note = block.legend.note(_tree.name_of(path))
        rows = Rows(column, block.bounds, valid, goes_with_action, note.labels, note.dimensions or ())
        if note.groups and rows.values.ndim <= 2:
            rows.members = _groups.members(note.groups, math.prod(rows.values.shape[1:]))
        return rows


def _total_rewards(block: Block) -> list[float | None]:
    """An episode without rewards has no total, and so is neither better nor worse than one with costs."""
    totals = block.values("total_reward")
    if all(totals) or block.unread_rewards is not None or block.legend.rows == "rllib":
        return totals
    has_reward = [_tree.pruned(tree.get("reward")) is not None for tree in block.trees]
    known = has_reward * len(block) if len(has_reward) == 1 else has_reward
    return [total if total or has or length == 1 else None for total, has, length in zip(totals, known, block.lengths)]


def _dimensions_of(rows: Rows, key: tuple[Any, ...]) -> Rows | None:
    """Evaluates `rows[:, ...]`, in which a dimension may be given by its name."""
    first = _stand_ins.first_in(rows.column) if all(isinstance(part, slice) for part in key[1:]) else None
    if first and len(key) <= 1 + len(first.shape):
        crop = _stand_ins.Indexing(key if key[0] is ... else key[1:])
        return rows.like(_stand_ins.changed(rows.column, repr(key), crop))
    names = rows.names if rows.values.shape[1:] == (len(rows.names),) else ()
    key = by_position(key, names)
    try:
        values = rows.values[key]
        picked = np.array([names], object)[key][0] if names and values.ndim <= 2 else ()
    except IndexError:
        return None
    result = rows.like(values, tuple(np.ravel(picked).tolist()))
    result.is_picked = True
    if rows.members and values.ndim <= 2:
        places = np.arange(len(rows.members)).reshape(1, *rows.values.shape[1:])[key]
        result.members = tuple(rows.members[place] for place in places.ravel().tolist())
    return result


def by_position(key: tuple[Any, ...], names: tuple[str, ...]) -> tuple[Any, ...]:
    """The index with positions in place of the names of dimensions."""

    def position(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(position, part))
        if not isinstance(part, str):
            return part
        if not names:
            raise ValueError(f"{part!r} cannot be picked, as that field's dimensions have no names. Use `SetNames`")
        if names.count(part) != 1:
            cause = "names several dimensions." if part in names else f"is not a dimension. {_suggestion(part, names)}"
            raise ValueError(f"{part!r} {cause}")
        return names.index(part)

    return tuple(map(position, key))


def _item(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return holder.get(key)
    try:
        return None if holder is None or isinstance(key, str) else holder[key]
    except IndexError:  # A short episode may lack the row.
        return None


def _truth(value: Any) -> bool | None:
    """What a value counts as in every episode, or None if that differs."""
    values = value.values if isinstance(value, Each) else [value]
    if any(isinstance(item, Rows) or (isinstance(item, np.ndarray) and item.ndim) for item in values):
        return None
    truths = set(map(bool, values))
    return truths.pop() if len(truths) == 1 else None


def _combine(needs_all: bool, values: Iterator[Any]) -> Any:
    """`and` or `or`, element by element. It stops early where it can, so that steps need not be decoded."""

    def both(a: Any, b: Any) -> Any:
        if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
            a, b = (value if isinstance(value, np.ndarray) else bool(value) for value in (a, b))
            return np.logical_and(a, b) if needs_all else np.logical_or(a, b)
        return bool(a and b) if needs_all else bool(a or b)

    result: Any = needs_all
    for value in values:
        if isinstance(value, Rows) and value.valid is not None:  # A null is never true.
            value = value.like(np.logical_and(value.values.T, value.valid).T)
        result = row_by_row(both, result, value)
        if _truth(result) is (not needs_all):
            break
    return result
