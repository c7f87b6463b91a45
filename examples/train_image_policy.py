"""Trains a small policy for a few steps: from two frames of a camera to the next four actions.

python examples/train_image_policy.py examples/robot observation/image
"""

import sys

import torch
from torch import nn

import beam_envlog

HISTORY, HORIZON, STEPS = 2, 4, 200

if __name__ == "__main__":
    source, camera = sys.argv[1:]
    episodes = beam_envlog.open_episodes(source, split="train")
    samples = episodes.samples({camera: range(1 - HISTORY, 1), "action": range(HORIZON)}, size=(64, 64))

    torch.manual_seed(0)
    layers = [nn.Conv2d(3 * HISTORY, 16, 5, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 5, stride=4), nn.ReLU()]
    policy = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 7 * 7, samples[0]["action"].size))
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)

    # To go on from a checkpoint, pass its step as `start`.
    for step, batch in zip(range(STEPS), samples.batches(16, seed=0, start=0)):
        frames = torch.from_numpy(batch[camera]).permute(0, 1, 4, 2, 3).flatten(1, 2) / 255
        actions = torch.from_numpy(batch["action"]).float()
        errors = policy(frames).view_as(actions) - actions
        loss = errors[~batch["action_is_pad"]].square().mean()  # Actions past an episode's end are not real.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(step, loss.item())
