"""Which episodes an append takes for those that it has, and what it reads to find out."""

import os
import shutil

import h5py
import numpy as np
import pytest
from formats import raw
from formats.handmade import build
from support import cli, manifest, snapshot

from beam_envlog import UsageError, open_episodes, write_episodes
from beam_envlog._formats.aloha._reading import _EpisodeFile
from beam_envlog._formats.lerobot.reading._videos import Videos


def record(folder, walks, first=0):
    """A walk through a grid world is a number, and equal numbers give equal episodes."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, walk in enumerate(walks, first):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = np.stack([np.full(20, walk), np.arange(20) / 19], axis=1)
    return folder


def append(sources, out):
    write_episodes(open_episodes(sources), out, append=True)
    return [int(episode.steps["action"][0, 0]) for episode in open_episodes(out)]


@pytest.mark.parametrize(("first", "second"), [([1, 2, 1], [2, 1, 1]), ([1, 1], [1, 1]), ([1, 2, 3], [1, 2, 4])])
def test_equal_episodes_of_two_days_are_all_kept(first, second, tmp_path, out):
    append(record(tmp_path / "day1/walk", first), out)
    assert append(record(tmp_path / "day2/walk", second), out) == first + second


def test_a_folder_that_is_emptied_and_filled_keeps_its_equal_episodes(tmp_path, out):
    append(record(tmp_path / "walk", [1, 1, 2]), out)
    shutil.rmtree(tmp_path / "walk")
    assert append(record(tmp_path / "walk", [2, 1], first=3), out) == [1, 1, 2, 2, 1]


def test_a_copy_that_has_grown_adds_what_is_new_and_one_beside_its_original_all(tmp_path, out):
    append(original := record(tmp_path / "a", [1, 2, 1]), out)
    assert append(copy := record(tmp_path / "b", [1, 2, 1, 1]), out) == [1, 2, 1, 1]
    assert append([original, copy], out) == [1, 2, 1, 1, 1, 2, 1]


def test_an_edited_copy_is_refused_until_it_has_another_name(tmp_path, out):
    append(record(tmp_path / "old/walk", [1, 2, 3, 4]), out)
    with pytest.raises(UsageError, match=r"episode_3 has changed.*overwrite=True.*another name"):
        append(record(tmp_path / "new/walk", [1, 2, 3, 9]), out)
    assert append(record(tmp_path / "new/other", [9]), out) == [1, 2, 3, 4, 9]


def test_one_simple_episode_cannot_show_a_copy(tmp_path, out):
    append(first := record(tmp_path / "a", [1]), out)
    with pytest.raises(UsageError, match="too simple to show whether this is a copy"):
        append(second := record(tmp_path / "b", [1]), out)
    assert append([first, second], out) == [1, 1]


def test_a_name_is_free_once_its_episode_was_seen_to_be_gone(tmp_path, out):
    append(folder := record(tmp_path / "a", [1, 2]), out)
    (folder / "episode_1.hdf5").unlink()
    append(folder, out)
    assert append(record(folder, [3], first=1), out) == [1, 2, 3]


@pytest.mark.parametrize("edit", ["picture", "attribute"])
def test_an_edit_that_leaves_the_key_is_refused(edit, tmp_path, out):
    write_episodes(open_episodes(source := raw.aloha(tmp_path / "a", [0, 1])), out)
    with h5py.File(source / "episode_1.hdf5", "r+") as file:
        if edit == "picture":
            file["observations/images/top"][2, 3, 4, 0] += 1
        else:
            file.attrs["sim"] = True
    raw.aloha(source, [2])
    with pytest.raises(UsageError, match="a/episode_1 has the same numbers, and its pictures, text, times or metadata"):
        append(source, out)


def test_touched_files_are_read_once_and_no_data_file_changes(tmp_path, out, monkeypatch):
    write_episodes(open_episodes(source := raw.aloha(tmp_path / "a", [0, 1])), out)
    (out / "norm_stats.json").write_text("{}")
    before, history = snapshot(out), manifest(out)["history"]
    os.utime(source / "episode_1.hdf5", (5, 5))
    write_episodes(open_episodes(source), out, append=True)
    assert [path.name for path, content in snapshot(out).items() if before[path] != content] == ["manifest.json"]
    monkeypatch.setattr(_EpisodeFile, "decode", None)
    before = snapshot(out)
    write_episodes(open_episodes(source), out, append=True)
    assert (snapshot(out), manifest(out)["history"]) == (before, history)


def test_other_tables_of_lerobot_cost_no_video_and_show_a_changed_task(tmp_path, out, monkeypatch):
    write_episodes(open_episodes(source := build(tmp_path / "a", "v2.1")), out, format="lerobot")
    monkeypatch.setattr(Videos, "clips", None)
    os.utime(source / "meta/info.json", (5, 5))
    write_episodes(open_episodes(source), out, format="lerobot", append=True)
    for file in source.glob("meta/*.jsonl"):
        file.write_text(file.read_text().replace("pour", "stir"))
    with pytest.raises(UsageError, match="has the same numbers"):
        write_episodes(open_episodes(source), out, format="lerobot", append=True)


def test_an_unfinished_episode_gives_way_to_its_later_self_and_to_no_other(tmp_path, out):
    source = raw.dreamer_chunks(tmp_path / "replay", [0, 1], size=4)
    last = next(source.glob("*-id97-id96-*"))
    content = last.read_bytes()
    last.unlink()
    write_episodes(open_episodes(source), out)
    assert [episode.ending for episode in open_episodes(out)] == ["truncated", "unfinished"]
    other = shutil.copytree(out, tmp_path / "other")
    last.write_bytes(content)
    assert "1 replaced: replay/id98/1" in cli("convert", source, "-o", out, "--append").stdout
    assert list(open_episodes(out)) == list(open_episodes(source))
    shutil.rmtree(source), shutil.rmtree(out), other.rename(out)
    with pytest.raises(UsageError, match="id98/1 has changed"):
        write_episodes(open_episodes(raw.dreamer_chunks(source, [0, 4], size=4)), out, append=True)


def test_a_copy_of_an_output_knows_the_simple_episodes_of_its_sources(tmp_path, out):
    days = [record(tmp_path / f"day{day}/walk", [1, 1, 2]) for day in (1, 2)]
    write_episodes(open_episodes(days), tmp_path / "first")
    write_episodes(open_episodes(tmp_path / "first"), out)
    assert append([*days, record(tmp_path / "day3/walk", [1])], out) == [1, 1, 2, 1, 1, 2, 1]


def test_a_moved_source_of_equal_episodes_is_not_doubled(tmp_path, out):
    append(first := record(tmp_path / "a", [1, 1, 1]), out)
    shutil.rmtree(first)
    assert append(record(tmp_path / "b", [1, 1, 1]), out) == [1, 1, 1]


def test_simple_episodes_that_count_as_copies_are_named_and_later_get_their_own_ids(tmp_path, out):
    append(first := record(tmp_path / "a", [1, 2]), out)
    assert append(second := record(tmp_path / "b", [1, 2, 3]), out) == [1, 2, 3]
    assert "equals of b/episode_0, b/episode_1 from" in manifest(out)["remarks"][0]
    assert append([first, second], out) == [1, 2, 3, 1, 2]
    assert {own.id: own.source for own in open_episodes(out)} == {
        own.id: own.source for own in open_episodes([first, second])
    }
