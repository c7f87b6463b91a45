"""By how much two columns differ."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _images
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage

_SLICE_ELEMENTS = 1 << 20


@dataclass
class Gap:
    """Of one field, in some episodes.

    Attributes:
        rows: How many differ.
        total: The sum of the absolute differences of all `numbers` in those rows. NaN and the infinities have none.
        first: The index on side A, the id and the row of the first difference.
    """

    episodes: int = 0
    rows: int = 0
    numbers: int = 0
    total: float = 0.0
    largest: float = 0.0
    first: tuple[int, str, int | None] | None = None

    def merge(self, other: "Gap") -> None:
        self.episodes, self.rows = self.episodes + other.episodes, self.rows + other.rows
        self.numbers, self.total = self.numbers + other.numbers, self.total + other.total
        self.largest = max(self.largest, other.largest)
        self.first = min(filter(None, (self.first, other.first)), default=None)

    def as_json(self) -> dict[str, Any]:
        assert self.first
        _, id_, row = self.first
        is_measured = self.numbers and math.isfinite(self.total)
        return {
            "episodes": self.episodes,
            "rows": None if row is None else self.rows,
            "max": self.largest if is_measured else None,
            "mean": self.total / self.numbers if is_measured else None,
            "first": {"id": id_, "step": row},
        }

    def differing_rows(self, a: Array, b: Array) -> Array:
        """A bool for each row of two columns of equal length. It counts the differences as it finds them."""
        if a.dtype == object or b.dtype == object:
            return np.array([self.values_differ(*pair) for pair in zip(a, b)], bool)
        if a.shape != b.shape:
            return np.ones(len(a), bool)
        rows = max(1, _SLICE_ELEMENTS // max(a[:1].size, 1))
        tables = a.reshape(len(a), -1), b.reshape(len(b), -1)
        slices = ((table[start : start + rows] for table in tables) for start in range(0, len(a), rows))
        return np.concatenate([self._measured(*pair) for pair in slices])

    def values_differ(self, a: Any, b: Any) -> bool:
        if isinstance(a, EncodedImage) and isinstance(b, EncodedImage):
            if (a.shape, a.dtype, a.stored_digest()) == (b.shape, b.dtype, b.stored_digest()):
                return False
            if a.shape != b.shape:
                return True
        a, b = _images.pixels_of(a), _images.pixels_of(b)
        if _is_numeric(a) and _is_numeric(b):
            return bool(self.differing_rows(np.asarray(a)[np.newaxis], np.asarray(b)[np.newaxis])[0])
        if _is_sequence(a) and _is_sequence(b):
            return len(a) != len(b) or any([self.values_differ(*pair) for pair in zip(a, b)])  # noqa: C419
        return not _columns.equal(a, b)

    def _measured(self, a: Array, b: Array) -> Array:
        is_unequal = _are_unequal(a, b)
        differs = np.asarray(is_unequal.any(axis=1))
        if differs.any():
            gaps = _distances(a[differs], b[differs])
            is_finite = np.isfinite(gaps)
            if (is_finite & is_unequal[differs]).any():
                gaps = gaps if is_finite.all() else gaps[is_finite]
                self.numbers, self.total = self.numbers + gaps.size, self.total + float(gaps.sum(dtype=np.float64))
                self.largest = max(self.largest, float(gaps.max()))
        return differs


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _are_unequal(a: Array, b: Array) -> Array:
    """NaN equals NaN. An integer that a float has rounded does not equal that float, as it would in NumPy."""
    is_unequal = np.asarray(a != b)
    if a.dtype.kind == b.dtype.kind == "f":
        is_unequal &= ~(np.isnan(a) & np.isnan(b))
    for whole, other in ((a, b), (b, a)):
        if whole.dtype.kind in "iu" and other.dtype.kind == "f":
            with np.errstate(invalid="ignore"):
                is_unequal |= other.astype(whole.dtype) != whole
    return is_unequal


def _distances(a: Array, b: Array) -> Array:
    if a.dtype == b.dtype and a.dtype.kind in "iu":  # This is exact, and quick for pictures.
        return np.asarray((np.maximum(a, b) - np.minimum(a, b)).view(f"u{a.itemsize}"))
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(a.astype(np.float64) - b.astype(np.float64)))
