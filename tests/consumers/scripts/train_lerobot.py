"""What people do next with a dataset: read it with torchcodec, stream it, train on it, delete from it and merge it."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import datasets
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.streaming_dataset import StreamingLeRobotDataset
from train_act import TRAINING


def rows_of(dataset):
    """Each row's action, and the mean of each of its frames."""
    rows = sorted(dataset, key=lambda row: int(row["index"]))
    return [
        {"action": row["action"].tolist(), **{key: 255 * row[key].mean().item() for key in dataset.meta.camera_keys}}
        for row in rows
    ]


def use(folder, scratch):
    dataset = LeRobotDataset("local/ours", root=folder, video_backend="torchcodec")
    command = [sys.executable, "-m", "lerobot.scripts.lerobot_train", *TRAINING, "--dataset.repo_id=local/ours"]
    command += [f"--dataset.root={folder}", "--dataset.video_backend=torchcodec", f"--output_dir={scratch}/trained"]
    trained = subprocess.run(command, capture_output=True, text=True, check=False)
    twice = merge_datasets([dataset, dataset], "local/twice", scratch / "twice")
    return {
        "rows": rows_of(dataset),
        "with_pyav": rows_of(LeRobotDataset("local/ours", root=folder, video_backend="pyav")),
        "streamed": rows_of(StreamingLeRobotDataset("local/ours", root=folder, shuffle=False)),
        "training": trained.stdout + trained.stderr,
        "has_weights": any(scratch.glob("trained/checkpoints/*/pretrained_model/model.safetensors")),
        "without_first": rows_of(delete_episodes(dataset, [0], scratch / "fewer", "local/fewer")),
        "merged_without_first": rows_of(delete_episodes(twice, [0], scratch / "twice_fewer", "local/twice_fewer")),
    }


answers = []
for argument in sys.argv[2:]:
    with tempfile.TemporaryDirectory() as temporary:
        datasets.config.HF_DATASETS_CACHE = os.environ["HF_DATASETS_CACHE"] = temporary
        answers.append(use(Path(argument), Path(temporary)))
Path(sys.argv[1]).write_bytes(pickle.dumps(answers))
