"""Quantiles of many dimensions at once."""

from typing import Any

import numpy as np

from beam_envlog._model._columns import Array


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

    def histogram(self, low: float, high: float, bins: int) -> dict[str, Any]:
        values, weights = self.pooled().weighted()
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
        return {"edges": edges.tolist(), "counts": counts.tolist(), "integers": integers}
