"""The statistics of one numeric field."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from beam_envlog._model._columns import Array

_LARGE_TENSOR = 1024
_MOST_CHANNELS = 16
_MOST_DIMENSIONS = 16384
_SLICE_ELEMENTS = 1 << 21
_MOST_COUNTED = 256
_BINS = 20
_SUMS = ("count", "nan", "infinite", "mean", "squares", "low", "high")


class Sketch:
    """Level `i` holds values that each stand for `2**i`, a row for each dimension. NaN stands for no value.

    A level that outgrows `capacity` is sorted, and every other value moves up. Until then the quantiles are exact.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.levels: dict[int, Array] = {}
        self._turn = 0

    def add(self, values: Array, level: int = 0) -> None:
        held = self.levels.get(level)
        values = values if held is None else np.concatenate([held, values], axis=1)
        if values.shape[1] <= self._capacity:
            self.levels[level] = values
            return
        jump = max(1, (values.shape[1] // self._capacity).bit_length() - 1)
        step = 1 << jump
        spare = values.shape[1] % step
        self.levels[level] = values[:, :spare].copy()
        self._turn ^= 1  # The two middle values take turns, so that neither tail is favoured.
        self.add(np.sort(values[:, spare:], axis=1)[:, step // 2 - self._turn :: step].copy(), level + jump)

    def add_counts(self, counts: Array) -> None:
        """Adds `counts[d, v]` times the value `v`, as one value for each binary digit of the count."""
        values = np.arange(counts.shape[1], dtype=float)
        for level in range(int(counts.max()).bit_length()):
            if (present := counts >> level & 1).any():
                self.add(np.sort(np.where(present, values, np.nan), axis=1)[:, : present.sum(axis=1).max()], level)

    def merge(self, other: "Sketch") -> None:
        for level, values in other.levels.items():
            self.add(values, level)

    def shrunk(self, capacity: int) -> "Sketch":
        """A coarser one, to be sent and merged. An exact one stays so."""
        if max(self.levels, default=0) == 0:
            return self
        result = Sketch(capacity)
        result.merge(self)
        result._capacity = self._capacity
        return result

    def pooled(self) -> "Sketch":
        """All dimensions as one."""
        result = Sketch(self._capacity)
        result.levels = {level: values.reshape(1, -1) for level, values in self.levels.items()}
        return result

    def weighted(self) -> tuple[Array, Array]:
        weights = [np.full(values.shape[1], 2.0**level) for level, values in self.levels.items()]
        return np.concatenate(list(self.levels.values()), axis=1), np.concatenate(weights)

    def quantiles(self, fractions: tuple[float, ...]) -> Array:
        """Shaped `[fractions, dimensions]`, interpolated as NumPy's are."""
        table, weights = self.weighted()
        result = np.full((len(fractions), len(table)), np.nan)
        for dimension, values in enumerate(table):
            order = np.argsort(values)[: np.count_nonzero(values == values)]
            if len(order):
                ends = np.cumsum(weights[order])
                ranks = np.array(fractions) * (ends[-1] - 1)
                low, high = (
                    values[order[ends.searchsorted(rank, "right")]] for rank in (np.floor(ranks), np.ceil(ranks))
                )
                result[:, dimension] = low + (high - low) * (ranks % 1)
        return result

    def histogram(self, low: float, high: float, bins: int, exact: Mapping[float, int] | None) -> dict[str, Any]:
        """`exact` has the count of each value, where that is known."""
        values, weights = (
            (np.array([list(exact)]), np.array(list(exact.values()))) if exact else self.pooled().weighted()
        )
        kept = values[0] == values[0]
        values, weights = values[0, kept], weights[kept]
        integers = bool((values == np.floor(values)).all() and low % 1 == high % 1 == 0 and max(-low, high) < 2**50)
        if integers:  # Each bin then holds the same number of them.
            width = np.ceil((high - low + 1) / bins)
            edges = low + width * np.arange(np.ceil((high - low + 1) / width) + 1)
        else:
            edges = (
                low * np.linspace(1, 0, bins + 1) + high * np.linspace(0, 1, bins + 1)
                if high > low
                else np.array([low, high])
            )
        places = np.clip(edges.searchsorted(values, "right") - 1, 0, len(edges) - 2)
        counts = np.bincount(places, weights, len(edges) - 1).astype(int)
        counts[[0, -1]] = np.maximum(counts[[0, -1]], 1)  # A sample may have lost the extremes, which are known.
        is_exact = bool(exact) or not any(level and own.size for level, own in self.levels.items())
        return {"edges": edges.tolist(), "counts": counts.tolist(), "integers": integers, "exact": is_exact}


def dimensions_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the statistics: that of the value, but per channel or pooled for a large tensor."""
    if math.prod(shape) < _LARGE_TENSOR or (len(shape) == 1 and shape[0] <= _MOST_DIMENSIONS):
        return shape
    return shape[-1:] if shape[-1] <= _MOST_CHANNELS else ()


class Numbers:
    """Moments, extremes and quantiles of the finite values in each dimension."""

    def __init__(self, shape: tuple[int, ...], capacity: int | None = None, counts_values: bool = False) -> None:
        """With `counts_values`, it counts each value while there are few, as a sketch loses the rare ones."""
        self.shape, size = shape, math.prod(shape)
        self.values: Counter[float] | None = Counter() if counts_values else None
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
        self._count_values(values)
        self.sketch.add(values)

    def _count_values(self, values: Array) -> None:
        # The first few nearly always show that there are too many.
        for part in np.split(values.ravel(), [8 * _MOST_COUNTED]):
            if self.values is not None:
                found, counts = np.unique(part[part == part], return_counts=True)
                self._add_counted(Counter(dict(zip(found[: _MOST_COUNTED + 1].tolist(), counts.tolist()))))

    def _add_counted(self, counted: "Counter[float] | None") -> None:
        both = None if self.values is None or counted is None else self.values + counted
        self.values = both if both is not None and len(both) <= _MOST_COUNTED else None

    def add_counts(self, counts: Array) -> None:
        """Adds `counts[d, v]` times the byte `v` to the dimension `d`."""
        levels, count = np.arange(256.0), counts.sum(axis=1)
        mean, seen = counts @ levels / count, np.where(counts, levels, np.nan)
        squares = (counts * np.square(levels - mean[:, np.newaxis])).sum(axis=1)
        self.absorb(count, mean, squares, np.nanmin(seen, axis=1), np.nanmax(seen, axis=1))
        self._add_counted(+Counter(dict(zip(levels.tolist(), counts.sum(axis=0).tolist()))))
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
        self._add_counted(other.values)
        self.sketch.merge(other.sketch)
        return self

    def pooled(self) -> "Numbers":
        if not self.shape:
            return self
        result = Numbers(())
        for parts in zip(self.count, self.mean, self.squares, self.low, self.high):
            result.absorb(*parts)
        result.nan, result.infinite = self.nan.sum(keepdims=True), self.infinite.sum(keepdims=True)
        result.sketch, result.values = self.sketch.pooled(), self.values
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
            described["histogram"] = {"edges": [], "counts": [], "integers": False, "exact": True}
        else:
            with np.errstate(all="ignore"):
                q01, median, q99 = self.sketch.quantiles((0.01, 0.5, 0.99))
                histogram = self.sketch.histogram(self.low.min(), self.high.max(), _BINS, self.values)
            described = {
                name: np.where((self.count > 0) & np.isfinite(values), values.astype(object), np.array(None))
                .reshape(self.shape)
                .tolist()
                for name, values in (self.moments() | {"q01": q01, "median": median, "q99": q99}).items()
            }
            described["histogram"] = histogram
        counted = {"finite_count": self.count, "nan_count": self.nan, "infinite_count": self.infinite}
        return described | {name: values.reshape(self.shape).tolist() for name, values in counted.items()}
