"""The datasets that are read here were written by the real Minari. tests/consumers has it load what we write."""

import json
import shutil

import h5py
import numpy as np
import pytest
from formats.robots import robot
from support import AS_JSON, EXAMPLE, cli, convert, expects, minari, recorded, rlds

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
        '--set "reward=0.0"'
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
