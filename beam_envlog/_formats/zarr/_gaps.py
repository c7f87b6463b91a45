"""Tells a chunk that its writer left out, as it held only the fill value, from one that was lost."""

import math
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from beam_envlog._formats.zarr._codecs import DECODING_ERRORS
from beam_envlog._system.stores._store import is_access_error
from beam_envlog.errors import _MalformedError

ChunkPosition = tuple[int, ...]  # This is a chunk's position on each axis.
_CHUNK = re.compile(r"c|(?:c[./])?([0-9]{1,18}(?:[./][0-9]{1,18})*)")
_MOST_SEARCHED_BYTES = 256 << 20


def place_of(name: str) -> ChunkPosition | None:
    """From a file's path within its array. It is None for a file that is no chunk."""
    match = _CHUNK.fullmatch(name)
    return tuple(map(int, (match[1] or "0").replace("/", ".").split("."))) if match else None


class FillSearch:
    """Looks for the fill value in stored rows. One search serves all arrays of a buffer, and its cost is bounded."""

    def __init__(self) -> None:
        self._bytes_left = _MOST_SEARCHED_BYTES

    def fillable(self, array: Any, places: Collection[ChunkPosition], rows: int) -> frozenset[ChunkPosition]:
        """The places, on all axes but the first, at which a stored chunk has a whole row of the fill value.

        One value of a row proves nothing, as a picture has black pixels and a gripper is often at zero.
        """
        steps = array.shards or array.chunks
        if not array.ndim or not all(steps):
            return frozenset()
        shape = (min(rows, array.shape[0]), *array.shape[1:])
        counts = [-(-size // step) for size, step in zip(shape, steps)]
        stored: dict[ChunkPosition, set[int]] = {}
        for place in places:
            if len(place) == len(counts) and all(map(int.__lt__, place, counts)):
                stored.setdefault(place[1:], set()).add(place[0])
        return frozenset(
            rest
            for rest, numbers in stored.items()
            if len(numbers) < counts[0]
            and self._finds_fill(array, shape, ((number, *rest) for number in _nearest_gaps_first(numbers)))
        )

    def _finds_fill(self, array: Any, shape: tuple[int, ...], places: Iterable[ChunkPosition]) -> bool:
        steps = array.shards or array.chunks
        fill = np.zeros((), array.dtype) if array.fill_value is None else array.fill_value
        for tried, place in enumerate(places):
            if self._bytes_left <= 0 and tried > 1:
                break
            self._bytes_left -= math.prod(steps) * array.dtype.itemsize
            region = tuple(slice(at * step, min((at + 1) * step, size)) for at, step, size in zip(place, steps, shape))
            try:
                values = array[region]
            except (_MalformedError, *DECODING_ERRORS) as error:
                if is_access_error(error):
                    raise
                continue  # Reading its episodes will name the damage.
            is_fill = (values == fill) | ((values != values) & (fill != fill))
            if is_fill.reshape(len(values), -1).all(axis=1).any():
                return True
        return False


def _nearest_gaps_first(numbers: set[int]) -> list[int]:
    return sorted(numbers, key=lambda number: ({number - 1, number + 1} <= numbers, number))
