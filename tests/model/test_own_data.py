"""Episodes that users make themselves."""

import pickle
import tracemalloc

import apache_beam as beam
import numpy as np
import pytest
from support import EXAMPLE, convert, manifest, pipeline, table

from beam_envlog import Episode, UsageError, open_episodes, transforms, write_episodes


def rollout(seed, steps=3):
    rng = np.random.default_rng(seed)
    observations = [{"position": rng.random(2, np.float32), "lives": 3} for _ in range(steps + 1)]
    return Episode.from_rollout(observations, [1] * steps, [0.5] * steps, terminated=seed % 2 == 0)


def test_a_rollout_with_its_closing_observation():
    episode = Episode.from_rollout(
        [0, 1, 2], [{"move": 5}, {"move": 6}], [0, 1], terminated=True, infos=[{}, {"won": True}]
    )
    assert (episode.final_step, episode.ending, episode.total_reward) == ("filler", "terminated", 1)
    steps = episode.steps
    assert [steps[name].tolist() for name in ("observation", "reward", "discount")] == [[0, 1, 2], [0, 1, 0], [1, 0, 0]]
    assert (steps["action"]["move"].tolist(), steps["custom_data"]["won"].tolist()) == ([5, 6, 0], [None, None, True])
    assert [steps[name].nonzero()[0].tolist() for name in ("is_first", "is_last", "is_terminal")] == [[0], [2], [2]]


def test_a_rollout_without_it_keeps_a_final_action_of_zero():
    episode = Episode.from_rollout(np.ones((2, 4)), np.zeros((2, 1)))
    assert (episode.final_step, episode.ending, episode.num_steps) == ("action", "truncated", 2)
    with pytest.raises(UsageError, match="2 actions needs 2 or 3 observations, not 5"):
        Episode.from_rollout(np.ones(5), [1, 2])
    with pytest.raises(UsageError, match="2 actions needs 2 rewards, not 3"):
        Episode.from_rollout(np.ones(3), [1, 2], [0, 0, 0])


def test_an_episode_does_not_change_with_the_callers_arrays():
    values, ragged, metadata = np.ones(2), [np.ones(1), np.ones(2)], {"seen": [1]}
    made = Episode({"x": values, "y": ragged}, metadata=metadata)
    changed, before = made.with_steps(z=values), pickle.dumps(made)
    values[:] = ragged[1][:] = metadata["seen"][0] = 7
    assert made == pickle.loads(before)
    assert changed.steps["z"].tolist() == [1, 1]


def test_equality_takes_in_every_fact():
    episode = open_episodes(EXAMPLE)[0]
    bare = episode.with_steps(reward=None)
    assert episode != episode.replace(final_step="action")
    assert bare != episode.with_steps(reward=episode.steps["reward"] * 2).with_steps(reward=None)
    piece = episode.slice(1, 5)
    assert piece != piece.replace(id="other").replace(id=piece.id)


@pytest.mark.parametrize("to", ["parquet", "tfrecord"])
def test_an_id_with_a_hash_is_no_piece(to, out):
    write_episodes([Episode({"x": [1, 2]}, index=n, id=f"run#{n}") for n in (7, 8)], out, format=to)
    convert(out, out.with_name("again"))
    assert table(out.with_name("again"))["step_index"].to_pylist() == [0, 1, 0, 1]
    assert table(out.with_name("again"), "episodes")["episode_id"].to_pylist() == ["run#7", "run#8"]
    assert manifest(out.with_name("again"))["episodes"]["written"] == 2


@pytest.mark.parametrize("with_beam", [False, True])
def test_default_ids_come_out_distinct_and_in_both_splits(with_beam, out):
    episodes, options = [*map(rollout, range(40)), rollout(0)], {"splits": {"train": 0.5, "val": 0.5}}
    if with_beam:
        with pipeline() as root:
            root | beam.Create(episodes) | transforms.WriteEpisodesToParquet(out, **options)
    else:
        write_episodes(episodes, out, **options)
    found = table(out, "episodes")
    assert sorted(found["episode_index"].to_pylist()) == list(range(41))
    assert found["episode_id"].to_pylist() == list(map(str, found["episode_index"].to_pylist()))
    assert all(split["episodes"] > 10 for split in manifest(out)["splits"].values())
    assert manifest(out)["episodes"] == {"read": 41, "written": 41, "filtered": 0, "damaged": 0}


def test_rlds_output_gets_the_flags_that_rlds_requires(out):
    write_episodes([Episode({"observation": [1, 2, 3]}, ending="terminated")], out, format="tfrecord")
    (out / "manifest.json").unlink()
    steps = open_episodes(out)[0].steps
    assert [steps[name].nonzero()[0].tolist() for name in ("is_first", "is_last", "is_terminal")] == [[0], [2], [2]]


def test_the_order_of_an_iterable_stays(out):
    episodes = open_episodes(EXAMPLE)
    write_episodes([episodes[3], episodes[1], episodes[3]], out)
    assert [episode.id for episode in open_episodes(out)] == [episodes[3].id, episodes[1].id, f"{episodes[3].id}~2"]


@pytest.mark.parametrize("options", [{}, {"shuffle": True}])
def test_a_generator_is_streamed(out, options):
    tracemalloc.start()
    write_episodes((Episode({"frame": np.full((4, 1000, 1000), n, np.uint8)}) for n in range(100)), out, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 << 20  # of 400 MB
    assert sorted(episode.steps["frame"][3, 9, 9] for episode in open_episodes(out)) == list(range(100))


def test_a_generator_that_fails_leaves_nothing(out):
    with pytest.raises(ZeroDivisionError):
        write_episodes((rollout(1 // (2 - n)) for n in range(3)), out)
    assert not any(out.iterdir())
    with pytest.raises(UsageError, match="takes Episodes, not dict"):
        write_episodes([{"x": [1]}], out)
    with pytest.raises(UsageError, match="`name=` is for `format='tfrecord'`"):
        write_episodes([], out, name="mine")
