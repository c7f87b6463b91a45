"""The real LeRobot, 0.7.1 for v3.0 and 0.3.3 for v2.1, loads what we write."""

import numpy as np
import pytest
from environments import ask
from formats.robots import frames, robot
from support import convert, expects, lerobot, recorded, rlds

from beam_envlog import open_episodes, operations, transforms, write_episodes
from beam_envlog._model import _tree

PEERS = {"3.0": "lerobot", "2.1": "lerobot-2.1"}
CAMERAS = {"front": (64, 96, 3), "odd": (33, 47, 3), "grey": (64, 64), "tiny": (8, 8, 3)}
NAMES = ["log", "rlds", "rlds as av1", "rlds copied", "videos", "images", "awkward", "h264", "no camera", "long"]
pytestmark = expects("which is lossy", "LeRobot's (policies|training)", "give rows the wrong frames")


def awkward(number, length):
    return robot(
        number, length, CAMERAS, note=["é"] * length, depth=frames(number, length, (40, 40)).astype(np.uint16) * 300
    )


@pytest.fixture(scope="module", params=PEERS)
def loaded(request, tmp_path_factory):
    """By name: the source's episodes, the output, and what LeRobot gave."""
    root, other = tmp_path_factory.mktemp("lerobot"), "v21" if request.param == "3.0" else "v30"
    log = [operations.set_field(episode, "task", "'look'") for episode in open_episodes(recorded("images"))]
    cases = {
        "log": (list(map(operations.drop_filler, log)), {"fps": 10, "video": "lossless"}),
        "rlds": (open_episodes(rlds("robot")), {"fps": 5, "video": "lossless", "num_shards": 2}),
        "rlds as av1": (open_episodes(rlds("robot")), {"fps": 5}),
        "rlds copied": (open_episodes(rlds("robot")), {"fps": 5, "video": "copy"}),
        "videos": (open_episodes(lerobot(f"{other}_video")), {}),
        "images": (open_episodes(lerobot(f"{other}_image")), {"video": "none"}),
        "awkward": ([awkward(*case) for case in enumerate([5, 1, 7])], {"fps": 29, "video": "lossless"}),
        "h264": ([robot(number) for number in range(3)], {"fps": 7, "video": "h264"}),
        "no camera": ([robot(number, 4, {}) for number in range(3)], {"fps": 10}),
        "long": (
            [robot(number, 997, {"front": (16, 16, 3)}) for number in range(33)],
            {"fps": 30, "video": "lossless"},
        ),
    }
    for name, (episodes, options) in cases.items():
        write_episodes(
            episodes, root / name.replace(" ", "_"), format="lerobot", lerobot_version=request.param, **options
        )
    folders = [root / name.replace(" ", "_") for name in cases]
    answers = ask(PEERS[request.param], "use_lerobot.py", *folders)
    return {name: (list(cases[name][0]), folder, answer) for name, folder, answer in zip(cases, folders, answers)}


def columns(episodes, source=False):
    """By LeRobot's keys, as docs/formats/lerobot.md has them."""
    found = {}
    for path, column in _tree.leaves(episodes[0].steps):
        key = ".".join(path).replace("reward", "next.reward")
        if source and column.dtype == np.uint8 and column.ndim > 2 and "images" not in key:
            key = key.replace("observation.", "observation.images.")
        found[key] = np.concatenate([_tree.get(episode.steps, path) for episode in episodes])
    return {key: column for key, column in found.items() if not key.startswith("is_")}


@pytest.mark.parametrize("name", NAMES)
def test_every_number_is_equal(name, loaded):
    episodes, folder, answer = loaded[name]
    assert answer["episodes"] == len(episodes)
    wanted = columns(episodes, source=True)
    for key, column in wanted.items():
        if "images" not in key and key != "task":
            stored = answer["stored"].get(f"source_{key}", answer["stored"].get(key))
            assert np.array_equal(np.reshape(stored, column.shape), column), key
    if (action := wanted.get("action")) is not None:
        # LeRobot 0.3.3 makes the statistics itself, from those of all episodes.
        is_v3 = (folder / "meta" / "tasks.parquet").exists()
        trained = columns([own for own in episodes if own.split in (None, "train") or not is_v3])["action"]
        np.testing.assert_allclose(
            np.ravel(answer["action_mean"]), np.ravel(trained.mean(axis=0)), rtol=1e-4, atol=1e-6
        )
        np.testing.assert_allclose(np.ravel(answer["window"]), action[:3].ravel(), rtol=1e-6)
    assert {shape[:2] for shape in answer["shapes"].values()} == {(4, 3)}


@pytest.mark.parametrize("name", NAMES)
def test_frames_and_tasks(name, loaded):
    episodes, folder, answer = loaded[name]
    source, back = columns(episodes, source=True), columns(list(open_episodes(folder)))
    assert max(answer["frames"]) == len(back["task"]) - 1
    for row, frame in answer["frames"].items():
        assert frame["task"] == back["task"][row]
        for key in (key for key in source if "images" in key):
            errors = [np.abs(np.array(frame[key]) - np.atleast_3d(each[key][row])).mean() for each in (source, back)]
            assert errors[0] <= (6 if name in ("rlds as av1", "rlds copied", "h264") else 0), key
            assert errors[1] <= (6 if name == "rlds copied" else 0), key


def test_lerobot_loads_splits_that_were_appended_to(tmp_path, out):
    for name, numbers in (("a", range(5)), ("b", range(5, 9))):
        write_episodes(map(robot, numbers), tmp_path / "sources" / name)
        convert(
            tmp_path / "sources",
            out,
            transforms.KeepEvery(2),
            to="lerobot",
            fps=10,
            splits={"train": 0.5, "val": 0.5},
            append=True,
        )
    (answer,) = ask("lerobot", "use_lerobot.py", out)
    ours = columns(list(open_episodes(out)))
    assert (answer["episodes"], answer["stored"]["action"]) == (9, ours["action"].tolist())
    assert [frame["observation.images.front"] for frame in answer["frames"].values()] == ours[
        "observation.images.front"
    ].tolist()
