"""The real LeRobot trains on raw recordings that were converted with no more than the rate and the task."""

import h5py
import numpy as np
import pytest
import zarr
from environments import ask
from formats import raw
from support import cli

SIZE = (32, 48)
# Each has its camera's key, and the width of its action.
SOURCES = {"aloha": ("top", 2), "buffer.zarr": ("img", 2), "floats.zarr": ("img", 3)}


def write_aloha(folder):
    """Its state is qpos alone."""
    for path in raw.aloha(folder, range(3), size=SIZE).glob("*.hdf5"):
        with h5py.File(path, "r+") as file:
            file["observations/qvel"] = file["action"][:]


def write_buffer(path, are_floats):
    """With floats, the channels come first too, and the action is two arrays."""
    walks, root = list(map(raw.walk, range(3))), zarr.open_group(path, mode="w", zarr_format=2)
    pixels = np.concatenate([raw.frames(number, len(own.actions), SIZE) for number, own in enumerate(walks)])
    actions = np.concatenate([own.actions for own in walks])
    arrays = {"state": np.concatenate([own.positions[:-1] for own in walks])}
    if are_floats:
        arrays |= {"img": np.float32(pixels.transpose(0, 3, 1, 2) / 255)}
        arrays |= {"action/move": actions, "action/grip": actions[:, :1] % 2}
    else:
        arrays |= {"img": pixels, "action": actions}
    for name, values in arrays.items():
        root.create_array(f"data/{name}", data=values)
    root.create_array("meta/episode_ends", data=np.cumsum([len(own.actions) for own in walks]))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("recordings")
    write_aloha(root / "aloha")
    write_buffer(root / "buffer.zarr", are_floats=False)
    write_buffer(root / "floats.zarr", are_floats=True)
    outputs = [root / f"out{number}" for number in range(len(SOURCES))]
    for name, out in zip(SOURCES, outputs):
        flags = "--format=lerobot", "--fps=50", "--set=task='walk'", "--workers=1"
        assert "To train there" not in cli("convert", root / name, "-o", out, *flags).stderr
    return dict(zip(SOURCES, ask("torchcodec", "train_act.py", *outputs)))


@pytest.mark.parametrize("name", SOURCES)
def test_act_trains_on_the_state_the_action_and_the_camera(name, trained):
    (camera, width), steps = SOURCES[name], trained[name]["steps"]
    shapes = {"observation.state": [2, 2], "action": [2, 4, width], f"observation.images.{camera}": [2, 3, *SIZE]}
    assert [step["shapes"] for step in steps] == [shapes] * 3
    assert np.isfinite([step["loss"] for step in steps]).all() and trained[name]["policy"] == "act"
