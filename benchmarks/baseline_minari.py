"""Minari's own writing of a dataset as SCRATCH/copy-v0, and its reading of that. Prints the CPU seconds of each.

with-peer minari baseline_minari.py DATA_FOLDER SCRATCH
"""

import os
import sys
import time
import warnings

import minari
from minari.data_collector import EpisodeBuffer

warnings.simplefilter("ignore")
os.environ["MINARI_DATASETS_PATH"] = sys.argv[2]
dataset = minari.MinariDataset(sys.argv[1])
episodes = list(dataset.iterate_episodes())

names = ("observations", "actions", "rewards", "terminations", "truncations")
buffers = [EpisodeBuffer(**{name: getattr(episode, name) for name in names}) for episode in episodes]
spaces = {"observation_space": dataset.observation_space, "action_space": dataset.action_space}
started = time.process_time()
minari.create_dataset_from_buffers("copy-v0", buffers, **spaces)
written = time.process_time()
list(minari.load_dataset("copy-v0").iterate_episodes())
print(written - started, time.process_time() - written)
