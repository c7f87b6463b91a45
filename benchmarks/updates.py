"""What it costs to keep a dataset up to date: the keys of its episodes, and following a changed list."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from converting import HERE, OUT, Rows, convert, relative, written
from processes import medians, python, run
from workloads import HOME, NAMES, workload

from beam_envlog import Episode, open_episodes, write_episodes
from beam_envlog._model._episode import block_of

_FRAMES, _TASKS = 20, 10


def keys(repeat: int) -> Rows:
    """Converting to Parquet with keys and without, in CPU time"""

    def contender(way: str, log: Path) -> Callable[[], float]:
        def measure() -> float:
            shutil.rmtree(OUT, ignore_errors=True)
            seconds = run(
                [*python("ours"), HERE / "toggle_keys.py", way, "convert", log, "-o", OUT, "--workers", 1]
            ).cpu
            if all(pq.read_table(OUT / "episodes", columns=["key"])["key"].to_pylist()) != (way == "with"):
                sys.exit(f"The conversion {way} keys was not one.")
            return seconds

        return measure

    yield ["workload", "without keys", "with keys"]
    for name in NAMES:
        log = workload(name, max(1, repeat // 5) if name == "atari" else repeat)
        without, with_keys = medians(contender("without", log), contender("with", log), rounds=3)
        yield [name, f"{without:.2f} s", relative(without, with_keys)]


def _recordings(count: int) -> Path:
    """A LeRobot dataset whose episodes share one tiny video, so that a copy is as quick as one can be."""
    target = HOME / f"recordings-{count}"
    if not (target / "manifest.json").exists():
        rng, options = np.random.default_rng(0), {"format": "lerobot", "fps": 30, "video": "h264", "overwrite": True}
        frames = np.stack([np.indices((64, 64, 3)).sum(axis=0) + t for t in range(_FRAMES)]).astype(np.uint8)
        first = {"observation": {"front": frames, "state": np.zeros((_FRAMES, 7))}, "action": np.zeros((_FRAMES, 7))}
        write_episodes([Episode(first, metadata={"task": "t"})], OUT, **options)
        cameras = block_of(open_episodes(OUT)[0]).columns["observation"]  # These are still encoded.

        def episode(number: int) -> Episode:
            state, action = rng.normal(size=(2, _FRAMES, 7)).astype(np.float32)
            steps = {"observation": cameras | {"state": state}, "action": action}
            return Episode(steps, metadata={"task": f"task {number * _TASKS // count}"}, id=f"day/{number}")

        write_episodes(map(episode, range(count)), target, **options)
    return target


def _updates(count: int, version: str) -> Rows:
    """The first episodes are the dearest to change, as all later rows then get other numbers."""
    source, labels, excluded = _recordings(count), HOME / "tasks.csv", HOME / "excluded.txt"
    flags = ["--format", "lerobot", "--lerobot-version", version, "--label", labels, "--exclude-ids", excluded]

    def seconds(rows: str, ids: str) -> float:
        labels.write_text(f"episode_id,task\nday/{count - 2},last\n{rows}")
        excluded.write_text(f"day/{count - 1}\n{ids}")
        return convert(source, *flags, "--append", keep=True).cpu

    shutil.rmtree(OUT, ignore_errors=True)
    copy, corrected, removed = seconds("", ""), seconds("day/1,new\n", ""), seconds("day/1,new\n", "day/0\n")
    first = open_episodes(OUT, fields="task")[0]
    if (first.id, first.steps["task"][0], written()["steps"]) != ("day/1", "new", (count - 2) * _FRAMES):
        sys.exit("The dataset has not followed its lists.")
    yield ["episodes", "a full copy", "one task corrected", "one episode removed"]
    yield [f"{count:,}", f"{copy:.1f} s", relative(copy, corrected), relative(copy, removed)]


def updating(repeat: int) -> Rows:
    """Following a changed list in a LeRobot v3.0 dataset of short videos, in CPU time"""
    return _updates(1000 * repeat, "3.0")


def updating_v21(repeat: int) -> Rows:
    """Following a changed list in a LeRobot v2.1 dataset of short videos, in CPU time"""
    return _updates(1000 * repeat, "2.1")
