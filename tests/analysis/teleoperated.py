"""A teleoperated arm whose frames show their own step and episode, with a fault planted in some episodes."""

import numpy as np

from beam_envlog import Episode, write_episodes

JOINTS = ["shoulder", "elbow", "wrist", "gripper"]
LENGTH, FPS = 90, 30
# Each kind has its episode, and the field, the dimension and the step of its evidence.
PLANTED = {
    "joint_jump": (1, "observation/state", 1, 40),
    "stuck_joint": (3, "observation/state", 2, 20),
    "time_gap": (4, "observation/time", 0, 61),
    "frozen_camera": (6, "observation/images/wrist", None, 30),
    "non_finite": (7, "action", 0, 77),
}


def frames(number, steps, size):
    """The upper bars are the bits of the step, and the lower ones those of the episode."""
    bits = np.unpackbits(np.array([[step % 256, number] for step in steps], np.uint8), axis=1).reshape(-1, 2, 8)
    bars = (40 + 170 * bits).astype(np.uint8).repeat(size[0] // 2, axis=1).repeat(size[1] // 8, axis=2)
    return np.stack([bars, bars, bars // 2 + 30], axis=3)


def episode(number, size=(64, 128)):
    rng, steps = np.random.default_rng(number), np.arange(LENGTH)
    kind = next((kind for kind, own in PLANTED.items() if own[0] == number), None)
    action = np.sin(steps[:, None] / np.array([11, 13, 7, 17]) + rng.uniform(0, 6, 4))
    state = np.concatenate([action[:1], action[:-1]]) + rng.normal(0, 0.002, action.shape)
    state[:, 3] = state[:, 3].clip(-0.3)  # The gripper holds something, which is no fault.
    time = 1.7e9 + steps / FPS + 0.5 * (steps >= 61) * (kind == "time_gap")
    if kind == "joint_jump":
        state[40, 1] += 2
    if kind == "stuck_joint":
        state[20:70, 2] = state[20, 2]
    if kind == "non_finite":
        action[77, 0] = np.inf
    cameras = {"front": steps, "wrist": steps.clip(max=30) if kind == "frozen_camera" else steps}
    images = {name: frames(number, shown, size) for name, shown in cameras.items()}
    return Episode.from_rollout(
        {"images": images, "state": state.astype(np.float32), "time": time},
        action.astype(np.float32),
        metadata={"task": "stack the cups"},
        id=f"arm/{number}",
        index=number,
        fps=FPS,
        names={"action": JOINTS, "observation/state": JOINTS},
    )


def write(folder, count=9, size=(64, 128)):
    write_episodes((episode(number, size) for number in range(count)), folder, format="lerobot", video="h264")
    return folder
