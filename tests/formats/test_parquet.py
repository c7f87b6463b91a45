import hashlib
import json

import apache_beam as beam
import numpy as np
import oracle
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import (
    AS_JSON,
    EXAMPLE,
    PUBLIC,
    PUBLIC_COUNTS,
    cli,
    every_log,
    expects,
    files,
    manifest,
    named_logs,
    needs_public,
    pipeline,
    recorded,
    table,
    write,
)

from beam_envlog import DataWarning, Episode, UsageError, open_episodes, transforms, write_episodes
from beam_envlog._formats.parquet import _writing
from beam_envlog._formats.parquet._row_groups import RowGroups
from beam_envlog._write.staging import _staging


@every_log
@pytest.mark.parametrize("workers", [1, 2])
def test_the_command_converts_every_log_exactly(log, workers, out):
    cli("convert", log, "-o", out, "--workers", workers)
    oracle.assert_tables(table(out), table(out, "episodes"), log)
    assert len(files(out)) == workers


@every_log
def test_the_logged_alignment(log, out):
    write(log, out, read={"alignment": "logged", "num_ranges": 3})
    oracle.assert_tables(table(out), table(out, "episodes"), log, "logged")


@needs_public
@pytest.mark.parametrize("name", PUBLIC_COUNTS)
def test_public_logs(name, out):
    cli("convert", PUBLIC / name, "-o", out, "--workers", 2)
    assert (table(out, "episodes").num_rows, table(out).num_rows) == PUBLIC_COUNTS[name]


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("plain", {"observation": pa.list_(pa.float32(), 3), "action": pa.int64(), "is_last": pa.bool_()}),
        ("dtypes", {"observation/uint16": pa.list_(pa.list_(pa.uint16(), 2), 2), "observation/bytes": pa.binary()}),
        ("mixed_numbers", {"reward": pa.float64(), "action": pa.int64(), "observation": pa.list_(pa.float64(), 3)}),
        (
            "ragged",
            {"observation/points": pa.list_(pa.list_(pa.float32())), "observation/tokens": pa.list_(pa.int64())},
        ),
        ("late_keys", {"custom_data/success": pa.bool_(), "custom_data/episode/r": pa.float64()}),
        ("images", {"observation/rgb": pa.binary(160 * 160 * 3)}),
        pytest.param(
            "irregular",
            {"observation/by_episode": pa.string(), "observation/inexact": pa.string()},
            marks=expects(AS_JSON),
        ),
        ("clashing", {"observation/a/b": pa.int64(), "observation/a/b~2": pa.int64(), "observation/0~2": pa.int64()}),
    ],
)
def test_column_types(name, types, out):
    write(recorded(name), out, read={"num_ranges": 4})
    assert {column: table(out).schema.field(column).type for column in types} == types


@expects(AS_JSON)
def test_json_columns_come_with_a_warning(out):
    with pytest.warns(DataWarning, match="observation/status holds number and text"):
        write(recorded("irregular"), out)


@pytest.mark.parametrize("to", ["parquet", "tfrecord"])
@pytest.mark.parametrize("name", named_logs("late_keys", "mixed_numbers", "irregular", "jagged"))
def test_a_type_that_changes_in_mid_file(name, to, out, monkeypatch, single_blocks):
    monkeypatch.setattr(_staging, "_PART_FLUSH_BYTES", 1)
    written, add = [], _staging._DirectWriter.write
    monkeypatch.setattr(_staging._DirectWriter, "write", lambda own, blocks: (written.append(blocks), add(own, blocks)))
    write(recorded(name), out, to=to)
    assert [sum(map(len, blocks)) for blocks in written] == [1] * len(open_episodes(out))
    assert len({blocks[0].type for blocks in written}) > 1
    oracle.assert_episodes(list(open_episodes(out)), recorded(name))


@pytest.mark.parametrize("to", ["parquet", "tfrecord"])
def test_index_order_is_restored_after_a_users_shuffle(to, out, monkeypatch):
    monkeypatch.setattr(_staging, "_PART_FLUSH_BYTES", 1)
    monkeypatch.setattr("beam_envlog._model._gathering._MOST_LOOSE_EPISODES", 7)
    scatter = beam.Map(lambda e: (e.index % 5, e)) | beam.GroupByKey() | beam.FlatMapTuple(lambda _, group: group)
    write(recorded("late_keys"), out, scatter, to=to)
    oracle.assert_episodes(list(open_episodes(out)), recorded("late_keys"))


def test_row_groups_are_sized_by_bytes(out, monkeypatch):
    monkeypatch.setattr(_writing, "ROW_GROUP_BYTES", 400_000)
    write(recorded("images"), out, read={"num_ranges": 1})
    footer = pq.ParquetFile(files(out)[0]).metadata
    assert [footer.row_group(number).num_rows for number in range(footer.num_row_groups)] == [5] * 6
    oracle.assert_episodes(list(open_episodes(out)), recorded("images"))


def test_the_manifest(out):
    found = write(EXAMPLE, out, beam.Filter(lambda e: e.index % 2), read={"episodes": range(10, 30)})
    assert found["format_version"] == 3
    assert found["episodes"] == {"read": 20, "written": 10, "filtered": 10, "damaged": 0}
    assert found["steps"] == table(out).num_rows
    assert table(out, "episodes")["episode_index"].to_pylist() == list(range(11, 30, 2))
    assert found["logs"][0]["metadata"] == {"environment": "CartPole-v1"}
    assert found["logs"][0]["specs"]["action_spec"]["num_values"] == 2
    on_disk = {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*.parquet")}
    listed = {file["path"]: (file["size"], file["sha256"]) for file in found["files"]}
    assert listed == {path: (len(content), hashlib.sha256(content).hexdigest()) for path, content in on_disk.items()}
    assert sorted(path.name for path in out.iterdir()) == ["data", "episodes", "manifest.json"]
    json.dumps(found, allow_nan=False)


def test_a_lost_episode_stops_the_publishing(out, monkeypatch):
    add = _staging.Stager.add
    monkeypatch.setattr(_staging.Stager, "add", lambda self, block: add(self, block.take([0, 1, 2, 4])))
    with pytest.raises(Exception, match="5 episodes were read, but 4 arrived"):
        write(recorded("plain"), out)
    assert not (out / "manifest.json").exists()


@pytest.mark.parametrize("to", ["parquet", "tfrecord"])
def test_no_episodes_is_a_valid_dataset(to, out):
    with pytest.warns(DataWarning, match="empty"):
        found = write(EXAMPLE, out, read={"episodes": range(0)}, to=to)
    assert (found["episodes"]["written"], len(open_episodes(out))) == (0, 0)


def test_one_sink_serves_several_pipelines(out):
    sink = transforms.WriteEpisodesToParquet(out, overwrite=True)
    for count in (2, 3):
        with pipeline() as root:
            root | transforms.ReadEpisodes(EXAMPLE, episodes=range(count)) | sink
        assert len(open_episodes(out)) == count


def test_episodes_made_by_hand(out):
    steps = {"step_index": [7, 8], "half": np.float16([0.5, 2]), "none": np.zeros((2, 0)), "word": np.array(["a", "b"])}
    with pipeline() as root:
        root | beam.Create([Episode(steps, index=4, metadata=0.5)]) | transforms.WriteEpisodesToParquet(out)
    assert table(out).to_pydict() == {
        "episode_index": [4, 4],
        "step_index": [0, 1],
        "half": [0.5, 2],
        "none": [[], []],
        "step_index~2": [7, 8],
        "word": ["a", "b"],
    }
    assert list(open_episodes(out)) == [Episode(steps, id="4", metadata=0.5)]
    assert manifest(out)["episodes"]["read"] == 1


def test_something_that_is_no_episode_is_named(out):
    with pytest.raises(Exception, match="Expected an Episode, but an earlier transform gave dict"):
        write(EXAMPLE, out, beam.Map(lambda episode: dict(episode.steps)))


def test_options_are_checked_at_construction(out):
    for options in (
        {"num_shards": 0},
        {"num_shards": 2, "shard_size": 9},
        {"splits": {"a": 0.5}},
        {"splits": {"../a": 1}},
    ):
        with pytest.raises(UsageError):
            transforms.WriteEpisodesToParquet(out, **options)


def test_keys_of_each_episodes_own_are_refused_past_a_limit(out):
    episodes = (Episode({"reward": [0.0], "agents": {f"car_{n}": [1.0]}}) for n in range(1100))
    with pytest.raises(UsageError, match=r"over 1,000 keys .* `fields=`"):
        write_episodes(episodes, out)


def test_one_episode_is_read_without_its_neighbours_steps_or_metadata(out, monkeypatch):
    large = np.zeros((1200, 1024), np.float32)
    given = [Episode({"observation": large[:600] + n}, index=n, metadata={"map": large + n}) for n in range(12)]
    write_episodes(given, out)
    episodes, sizes, load = open_episodes(out), [], RowGroups._load
    monkeypatch.setattr(RowGroups, "_load", lambda *arguments: sizes.append((found := load(*arguments))[1]) or found)
    assert episodes[7] == given[7]
    assert len(sizes) == 2
    assert max(sizes) < 1.6 * large.nbytes
