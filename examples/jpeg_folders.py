"""A format of one's own: a folder for each episode, with its JPEGs and a CSV that has a row for each step.

beam-envlog convert 'examples/jpeg_folders/run_*' --reader examples/jpeg_folders.py:read -o out
"""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from beam_envlog import Episode

JOINTS = ["shoulder", "elbow"]


def read(folder: Path) -> Episode | None:
    with open(folder / "steps.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    if not rows:
        return None
    observations = {
        "images": {"front": np.stack([Image.open(folder / row["picture"]).convert("RGB") for row in rows])},
        "state": np.array([[row[joint] for joint in JOINTS] for row in rows], np.float32),
    }
    actions = np.array([[row[f"{joint}_goal"] for joint in JOINTS] for row in rows], np.float32)
    names = {"observation/state": JOINTS, "action": JOINTS}
    return Episode.from_rollout(observations, actions, metadata={"task": rows[0]["task"]}, fps=10, names=names)
