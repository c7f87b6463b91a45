"""An ALOHA folder and a LeRobot dataset that can be trained on together."""

import h5py
import numpy as np

from beam_envlog import Episode, write_episodes

RECIPE = """
sources:
  - path: aloha
    source-fps: 20
    steps:
      - drop: observation/qvel
      - rename: observation/qpos=observation/state
      - set: task='fold the towel'
  - arm
steps:
  - resample: 10
  - select: observation,action,task
"""


def pictures(rng, count):
    """Every frame differs from every other, and from itself transposed."""
    return rng.integers(0, 256, (count, 4, 6, 3), np.uint8).repeat(16, axis=1).repeat(16, axis=2)


def write(root):
    """Returns the path of the recipe."""
    rng = np.random.default_rng(0)
    (root / "aloha").mkdir()
    for number, count in enumerate((12, 15)):
        with h5py.File(root / "aloha" / f"episode_{number}.hdf5", "w") as file:
            file.attrs["sim"] = False
            for name in ("action", "observations/qpos", "observations/qvel"):
                file[name] = rng.normal(size=(count, 14))
            file["observations/images/top"] = pictures(rng, count)

    def episode(count, task):
        state, action = rng.normal(5, 1, (2, count, 14)).astype(np.float32)
        seen = {"state": state, "images": {"top": pictures(rng, count)}}
        return Episode({"observation": seen, "action": action, "task": [task] * count}).replace(fps=10)

    episodes = map(episode, (5, 9, 7), ("open the box", "fold the towel", "open the box"))
    write_episodes(episodes, root / "arm", format="lerobot", video="lossless")
    (root / "mix.yaml").write_text(RECIPE)
    return root / "mix.yaml"
