"""Records logs with the real EnvLogger whose shape, not their size, makes them slow or large in memory.

    with-envlogger 1.2 record_shapes.py OUT [SHAPE...]

`regular` is the twin of the seven shapes after it: the same episodes in the friendliest shape.
"""

import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import envlogger
import numpy as np
from record_cases import Case, Rng, Scripted, flush_every


def sparse_info(rng: Rng, e: int, t: int) -> dict[str, Any]:
    """Like a Gymnasium `info`, whose keys come and go."""
    return {"lives": 3} | ({"hit": t} if t % 5 == 0 else {}) | ({"score": float(e)} if t == 21 else {})


def random_keys(rng: Rng, e: int, t: int) -> dict[str, Any]:
    """Two of twenty events on each step."""
    return {"lives": 3} | {f"event_{k}": t for k in rng.choice(20, 2, replace=False)}


def contacts(rng: Rng, e: int, t: int) -> dict[str, Any]:
    return {"lives": 3, "contacts": rng.normal(size=rng.integers(1, 4))}


def early_frames(rng: Rng, e: int, t: int) -> Any:
    """Only the first episodes are filmed."""
    return {"frame": np.full((256, 256, 3), t, np.uint8)} if e < 150 else None


REGULAR = Case(
    lengths=(22,) * 2000,
    observation=lambda rng, e, t: rng.normal(size=4).astype(np.float32),
    reward=lambda rng, e, t: t % 2 / 2,
    custom_data=lambda rng, e, t: {"lives": 3, "hit": t, "score": float(e)},
)
WIDE, SENSORS = replace(REGULAR, lengths=(22,) * 50), [f"sensor_{k}" for k in range(2000)]
SHAPES = {  # name: (case, copies of each shard)
    "regular": (REGULAR, 20),
    "sparse_info": (replace(REGULAR, custom_data=sparse_info), 20),
    "random_keys": (replace(REGULAR, custom_data=random_keys), 5),
    "contacts": (replace(REGULAR, custom_data=contacts), 10),
    "wide_metadata": (replace(REGULAR, metadata=lambda e: {f"setting_{k}": float(k + e) for k in range(300)}), 4),
    "int_or_float_reward": (replace(REGULAR, reward=lambda rng, e, t: 0.5 if t % 2 else 0), 20),
    "flush_every_step": (replace(REGULAR, options=flush_every(1)), 2),
    "episode_per_shard": (replace(REGULAR, options={"max_episodes_per_file": 1}), 2),
    "early_frames": (replace(REGULAR, lengths=(50,) * 160, custom_data=early_frames), 1),
    "many_fields": (replace(WIDE, observation=lambda rng, e, t: dict(zip(SENSORS, rng.normal(size=2000)))), 4),
    "keys_by_episode": (replace(REGULAR, custom_data=lambda rng, e, t: {"agents": {f"car_{e}": float(t)}}), 1),
}


def record(case: Case, log: Path, copies: int) -> None:
    log.mkdir(parents=True)
    env = Scripted(case, np.random.default_rng(0))
    hooks = {"step_fn": lambda *_: env.value(case.custom_data), "episode_fn": lambda *_: case.metadata(env.episode)}
    with envlogger.EnvLogger(env, data_directory=str(log), **hooks, **case.options) as logger:
        for length in case.lengths:
            logger.reset()
            for _ in range(length - 1):
                logger.step(env.value(case.action))
    for shard in [path for path in log.iterdir() if path.is_dir()]:
        for copy in range(1, copies):
            shutil.copytree(shard, shard.with_name(f"{shard.name}{copy:05d}"))


if __name__ == "__main__":
    for name in sys.argv[2:] or SHAPES:
        record(SHAPES[name][0], Path(sys.argv[1], name), SHAPES[name][1])
