import json
import os
import shutil
import zipfile

import imagecodecs.numcodecs
import numpy as np
import pytest
import raw
import zarr
from support import EXAMPLE, cli, expects, flip, lerobot, manifest

from beam_envlog import DamageError, DataWarning, Episode, Error, UsageError, open_episodes, operations, write_episodes
from beam_envlog._analysis._verification import verify
from beam_envlog._formats.zarr import _reading, _writing


@pytest.mark.parametrize(("version", "key"), [(2, "filters"), (2, "compressor"), (3, "codecs"), (3, "shards")])
def test_a_codec_that_runs_code_is_refused(version, key, tmp_path):
    source = raw.replay_buffer(tmp_path / "a.zarr", version=version, state={"shards": (6, 2)} if version == 3 else {})
    path = source / "data" / "state" / (".zarray" if version == 2 else "zarr.json")
    described = json.loads(path.read_text())
    if version == 2:
        described[key] = [{"id": "pickle"}] if key == "filters" else {"id": "pickle"}
    else:
        codecs = described["codecs"] if key == "codecs" else described["codecs"][0]["configuration"]["codecs"]
        codecs.append({"name": "numcodecs.pickle", "configuration": {}})
    path.write_text(json.dumps(described))
    with pytest.raises(UsageError, match=r"data/state: it uses the codec 'pickle'"):
        open_episodes(source)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_umis_frames_in_jpeg_xl(tmp_path, out):
    imagecodecs.numcodecs.register_codecs(["imagecodecs_jpegxl"], verbose=False)
    lossy = {"chunks": (1, 16, 24, 3), "compressors": imagecodecs.numcodecs.Jpegxl(level=99, numthreads=1)}
    source = raw.replay_buffer(tmp_path / "a.zarr.zip", img=lossy)
    cli("convert", source, "-o", out)  # That process has registered no codec.
    stored = zarr.open_group(zarr.storage.ZipStore(source), mode="r")["data/img"][:]
    assert np.array_equal(np.concatenate([episode.steps["img"] for episode in open_episodes(out)]), stored)
    assert [episode.metadata for episode in open_episodes(out)] == [{"seed": seed} for seed in (1, 2, 3, 11)]


def test_edits_by_hand_are_named(tmp_path):
    source = raw.replay_buffer(tmp_path / "a.zarr")
    root = zarr.open_group(source)
    root["meta/episode_ends"][-1] -= 2
    with pytest.raises(DamageError, match=r"2 rows of data/.* follow the last episode.*skip_damaged"):
        open_episodes(source)
    with pytest.warns(DataWarning, match="Episode 4 .* is damaged"):
        assert [episode.num_steps for episode in open_episodes(source, skip_damaged=True)] == [4, 5, 6, 3]
    root["meta/episode_ends"][-1] += 3
    with pytest.raises(DamageError, match="has only 20 rows, and episode_ends goes on to 21"):
        open_episodes(source)[-1].steps["action"]
    root["meta/episode_ends"][0] = 12
    with pytest.raises(DamageError, match="does not rise"):
        open_episodes(source)


@expects("")
@pytest.mark.parametrize("source", [EXAMPLE, lerobot("v30_video")])
def test_what_is_written_is_a_replay_buffer_and_reads_back(source, out, monkeypatch):
    monkeypatch.setattr(_writing, "_MOST_CHUNK_ROWS", 1000 if source == EXAMPLE else 7)
    write_episodes(open_episodes(source), out, format="zarr")
    wanted, root = list(map(operations.drop_filler, open_episodes(source))), zarr.open_group(out, mode="r")
    assert list(open_episodes(out)) == wanted
    assert np.array_equal(root["meta/episode_ends"][:], np.cumsum([episode.num_steps for episode in wanted]))
    assert np.array_equal(root["data/action"][:], np.concatenate([episode.steps["action"] for episode in wanted]))
    assert {array.shape[0] for _, array in root["data"].arrays()} == {int(root["meta/episode_ends"][-1])}
    assert not list(root["data"].groups())
    next(out.glob("data/action/0*")).unlink()
    with pytest.raises(DamageError, match=r"the chunk data/action/0\S* is missing"):
        open_episodes(out)[0].steps["action"]


def test_splits_and_appending(tmp_path, out):
    for numbers in (range(6), range(12)):
        source = raw.aloha(tmp_path / "raw", numbers)
        cli("convert", source, "-o", out, "--format", "zarr", "--split", "train=0.5,val=0.5", "--append")
    assert sorted(episode.id for episode in open_episodes(out)) == sorted(own.id for own in open_episodes(source))
    assert sum(len(open_episodes(out / f"{split}.zarr")) for split in ("train", "val")) == 12
    cli("verify", out)
    assert set(map(tuple, json.loads(cli("diff", source, out, "--json", status=1).stdout)["changed"].values())) == {
        ("split",)
    }


def test_a_field_with_gaps_is_refused(out):
    with pytest.raises(UsageError, match="needs a value of one shape in every row, and hit is"):
        write_episodes([Episode({"action": [1, 2], "hit": [None, 3]})], out, format="zarr")


def buffer(path, ends, version=2, chunks=None, **arrays):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    for name, values in arrays.items():
        root.create_array(f"data/{name}", data=values, chunks=chunks or (4, *values.shape[1:]))
    root.create_array("meta/episode_ends", data=np.array(ends, np.int64))
    return root


def column(episodes, name):
    return np.concatenate([episode.steps[name] for episode in episodes])


def problems(source):
    return " ".join(problem for verdict in verify(source) for problem in verdict.problems)


MOVING = np.arange(1.0, 25).reshape(12, 2)


@expects("is damaged, and is left out")
@pytest.mark.parametrize(("version", "chunk"), [(2, "1.0"), (3, "c/1/0")])
def test_a_chunk_that_is_not_stored_is_damage(version, chunk, out):
    buffer(out, [4, 8, 12], version, action=MOVING * [1, 0])  # Single zeros prove nothing.
    (out / "data" / "action" / chunk).unlink()
    for read in (lambda own: column(own, "action"), lambda own: own.samples({"action": 0})[5]):
        with pytest.raises(DamageError, match=f"the chunk data/action/{chunk} is missing"):
            read(open_episodes(out))
    assert [episode.index for episode in open_episodes(out, skip_damaged=True)] == [0, 2]
    assert "is missing" in problems(out)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("fill", [0, np.nan])
def test_it_is_the_fill_value_where_stored_rows_hold_that_too(version, fill, out):
    reward = np.where(np.arange(12) == 11, 1.0, fill)
    root = buffer(out, [4, 8, 12], version, action=MOVING)
    assert root.create_array("data/reward", data=reward, chunks=(4,), fill_value=fill).nchunks_initialized == 1
    np.testing.assert_array_equal(column(open_episodes(out), "reward"), reward)
    assert not problems(out)


def test_neither_padding_nor_another_column_excuses_a_gap(out):
    buffer(out, [10], chunks=(4, 1), action=np.stack([MOVING[:10, 0], np.arange(10) % 2], axis=1))
    (out / "data" / "action" / "0.0").unlink()
    assert "data/action/0.0 is missing" in problems(out)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ("data/*/[0-9]*", "is missing"),
        ("meta/episode_ends/0", "is missing"),
        ("meta/seed/0", "is missing"),
        ("data/state/.zarray", "has no .zarray"),
        ("data/*/*", "no array under data/"),
    ],
)
def test_a_download_that_broke_off_does_not_pass(lost, cause, tmp_path):
    source = raw.replay_buffer(tmp_path / "a.zarr")
    for path in list(source.glob(lost)):
        path.unlink()
    assert cause in problems(source)
    with pytest.raises(DamageError, match=cause):
        column(open_episodes(source), "state")


def test_a_buffer_without_episodes_does_not_pass(out):
    buffer(out, [], action=np.zeros((0, 2)))
    assert "it holds no" in cli("verify", out, status=1).stdout


def ours(out, count=4, **options):
    rng = np.random.default_rng(0)
    episodes = [
        Episode(
            {"action": rng.normal(size=(100, 2)), "reward": np.ones(100), "state": rng.normal(size=(100, 2))},
            id=f"run/{number}",
            metadata={"seed": number},
            ending="terminated",
        ).replace(fps=10, names={"action": ["x", "y"], "state": ["u", "v"]})
        for number in range(count)
    ]
    write_episodes(episodes, out, format="zarr", **options)
    return episodes


def rot(path, position):
    before = path.stat()
    flip(path, position)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@expects("is damaged, and is left out")
@pytest.mark.parametrize("harm", [flip, rot, lambda path, size: path.write_bytes(path.read_bytes()[:size])])
def test_our_chunks_are_held_against_the_manifest(harm, out, monkeypatch):
    monkeypatch.setattr(_writing, "_MOST_CHUNK_ROWS", 100)
    ours(out)
    harm(out / "data" / "action" / "1.0", 300)
    for read in (lambda own: column(own, "action"), lambda own: own.samples({"action": 0})[150]):
        with pytest.raises(DamageError, match=r"the chunk data/action/1\.0 fails the manifest's checksum"):
            read(open_episodes(out))
    assert [episode.id for episode in open_episodes(out, skip_damaged=True)] == ["run/0", "run/2", "run/3"]


def test_so_are_those_of_a_split_that_is_named_alone(out):
    ours(out, 30, splits={"train": 0.5, "val": 0.5})
    rot((split := min(out.glob("*.zarr"))) / "data" / "action" / "0.0", 300)
    with pytest.raises(DamageError, match="fails the manifest's checksum"):
        column(open_episodes(split), "action")


@pytest.mark.parametrize("path", ["data/reward/0", "meta/episode_ends/0", "data/action/.zarray"])
def test_a_change_that_keeps_the_size_is_refused_before_any_total_is_used(path, out):
    ours(out)
    rot(out / path, -5)
    with pytest.raises(DamageError, match=r"damaged, or was edited.*delete its manifest\.json"):
        open_episodes(out).where("total_reward > 0")


def test_our_side_files_do_not_outlive_an_edit(out, tmp_path):
    written, root = ours(out), zarr.open_group(out)
    root["data/reward"][:] = reward = np.arange(400.0)
    root["data/action"][:] = root["data/action"][:].round()
    for source in (out, shutil.copytree(out, tmp_path / "copy" / out.name, copy_function=shutil.copy)):
        with pytest.warns(DataWarning, match="another program has changed data/action, data/reward,"):
            episodes = open_episodes(source)
        assert [episode.total_reward for episode in episodes] == reward.reshape(4, -1).sum(axis=1).tolist()
        first = episodes[0]
        assert (first.id, first.metadata, first.fps, first.names) == (
            f"{out.name}/0",
            None,
            None,
            {"state": ("u", "v")},
        )
        assert np.array_equal(column(episodes, "state"), column(written, "state"))
    rot(out / "data" / "state" / "0.0", 300)
    with pytest.warns(DataWarning), pytest.raises(DamageError, match="fails the manifest's checksum"):
        column(open_episodes(out), "state")


def test_an_added_array_is_an_edit_and_an_attribute_is_not(out, tmp_path):
    write_episodes([Episode({"action": MOVING}, id="run/7")], out, format="zarr")
    (root := zarr.open_group(out)).attrs["checked_by"] = "Ann"
    assert open_episodes(out)[0].id == "run/7"
    write_episodes(open_episodes(out), tmp_path / "copy")
    assert manifest(tmp_path / "copy")["logs"][-1]["metadata"] == {"checked_by": "Ann"}
    root.create_array("data/reward", data=np.ones(12))
    with pytest.warns(DataWarning, match="changed data/reward"):
        assert open_episodes(out)[0].total_reward == 12


def test_arrays_that_are_named_like_our_flags_survive(out, tmp_path):
    rows = np.arange(12)
    stored = {"is_first": rows % 6 == 0, "is_last": rows / 2, "is_terminal": rows > 8, "source_is_last": MOVING}
    buffer(out, [6, 12], chunks=None, action=MOVING, **stored)
    write_episodes(open_episodes(out), tmp_path / "copy", format="zarr")
    for episodes in map(open_episodes, (out, tmp_path / "copy")):
        assert [episode.ending for episode in episodes] == ["truncated", "terminated"]
        assert "source_is_first" not in episodes[0].steps
        kept = ("is_first", "source_source_is_last", "source_is_terminal", "source_is_last")
        for name, values in zip(kept, stored.values()):
            assert np.array_equal(column(episodes, name), values)
    assert open_episodes(out, fields=["action"])[1].ending == "terminated"


def test_an_array_inside_another_survives(out):
    buffer(out, [12], log=MOVING, x=-MOVING)
    (out / "data" / "x").rename(out / "data" / "log" / "x")
    steps = open_episodes(out)[0].steps
    assert np.array_equal(steps["source_log"], MOVING) and np.array_equal(steps["log"]["x"], -MOVING)


@pytest.mark.parametrize("version", [2, 3])
def test_all_attributes_survive(version, out, tmp_path):
    root = buffer(out, [12], version, action=MOVING)
    root.attrs["rate"], root["meta"].attrs["rate"], root["data/action"].attrs["unit"] = 1, 2, "m"
    root.create_array("meta/rate", data=np.array([3, 4]))
    root.create_array("data/gain", data=np.array(0.5))
    write_episodes(open_episodes(out), tmp_path / "copy")
    assert manifest(tmp_path / "copy")["logs"][0]["metadata"] == {
        "rate": [3, 4],
        "source_rate": 2,
        "source_source_rate": 1,
        "data/action": {"unit": "m"},
        "data/gain": 0.5,
    }


def zipped(folder, path, prefixes=("",)):
    with zipfile.ZipFile(path, "w") as archive:
        for prefix in prefixes:
            for file in folder.rglob("*"):
                archive.write(file, prefix + str(file.relative_to(folder)))
    return path


def test_a_zip_is_checked_and_holds_one_buffer(out, tmp_path):
    buffer(out, [12], action=MOVING)
    source = zipped(out, tmp_path / "a.zarr.zip")
    flip(source, source.read_bytes().index((out / "data" / "action" / "1.0").read_bytes()) + 20)
    with pytest.raises(DamageError, match="Bad CRC-32"):
        open_episodes(source)[0].slice(4, 6).steps["action"]
    with pytest.raises(UsageError, match="it holds 2 replay buffers"):
        open_episodes(zipped(out, tmp_path / "b.zarr.zip", ("train.zarr/", "val.zarr/")))


@pytest.mark.parametrize(("shape", "dtype"), [((500_000,), "u1"), ((2,), "S4000000"), ((500_000, 0), "u1")])
def test_limits_hold_for_all_metadata_together(shape, dtype, out):
    root = buffer(out, [12], action=MOVING)
    for number in range(12):
        root.create_array(f"meta/x{number}", shape=shape, dtype=dtype, chunks=(1,) * len(shape))
    with pytest.raises(DamageError, match="its metadata is past the limit"):
        open_episodes(out)


def test_and_for_all_arrays_of_an_episode(out, monkeypatch):
    buffer(out, [12], a=MOVING, b=MOVING, c=MOVING)
    monkeypatch.setattr(_reading, "episode_memory_limit", lambda: 3 * MOVING.nbytes)
    with pytest.raises(Error, match="too much for this machine's memory"):
        column(open_episodes(out), "a")
    assert np.array_equal(column(open_episodes(out, fields=["a"]), "a"), MOVING)
