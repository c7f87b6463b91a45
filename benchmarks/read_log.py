"""Reads a log in one way, and prints the steps read and the seconds that took once all was imported.

read_log.py envlogger|reader|episodes|threads|brotli LOG [EPISODES]
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

LOG, LIMIT = sys.argv[2], int(sys.argv[3]) if sys.argv[3:] else None


def step_by_step(reader: Any) -> Callable[[], int]:
    def read() -> int:
        with reader.Reader(LOG) as log:
            return sum(len(list(episode)) for episode in log.episodes[:LIMIT])

    return read


def whole_episodes(threads: int) -> Callable[[], int]:
    from beam_envlog import open_episodes

    def read() -> int:
        episodes = open_episodes(LOG)[:LIMIT]
        parts = [episodes[len(episodes) * n // threads : len(episodes) * (n + 1) // threads] for n in range(threads)]
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(lambda part: sum(len(episode.steps["reward"]) for episode in part), parts))

    return read


def brotli_alone() -> Callable[[], int]:
    """The limit: only the decompression of the steps, from pieces that are already in memory."""
    import pyarrow as pa

    from beam_envlog._files import Window
    from beam_envlog.riegeli import _chunks, _codecs
    from beam_envlog.riegeli._file import RiegeliFile

    pieces: list[tuple[bytes, int]] = []

    def collect(compression: int, data: bytes, size: int) -> Any:
        pieces.append((bytes(data), size))
        return _codecs.decompress(compression, data, size)

    vars(_chunks)["decompress"] = collect
    paths = Path(LOG).glob("*/steps.riegeli")
    steps = sum(1 for path in paths for _ in RiegeliFile(Window(str(path), path.stat().st_size)))

    def read() -> int:
        for data, size in pieces:
            pa.decompress(data, size, "brotli")
        return steps

    return read


def prepare(way: str) -> Callable[[], int]:
    if way in ("envlogger", "reader"):
        return step_by_step(
            __import__("envlogger" if way == "envlogger" else "beam_envlog", fromlist=["reader"]).reader
        )
    return brotli_alone() if way == "brotli" else whole_episodes(2 if way == "threads" else 1)


if __name__ == "__main__":
    reading = prepare(sys.argv[1])
    started = time.perf_counter()
    print(reading(), time.perf_counter() - started)
