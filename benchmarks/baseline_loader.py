"""Prints the CPU seconds for which LeRobot's loader gives a sample: each camera's frames, the state and 50 actions.

with-peer torchcodec baseline_loader.py

It answers each line of input, which is a JSON list: the dataset, the frames of history and the number of draws.
"""

import contextlib
import functools
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset


@functools.cache
def opened(folder: Path, frames: int) -> LeRobotDataset:
    info = json.loads((folder / "meta/info.json").read_text())
    cameras = [key for key, feature in info["features"].items() if feature["dtype"] == "video" and frames > 1]
    offsets = {"action": range(50)} | dict.fromkeys(cameras, range(1 - frames, 1))
    times = {key: [row / info["fps"] for row in rows] for key, rows in offsets.items()}
    dataset = LeRobotDataset(
        "local/data", root=folder, video_backend="torchcodec", return_uint8=True, delta_timestamps=times
    )
    dataset[0]
    return dataset


if __name__ == "__main__":
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    for folder, frames, draws in map(json.loads, sys.stdin):
        with contextlib.redirect_stdout(sys.stderr):
            dataset, start = opened(Path(folder), frames), time.process_time()
            for position in rng.integers(len(dataset), size=draws).tolist():
                dataset[position]
        print((time.process_time() - start) / draws, flush=True)
