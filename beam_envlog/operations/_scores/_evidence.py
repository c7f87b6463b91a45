"""Why an episode is a suspect, and where in it to look."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Evidence(NamedTuple):
    text: str
    field: str | None = None
    dimension: int | None = None  # This counts through a value's numbers, whatever its shape.
    step: int | None = None
    repeats: str | None = None  # This is the id of the episode that it repeats, or resembles.
    last_step: int | None = None  # With `step`, it bounds a stretch of steps.
    lag: float | None = None  # It is in seconds.

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value is not None}


def place_name(field: str, dimension: int, shape: Sequence[int], names: Sequence[str] | None) -> str:
    if names and len(shape) == 1 and len(names) == shape[0]:
        return f"{field}[{names[dimension]}]"
    return f"{field}{[int(place) for place in np.unravel_index(dimension, tuple(shape))]}" if shape else field
