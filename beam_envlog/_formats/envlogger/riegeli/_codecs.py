"""Riegeli's three codecs, held to the size that the file states."""

import functools

import pyarrow as pa

from beam_envlog._system._protobuf import varint
from beam_envlog.errors import _MalformedError

_BROTLI, _ZSTD, _SNAPPY = b"bzs"
_CODECS = {_BROTLI: pa.Codec("brotli"), _ZSTD: pa.Codec("zstd"), _SNAPPY: pa.Codec("snappy")}


def _first_brotli_block(data: bytes) -> int | None:
    """The length of a stream's first meta-block, which is usually its only one (RFC 7932, section 9)."""
    bits = int.from_bytes(data[:6], "little")
    if bits & 0x7F == 0x11:  # The stream uses the large-window extension.
        return None
    bits >>= 1 if not bits & 1 else 4 if bits & 0xE else 7  # These bits give the window's size.
    if bits & 3 == 3:  # The first block is the last, and empty.
        return None
    bits >>= 1 + (bits & 1)
    nibbles = 4 + (bits & 3)
    return (bits >> 2 & (1 << 4 * nibbles) - 1) + 1 if nibbles < 7 else None


@functools.lru_cache(256)
def decompress_small(compression: int, data: bytes, size: int) -> bytes:
    """Neighbouring chunks mostly repeat their small parts, and each call of a codec gives up the GIL twice."""
    if compression == _BROTLI and _first_brotli_block(data) == size:
        try:
            return bytes(_CODECS[_BROTLI].decompress(data, size, True))  # Asking for bytes is far quicker.
        except (OSError, pa.ArrowInvalid):
            pass
    return bytes(decompress(compression, data, size))


def decompress(compression: int, data: bytes, size: int) -> memoryview:
    try:
        if compression == _BROTLI and _first_brotli_block(data) != size:
            # The one-call form, which saves a copy, does not say when the output falls short of `size`.
            result = pa.CompressedInputStream(pa.BufferReader(data), "brotli").read_buffer(size + 1)
        elif compression == _SNAPPY and not bytes(data[:10]).startswith(varint(size)):
            result = None
        elif compression in _CODECS:
            result = _CODECS[compression].decompress(data, size)
        else:
            raise _MalformedError(f"uses an unknown compression ({compression})")
    except (OSError, pa.ArrowInvalid):
        raise _MalformedError("cannot be decompressed") from None
    if result is None or result.size != size:
        raise _MalformedError("decompresses to another size than it claims")
    return memoryview(result).cast("B") if size else memoryview(b"")
