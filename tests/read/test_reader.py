"""tests/consumers/test_envlogger.py holds this reader against EnvLogger's own."""

import pickle

import dm_env
import numpy as np
import oracle
import pytest
from recording.logged_values import typed
from support import DATA, EXAMPLE, every_log, recorded

from beam_envlog import UsageError, reader


@every_log
def test_steps_have_the_logged_values_and_types(log):
    episodes, metadata = oracle.expected(log)
    with reader.Reader(data_directory=str(log)) as source:
        plain = [[((int(s.timestep[0]), *s.timestep[1:]), *s[1:]) for s in episode] for episode in source.episodes]
        assert typed(plain) == typed(episodes)
        assert typed(list(source.episode_metadata())) == typed(metadata)
        assert typed([step[1:] for step in source.steps]) == typed([step[1:] for steps in episodes for step in steps])


def test_interface():
    source = reader.Reader(recorded("many_shards"))
    assert (len(source.episodes), len(source.steps), len(source.episodes[-1])) == (25, 75, 3)
    assert isinstance(source.steps[7].timestep, dm_env.TimeStep)
    assert source.steps[-1].timestep.step_type is dm_env.StepType.LAST
    assert typed(source.steps[6:9]) == typed(source.episodes[2][:]) == typed(source.copy().episodes[2:3][0][-3:])
    assert source.metadata()["experiment"] == "many_shards"
    assert source.observation_spec() == dm_env.specs.Array((3,), np.float32)
    assert source.action_spec().num_values == 4
    assert (source.reward_spec().shape, source.discount_spec().maximum) == ((), 1)
    with pytest.raises(IndexError):
        source.episodes[0][3]
    with pytest.raises(UsageError, match="open_episodes"):
        reader.Reader(DATA / "format-1" / "parquet")


def test_pickles_are_small_and_outlive_the_reader():
    with reader.Reader(EXAMPLE) as source:
        wanted = typed(source.episodes[4][:])
        pickles = [pickle.dumps(item) for item in (source, source.episodes, source.episodes[4])]
    assert max(map(len, pickles)) < 3000
    whole, episodes, episode = map(pickle.loads, pickles)
    assert typed(whole.episodes[4][:]) == typed(episodes[4][:]) == typed(list(episode)) == wanted
