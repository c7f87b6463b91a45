"""Nests the decoder's columns as they were logged, for a block of episodes or for each one by its own types."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _ragged
from beam_envlog._model._columns import Array
from beam_envlog._model._tree import Path, Tree, key_order

_MOST_CELLS_PER_VALUE = 64  # This bounds the columns of a group whose keys come and go.


@dataclass
class Variant:
    """The rows in which a field had one form, and its values there."""

    name: str  # It is "none", "dict", "tuple", "array" or "other".
    rows: Array
    values: Any
    bounds: Array  # These are the bounds of the episodes.
    is_ragged: bool = False  # Its values are arrays of several shapes.

    @cached_property
    def cuts(self) -> list[int]:
        cuts: list[int] = self.rows.searchsorted(self.bounds).tolist()
        return cuts

    def after_first_rows(self, bounds: Array) -> "Variant | None":
        """Without each episode's first row. The episodes then have these bounds."""
        places = self.rows.searchsorted(firsts := self.bounds[:-1].astype(self.rows.dtype))
        dropped = places[self.rows.take(places, mode="clip") == firsts]
        if len(dropped) == len(self.rows):
            return None
        values = np.delete(self.values, dropped, axis=0) if len(dropped) and self.values is not None else self.values
        if len(self.rows) - len(dropped) == bounds[-1]:  # This is the usual case, in which it has every row.
            return Variant(self.name, np.arange(bounds[-1], dtype=self.rows.dtype), values, bounds, self.is_ragged)
        rows = np.delete(self.rows, dropped)
        return Variant(self.name, rows - firsts.searchsorted(rows), values, bounds, self.is_ragged)


@dataclass
class LoggedField:
    bounds: Array
    forms: list[Variant] = field(default_factory=list)
    children: dict[Any, "LoggedField"] = field(default_factory=dict)

    def without_first_rows(self) -> "LoggedField":
        """The field as it is after each episode's first step, with the rows numbered anew."""
        return self.after_first_rows(self.bounds - np.arange(len(self.bounds)))

    def after_first_rows(self, bounds: Array) -> "LoggedField":
        forms = filter(None, (form.after_first_rows(bounds) for form in self.forms))
        return LoggedField(
            bounds, list(forms), {key: own.after_first_rows(bounds) for key, own in self.children.items()}
        )

    def all_forms(self) -> Iterator[Variant]:
        """The forms that hold values, here and below."""
        yield from (form for form in self.forms if form.values is not None)
        for child in self.children.values():
            yield from child.all_forms()

    def is_regular(self) -> bool:
        """Whether every row has the same fields, of the same types."""
        forms = [form for form in self.forms if form.name != "none"]
        if len(forms) != 1 or len(forms[0].rows) != self.bounds[-1]:
            return not forms or self._is_promoted(forms)
        if forms[0].name == "array":
            return forms[0].values.dtype != object or _columns.text_kind(forms[0].values) is not None
        return forms[0].name != "other" and all(child.is_regular() for child in self.children.values())

    def is_shareable(self) -> bool:
        """Whether one column can serve all episodes, although it has gaps or its numbers vary in shape."""
        forms = [form for form in self.forms if form.name != "none"]
        if len(forms) == 1 and forms[0].name in ("dict", "tuple"):
            counts = [sum(len(form.rows) for form in child.forms) for child in self.children.values()]
            is_crowded = len(counts) * self.bounds[-1] > _MOST_CELLS_PER_VALUE * max(sum(counts), self.bounds[-1])
            return not is_crowded and all(child.is_shareable() for child in self.children.values())
        if self.is_regular():
            return True
        if not all(form.name == "array" for form in forms):
            return False
        samples = [np.asarray(form.values[0]) for form in forms]
        if len({(sample.dtype, sample.ndim) for sample in samples}) > 1 or samples[0].dtype.kind not in "biuf":
            return False
        return all(form.values.dtype != object or form.is_ragged for form in forms)

    def _is_promoted(self, forms: list[Variant]) -> bool:
        """Whether its numbers are of several dtypes, all of which each episode has."""
        return (
            all(form.name == "array" and form.values.dtype != object for form in forms)
            and sum(len(form.rows) for form in forms) == self.bounds[-1]
            and len({form.values.shape[1:] for form in forms}) == 1
            and all(np.diff(form.rows.searchsorted(self.bounds)).all() for form in forms)
            and all(form.values.dtype.kind not in "iu" or _columns.float_bits(form.values) <= 64 for form in forms)
        )

    def block_columns(self) -> Tree:
        """The columns of all rows of a field that is regular or shareable."""
        forms, rows = [form for form in self.forms if form.name != "none"], int(self.bounds[-1])
        if not forms:
            return None
        if forms[0].name != "array":
            return _nest(
                forms[0].name, {key: child.block_columns() for key, child in self.children.items() if child.forms}
            )
        if len(forms[0].rows) == rows:
            return forms[0].values
        if self._is_promoted(forms):
            column = np.empty((rows, *forms[0].values.shape[1:]), np.result_type(*(form.values for form in forms)))
        else:
            column = np.full(rows, None, object)
        for form in forms:
            column[form.rows] = _columns.object_array(form.values) if column.dtype == object else form.values
        return column

    def episode_columns(self, episode: int) -> Tree:
        """The columns of one episode. Its neighbours have no say in their types."""
        forms = [form for form in self.forms if form.name != "none" and form.cuts[episode] < form.cuts[episode + 1]]
        if not forms:
            return None
        if len(forms) == 1 and forms[0].values is None:
            own = {key: child for key, child in self.children.items() if child.appears_in(episode)}
            return _nest(forms[0].name, {key: child.episode_columns(episode) for key, child in own.items()})
        if all(form.name == "array" and form.values.dtype != object for form in forms):
            column = self._numbers(forms, episode)
            if column is not None:
                return column
        return _columns.from_values(self._values(episode))

    def appears_in(self, episode: int) -> bool:
        return any(form.cuts[episode] < form.cuts[episode + 1] for form in self.forms)

    def _numbers(self, forms: list[Variant], episode: int) -> Array | None:
        """The quick way for numbers of one shape: all there, or of one dtype with gaps."""
        start, stop = self.bounds[episode : episode + 2].tolist()
        spans = [slice(form.cuts[episode], form.cuts[episode + 1]) for form in forms]
        parts = [form.values[span] for form, span in zip(forms, spans)]
        if sum(map(len, parts)) < stop - start:
            if len(parts) > 1:
                return None
            column, parts = np.full(stop - start, None, object), [_columns.object_array(parts[0])]
        elif len(parts) == 1:
            return np.asarray(parts[0])
        elif len({part.shape[1:] for part in parts}) > 1 or any(
            part.dtype.kind in "iu" and _columns.float_bits(part) > 64 for part in parts
        ):
            return None
        else:
            column = np.empty((stop - start, *parts[0].shape[1:]), np.result_type(*(part.dtype for part in parts)))
        for form, span, part in zip(forms, spans, parts):
            column[form.rows[span] - start] = part
        return column

    def _values(self, episode: int) -> list[Any]:
        values: list[Any] = [None] * int(self.bounds[episode + 1] - self.bounds[episode])
        for row, value in self.values_by_row(episode).items():
            values[row] = value
        return values

    def values_by_row(self, episode: int) -> dict[int, Any]:
        children = {key: child.values_by_row(episode) for key, child in self.children.items()}
        present: dict[int, Any] = {}
        for form in self.forms:
            span = slice(form.cuts[episode], form.cuts[episode + 1])
            rows = (form.rows[span] - self.bounds[episode]).tolist()
            if form.values is not None:
                present.update(zip(rows, form.values[span]))
                continue
            for row in rows:
                items = {key: child[row] for key, child in children.items() if row in child}
                present[row] = None if form.name == "none" else _nest(form.name, items)
        return present


def _nest(container: str, items: dict[Any, Any]) -> Tree:
    if container == "dict":
        return items
    return tuple(map(items.get, range(max(items, default=-1) + 1)))  # The tuple has gaps where fields are not wanted.


def nest_columns(columns: list[tuple[Any, ...]], bounds: Array) -> dict[Path, LoggedField]:
    """Every field and group of the decoder's output, by its path."""
    fields: dict[Path, LoggedField] = {}
    for path, name, rows, values, shapes in columns:
        if path not in fields:
            fields[path] = LoggedField(bounds)
            if path:
                fields[path[:-1]].children[path[-1]] = fields[path]
        if shapes is not None:
            values = _ragged.cut(_columns.frozen(values), shapes.prod(axis=1))
            if shapes.shape[1] > 1:
                values = _columns.object_array(list(map(np.reshape, values, shapes.tolist())))
        fields[path].forms.append(
            Variant(name, rows, None if values is None else _columns.frozen(values), bounds, shapes is not None)
        )
    for nested in fields.values():
        if len(nested.children) > 1:
            nested.children = {key: nested.children[key] for key in sorted(nested.children, key=key_order)}
    return fields
