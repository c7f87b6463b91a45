"""The real LeRobot takes its next steps with what we write."""

import re
import shutil

import h5py
import numpy as np
import pytest
from environments import ask
from formats.handmade import encode
from support import cli, rlds

from beam_envlog import Episode, open_episodes, write_episodes

NAMES = ["rlds", "robomimic", "arms", "trimmed", "trimmed_with_b_frames"]
JOINTS = ("elbow", "wrist", "gripper")


def shades(episode, length=6):
    """Each frame has a brightness of its own."""
    return np.broadcast_to((20 + 60 * episode + 9 * np.arange(length))[:, None, None, None], (length, 64, 64, 3))


def write_robomimic(path):
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs["env_args"] = '{"env_kwargs": {"control_freq": 20}}'
        for number in range(3):
            demo, rng = file.create_group(f"data/demo_{number}"), np.random.default_rng(number)
            demo["actions"], demo["rewards"], demo["dones"] = rng.normal(size=(6, 7)), np.zeros(6), np.arange(6) == 5
            demo["obs/eef_pos"], demo["obs/gripper"] = rng.normal(size=(6, 3)), rng.normal(size=(6, 2))
            demo["obs/agentview_image"] = shades(number).astype(np.uint8)
        file["mask/train"], file["mask/valid"] = [b"demo_0", b"demo_1"], [b"demo_2"]


def write_arm(folder, order, numbers, video="h264"):
    def episode(number):
        rows = np.array([[JOINTS.index(joint) + t / 8 + number for joint in order] for t in range(6)], np.float32)
        observations = {"state": rows, "front": shades(number).astype(np.uint8)}
        names = dict.fromkeys(("action", "observation/state"), order)
        return Episode.from_rollout(observations, rows, np.zeros(6), metadata={"task": "go"}, fps=10, names=names)

    write_episodes(map(episode, numbers), folder, format="lerobot", video=video)


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    root = tmp_path_factory.mktemp("training")
    write_robomimic(root / "lift.hdf5")
    write_arm(root / "left", JOINTS, [0, 1])
    write_arm(root / "right", JOINTS[::-1], [2, 3])
    write_arm(root / "av1", JOINTS, range(4), "av1")
    reordered = {"g": "30", "bf": "3", "x264-params": "b-adapt=0:scenecut=0", "crf": "10"}
    write_arm(root / "reordered", JOINTS, range(4))
    shutil.rmtree(root / "reordered/meta/beam_envlog"), (root / "reordered/manifest.json").unlink()
    pictures = np.concatenate([shades(number) for number in range(4)]).astype(np.uint8)
    encode(next(root.glob("reordered/videos/**/*.mp4")), pictures, **reordered)
    trim = "--trim", "(steps.timestamp > 0.05) and (steps.timestamp < 0.45)", "--video", "copy"
    state = "observation/state=concat(observation.eef_pos, observation.gripper)"
    calls = {
        "rlds": [rlds("robot"), "--fps", 5, "--video", "copy", "--drop", "observation/time"],
        "robomimic": [root / "lift.hdf5", "--set", "task='lift'", "--set", state, "--video", "lossless"],
        "arms": [root / "left", root / "right", "--num-shards", 3],
        "trimmed": [root / "av1", *trim],
        "trimmed_with_b_frames": [root / "reordered", *trim, "--num-shards", 2],
    }
    for name, call in calls.items():
        assert "To train there" not in cli("convert", *call, "-o", root / name, "--format", "lerobot").stderr
    answers = ask("torchcodec", "train_lerobot.py", *(root / name for name in calls))
    return {name: (list(open_episodes(root / name)), answer) for name, answer in zip(calls, answers)}


def assert_rows(rows, episodes, tolerance):
    wanted = np.concatenate([episode.steps["action"] for episode in episodes])
    np.testing.assert_allclose([row["action"] for row in rows], wanted, rtol=1e-6)
    for camera in episodes[0].steps["observation"]["images"]:
        means = np.concatenate([e.steps["observation"]["images"][camera].mean(axis=(1, 2, 3)) for e in episodes])
        np.testing.assert_allclose([row[f"observation.images.{camera}"] for row in rows], means, atol=tolerance)


@pytest.mark.parametrize("loader", ["rows", "with_pyav", "streamed"])
@pytest.mark.parametrize("name", NAMES)
def test_each_row_comes_with_its_own_frames(name, loader, used):
    episodes, answer = used[name]
    assert_rows(answer[loader], episodes, tolerance=2)


@pytest.mark.parametrize("name", NAMES)
def test_act_trains(name, used):
    _, answer = used[name]
    assert len(re.findall(r"loss:\d+\.\d+", answer["training"])) >= 3, answer["training"][-3000:]
    assert answer["has_weights"]


@pytest.mark.parametrize("name", NAMES)
def test_an_episode_can_be_deleted_also_after_a_merge(name, used):
    episodes, answer = used[name]
    assert_rows(answer["without_first"], episodes[1:], tolerance=4)
    assert_rows(answer["merged_without_first"], [*episodes[1:], *episodes], tolerance=4)
