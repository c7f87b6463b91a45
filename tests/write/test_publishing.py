"""Stops publishing at every file operation, in a real process that raises or is killed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import EXAMPLE, IS_THOROUGH, cli, manifest, pipeline, recorded, rlds, shard_file, snapshot, write

from beam_envlog import Error, open_episodes, transforms, write_episodes
from beam_envlog._write import _publishing, _stages

both_formats = pytest.mark.parametrize("to", ["parquet", "tfrecord"])


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@both_formats
@pytest.mark.parametrize("mode", ["first", "overwrite", "append", "update"])
def test_a_stop_at_any_file_operation_loses_nothing(to, mode, tmp_path):
    script = Path(__file__).with_name("stopping.py")
    command = [sys.executable, script, tmp_path, tmp_path, to, mode, "1" if IS_THOROUGH else "8"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert set(json.loads(result.stdout)) == {"new", "refusal"} | (set() if mode == "first" else {"old"})


def test_files_then_folders_then_the_manifest_are_synced(out, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda number: events.append(os.fstat(number).st_ino) or fsync(number))
    monkeypatch.setattr(os, "replace", lambda old, new: events.append(Path(new)) or replace(old, new))
    write_episodes(open_episodes(recorded("plain")), out, num_shards=2)
    done = events.index(out / "manifest.json")
    for path in [*out.rglob("*.parquet"), out / "manifest.json"]:
        assert events.index(path.stat().st_ino) < events.index(path)
        assert path.parent.stat().st_ino in events[events.index(path) : None if path.parent == out else done]


@pytest.mark.parametrize("content", ["", "{}", '{"format_version": 2, "written_by": "beam_envlog 1"'])
def test_a_tfrecord_output_with_a_ruined_manifest_is_refused_and_can_be_replaced(content, out):
    write(EXAMPLE, out, to="tfrecord", num_shards=3)
    (out / "manifest.json").write_text(content)
    with pytest.raises(Error, match="Restore it"):
        open_episodes(out)
    assert "Restore it" in cli("verify", out, status=1).stdout
    found = write(recorded("plain"), out, to="tfrecord", overwrite=True)
    assert set(map(str, snapshot(out))) == {"manifest.json", *(file["path"] for file in found["files"])}


def test_a_copy_without_its_manifest_is_plain_rlds_only_if_it_is_whole(out):
    write(EXAMPLE, out, to="tfrecord", num_shards=3)
    (out / "manifest.json").unlink()
    assert len(open_episodes(out)) == 100
    next(out.glob("*-00001-of-*")).unlink()
    with pytest.raises(Error, match="listed but missing"):
        open_episodes(out)
    (out / "dataset_info.json").unlink()
    with pytest.raises(Error, match="overwrite=True"):
        open_episodes(out)


def test_repeated_receipts_and_a_late_publish_change_nothing(out, monkeypatch):
    calls, lay_out, publish = [], _stages.lay_out, _publishing.publish
    monkeypatch.setattr(_stages, "lay_out", lambda job, provenance, staged: lay_out(job, provenance, staged * 3))
    monkeypatch.setattr(
        _publishing, "publish", lambda job, provenance, parts, tally: calls.append((job, provenance, parts * 2, tally))
    )
    write_episodes(open_episodes(EXAMPLE), out)
    publish(*calls[0])
    before = snapshot(out)
    publish(*calls[0])
    assert (snapshot(out), manifest(out)["episodes"]["read"], len(open_episodes(out))) == (before, 100, 100)
    monkeypatch.undo()
    write_episodes(open_episodes(recorded("plain")), out, overwrite=True)
    with pytest.raises(Error, match="taken over"):
        publish(*calls[0])
    assert len(open_episodes(out)) == 5


@pytest.mark.parametrize("kind", ["log", "parquet", "tfrecord", "rlds"])
@pytest.mark.parametrize("harm", ["replaced", "deleted"])
def test_a_source_that_changes_during_a_job_is_named(kind, harm, tmp_path, out):
    folders = [tmp_path / "source", tmp_path / "other"]
    for folder, log, dataset in zip(folders, ("plain", "nested"), ("robot", "robot_b")):
        if kind in ("log", "rlds"):
            shutil.copytree(recorded(log) if kind == "log" else rlds(dataset), folder)
        else:
            write_episodes(open_episodes(recorded(log)), folder, format=kind)
    pattern = {"log": "*/steps.riegeli", "parquet": "data/*/*"}.get(kind, "*-train.tfrecord-*")
    path, other = (next(folder.glob(pattern)) for folder in folders)
    root = pipeline()
    root | transforms.ReadEpisodes(folders[0], skip_damaged=True) | transforms.WriteEpisodesToParquet(out)
    shutil.copy(other, path) if harm == "replaced" else path.unlink()
    with pytest.raises(Exception, match=f"{path}: the file was {harm}"):
        root.run()
    assert not (out / "manifest.json").exists()


def test_a_touched_source_is_still_the_same(copy_of):
    log = copy_of("plain")
    episodes = open_episodes(log)
    os.utime(shard_file(log), (1, 1))
    assert len(list(episodes)) == 5
