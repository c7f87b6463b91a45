"""A script written for EnvLogger's reader, with one import changed. Its episodes can now go to other processes.

python examples/with_multiprocessing.py examples/cartpole
"""

import multiprocessing
import sys

from beam_envlog import reader  # was: from envlogger import reader


def total_reward(episode):
    return sum(step.timestep.reward for step in episode[1:])


if __name__ == "__main__":
    with reader.Reader(data_directory=sys.argv[1]) as log, multiprocessing.Pool(2) as pool:
        print(sum(pool.map(total_reward, log.episodes)))
