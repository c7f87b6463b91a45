import os
import pickle
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash
import zarr
from support import DATA, EXAMPLE, cli, expects, lerobot, recorded

from beam_envlog import Episode, open_episodes, write_episodes
from beam_envlog._formats.rlds import _tfrecord
from beam_envlog._model._episode import block_of
from beam_envlog._passes import _fingerprints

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


@pytest.mark.parametrize("format_", ["parquet", "tfrecord"])
def test_earlier_outputs_get_keys_of_their_numbers_and_their_pieces_share_one(format_):
    assert keys(open_episodes(DATA / "format-2-last" / format_)) == keys(open_episodes(recorded("jagged")))
    pieces = open_episodes(DATA / "format-1" / f"{format_}-pieces")
    by_episode = {(piece.id.partition("#")[0], piece.key) for piece in pieces}
    assert len(by_episode) == len(set(keys(pieces))) == 5 < len(pieces)


def edit_lerobot(output):
    path = next(output.glob("data/*/*.parquet"))
    table = pq.ParquetFile(path).read()
    place = table.schema.get_field_index("action")
    pq.write_table(table.set_column(place, table.field(place), table["action"].take([1, 0, *range(2, 99)])), path)


def edit_zarr(output):
    zarr.open_group(output, mode="r+")["data/action"][:] = [[2.5, 2.5], *[[1.5, 1.5]] * 98]


def edit_tfrecord(output):
    path = next(output.glob("*.tfrecord-*"))
    old, new = (np.repeat(np.array(values, "<f4"), 2).tobytes() for values in ([1.5, 2.5], [2.5, 1.5]))
    path.write_bytes(b"".join(_tfrecord.frame(path.read_bytes()[12:-4].replace(old, new))))
    os.utime(path, (later := path.stat().st_mtime + 5, later))


@expects("another program has changed")
@pytest.mark.parametrize("edit", [edit_lerobot, edit_zarr, edit_tfrecord])
def test_an_edit_by_another_tool_leaves_no_stale_key(edit, out):
    values = np.repeat(np.arange(1.5, 100, dtype="f4")[:, None], 2, axis=1)
    steps = {"observation": {"state": -values}, "action": values}
    episode = Episode(steps, final_step="action", metadata={"task": "go"}).replace(fps=10)
    write_episodes([episode], out, format=edit.__name__.removeprefix("edit_"))
    assert keys(open_episodes(out)) == [episode.key]
    edit(out)
    (edited,) = open_episodes(out)
    assert edited.steps["action"][:2, 0].tolist() == [2.5, 1.5]
    assert edited.key == Episode(dict(edited.steps)).key != episode.key


def test_wide_rows_have_the_fingerprint_that_a_table_of_them_gives(monkeypatch):
    numbers = np.random.default_rng(0).random((3, 4000))
    block = block_of(Episode({"observation": numbers, "timestamp": numbers[:, 0]}))
    in_place = _fingerprints.details(block, (), with_numbers=True)
    monkeypatch.setattr(_fingerprints, "_WIDE_ROW_BYTES", 1 << 30)
    assert _fingerprints.details(block, (), with_numbers=True) == in_place
