"""Keeps the expert's episodes, shapes their reward, and writes shuffled 3-step transitions.

python examples/custom_pipeline.py examples/cartpole out
"""

import sys

import apache_beam as beam

from beam_envlog import transforms


def reward_balance(episode):
    angle = episode.steps["observation"][:, 2]
    return episode.with_steps(reward=episode.steps["reward"] * (1 - abs(angle)))


with beam.Pipeline("FnApiRunner") as pipeline:
    (
        pipeline
        | transforms.ReadEpisodes(sys.argv[1])
        | transforms.FilterEpisodes("metadata.policy == 'expert'")
        | beam.Map(reward_balance)
        | transforms.ToTransitions(n=3, gamma=0.99)
        | transforms.WriteEpisodesToParquet(sys.argv[2], shuffle=True, num_shards=2, splits={"train": 0.8, "val": 0.2})
    )
