"""The arithmetic of scaling, for `Normalize` and `Normalizer` alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._normalizing._quaternions import Array

METHODS = STANDARD, QUANTILE = ("standard", "quantile")
_ROUNDING = 1e-12  # A spread of less than this share of the centre is no spread.


class Scale(NamedTuple):
    """A constant dimension is only moved, so that a value which differs after all can be had back."""

    centre: Array
    spread: Array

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

    @property
    def _is_constant(self) -> Array:
        return ~(self.spread > _ROUNDING * np.abs(self.centre))

    @property
    def _shift(self) -> Array:
        return np.where(np.isnan(self.centre), 0, self.centre)

    def applied(self, values: Array) -> Array:
        is_constant = self._is_constant
        scaled = (values - self._shift) / np.where(is_constant, 1, self.spread)
        if is_constant.any():
            scaled = np.where(is_constant & (np.abs(scaled) <= _ROUNDING * np.abs(self.centre)), 0, scaled)
        return np.asarray(scaled)

    def inverted(self, values: Array) -> Array:
        return np.asarray(values * np.where(self._is_constant, 1, self.spread) + self._shift)
