"""Trains LeRobot's ACT for a few steps on each dataset, and tells what the policy was given."""

import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import datasets
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.scripts import lerobot_train

TRAINING = [
    "--policy.type=act",
    "--policy.device=cpu",
    "--policy.pretrained_backbone_weights=null",
    "--policy.push_to_hub=false",
    "--policy.chunk_size=4",
    "--policy.n_action_steps=4",
    "--policy.dim_model=64",
    "--policy.dim_feedforward=64",
    "--trackio.enable=false",
    "--steps=3",
    "--batch_size=2",
    "--num_workers=0",
    "--log_freq=1",
]


def train(folder, scratch):
    forward, steps = ACTPolicy.forward, []

    def watched(policy, batch, *more, **named):
        loss, details = forward(policy, batch, *more, **named)
        keys = ("observation.state", "action", *policy.config.image_features)
        steps.append({"loss": loss.item(), "shapes": {key: list(batch[key].shape) for key in keys}})
        return loss, details

    sys.argv[1:] = [*TRAINING, "--dataset.repo_id=local/ours", f"--dataset.root={folder}"]
    sys.argv += ["--dataset.video_backend=torchcodec", f"--output_dir={scratch}/trained"]
    ACTPolicy.forward = watched
    lerobot_train.main()
    ACTPolicy.forward = forward
    saved = next(scratch.glob("trained/checkpoints/*/pretrained_model/model.safetensors"))
    return {"steps": steps, "policy": json.loads(saved.with_name("config.json").read_text())["type"]}


if __name__ == "__main__":
    (answer, *folders), answers = sys.argv[1:], []
    for argument in folders:
        with tempfile.TemporaryDirectory() as temporary:
            datasets.config.HF_DATASETS_CACHE = os.environ["HF_DATASETS_CACHE"] = temporary
            answers.append(train(Path(argument), Path(temporary)))
    Path(answer).write_bytes(pickle.dumps(answers))
