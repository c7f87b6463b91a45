"""An output that is called *.zip is one zip file."""

import zipfile

import numpy as np
import pytest
import raw
import zarr
from support import cli, flip, pipeline

from beam_envlog import DamageError, UsageError, open_episodes, transforms, write_episodes
from beam_envlog._analysis._verification import verify
from beam_envlog._write.folder import _zip
from beam_envlog._write.staging._staging import Stager


@pytest.fixture
def source(tmp_path):
    return open_episodes(raw.replay_buffer(tmp_path / "source.zarr"))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def problems(path):
    return " ".join(problem for verdict in verify(path) for problem in verdict.problems)


@pytest.mark.parametrize("name", ["data.zarr.zip", "data.zip"])
def test_it_is_one_file_that_reads_back_with_its_manifest(name, source, out):
    episodes = source.apply(role={"state": "none"}).apply(source_groups="action.move=0:2 absolute")
    assert write_episodes(episodes, out / name, format="zarr") == str(out / name)
    assert names_in(out) == [name]
    with zipfile.ZipFile(out / name) as file:
        assert file.testzip() is None
    root = zarr.open_group(zarr.storage.ZipStore(out / name), mode="r", zarr_format=2)
    assert np.array_equal(root["data/img"][:], np.concatenate([episode.steps["img"] for episode in source]))
    for path in (out, out / name):
        read = open_episodes(path)
        assert list(read) == list(source)
        assert (read[0].roles, read[0].groups) == (episodes[0].roles, episodes[0].groups)
    assert not problems(out)


def test_the_command_and_a_pipeline_write_it(source, tmp_path, out):
    cli("convert", tmp_path / "source.zarr", "-o", out / "a.zip", "--format", "zarr", "--workers", 2)
    with pipeline() as root:
        episodes = root | transforms.ReadEpisodes(out / "a.zip") | transforms.FilterEpisodes("index > 0")
        episodes | transforms.WriteEpisodesToZarr(out / "b.zip")
    assert list(open_episodes(out / "b.zip").table()["episode_id"]) == list(source[1:].table()["episode_id"])
    assert list(open_episodes(recipe=out / "b.zip")) == list(source[1:])
    assert names_in(out) == ["a.zip", "b.zip"]


def test_a_failure_leaves_the_earlier_file_and_resuming_replaces_it(source, out, monkeypatch):
    write_episodes(source[:2], path := out / "a.zip", format="zarr")
    with pytest.raises(UsageError, match="the file exists"):
        write_episodes(source, path, format="zarr")
    before = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(_zip, "put_in_place", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            write_episodes(source, path, format="zarr", overwrite=True)
    assert path.read_bytes() == before
    assert len(open_episodes(out)) == 2
    monkeypatch.setattr(Stager, "add", None)  # Nothing is read again.
    write_episodes(source, path, format="zarr", overwrite=True, resume=True)
    after = path.read_bytes()
    write_episodes(source, path, format="zarr", resume=True)
    assert path.read_bytes() == after
    assert list(open_episodes(path)) == list(source)
    assert names_in(out) == ["a.zip"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"format": name}, "is written as a folder") for name in ("parquet", "tfrecord", "minari", "lerobot")),
        ({"append": True}, "a zip file is written whole"),
        ({"splits": {"train": 0.5, "val": 0.5}}, "holds one split, and these episodes are in train and val"),
    ],
)
def test_what_a_zip_file_cannot_hold_is_refused(options, cause, source, out):
    with pytest.raises(UsageError, match=cause):
        write_episodes(source, out / "a.zip", **{"format": "zarr"} | options)
    assert not out.exists()


def test_the_splits_of_a_source_are_not_mixed(tmp_path, out):
    episodes = open_episodes([raw.ogbench(tmp_path / name) for name in ("walk-v0.npz", "walk-v0-val.npz")])
    for given in (episodes, list(episodes)):
        with pytest.raises(UsageError, match="Read one, with `split='train'`"):
            write_episodes(given, out / "a.zip", format="zarr")
    assert not (out / "a.zip").exists()


def test_what_is_someone_elses_is_not_replaced(source, tmp_path):
    (tmp_path / "folder.zip").mkdir()
    raw.replay_buffer(tmp_path / "theirs.zarr.zip")
    for name, cause in (("folder.zip", "this is a folder"), ("theirs.zarr.zip", "not written by beam_envlog")):
        with pytest.raises(UsageError, match=cause):
            write_episodes(source, tmp_path / name, format="zarr", overwrite=True)


@pytest.mark.parametrize("member", ["data/action/0.0", "beam_envlog/train.parquet", None])
def test_damage_is_found_and_can_be_written_over(member, source, out):
    write_episodes(source, path := out / "a.zip", format="zarr")
    if member:
        with zipfile.ZipFile(path) as file:
            flip(path, file.getinfo(member).header_offset + 30 + len(member) + 20)
    else:
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DamageError, match=r"a\.zip"):
        open_episodes(out)[0].steps["action"]
    assert "damaged" in problems(out)
    write_episodes(source, path, format="zarr", overwrite=True)
    assert not problems(out)
