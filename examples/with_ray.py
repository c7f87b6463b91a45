"""Reads episodes in Ray tasks. Each task gets the reader, which is a few numbers, and opens the log itself.

python examples/with_ray.py examples/cartpole
"""

import sys

import ray

from beam_envlog import reader  # was: from envlogger import reader


@ray.remote
def total_reward(log, start, stop):
    return sum(step.timestep.reward for episode in log.episodes[start:stop] for step in episode[1:])


ray.init(include_dashboard=False)
with reader.Reader(data_directory=sys.argv[1]) as log:
    print(sum(ray.get([total_reward.remote(log, start, start + 25) for start in range(0, len(log.episodes), 25)])))
