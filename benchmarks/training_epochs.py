"""Whole epochs of `Episodes.samples`, in which each frame is decoded once, against LeRobot's loader."""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import footage
import numpy as np
from converting import Rows
from processes import python, run
from training_samples import Baseline, lerobot_loader

from beam_envlog import Samples, open_episodes

FIELDS = {"observation/images": 0, "observation/state": 0, "action": range(50)}
SIZE = (224, 224)
_UNKEPT_DRAWS = 100
# Each row has the figure of ours, and the one that it is held against.
_FASTER = {
    "AV1 at 224x224, the first epoch": ("first", "lerobot"),
    "the same, later epochs": ("later", "lerobot"),
    "H.264 with a key frame every 250, the first epoch, against LeRobot on that": ("h264", "lerobot on h264"),
    "a copy with 224x224 JPEGs, the first epoch": ("jpeg", "lerobot"),
}
_RECIPE = {
    "a recipe that trims, resamples and normalises, over plain samples: later epochs": ("recipe later", "later"),
    "the same with `scratch_bytes=0`": ("recipe unkept", "unkept"),
    "the same in the first epoch, where at half the rate no two samples share a key frame": ("recipe first", "first"),
    "the first epoch without resampling, where as many do as in plain samples": ("full rate first", "first"),
}


def _plain(dataset: Path, **options: Any) -> Samples:
    return open_episodes(dataset).samples(FIELDS, size=SIZE, **options)


def _with_recipe(dataset: Path, resamples: bool = True, **options: Any) -> Samples:
    episodes = open_episodes(dataset).apply(trim="norm(diff(action)) > 0.001")
    episodes = episodes.apply(resample=15) if resamples else episodes
    return episodes.samples(FIELDS, size=SIZE, normalize="quantile", **options)


def _seconds(samples: Samples, epochs: int = 1, most: int | None = None) -> float:
    """Of CPU time for a sample, in shuffled epochs."""
    rng = np.random.default_rng(0)
    positions = [position for _ in range(epochs) for position in rng.permutation(len(samples)).tolist()][:most]
    start = time.process_time()
    for position in positions:
        samples[position]
    return (time.process_time() - start) / len(positions)


def _round(name: str, dataset: Path, lerobot: Baseline) -> dict[str, float]:
    h264, jpegs = footage.with_few_key_frames(name, dataset), footage.as_small_jpegs(name, dataset)
    plain, recipe = _plain(dataset), _with_recipe(dataset)
    return {
        "first": _seconds(plain),
        "lerobot": lerobot(dataset, 1, 200)(),
        "jpeg": _seconds(_plain(jpegs)),
        "recipe first": _seconds(recipe),
        "full rate first": _seconds(_with_recipe(dataset, resamples=False)),
        "later": _seconds(plain, 2),
        "recipe later": _seconds(recipe, 4),
        "unkept": _seconds(_plain(dataset, scratch_bytes=0), most=_UNKEPT_DRAWS),
        "recipe unkept": _seconds(_with_recipe(dataset, scratch_bytes=0), most=_UNKEPT_DRAWS),
        "h264": _seconds(_plain(h264)),
        "lerobot on h264": lerobot(h264, 1, 20)(),
    }


def epochs(repeat: int) -> Rows:
    """CPU time for a sample of a 640x480 camera, the state and 50 actions, against LeRobot with torchcodec"""
    every, count, columns = footage.every(), max(1, repeat // 3), []
    with lerobot_loader() as lerobot:
        for name, dataset in every.items():
            rounds = [_round(name, dataset, lerobot) for _ in range(count)]
            columns.append({key: statistics.median(own[key] for own in rounds) for key in rounds[0]})
    yield ["footage", *every]
    yield ["LeRobot on the original AV1", *(f"{own['lerobot'] * 1e3:.2f} ms" for own in columns)]
    for row, (ours, theirs) in _FASTER.items():
        yield [row, *(f"{own[ours] * 1e3:.2f} ms, **{own[theirs] / own[ours]:.1f}x**" for own in columns)]
    for row, (ours, plain) in _RECIPE.items():
        yield [row, *(f"{own[ours] * 1e3:.2f} ms, **{own[ours] / own[plain]:.2f}**" for own in columns)]
    starting = [*python("ours"), __file__, footage.many_episodes()]
    first = statistics.median(float(run(starting).output) for _ in range(count))
    row = "opening 10,000 episodes with two cameras, and the first batch of 32"
    yield [row, f"**{first:.1f} s**", *[""] * (len(columns) - 1)]


if __name__ == "__main__":
    started = time.process_time()
    next(_plain(Path(sys.argv[1])).batches(32, threads=1))
    print(time.process_time() - started)
