"""Columns of vectors that differ in length.

One that was cut from a flat array remembers that array, which spares writers a look at each row.
"""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt


class Packed(NamedTuple):
    values: npt.NDArray[Any]
    lengths: npt.NDArray[np.int64]

    @property
    def extremes(self) -> set[int]:
        return {int(self.lengths.min()), int(self.lengths.max())}


class _Rows(np.ndarray[Any, Any]):
    """Owns the memory of such a column. The column itself is a plain view of it, so users never meet this class.

    NumPy gives a view of that column the column as its base, so a slice is never taken for the whole.
    """

    packed: Packed


def cut(values: npt.NDArray[Any], lengths: npt.NDArray[np.int64]) -> npt.NDArray[Any]:
    """A read-only column of views. `values` is read-only too."""
    ends = np.cumsum(lengths).tolist()
    column = np.fromiter(map(values.__getitem__, map(slice, [0, *ends], ends)), object, len(ends))
    if values.dtype != object:
        owner = _Rows(len(column), object)
        owner[...], owner.packed = column, Packed(values, lengths)
        column = owner.view(np.ndarray)
    column.flags.writeable = False
    return column


def packed(column: npt.NDArray[Any]) -> Packed | None:
    return column.base.packed if isinstance(column.base, _Rows) else None
