"""Readers on an environment in which every field tells its time.

Observation t is t, and whatever belongs to the action that was taken from it is 100 + t.
"""

import json

import h5py
import numpy as np
import pytest
import zarr
from support import expects, rlds

from beam_envlog import Episode, open_episodes, write_episodes
from beam_envlog._model import _tree

COUNT = 4
SEEN = np.arange(COUNT + 1, dtype=np.float32)[:, None] * np.ones(2, np.float32)
TAKEN = 100 + SEEN[:-1]
PICTURES = np.broadcast_to(SEEN[:, :1, None, None], (COUNT + 1, 16, 16, 3)).astype(np.uint8)
AFTER, BEFORE = (np.pad(TAKEN, (ends, (0, 0))) for ends in ((1, 0), (0, 1)))
FLAGS = {"is_first": SEEN[:, 0] == 0, "is_last": SEEN[:, 0] == COUNT, "is_terminal": SEEN[:, 0] < 0}


def dreamer(folder):
    stored = {"action": AFTER, "reward": AFTER[:, 0], "logprob": AFTER[:, 0], "discount": AFTER[:, 0]}
    np.savez(folder / "a-5.npz", position=SEEN, velocity=SEEN, image=PICTURES, log_height=SEEN[:, 0], **stored, **FLAGS)
    return {"action", "reward", "logprob", "discount"}, {"observation/position", "observation/velocity"}


def exorl(folder, observation=SEEN):
    stored = {"action": AFTER, "reward": AFTER[:, :1], "discount": AFTER[:, :1]}
    np.savez(folder / "episode_0_4.npz", observation=observation, physics=SEEN, skill=SEEN, **stored)
    return set(stored), {"observation/observation"} if observation is SEEN else set()


def exorl_pixels(folder):
    return exorl(folder, np.tile(np.moveaxis(PICTURES, -1, 1), (1, 3, 1, 1)))


def dreamer_v3(folder):
    arrays = {"position": SEEN, "image": PICTURES, "stepid": SEEN.astype(np.uint8), "dyn/deter": SEEN, **FLAGS}
    arrays |= {"action": BEFORE, "logprob": 100 + SEEN[:, 0], "reward": AFTER[:, 0]}
    for name, rows in (("t-a-b-2", slice(2)), ("t-b-c-3", slice(2, None))):
        np.savez(folder / f"{name}.npz", **{key: values[rows] for key, values in arrays.items()})
    return {"action", "reward", "logprob"}, {"observation/position"}


def ogbench(folder):
    np.savez(
        folder / "a-v0.npz", observations=SEEN, qpos=SEEN, qvel=SEEN, actions=100 + SEEN, terminals=FLAGS["is_last"]
    )
    return {"action"}, {"observation/observations"}


def minari(folder):
    (folder / "data").mkdir()
    (folder / "data/metadata.json").write_text(json.dumps({"total_episodes": 1, "total_steps": COUNT}))
    with h5py.File(folder / "data/main_data.hdf5", "w") as file:
        stored = {"observations/observation": SEEN, "observations/desired_goal": SEEN, "observations/pixels": PICTURES}
        stored |= {"actions": TAKEN, "rewards": TAKEN[:, 0], "infos/qpos": SEEN, "infos/log_prob": TAKEN[:, 0]}
        stored |= {"terminations": FLAGS["is_terminal"][1:], "truncations": FLAGS["is_last"][1:]}
        for name, values in stored.items():
            file[f"episode_0/{name}"] = values
    return {"action", "reward", "custom_data/log_prob"}, {"observation/observation"}


def replay_buffer(folder):
    root = zarr.open_group(folder, mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", data=np.array([COUNT + 1]))
    for name, values in {"state": SEEN, "n_contacts": SEEN, "img": PICTURES, "action": 100 + SEEN}.items():
        root.create_array(f"data/{name}", data=values)
    return {"action"}, {"state"}


def check_times(steps, with_action, rows):
    assert with_action <= set(_tree.column_names(steps).values())
    for path, column in _tree.leaves(steps):
        name = _tree.name_of(path)
        if name in with_action or name not in (*FLAGS, "discount", "terminated", "truncated"):
            start = 100 if name in with_action else 1 if name.startswith("next_") else 0
            assert (start + np.array(rows) == np.asarray(column)[: len(rows)].reshape(len(rows), -1).T).all(), name


@expects("lost their last action")
@pytest.mark.parametrize("make", [dreamer, exorl, exorl_pixels, dreamer_v3, ogbench, minari, replay_buffer])
def test_every_field_stands_in_the_row_of_its_time(make, tmp_path, out):
    (source := tmp_path / "source").mkdir()
    with_action, state = make(source)
    episodes = open_episodes(source)
    check_times(episodes[0].steps, with_action, range(COUNT))
    assert {name for name, role in episodes[0].roles.items() if role == "state"} == state
    check_times(episodes.apply(transitions=1)[0].steps, with_action, range(COUNT))
    write_episodes(episodes, out, format="tfrecord")
    check_times(open_episodes(out)[0].steps, with_action, range(COUNT))


def test_a_reader_of_ones_own_says_roles(tmp_path):
    def read(path):
        steps = {"joints": SEEN, "object": SEEN, "command": 100 + SEEN}
        return Episode(steps).replace(roles={"joints": "state", "command": "action"})

    (tmp_path / "a.txt").touch()
    assert open_episodes(tmp_path / "a.txt", reader=read)[0].roles == {"joints": "state", "command": "action"}


def test_an_image_feature_keeps_its_role_as_pixels():
    episodes = open_episodes(rlds("depth"))
    wanted = {"observation/image": "camera", "action": "action"}
    wanted |= {f"observation/{name}": "depth" for name in ("depth_m", "depth_mm", "segmentation")}
    assert episodes[0].roles == episodes.apply(resize=(16, 16))[0].roles == wanted
