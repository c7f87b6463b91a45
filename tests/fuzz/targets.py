"""The parsers behind one function of bytes. Hashes are recomputed, so that they never stop an input.

The first byte picks the parser. Any exception but the parsers' own complaints is a finding.
"""

import contextlib
import functools
import json
import struct
from pathlib import Path

import forging
import numpy as np

from beam_envlog._formats._manifest import read_manifest, schema_of
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats.envlogger import _alignment, _values
from beam_envlog._formats.envlogger._steps import StepColumns
from beam_envlog._formats.envlogger.riegeli._file import ChunkError, RiegeliFile
from beam_envlog._formats.rlds import _features, _mapping, _schemes, _tfrecord
from beam_envlog._formats.rlds._decoding import Example
from beam_envlog._model._legend import Legend
from beam_envlog.errors import DamageError, _MalformedError

DATASET = Path(__file__).parents[1] / "data" / "format-1" / "tfrecord"
SEPARATOR = b"\xfe\xfd\xfc"
CHUNK = struct.Struct("<cHI")


class MemoryWindow:
    def __init__(self, content):
        self.content, self.size = content, len(content)

    def around(self, start, stop):
        return self.content, 0

    def read(self, start, stop):
        return self.content[start:stop]


def riegeli(content):
    kind, records, decoded_size = CHUNK.unpack(content[: CHUNK.size].ljust(CHUNK.size, b"\0"))
    for record in RiegeliFile(MemoryWindow(forging.riegeli(kind, content[CHUNK.size :], records, decoded_size >> 4))):
        bytes(record)


def steps(content):
    records = content.split(SEPARATOR)
    with contextlib.suppress(_MalformedError):
        _values.decode_data(records[0])
    with contextlib.suppress(_MalformedError):
        _values.decode_index(records[0], np.array([0, len(records[0])]), 1 + len(content) % 2)
    columns = StepColumns(len(records), len(content), lambda path: True)
    columns.add(b"".join(records), np.cumsum([0, *map(len, records)]), 0, len(records))
    options = ReadOptions(alignment="logged" if len(content) % 2 else "rlds")
    _alignment.align(columns.finish(), np.unique([0, len(records) // 2, len(records)]), options, {}, None, True)


@functools.cache
def schemes():
    manifest = read_manifest(str(DATASET))
    features, types = (
        _features.from_json(json.loads((DATASET / "features.json").read_text())),
        schema_of(manifest),
    )
    own = _schemes.OwnScheme(types, _mapping.from_json(manifest["features"], types, features))
    return own, _schemes.ForeignScheme(tuple(features), Legend())


def tfrecord(content):
    with contextlib.suppress(_MalformedError):
        _tfrecord.record_end(MemoryWindow(content), 0)
    window = MemoryWindow(b"".join(_tfrecord.frame(content)))
    example = Example(_tfrecord.read_record(window, 0, _tfrecord.record_end(window, 0)))
    scheme = schemes()[len(content) % 2]
    if (lengths := np.asarray(scheme.facts([example])["num_steps"])).all():
        scheme.block([example], lengths, ReadOptions())


TARGETS = (riegeli, steps, tfrecord)


def parse(content):
    """Returns whether the input was accepted."""
    try:
        TARGETS[content[0] % len(TARGETS) if content else 0](content[1:])
    except (_MalformedError, ChunkError, DamageError):
        return False
    return True


def seeds():
    """Inputs from real files: chunks, runs of steps, and records."""
    for path in sorted((DATASET.parents[1] / "recorded").glob("*/*/*/steps.riegeli")):
        file = RiegeliFile(MemoryWindow(path.read_bytes()))
        for header in [header for header in file.headers() if header.records and header.data_size < 20_000][:1]:
            data = file._window.read(header.data_start, header.data_end)
            yield b"\0" + CHUNK.pack(bytes([header.kind]), header.records, header.decoded_size << 4) + data
            yield b"\1" + SEPARATOR.join(map(file.records(header).record, range(min(4, header.records))))
    for path in sorted(DATASET.glob("*.tfrecord-*")):
        window = MemoryWindow(path.read_bytes())
        yield b"\2" + _tfrecord.read_record(window, 0, _tfrecord.record_end(window, 0))
