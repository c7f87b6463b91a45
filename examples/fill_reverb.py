"""A Beam pipeline that fills a Reverb table with sequences of 20 steps.

python examples/fill_reverb.py examples/cartpole localhost:8000 sequences
"""

import sys

import apache_beam as beam
import reverb

from beam_envlog import transforms

LENGTH = 20


def insert(episode, address, table):
    names = ("observation", "action", "reward")
    with reverb.Client(address).trajectory_writer(num_keep_alive_refs=LENGTH) as writer:
        for row in range(episode.num_steps):
            writer.append({name: episode.steps[name][row] for name in names})
            if row + 1 >= LENGTH:
                writer.create_item(table, 1.0, {name: writer.history[name][-LENGTH:] for name in names})


with beam.Pipeline("FnApiRunner") as pipeline:
    (
        pipeline
        | transforms.ReadEpisodes(sys.argv[1])
        | transforms.DropFiller()
        | transforms.FilterEpisodes(f"num_steps >= {LENGTH}")
        | beam.Map(insert, address=sys.argv[2], table=sys.argv[3])
    )
