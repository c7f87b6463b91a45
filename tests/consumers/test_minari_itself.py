"""The real Minari gives the values that we do, of what it wrote and of what we write."""

import numpy as np
import pytest
from environments import ask
from formats.robots import robot
from support import EXAMPLE, convert, lerobot, minari, recorded

from beam_envlog import open_episodes, operations, write_episodes

NAMES = ["cartpole-v0", "reach-v0", "log", "frames", "rewritten", "jpeg", "lerobot"]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    root = tmp_path_factory.mktemp("minari")
    write_episodes((operations.encode_images(robot(number), "jpeg") for number in range(3)), root / "robot")
    sources = dict(
        zip(NAMES[2:], [EXAMPLE, recorded("images"), minari("reach-v0"), root / "robot", lerobot("v30_video")])
    )
    for name, source in sources.items():
        convert(source, root / name, to="minari")
    folders = {name: minari(name) for name in NAMES[:2]} | {name: root / name for name in sources}
    answers = ask("minari", "use_minari.py", *(folder / "data" for folder in folders.values()))
    return {name: (sources.get(name, folder), answer) for (name, folder), answer in zip(folders.items(), answers)}


def plain(value, rows):
    if isinstance(value, dict):
        return {key: plain(item, rows) for key, item in value.items()}
    return tuple(plain(item, rows) for item in value) if isinstance(value, tuple) else value[rows].tolist()


@pytest.mark.parametrize("name", NAMES)
def test_every_value_is_equal(name, loaded):
    source, answer = loaded[name]
    episodes = list(open_episodes(source))
    for episode, found in zip(episodes, answer["episodes"], strict=True):
        count = episode.num_steps - (episode.final_step == "filler")
        assert found["observations"] == plain(
            episode.steps["observation"], np.minimum(np.arange(count + 1), episode.num_steps - 1)
        )
        assert [found["actions"], found["rewards"]] == [
            plain(episode.steps[key], slice(count)) for key in ("action", "reward")
        ]
        ends = [episode.ending == "terminated", episode.ending != "terminated"]
        assert [found["terminations"], found["truncations"]] == [[False] * (count - 1) + [end] for end in ends]
        assert found["infos"].items() >= plain(episode.steps.get("custom_data", {}), slice(None)).items()
    assert answer["total_steps"] == sum(len(found["rewards"]) for found in answer["episodes"])
    assert (answer["sampled"], answer["in_spaces"], answer["sums"]) == (2, True, [e.total_reward for e in episodes])
