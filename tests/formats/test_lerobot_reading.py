"""The datasets here were written by the real LeRobot. Each has beside it what LeRobot's loader gives."""

import contextlib
import json
import pickle
import shutil
import sys
import warnings

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats import handmade
from support import cli, convert, lerobot

from beam_envlog import DamageError, DataWarning, UsageError, open_episodes
from beam_envlog._formats.lerobot.reading import _rows
from beam_envlog._video import _frames

CASES = ["v30_video", "v30_image", "v21_video", "v21_image"]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 2320\n"


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(lerobot(name), tmp_path / name)


def edit_info(folder, **changes):
    path = folder / "meta" / "info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_column(path, name, change):
    table = pq.read_table(path)
    values = pa.array(change(table[name].to_numpy().copy()), table[name].type)
    pq.write_table(table.set_column(table.schema.get_field_index(name), name, values), path)


@pytest.mark.parametrize("name", CASES)
def test_every_value_is_the_loaders(name):
    wanted, episodes = np.load(lerobot(f"{name}.expected.npz")), list(open_episodes(lerobot(name)))
    paths = {key: key.replace("next.reward", "reward").split(".") for key in wanted.files if "index" not in key}
    for key, path in paths.items():
        columns = [episode.steps for episode in episodes]
        for step in path:
            columns = [column[step] for column in columns]
        assert np.array_equal(np.concatenate(columns), wanted[key]), key
    assert (
        np.repeat([e.index for e in episodes], [e.num_steps for e in episodes]).tolist()
        == wanted["episode_index"].tolist()
    )
    assert {(e.final_step, e.ending, e.total_reward, e.split) for e in episodes} == {
        ("action", "terminated", 1, "train")
    }
    assert not {"index", "frame_index", "episode_index", "task_index"} & episodes[0].steps.keys()
    assert (
        [pickle.loads(pickle.dumps(episode)) for episode in episodes]
        == episodes
        == list(open_episodes(lerobot(name))[::-1])[::-1]
    )


@pytest.mark.parametrize("name", ["v30_video", "v21_image"])
@pytest.mark.parametrize("to", ["parquet", "tfrecord"])
def test_other_formats_get_the_same_episodes(name, to, out):
    found = convert(lerobot(name), out, to=to, read={"num_ranges": 3})
    assert list(open_episodes(out)) == list(open_episodes(lerobot(name)))
    assert found["meaning"]["fields"]["action"] == {"dimensions": ["shoulder", "elbow", "gripper"]}
    assert (found["meaning"]["fps"], found["meaning"]["robot_type"]) == (10, "made_up_arm")


def test_only_the_frames_that_are_asked_for_are_decoded(monkeypatch):
    decoded, pixels = [], _frames._Cursor.pixels
    monkeypatch.setattr(_frames._Cursor, "pixels", lambda self, *given: decoded.append(given) or pixels(self, *given))
    episodes = open_episodes(lerobot("v30_video")).where("total_reward > 0 and max(action) > -9")
    assert (len(episodes), episodes[1].num_steps, decoded) == (3, 9, [])
    steps = episodes[1].steps
    assert (len(steps["action"]), len(steps["observation"]["state"]), decoded) == (9, 9, [])
    assert len(steps["observation"]["images"]["front"]) == len(decoded) == 9


def test_inspect_names_the_version():
    assert "(lerobot, v2.1)" in cli("inspect", lerobot("v21_video")).stdout
    assert cli("verify", lerobot("")).stdout.count(": ok, 3 episodes") == 4


def shorten(path):
    with av.open(path) as source, av.open(path.with_name("short.mp4"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
        for packet in [packet for packet in source.demux() if packet.size][:-2]:
            packet.stream = stream
            target.mux(packet)
    path.with_name("short.mp4").replace(path)


def last(folder, pattern):
    return max(folder.glob(pattern))


HARMS = {
    "missing": lambda folder: last(folder, "videos/**/*.mp4").unlink(),
    "too short": lambda folder: shorten(last(folder, "videos/**/*.mp4")),
    "video is damaged": lambda folder: last(folder, "videos/**/*.mp4").write_bytes(b"not a video" * 200),
    "Git LFS pointer": lambda folder: last(folder, "videos/**/*.mp4").write_text(POINTER),
    "parquet: this is a Git LFS": lambda folder: last(folder, "data/*/*").write_text(POINTER),
    "of other episodes": lambda folder: edit_column(last(folder, "data/*/*"), "episode_index", lambda v: v * 0),
    "does not list": lambda folder: edit_column(last(folder, "data/*/*"), "task_index", lambda v: v + 7),
}
FLAWS = {
    "its total_frames is 20": lambda folder: edit_info(folder, total_frames=20),
    "its index does not count up": lambda folder: edit_column(last(folder, "data/*/*"), "index", lambda v: v + 1),
    "from 1/fps apart": lambda folder: edit_column(last(folder, "data/*/*"), "timestamp", lambda v: v * 0.99),
    "from their timestamps": lambda folder: edit_column(last(folder, "data/*/*"), "timestamp", lambda v: v + 0.002),
}


@pytest.mark.parametrize("name", ["v30_video", "v21_video"])
@pytest.mark.parametrize("message", HARMS | FLAWS)
def test_what_breaks_datasets_is_found(name, message, copy):
    folder = copy(name)
    (HARMS | FLAWS)[message](folder)
    assert message in cli("verify", folder, status=1).stdout
    if message in HARMS:
        with pytest.raises(DamageError, match=message):
            list(open_episodes(folder))
    else:
        with pytest.warns(DataWarning, match=message) if "total" in message else contextlib.nullcontext():
            assert len(list(open_episodes(folder))) == 3


def test_a_gap_in_the_episodes_is_found_and_the_rest_is_read(copy):
    path = (folder := copy("v21_video")) / "meta" / "episodes.jsonl"
    path.write_text("\ufeff" + "\r\n\r\n".join(path.read_text().splitlines()[::2]))
    assert "gap or a repeat" in cli("verify", folder, status=1).stdout
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(DamageError, match=r"lists 2 episodes.*total_episodes"),
    ):
        open_episodes(folder)
    for total, options in ((3, {"skip_damaged": True}), (2, {})):
        edit_info(folder, total_episodes=total)
        found, said = handmade.read(folder, lambda episode: episode.id, **options)
        assert (found, "lists 2 episodes" in said) == (["v21_video/0", "v21_video/2"], True)


def test_a_missing_video_costs_only_its_episode(copy, out):
    HARMS["missing"](folder := copy("v21_video"))
    assert convert(folder, out, read={"skip_damaged": True})["episodes"] == {
        "read": 3,
        "written": 2,
        "filtered": 0,
        "damaged": 1,
    }
    assert len(list(open_episodes(folder, fields=["action"]))) == 3


@pytest.mark.parametrize(
    "template",
    ["../{file_index}.parquet", "/etc/{file_index}", "{file_index.real}", "{0}", "{file_index:999999999}", None],
)
def test_paths_never_lead_outside(template, copy):
    edit_info(folder := copy("v30_image"), data_path=template)
    with pytest.raises(DamageError, match=r"info\.json: the path .* leads out of the dataset"):
        open_episodes(folder)


@pytest.mark.parametrize(("version", "remedy"), [("v1.6", "Convert it"), ("v4.0", "Upgrade")])
def test_other_versions_are_named(version, remedy, copy):
    edit_info(folder := copy("v21_image"), codebase_version=version)
    with pytest.raises(UsageError, match=f"LeRobot {version} dataset.*{remedy}"):
        open_episodes(folder)


def test_without_pyav_the_remedy_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert len(list(open_episodes(lerobot("v30_image")))) == 3
    with pytest.raises(UsageError, match=r"pip install 'beam-envlog\[lerobot\]'"):
        list(open_episodes(lerobot("v30_video")))


def test_row_groups_may_be_empty_or_longer_than_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("beam_envlog._formats.lerobot.reading._rows._BATCH_ROWS", 4)
    source = handmade.build(tmp_path / "source")
    rows = pq.read_table(path := min(source.glob("data/*/*.parquet")))
    with pq.ParquetWriter(path, rows.schema) as writer:
        for start, stop in ((0, 0), (0, 3), (3, 3), (3, len(rows))):
            writer.write_table(rows.slice(start, stop - start))
    assert pq.read_metadata(path).num_row_groups == 4
    assert handmade.read(source) == (list(map(handmade.numbers_of, range(6))), "")


@pytest.mark.parametrize("nest", [pa.list_, pa.large_list, lambda item: pa.list_(item, 2)])
def test_a_slice_of_nested_lists_gives_its_own_rows(nest):
    numbers = np.arange(20).reshape(5, 2, 2)
    column = pa.chunked_array([pa.array(numbers.tolist(), nest(nest(pa.int64())))[2:4]])
    np.testing.assert_array_equal(_rows.values(column), numbers[2:4], strict=True)
