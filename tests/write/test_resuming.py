import hashlib
import json
import shutil

import apache_beam as beam
import pytest
from formats.robots import robot
from support import EXAMPLE, cli, convert, flip, manifest, recorded, shard_file, snapshot

from beam_envlog import UsageError, open_episodes, write_episodes
from beam_envlog._passes._plan import Plan
from beam_envlog._write import _stages
from beam_envlog._write.layout import _assembly

MAP = """
import os, pathlib, signal

def note(episode):
    with open("seen", "a") as file:
        print(episode.index, file=file)
    if episode.index == 70 and pathlib.Path("stop").exists():
        os.kill(os.getppid(), signal.SIGKILL) if pathlib.Path("stop").read_text() else 1 / 0
        os._exit(1)
    return episode
"""
FLAGS = ["--map", "mine:note", "--where", "index != 3"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MAP)
    shutil.copytree(EXAMPLE, tmp_path / "log")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def stop(folder, *flags, kill=False):
    (folder / "stop").write_text("kill" if kill else "")
    result = cli("convert", "log", "-o", "out", "--workers", 1, *FLAGS, *flags, status=-9 if kill else 1)
    done = set((folder / "seen").read_text().split())
    (folder / "stop").unlink()
    (folder / "seen").unlink()
    return result, done


@pytest.mark.parametrize("kill", [False, True])
@pytest.mark.parametrize("flags", [[], ["--shuffle", "--num-shards", 3, "--format", "tfrecord", "--name", "x"]])
def test_a_resumed_job_does_only_the_rest_and_equals_an_unbroken_one(folder, out, flags, kill):
    result, done = stop(folder, *flags, kill=kill)
    if not kill:
        assert result.stderr.splitlines()[-1].startswith("Kept the work on ")
        assert result.stderr.endswith(f"Go on with --resume, or free the space by deleting {out}/.beam_envlog.\n")
    cli("convert", "log", "-o", out, "--workers", 2, *FLAGS, *flags, "--resume", "--skip-damaged")
    assert len(done & set((folder / "seen").read_text().split())) <= 12 < len(done)
    cli("convert", "log", "-o", "whole", *FLAGS, *flags)
    assert list(open_episodes(out)) == list(open_episodes("whole"))
    assert [manifest(out)[key] for key in ("episodes", "filters")] == [
        manifest(folder / "whole")[key] for key in ("episodes", "filters")
    ]
    before = snapshot(out)
    assert "Nothing to do" in cli("convert", "log", "-o", out, *FLAGS, *flags, "--resume").stdout
    assert snapshot(out) == before
    assert not (out / ".beam_envlog").exists()


def edit_map(folder):
    (folder / "mine.py").write_text(MAP + "# changed")


def edit_statistics(folder):
    (folder / "stats.json").write_text(json.dumps({"fields": {"observation": {"mean": 1, "std": 1}}}))


def harm_work(folder):
    flip(max((folder / "out").glob(".beam_envlog/*/*"), key=lambda path: path.stat().st_size), 100)


def as_from_an_earlier_build(folder):
    """Its terms say nothing of the code, and its markers hold what cannot be loaded now."""
    (path,) = (folder / "out").glob(".beam_envlog/*/terms.json")
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "code"}))
    content = b"cbeam_envlog._write.layout._layout\nGone\n."
    for marker in path.parent.glob("ranges/*"):
        marker.write_bytes(hashlib.sha256(content).digest() + content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: ["--num-shards", 2], "--num-shards was not given and is now 2"),
        (lambda folder: ["--every", 2], "--every has been added"),
        (edit_map, "--map has changed"),
        (edit_statistics, "--normalize has changed"),
        (lambda folder: flip(shard_file(folder / "log"), 9000), "has changed"),
        (harm_work, "fails its checksum"),
        (as_from_an_earlier_build, "it was done by another build of beam_envlog"),
    ],
)
def test_work_is_used_only_if_all_is_the_same(folder, out, change, message):
    (folder / "stats.json").write_text(json.dumps({"fields": {"observation": {"mean": 0, "std": 1}}}))
    stop(folder, "--normalize", "stats.json")
    flags = ["convert", "log", "-o", out, *FLAGS, "--normalize", "stats.json", *(change(folder) or ())]
    before = snapshot(out)
    assert message in cli(*flags, "--resume", status=2).stderr
    assert snapshot(out) == before
    cli(*flags, "--skip-damaged")
    assert not (out / ".beam_envlog").exists()


def test_with_nothing_to_resume_it_is_a_plain_run(out):
    cli("convert", "log", "-o", out, "--resume")
    assert "is not empty" in cli("convert", recorded("plain"), "-o", out, "--resume", status=2).stderr


def test_assembled_files_are_kept_too(out, monkeypatch):
    monkeypatch.setattr(_stages, "_LEAST_KEPT_BYTES", 0)
    made, assemble = [], _assembly.assemble

    def counted(job, blueprint, *rest):
        made.append(blueprint.part.place.number)
        return 1 / 0 if len(made) == 3 else assemble(job, blueprint, *rest)

    monkeypatch.setattr(_assembly, "assemble", counted)
    with pytest.raises(ZeroDivisionError):
        write_episodes(open_episodes(EXAMPLE), out, shuffle=True, num_shards=4)
    write_episodes(open_episodes(EXAMPLE), out, shuffle=True, num_shards=4, resume=True)
    assert (made, len(open_episodes(out))) == ([0, 1, 2, 2, 3], 100)


@pytest.mark.parametrize("options", [{"format": "minari"}, {"format": "lerobot", "fps": 10, "video": "lossless"}])
def test_the_trainers_formats_are_resumed(options, out, monkeypatch):
    for number in range(4):
        write_episodes([robot(number, 40)], f"robots/{number}")
    monkeypatch.setattr(Plan, "_count", lambda *_: 4)
    staged, stage = [], _stages.stage

    def counted(job, episodes, *rest):
        staged.append(episodes.start)
        return 1 / 0 if len(staged) == 3 else stage(job, episodes, *rest)

    monkeypatch.setattr(_stages, "stage", counted)
    with pytest.raises(ZeroDivisionError):
        write_episodes(open_episodes("robots"), out, **options)
    write_episodes(open_episodes("robots"), out, resume=True, **options)
    assert staged == [0, 1, 2, 2, 3]
    write_episodes(open_episodes("robots"), "whole", **options)
    assert list(open_episodes(out)) == list(open_episodes("whole"))


def test_other_transforms_cannot_be_resumed(out):
    with pytest.raises(UsageError, match="MapEpisodes"):
        convert(EXAMPLE, out, beam.Map(lambda episode: episode), resume=True)
