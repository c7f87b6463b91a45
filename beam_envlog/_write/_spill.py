"""The staging form for episodes whose file is not known yet: quick, exact, and readable in small frames."""

import pickle
from collections.abc import Iterator, Sequence

import google_crc32c
import numpy as np
import pyarrow as pa

from beam_envlog._formats._format import Output
from beam_envlog._formats._segment import group_by_size
from beam_envlog._model._batch import Batch
from beam_envlog._model._columns import Array
from beam_envlog._system import _cache, _files
from beam_envlog.errors import DamageError

_FRAME_BYTES = 256 << 10
_CODEC = pa.Codec("zstd", 1)


def write_frames(output: Output, batches: Sequence[Batch]) -> Array:
    """Appends the episodes, and returns `Receipt.frames`."""
    marks = [(0, output.size)]
    for batch in batches:
        for start, stop in group_by_size(batch.lengths * (batch.nbytes / batch.bounds[-1]), _FRAME_BYTES):
            frame = _pack(batch.slice(start, stop))
            output.write(google_crc32c.value(frame).to_bytes(4, "little"))
            output.write(frame)
            marks.append((marks[-1][0] + stop - start, output.size))
    return np.array(marks, np.int64)


def read_frames(location: str, frames: Array, start: int, stop: int) -> Iterator[Batch]:
    first, end = frames[:, 0].searchsorted(start, "right") - 1, frames[:, 0].searchsorted(stop)
    window = _files.Window(location, int(frames[end, 1]))
    for (low, position), (high, following) in zip(frames[first:end].tolist(), frames[first + 1 : end + 1].tolist()):
        batch = _cache.chunks.get((location, position))
        if batch is None:
            checksum, frame = window.read(position, position + 4), window.read(position + 4, following)
            if google_crc32c.value(frame).to_bytes(4, "little") != checksum:
                raise DamageError(f"{_files.shown(location)}: a staged file has changed. Run the job again.")
            batch = _unpack(frame)
            if stop < high:  # the next read wants the rest
                _cache.chunks.put((location, position), batch, batch.nbytes)
        yield batch.slice(max(start, low) - low, min(stop, high) - low)


def _pack(batch: Batch) -> bytes:
    buffers: list[pickle.PickleBuffer] = []

    def stays_in_line(buffer: pickle.PickleBuffer) -> bool:
        """Large arrays are compressed from where they lie, without a copy."""
        if is_large := buffer.raw().nbytes >= 1 << 16:
            buffers.append(buffer)
        return not is_large

    head = pickle.dumps(batch, 5, buffer_callback=stays_in_line)
    pieces = [memoryview(head), *(buffer.raw() for buffer in buffers)]
    return pickle.dumps([(piece.nbytes, _CODEC.compress(piece).to_pybytes()) for piece in pieces])


def _unpack(frame: bytes) -> Batch:
    head, *buffers = (_CODEC.decompress(content, size) for size, content in pickle.loads(frame))
    batch: Batch = pickle.loads(head, buffers=buffers)
    return batch
