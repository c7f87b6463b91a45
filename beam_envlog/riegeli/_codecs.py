"""Riegeli's three codecs, held to the size that the file states."""

import pyarrow as pa

from beam_envlog._protobuf import varint
from beam_envlog.errors import _MalformedError

_BROTLI, _ZSTD, _SNAPPY = b"bzs"


def decompress(compression: int, data: bytes, size: int) -> memoryview:
    try:
        if compression == _BROTLI:
            # pyarrow's one-call form does not say when the output falls short of `size`; its stream does.
            result = pa.CompressedInputStream(pa.BufferReader(data), "brotli").read_buffer(size + 1)
        elif compression == _ZSTD:
            result = pa.decompress(data, size, "zstd")
        elif compression == _SNAPPY:
            result = pa.decompress(data, size, "snappy") if data.startswith(varint(size)) else None
        else:
            raise _MalformedError(f"uses an unknown compression ({compression})")
    except (OSError, pa.ArrowInvalid):
        raise _MalformedError("cannot be decompressed") from None
    if result is None or result.size != size:
        raise _MalformedError("decompresses to another size than it claims")
    return memoryview(result).cast("B") if size else memoryview(b"")
