"""What splits are drawn by."""

import hashlib
import json
import shutil

import apache_beam as beam
import numpy as np
import pytest
from compatibility import growing
from formats.handmade import build
from support import EXAMPLE, ROOT, cli

from beam_envlog import Episode, UsageError, open_episodes, transforms, write_episodes

HALVES = {"train": 0.5, "val": 0.5}


def made(value, name, **metadata):
    steps = {"observation": {"room": np.full(6, value % 8)}, "action": np.arange(6.0) + value}
    return Episode(steps, id=f"{name}/{value}", metadata=metadata or None)


def lot(text, train=0.5):
    """The split of a text, worked out apart from the product."""
    digest = hashlib.blake2b(f"split\0{text}".encode(), digest_size=8).digest()
    return "train" if (int.from_bytes(digest, "little") >> 11) / 2**53 < train else "val"


def written(episodes, out, **options):
    write_episodes(episodes, out, splits=HALVES, **options)
    found = list(open_episodes(out))
    assert {episode.split for episode in found} == set(HALVES)
    return found


def test_copies_and_pieces_stay_together_under_any_id(out):
    episodes = [made(value, name) for name in ("week1", "copy") for value in range(12)]
    keys = {episode.key for episode in episodes}
    with beam.Pipeline("FnApiRunner") as pipeline:
        cut = pipeline | beam.Create(episodes) | transforms.CutEpisodes("action - min(action) == 2")
        cut | transforms.WriteEpisodesToParquet(out, splits=HALVES)
    found = list(open_episodes(out))
    assert (len(found), {(e.key, e.split) for e in found}) == (48, {(key, lot(key)) for key in keys})


def test_the_id_and_samples_go_without_the_folders_that_tell_sources_apart(tmp_path, out):
    for day, first in (("day1", 0), ("day2", 128)):
        build(tmp_path / "in" / day / "pick", video=None, first_number=first)
    both, alone = open_episodes(tmp_path / "in"), open_episodes(tmp_path / "in/day1/pick")
    assert all(e.split == lot(e.id.partition("/")[2]) for e in written(both, out, split_by="id"))
    picked = [episode.id[-1] for episode in alone.apply(sample=0.5)]
    assert picked
    assert [episode.id[-1] for episode in both.apply(sample=0.5)] == picked * 2


@pytest.mark.filterwarnings("ignore:metadata/scene holds number and text")
def test_equal_values_stay_together_whatever_their_type(out):
    episodes = [made(value, "a", scene=(int, float, str)[value % 3](value % 8)) for value in range(24)]
    assert all(e.split == lot(int(e.id[2:]) % 8) for e in written(episodes, out, split_by="metadata.scene"))


def test_an_expression_sees_the_fields_before_the_format_renames_them(out):
    episodes = [made(value, "a", task="go").replace(fps=10) for value in range(12)]
    found = written(episodes, out, split_by="observation.room", format="lerobot")
    assert all(episode.split == lot(int(episode.id[2:]) % 8) for episode in found)


def test_a_sink_draws_by_an_expression(out):
    with beam.Pipeline("FnApiRunner") as pipeline:
        episodes = pipeline | beam.Create([made(value, "a", scene=value % 8) for value in range(16)])
        episodes | transforms.WriteEpisodesToParquet(out, splits=HALVES, split_by="metadata.scene")
    assert [e.split for e in open_episodes(out)] == [lot(e.metadata["scene"]) for e in open_episodes(out)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split_by": "metadata.scene"}, "a/1 has no value for `split_by='metadata.scene'`"),
        ({"split_by": "metadata.height"}, "a/1 has no value"),
        ({"split_by": "action"}, "a value for each step"),
        ({"split_by": "'scene'"}, "the same for every episode"),
        ({"split_by": "id", "splits": None}, "Give their shares too"),
        ({"split_by": len}, "is an expression"),
    ],
)
def test_what_is_refused(options, cause, out):
    episodes = [made(0, "a", scene="hall", height=1.0), made(1, "a", height=float("nan"))]
    with pytest.raises(UsageError, match=cause):
        write_episodes(episodes, out, **{"splits": HALVES} | options)
    assert not (out / "manifest.json").exists()


def test_a_recipe_and_its_replay_draw_by_the_expression(tmp_path, out):
    (recipe := tmp_path / "recipe.yaml").write_text(
        f"sources: [{EXAMPLE}]\nsplit: {{train: 0.5, val: 0.5}}\nsplit_by: number % 8\n"
    )
    cli("convert", "--recipe", recipe, "-o", out, "--workers", 1)
    cli("convert", "--recipe", out / "manifest.json", "-o", tmp_path / "again", "--workers", 1)
    wanted = {episode.id: lot(episode.index % 8) for episode in open_episodes(EXAMPLE)}
    for folder in (out, tmp_path / "again"):
        assert {episode.id: episode.split for episode in open_episodes(folder)} == wanted
    with pytest.raises(UsageError, match='`split_by=` was "number % 8" and is now "key"'):
        write_episodes(open_episodes(EXAMPLE), out, splits=HALVES, append=True)


def test_an_output_of_an_earlier_release_goes_on_by_ids(tmp_path, out):
    shutil.copytree(ROOT / "tests/data/format-2-last/growing/parquet", out)
    before = {episode.id: episode.split for episode in open_episodes(out)}
    assert before == {id: lot(id, 0.6) for id in before}
    growing.lay_out_sources(tmp_path, shards=4)
    flags = ("--recipe", out / "manifest.json", "--workers", 1)
    cli("convert", "log", *flags, "-o", tmp_path / "again", cwd=tmp_path)
    assert {episode.id: episode.split for episode in open_episodes(tmp_path / "again")} == before
    for shards in (6, 8):
        growing.lay_out_sources(tmp_path, shards)
        cli("convert", "log", "-o", out, *growing.DATASETS["parquet"], "--append", "--workers", 1, cwd=tmp_path)
    after = {episode.id: episode.split for episode in open_episodes(out)}
    assert before.keys() < after.keys()
    assert after == {id: lot(id, 0.6) for id in after}
    assert json.loads((out / "manifest.json").read_text())["recipe"]["write"]["split_by"] == "id"
