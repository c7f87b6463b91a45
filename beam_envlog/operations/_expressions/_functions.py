"""The functions and operators of expressions. What is missing stays missing, and is neither more nor less."""

import ast
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _tree
from beam_envlog._model._columns import Array
from beam_envlog._system._limits import MAX_EXPRESSION_ITEMS
from beam_envlog.errors import _suggestion
from beam_envlog.operations._common import along_rows
from beam_envlog.operations._expressions._values import Each, Group, Rows, for_each, is_written_list, row_by_row

Function = Callable[..., Any]


def _optional(function: Function, otherwise: Any = None) -> Function:
    def apply(*values: Any) -> Any:
        for value in values:
            if value is None:
                return otherwise
        return function(*values)

    return apply


def _by_row(function: Function, otherwise: Any = None) -> Function:
    return functools.partial(row_by_row, _optional(function, otherwise))


def _flat(value: Any) -> Array:
    if isinstance(value, Group | dict):
        raise TypeError("a group of fields cannot be reduced, so name one field in it")
    array = np.asarray(value)
    if array.dtype != object or _columns.text_kind(array):
        return array.ravel()
    return np.concatenate([_flat(item) for item in array.flat if item is not None] or [np.zeros(0)])


def _reduction(function: Function, of_nothing: Any = None, at_once: np.ufunc | None = None) -> Function:
    def reduce(*values: Any) -> Any:
        array = _flat(values[0] if len(values) == 1 else values)
        return function(array) if array.size or of_nothing is not None else None

    def apply(*values: Any) -> Any:
        if at_once and len(values) == 1 and isinstance(values[0], Rows):
            present, bounds = values[0].present()
            if present.dtype != object and present.size and np.diff(bounds).all():
                return Each(list(at_once.reduceat(present.reshape(-1), bounds[:-1] * present[0].size)))
        return for_each(_optional(reduce, of_nothing), *values)

    return apply


def _numbers(rows: Rows) -> Array:
    if rows.values.dtype == object:
        raise TypeError("arithmetic needs numbers of one shape")
    return rows.values


def _with_next(function: Function) -> Function:
    """Sets each row against the next that has a value. An episode's last gives zero."""

    def apply(rows: Any) -> Any:
        if isinstance(rows, bool | np.bool_):  # This comes of a comparison with a field that the episode lacks.
            return False
        if not isinstance(rows, Rows):
            return for_each(_optional(lambda values: apply(Rows(values, np.array([0, len(values)]))).values), rows)
        present, bounds = rows.present()
        following = np.minimum(np.arange(len(present)) + 1, np.repeat(bounds[1:], np.diff(bounds)) - 1)
        found = function(present[following], present)
        found[bounds[1:][np.diff(bounds) > 0] - 1] = 0
        result = np.zeros((len(rows.values), *found.shape[1:]), found.dtype)
        result[slice(None) if rows.valid is None else rows.valid] = found
        return rows.like(result, rows.names if result.shape == rows.values.shape else ())

    return apply


def _differs(following: Array, values: Array) -> Any:
    return (following != values).any(axis=tuple(range(1, values.ndim)))


def _difference(following: Array, values: Array) -> Any:
    return np.subtract(following, values, dtype=np.int64 if values.dtype.kind in "biu" else None)


def _norm(value: Any) -> Any:
    if not isinstance(value, Rows):
        return for_each(_optional(lambda vector: np.linalg.norm(_flat(vector))), value)
    values = _numbers(value)
    lengths = np.sqrt(np.square(values, dtype=np.float64).sum(axis=tuple(range(1, values.ndim))))
    return value.like(lengths.astype(np.float32) if values.dtype == np.float32 else lengths)


def _joined_dtype(values: tuple[Any, ...], arrays: list[Array]) -> np.dtype[Any]:
    """Numbers that are written out take the type of the fields beside them, if that can hold them."""
    is_written = [type(value) in (bool, int, float) or is_written_list(value) for value in values]
    stored = [array for array, written in zip(arrays, is_written) if not written]
    dtype = np.result_type(*(stored or arrays))
    for array in (array for array, written in zip(arrays, is_written) if written):
        with np.errstate(all="ignore"):
            cast = array.astype(dtype) if dtype.kind in "biuf" and array.dtype.kind in "biuf" else array
        if dtype.kind == "f":
            fits = (np.isfinite(cast) == np.isfinite(array)).all()
        else:
            fits = array.dtype.kind in ("b" if dtype.kind == "b" else "biu") and (cast == array).all()
        dtype = dtype if fits else np.result_type(dtype, array)
    return dtype


def _joined_names(parts: tuple[Any, ...], tables: list[Any]) -> tuple[str, ...]:
    """If any part has names, the dimensions of the others are named by their positions."""
    names: list[str] = []
    for part, table in zip(parts, tables):
        width = np.shape(table)[-1] if np.ndim(table) else 1
        has_names = isinstance(part, Rows) and len(part.names) == width
        names += part.names if has_names else [f"dimension_{len(names) + offset}" for offset in range(width)]
    return tuple(_tree.unique_names(names)) if any(isinstance(part, Rows) and part.names for part in parts) else ()


def _concat(*parts: Any) -> Any:
    def join(*values: Any) -> Array:
        arrays = [np.asarray(value) for value in values]
        dtype = _joined_dtype(values, arrays)
        if dtype.kind not in "biuf":
            raise TypeError("concat joins numbers")
        if dtype.kind == "f" and any(a.dtype.kind in "iu" and _columns.float_bits(a) > 64 for a in arrays):
            raise ValueError("concat would round these integers")
        rows = next((array.shape[:1] for array in arrays if array.ndim > 1), ())
        return np.concatenate([np.broadcast_to(a, (*rows, a.shape[-1] if a.ndim else 1)) for a in arrays], -1).astype(
            dtype
        )

    if any(isinstance(part, Group) for part in parts):
        raise TypeError("a group of fields cannot be joined, so name each field in it")
    rows = [part for part in parts if isinstance(part, Rows)]
    if not rows or any(part is None for part in parts):
        return for_each(_optional(join), *parts)
    lengths = np.diff(rows[0].bounds)

    def table(part: Any) -> Any:
        if isinstance(part, Each):
            return np.repeat(np.array(part.values).reshape(len(lengths), -1), lengths, axis=0)
        return _numbers(part).reshape(len(part.values), -1) if isinstance(part, Rows) else part

    masks = [part.valid for part in rows if part.valid is not None]
    valid = np.logical_and.reduce(masks) if masks else None
    tables, goes_with_action = list(map(table, parts)), any(part.goes_with_action for part in rows)
    joined = Rows(join(*tables), rows[0].bounds, valid, goes_with_action, names=_joined_names(parts, tables))
    joined.is_picked = len(parts) > 1 and any(part.is_picked for part in rows)
    return joined


def _pad(vector: Any, width: Any) -> Any:
    if vector is None:
        return None
    if not isinstance(vector, Rows) or type(width) is not int:
        raise TypeError("pad takes a step field and a whole number, as in pad(action, 32)")
    have = math.prod(_numbers(vector).shape[1:])
    if vector.values.ndim > 2 or not have <= width <= MAX_EXPRESSION_ITEMS:
        raise ValueError(f"values of shape {list(vector.values.shape[1:])} cannot be padded to {width} numbers")
    return _concat(vector, *[(False,) * (width - have)] * (width > have))


def _shift(rows: Any, count: Any) -> Any:
    """Past an episode's first or last value, that value repeats. Filler and nulls are passed over, and stay."""
    if rows is None:
        return None
    if not isinstance(rows, Rows) or type(count) is not int:
        raise TypeError("shift takes a step field and a whole number of rows, as in shift(action, 1)")
    present = np.arange(len(rows.column)) if rows.valid is None else np.flatnonzero(rows.valid)
    bounds = present.searchsorted(rows.bounds)
    first, last = (np.repeat(edges, np.diff(bounds)) for edges in (bounds[:-1], bounds[1:] - 1))
    sources, count = np.arange(len(rows.column)), max(-len(present), min(count, len(present)))
    sources[present] = present[np.clip(np.arange(len(present)) + count, first, last)]
    return Rows(rows.column[sources], rows.bounds, rows.valid, rows.goes_with_action, rows.labels, rows.names)


def _on_text(function: Function, dtype: Any) -> Function:
    def apply(text: Any, *arguments: Any) -> Any:
        if not isinstance(text, np.ndarray):
            return function(text, *arguments)
        known = {value: value and function(value, *arguments) for value in {None} & set(text.flat)}
        known |= {value: function(value, *arguments) for value in set(text.flat) - {None}}
        return np.array([known[value] for value in text.flat], dtype).reshape(text.shape)

    return apply


def _lower(text: Any) -> Any:
    if not isinstance(text, str | bytes):
        raise TypeError("lower needs text")
    return text.lower()


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if not isinstance(condition, np.ndarray):
        return chosen if condition else otherwise
    choices = (np.array(value, object) if isinstance(value, str | None) else value for value in (chosen, otherwise))
    return np.where(condition, *choices)


def _where_by_row(condition: Any, chosen: Any, otherwise: Any) -> Any:
    vector = next((value for value in (chosen, otherwise) if isinstance(value, tuple)), None)
    if isinstance(condition, Rows) and vector is not None:
        condition = condition.like(along_rows(condition.values, np.array([vector])))
    return row_by_row(_where, condition, chosen, otherwise)


def _in_floats(function: np.ufunc) -> Function:
    """NumPy would give half precision for small integers, and would take a further argument as the place to write."""

    def apply(*values: Any) -> Any:
        if len(values) != function.nin:
            raise TypeError(f"{function.__name__} takes {'two values' if function.nin == 2 else 'one value'}")
        is_whole = [isinstance(own, np.ndarray | np.generic) and own.dtype.kind in "biu" for own in values]
        return function(*(own.astype(np.float64) if whole else own for own, whole in zip(values, is_whole)))

    return apply


_ELEMENTARY = ("sin", "cos", "arcsin", "arccos", "arctan2", "exp", "log")
FUNCTIONS: dict[str, Function] = {
    "sum": _reduction(np.sum, 0),
    "any": _reduction(lambda values: bool(values.any()), False, np.logical_or),
    "all": _reduction(lambda values: bool(values.all()), False, np.logical_and),
    "min": _reduction(np.min, at_once=np.minimum),
    "max": _reduction(np.max, at_once=np.maximum),
    **{name: _reduction(getattr(np, name)) for name in ("mean", "std", "median")},
    **{name: _by_row(getattr(np, name)) for name in ("abs", "sqrt", "isnan", "isfinite", "clip")},
    **{name: _by_row(_in_floats(getattr(np, name))) for name in _ELEMENTARY},
    "len": functools.partial(for_each, _optional(len, 0)),
    "changes": _with_next(_differs),
    "diff": _with_next(_difference),
    "norm": _norm,
    "concat": _concat,
    "pad": _pad,
    "shift": _shift,
    "where": _where_by_row,
    "lower": _by_row(_on_text(_lower, object)),
    "startswith": _by_row(_on_text(lambda text, start: str(text).startswith(start), bool), False),
    "endswith": _by_row(_on_text(lambda text, end: str(text).endswith(end), bool), False),
}
REDUCTIONS = ("sum", "mean", "std", "median", "min", "max")


def _items(value: Any) -> int:
    if isinstance(value, tuple | list):
        return max(1, sum(map(_items, value)))
    return len(value) if isinstance(value, str | bytes) else int(np.size(value)) if np.ndim(value) else 1


def _without_wrapping(function: Function) -> Function:
    """Small integers are widened for the arithmetic. They keep their type where it holds every result."""

    def apply(*values: Any) -> Any:
        typed = [own for own in values if isinstance(own, np.ndarray | np.generic)]
        if not typed or any(own.dtype.kind not in "iu" for own in typed) or min(own.itemsize for own in typed) == 8:
            return function(*values)
        result = function(
            *(own.astype(np.int64) if any(own is one for one in typed) and own.itemsize < 8 else own for own in values)
        )
        narrow = result.astype(np.result_type(*typed)) if result.dtype.kind == "i" else result
        return narrow if (narrow == result).all() else result

    return apply


def _arithmetic(function: Function) -> Function:
    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
            if any(isinstance(value, str | bytes) or getattr(value, "dtype", None) == "O" for value in (a, b)):
                raise TypeError("arithmetic needs numbers of one shape")
        elif function is operator.pow:
            return float(a) ** float(b)
        elif sequences := [value for value in (a, b) if isinstance(value, str | bytes | tuple | list)]:
            if function is operator.mod:
                raise TypeError("text cannot be formatted")
            times = next((value for value in (a, b) if isinstance(value, int | np.integer)), 1)
            if sum(map(_items, sequences)) * int(times) > MAX_EXPRESSION_ITEMS:
                raise ValueError(f"a text or list would pass the limit of {MAX_EXPRESSION_ITEMS:,} items")
        return _without_wrapping(function)(a, b)

    return _by_row(apply)


def _as_numbers(value: Any, other: Any) -> Any:
    """A label's number in place of its name, if `other` has labels."""
    labels = getattr(other, "labels", ())
    if labels and isinstance(value, tuple):
        return tuple(_as_numbers(item, other) for item in value)
    if labels and isinstance(value, str) and value not in labels:
        raise ValueError(f"{value!r} is not a label. {_suggestion(value, labels)}")
    return labels.index(value) if labels and isinstance(value, str) else value


def _equality(function: Function) -> Function:
    return lambda a, b: row_by_row(function, _as_numbers(a, b), _as_numbers(b, a))


def _holds(item: Any, container: Any) -> Any:
    if isinstance(item, np.ndarray):
        return np.isin(item, container)
    return container is not None and item in (container.keys() if isinstance(container, Group) else container)


def _has_text(text: Any, part: str) -> bool:
    return part.encode() in text if isinstance(text, bytes) else part in text


def contains(item: Any, container: Any, per_row: bool) -> Any:
    """Looks inside each text of a step field. Unless `per_row`, it is enough that one row has the item."""
    item, container = _as_numbers(item, container), _as_numbers(container, item)
    if not isinstance(container, Rows) or isinstance(item, Rows):
        return (
            row_by_row(_holds, item, container) if isinstance(container, tuple) else for_each(_holds, item, container)
        )
    if container.values.dtype == object and not all(isinstance(v, str | bytes | None) for v in container.values.flat):
        found = container.like(np.array([row is not None and item in _flat(row) for row in container.values]))
    else:
        is_text = container.values.dtype == object
        found = row_by_row(_on_text(_has_text, bool) if is_text else operator.eq, container, item)
    found = found.like(np.asarray(found.values.reshape(len(found.values), -1).any(axis=1)))
    return found if per_row else FUNCTIONS["any"](found)


def _not(value: Any) -> Any:
    return np.logical_not(value) if isinstance(value, np.ndarray) else not value


def _is(a: Any, b: Any) -> Any:
    return for_each(operator.is_, *(Group({}, ()) if isinstance(value, Rows) else value for value in (a, b)))


def negated(value: Any) -> Any:
    return row_by_row(_not, value)


OPERATORS: dict[type[ast.AST], Function] = {
    ast.Add: _arithmetic(operator.add),
    ast.Mult: _arithmetic(operator.mul),
    ast.Pow: _arithmetic(operator.pow),
    ast.Mod: _arithmetic(operator.mod),
    ast.Sub: _by_row(_without_wrapping(operator.sub)),
    ast.Div: _by_row(np.divide),
    ast.FloorDiv: _by_row(np.floor_divide),
    ast.USub: _by_row(_without_wrapping(operator.neg)),
    ast.UAdd: _by_row(operator.pos),
    ast.Not: negated,
    ast.Eq: _equality(operator.eq),
    ast.NotEq: _equality(operator.ne),
    ast.Lt: _by_row(operator.lt, False),
    ast.LtE: _by_row(operator.le, False),
    ast.Gt: _by_row(operator.gt, False),
    ast.GtE: _by_row(operator.ge, False),
    ast.Is: _is,
    ast.IsNot: lambda a, b: negated(_is(a, b)),
}
