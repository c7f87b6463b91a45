"""Records three made-up datasets of one arm with the real LeRobot. They differ as those of three people do.

    with-peer lerobot record_merge_example.py examples/merge/raw

Each frame shows its step in its upper half, and its episode in its lower half, as eight black or white bars.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

JOINTS = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
# By name: the rate, the number of episodes, the order of the joints, and each camera's width.
PEOPLE = {
    "alice": (30, 3, JOINTS, {"front": 64}),
    "bob": (30, 8, JOINTS[::-1], {"top": 64}),
    "carol": (15, 3, JOINTS, {"front": 80, "wrist": 64}),
}
TYPOS = {"alice/1": "put teh cube in the bowl", "alice/2": "Put cube in bowl", "bob/0": "test", "bob/5": "stak cubes"}


def frame(step: int, episode: int, width: int) -> np.ndarray:
    bits = np.unpackbits(np.uint8([[step], [episode]]), axis=1)
    bars = np.kron(bits, np.full((24, 8), 200, np.uint8)) + 25
    return np.pad(bars, ((0, 0), ((width - 64) // 2,) * 2), constant_values=128)[..., None].repeat(3, axis=2)


def motion(fps: int, rng: np.random.Generator) -> np.ndarray:
    """The arm waits, moves, pauses to grasp, moves on, and waits again."""
    rows = [round(seconds * fps) for seconds in (rng.uniform(0.2, 0.4), 0.3, 0.2, 0.3, rng.uniform(0.2, 0.4))]
    moves = [np.tile(rng.uniform(-20, 20, 6) * (phase % 2) / fps, (count, 1)) for phase, count in enumerate(rows)]
    return (np.arange(6) * 10 + np.cumsum(np.concatenate(moves), axis=0)).astype(np.float32)


def record(number: int, name: str) -> None:
    fps, episodes, joints, cameras = PEOPLE[name]
    features = {key: {"dtype": "float32", "shape": (6,), "names": joints} for key in ("observation.state", "action")}
    for camera, width in cameras.items():
        axes = ["height", "width", "channels"]
        features[f"observation.images.{camera}"] = {"dtype": "video", "shape": (48, width, 3), "names": axes}
    dataset = LeRobotDataset.create(f"local/{name}", fps, features, root=Path(name), robot_type="made_up_arm")
    rng, order = np.random.default_rng(number), [JOINTS.index(joint) for joint in joints]
    for episode in range(episodes):
        actions, task = motion(fps, rng)[:, order], TYPOS.get(f"{name}/{episode}", "put the cube in the bowl")
        for step, action in enumerate(actions):
            row = {f"observation.images.{key}": frame(step, 16 * number + episode, w) for key, w in cameras.items()}
            dataset.add_frame(row | {"action": action, "observation.state": actions[max(step - 1, 0)], "task": task})
        dataset.save_episode()
    dataset.finalize()
    shutil.rmtree(Path(name, "images"), ignore_errors=True)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    os.chdir(sys.argv[1])
    for entry in enumerate(PEOPLE):
        record(*entry)
