"""Sources that would give equal ids are told apart by their folders."""

import shutil

import h5py
import numpy as np
import pytest
from support import DATA, cli, expects, flip, lerobot, manifest, minari, recorded, rlds, shard_file

from beam_envlog import Episode, open_episodes, write_episodes
from beam_envlog._formats.rlds._reading import _RecordDecoder
from beam_envlog._model._block import Block
from beam_envlog._read._naming import told_apart
from beam_envlog._read._planning import make_plan

OUTPUTS = ["parquet", "tfrecord", "lerobot", "minari", "zarr"]


def ids(sources, **options):
    return [episode.id for episode in open_episodes(sources, **options)]


def session(folder, *numbers):
    folder.mkdir(parents=True)
    with h5py.File(folder / "demo.hdf5", "w") as file:
        for number in numbers:
            file[f"data/demo_{number}/actions"], file[f"data/demo_{number}/states"] = np.ones((4, 7)), np.ones((4, 9))


def made(output, names, format_="parquet"):
    values = np.arange(8, dtype="f4").reshape(4, 2)
    episodes = (Episode.from_rollout(values, values[:3], np.ones(3), fps=10) for _ in names)
    named = (episode.replace(id=name, metadata={"task": "go"}) for episode, name in zip(episodes, names))
    write_episodes(named, output, format=format_)
    return output


@pytest.mark.parametrize(
    ("source", "own"),
    [
        (recorded("many_shards"), "pick/"),
        (rlds("robot"), "pick/"),
        (lerobot("v30_video"), ""),
        (minari("reach-v0"), ""),
    ],
    ids=["log", "rlds", "lerobot", "minari"],
)
def test_equal_ids_get_the_folders_that_tell_them_apart(source, own, tmp_path, monkeypatch):
    days = [shutil.copytree(source, tmp_path / "raw" / day / "pick") for day in ("day1", "day2")]
    alone, plan = ids(days[0]), make_plan(days)
    assert ids(days) == [f"{day}/{own}{id}" for day in ("day1", "day2") for id in alone]
    monkeypatch.setattr(Block, "load", lambda block: pytest.fail("An episode was decoded."))
    assert all(segment.id_parents for source in told_apart(plan.sources) for segment in source.segments)
    assert [id for block in plan.episodes.read(plan.options) for id in block.plain_ids] == alone * 2


def test_only_colliding_sources_get_folders_and_only_as_many_as_they_need(tmp_path):
    for folder, numbers in {"a/x": (0, 1), "b/x": (1,), "c/y": (0,), "d/z": (7,)}.items():
        session(tmp_path / folder, *numbers)
    assert ids(tmp_path) == [
        "a/x/demo.hdf5/demo_0",
        "a/x/demo.hdf5/demo_1",
        "b/x/demo.hdf5/demo_1",
        "y/demo.hdf5/demo_0",
        "demo.hdf5/demo_7",
    ]


@pytest.mark.parametrize("format_", OUTPUTS)
def test_outputs_with_the_same_ids_are_told_apart(format_, tmp_path, monkeypatch):
    first = made(tmp_path / "first", ["pick/0", "pick/2", "place/0", "pour/0"], format_)
    second = made(tmp_path / "second", ["pick/0", "place/1"], format_)
    with monkeypatch.context() as patch:
        patch.setattr(_RecordDecoder, "listing", lambda *_: pytest.fail("A record was read."))
        both = open_episodes([first, second])
    wanted = ["first/pick/0", "first/pick/2", "place/0", "pour/0", "second/pick/0", "place/1"]
    assert [episode.id for episode in both] == wanted
    write_episodes(both, tmp_path / "merged")
    assert ids(tmp_path / "merged") == wanted


@pytest.mark.parametrize("format_", ["parquet", "tfrecord"])
def test_earlier_outputs_are_told_apart_too(format_, tmp_path):
    copies = [shutil.copytree(DATA / "format-2-last" / format_, tmp_path / name) for name in "ab"]
    assert ids(copies) == [f"{name}/{id}" for name in "ab" for id in ids(copies[0])]


def test_a_new_id_does_not_collide_with_a_stored_one(tmp_path):
    session(tmp_path / "raw" / "a", 0), session(tmp_path / "raw" / "b", 0)
    kept = made(tmp_path / "kept", ["a/demo.hdf5/demo_0"])
    assert ids([kept, tmp_path / "raw"]) == ["kept/a/demo.hdf5/demo_0", "raw/a/demo.hdf5/demo_0", "b/demo.hdf5/demo_0"]


def test_a_zip_file_is_told_from_the_folder_beside_it(tmp_path):
    folder = made(tmp_path / "raw" / "cup.zarr", ["0"], "zarr")
    (folder / "manifest.json").unlink()
    shutil.rmtree(folder / "beam_envlog")
    shutil.make_archive(folder, "zip", folder)
    assert ids(tmp_path / "raw") == ["cup.zarr/cup.zarr/0", "cup.zarr.zip/cup.zarr/0"]


@expects("is damaged")
def test_the_command_and_its_list_of_damage_have_the_same_ids(tmp_path, out):
    days = [shutil.copytree(recorded("plain"), tmp_path / day / "log") for day in ("day1", "day2")]
    wanted = ids(days)
    flip(shard_file(days[1]), 150)
    cli("convert", *days, "-o", out, "--skip-damaged")
    damaged = [entry["id"] for entry in manifest(out)["damaged"]]
    assert damaged
    assert sorted([*ids(out), *damaged]) == wanted
