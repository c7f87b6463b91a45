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
def read_data(window: bytes, base: int, header: Header) -> bytes: ...
