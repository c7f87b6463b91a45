import numpy as np
import pytest
from support import EXAMPLE, convert, expects, recorded

from beam_envlog import Episode, UsageError, open_episodes, transforms
from beam_envlog._formats.envlogger._shard import ShardReader
from beam_envlog.operations import cut_episode, in_sample, matches

EPISODE = Episode(
    {
        "observation": {"a.b": [[1, 2], [3, 4], [5, 6]], "pair": ([7, 8, 9],)},
        "reward": [2.0, 4.0, 0.0],
        "custom_data": {"won": [None, True, None], "lives": [3, 2, 2], "score": [None, 0.5, None]},
        "is_last": [False, False, True],
    },
    index=7,
    id="shard/7",
    metadata={"policy": "expert", "tags": ["a", "b"], "deep": {"x": np.float64(1.5)}},
)


@pytest.mark.parametrize(
    "expression",
    [
        "index == 7 and id == 'shard/7' and 2 < num_steps <= 3",
        "total_reward == 6 and ending in ('truncated', 'unfinished')",
        "metadata.policy == 'expert' and 'a' in metadata.tags and metadata['deep'].x > 1",
        "metadata.absent is None and not metadata.absent > 1 and not metadata.absent.deeper",
        "min(reward) == 2 and mean(reward) == 3 and reward[-1] == 4 and len(reward) == 2",  # no filler
        "max(observation['a.b'][:, 0]) == 5 and sum(abs(-observation['a.b'])) == 21 and observation.pair[0][1] == 8",
        "any(custom_data.won) and not any(custom_data.absent) and mean(custom_data.score) == 0.5",
        "all(reward > 1 and reward < 5) and 'won' in custom_data and steps.reward[0] == 2",
        "startswith(id, 'shard') and index % 2 == 1 and reward[9] is None and max(1, index) == 7",
    ],
)
def test_expressions(expression):
    assert matches(EPISODE, expression) is True
    assert matches(EPISODE, f"not ({expression})") is False


@pytest.mark.parametrize(
    ("condition", "lengths"),
    [("changes(custom_data.lives)", [2, 2]), ("custom_data.won", [3]), ("custom_data.absent > 1", [3])],
)
def test_expressions_over_rows(condition, lengths):
    assert [piece.num_steps for piece in cut_episode(EPISODE, condition)] == lengths


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        ("num_steps = 5", "Use =="),
        ("num_step > 5", "Did you mean 'num_steps'"),
        ("maxx(reward) > 1", "Did you mean 'max'"),
        ("reward.max() > 1", r"max\(reward\)"),
        ("ending == 'terminal'", "Did you mean 'terminated'"),
        ("ending == terminated", "quotes"),
        ("num_steps + 1", "not one boolean"),
        ("reward > 0", r"any\("),
        ("(index > 1) & (index < 9)", "and, or"),
        ("id > 3", "On episode"),
        ("", "not an expression"),
    ],
)
def test_bad_expressions_say_what_to_do(expression, advice):
    with pytest.raises(UsageError, match=advice):
        matches(EPISODE, expression)


@pytest.mark.parametrize(
    "expression",
    [
        "__import__('os').getcwd() == ''",
        "open('x') is None",
        "id.__class__ is None",
        "reward.tofile('x') is None",
        "[x for x in (1,)] == 1",
        "(lambda: True)()",
        "f'{id}' == ''",
        "9 ** 9 ** 9 > 1",
        "'a' * 10000000000 == ''",
        "'%9999999999d' % 1 == ''",
    ],
)
def test_an_expression_reaches_nothing_else(expression):
    with pytest.raises(UsageError):
        matches(EPISODE, expression)


def test_a_dot_never_reads_an_attribute():
    assert matches(EPISODE, "reward.ctypes is None and id.upper is None and metadata.keys is None")


@expects("the dataset is empty")
def test_a_filter_on_the_index_or_metadata_decodes_no_steps(out, monkeypatch):
    decoded, decode = [], ShardReader._decode
    monkeypatch.setattr(
        ShardReader,
        "_decode",
        lambda self, bounds, *a, **k: decoded.append(len(bounds) - 1) or decode(self, bounds, *a, **k),
    )
    condition = "index > 10 and num_steps > 5 and metadata.policy == 'nobody'"
    assert convert(EXAMPLE, out, transforms.FilterEpisodes(condition))["episodes"]["filtered"] == 100
    assert decoded == []
    convert(EXAMPLE, out, transforms.FilterEpisodes(f"{condition} and max(reward) > 0"), overwrite=True)
    assert set(decoded) == {1}  # Only the check that there is a reward looks into an episode.


def test_only_the_blocks_of_kept_episodes_are_decoded(out, monkeypatch):
    decoded, decode = [], ShardReader.add_steps
    monkeypatch.setattr(ShardReader, "add_steps", lambda *arguments: decoded.append(1) or decode(*arguments))
    found = convert(recorded("late_keys"), out, transforms.FilterEpisodes("metadata.grade == 'good'"))
    assert found["episodes"]["written"] == len(decoded) == 5


def test_samples_are_seeded_and_nested():
    def sample(fraction, seed):
        return {episode.index for episode in open_episodes(EXAMPLE) if in_sample(episode, fraction, seed)}

    assert set() == sample(0, 1) < sample(0.2, 1) < sample(0.5, 1) < sample(1, 1) == set(range(100))
    assert 35 < len(sample(0.5, 1)) < 65
    assert sample(0.5, 1) != sample(0.5, 2)
