"""Evaluates an expression on an episode.

A dot or a bracket only ever looks up a key or a row. No attribute of any Python object is read.
"""

import ast
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import simpleeval

from beam_envlog._model import _columns, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode
from beam_envlog._model._tree import Path
from beam_envlog.operations._common import ends_in_filler

FACTS = ("index", "id", "num_steps", "total_reward", "ending", "source", "split", "metadata")


def _reduction(function: Callable[..., Any], of_nothing: Any = None) -> Callable[..., Any]:
    def reduce(*values: Any) -> Any:
        if any(value is None for value in values):
            return of_nothing
        array = _flat(values[0] if len(values) == 1 else values)
        return function(array) if array.size or of_nothing is not None else None

    return reduce


def _flat(value: Any) -> Array:
    if isinstance(value, Group | dict):
        raise TypeError("a group of fields cannot be reduced, so name one field in it")
    array = np.asarray(value)
    if array.dtype != object or _columns.text_kind(array):
        return array.ravel()
    return np.concatenate([_flat(item) for item in array.flat if item is not None] or [np.zeros(0)])


def _optional(function: Callable[..., Any], otherwise: Any = None) -> Callable[..., Any]:
    """What is missing stays missing, and is neither more nor less than anything."""
    return lambda *values: otherwise if any(value is None for value in values) else function(*values)


def _changes(values: Array) -> Array:
    return np.append((values[1:] != values[:-1]).any(axis=tuple(range(1, values.ndim))), False)


def _contains(item: Any, container: Any) -> Any:
    if isinstance(item, np.ndarray):
        return np.isin(item, container)
    return container is not None and item in (container.keys() if isinstance(container, Group) else container)


def _guarded(plain: Callable[[Any, Any], Any], safe: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """simpleeval's guards against huge results take the length of an array for that of a text."""

    def apply(a: Any, b: Any) -> Any:
        numeric = [value.dtype != object for value in (a, b) if isinstance(value, np.ndarray)]
        if numeric and not all(numeric):
            raise TypeError("arithmetic needs numbers of one shape")
        return plain(a, b) if numeric else safe(a, b)

    return _optional(apply)


def _remainder(a: Any, b: Any) -> Any:
    if isinstance(a, str | bytes):
        raise TypeError("text cannot be formatted")
    return a % b


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _reduction(np.sum, 0),
    "any": _reduction(lambda values: bool(values.any()), False),
    "all": _reduction(lambda values: bool(values.all()), False),
    **{name: _reduction(getattr(np, name)) for name in ("min", "max", "mean", "std", "median")},
    **{name: _optional(getattr(np, name)) for name in ("abs", "sqrt", "isnan", "isfinite")},
    "len": _optional(len, 0),
    "changes": _optional(_changes),
    "startswith": _optional(lambda text, start: str(text).startswith(start), False),
    "endswith": _optional(lambda text, end: str(text).endswith(end), False),
}
OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: _guarded(operator.add, simpleeval.safe_add),
    ast.Mult: _guarded(operator.mul, simpleeval.safe_mult),
    ast.Pow: _guarded(operator.pow, lambda a, b: float(a) ** float(b)),
    ast.Mod: _guarded(operator.mod, _remainder),
    ast.Sub: _optional(operator.sub),
    ast.Div: _optional(np.divide),
    ast.FloorDiv: _optional(np.floor_divide),
    ast.USub: _optional(operator.neg),
    ast.UAdd: _optional(operator.pos),
    ast.Not: lambda value: np.logical_not(value) if isinstance(value, np.ndarray) else not value,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: _optional(operator.lt, False),
    ast.LtE: _optional(operator.le, False),
    ast.Gt: _optional(operator.gt, False),
    ast.GtE: _optional(operator.ge, False),
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: _contains,
    ast.NotIn: lambda item, container: np.logical_not(_contains(item, container)),
}


class Group:
    """A dict or tuple of step fields. It is opaque, so that simpleeval does not walk through it."""

    def __init__(self, tree: Any, path: Path) -> None:
        self.tree, self.path = tree, path

    def keys(self) -> list[Any]:
        return [key for key, child in _tree.children(self.tree) if _tree.pruned(child) is not None]


class Evaluator(simpleeval.SimpleEval):
    def __init__(self, episode: Episode, per_row: bool) -> None:
        super().__init__(OPERATORS, FUNCTIONS, {})
        self._episode, self._per_row = episode, per_row
        self.nodes[ast.Tuple] = self.nodes[ast.List] = lambda node: tuple(map(self._eval, node.elts))

    def _eval_name(self, node: ast.Name) -> Any:
        if node.id in FACTS:
            return getattr(self._episode, node.id)
        steps = Group(self._episode._loaded().columns, ())
        return steps if node.id == "steps" else self._look_up(steps, node.id)

    def _eval_attribute(self, node: ast.Attribute) -> Any:
        return self._look_up(self._eval(node.value), node.attr)

    def _eval_subscript(self, node: ast.Subscript) -> Any:
        return self._look_up(self._eval(node.value), self._eval(node.slice))

    def _look_up(self, holder: Any, key: Any) -> Any:
        if isinstance(holder, Group):
            if (child := _tree.get(holder.tree, (key,))) is None or isinstance(child, np.ndarray):
                return None if child is None else self._values((*holder.path, key), child)
            return Group(child, (*holder.path, key))
        if isinstance(holder, dict):
            return holder.get(key)
        try:
            return None if holder is None or isinstance(key, str) else holder[key]
        except IndexError:  # a row that a short episode lacks
            return None

    def _values(self, path: Path, column: Array) -> Any:
        column = _columns.decoded(column)
        if not self._per_row and ends_in_filler(self._episode, path):
            column = column[:-1]
        if column.dtype != object or not (present := [value for value in column if value is not None]):
            return column if column.dtype != object else None
        if not self._per_row:
            return _columns.from_values(present)
        if isinstance(present[0], np.generic | np.ndarray) and present[0].dtype != object:
            blank = np.zeros_like(present[0]) if present[0].dtype == bool else np.full(present[0].shape, np.nan)
            return _columns.from_values([blank if value is None else value for value in column])
        return column

    def _eval_boolop(self, node: ast.BoolOp) -> Any:
        return _combine(isinstance(node.op, ast.And), map(self._eval, node.values))

    def _eval_compare(self, node: ast.Compare) -> Any:
        values = [self._eval(operand) for operand in (node.left, *node.comparators)]
        return _combine(True, (OPERATORS[type(op)](a, b) for op, a, b in zip(node.ops, values, values[1:])))


def _combine(needs_all: bool, values: Iterator[Any]) -> Any:
    """`and` or `or`, element by element. It stops early where it can, so that steps need not be decoded."""
    result: Any = needs_all
    for value in values:
        if isinstance(value, np.ndarray) and value.ndim:
            result = np.logical_and(result, value) if needs_all else np.logical_or(result, value)
        elif bool(value) != needs_all:
            return np.full_like(result, not needs_all) if isinstance(result, np.ndarray) else not needs_all
    return result
