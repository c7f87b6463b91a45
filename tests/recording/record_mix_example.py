"""Makes up the three small recordings in examples/mix/raw: joints, relative poses and quaternions."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import zarr
from scipy.spatial.transform import Rotation

RAW = Path(__file__).parents[2] / "examples" / "mix" / "raw"
RANDOM = np.random.default_rng(0)


def wandering(rows, width, step=0.01):
    return RANDOM.normal(0, step, (rows, width)).cumsum(axis=0).astype("f4")


def gripper(rows):
    return np.where(np.arange(rows) < rows // 2, -1, 1).astype("f4")[:, None]


def aloha():
    (RAW / "aloha").mkdir()
    for number in range(2):
        with h5py.File(RAW / "aloha" / f"episode_{number}.hdf5", "w") as file:
            joints = wandering(51, 14)
            file["observations/qpos"], file["action"], file.attrs["sim"] = joints[:-1], joints[1:], True


def robomimic():
    limits = {"input_max": 1, "input_min": -1, "output_max": [0.05] * 3 + [0.5] * 3}
    limits["output_min"] = [-own for own in limits["output_max"]]
    settings = {
        "control_freq": 20,
        "robots": ["Panda"],
        "controller_configs": {"type": "OSC_POSE", "control_delta": True} | limits,
    }
    with h5py.File(RAW / "lift.hdf5", "w") as file:
        file.create_group("data").attrs["env_args"] = json.dumps(
            {"env_name": "Lift", "type": 1, "env_kwargs": settings}
        )
        for number in range(2):
            commands, turns = RANDOM.uniform(-0.5, 0.5, (20, 6)), [Rotation.identity()]
            for command in commands[:-1]:
                turns.append(Rotation.from_rotvec(0.5 * command[3:]) * turns[-1])
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = np.hstack([commands, gripper(20)]).astype("f4")
            demo["obs/robot0_eef_pos"] = (0.05 * (commands[:, :3].cumsum(axis=0) - commands[:, :3])).astype("f4")
            demo["obs/robot0_eef_quat"] = Rotation.concatenate(turns).as_quat().astype("f4")


def hand():
    turns = np.roll(Rotation.from_rotvec(wandering(21, 3, 0.1)).as_quat(), 1, axis=1)
    poses = np.hstack([wandering(21, 3), turns, gripper(21)]).astype("f4")
    with zarr.storage.ZipStore(RAW / "hand.zarr.zip", mode="w") as store:
        root = zarr.open_group(store, mode="w", zarr_format=2)
        for name, values in {
            "data/state": poses[:-1],
            "data/action": poses[1:],
            "meta/episode_ends": np.array([10, 20]),
        }.items():
            root.create_array(name, data=values)


if __name__ == "__main__":
    shutil.rmtree(RAW, ignore_errors=True)
    RAW.mkdir(parents=True)
    aloha(), robomimic(), hand()
