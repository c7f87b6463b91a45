import functools
import json
import os
import re
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import oracle
import pytest
from fuzz.targets import MemoryWindow
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DATA,
    EXAMPLE,
    KILLED,
    LOGS,
    cli,
    convert,
    expects,
    files,
    flip,
    items,
    manifest,
    recorded,
    shard_file,
    snapshot,
    table,
)

from beam_envlog import DamageError, DataWarning, Episode, Error, open_episodes, write_episodes
from beam_envlog._analysis._verification import verify
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats.envlogger._index import read_index
from beam_envlog._formats.envlogger._small import read_intact_index
from beam_envlog._formats.envlogger.riegeli._file import RiegeliFile
from beam_envlog._read._planning import make_plan
from beam_envlog._system import _files

NAMES = [
    "simple_brotli",
    "transposed_uncompressed",
    "flush_every_step",
    "many_shards",
    "images",
    "constant",
    "late_keys",
]
seeded = settings(max_examples=400, deadline=None, derandomize=True)


def chunks(path):
    return [header for header in RiegeliFile(MemoryWindow(path.read_bytes())).headers() if header.records]


@functools.cache
def intact(folder):
    return list(open_episodes(folder))


def harmed(data, folder, harm):
    name = data.draw(st.sampled_from(NAMES))
    log = shutil.copytree(recorded(name), Path(folder, "log"))
    kind = data.draw(
        st.sampled_from(["steps", "steps", "step_offsets", "episode_index", "episode_metadata", "metadata"])
    )
    path = data.draw(st.sampled_from(sorted(log.rglob(f"{kind}.riegeli"))))
    position = data.draw(st.randoms(use_true_random=False)).randrange(path.stat().st_size)
    harm(path, position)
    return log, intact(recorded(name)), path, position


def assert_right(found, wanted, notes):
    """Metadata may be missing if a warning says so. It is never wrong."""
    if found.metadata is None and wanted.metadata is not None:
        assert notes
        found = found.replace(metadata=wanted.metadata)
    assert found.replace(index=wanted.index) == wanted


@expects("rebuilt in memory", "metadata", KILLED, "steps.riegeli ends")
@seeded
@given(st.data(), st.integers(0, 7))
def test_a_flipped_bit_gives_the_right_episodes_or_a_clear_error(data, bit):
    with tempfile.TemporaryDirectory() as folder:
        log, wanted, path, position = harmed(data, folder, lambda path, position: flip(path, position, bit))
        before, plan = snapshot(log), make_plan(log)
        found = items(plan.episodes, ReadOptions(skip_damaged=True))
        assert len(found) == len(wanted)
        for item, episode in zip(found, wanted):
            if isinstance(item, Episode):
                assert_right(item, episode, plan.notes)
            else:
                assert item.episode_id == episode.id
                assert item.cause.startswith(f"{path}: the chunk at byte ")
        if any(item.metadata != episode.metadata for item, episode in zip(found, wanted) if isinstance(item, Episode)):
            with pytest.raises(DamageError, match=r"metadata .*skip_damaged=True"):
                open_episodes(log)
        elif all(isinstance(item, Episode) for item in found):
            assert list(open_episodes(log)) == found
        else:
            with pytest.raises(
                DamageError, match=r"riegeli: the chunk at byte \d+ .*\(episodes? \d+.*skip_damaged=True"
            ):
                list(open_episodes(log))
        is_padding = (
            any(
                chunk.data_end <= position < chunk.end for chunk in chunks(recorded("constant") / path.relative_to(log))
            )
            if len(wanted) == 4
            else False
        )
        assert is_padding or any(str(path) in problem for verdict in verify(log) for problem in verdict.problems)
        assert snapshot(log) == before


@seeded
@given(st.data())
def test_a_truncated_file_gives_what_is_left(data):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True, action="always") as notes:
        log, wanted, path, _ = harmed(data, folder, lambda path, size: path.write_bytes(path.read_bytes()[:size]))
        found, by_id = list(open_episodes(log, skip_damaged=True)), {episode.id: episode for episode in wanted}
        if path.name in ("steps.riegeli", "episode_metadata.riegeli") and found != wanted:
            with pytest.raises(DamageError, match=r"not on disk.*skip_damaged=True"):
                open_episodes(log)
        else:
            assert list(open_episodes(log)) == found
        if path.name != "steps.riegeli":
            assert len(found) == len(wanted)
        else:
            whole_steps = sum(chunk.records for steps in log.glob("*/steps.riegeli") for chunk in chunks(steps))
            assert sum(episode.num_steps for episode in found) == whole_steps
            assert notes or found == wanted
        for episode in found:
            original, kept = by_id[episode.id], episode.num_steps
            if kept == original.num_steps:
                assert_right(episode, original, notes)
            else:
                assert episode.ending == "unfinished"
                rows = [
                    oracle.exact(list(map(dict, oracle.episode_rows(e)[0][: kept - 1]))) for e in (episode, original)
                ]
                assert rows[0] == rows[1]


@pytest.mark.parametrize("name", ["simple_brotli", "constant", "flush_every_step"])
@pytest.mark.parametrize("part", ["start", "data_start"])
def test_skipping_loses_only_the_episodes_of_the_damaged_chunk(name, part, copy_of):
    log, wanted = copy_of(name), list(open_episodes(recorded(name)))
    owners, content = [e.index for e in wanted for _ in range(e.num_steps)], shard_file(log).read_bytes()
    for chunk in chunks(shard_file(log)):
        hit, owners = set(owners[: chunk.records]), owners[chunk.records :]
        shard_file(log).write_bytes(content)
        flip(shard_file(log), getattr(chunk, part) + 3)
        found = items(make_plan(log).episodes, ReadOptions(skip_damaged=True))
        assert [item for item in found if isinstance(item, Episode)] == [e for e in wanted if e.index not in hit]


def test_the_command_names_the_damage_and_can_skip_it(copy_of, out):
    log = copy_of("flush_every_step")
    chunk = chunks(shard_file(log))[5]
    flip(shard_file(log), chunk.data_start)
    assert cli("convert", log, "-o", out, "--workers", 1, status=1).stderr == (
        f"error: {shard_file(log)}: the chunk at byte {chunk.start} fails its checksum (episode 1). "
        "Use --skip-damaged to convert the rest.\n"
    )
    assert not snapshot(out)
    cli("convert", log, "-o", out, "--workers", 2, "--skip-damaged")
    assert manifest(out)["episodes"] == {"read": 5, "written": 4, "filtered": 0, "damaged": 1}
    assert [entry["index"] for entry in manifest(out)["damaged"]] == [1]
    assert table(out, "episodes")["episode_index"].to_pylist() == [0, 2, 3, 4]
    assert f"byte {chunk.start}" in cli("verify", log, status=1).stdout
    assert "fails its checksum" in cli("inspect", log).stderr


@pytest.mark.parametrize("names", [["episode_index"], ["step_offsets"], ["episode_index", "step_offsets"]])
@pytest.mark.parametrize("name", ["abandoned", "many_shards", "constant"])
def test_a_missing_index_is_rebuilt(name, names, copy_of):
    log = copy_of(name)
    for each in names:
        shard_file(log, f"{each}.riegeli").unlink()
    with pytest.warns(DataWarning, match="missing, so it was rebuilt"):
        assert list(open_episodes(log)) == list(open_episodes(recorded(name)))


def test_missing_steps_are_damage(copy_of):
    log = copy_of("many_shards")
    shard_file(log, shard=1).unlink()
    with pytest.raises(DamageError, match=r"steps.riegeli: .* missing .*\(episodes 2 to 3\)"):
        list(open_episodes(log))


def test_verify_passes_intact_logs_and_holds_the_index_against_the_steps(copy_of):
    verdicts = {
        Path(verdict["path"]): verdict["problems"]
        for verdict in json.loads(cli("verify", "--json", *LOGS, status=1).stdout)
    }
    assert len(verdicts) == len(LOGS)
    assert {log.name for log, problems in verdicts.items() if problems} == {"killed_after_flush", "killed_before_index"}
    log = copy_of("plain")
    shutil.copy(shard_file(recorded("abandoned"), "episode_index.riegeli"), shard_file(log, "episode_index.riegeli"))
    assert "6 indexed episodes do not match the 5 FIRST steps" in cli("verify", log, status=1).stdout


def test_verify_holds_a_dataset_against_its_manifest(out):
    convert(EXAMPLE, out, num_shards=4)
    assert "ok, 100 episodes" in cli("verify", out).stdout
    paths = files(out)
    flip(paths[0], 2000)
    paths[1].write_bytes(paths[1].read_bytes()[:-1])
    paths[2].rename(paths[2].with_name("stray.parquet"))
    lines = cli("verify", out, status=1).stdout.splitlines()
    assert [line.split(": ")[1].split()[0] for line in lines] == ["fails", "has", "missing", "not"]


def test_damage_in_parquet_is_found_and_can_be_skipped(tmp_path, out):
    first = convert(EXAMPLE, tmp_path / "first", num_shards=2)
    flip(files(tmp_path / "first")[1], 50_000)  # in the observations
    with pytest.raises(DamageError, match=r"part-00001-of-00002.parquet: .*row group 0 \(episodes \d+ to 99\)"):
        list(open_episodes(tmp_path / "first"))
    counts = convert(tmp_path / "first", out, read={"skip_damaged": True})["episodes"]
    assert [counts["written"], counts["damaged"]] == [file["episodes"] for file in first["files"][:2]]


@seeded
@given(st.sampled_from(["parquet", "tfrecord"]), st.randoms(use_true_random=False))
def test_a_flipped_bit_in_a_dataset_never_changes_a_value(name, random):
    with tempfile.TemporaryDirectory() as folder:
        dataset = shutil.copytree(DATA / "format-1" / name, Path(folder, "dataset"))
        path = dataset / random.choice(sorted(snapshot(dataset)))
        flip(path, random.randrange(path.stat().st_size), random.randrange(8))
        try:
            found = list(open_episodes(dataset))
        except Error as error:
            assert str(dataset) in str(error)
        else:
            assert found == intact(DATA / "format-1" / name)


def test_a_file_that_cannot_be_reached_is_not_skipped_as_damage(out, monkeypatch):
    def time_out(location):
        with _files.naming("s3://bucket/file"):
            raise OSError("AWS Error NETWORK_CONNECTION during GetObject operation")

    monkeypatch.setattr("beam_envlog._system._files.open_for_reading", time_out)
    with pytest.raises(Exception, match="NETWORK_CONNECTION"):
        convert(DATA / "format-1" / "parquet", out, read={"skip_damaged": True})


def test_the_quick_plan_of_a_small_shard_is_the_thorough_one():
    with warnings.catch_warnings(action="ignore"):
        shards = [
            segment.files for log in LOGS for segment, *_ in make_plan(log).episodes.spans if segment.files.is_small
        ]
    pairs = [(quick, read_index(files)) for files in shards if (quick := read_intact_index(files.fetched()))]
    assert len(pairs) > len(shards) / 2
    for quick, thorough in pairs:
        for name in ("bounds", "metadata_numbers", "faults", "metadata_in_steps", "settled", "step_bytes"):
            np.testing.assert_array_equal(getattr(quick, name), getattr(thorough, name))


def test_small_shards_share_a_block_and_keep_their_own_damage(copy_of):
    log = copy_of("many_shards")
    assert list(map(len, make_plan(log).episodes.read(ReadOptions()))) == [25]
    plan, path = make_plan(log), shard_file(log, shard=3)
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    flip(path, chunks(path)[0].data_start)
    os.utime(path, ns=times)
    with pytest.raises(DamageError, match=rf"{re.escape(str(path))}: .*\(episodes? 6"):
        items(plan.episodes, ReadOptions())[0].steps  # noqa: B018
    found = items(plan.episodes, ReadOptions(skip_damaged=True))
    assert {item.episode_index for item in found if not isinstance(item, Episode)} in ({6}, {6, 7})


def test_open_episodes_takes_the_remedy_that_it_gives(tmp_path, out):
    dataset = shutil.copytree(EXAMPLE.with_name("robot"), tmp_path / "robot")
    whole = [episode.id for episode in open_episodes(dataset)]
    flip(next(dataset.glob("*train*")), 5000)
    with pytest.raises(DamageError, match=r"episode 0\). Use `skip_damaged=True`"):
        list(open_episodes(dataset))
    episodes = open_episodes(dataset, skip_damaged=True)
    with pytest.raises(DamageError, match=r"fails its checksum .* .where\('True'\)"):
        episodes[0]
    for read, expected in [
        (lambda: [episode.id for episode in episodes], whole[1:]),
        (lambda: [episode.id for episode in episodes[::-1]], whole[:0:-1]),
        (lambda: episodes.where("True")[0].id, whole[1]),
        (lambda: len(list(episodes[:2].sample_batches(1, 1, epochs=1))), episodes[1].num_steps),
    ]:
        with pytest.warns(DataWarning, match="Episode 0 .* is damaged, and is left out"):
            assert read() == expected
    write_episodes(episodes, out)
    assert [entry["id"] for entry in manifest(out)["damaged"]] == whole[:1]
    assert convert(episodes, tmp_path / "piped")["episodes"]["damaged"] == 1
