"""Columns of vectors that differ in length. One that was cut from a flat array remembers it, which spares writers a
look at each row."""

import weakref
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt


class Packed(NamedTuple):
    values: npt.NDArray[Any]
    lengths: npt.NDArray[np.int64]

    @property
    def extremes(self) -> set[int]:
        return {int(self.lengths.min()), int(self.lengths.max())}


_packed: dict[int, Packed] = {}  # by the id of a column, while it lives


def cut(values: npt.NDArray[Any], lengths: npt.NDArray[np.int64]) -> npt.NDArray[Any]:
    """A read-only column of views. `values` is read-only too."""
    ends = np.cumsum(lengths).tolist()
    column = np.fromiter(map(values.__getitem__, map(slice, [0, *ends], ends)), object, len(ends))
    column.flags.writeable = False
    if values.dtype != object:
        _packed[id(column)] = Packed(values, lengths)
        weakref.finalize(column, _packed.pop, id(column))
    return column


def packed(column: npt.NDArray[Any]) -> Packed | None:
    return _packed.get(id(column))
