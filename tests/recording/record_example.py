"""Records examples/cartpole with the real EnvLogger: a random policy and a scripted expert.

with-envlogger 1.2 record_example.py OUT
"""

import sys
from pathlib import Path

import envlogger
import numpy as np

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from record_workloads import FromGymnasium

EXPERT_WEIGHTS = np.array([0.1, 0.5, 10, 2])


def main() -> None:
    Path(sys.argv[1]).mkdir(parents=True)
    rng, about = np.random.default_rng(0), {}
    env = FromGymnasium("CartPole-v1")
    options = {"metadata": {"environment": "CartPole-v1"}, "episode_fn": lambda *_: dict(about)}
    with envlogger.EnvLogger(env, data_directory=sys.argv[1], **options) as logger:
        for episode in range(100):
            about["policy"] = "expert" if episode % 5 == 4 else "random"
            timestep = logger.reset()
            while not timestep.last():
                explores = about["policy"] == "random" or rng.random() < 0.1
                timestep = logger.step(
                    np.int64(rng.integers(2) if explores else timestep.observation @ EXPERT_WEIGHTS > 0)
                )


if __name__ == "__main__":
    main()
