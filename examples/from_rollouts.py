"""Gymnasium-style rollouts, as lists of dicts, become a dataset that TFDS loads.

python examples/from_rollouts.py tfds/reach/1.0.0
"""

import sys

from beam_envlog import Episode, write_episodes


def play(steps):  # stands in for your loop over env.step
    observations = [{"position": [t / 10, 0.0], "mission": "reach"} for t in range(steps + 1)]
    return observations, [{"push": t % 3} for t in range(steps)], [0.0] * (steps - 1) + [1.0]


episodes = (Episode.from_rollout(*play(5 + n % 7), terminated=True) for n in range(200))
write_episodes(episodes, sys.argv[1], format="tfrecord")
