import shutil

import apache_beam as beam
import numpy as np
import oracle
import pyarrow.parquet as pq
import pytest
from support import (
    EXAMPLE,
    cli,
    convert,
    expects,
    files,
    manifest,
    named_logs,
    recorded,
    rows_by_file,
    table,
    write,
)

from beam_envlog import DataWarning, open_episodes, transforms
from beam_envlog._model._episode import Episode
from beam_envlog._write.layout import _assembly
from beam_envlog._write.staging import _spill, _staging


def ids(output, split="*"):
    return table(output, "episodes", split)["episode_id"].to_pylist()


@pytest.fixture
def tiny_buffers(monkeypatch):
    monkeypatch.setattr(_staging, "_SPILL_FLUSH_BYTES", 1)
    monkeypatch.setattr(_spill, "_FRAME_BYTES", 1500)
    monkeypatch.setattr(_assembly, "_WINDOW_BYTES", 4000)


@pytest.mark.parametrize("name", named_logs("late_keys", "irregular", "jagged", "images", "mixed_numbers"))
def test_resharding_keeps_every_value(name, out, tiny_buffers):
    write(recorded(name), out, read={"num_ranges": 3}, num_shards=3, shuffle=True)
    assert len(files(out)) == 3
    data = table(out).sort_by([("episode_index", "ascending"), ("step_index", "ascending")])
    oracle.assert_tables(data, table(out, "episodes").sort_by("episode_index"), recorded(name))


def test_files_are_balanced_and_in_order(out, tiny_buffers):
    write(EXAMPLE, out, read={"num_ranges": 5}, num_shards=4)
    rows = [pq.read_metadata(path).num_rows for path in files(out)]
    assert len(rows) == 4
    assert max(rows) - min(rows) <= 2 * 501
    assert list(open_episodes(out)) == list(open_episodes(EXAMPLE))


def test_as_many_shards_as_episodes_and_more(out):
    with pytest.warns(DataWarning, match="too few episodes for 9 files"):
        write(recorded("plain"), out, num_shards=9)
    assert [pq.read_metadata(path).num_rows for path in files(out)] == [4, 9, 2, 6, 12]


def test_shard_size_is_about_the_size_of_a_file(out):
    write(EXAMPLE, out, shard_size=50_000)
    sizes = [path.stat().st_size for path in files(out)]
    assert len(sizes) > 2
    assert all(25_000 < size < 65_000 for size in sizes)


def test_the_same_rows_land_in_the_same_files_for_any_workers(tmp_path):
    flags = ["--where", "num_steps > 3", "--shuffle", "--seed", 3, "--num-shards", 3, "--split", "train=0.7,val=0.3"]
    for workers in (1, 3):
        cli("convert", EXAMPLE, recorded("irregular"), "-o", tmp_path / str(workers), "--workers", workers, *flags)
    assert len(rows_by_file(tmp_path / "1")) == 6
    assert rows_by_file(tmp_path / "1") == rows_by_file(tmp_path / "3")


def test_a_shuffle_is_a_true_one(tmp_path, tiny_buffers):
    orders = []
    for seed in (1, 2):
        convert(EXAMPLE, tmp_path / str(seed), read={"num_ranges": 4}, shuffle=True, seed=seed, num_shards=4)
        orders.append(table(tmp_path / str(seed), "episodes")["episode_index"].to_pylist())
        assert sorted(orders[-1]) == list(range(100))
        assert abs(np.corrcoef(orders[-1], range(100))[0, 1]) < 0.3
        assert 35 < np.count_nonzero(np.diff(orders[-1]) > 0) < 65
    assert orders[0] != orders[1]


@expects("observation has the shape")
def test_split_membership_survives_new_data_and_moves(tmp_path):
    write(EXAMPLE, tmp_path / "before", splits={"train": 0.8, "val": 0.2})
    shutil.copytree(EXAMPLE, tmp_path / "logs" / "z")
    shutil.copytree(recorded("late_keys"), tmp_path / "logs" / "a")
    write(tmp_path / "logs", tmp_path / "after", splits={"val": 0.2, "train": 0.8})
    assert 10 <= len(ids(tmp_path / "before", "val")) <= 30
    assert len(ids(tmp_path / "after")) == 140
    for split in ("train", "val"):
        assert set(ids(tmp_path / "before", split)) < set(ids(tmp_path / "after", split))


@pytest.mark.parametrize("to", ["parquet", "tfrecord"])
def test_input_splits_are_kept_unless_others_are_asked_for(tmp_path, to):
    first = write(EXAMPLE, tmp_path / "first", to=to, splits={"a": 0.5, "b": 0.5})
    write(tmp_path / "first", tmp_path / "kept")
    assert [len(ids(tmp_path / "kept", split)) for split in "ab"] == [first["splits"][s]["episodes"] for s in "ab"]
    assert list(write(tmp_path / "first", tmp_path / "new", splits={"c": 1})["splits"]) == ["c"]


def test_pieces_stay_together_in_one_split_and_count_once(out):
    found = convert(EXAMPLE, out, read={"max_episode_steps": 100}, splits={"a": 0.5, "b": 0.5}, num_shards=7)
    assert found["episodes"] == {"read": 100, "written": 100, "filtered": 0, "damaged": 0}
    assert len(ids(out)) == 80 + 20 * 6
    wholes = [{name.partition("#")[0] for name in ids(out, split)} for split in "ab"]
    assert not wholes[0] & wholes[1]
    keys = table(out).select(["episode_index", "step_index"]).to_pylist()
    assert len({tuple(key.values()) for key in keys}) == len(keys) == 12_087


@pytest.mark.parametrize("to", ["parquet", "tfrecord"])
@pytest.mark.parametrize("options", [{}, {"num_shards": 2, "shuffle": True}])
def test_replayed_bundles_duplicate_nothing(out, to, options):
    keep = transforms.FilterEpisodes("index != 7")
    flags = ["--direct_runner_bundle_repeat=2"]
    found = convert(recorded("late_keys"), out, keep, read={"num_ranges": 3}, to=to, flags=flags, **options)
    assert found["filters"] == [{"name": "where index != 7", "dropped": 1}]
    assert sorted(e.id for e in open_episodes(out)) == sorted(
        e.id for e in open_episodes(recorded("late_keys")) if e.index != 7
    )
    assert {p.relative_to(out).as_posix() for p in out.rglob("*") if p.is_file()} == {
        "manifest.json",
        *(f["path"] for f in found["files"]),
    }


def test_no_payload_crosses_a_shuffle(out, monkeypatch):
    def refuse(self):
        raise AssertionError("an episode was encoded")

    monkeypatch.setattr(Episode, "__reduce__", refuse)
    convert(EXAMPLE, out, transforms.ToTransitions(3), read={"num_ranges": 3}, shuffle=True, num_shards=2)
    assert manifest(out)["steps"] == 12_087 - 100


def test_transforms_mix_with_beams_own(out):
    found = convert(
        EXAMPLE,
        out,
        transforms.FilterEpisodes("metadata.policy == 'expert'"),
        beam.Map(lambda episode: episode.with_steps(reward=episode.steps["reward"] / 2)),
        beam.Filter(lambda episode: episode.index < 50),
        transforms.FilterEpisodes(lambda episode: episode.index > 4),
        transforms.ToTransitions(2, gamma=0.5),
        transforms.SelectFields("reward"),
    )
    assert [entry["dropped"] for entry in found["filters"]] == [80, 1, 0, 10]
    assert table(out)["reward"].to_pylist() == ([0.75] * 499 + [0.5]) * 9
