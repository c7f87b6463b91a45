"""The real LeRobot's samples with `delta_timestamps`: ANSWER DATASET OFFSETS_AS_JSON ROWS_AS_JSON"""

import json
import pickle
import sys
import tempfile
from pathlib import Path

import datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset

root, offsets, rows = Path(sys.argv[2]), json.loads(sys.argv[3]), json.loads(sys.argv[4])
fps = json.loads((root / "meta/info.json").read_text())["fps"]
times = {key: [offset / fps for offset in own] for key, own in offsets.items()}


def plain(key, value):
    if key in dataset.meta.camera_keys:
        value = (value * 255).round().byte().movedim(-3, -1)
    return value if isinstance(value, str) else (str(value.numpy().dtype), tuple(value.shape), value.numpy().tobytes())


with tempfile.TemporaryDirectory() as cache:
    datasets.config.HF_DATASETS_CACHE = cache
    dataset = LeRobotDataset("local/data", root=root, video_backend="pyav", delta_timestamps=times)
    answer = [{key: plain(key, value) for key, value in dataset[row].items()} for row in rows]
    Path(sys.argv[1]).write_bytes(pickle.dumps((len(dataset), answer)))
