"""Robot episodes, some of which have a fault planted in them."""

import numpy as np

from beam_envlog import Episode

PLANTED = {
    "non_finite": "=1+1",
    "duplicate": 'say "hi", </script><img src=x onerror=alert(1)>',
    "motionless": "demo/5",
    "frozen_camera": "demo/7",
    "blank_camera": "demo/9",
    "outlying_length": "demo/11",
    "outlying_return": "demo/13",
    "unfinished": "demo/15",
    "empty_instruction": "demo/17",
}


def demo(number, fault=None):
    rng = np.random.default_rng(0 if fault == "duplicate" else number)
    length = 400 if fault == "outlying_length" else int(rng.integers(20, 30))
    state = np.cumsum(rng.normal(size=(length, 3)), axis=0) * (1e-5 if fault == "motionless" else 1)
    state[:, 2] = 0.5
    state[3, 0] = np.nan if fault == "non_finite" else state[3, 0]
    front = np.zeros((length, 48, 64, 3), np.uint8) + rng.integers(40, 200, 3).astype(np.uint8)
    for t in range(0 if fault == "blank_camera" else length):
        left = 0 if fault == "frozen_camera" and t else 2 * t % 56
        front[t, 20:28, left : left + 8] = 255
    reward = rng.random(length) / length * (1000 if fault == "outlying_return" else 1)
    seen = {
        "state": state,
        "front": front,
        "depth": np.linspace(1, 2, 256, dtype=np.float32).reshape(16, 16) + reward[:, None, None] % 1e-3,
    }
    episode = Episode.from_rollout(
        seen, rng.normal(size=(length, 2)), reward, metadata={"operator": "ab"[number % 2]}, index=number
    )
    task = " " if fault == "empty_instruction" else "open the drawer"
    episode = episode.with_steps(task=[task] * length).replace(id=PLANTED.get(fault, f"demo/{number}"))
    return episode.replace(ending="unfinished") if fault == "unfinished" else episode


def with_faults(count=40):
    faults = dict(zip(range(1, 19, 2), PLANTED))
    return [demo(number, faults.get(number)) for number in range(count)]
