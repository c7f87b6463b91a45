"""The datasets that are read here were written by the real Minari. tests/consumers has it load what we write."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest
from formats.robots import robot
from support import AS_JSON, EXAMPLE, cli, convert, expects, flip, minari, recorded, rlds

from beam_envlog import DamageError, DataWarning, Episode, UsageError, open_episodes, transforms, write_episodes


def metadata(folder):
    found = json.loads((folder / "data" / "metadata.json").read_text())
    return found | {key: json.loads(found[key]) for key in ("observation_space", "action_space")}


def test_reading_nested_spaces_images_text_and_infos():
    with h5py.File(minari("reach-v0") / "data" / "main_data.hdf5") as file:
        for episode, name in zip(open_episodes(minari("reach-v0")), sorted(file), strict=True):
            group, seen = file[name], episode.steps["observation"]
            assert np.array_equal(seen["arm"][0], group["observations/arm/_index_0"])
            assert np.array_equal(episode.steps["action"][:-1], group["actions"])
            assert np.array_equal(episode.steps["custom_data"]["success"], group["infos/success"])
            assert (seen["mission"][0], seen["camera"][2, 0, 0].tolist()) == ("reach the ball", [40] * 3)
            assert (episode.final_step, episode.metadata) == ("filler", {"seed": episode.index})
            assert (episode.ending, episode.total_reward) == (
                ("truncated", 0) if episode.index == 1 else ("terminated", 1)
            )
    assert "(minari, 0.5.4)" in cli("inspect", minari("reach-v0") / "data").stdout


@pytest.mark.parametrize("name", ["cartpole-v0", "reach-v0"])
def test_minari_to_minari_keeps_the_episodes_and_the_spaces(name, out):
    convert(minari(name), out, to="minari", read={"num_ranges": 2})
    assert list(open_episodes(out)) == list(open_episodes(minari(name)))
    keys = ("observation_space", "action_space", "total_steps", "total_episodes", "env_spec", "description")
    assert [metadata(out).get(key) for key in keys] == [metadata(minari(name)).get(key) for key in keys]
    as_others = [episode.replace(id="") for episode in open_episodes(out / "data")]
    assert as_others == [episode.replace(id="") for episode in open_episodes(minari(name))]


@pytest.mark.parametrize("name", ["plain", "nested", "images", "abandoned", "late_keys", "many_shards"])
def test_a_log_comes_back(name, out, tmp_path):
    convert(recorded(name), out, to="minari"), convert(recorded(name), tmp_path / "parquet")
    wanted = [episode.replace(index=0) for episode in open_episodes(tmp_path / "parquet") if episode.num_steps > 1]
    assert [episode.replace(index=0) for episode in open_episodes(out)] == wanted
    cli("verify", out, out / "data")


@expects(AS_JSON)
def test_infos_that_come_and_go(out):
    infos = [{"hit": 1.5, "why": "wall"}, {"odd": {"a": [1, "b"]}}, {"odd": 3}]
    episode = Episode.from_rollout([0, 1, 2, 3], [1, 1, 1], [0, 0, 1], infos=infos)
    write_episodes([episode], out, format="minari")
    assert list(open_episodes(out)) == [episode]


def test_spaces_come_from_specs_only_where_they_fit(out, tmp_path):
    convert(EXAMPLE, out, to="minari")
    assert metadata(out)["action_space"] == {"type": "Discrete", "dtype": "int64", "start": 0, "n": 2}
    assert metadata(out)["observation_space"]["high"] == [np.inf] * 4
    steps = transforms.SetField("action", "action * 2 - 1"), transforms.CastFields({"observation": "float64"})
    convert(EXAMPLE, tmp_path / "changed", *steps, to="minari")
    found, seen = (
        metadata(tmp_path / "changed"),
        np.concatenate([e.steps["observation"] for e in open_episodes(EXAMPLE)]),
    )
    assert (found["action_space"]["start"], found["action_space"]["n"]) == (-1, 3)
    assert found["observation_space"]["high"] == seen.max(axis=0).tolist()


def test_the_last_action_and_its_reward_survive_or_are_counted(out, tmp_path):
    convert(rlds("sparse_reward"), out, to="minari")
    assert (metadata(out)["total_steps"], sum(episode.total_reward for episode in open_episodes(out))) == (12, 3)
    with pytest.warns(DataWarning, match="lost their last action.*: 1"):
        write_episodes([robot(0, terminated=False)], tmp_path / "cut", format="minari")


def test_images_stay_exact_unless_they_are_jpeg(out, tmp_path):
    write_episodes([robot(0)], out, format="minari")
    assert not metadata(out)["jpeg_encoding"]
    assert np.array_equal(
        open_episodes(out)[0].steps["observation"]["front"][:-1], robot(0).steps["observation"]["front"]
    )
    convert(out, tmp_path / "jpeg", transforms.EncodeImages("jpeg"), to="minari")
    assert metadata(tmp_path / "jpeg")["jpeg_encoding"]
    lossy = open_episodes(tmp_path / "jpeg")[0].steps["observation"]["front"][:-1]
    assert 0 < np.abs(lossy.astype(int) - robot(0).steps["observation"]["front"]).mean() < 3


@expects("No episode fell into")
def test_appending_and_splits(out, tmp_path):
    options = {"to": "minari", "splits": {"train": 0.6, "val": 0.4}}
    for shard in sorted(recorded("many_shards").glob("2*"))[:4]:
        shutil.copytree(shard, tmp_path / "log" / shard.name)
        convert(tmp_path / "log", out, append=True, **options)
    convert(tmp_path / "log", tmp_path / "at_once", **options)
    assert list(open_episodes(out)) == list(open_episodes(tmp_path / "at_once"))
    assert metadata(out / "train")["total_episodes"] + metadata(out / "val")["total_episodes"] == 8
    assert not (out / "data").exists()


def test_what_minari_cannot_hold_is_named(out):
    assert "--drop" in cli("convert", recorded("ragged"), "-o", out, "--format", "minari", status=2).stderr
    assert (
        "--set reward=0.0"
        in cli("convert", EXAMPLE, "-o", out, "--format", "minari", "--drop", "reward", status=2).stderr
    )


def test_arrow_storage_and_lost_episodes_are_named(tmp_path):
    data = shutil.copytree(minari("cartpole-v0"), tmp_path / "copy") / "data"
    with h5py.File(data / "main_data.hdf5", "r+") as file:
        del file["episode_3"]
    with pytest.raises(DamageError, match="4 of the 5 episodes"):
        open_episodes(data)
    (data / "main_data.hdf5").unlink()
    (data / "metadata.json").write_text((data / "metadata.json").read_text().replace('"hdf5"', '"arrow"'))
    with pytest.raises(UsageError, match="Arrow storage"):
        open_episodes(data.parent)


@pytest.mark.parametrize("change", ["edit", "flipped bit"])
def test_a_change_that_keeps_the_size_and_the_time_of_our_file_is_found(change, out):
    write_episodes([Episode.from_rollout([0.0, 1, 2], [1, 1], [0.25, 1234.5])], out, format="minari")
    before = (path := out / "data" / "main_data.hdf5").stat()
    if change == "edit":
        with h5py.File(path, "r+") as file:
            file["episode_0/rewards"][1] = 2
    else:
        flip(path, path.read_bytes().index(np.array([0.25, 1234.5]).tobytes()) + 12)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    with pytest.raises(DamageError, match="changed since it was written"):
        open_episodes(out)
    assert change != "edit" or open_episodes(out / "data")[0].total_reward == 2.25


def test_an_edit_of_our_metadata_json_overrules_the_manifest(out, tmp_path):
    write_episodes(open_episodes(minari("cartpole-v0")), out, format="minari")
    path = out / "data" / "metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"description": "Mended.", "license": "MIT"}))
    cli("convert", out, "-o", tmp_path / "copy", "--format", "minari", "--workers", 1)
    assert [metadata(tmp_path / "copy")[key] for key in ("description", "license")] == ["Mended.", "MIT"]


def test_a_gap_is_a_lost_episode_where_only_the_steps_are_counted(tmp_path):
    data = shutil.copytree(minari("cartpole-v0"), tmp_path / "copy") / "data"
    stated = json.loads((data / "metadata.json").read_text())
    (data / "metadata.json").write_text(json.dumps(stated | {"total_episodes": None}))
    with h5py.File(data / "main_data.hdf5", "r+") as file:
        del file["episode_3"]
    with pytest.raises(DamageError, match="4 of the 5 episodes"):
        open_episodes(data)


@expects("total_steps")
def test_an_episode_that_has_lost_its_last_steps_is_damage(tmp_path):
    data = shutil.copytree(minari("cartpole-v0"), tmp_path / "copy") / "data"
    with h5py.File(data / "main_data.hdf5", "r+") as file:
        for name in ("observations", "actions", "rewards", "terminations", "truncations"):
            file["episode_3"][name] = file["episode_3"].pop(name)[:-2]
    with pytest.raises(DamageError, match=r"an episode has only \d+ of its \d+ steps.*episode"):
        [episode.steps for episode in open_episodes(data)]
