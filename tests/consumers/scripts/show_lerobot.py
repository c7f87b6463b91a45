"""Every row of a small dataset, and what the real LeRobot says of it: ANSWER DATASET"""

import pickle
import sys
import tempfile
from pathlib import Path

import datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def plain(key, value):
    if key in dataset.meta.camera_keys:
        return (value * 255).round().byte().permute(1, 2, 0).numpy()
    return value if isinstance(value, str) else value.numpy()


with tempfile.TemporaryDirectory() as cache:
    datasets.config.HF_DATASETS_CACHE = cache
    dataset = LeRobotDataset("local/shown", root=Path(sys.argv[2]), video_backend="pyav")
    rows = [{key: plain(key, value) for key, value in dataset[row].items()} for row in range(len(dataset))]
    answer = {"rows": rows, "fps": dataset.fps, "names": dataset.meta.names, "stats": dataset.meta.stats}
    Path(sys.argv[1]).write_bytes(pickle.dumps(answer))
