"""Behaviour cloning with RLlib: ANSWER FOLDER IMAGE_FOLDER. Answers with the return before and after."""

import pickle
import sys
from pathlib import Path

import ray
from ray.rllib.algorithms.bc import BCConfig

ray.init(num_cpus=6, include_dashboard=False)  # logical CPUs: Ray Data and the learner each reserve some
config = (
    BCConfig()
    .environment("CartPole-v1")
    .offline_data(input_=[sys.argv[2]], dataset_num_iters_per_learner=20)
    .training(train_batch_size_per_learner=1000, lr=0.003)
    .evaluation(
        evaluation_interval=None,
        evaluation_num_env_runners=1,
        evaluation_duration=10,
        evaluation_config={"explore": False},
    )
    .debugging(seed=0)
)
algorithm = config.build_algo()
returns = [algorithm.evaluate()["env_runners"]["episode_return_mean"]]
for _ in range(6):
    algorithm.train()
returns.append(algorithm.evaluate()["env_runners"]["episode_return_mean"])
frames = ray.data.read_parquet(sys.argv[3]).take_batch(2)["obs"]
Path(sys.argv[1]).write_bytes(pickle.dumps((*map(float, returns), frames.shape, str(frames.dtype))))
