"""Everything that a reader gives for some logs: ANSWER MODULE LOG..."""

import importlib
import pickle
import sys
from pathlib import Path

from recording.logged_values import typed


def spec(value):
    if isinstance(value, dict):
        return {key: spec(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(spec, value))
    bounds = [getattr(value, name, None) for name in ("minimum", "maximum", "num_values")]
    return value and (type(value).__name__, value.shape, str(value.dtype), value.name, typed(bounds))


def read(reader):
    return {
        "episodes": typed([list(episode) for episode in reader.episodes]),
        "steps": typed(list(reader.steps)),
        "slices": typed([reader.steps[-3:], reader.steps[::-7], [episode[-1] for episode in reader.episodes[1::2]]]),
        "episode_metadata": typed(list(reader.episode_metadata())),
        "metadata": typed(reader.metadata()),
        "specs": [spec(getattr(reader, f"{name}_spec")()) for name in ("observation", "action", "reward", "discount")],
    }


Reader = importlib.import_module(sys.argv[2]).Reader
Path(sys.argv[1]).write_bytes(pickle.dumps({log: read(Reader(data_directory=log)) for log in sys.argv[3:]}))
