"""Prints the steps a second in batches of 64 sequences of 20, from Reverb and then from us, on the same episodes.

sample_batches.py LOG EPISODES
"""

import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import reverb

import beam_envlog
from beam_envlog import operations

BATCH, LENGTH, SECONDS = 64, 20, 8
NAMES = ("observation", "action", "reward")


def steps_per_second(batches: Iterator[Any], warm_up: int) -> float:
    for _ in itertools.islice(batches, warm_up):
        pass
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < SECONDS:
        next(batches)
        count += 1
    return count * BATCH * LENGTH / (time.perf_counter() - started)


def from_reverb(episodes: beam_envlog.Episodes) -> float:
    import tensorflow as tf

    selectors = reverb.selectors.Uniform(), reverb.selectors.Fifo()
    server = reverb.Server([reverb.Table("table", *selectors, 10**7, reverb.rate_limiters.MinSize(1))])
    address = f"127.0.0.1:{server.port}"
    for episode in episodes:
        # One vector in place of a dict of them, which is quicker for Reverb.
        steps = (operations.flatten_field(episode) if isinstance(episode.steps["observation"], dict) else episode).steps
        with reverb.Client(address).trajectory_writer(num_keep_alive_refs=LENGTH) as writer:
            for row in range(episode.num_steps):
                writer.append({name: steps[name][row] for name in NAMES})
                if row + 1 >= LENGTH:
                    writer.create_item("table", 1.0, {name: writer.history[name][-LENGTH:] for name in NAMES})
                    writer.flush(block_until_num_items=LENGTH)  # Or items pile up in the writer without limit.
    dtypes = {name: tf.as_dtype(steps[name].dtype) for name in NAMES}
    shapes = {name: tf.TensorShape([LENGTH, *np.shape(steps[name][0])]) for name in NAMES}
    dataset = reverb.TrajectoryDataset(address, "table", dtypes, shapes, max_in_flight_samples_per_worker=2 * BATCH)
    rate = steps_per_second(dataset.batch(BATCH).as_numpy_iterator(), 3)
    server.stop()
    return rate


if __name__ == "__main__":
    chosen = beam_envlog.open_episodes(sys.argv[1], fields=NAMES)[: int(sys.argv[2])]
    ours = steps_per_second(chosen.sample_batches(BATCH, LENGTH, seed=0), 3)
    print(from_reverb(chosen), ours)
