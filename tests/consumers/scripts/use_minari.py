"""What the real Minari gives: ANSWER DATA_FOLDER..."""

import pickle
import sys
from pathlib import Path

import minari
import numpy as np


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return tuple(map(plain, value)) if isinstance(value, tuple) else np.asarray(value).tolist()


def row(value, t):
    if isinstance(value, dict):
        return {key: row(item, t) for key, item in value.items()}
    return tuple(row(item, t) for item in value) if isinstance(value, tuple) else value[t]


def load(folder):
    dataset, names = (
        minari.MinariDataset(folder),
        ("observations", "actions", "rewards", "terminations", "truncations", "infos"),
    )
    episodes = list(dataset.iterate_episodes())
    pairs = [(dataset.observation_space, e.observations, len(e) + 1) for e in episodes]
    pairs += [(dataset.action_space, e.actions, len(e)) for e in episodes]
    return {
        "episodes": [{name: plain(getattr(episode, name)) for name in names} for episode in episodes],
        "total_steps": dataset.total_steps,
        "sampled": len(dataset.sample_episodes(2)),
        "in_spaces": all(space.contains(row(values, t)) for space, values, count in pairs for t in range(count)),
        "sums": [float(own["rewards_sum"]) for own in dataset.storage.get_episode_metadata(range(len(episodes)))],
    }


Path(sys.argv[1]).write_bytes(pickle.dumps(list(map(load, sys.argv[2:]))))
