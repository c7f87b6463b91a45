from typing import Any

import numpy as np
import numpy.typing as npt

SMALL_CHUNK_BYTES: int

class Header:
    start: int
    data_start: int
    data_end: int
    end: int
    data_size: int
    kind: int
    records: int
    decoded_size: int

def header_end(position: int) -> int: ...
def read_header(window: bytes, base: int, position: int) -> Header: ...
def read_records(window: bytes, base: int, header: Header) -> tuple[Any, npt.NDArray[np.int64]]: ...
def read_run(window: bytes, base: int, position: int, wanted: int) -> tuple[bytes, npt.NDArray[np.int64], int]: ...
def scan_headers(window: bytes, base: int, position: int) -> tuple[list[int], list[int], int]: ...
