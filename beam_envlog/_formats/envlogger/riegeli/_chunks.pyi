from typing import Any

import numpy as np
import numpy.typing as npt

def decode_simple(data: bytes, count: int, decoded_size: int) -> tuple[Any, npt.NDArray[np.int64]]: ...
def decode_transposed(data: bytes, count: int, decoded_size: int) -> tuple[Any, npt.NDArray[np.int64]]: ...
