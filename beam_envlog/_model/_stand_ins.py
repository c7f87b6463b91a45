"""Values that say where a large value is stored, and go through operations in its place.

They look like encoded pictures, which every operation moves from row to row without opening them.
"""

import itertools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from beam_envlog._model import _columns, _images
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage

Change = Callable[[Any], Any]
_KIND = operator.attrgetter("kind")


class PixelsNeeded(BaseException):
    """Something has looked into a stand-in. It is no `Exception`, which a user's function might catch and go on."""

    operation: Any = None  # The loop fills in which operation it was.

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


class Form(NamedTuple):
    """How values are made of the stored ones, and what they are like then."""

    name: str  # This is the stored field. Without one, the values are zeros.
    shape: tuple[int, ...]
    dtype: str
    changes: tuple[Change, ...] = ()


@dataclass(eq=False)
class Kind:
    """What many stand-ins have in common."""

    form: Form
    example: Array | None = None  # Where the values are raw arrays, roles and layouts are decided by this one.
    is_certain: bool = False  # No value has another shape.
    _changed: dict[Hashable, "Kind"] = field(default_factory=dict)

    def column(self, index: int, rows: range) -> Array:
        values = map(StandIn, itertools.repeat(self), itertools.repeat(index), rows)
        return np.fromiter(values, object, len(rows))

    def changed(self, key: Hashable, change: Change) -> "Kind":
        if key not in self._changed:
            self._changed[key] = self._after(change)
        return self._changed[key]

    def _after(self, change: Change) -> "Kind":
        form = self.form
        before = np.zeros(form.shape, form.dtype) if self.example is None else self.example
        after = change(before)
        if not isinstance(after, np.ndarray | EncodedImage) or not after.shape or after.dtype != before.dtype:
            raise PixelsNeeded(form.name)
        if after is before and self.is_certain:
            return self
        example = self.example if after is before else after if isinstance(after, np.ndarray) else None
        return Kind(form._replace(shape=after.shape, changes=(*form.changes, change)), example)


class StandIn(EncodedImage):
    """For the value in one row of the source episode with this index."""

    __slots__ = ("index", "kind", "row")
    encoding = ""
    nbytes = pixel_bytes = 64

    def __init__(self, kind: Kind, index: int, row: int) -> None:
        self.kind, self.index, self.row = kind, index, row
        _, self.shape, self.dtype, _ = kind.form

    def is_plainly_like(self, others: list[Any]) -> bool:
        try:
            return list(map(_KIND, others)).count(self.kind) == len(others)
        except AttributeError:
            return False

    def as_example(self) -> Any:
        return self if self.kind.example is None else self.kind.example

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise PixelsNeeded(self.kind.form.name)

    pixels = picture = pixels_of_all = scaled = stored_digest = _refuse

    @property
    def data(self) -> bytes:
        self._refuse()


def first_in(column: Array) -> StandIn | None:
    """A column may begin with the black pictures that fill its gaps."""
    values = column if _columns.is_encoded(column) else ()
    return next((value for value in values if type(value) is StandIn), None)


def changed(column: Array, key: Hashable, change: Change) -> Array:
    """Changes each value. A stand-in only notes the change, which `key` tells from all others."""
    kinds = {value.kind for value in column if type(value) is StandIn} if column.dtype == object else ()
    later = {kind: kind.changed(key, change) for kind in kinds}

    def result(value: Any) -> Any:
        if type(value) is StandIn:
            return StandIn(later[value.kind], value.index, value.row)
        return None if value is None else change(value)

    return _columns.object_array(list(map(result, column)))


@dataclass(frozen=True)
class Indexing:
    """The change that `field[:, ...]` makes to each value, such as a crop."""

    key: tuple[Any, ...]

    def __call__(self, value: Any) -> Any:
        return np.array(_images.pixels_of(value)[self.key], order="C")
