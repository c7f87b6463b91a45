"""An output names no absolute local path, and can be moved together with its sources."""

import os
import shutil

import pyarrow.parquet as pq
import pytest
from support import EXAMPLE, cli, flip, manifest, recorded, shard_file, table

from beam_envlog import DataWarning, Episode, open_episodes, write_episodes
from beam_envlog._formats._manifest import read_manifest
from beam_envlog._system import _stored_paths

RECIPE = """
sources:
  - path: raw/arm
    steps:
      - where: "num_steps > 1"
steps:
  - exclude-ids: bad.csv
  - label: labels.csv
  - map: mine.py:same
    depends: calibration.txt
"""


def contents(output):
    """Of every file, with tables unpacked."""
    for path in filter(os.path.isfile, [output, *output.rglob("*")]):
        yield path.name, path.read_bytes()
        if path.suffix == ".parquet":
            yield path.name, str(pq.ParquetFile(path).read().to_pylist()).encode()


def files_with(output, *words):
    return sorted({name for name, content in contents(output) if any(word.encode() in content for word in words)})


def sources(output):
    return {episode.source for episode in open_episodes(output)}


@pytest.mark.parametrize(
    ("location", "output", "path"),
    [
        ("/home/jdoe/lab/arm", "/home/jdoe/lab/out", "../arm"),
        ("/data/raw/*/arm", "/data/sets/v1/out", "../../../raw/*/arm"),
        ("/data/out/code.py", "/data/out", "./code.py"),
        ("/data", "/out", "../data"),
        ("s3://lab/raw/arm", "s3://lab/out", "../raw/arm"),
        ("s3://other/arm", "s3://lab/out", "s3://other/arm"),
        ("hf://datasets/ann/arm", "/data/out", "hf://datasets/ann/arm"),
    ],
)
def test_a_stored_path_is_relative(location, output, path):
    assert _stored_paths.stored(location, output) == _stored_paths.stored(path, output) == path
    assert _stored_paths.restored(path, output) == location


@pytest.mark.parametrize("output", ["{}/mnt/out", "/elsewhere/out", "s3://lab/out"])
@pytest.mark.parametrize("place", ["home/jdoe/arm", "home/other/arm", "scratch/jdoe/arm", "home/jdoe/day*/arm"])
def test_the_way_to_a_home_does_not_spell_it(place, output, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home" / "jdoe"))
    for folder in ("home/jdoe/arm", "home/other/arm", "scratch/jdoe/arm"):
        (tmp_path / folder).mkdir(parents=True)
    path = _stored_paths.stored(f"{tmp_path}/{place}", output := output.format(tmp_path))
    assert path.endswith("/arm")
    assert not any(word in path for word in ("jdoe", "other", str(tmp_path)))
    assert _stored_paths.restored(path, output) == f"{tmp_path}/{place}"


def test_a_dataset_on_the_hub_does_not_take_another_for_its_source():
    assert _stored_paths.restored("../arm", "hf://datasets/ann/out") == "hf://datasets/ann/out/../arm"


def test_paths_in_a_message_are_stored_and_topics_are_not():
    text = "/lab/my data/arm/a.bag: no /top/image, unlike '/lab/my data/b'. See s3://lab/x and /lab/my data/out."
    kept = _stored_paths.TextStorer("/lab/my data/out", ["/lab/my data/arm"])(text)
    assert kept == ("<output>/../arm/a.bag: no /top/image, unlike '<output>/../b'. See s3://lab/x and <output>.")
    assert _stored_paths.restored_text(kept, "/lab/my data/out") == text


@pytest.mark.parametrize("format_", ["parquet", "tfrecord", "lerobot", "minari", "zarr", "zarr.zip"])
def test_no_format_holds_a_path_and_each_finds_its_source_again(format_, tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "a" / "home" / "jdoe" / "arm")
    (source / "notes.txt").write_text("A warning names this file.")
    output = tmp_path / "a" / "mnt" / f"out.{format_}"
    episodes = open_episodes(source)[:3].apply(set="metadata/task='balance'").apply(source_fps=10)
    with pytest.warns(DataWarning, match=f"{source}: the output lacks notes.txt"):
        write_episodes(episodes, output, format=format_.removesuffix(".zip"))
    assert files_with(output, "jdoe", tmp_path.name, os.uname().nodename + '"') == []
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert sources(moved / "mnt" / output.name) == {str(moved / "home" / "jdoe" / "arm")}


def test_a_copy_and_a_link_still_know_the_first_source(tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "arm")
    write_episodes(open_episodes(source)[:2], tmp_path / "out")
    write_episodes(open_episodes(tmp_path / "out"), copy := tmp_path / "sets" / "v1" / "copy", shuffle=True)
    (tmp_path / "latest").symlink_to(copy)
    assert sources(copy) == sources(tmp_path / "latest") == {str(source)}
    assert manifest(copy)["logs"][0]["path"] == "../../../arm"


@pytest.mark.parametrize("format_", ["parquet", "tfrecord", "lerobot", "minari", "zarr"])
def test_an_episode_that_python_made_has_its_dataset_as_its_source(format_, out):
    for value in (1.0, 2.0):
        episode = Episode.from_rollout([[value]] * 3, [[value]] * 2, [0.0, 1.0], fps=10, metadata={"task": "go"})
        write_episodes([episode], out, format=format_, append=True)
    moved = out.rename(out.parent / "moved")
    assert [episode.source for episode in open_episodes(moved)] == [str(moved)] * 2


def test_damage_is_stored_without_its_path(tmp_path, out):
    flip(shard_file(source := shutil.copytree(recorded("plain"), tmp_path / "log")), 150)
    assert str(shard_file(source)) in cli("convert", source, "-o", out, "--skip-damaged").stderr
    assert manifest(out)["damaged"][0]["cause"].startswith("<output>/../log/")
    assert files_with(out, tmp_path.name) == []


def converted_and_moved(tmp_path, listed_source):
    """`listed_source` is how the lists name the source, with {} for the first place of the lab's folder."""
    lab, shards = tmp_path / "jdoe" / "lab", sorted(recorded("many_shards").glob("2*"))
    for shard in shards[:3]:
        shutil.copytree(shard, lab / "raw" / "arm" / shard.name)
    bad, good, *_ = (episode.id for episode in open_episodes(lab / "raw"))
    texts = {
        "recipe.yaml": RECIPE,
        "mine.py": "def same(episode):\n    return episode\n",
        "calibration.txt": "1",
        "bad.csv": f"episode_id,source\n{bad},{listed_source.format(lab)}\n",
        "labels.csv": f"episode_id,source,grade\n{good},{listed_source.format(lab)},3\n",
    }
    for name, text in texts.items():
        (lab / name).write_text(text)
    cli("convert", "--recipe", lab / "recipe.yaml", "-o", lab / "out")
    assert files_with(lab / "out", "jdoe", tmp_path.name) == []

    (tmp_path / "new").mkdir()
    return lab.rename(tmp_path / "new" / "place"), shards[3]


def test_a_manifest_replays_after_it_was_moved_with_its_sources(tmp_path):
    lab, _ = converted_and_moved(tmp_path, "{}/raw/arm")
    cli("convert", "--recipe", lab / "out", "--run-code", "-o", lab / "again")
    cli("diff", lab / "out", lab / "again")
    assert open_episodes(lab / "again")[0].metadata["grade"] == 3


def test_a_dataset_takes_an_append_after_it_was_moved_with_its_sources(tmp_path):
    lab, shard = converted_and_moved(tmp_path, "raw/arm")
    replay, before = ("convert", "--recipe", lab / "recipe.yaml", "-o"), len(open_episodes(lab / "out"))
    assert "Nothing to do" in cli(*replay, lab / "out", "--append").stdout
    shutil.copytree(shard, lab / "raw" / "arm" / shard.name)
    cli(*replay, lab / "out", "--append")
    cli(*replay, lab / "fresh", "--append")
    cli("diff", lab / "out", lab / "fresh")
    assert len(open_episodes(lab / "out")) > before
    assert read_manifest(str(lab / "out"))["filters"] == read_manifest(str(lab / "fresh"))["filters"]
    assert files_with(lab / "out", "jdoe", tmp_path.name) == []


def test_a_job_resumes_after_it_was_moved_with_its_sources(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE, tmp_path / "a" / "arm")

    def convert(folder):
        write_episodes(open_episodes(tmp_path / folder / "arm"), tmp_path / folder / "out", resume=True)
        return manifest(tmp_path / folder / "out")["job"]

    with monkeypatch.context() as patch:
        patch.setattr("beam_envlog._write._stages.lay_out", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            convert("a")
    monkeypatch.setattr("beam_envlog._write._stages.stage", lambda *_: pytest.fail("The work was done again."))
    (tmp_path / "a").rename(tmp_path / "b")
    job = convert("b")
    (tmp_path / "b").rename(tmp_path / "c")
    assert convert("c") == job
    assert sources(tmp_path / "c" / "out") == {str(tmp_path / "c" / "arm")}


@pytest.mark.parametrize("place", ["mnt/arm", "home/jdoe/arm"])
def test_a_list_made_from_an_outputs_table_matches_its_sources(place, tmp_path):
    source, listed = shutil.copytree(EXAMPLE, tmp_path / place), tmp_path / "ids.csv"
    write_episodes(episodes := open_episodes(source)[:2], output := tmp_path / "mnt" / "out")
    rows = table(output, "episodes").to_pylist()
    listed.write_text("episode_id,source\n" + "".join(f"{row['episode_id']},{row['source']}\n" for row in rows))
    for opened in (source, output):
        assert [episode.id for episode in open_episodes(opened).apply(ids=listed)] == [own.id for own in episodes]
