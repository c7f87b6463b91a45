"""Makes examples/bags: three made-up recordings of an arm that follows its leader. Run it from the project's root."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from formats import bags

JOINTS = ("shoulder", "elbow", "gripper")


def pose(seconds, number):
    return dict(zip(JOINTS, np.round(0.8 * np.sin(seconds * np.array([1.0, 1.7, 0.6]) + number), 3).tolist()))


def picture(angles):
    pixels, point, heading = np.full((64, 64, 3), 225, np.uint8), np.array([56.0, 32.0]), 0
    for joint, colour in (("shoulder", (40, 90, 200)), ("elbow", (220, 120, 30))):
        heading += angles[joint]
        for _ in range(20):
            point += (-np.cos(heading), np.sin(heading))
            row, column = np.clip(point.astype(int), 2, 61)
            pixels[row - 2 : row + 2, column - 2 : column + 2] = colour
    return pixels


def recording(number):
    """The camera's frames arrive 30 ms late, and in the second recording two are lost."""
    start = 60 * number
    yield bags.plain("/instruction", bags.at(start), "Wave the arm.")
    for seconds in np.arange(150) / 50:
        yield bags.joints("/joint_states", bags.at(start + seconds), pose(seconds, number))
    for seconds in np.arange(60) / 20:
        goal = dict(reversed(pose(seconds + 0.1, number).items()))
        yield bags.joints("/leader/joint_states", bags.at(start + seconds), goal)
    for frame in (own for own in range(30) if number != 1 or own not in (8, 19)):
        stamp, pixels = bags.at(start + frame / 10), picture(pose(frame / 10, number))
        yield bags.compressed("/top/image_raw/compressed", stamp + 30_000_000, pixels, stamp)
    for seconds, is_on in ((0.2, True), (1.4, False), (1.6, True), (2.8, False)):
        yield bags.plain("/recording", bags.at(start + seconds), is_on)


for number in range(3):
    metadata = {"session": {"operator": "ada" if number < 2 else "bo"}}
    bags.write(f"examples/bags/wave_{number}", recording(number), "mcap-zstd", metadata=metadata)
