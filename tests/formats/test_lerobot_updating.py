"""Updates of a LeRobot dataset spare its videos, and leave the tables and statistics of a fresh conversion."""

import hashlib
import itertools
import json
import os
import shutil
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from robots import camera, robot
from support import manifest
from updating import update

from beam_envlog import DamageError, open_episodes, write_episodes
from beam_envlog._analysis._verification import verify
from beam_envlog._formats.lerobot.writing import _joining
from beam_envlog._system import _files
from beam_envlog._video import _clips, _encoding
from beam_envlog._write.folder import _swap

pytestmark = pytest.mark.filterwarnings("ignore:The split .* has too few episodes")
VERSIONS = pytest.mark.parametrize("version", ["3.0", "2.1"])


def demo(number, task=None):
    episode = robot(number, 3 + number % 3, {"front": (64, 64, 3)})
    return episode.replace(metadata={"task": task or f"move {number // 2}"}, split="val" if number == 5 else "train")


def written(folder, episodes, version, **more):
    options = {"format": "lerobot", "fps": 10, "video": "h264", "lerobot_version": version, "num_shards": 3} | more
    write_episodes(episodes, folder, **options)
    return options


def videos(folder):
    return {str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in folder.rglob("*.mp4")}


def num_frames(folder):
    def count(path):
        with open(path, "rb") as file, _clips.open_video(file) as stream:
            return len(_clips.all_packets(stream))

    return sum(map(count, folder.rglob("*.mp4")))


def tables(folder, pattern):
    rows = [row for path in sorted(folder.glob(pattern)) for row in pq.read_table(path).to_pylist()]
    return [{key: value for key, value in row.items() if not key.startswith(("data/", "videos/"))} for row in rows]


def assert_as_fresh(folder, fresh):
    for pattern in ("data/*/*.parquet", "meta/episodes/*/*.parquet", "meta/tasks.parquet"):
        assert tables(folder, pattern) == tables(fresh, pattern)
    for path in (*fresh.glob("meta/*.jsonl"), fresh / "meta/info.json"):
        assert (folder / "meta" / path.name).read_text() == path.read_text()
    found, wanted = (json.loads((own / "meta/stats.json").read_text()) for own in (folder, fresh))
    assert {key: list(own) for key, own in found.items()} == {key: list(own) for key, own in wanted.items()}
    for key, measures in wanted.items():
        for name, values in measures.items():
            np.testing.assert_allclose(found[key][name], values, 1e-12, 1e-12, err_msg=f"{key} {name}")
    for own, other in zip(open_episodes(folder), open_episodes(fresh), strict=True):
        assert own.id == other.id and np.array_equal(camera(own), camera(other))
    assert num_frames(folder) == num_frames(fresh)
    assert [problem for verdict in verify([folder]) for problem in verdict.problems] == []


@VERSIONS
def test_a_corrected_task_replaces_the_old_one_and_no_video_is_written(version, out, tmp_path, monkeypatch):
    options = written(out, map(demo, range(6)), version)
    patched = [demo(0, "wipe"), demo(1, "move 2")]
    written(tmp_path / "fresh", [*patched, *map(demo, range(2, 6))], version)
    before = {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in out.rglob("*.mp4")}
    monkeypatch.setattr(_encoding, "encode", None)
    update(out, patched=patched, **options)
    assert {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in out.rglob("*.mp4")} == before
    assert manifest(out)["meaning"]["fields"]["task_index"]["labels"] == ["wipe", "move 2", "move 1"]
    assert_as_fresh(out, tmp_path / "fresh")


@pytest.mark.parametrize(
    ("version", "is_joined", "removed", "rewritten"),
    [("3.0", True, [0, 1], 1), ("3.0", False, [0], 1), ("3.0", False, [0, 1], 0), ("2.1", False, [0, 3], 0)],
)
def test_a_removal_rewrites_only_the_files_that_held_the_episode(
    version, is_joined, removed, rewritten, out, tmp_path, monkeypatch
):
    if not is_joined:
        monkeypatch.setattr(_joining, "MOST_JOINED_BYTES", 0)
    options = written(out, map(demo, range(6)), version)
    written(tmp_path / "fresh", [demo(number) for number in range(6) if number not in removed], version)
    before, written_at = videos(out), (out / "manifest.json").stat().st_mtime_ns
    monkeypatch.setattr(_encoding, "encode", None)
    update(out, removed=removed, **options)
    assert len(set(videos(out).values()) - set(before.values())) == rewritten
    # An uploader's cache goes by the time, so a file under a new name must be newer.
    assert all((out / path).stat().st_mtime_ns > written_at for path, _ in videos(out).items() - before.items())
    assert version == "2.1" or len(videos(out).items() - before.items()) == rewritten
    assert_as_fresh(out, tmp_path / "fresh")


@VERSIONS
def test_new_episodes_come_before_a_later_split_whose_videos_stay(version, out, tmp_path):
    options = written(out, [demo(0), demo(1), demo(5)], version)
    before = set(videos(out).values())
    update(out, added=[demo(6), demo(7)], **options)
    assert before < set(videos(out).values())
    update(out, removed=[0], added=[demo(8)], **options)
    written(tmp_path / "fresh", map(demo, (1, 5, 6, 7, 8)), version)
    assert_as_fresh(out, tmp_path / "fresh")


@VERSIONS
def test_the_statistics_that_a_source_stated_follow_a_removal(version, out, tmp_path):
    written(tmp_path / "source", map(demo, range(4)), "3.0")
    (tmp_path / "source/manifest.json").unlink()
    source = list(open_episodes(tmp_path / "source"))
    options = written(out, source, version, num_shards=1)
    update(out, removed=[1], **options)
    written(tmp_path / "fresh", [source[0], *source[2:]], version, num_shards=1)
    assert_as_fresh(out, tmp_path / "fresh")


def test_image_files_are_measured_again_after_a_removal(out, tmp_path):
    options = written(out, map(demo, range(6)), "3.0", video="none")
    update(out, removed=[0], patched=[demo(3, "wipe")], **options)
    written(tmp_path / "fresh", [demo(1), demo(2), demo(3, "wipe"), demo(4), demo(5)], "3.0", video="none")
    assert_as_fresh(out, tmp_path / "fresh")


def test_a_damaged_video_gets_no_new_checksum(out):
    options = written(out, map(demo, range(2)), "3.0")
    (path,) = out.rglob("*.mp4")
    content, status = bytearray(path.read_bytes()), path.stat()
    content[200] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(DamageError, match=r"file-000\.mp4: it fails its checksum"):
        update(out, removed=[1], **options)
    assert manifest(out)["splits"]["train"]["episodes"] == 2


def test_annotations_keep_their_texts_when_tasks_leave_the_table(out, tmp_path):
    marks = ({"annotation": {"hint": np.full(own.num_steps, 2 * (own.index == 2))}} for own in map(demo, range(6)))
    written(tmp_path / "source", [demo(number).with_steps(**own) for number, own in enumerate(marks)], "2.1")
    (tmp_path / "source/manifest.json").unlink()
    options = written(out, list(open_episodes(tmp_path / "source")), "2.1")
    update(out, removed=[0, 1, 3, 4, 5], **options)
    tasks = [json.loads(line)["task"] for line in (out / "meta/tasks.jsonl").read_text().splitlines()]
    (row,) = {(tasks[own["task_index"]], tasks[own["annotation.hint"]]) for own in tables(out, "data/*/*.parquet")}
    assert row == ("move 1", "move 2") == tuple(tasks)


def test_a_wider_type_has_every_part_written_again(out, tmp_path):
    def narrow(episode):
        return episode.with_steps(action=episode.steps["action"].astype("f4"))

    options = written(out, [narrow(demo(number)) for number in range(4)], "3.0")
    later = [narrow(demo(2, "wipe")), narrow(demo(3)), demo(4)]
    update(out, removed=[0, 1], patched=later[:1], added=later[2:], **options)
    written(tmp_path / "fresh", later, "3.0")
    assert_as_fresh(out, tmp_path / "fresh")


def test_renamed_videos_arrive_wherever_publishing_stops(out, tmp_path, monkeypatch):
    options = written(out, map(demo, range(4)), "2.1", num_shards=1)
    wanted = [digest for _, digest in sorted(videos(out).items())][1:]
    monkeypatch.setattr(_files, "sync_folder", lambda folder: None)
    with mock.patch.object(_swap, "roll_forward", side_effect=[None, None, OSError]), pytest.raises(OSError):
        update(out, removed=[0], **options)
    (intent,) = out.glob(".beam_envlog/*/intent.json")
    for count in range(len(json.loads(intent.read_text())["moves"])):
        copy, moves = shutil.copytree(out, tmp_path / str(count)), itertools.count()

        def move(source, target, size, real=_files.move, moves=moves, count=count):
            """As on a store, where a move is a copy and then a deletion."""
            if next(moves) < count:
                return real(source, target, size)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.copy(source, target)
            raise KeyboardInterrupt

        staging = str(copy / intent.parent.relative_to(out))
        with mock.patch.object(_files, "move", move), pytest.raises(KeyboardInterrupt):
            _swap.roll_forward(str(copy), staging)
        _swap.roll_forward(str(copy), staging)
        assert [digest for _, digest in sorted(videos(copy).items())] == wanted
