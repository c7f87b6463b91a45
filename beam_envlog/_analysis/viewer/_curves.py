"""The numbers of one field as the page draws them. Every value that it gets is exact, and comes with its step."""

import base64
from typing import Any

import numpy as np

from beam_envlog._model._columns import Array

MOST_LINES = 256
_LEAST_BUCKETS = 2


def _exact_type(dtype: np.dtype[Any]) -> str:
    """JavaScript has an array for each of these."""
    if dtype.itemsize == 8:
        return f"{dtype.kind}8"
    return "f8" if dtype.kind in "iu" and dtype.itemsize == 4 else "f4"


def _packed(values: Array, type_: str) -> str:
    return base64.b64encode(np.ascontiguousarray(values, f"<{type_}").data).decode()


def _extremes(lines: Array, buckets: int) -> Array:
    """For each line, the rows of each bucket's least and greatest finite value, and of any other value."""
    size = -(-lines.shape[1] // buckets)
    padded = np.pad(lines, ((0, 0), (0, -lines.shape[1] % size)), "edge").reshape(len(lines), -1, size)
    is_finite = np.isfinite(padded)
    if is_finite.all():  # Integers stay as they are, since floats would round large ones.
        places = [padded.argmin(axis=2), padded.argmax(axis=2)]
    else:
        lows, highs = np.where(is_finite, padded, np.inf), np.where(is_finite, padded, -np.inf)
        places = [lows.argmin(axis=2), highs.argmax(axis=2), is_finite.argmin(axis=2)]
    rows = np.sort(np.concatenate([own + size * np.arange(padded.shape[1]) for own in places], axis=1), axis=1)
    return np.asarray(np.minimum(rows, lines.shape[1] - 1))


def curves(column: Array, steps: Array, budget: int, wanted_steps: list[int]) -> dict[str, Any]:
    """`steps` has the step of each row. Of too many rows it keeps each bucket's extremes, and the `wanted_steps`."""
    lines, type_ = column.reshape(len(column), -1)[:, :MOST_LINES].T, _exact_type(column.dtype)
    room = 3 * budget // 4 // len(lines)  # Each line may take this many bytes.
    found: dict[str, Any] = {"type": type_, "lines": len(lines), "width": column[0].size, "isThinned": False}
    buckets = max(_LEAST_BUCKETS, room // (2 * (int(type_[1]) + 4)))
    if len(column) * int(type_[1]) <= room or len(column) <= 2 * buckets:
        is_every_step = steps[-1] == len(steps) - 1
        return found | {"values": _packed(lines, type_), "steps": None if is_every_step else _packed(steps, "i4")}
    wanted = np.flatnonzero(np.isin(steps, [steps[0], steps[-1], *wanted_steps]))
    rows = np.sort(np.hstack([_extremes(lines, buckets), np.tile(wanted, (len(lines), 1))]), axis=1)
    values = np.take_along_axis(lines, rows, axis=1)
    return found | {"values": _packed(values, type_), "steps": _packed(steps[rows], "i4"), "isThinned": True}
