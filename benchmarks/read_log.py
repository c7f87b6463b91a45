"""Reads a log in one way, and prints the steps read and the seconds that took once all was imported.

read_log.py envlogger|reader|episodes|threads|processes|brotli LOG [EPISODES]
"""

import pickle
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

LOG, LIMIT = sys.argv[2], int(sys.argv[3]) if sys.argv[3:] else None


def step_by_step(reader: Any) -> Callable[[], int]:
    def read() -> int:
        with reader.Reader(LOG) as log:
            return sum(len(list(episode)) for episode in log.episodes[:LIMIT])

    return read


def count_steps(episodes: Any) -> int:
    return sum(len(episode.steps["reward"]) for episode in episodes)


def whole_episodes(workers: int, executor: Any) -> Callable[[], int]:
    from beam_envlog import open_episodes

    def read() -> int:
        episodes = open_episodes(LOG)[:LIMIT]
        parts = [episodes[len(episodes) * n // workers : len(episodes) * (n + 1) // workers] for n in range(workers)]
        with executor(workers) as pool:
            return sum(pool.map(count_steps, parts))

    return read


def brotli_alone() -> Callable[[], int]:
    """Here LOG is the file that extract_brotli.py wrote."""
    import pyarrow as pa

    steps, pieces = pickle.loads(Path(LOG).read_bytes())
    codec = pa.Codec("brotli")

    def read() -> int:
        for data, size in pieces:
            codec.decompress(data, size)
        return int(steps)

    return read


def prepare(way: str) -> Callable[[], int]:
    if way in ("envlogger", "reader"):
        return step_by_step(
            __import__("envlogger" if way == "envlogger" else "beam_envlog", fromlist=["reader"]).reader
        )
    if way == "brotli":
        return brotli_alone()
    return whole_episodes(
        1 if way == "episodes" else 2, ProcessPoolExecutor if way == "processes" else ThreadPoolExecutor
    )


if __name__ == "__main__":
    reading = prepare(sys.argv[1])
    started = time.perf_counter()
    print(reading(), time.perf_counter() - started)
