"""Samples beside the real LeRobot's, and in the loaders of PyTorch, torchdata and grain."""

import json

import numpy as np
import pytest
from environments import ask, run
from support import PUBLIC, ROOT, lerobot, needs_public

from beam_envlog import Episode, open_episodes, write_episodes


@pytest.mark.parametrize(
    "folder", [lerobot("v30_video"), lerobot("v30_image"), pytest.param(PUBLIC / "g1_footage", marks=needs_public)]
)
def test_windows_and_pad_masks_are_lerobots(folder):
    features = json.loads((folder / "meta/info.json").read_text())["features"]
    cameras = {key: [-3, -1, 0] for key, feature in features.items() if feature["dtype"] in ("video", "image")}
    offsets = cameras | {"observation.state": [-2, 0, 2], "action": list(range(50))}
    episodes = open_episodes(folder)
    samples = episodes.samples({key.replace(".", "/"): own for key, own in offsets.items()} | {"task": 0})
    first_end = episodes[0].num_steps
    rows = sorted({0, 1, 2, first_end - 2, first_end - 1, first_end % len(samples), len(samples) - 1})
    count, theirs = ask("lerobot", "window_lerobot.py", folder, json.dumps(offsets), json.dumps(rows))
    assert (count, bool(cameras)) == (len(samples), True)
    for ours, own in zip(map(samples.__getitem__, rows), theirs, strict=True):
        assert ours["task"] == own["task"]
        for key in (*offsets, *(f"{key}_is_pad" for key in offsets)):
            dtype, shape, content = own[key]
            wanted = np.frombuffer(content, dtype).reshape(shape)
            np.testing.assert_array_equal(ours[key.replace(".", "/")], wanted, key, strict=True)


def test_loaders_give_each_sample_once_and_resume():
    folder, camera = lerobot("v30_video"), "observation/images/front"
    answer = ask("ray", "use_loaders.py", folder, camera)
    samples = open_episodes(folder).samples({camera: [-1, 0], "action": range(3), "task": 0})
    wanted = [{name: np.asarray(value).tolist() for name, value in sample.items()} for sample in samples]
    assert answer["resumed"] == answer["whole"] != answer["fork"]
    for name, batches in answer.items():
        given = [dict(zip(batch, values)) for batch in batches for values in zip(*batch.values())]
        assert sorted(given, key=lambda sample: (sample["episode_index"], sample["step_index"])) == wanted, name


def test_the_example_policy_learns():
    output = run("ray", ROOT / "examples/train_image_policy.py", ROOT / "examples/robot", "observation/image")
    losses = [float(line.split()[1]) for line in output.splitlines()]
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:5])


def test_every_sample_goes_through_the_default_collate(tmp_path):
    numbers = {dtype: np.ones(2, dtype) for dtype in ("bool", "uint8", "uint16", "uint32", "uint64", "float16")}
    seen = numbers | {"depth": np.full((2, 64, 64), 40_000, "u2"), "image": np.zeros((2, 64, 64, 3), "u1")}
    steps = {"observation": seen, "action": np.ones((2, 1)), "is_first": np.array([True, False]), "task": ["go"] * 2}
    more = [{"rare": np.ones(2), "ragged": np.ones((2, 1))}, {"ragged": np.ones((2, 2))}]
    write_episodes([Episode(steps | own, id=str(n)) for n, own in enumerate(more)], tmp_path / "a")
    for (name, _), batch in ask("ray", "collate_samples.py", tmp_path / "a").items():
        assert all(batch[f"observation/{dtype}"] == (f"torch.{dtype}", [1] * 4) for dtype in numbers)
        assert batch["observation/depth"] == ("torch.uint16", np.full((4, 8, 8), 40_000).tolist())
        assert batch["is_first"] == ("torch.bool", [True, False] * 2)
        assert list(map(list, batch["task"])) == [["go"] * 4] * 2
        if name == "uneven":
            assert (batch["rare"], batch["ragged"]) == ([1, 1, None, None], [[1], [1], [1, 1], [1, 1]])
