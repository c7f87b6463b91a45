"""What other people's loaders give of our samples: ANSWER DATASET CAMERA"""

import itertools
import pickle
import sys
from pathlib import Path

import grain
import numpy as np
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import beam_envlog


def plain(batches):
    return [{name: np.asarray(value).tolist() for name, value in batch.items()} for batch in batches]


def stopped_and_resumed(samples):
    def loader():
        torch.manual_seed(0)
        return StatefulDataLoader(samples, batch_size=4, shuffle=True, num_workers=2)

    stopped = loader()
    first = plain(itertools.islice(stopped, 3))
    state = pickle.dumps(stopped.state_dict())
    resumed = loader()
    resumed.load_state_dict(pickle.loads(state))
    return {"whole": plain(loader()), "resumed": first + plain(resumed)}


def through_grain(samples):
    def batches():
        sampler = grain.samplers.IndexSampler(len(samples), shuffle=True, num_epochs=1, seed=0)
        return iter(grain.DataLoader(data_source=samples, sampler=sampler, operations=[grain.transforms.Batch(4)]))

    stopped, resumed = batches(), batches()
    first = plain([next(stopped)])
    resumed.set_state(stopped.get_state())
    threaded = grain.MapDataset.source(samples).shuffle(seed=0).batch(4).to_iter_dataset()
    return {"grain": plain(threaded), "grain resumed": first + plain(resumed)}


if __name__ == "__main__":
    samples = beam_envlog.open_episodes(sys.argv[2]).samples({sys.argv[3]: [-1, 0], "action": range(3), "task": 0})
    samples[0]  # The parent has a decoder open when it forks.
    answer = stopped_and_resumed(samples)
    for method in ("fork", "spawn"):
        loader = torch.utils.data.DataLoader(samples, 4, num_workers=2, multiprocessing_context=method, timeout=120)
        answer[method] = plain(loader)
    Path(sys.argv[1]).write_bytes(pickle.dumps(answer | through_grain(samples)))
