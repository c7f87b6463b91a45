"""Ways of reading a Parquet dataset. As a script, it reads one in one way, and prints CPU seconds for each episode."""

import sys
import time
from pathlib import Path

import numpy as np
from converting import Rows, converted
from processes import python, run
from workloads import HOME, workload

from beam_envlog import Episode, open_episodes, write_episodes

BUFFER_BYTES, PICKED = 256 << 20, 90


def _with_large_metadata() -> Path:
    """600 episodes of 20 steps, each with a map of a megabyte."""
    rng, folder = np.random.default_rng(0), HOME / "large-metadata"
    maps = (rng.integers(0, 4, (512, 512)).astype(np.float32) for _ in range(600))
    write_episodes((Episode({"action": np.zeros(20)}, metadata={"map": own}) for own in maps), folder, overwrite=True)
    return folder


def access(repeat: int) -> Rows:
    """Reading Parquet datasets: CPU time for each episode, and peak memory"""
    yield ["dataset", "in order", "at random", "`sample_batches` with a buffer of 256 MiB"]
    datasets = {name: converted(workload(name, repeat), f"{name}-parquet") for name in ("walker", "atari")}
    for name, dataset in (datasets | {"1 MB of metadata an episode": _with_large_metadata()}).items():
        results = (run([*python("ours"), __file__, way, dataset], memory=True) for way in ("scan", "pick", "sample"))
        yield [name, *(f"{float(own.output) * 1000:.1f} ms, {own.peak_bytes / 2**20:.0f} MiB" for own in results)]


def _read(way: str, dataset: str) -> float:
    episodes, started = open_episodes(dataset), time.process_time()
    if way == "sample":
        sum(1 for _ in episodes.sample_batches(16, 10, epochs=1, stride=10, buffer_bytes=BUFFER_BYTES))
    else:
        episodes = episodes[np.random.default_rng(0).permutation(len(episodes))[:PICKED]] if way == "pick" else episodes
        sum(len(episode.steps) for episode in episodes)
    return (time.process_time() - started) / len(episodes)


if __name__ == "__main__":
    print(_read(*sys.argv[1:]))
