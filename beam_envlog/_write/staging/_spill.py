"""The staging form for episodes whose file is not known yet: quick, exact, and readable in small frames."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

import google_crc32c
import numpy as np
import pyarrow as pa

from beam_envlog._formats._output import Output
from beam_envlog._formats.lerobot._depth import DepthFrame, Quantisation, StoredTiff, Tiff
from beam_envlog._model._block import Block, group_by_size
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage, FutureJpeg
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._model._types import Type
from beam_envlog._system import _cache, _files
from beam_envlog._video._clips import Clip
from beam_envlog._video._frames import PackedFrame, ScaledFrame, VideoFrame
from beam_envlog._write._packing import Packer
from beam_envlog.errors import DamageError

_FRAME_BYTES = 256 << 10
_SAMPLE_BYTES = 32 << 10
_CODEC = pa.Codec("zstd", 1)
# Any other picture is kept as its file, so a spill never leads back to a source.
_PICTURES = (EncodedImage, FutureJpeg, VideoFrame, PackedFrame, ScaledFrame, DepthFrame, Tiff, StoredTiff)
_PACKER = Packer(Schema, Clip, Quantisation, *_PICTURES)


def write_frames(output: Output, blocks: Sequence[Block]) -> Array:
    """Appends the episodes, and returns `Receipt.frames`."""
    marks, described, description = [(0, output.size)], None, b""
    for block in blocks:
        if not described or block.legend is not described.legend or block.type is not described.type:
            described, description = block, _PACKER.to_bytes((block.legend, block.type))
        for start, stop in group_by_size(block.lengths * (block.nbytes / block.bounds[-1]), _FRAME_BYTES):
            pieces = _pack(block.reorder(np.arange(start, stop)), description)
            output.write(functools.reduce(google_crc32c.extend, pieces, 0).to_bytes(4, "little"))
            for piece in pieces:
                output.write(piece)
            marks.append((marks[-1][0] + stop - start, output.size))
    return np.array(marks, np.int64)


def read_frames(location: str, wanted: Sequence[Sequence[int]]) -> Iterator[Block]:
    """Each of `wanted` is a frame's start and end, and a start and stop among its episodes. They are in order."""
    window = _files.Window(location, wanted[-1][1])
    for position, following, start, stop in wanted:
        block = _cache.chunks.get((location, position))
        if block is None:
            checksum, frame = window.read(position, position + 4), window.read(position + 4, following)
            with contextlib.suppress(ValueError, TypeError, OSError):
                block = _unpack(frame) if google_crc32c.value(frame).to_bytes(4, "little") == checksum else None
            if block is None:
                raise DamageError(f"{_files.shown(location)}: a staged file has changed. Run the job again.")
            if stop < len(block):  # The next read wants the rest.
                _cache.chunks.put((location, position), block, block.nbytes)
        yield block if stop - start == len(block) else block.reorder(np.arange(start, stop))


def _pack(block: Block, description: bytes) -> list[bytes]:
    raw = _PACKER.pack((block.facts, block.trees[0], block.unread_rewards, description))
    stored = list(map(_compressed, raw))
    sizes = np.array([len(raw), *map(len, raw), *map(len, stored)], "<i8")
    return [sizes.tobytes(), *stored]


def _compressed(piece: memoryview) -> bytes:
    """Or unchanged, which its size tells. A sample spares the work on video and image files."""
    sample = piece[len(piece) // 2 :][:_SAMPLE_BYTES]
    if len(piece) < 8 * _SAMPLE_BYTES or _CODEC.compress(sample).size < 0.9 * len(sample):
        content: bytes = _CODEC.compress(piece).to_pybytes()
        if len(content) < len(piece):
            return content
    return piece.tobytes()


def _unpack(frame: bytes) -> Block:
    count = int.from_bytes(frame[:8], "little")
    sizes, stored = np.frombuffer(frame, "<i8", 2 * count, 8).reshape(2, -1).tolist()
    edges = itertools.pairwise(itertools.accumulate(stored, initial=8 + 16 * count))
    pieces = (memoryview(frame)[start:stop] for start, stop in edges)
    raw = (bytes(piece) if len(piece) == size else _CODEC.decompress(piece, size) for size, piece in zip(sizes, pieces))
    facts, columns, rewards, description = _PACKER.unpack(*raw)
    legend, type_ = _described(description)
    block = Block(facts, columns, legend, rewards)
    block.type = type_  # Its own values may have a narrower one.
    return block


@functools.lru_cache(maxsize=16)
def _described(description: bytes) -> tuple[Legend, Type]:
    legend, type_ = _PACKER.unpack(description)
    return legend, type_
