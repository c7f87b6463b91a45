"""Episodes for PyTorch: whole ones through a DataLoader, and shuffled sequences. A mask keeps filler out of the loss.

python examples/with_torch.py examples/cartpole
"""

import sys

import torch
from torch.nn.utils.rnn import pad_sequence

import beam_envlog


def collate(episodes):
    batch = {name: [episode.steps[name] for episode in episodes] for name in ("observation", "action", "reward")}
    batch["mask"] = [[True] * (episode.num_steps - 1) + [episode.final_step == "action"] for episode in episodes]
    return {name: pad_sequence(list(map(torch.tensor, rows)), batch_first=True) for name, rows in batch.items()}


if __name__ == "__main__":
    episodes = beam_envlog.open_episodes(sys.argv[1], split="train")
    whole = torch.utils.data.DataLoader(episodes, batch_size=16, shuffle=True, num_workers=2, collate_fn=collate)
    sequences = episodes.sample_batches(16, 20, stride=20, epochs=1, mask=True, pad=True)
    for batches in (whole, sequences):
        print(sum(float(batch["reward"][batch["mask"]].sum()) for batch in batches))
