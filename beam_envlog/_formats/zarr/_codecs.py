"""The codecs that an array may name. Zarr would load any that is installed, and pickle is among those."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from beam_envlog._system import _installation
from beam_envlog.errors import UsageError, _MalformedError

DECODING_ERRORS = (
    *(OSError, EOFError, LookupError, TypeError, ValueError, RuntimeError, ArithmeticError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)
_PICTURES = ("jpegxl", "jpeg", "jpeg2k", "png", "webp", "avif")
_SAFE = frozenset(
    [
        *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"),
        *("adler32", "crc32", "crc32c", "fletcher32"),
        *("bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
        *("bytes", "sharding_indexed", "transpose", "vlen-bytes", "vlen-utf8"),
        *(f"imagecodecs_{name}" for name in _PICTURES),
    ]
)


def _names_in(described: Mapping[str, Any]) -> Iterator[str]:
    """Format 2 has a compressor and filters, and format 3 has codecs, which may have codecs of their own."""
    for key in ("compressor", "filters", "codecs", "index_codecs"):
        listed = described.get(key) or []
        for codec in listed if isinstance(listed, list) else [listed]:
            if isinstance(codec, str):
                yield codec
                continue
            yield from (str(codec[field]) for field in ("id", "name") if field in codec)
            yield from _names_in(codec.get("configuration") or {})


def prepare(described: Mapping[str, Any], name: str) -> None:
    """Raises unless all codecs in an array's metadata only decode data, and are installed."""
    for codec in (own.removeprefix("numcodecs.") for own in _names_in(described)):
        if codec not in _SAFE:
            raise UsageError(
                f"{name}: it uses the codec {codec!r}, which is not read, as a codec can run code. If you trust the "
                "file, save it again with Blosc, or load it with `reader=`."
            )
        if codec.startswith("imagecodecs_"):
            _register(codec)


def ends_in_blosc(described: Mapping[str, Any]) -> bool:
    last = (described.get("codecs") or [described.get("compressor") or {}])[-1]
    name = last if isinstance(last, str) else last.get("id") or last.get("name") or ""
    return bool(name.removeprefix("numcodecs.") == "blosc")


def blosc_size(chunk: bytes) -> int | None:
    """How long a chunk is by its own header."""
    return int.from_bytes(chunk[12:16], "little") if len(chunk) >= 16 else None


def check_blosc(chunk: bytes, key: str, most_bytes: int) -> None:
    """Blosc believes the sizes in its header, and would decode whatever memory follows a chunk that is cut short."""
    if (size := blosc_size(chunk)) is None or size > len(chunk):
        raise _MalformedError(f"the chunk {key} is cut short")
    if int.from_bytes(chunk[4:8], "little") > most_bytes:
        raise _MalformedError(f"the chunk {key} is far larger than its shape needs")


def _register(codec: str) -> None:
    import numcodecs.registry

    _installation.require("imagecodecs", f"The codec {codec}")
    import imagecodecs.numcodecs

    if codec not in numcodecs.registry.codec_registry:
        imagecodecs.numcodecs.register_codecs([codec], verbose=False)
