"""Prints the CPU seconds for which LeRobot's loader gives a sample: each camera's frames, the state and 50 actions.

with-peer torchcodec baseline_loader.py DATASET FRAMES
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

DRAWS = 300

if __name__ == "__main__":
    folder, frames = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    info = json.loads((folder / "meta/info.json").read_text())
    cameras = [key for key, feature in info["features"].items() if feature["dtype"] == "video" and frames > 1]
    offsets = {"action": range(50)} | dict.fromkeys(cameras, range(1 - frames, 1))
    times = {key: [row / info["fps"] for row in rows] for key, rows in offsets.items()}
    dataset = LeRobotDataset(
        "local/data", root=folder, video_backend="torchcodec", return_uint8=True, delta_timestamps=times
    )
    dataset[0]
    start = time.process_time()
    for position in np.random.default_rng(0).integers(len(dataset), size=DRAWS).tolist():
        dataset[position]
    print((time.process_time() - start) / DRAWS)
