"""Other tools' files about the earlier data are set aside when that data changes."""

import json
import shutil

import numpy as np
import pytest
from support import manifest, snapshot

from beam_envlog import Episode, UsageError, open_episodes, write_episodes
from beam_envlog._analysis._verification import verify
from beam_envlog._system import _files

CACHES = [
    "dataset_statistics_9f2c.json",
    "meta/relative_stats.json",
    "scores/progress.parquet",
    "assets/lab/arm/norm_stats.json",
    f"{'0' * 32}.zarr.zip.lock",
    "dataset_stats.pkl",
    ".zmetadata",
]
OTHERS = ["notes.txt", "runs/3/stats.json", "checkpoints/9/assets/norm_stats.json"]
FORMATS = ["parquet", "tfrecord", "lerobot", "minari", "zarr"]


def episodes(*values):
    rest = np.ones((3, 2), "f4"), np.ones(3, "f4")
    return [Episode.from_rollout(np.full((4, 2), n, "f4"), *rest, id=f"a/{n}", metadata={"task": "a"}) for n in values]


def write(given, output, to="parquet", **options):
    write_episodes(given, output, format=to, **options, **({"fps": 10} if to == "lerobot" else {}))


def put(folder, paths, mark=""):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(json.dumps(path + mark))


def unlisted(folder):
    listed = {"manifest.json", *(file["path"] for file in manifest(folder)["files"])}
    return {str(path): json.loads(content) for path, content in snapshot(folder).items() if str(path) not in listed}


@pytest.mark.parametrize("mode", ["overwrite", "append", "another format"])
@pytest.mark.parametrize("to", FORMATS)
def test_caches_move_and_other_files_stay(to, mode, out):
    write(episodes(1), out, to)
    put(out, CACHES + OTHERS)
    then = FORMATS[FORMATS.index(to) - (mode == "another format")]
    write(episodes(2), out, then, **{"append" if mode == "append" else "overwrite": True})
    assert unlisted(out) == {f"stale/{path}": path for path in CACHES} | {path: path for path in OTHERS}
    assert "stale/dataset_statistics_9f2c.json" in manifest(out)["remarks"][-1]
    assert [own.id for own in open_episodes(out)] == ["a/1", "a/2"][mode != "append" :]


def test_an_append_that_adds_nothing_moves_nothing(out):
    write(episodes(1), out)
    put(out, CACHES)
    write(episodes(1), out, append=True)
    assert unlisted(out) == {path: path for path in CACHES}


def test_later_runs_overwrite_nothing_there(out):
    write(episodes(0), out)
    for number in (1, 2, 3):
        put(out, ["norm_stats.json"], str(number))
        write(episodes(number), out, overwrite=True)
    places = enumerate(["stale", "stale/2", "stale/3"], 1)
    assert unlisted(out) == {f"{folder}/norm_stats.json": f"norm_stats.json{number}" for number, folder in places}


def test_what_is_set_aside_is_neither_read_nor_copied(out, tmp_path):
    write(episodes(1), out)
    write(episodes(1), tmp_path / "cache", "zarr")
    shutil.make_archive(out / f"{'a' * 32}.zarr", "zip", tmp_path / "cache")
    write(episodes(2), out, overwrite=True)
    assert (out / "stale" / f"{'a' * 32}.zarr.zip.stale").exists()
    write(open_episodes(out), tmp_path / "copy")
    assert [own.id for own in open_episodes(tmp_path / "copy")] == ["a/2"] and not (tmp_path / "copy/stale").exists()


def test_a_description_of_the_fields_outlasts_only_an_append(out):
    write(episodes(1), out, "lerobot")
    put(out, ["meta/modality.json"])
    write(episodes(2), out, "lerobot", append=True)
    assert unlisted(out).keys() == {"meta/modality.json"}
    write(episodes(3), out, "lerobot", overwrite=True)
    assert unlisted(out).keys() == {"stale/meta/modality.json"}


@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_a_carried_cache_moves_too_unless_it_is_carried_again(mode, out, tmp_path):
    write(episodes(1), tmp_path / "a")
    write(episodes(2), tmp_path / "b")
    put(tmp_path / "a", ["norm_stats.json"])
    for _ in range(2):
        write(open_episodes(tmp_path / "a"), out, overwrite=True)
    assert (out / "norm_stats.json").exists() and not unlisted(out)
    write(open_episodes(tmp_path / "b"), out, **{mode: True})
    assert not (out / "norm_stats.json").exists() and unlisted(out) == {"stale/norm_stats.json": "norm_stats.json"}


def test_a_file_that_a_tool_rewrote_is_kept_although_publishing_stops_midway(out, monkeypatch):
    write(episodes(1), out, "lerobot")
    put(out, ["meta/stats.json"])

    def copy_and_stop(source, target, size=0, move=_files.move):
        """As on a store, where a move is a copy and then a deletion."""
        if target != str(out / "meta/stats.json"):
            return move(source, target, size)
        shutil.copy(source, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_files, "move", copy_and_stop)
        write(episodes(2), out, "lerobot", overwrite=True)
    write(episodes(2), out, "lerobot", overwrite=True)
    assert unlisted(out) == {"stale/meta/stats.json": "meta/stats.json"}


def test_a_cache_is_kept_although_the_manifest_is_ruined(out):
    write(episodes(1), out, "lerobot")
    put(out, ["meta/relative_stats.json"])
    (out / "manifest.json").write_text("")
    write(episodes(2), out, "lerobot", overwrite=True)
    assert unlisted(out) == {"stale/meta/relative_stats.json": "meta/relative_stats.json"}


def test_a_linked_folder_moves_as_a_link(out, tmp_path):
    write(episodes(1), out)
    put(tmp_path, ["mine/a.parquet"])
    (out / "scores").symlink_to(tmp_path / "mine")
    write(episodes(2), out, overwrite=True)
    assert (tmp_path / "mine/a.parquet").exists() and (out / "stale/scores").is_symlink()
    assert not (out / "scores").exists()


def test_a_file_of_that_name_stops_the_job(out):
    write(episodes(1), out)
    put(out, ["stale", "norm_stats.json"])
    with pytest.raises(UsageError, match="stale: this file is in the way"):
        write(episodes(2), out, overwrite=True)
    assert open_episodes(out)[0].id == "a/1"


def test_what_trainers_and_uploaders_write_stops_nothing_and_is_not_left_stale(out, tmp_path):
    write(episodes(1), out, "lerobot", lerobot_version="2.1")
    caches = [".cache/huggingface/upload/data/chunk-000/episode_000000.parquet.metadata", ".gitattributes"]
    put(out, ["meta/stats.json", "meta/relative_stats.json", "README.md", *caches])
    assert [verdict.problems for verdict in verify([out])] == [[]]
    write(episodes(2), out, "lerobot", lerobot_version="2.1", append=True)
    moved = {f"stale/{path}": path for path in ("meta/stats.json", "meta/relative_stats.json")}
    assert unlisted(out) == moved | {path: path for path in caches}
    assert json.loads((out / "meta/stats.json").read_text())["observation.state"]["mean"] == [1.5, 1.5]
    assert [verdict.problems for verdict in verify([out])] == [[]]


@pytest.mark.parametrize("damage", [lambda text: text.replace("1.0", "3.0", 1), lambda text: text[:-9]])
def test_damage_to_the_statistics_is_not_taken_for_a_rewrite(damage, out):
    write(episodes(1), out, "lerobot")
    (out / "meta/stats.json").write_text(damage((out / "meta/stats.json").read_text()))
    ((problem,),) = (verdict.problems for verdict in verify([out]))
    assert "meta/stats.json" in problem
