import hashlib
import os
import shutil

import h5py
import numpy as np
import pytest
from support import EXAMPLE, KILLED, cli, convert, expects, manifest, recorded, rlds, snapshot, table, write

from beam_envlog import Episode, UsageError, open_episodes, transforms, write_episodes
from beam_envlog._formats.envlogger._shard import ShardReader

both_formats = pytest.mark.parametrize("to", ["parquet", "tfrecord"])


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def add_shards(log, name, places):
    for shard in sorted(recorded(name).glob("2*"))[places]:
        shutil.copytree(shard, log / shard.name)


def data_hashes(out):
    return {
        hashlib.sha256((out / file["path"]).read_bytes()).digest() for file in manifest(out)["files"] if "table" in file
    }


@both_formats
def test_only_new_episodes_are_read_and_old_files_keep_their_bytes(to, log, out, tmp_path, monkeypatch):
    def append(output=out, **options):
        keep = transforms.FilterEpisodes("not endswith(id, '/0')")
        return convert(log, output, keep, to=to, splits={"train": 0.6, "val": 0.4}, append=True, **options)

    add_shards(log, "many_shards", slice(4, 8))
    append()
    old, before = data_hashes(out), snapshot(out)
    append()
    assert snapshot(out) == before

    add_shards(log, "many_shards", slice(4))  # these sort first
    decoded, decode = set(), ShardReader.add_steps
    monkeypatch.setattr(
        ShardReader, "add_steps", lambda self, *rest: decoded.add(self.shard.name) or decode(self, *rest)
    )
    found = append(shuffle=True)
    assert sorted(decoded) == sorted(path.name for path in log.iterdir())[:4]
    assert old < data_hashes(out)
    whole = append(tmp_path / "whole" / "out")
    assert [found[key] for key in ("episodes", "filters", "steps")] == [
        whole[key] for key in ("episodes", "filters", "steps")
    ]
    ours, theirs = (
        {e.id: (e.split, e.replace(index=0)) for e in open_episodes(at)} for at in (out, tmp_path / "whole")
    )
    assert ours == theirs
    cli("verify", out)


def test_deleted_logs_stay_and_moved_ones_are_known(log, out):
    add_shards(log, "many_shards", slice(3))
    cli("convert", log, "-o", out)
    shutil.rmtree(min(log.iterdir()))
    moved = log.rename(log.with_name("moved"))
    assert "Nothing to do" in cli("convert", moved, "-o", out, "--append").stdout
    add_shards(moved, "many_shards", slice(3, 4))
    assert "new, 2 episodes" in cli("convert", moved, "-o", out, "--append").stdout
    assert list(open_episodes(out)) == list(open_episodes(recorded("many_shards"))[:8])
    assert table(out, "episodes")["episode_index"].to_pylist() == list(range(8))


@both_formats
def test_new_fields_and_wider_types_rewrite_the_old_files(to, out):
    first = Episode({"observation": [0, 1], "reward": [1, 2]}, id="a")
    second = Episode({"observation": [2], "reward": [0.5], "extra": [True]}, id="b", index=1, metadata={"new": 1})
    write_episodes([first], out, format=to, append=True)
    write_episodes([first, second], out, format=to, append=True)
    found = list(open_episodes(out))
    assert [(e.id, e.steps["reward"].tolist(), "extra" in e.steps) for e in found] == [
        ("a", [1, 2], False),
        ("b", [0.5], True),
    ]
    assert to == "tfrecord" or table(out)["extra"].to_pylist() == [None, None, True]
    assert manifest(out)["episodes"]["written"] == 2


@expects(KILLED, "steps.riegeli ends")
@both_formats
@pytest.mark.parametrize("name", ["flush_every_step", "simple_brotli"])
@pytest.mark.parametrize("condition", ["True", "ending != 'unfinished'"])
def test_an_episode_that_was_being_recorded_ends_up_whole_once(to, name, condition, copy_of, out):
    log = copy_of(name)
    whole = {path: path.read_bytes() for path in log.glob("*/*")}
    for share in (0.55, 0.8, 1):
        for path, content in whole.items():
            path.write_bytes(content[: int(len(content) * share)])
        found = write(log, out, transforms.FilterEpisodes(condition), to=to, append=True)
    wanted = list(open_episodes(log))
    assert list(open_episodes(out)) == wanted
    assert found["episodes"] == {"read": len(wanted), "written": len(wanted), "filtered": 0, "damaged": 0}
    assert found["filters"][0]["dropped"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--where", "index > 2"], '--where was "index > 1" and is now "index > 2"'),
        ([], "--where has been left out"),
        (["--where", "index > 1", "--fields", "reward"], "--fields was not given"),
        (["--where", "index > 1", "--format", "tfrecord"], '--format was "parquet"'),
        (["--where", "index > 1", "--split", "a=0.5,b=0.5"], "--split was not given"),
        (["--top", "5"], "--top compares all episodes"),
        (["--dedupe"], "--dedupe compares all episodes"),
        (["--episodes", "5:"], "Leave --episodes out"),
        (["--overwrite"], "Give one"),
    ],
)
def test_another_recipe_is_refused_by_its_flag(flags, message, out):
    write(EXAMPLE, out, transforms.FilterEpisodes("index > 1"))
    before = snapshot(out)
    assert message in cli("convert", EXAMPLE, "-o", out, "--append", *flags, status=2).stderr
    assert snapshot(out) == before


def test_a_rewritten_source_is_refused(tmp_path, out):
    source = shutil.copytree(rlds("robot"), tmp_path / "source")
    cli("convert", source, "-o", out)
    shutil.rmtree(source)
    shutil.copytree(rlds("robot_b"), source)
    assert "was rewritten" in cli("convert", source, "-o", out, "--append", status=2).stderr


def test_taken_ids_and_labels_when_appending(out):
    for name in ("robot", "robot_b"):
        write(rlds(name), out, append=True)
    assert len(set(table(out, "episodes")["episode_id"].to_pylist())) == 14
    for name in ("labels_b", "labels"):
        found = write(rlds(name), out.with_name("labels"), append=True)
    names = found["meaning"]["fields"]["metadata/episode_metadata/task"]["labels"]
    numbers = table(out.with_name("labels"), "episodes")["metadata/episode_metadata/task"].to_pylist()
    assert [names[number] for number in numbers] == ["wipe", "pour", "pick", "wipe", "pick"]


def test_rollouts_without_ids_are_always_new(out):
    for _ in range(2):
        write_episodes([Episode({"x": [1]}), Episode({"x": [2]})], out, append=True)
    assert [episode.id for episode in open_episodes(out)] == ["0", "1", "2", "3"]


@pytest.mark.parametrize("gains_a_file", [False, True])
def test_an_edit_that_a_sample_of_the_file_misses_is_refused(gains_a_file, tmp_path, out):
    def record(number, value=0):
        with h5py.File(source / f"episode_{number}.hdf5", "w") as file:
            for name in ("action", "observations/qpos"):
                file.create_dataset(name, data=np.full((20_000, 4), float(number)), track_times=False)
            file["action"][10_000, 0] = value

    (source := tmp_path / "source").mkdir()
    record(0)
    write_episodes(open_episodes(source), out)
    record(0, value=7)
    os.utime(source / "episode_0.hdf5", (1, 1))
    if gains_a_file:
        record(1)
    with pytest.raises(UsageError, match="episode_0 has changed"):
        write_episodes(open_episodes(source), out, append=True)
    assert len(open_episodes(out)) == 1


def rollout(id, seed, task="go"):
    return Episode({"action": np.random.default_rng(seed).normal(size=(8, 3))}, id=id, metadata={"task": task})


@pytest.mark.parametrize("changed", [rollout("a", 5), rollout("a", 1, "stop")], ids=["numbers", "task"])
def test_a_changed_rollout_under_a_known_id_is_refused(changed, out):
    write_episodes([rollout("a", 1)], out)
    before = snapshot(out)
    with pytest.raises(UsageError, match="an episode a, and the one that now comes under that id has changed"):
        write_episodes([changed, rollout("b", 2)], out, append=True)
    assert snapshot(out) == before
    write_episodes([rollout("b", 1), rollout("a", 1)], out, append=True)
    assert [episode.id for episode in open_episodes(out)] == ["a", "b"]
    assert [entry["added"]["ids"] for entry in manifest(out)["history"]] == [["a"], ["b"]]


def test_episodes_that_were_read_go_by_their_keys_through_ones_own_code(tmp_path, out):
    for day in (1, 2):
        write_episodes([rollout("0", day)], tmp_path / f"day{day}")
        write_episodes(list(open_episodes(tmp_path / f"day{day}")), out, append=True)
    write_episodes([episode.replace(id="renamed") for episode in open_episodes(tmp_path / "day1")], out, append=True)
    assert [episode.id for episode in open_episodes(out)] == ["0", "0~2"]
