"""A source that was edited, or that contradicts itself, gives the right episodes or none."""

import json
import os
import shutil
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats.handmade import LIST, build, change, load, read, save
from support import DATA, cli, files, flip, rlds

from beam_envlog import DamageError, Episode, UsageError, open_episodes, write_episodes
from beam_envlog._analysis._inspection import inspect
from beam_envlog._formats.rlds import _decoding, _planning
from beam_envlog._formats.rlds._features import Feature
from beam_envlog._read._planning import make_plan
from beam_envlog.errors import _MalformedError

pytestmark = pytest.mark.filterwarnings("ignore::beam_envlog.DataWarning")


def ours(tmp_path, out, version):
    write_episodes(open_episodes(build(tmp_path / "arm", version)), out, format="lerobot", lerobot_version=version[1:])
    return out


def unseen(path, harm):
    """Leaves the file's time as it was."""
    before = path.stat()
    harm(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("version", LIST)
def test_a_flipped_bit_in_a_video_that_we_wrote_is_damage(version, tmp_path, out):
    video = min(ours(tmp_path, out, version).glob("videos/**/*.mp4"))
    unseen(video, lambda path: flip(path, path.read_bytes().index(b"mdat") + 700))
    with pytest.raises(DamageError, match=f"{video.name}: it fails its checksum"):
        list(open_episodes(out))
    assert [episode.id for episode in open_episodes(out, fields=["action"])] == [f"arm/{n}" for n in range(6)]


@pytest.mark.parametrize("version", LIST)
def test_a_flipped_bit_in_the_tasks_is_not_taken_for_an_edit(version, tmp_path, out):
    (table,) = ours(tmp_path, out, version).glob("meta/tasks.*")
    unseen(table, lambda path: flip(path, path.read_bytes().index(b"pour") + 1))
    with pytest.raises(DamageError, match=f"{table.name}: it fails its checksum"):
        list(open_episodes(out))


def test_our_tables_do_not_outlive_an_edit_of_the_tasks(tmp_path, out):
    table = ours(tmp_path, out, "v2.1") / "meta/tasks.jsonl"
    unseen(table, lambda path: path.write_text(path.read_text().replace("pour", "wipe")))
    found, said = read(out, lambda episode: (episode.id, episode.steps["task"][0]))
    assert (found[0], "another program has changed" in said) == (("out/0", "wipe"), True)


def test_the_table_of_episodes_does_not_outlive_an_edit_of_the_steps(out):
    write_episodes([Episode({"reward": np.ones(3)}, final_step="action")], out)
    table = pq.read_table(path := files(out)[0], partitioning=None)
    place = table.schema.get_field_index("reward")
    pq.write_table(table.set_column(place, table.schema.field(place), pa.array([2.0] * 3)), path)
    with pytest.raises(DamageError, match="changed after it was written"):
        open_episodes(out)


def test_inspect_names_a_missing_video_that_it_does_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr("beam_envlog._passes._preview.SCAN_BYTES", 1)
    videos = sorted(build(tmp_path / "arm", "v2.1").glob("videos/**/*.mp4"))
    videos[2].unlink()
    videos[3].write_bytes(b"")
    said = "\n".join(inspect(make_plan(tmp_path / "arm"), everything=False)["warnings"])
    assert [video.name in said for video in videos] == [False, False, True, True, False, False]


def test_a_download_without_the_last_episodes_and_their_entries(tmp_path):
    change((folder := build(tmp_path / "arm", video=None)) / LIST["v3.0"], lambda own: own.__delitem__(slice(3, 6)))
    max(folder.glob("data/*/*")).unlink()
    with pytest.raises(DamageError, match="it counts 6 episodes, and 3 are there"):
        open_episodes(folder)
    assert len(open_episodes(folder, skip_damaged=True)) == 3


@pytest.mark.parametrize(("train", "kept"), [("0:5", [0, 1, 2, 3, 5]), ("0:3", [0, 1, 2, 4, 5])])
def test_the_split_of_an_episode_is_not_guessed(train, kept, tmp_path):
    folder = build(tmp_path / "arm", video=None)
    change(folder / "meta/info.json", lambda info: info.update(splits={"train": train, "test": "4:6"}))
    with pytest.raises(DamageError, match="Correct its splits"):
        open_episodes(folder)
    assert [episode.index for episode in open_episodes(folder, skip_damaged=True)] == kept


def test_rows_with_the_number_of_another_listed_task_are_refused(tmp_path):
    folder = build(tmp_path / "arm", "v2.1", tasks=("pour", "wipe"), video=None)
    change(folder / LIST["v2.1"], lambda listed: listed[0].update(tasks=["wipe"]))
    with pytest.raises(DamageError, match="episode 0 the task 'wipe', and its rows have the number of 'pour'"):
        list(open_episodes(folder))
    assert len(list(open_episodes(folder, fields=["action"]))) == 6


def test_a_column_that_only_some_files_have_is_not_left_out(tmp_path):
    folder = build(tmp_path / "arm", "v2.1", columns=lambda e, n: {"force": np.ones(n)} if e == 2 else {}, video=None)
    with pytest.raises(UsageError, match="column force, which only some files have"):
        list(open_episodes(folder))
    assert len(list(open_episodes(folder, fields=["action"]))) == 6


def test_a_small_table_may_not_claim_gigabytes(tmp_path, monkeypatch):
    monkeypatch.setattr("beam_envlog._formats.lerobot.reading._rows._UNQUESTIONED_BYTES", 1 << 20)
    path = min((folder := build(tmp_path / "arm", video=None)).glob("data/*/*"))
    save(path, pa.table({"episode_index": np.zeros(1_000_000, np.int64)}))
    with pytest.raises(DamageError, match="claim to hold 8,000,000"):
        open_episodes(folder)


def test_small_descriptions_may_not_claim_billions_of_lost_episodes(tmp_path):
    (folder := build(tmp_path / "arm", video=None)).joinpath(LIST["v3.0"]).write_bytes(b"")
    change(folder / "meta/info.json", lambda info: info.update(total_episodes=10**9))
    with pytest.raises(DamageError, match=r"file-000\.parquet"):
        open_episodes(folder, skip_damaged=True)
    folder = shutil.copytree(rlds("robot"), tmp_path / "robot")
    info = load(path := next(folder.rglob("dataset_info.json")))
    info["splits"][0]["shardLengths"] = [str(10**6)] * 1000
    path.write_text(json.dumps(info))
    assert "in files that are missing or too small" in cli("inspect", folder, status=1).stderr


@pytest.mark.parametrize("shape", [(1000,), (None,)])
def test_compressed_tensors_are_limited_in_total(shape, monkeypatch):
    monkeypatch.setattr(_decoding, "episode_memory_limit", lambda: 5000)
    feature, item = Feature(("steps", "x"), "tensor", "uint8", shape, "zlib", 1), zlib.compress(bytes(1000))
    assert len(_decoding.column_of_items([item] * 5, feature)) == 5
    with pytest.raises(_MalformedError, match="inflates to"):
        _decoding.column_of_items([item] * 6, feature)


def test_final_rows_that_contradict_the_guess_are_refused(monkeypatch):
    monkeypatch.setattr(_planning, "_look_at_final_rows", lambda segments: ([True], [True]))
    with pytest.raises(UsageError, match="final_step='action'"):
        list(open_episodes(rlds("robot")))
    assert {episode.final_step for episode in open_episodes(rlds("robot"), final_step="action")} == {"action"}


def test_metadata_of_an_unknown_type_keeps_its_stored_values(tmp_path):
    folder = shutil.copytree(rlds("robot"), tmp_path / "robot")
    described = load(path := next(folder.rglob("features.json")))
    group = described["featuresDict"]["features"]["episode_metadata"]["featuresDict"]["features"]
    group["operator"] = {"pythonClassName": "somewhere.Else", "jsonFeature": {"json": "{}"}}
    path.write_text(json.dumps(described))
    found, wanted = (
        [episode.metadata["episode_metadata"]["operator"] for episode in open_episodes(at)]
        for at in (folder, rlds("robot"))
    )
    assert [list(own) for own in found] == [[own] for own in wanted]


@pytest.mark.parametrize("pieces", [[], ["--max-episode-steps", 2]])
def test_a_log_whose_scheduler_dropped_first_steps_needs_the_logged_alignment(pieces, out):
    call = ("convert", DATA / "special" / "scheduled", "-o", out, "--workers", 1, *pieces)
    assert "Use --alignment logged" in cli(*call, status=2).stderr
    cli(*call, "--alignment", "logged")
    assert "step_type" in cli("inspect", call[1]).stdout
