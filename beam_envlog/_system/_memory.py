"""Memory for the decoder."""

import collections
import contextlib
import weakref
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

_LARGE = 1 << 16
_RECYCLED = range(16 << 20, 128 << 20)
_spare: collections.deque[Any] = collections.deque(maxlen=1)


def allocate(size: int) -> npt.NDArray[np.uint8]:
    """Uninitialised bytes. Arrow's pool reuses large blocks, where malloc would have the kernel clear new pages."""
    if size in _RECYCLED:
        return _recycled(size)
    return np.frombuffer(pa.allocate_buffer(size), np.uint8) if size >= _LARGE else np.empty(size, np.uint8)


def _recycled(size: int) -> npt.NDArray[np.uint8]:
    """The pool hands the largest blocks back to the kernel, so one is kept here."""
    buffer = None
    with contextlib.suppress(IndexError):
        buffer = _spare.pop()
    if buffer is None or not size <= buffer.size <= 2 * size:
        buffer = pa.allocate_buffer(size + size // 4)
    array = np.frombuffer(buffer, np.uint8, size)
    weakref.finalize(array, _spare.append, buffer)  # Every view of the array keeps it alive.
    return array
