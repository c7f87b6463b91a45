"""What PyTorch's default collate makes of samples with values of every kind: ANSWER FOLDER"""

import pickle
import sys
import warnings
from pathlib import Path

import torch

import beam_envlog


def plain(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.tolist()
    return [own.tolist() if hasattr(own, "tolist") else own for own in value]


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*not writable")
    episodes, answer = beam_envlog.open_episodes(sys.argv[2]), {}
    even = {"observation": 0, "task": [0, 1], "is_first": 0, "source": 0, "action": range(2)}
    for name, request in (("even", even), ("uneven", even | {"rare": 0, "ragged": 0})):
        samples = episodes.samples(request, size=(8, 8), uneven=request.keys() - even.keys())
        for workers in (0, 1):
            (batch,) = torch.utils.data.DataLoader(samples, len(samples), num_workers=workers)
            answer[name, workers] = {key: plain(value) for key, value in batch.items()}
    Path(sys.argv[1]).write_bytes(pickle.dumps(answer))
