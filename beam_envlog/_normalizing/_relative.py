"""The arithmetic of relative actions."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from beam_envlog._model._groups import QUATERNIONS
from beam_envlog._normalizing import _quaternions
from beam_envlog._normalizing._quaternions import Array


class Pair(NamedTuple):
    """Some dimensions of an action, and those of the state that they are relative to."""

    action: str
    dimensions: tuple[int, ...]
    state: str
    state_dimensions: tuple[int, ...]
    rotation: str | None = None
    state_rotation: str | None = None
    # The robot's rotations leave the usual range of their form, so `absolute` gives those nearest to the state.
    is_unwrapped: bool = False

    def relative(self, own: Array, origin: Array) -> Array:
        """A rotation becomes the turn from the state to the action, about the axes of the fixed frame."""
        if not self.rotation:
            return np.asarray(own - origin)
        turn = _quaternions.product(_quaternions.decoded(own, self.rotation), _quaternions.inverse(self._of(origin)))
        return np.where(_quaternions.is_blank(own, self.rotation), 0, _quaternions.encoded(turn, self.rotation))

    def absolute(self, own: Array, origin: Array) -> Array:
        if not self.rotation:
            return np.asarray(own + origin)
        whole = _quaternions.product(_quaternions.decoded(own, self.rotation), self._of(origin))
        if self.is_unwrapped:
            found = _quaternions.encoded_near(whole, self.rotation, self._in_own_form(origin))
        else:
            found = _quaternions.encoded(whole, self.rotation)
        return np.where(_quaternions.is_blank(own, self.rotation), 0, found)

    def _of(self, origin: Array) -> Array:
        assert self.state_rotation
        return _quaternions.decoded(origin, self.state_rotation)

    def _in_own_form(self, origin: Array) -> Array:
        assert self.rotation
        if self.rotation == self.state_rotation:
            return origin
        if self.rotation in QUATERNIONS and self.state_rotation in QUATERNIONS:
            return np.roll(origin, 1 if self.rotation == "quat_wxyz" else -1, axis=-1)
        return _quaternions.encoded(self._of(origin), self.rotation)


def joined(pairs: Iterable[Pair]) -> tuple[Pair, ...]:
    """With one pair for all that is subtracted between two fields."""
    found: dict[object, Pair] = {}
    for pair in sorted(pairs, key=lambda own: own[:2]):
        key = pair if pair.rotation else (pair.action, pair.state)
        if known := found.get(key):
            pair = known._replace(
                dimensions=known.dimensions + pair.dimensions,
                state_dimensions=known.state_dimensions + pair.state_dimensions,
            )
        found[key] = pair
    return tuple(found.values())
