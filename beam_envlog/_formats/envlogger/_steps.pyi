from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

class StepColumns:
    def __init__(self, rows: int, size: int, wanted: Callable[[tuple[Any, ...]], bool]) -> None: ...
    def add(self, data: Any, bounds: npt.NDArray[np.int64], start: int, stop: int) -> None: ...
    def finish(self) -> list[tuple[tuple[Any, ...], str, npt.NDArray[np.int32], Any, Any]]: ...
