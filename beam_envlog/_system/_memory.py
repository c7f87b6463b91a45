"""Memory for the decoder."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa

_LARGE = 1 << 16


def allocate(size: int) -> npt.NDArray[np.uint8]:
    """Uninitialised bytes. Arrow's pool reuses large blocks, where malloc would have the kernel clear new pages."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8) if size >= _LARGE else np.empty(size, np.uint8)
