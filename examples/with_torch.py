"""Episodes as a PyTorch map-style dataset, read by worker processes and padded into batches.

python examples/with_torch.py examples/cartpole
"""

import sys

import torch
from torch.nn.utils.rnn import pad_sequence

import beam_envlog


def collate(episodes):
    return {
        name: pad_sequence([torch.tensor(episode.steps[name]) for episode in episodes], batch_first=True)
        for name in ("observation", "action", "reward")
    }


if __name__ == "__main__":
    episodes = beam_envlog.open_episodes(sys.argv[1])
    loader = torch.utils.data.DataLoader(episodes, batch_size=16, shuffle=True, num_workers=2, collate_fn=collate)
    print(sum(batch["reward"].sum().item() for batch in loader))
