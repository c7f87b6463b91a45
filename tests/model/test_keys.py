import pickle
import re

import numpy as np
import pytest
import xxhash
from support import EXAMPLE, cli, lerobot

from beam_envlog import Episode, open_episodes, write_episodes

STEPS = {"observation": {"state": np.arange(6, dtype="f4").reshape(3, 2)}, "action": np.array([1, 2, 3])}


def keys(episodes):
    return [episode.key for episode in episodes]


def test_a_key_is_of_the_numbers_alone():
    key = Episode(STEPS).key
    assert key == "k" + xxhash.xxh3_64_hexdigest(np.array([[0.0, 1, 1], [2, 3, 2], [4, 5, 3]]))
    others = {"timestamp": np.arange(3.0), "frame_index": np.arange(3), "task": np.array(["a"] * 3, object)}
    assert Episode(STEPS | others | {"img": np.ones((3, 8, 8, 3), "u1")}, id="b", metadata={"a": 1}).key == key
    assert Episode(STEPS | {"action": np.array([1, 2, 4])}).key != key


def test_episodes_without_numbers_go_by_their_pictures():
    assert len({Episode({"img": np.full((2, 8, 8, 3), shade, "u1")}).key for shade in range(3)}) == 3


@pytest.mark.parametrize("source", [EXAMPLE, lerobot("v30_video")], ids=["log", "lerobot"])
def test_a_key_does_not_depend_on_how_an_episode_is_read(source):
    episodes = open_episodes(source)[:20]
    wanted = keys(episodes)
    assert len(set(wanted)) == len(wanted)
    assert all(re.fullmatch("k[0-9a-f]{16}", key) for key in wanted)
    assert [episodes[number].key for number in range(len(wanted))] == wanted
    assert keys(open_episodes(source, fields=["action"])[:20]) == wanted
    assert keys(episodes.apply(set="action=action * 2").apply(drop="observation")) == wanted
    assert keys(episodes.apply(map=lambda episode: Episode({"x": [1.0]}))) == wanted
    assert keys(pickle.loads(pickle.dumps(list(episodes)))) == episodes.table()["key"].to_pylist() == wanted


def test_pieces_and_logged_rows_have_the_key_of_the_whole_episode(out):
    wanted = keys(open_episodes(EXAMPLE)[:5])
    assert keys(open_episodes(EXAMPLE, alignment="logged")[:5]) == wanted
    cli("convert", EXAMPLE, "-o", out, "--episodes", ":5", "--max-episode-steps", 7)
    assert list(dict.fromkeys(keys(open_episodes(out)))) == wanted


@pytest.mark.parametrize("format_", ["parquet", "tfrecord", "lerobot", "minari", "zarr"])
def test_every_output_carries_the_keys(out, format_):
    episodes = open_episodes(EXAMPLE)[:4]
    changed = (
        episodes.apply(set="observation=observation * 2").apply(set="metadata/task='balance'").apply(source_fps=10)
    )
    write_episodes(changed, out, format=format_)
    assert keys(open_episodes(out)) == keys(episodes)
