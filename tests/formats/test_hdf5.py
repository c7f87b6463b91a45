"""D4RL and robomimic, held to plain h5py."""

import sys

import h5py
import numpy as np
import pytest
from support import PUBLIC, cli, convert, needs_public

from beam_envlog import DamageError, UsageError, open_episodes, transforms


def write_d4rl(path, **changes):
    """Episodes of 3, 2 and 4 actions: terminated, truncated and unfinished."""
    rows = np.arange(9.0)
    seen = np.stack([rows, -rows], axis=1)
    columns = {
        "observations": seen,
        "next_observations": seen + np.array([1, -1]),
        "actions": rows + 1,
        "rewards": rows[:, None],
    }
    columns |= {
        "terminals": (rows == 2) * 1.0,
        "timeouts": rows == 4,
        "infos/qpos": seen * 2,
        "metadata/algorithm": "SAC",
    }
    with h5py.File(path, "w") as file:
        for name, values in (columns | changes).items():
            if values is not None:
                file[name] = values
    return path


def test_d4rl_episodes_end_on_either_flag(tmp_path, out):
    episodes = open_episodes(path := write_d4rl(tmp_path / "walk.hdf5"))
    found = [(e.id, e.num_steps, e.ending, e.final_step, e.total_reward, e.metadata) for e in episodes]
    assert found == [
        ("walk.hdf5/0", 4, "terminated", "filler", 3, None),
        ("walk.hdf5/1", 3, "truncated", "filler", 7, None),
        ("walk.hdf5/2", 5, "unfinished", "filler", 26, None),
    ]
    steps = episodes[1].steps
    assert (steps["observation"][:, 0].tolist(), steps["action"].tolist(), steps["reward"].tolist()) == (
        [3, 4, 5],
        [4, 5, 0],
        [3, 4, 0],
    )
    assert ("next_observation" not in steps, episodes[0].steps["discount"].tolist()) == (True, [1, 1, 0, 0])
    written = convert(path, out, transforms.ToTransitions(), read={"num_ranges": 3})
    assert (written["steps"], written["logs"][0]["metadata"]) == (9, {"algorithm": "SAC"})


def test_next_observations_stay_where_they_say_more(tmp_path):
    following = np.stack([np.arange(1.0, 10), -np.arange(1.0, 10)], axis=1)
    following[3] = 77
    episodes = open_episodes(write_d4rl(tmp_path / "odd.h5", next_observations=following))
    assert ["next_observation" in episode.steps for episode in episodes] == [False, True, False]
    assert (episodes[1].steps["next_observation"][0, 0], list(episodes)) == (77, [episodes[n] for n in range(3)])
    without = open_episodes(write_d4rl(tmp_path / "short.h5", next_observations=None, timeouts=np.zeros(9)))
    assert [(episode.num_steps, episode.final_step) for episode in without] == [(3, "action"), (6, "action")]


@needs_public
@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        ("hopper_medium", [211, 313]),
        ("hopper_medium-v2", [470, 441]),
        ("hopper_medium_replay-v1", [40, 9]),
        ("door-human-v0", [200, 100]),
    ],
)
def test_public_d4rl(name, lengths):
    path = PUBLIC / "d4rl" / f"{name}.hdf5"
    episodes = list(open_episodes(path))
    assert [episode.num_steps - (episode.final_step == "filler") for episode in episodes] == lengths

    def joined(pick, first=0):
        return np.concatenate([pick(e.steps)[first : first + length] for e, length in zip(episodes, lengths)])

    with h5py.File(path) as file:
        for field in ("observation", "action", "reward"):
            found = joined(lambda steps: steps[field])  # noqa: B023
            assert (found.dtype, found.tobytes()) == (file[f"{field}s"].dtype, file[f"{field}s"][()].tobytes())
        for key in file.get("infos", ()):
            assert np.array_equal(joined(lambda steps: steps["custom_data"][key]), file["infos"][key])  # noqa: B023
        if "next_observations" in file:
            assert np.array_equal(joined(lambda steps: steps["observation"], 1), file["next_observations"])


def test_robomimic_orders_by_number_and_reads_masks(tmp_path, out):
    with h5py.File(tmp_path / "lift.hdf5", "w") as file:
        for number, dones in ((10, [0, 0, 0]), (2, [0, 1, 1]), (3, [1])):
            rows = np.arange(len(dones)) + number
            for name, values in {
                "obs/x": rows,
                "next_obs/x": rows + 1,
                "actions": rows * 1.0,
                "rewards": dones,
                "dones": dones,
            }.items():
                file[f"data/demo_{number}/{name}"] = values
        file["data"].attrs["env_args"] = '{"env_kwargs": {"control_freq": 20}}'
        for name, demos in {"train": [b"demo_10", b"demo_99"], "valid": [b"demo_2"], "better": [b"demo_2"]}.items():
            file[f"mask/{name}"] = np.array(demos)
    found = [
        (e.id, e.split, e.ending, e.metadata["masks"]["better"], e.steps["observation"]["x"].tolist())
        for e in open_episodes(tmp_path)
    ]
    assert found == [
        ("lift.hdf5/demo_2", "valid", "terminated", True, [2, 3, 4, 5]),
        ("lift.hdf5/demo_3", "other", "terminated", False, [3, 4]),
        ("lift.hdf5/demo_10", "train", "truncated", False, [10, 11, 12, 13]),
    ]
    assert [
        episode.steps["action"].tolist() for episode in open_episodes(tmp_path, fields="action", split="valid")
    ] == [[2, 3, 4, 0]]
    written = convert(tmp_path / "lift.hdf5", out, transforms.SetField("task", "'lift'"), to="lerobot")
    assert all(np.array_equal(*map(e.steps["observation"].get, ("state", "x"))) for e in open_episodes(out))
    assert (written["steps"], written["meaning"]["fps"]) == (7, 20)


@needs_public
def test_public_robomimic():
    path = PUBLIC / "robomimic" / "lift_low_dim.hdf5"
    episodes = list(open_episodes(path))
    assert (episodes[0].num_steps, episodes[0].split) == (60, "valid")
    with h5py.File(path) as file:
        for episode, demo in zip(episodes, file["data"].values(), strict=True):
            for key, seen in episode.steps["observation"].items():
                assert np.array_equal(seen[:-1], demo["obs"][key])
                assert np.array_equal(seen[-1], demo["next_obs"][key][-1])
            for ours, theirs in (
                ("action", "actions"),
                ("reward", "rewards"),
                ("dones", "dones"),
                ("states", "states"),
            ):
                assert np.array_equal(episode.steps[ours][:-1], demo[theirs])
            assert episode.metadata["model_file"] == demo.attrs["model_file"]


@pytest.mark.parametrize("way", ["link", "through a soft link", "storage", "virtual"])
def test_nothing_leads_outside_the_file(way, tmp_path):
    other = write_d4rl(tmp_path / "other.bin")
    with h5py.File(write_d4rl(tmp_path / "data.hdf5", actions=None), "r+") as file:
        if way == "storage":
            file.create_dataset("actions", (9,), "f8", external=[(str(other), 0, 72)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((9,), "f8")
            layout[:] = h5py.VirtualSource(other, "actions", (9,))
            file.create_virtual_dataset("actions", layout)
        else:
            file["out" if "soft" in way else "actions"] = h5py.ExternalLink(other, "/" if "soft" in way else "actions")
            if "soft" in way:
                file["actions"] = h5py.SoftLink("/out/actions")
    with pytest.raises(DamageError, match=r"data\.hdf5: .*Copy its data in"):
        open_episodes(tmp_path / "data.hdf5")


def test_a_soft_link_inside_the_file_is_followed(tmp_path):
    path = write_d4rl(tmp_path / "data.hdf5", actions=h5py.SoftLink("/infos/qpos"))
    assert open_episodes(path)[1].steps["action"][0].tolist() == [6, -6]


def test_files_that_cannot_be_read_say_why(tmp_path, monkeypatch):
    path = write_d4rl(tmp_path / "data.hdf5", actions=np.zeros(8))
    assert "actions does not have the 9 rows" in cli("inspect", path, status=1).stderr
    path.write_bytes(path.read_bytes()[:3000])
    assert "data.hdf5: the HDF5 file is damaged" in cli("inspect", path, status=1).stderr
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert "Git LFS pointer" in cli("inspect", path, status=1).stderr
    h5py.File(path, "w").close()
    assert f"Not a log or dataset: {path} is HDF5" in cli("inspect", path, status=2).stderr
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(UsageError, match=r"pip install 'beam-envlog\[hdf5\]'"):
        open_episodes(path)
