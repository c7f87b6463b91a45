"""What the real LeRobot gives, in either version: ANSWER DATASET..."""

import pickle
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset, LeRobotDatasetMetadata

MOST_FRAMES = 120


def plain(value, is_picture):
    if not isinstance(value, torch.Tensor):
        return value
    return (value * 255).round().byte().permute(1, 2, 0).tolist() if is_picture else value.tolist()


def first_batch(root):
    meta = LeRobotDatasetMetadata(f"local/{root.name}", root=root)
    deltas = {key: [-1 / meta.fps, 0, 1 / meta.fps] for key in ["action", *meta.video_keys[:1]]}
    dataset = LeRobotDataset(f"local/{root.name}", root=root, video_backend="pyav", delta_timestamps=deltas)
    batch = next(iter(torch.utils.data.DataLoader(dataset, batch_size=4, num_workers=1, timeout=120)))
    return {"shapes": {key: tuple(batch[key].shape) for key in deltas}, "window": batch["action"][1].tolist()}


def load(root):
    dataset = LeRobotDataset(f"local/{root.name}", root=root, video_backend="pyav")
    count, cameras = len(dataset), dataset.meta.camera_keys
    rows = np.unique(np.linspace(0, count - 1, min(count, MOST_FRAMES)).round().astype(int)).tolist()
    frames = {row: {key: plain(value, key in cameras) for key, value in dataset[row].items()} for row in rows}
    # The loader rounds doubles to float32, so the exact numbers are taken from under it.
    stored = dataset.hf_dataset.with_format(None).remove_columns(dataset.meta.image_keys)[:]
    return {
        "frames": frames,
        "stored": stored,
        "episodes": dataset.num_episodes,
        "action_mean": np.asarray(dataset.meta.stats["action"]["mean"]).tolist(),
    }


with tempfile.TemporaryDirectory() as cache:
    datasets.config.HF_DATASETS_CACHE = cache
    roots = list(map(Path, sys.argv[2:]))
    batches = list(map(first_batch, roots))  # first, as a worker hangs if it is forked after a video was decoded
    Path(sys.argv[1]).write_bytes(pickle.dumps([batch | load(root) for root, batch in zip(roots, batches)]))
