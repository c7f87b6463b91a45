"""Made-up robot episodes, whose frames show which episode and step they are."""

import numpy as np

from beam_envlog import Episode


def frames(episode, length, shape=(64, 96, 3)):
    ramp = np.indices(shape).sum(axis=0) // 2
    return np.stack([(ramp + 9 * t + 40 * episode) % 200 for t in range(length)]).astype(np.uint8)


def robot(number, length=6, cameras=None, terminated=True, **more):
    rng = np.random.default_rng(number)
    pictures = {
        name: frames(number, length, shape)
        for name, shape in ({"front": (64, 96, 3)} if cameras is None else cameras).items()
    }
    episode = Episode.from_rollout(
        {"state": rng.normal(size=(length, 3)).astype(np.float32), **pictures},
        rng.normal(size=(length, 2)),
        np.arange(length) % 3 * 0.5,
        terminated=terminated,
        metadata={"task": f"move block {number % 2}", "operator": {"shift": number}},
        index=number,
        id=f"demo/{number}",
    )
    return episode.with_steps(**more)


def camera(episode, name="front"):
    return episode.steps["observation"]["images"][name]
