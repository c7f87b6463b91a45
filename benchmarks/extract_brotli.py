"""Saves the Brotli streams of a log's steps, so that their decompression can be timed alone.

extract_brotli.py LOG FILE
"""

import pickle
import sys
from pathlib import Path

from beam_envlog._formats.envlogger.riegeli import _chunks, _codecs
from beam_envlog._formats.envlogger.riegeli._file import RiegeliFile
from beam_envlog._system._files import Window

pieces: list[tuple[bytes, int]] = []


def collect(compression: int, data: bytes, size: int) -> bytes | memoryview:
    pieces.append((bytes(data), size))
    return _codecs.decompress(compression, data, size)


vars(_chunks).update(decompress=collect, decompress_small=collect)
paths = Path(sys.argv[1]).glob("*/steps.riegeli")
steps = sum(1 for path in paths for _ in RiegeliFile(Window(str(path), path.stat().st_size)))
Path(sys.argv[2]).write_bytes(pickle.dumps((steps, pieces)))
