"""Hands a reader's episodes to Beam. For large logs, `transforms.ReadEpisodes` is faster.

python examples/with_beam_create.py examples/cartpole
"""

import sys

import apache_beam as beam

from beam_envlog import reader  # was: from envlogger import reader

with reader.Reader(data_directory=sys.argv[1]) as log, beam.Pipeline("FnApiRunner") as pipeline:
    (
        pipeline
        | beam.Create(log.episodes[:100])
        | beam.FlatMap(lambda episode: [step.timestep.reward for step in episode[1:]])
        | beam.CombineGlobally(sum)
        | beam.Map(print)
    )
