"""Builds files that no real writer would: with valid hashes around content that lies.

Tests of ordinary reading use logs from the real EnvLogger instead.
"""

import struct

import numpy as np

from beam_envlog._formats.envlogger.riegeli._hash import highway_hash
from beam_envlog._system._protobuf import prefix, varint

BLOCK = 65536


def hashed(content):
    return highway_hash(content).to_bytes(8, "little") + content


def append_chunk(file, kind, data, records=0, decoded_size=0):
    start = len(file)
    rest = hashed(struct.pack("<4Q", len(data), highway_hash(data), ord(kind) | records << 8, decoded_size)) + data
    blocks = []
    while rest:
        if len(file) % BLOCK == 0:
            blocks.append(len(file))
            file += bytes(24)
        room = BLOCK - len(file) % BLOCK
        file += rest[:room]
        rest = rest[room:]
    for block in blocks:
        file[block : block + 24] = hashed(struct.pack("<2Q", block - start, len(file) - block))


def riegeli(kind, data, records, decoded_size):
    file = bytearray()
    append_chunk(file, "s", b"")
    append_chunk(file, kind, data, records, decoded_size)
    return bytes(file)


def simple_file(records):
    sizes = b"".join(varint(len(record)) for record in records)
    return riegeli("r", b"\0" + varint(len(sizes)) + sizes + b"".join(records), len(records), sum(map(len, records)))


def field(number, content):
    return prefix(number, len(content)) + content


def datum(shape, values):
    return field(1, b"".join(field(2, b"\x08" + varint(size % 2**64)) for size in shape)) + field(2, values)


def data(value):
    """Bytes are taken for a finished Data message."""
    if value is None or isinstance(value, bytes):
        return value or b""
    if isinstance(value, list | tuple):
        return field(2 + isinstance(value, tuple), b"".join(field(1, data(item)) for item in value))
    if isinstance(value, dict):
        return field(
            4, b"".join(field(1, field(1, key.encode()) + field(2, data(item))) for key, item in value.items())
        )
    if isinstance(value, int):
        return field(1, datum([-438], field(10, value.to_bytes(8, "big", signed=True))))
    return field(1, datum([-438], field(2, struct.pack("<d", value))))


def index_file(table):
    table = np.asarray(table)
    return simple_file([datum(table.shape, field(4, b"".join(varint(int(v) % 2**64) for v in table.flat)))])


def write_log(log, steps_file, count=1):
    """A log of one episode, whose steps are the first chunk of `steps_file`."""
    shard = log / "shard"
    shard.mkdir(parents=True)
    (shard / "steps.riegeli").write_bytes(steps_file)
    (shard / "step_offsets.riegeli").write_bytes(index_file(64 + np.arange(count)))
    (shard / "episode_index.riegeli").write_bytes(index_file([[0, -1]]))
    (shard / "episode_metadata.riegeli").write_bytes(b"")
    return log


def log_of_observations(log, observations):
    steps = [data(((min(t, 1), None, None, value), None, None)) for t, value in enumerate(observations)]
    return write_log(log, simple_file(steps), len(steps))
