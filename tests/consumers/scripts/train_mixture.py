"""Trains ACT through `beam-envlog train`, and sets what LeRobot gets beside what it gets of a converted copy."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.scripts import lerobot_train
from train_act import TRAINING

from beam_envlog import open_episodes
from beam_envlog._training.lerobot import _hook
from beam_envlog._training.lerobot._mixture import Mixture
from beam_envlog.pipelines import cli

WINDOWS = {"action": [0, 0.1, 0.5], "observation.state": [-0.1, 0], "observation.images.top": [-0.2, 0]}
CASES = [{}, {"delta_timestamps": WINDOWS, "return_uint8": True, "episodes": [3, 1]}]
LOADING = """
import importlib.util, sys
from lerobot.policies import make_pre_post_processors
from lerobot.policies.act.modeling_act import ACTPolicy
import torch
assert not importlib.util.find_spec("beam_envlog")
policy = ACTPolicy.from_pretrained(sys.argv[1])
before, after = make_pre_post_processors(policy.config, sys.argv[1])
seen = {key: torch.zeros(own.shape) for key, own in policy.config.input_features.items()}
print(list(after(policy.select_action(before(seen))).shape))
"""


def items(folder, options):
    dataset = LeRobotDataset("local/ours", root=folder, **options)
    every = dataset.__getitems__(list(range(len(dataset))))
    return [{key: np.asarray(value) for key, value in item.items()} for item in every], dataset.absolute_to_relative_idx


def watched(run):
    """The loss and the rows of each step."""
    forward, steps = ACTPolicy.forward, []

    def noting(policy, batch, *more, **named):
        loss, details = forward(policy, batch, *more, **named)
        steps.append((loss.item(), batch["index"].tolist()))
        return loss, details

    ACTPolicy.forward = noting
    run()
    ACTPolicy.forward = forward
    return steps


def draws(mixture):
    """Many epochs, and the rest of the second as a resumed run has it."""
    options = {"shuffle": True, "seed": 1, "drop_n_last_frames": 1, "episode_indices_to_use": [0, 1, 2, 4]}
    weighted, bounds = (
        mixture.weighted({"aloha": 0.75, "arm": 0.25}),
        (mixture.firsts, mixture.firsts + mixture.lengths),
    )
    whole, resumed = (_hook.WeightedSampler(weighted, *bounds, **options) for _ in range(2))
    resumed.load_state_dict({"epoch": 1, "start_index": 4})
    return [list(whole) for _ in range(100)], list(resumed)


def main(answer, recipe, copy):
    root = recipe.parent
    datasets.config.HF_DATASETS_CACHE = os.environ["HF_DATASETS_CACHE"] = str(root / "cache")
    ours = ["train", "--recipe", str(recipe)]
    command = [sys.executable, "-m", "beam_envlog.pipelines", *ours, "--weights", "aloha=0.7,arm=0.3", "--", *TRAINING]
    done = subprocess.run([*command, "--num_workers=2", f"--output_dir={root}/mixed"], capture_output=True, text=True)
    saved = root / "mixed/checkpoints/last/pretrained_model"
    alone = os.environ | {"PYTHONPATH": ""}
    loaded = subprocess.run([sys.executable, "-c", LOADING, saved], capture_output=True, text=True, env=alone)
    found = {"training": (done.returncode, done.stdout + done.stderr), "loading": (loaded.stdout, loaded.stderr)}

    _hook.serve(mixture := Mixture(open_episodes(recipe=recipe)._plan), root / "served", True)
    found["items"] = [[items(folder, options) for folder in (root / "served", copy)] for options in CASES]
    found["draws"] = draws(mixture)
    quick = [*TRAINING, "--save_checkpoint=false", "--dataset.use_imagenet_stats=false"]
    sys.argv[1:] = [*quick, "--dataset.repo_id=local/copy", f"--dataset.root={copy}", f"--output_dir={root}/a"]
    found["of_copy"] = watched(lerobot_train.main)
    found["served"] = watched(
        lambda: cli._cli.main([*ours, "--", *quick, f"--output_dir={root}/b"], standalone_mode=False)
    )
    resuming = ["--weights", "aloha=0,arm=1", "--", f"--config_path={saved}/train_config.json", "--resume=true"]
    resuming += ["--steps=6", "--num_workers=0", "--save_checkpoint=false"]
    found["resumed"] = (
        watched(lambda: cli._cli.main([*ours, *resuming], standalone_mode=False)) if saved.exists() else []
    )
    held_out = [*ours, "--weights", "aloha=1,arm=1", "--", *quick, "--dataset.eval_split=0.3", "--eval_steps=3"]
    found["evaluated"] = watched(lambda: cli._cli.main([*held_out, f"--output_dir={root}/c"], standalone_mode=False))
    answer.write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
