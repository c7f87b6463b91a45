"""The statistics of one numeric field."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._model._sketch import Sketch

_LARGE_TENSOR = 1024
_MOST_CHANNELS = 16
_MOST_DIMENSIONS = 16384
_SLICE_ELEMENTS = 1 << 21
_BINS = 20
_SUMS = ("count", "nan", "infinite", "mean", "squares", "low", "high")


def dimensions_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the statistics: that of the value, but per channel or pooled for a large tensor."""
    if math.prod(shape) < _LARGE_TENSOR or (len(shape) == 1 and shape[0] <= _MOST_DIMENSIONS):
        return shape
    return shape[-1:] if shape[-1] <= _MOST_CHANNELS else ()


class Numbers:
    """Moments, extremes and quantiles of the finite values in each dimension."""

    def __init__(self, shape: tuple[int, ...], capacity: int | None = None) -> None:
        self.shape, size = shape, math.prod(shape)
        self.count, self.nan, self.infinite = np.zeros((3, size), np.int64)
        self.mean, self.squares = np.zeros((2, size))  # The squares are of the distances from the mean.
        self.low, self.high = np.full(size, np.inf), np.full(size, -np.inf)
        self.sketch = Sketch(capacity or min(8192, max(256, (1 << 19) // max(size, 1))))

    def add(self, values: Array) -> None:
        table = values.reshape(-1, len(self.count))
        rows = max(1, _SLICE_ELEMENTS // table.shape[1])
        if table.dtype == np.uint8 and table.shape[1] <= _MOST_CHANNELS and len(table) > 1 << 16:
            parts = (table[start : start + rows] for start in range(0, len(table), rows))
            self.add_counts(np.sum([[np.bincount(row, minlength=256) for row in part.T] for part in parts], axis=0))
            return
        with np.errstate(all="ignore"):
            for start in range(0, len(table), rows):
                self._add_values(np.array(table[start : start + rows].T, np.float64, order="C"))

    def _add_values(self, values: Array) -> None:
        finite = np.isfinite(values)
        count = finite.sum(axis=1)
        where: Any = True
        if not finite.all():
            nan = np.isnan(values).sum(axis=1)
            self.nan += nan
            self.infinite += values.shape[1] - count - nan
            values[~finite], where = np.nan, finite
        mean = values.sum(axis=1, where=where) / np.maximum(count, 1)
        squares = np.square(values - mean[:, np.newaxis]).sum(axis=1, where=where)
        self.absorb(count, mean, squares, np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1))
        self.sketch.add(values)

    def add_counts(self, counts: Array) -> None:
        """Adds `counts[d, v]` times the byte `v` to the dimension `d`."""
        levels, count = np.arange(256.0), counts.sum(axis=1)
        mean, seen = counts @ levels / count, np.where(counts, levels, np.nan)
        squares = (counts * np.square(levels - mean[:, np.newaxis])).sum(axis=1)
        self.absorb(count, mean, squares, np.nanmin(seen, axis=1), np.nanmax(seen, axis=1))
        self.sketch.add_counts(counts)

    def absorb(self, count: Array, mean: Array, squares: Array, low: Array, high: Array) -> None:
        """Chan's update, which stays accurate where the mean dwarfs the deviation."""
        with np.errstate(all="ignore"):
            share, gap = count / np.maximum(self.count + count, 1), mean - self.mean
            self.squares = self.squares + squares + gap * (self.count * share) * gap
            self.mean, self.count = self.mean + gap * share, self.count + count
        self.low, self.high = np.fmin(self.low, low), np.fmax(self.high, high)

    def merged(self, other: "Numbers") -> "Numbers":
        """Values of different shapes have no dimensions in common, so they are pooled."""
        if self.shape != other.shape:
            return self.pooled().merged(other.pooled())
        self.absorb(other.count, other.mean, other.squares, other.low, other.high)
        self.nan, self.infinite = self.nan + other.nan, self.infinite + other.infinite
        self.sketch.merge(other.sketch)
        return self

    def pooled(self) -> "Numbers":
        if not self.shape:
            return self
        result = Numbers(())
        for parts in zip(self.count, self.mean, self.squares, self.low, self.high):
            result.absorb(*parts)
        result.nan, result.infinite = self.nan.sum(keepdims=True), self.infinite.sum(keepdims=True)
        result.sketch = self.sketch.pooled()
        return result

    def to_arrays(self) -> dict[str, Array]:
        levels = {str(level): values for level, values in self.sketch.levels.items()}
        return {name: getattr(self, name).reshape(self.shape) for name in _SUMS} | levels

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Numbers":
        numbers = cls(arrays["count"].shape)
        vars(numbers).update({name: arrays[name].ravel() for name in _SUMS})
        numbers.sketch.levels = {int(name): values for name, values in arrays.items() if name not in _SUMS}
        return numbers

    def moments(self) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            varies = self.low < self.high  # Rounding would give a constant a deviation near 1e-17.
            deviation = np.where(varies, np.sqrt(self.squares / self.count), 0)
        return {"mean": np.where(varies, self.mean, self.low), "std": deviation, "min": self.low, "max": self.high}

    def result(self) -> dict[str, Any]:
        """Plain JSON values, with null for a dimension that has no finite value."""
        if not self.count.any():
            blank = np.full(self.shape, None).tolist()
            described: dict[str, Any] = dict.fromkeys(("mean", "std", "min", "max", "q01", "median", "q99"), blank)
            described["histogram"] = {"edges": [], "counts": [], "integers": False}
        else:
            with np.errstate(all="ignore"):
                q01, median, q99 = self.sketch.quantiles((0.01, 0.5, 0.99))
                histogram = self.sketch.histogram(self.low.min(), self.high.max(), _BINS)
            described = {
                name: np.where((self.count > 0) & np.isfinite(values), values.astype(object), np.array(None))
                .reshape(self.shape)
                .tolist()
                for name, values in (self.moments() | {"q01": q01, "median": median, "q99": q99}).items()
            }
            described["histogram"] = histogram
        counted = {"finite_count": self.count, "nan_count": self.nan, "infinite_count": self.infinite}
        return described | {name: values.reshape(self.shape).tolist() for name, values in counted.items()}
