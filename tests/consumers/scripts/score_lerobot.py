"""Has the real LeRobot score a dataset, waits for a line, and loads that and a copy: ANSWER DATASET COPY

Each frame's score is the first number of its action. The dataset is updated in between, and the copy is made.
"""

import pickle
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
from lerobot.datasets import LeRobotDataset, add_scores, load_scores, load_scores_info


def marks(episode):
    first = dataset.meta.episodes[episode]["dataset_from_index"]
    return [1, 2], {"mark": np.array([dataset[first + row]["action"][0] for row in (1, 2)], np.float32)}


def loaded(name, root):
    own = LeRobotDataset(name, root=root, video_backend="pyav")
    rows = load_scores(own, "progress", download=False).to_list()
    frames = [own[row] for row in range(len(own))]
    return {
        "info": load_scores_info(own, "progress", download=False),
        "pairs": [(row["mark"], float(frames[row["index"]]["action"][0])) for row in rows],
        "tasks": [frame["task"] for frame in frames],
        "pictures": np.stack([(f["observation.images.front"] * 255).round().byte().permute(1, 2, 0) for f in frames]),
    }


with tempfile.TemporaryDirectory() as cache:
    datasets.config.HF_DATASETS_CACHE = cache
    dataset = LeRobotDataset("lab/arm", root=sys.argv[2], video_backend="pyav")
    add_scores(dataset, "progress", marks, info={"model": "m"}, episodes=[0, 2, 3])
    print("scored", flush=True)
    input()
    Path(sys.argv[1]).write_bytes(pickle.dumps([loaded("lab/arm", sys.argv[2]), loaded("me/copy", sys.argv[3])]))
