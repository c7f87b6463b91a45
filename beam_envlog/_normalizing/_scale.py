"""The arithmetic of scaling, for `Normalize` and `Normalizer` alike."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._normalizing._quaternions import Array

METHODS = STANDARD, QUANTILE = ("standard", "quantile")
_ROUNDING = 1e-12  # A spread of less than this share of the centre is no spread.


class _Measures(NamedTuple):
    centre: Array
    spread: Array


class Scale(_Measures):
    """A constant dimension is only moved, so that a value which differs after all can be had back."""

    @classmethod
    def of(cls, method: str, measures: Mapping[str, Any], noise: Array | float = 0) -> "Scale":
        """From a field's statistics. A spread of up to `noise` comes from rounding, and counts as none."""
        keys = ("mean", "std") if method == STANDARD else ("q01", "q99")
        first, second = (np.array(measures[key], float) for key in keys)
        if first.shape != second.shape:
            raise ValueError(f"{' and '.join(keys)} differ in shape")
        if method == QUANTILE:
            is_rare = second - first <= 2 * noise  # A gripper that seldom moves has equal quantiles.
            low, high = (
                np.where(is_rare, np.array(measures.get(key, first), float), value)
                for key, value in (("min", first), ("max", second))
            )
            first, second = (low + high) / 2, (high - low) / 2
        return cls(first, np.where(second <= noise, 0.0, second))

    def repeated(self, shape: tuple[int, ...]) -> "Scale":
        """The same, for values of this shape. NumPy is quicker where it need not broadcast short rows."""
        return Scale(*(np.broadcast_to(own, shape).copy() for own in self))

    @functools.cached_property
    def _terms(self) -> tuple[Array, Array, Array | None]:
        """The shift, the divisor, and with any constant dimension the size up to which a result is 0."""
        rounding = _ROUNDING * np.abs(self.centre)
        is_constant = ~(self.spread > rounding)
        limit = np.where(is_constant, rounding, -1) if is_constant.any() else None
        return np.where(np.isnan(self.centre), 0, self.centre), np.where(is_constant, 1, self.spread), limit

    def applied(self, values: Array) -> Array:
        scaled = np.array(values, np.result_type(values, self.centre))
        self.apply_in_place(scaled)
        return scaled

    def apply_in_place(self, values: Array) -> None:
        shift, divisor, limit = self._terms
        values -= shift
        values /= divisor
        if limit is not None:
            values[np.abs(values) <= limit] = 0

    def inverted(self, values: Array) -> Array:
        shift, divisor, _ = self._terms
        return np.asarray(values * divisor + shift)
