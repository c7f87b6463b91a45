"""What the scores cost."""

import shutil
from collections.abc import Callable
from pathlib import Path

import earlier
import footage
import numpy as np
from converting import Rows, relative
from limits import alone, start_up
from processes import medians, run
from workloads import HOME

from beam_envlog import Episode, write_episodes


def _million_rows() -> Path:
    """The state of 14 joints follows their commands two rows late."""

    def episode(rng: np.random.Generator) -> Episode:
        walk = rng.normal(0, 0.001, (402, 14)).cumsum(axis=0).cumsum(axis=0).astype(np.float32)
        return Episode({"observation": {"state": walk[:-2]}, "action": walk[2:]}, metadata={"task": "t"})

    if not (dataset := HOME / "followed_joints").exists():
        write_episodes(map(episode, [np.random.default_rng(0)] * 2500), dataset, format="lerobot", fps=50)
        (dataset / "manifest.json").unlink()  # The earlier commit would refuse it as too new.
        shutil.rmtree(dataset / "beam_envlog", ignore_errors=True)
    return dataset


def _stats(dataset: Path, is_earlier: bool = False) -> Callable[[], float]:
    return lambda: run([*earlier.command(is_earlier), "stats", dataset, "--workers", 1]).cpu


def _all_scores() -> Rows:
    then, now = medians(_stats(_million_rows(), is_earlier=True), _stats(_million_rows()), rounds=3)
    yield ["`stats` on a million rows", f"{earlier.COMMIT}, which has no scores: {then:.2f} s", relative(then, now)]
    for name, dataset in footage.every().items():
        start, decoding, ours = medians(start_up, alone("decode", dataset), _stats(dataset), rounds=3)
        yield [f"`stats` on {name}, without start-up", f"decoding: {decoding:.2f} s", relative(decoding, ours - start)]


def _with_copies(count: int) -> Path:
    """Episodes of 20 steps, of which each hundredth is a rounded and trimmed copy."""
    if not (dataset := HOME / f"near_duplicates_{count}").exists():
        walks = list(np.random.default_rng(0).normal(0, 0.1, (count, 20, 7)).cumsum(axis=1).astype(np.float32))
        walks[99::100] = [walk[2:].round(3) for walk in walks[::100]]
        write_episodes((Episode({"observation": walk, "action": walk}) for walk in walks), dataset)
    return dataset


def _near_duplicates() -> Rows:
    def dedupe(count: int) -> Callable[[], float]:
        flags = ["-o", HOME / "without_copies", "--overwrite", "--dedupe", "--near", "--workers", 1]
        return lambda: run([*earlier.command(False), "convert", _with_copies(count), *flags]).cpu

    few, many = medians(dedupe(10_000), dedupe(100_000), rounds=1)
    yield ["`--dedupe --near` on 100,000 episodes", f"on 10,000: {few:.2f} s", relative(few, many)]


def scores(repeat: int) -> Rows:
    """Scores on one worker, in CPU time"""
    yield ["job", "against", "ours"]
    yield from _all_scores()
    yield from _near_duplicates()
