"""Zarr 2 opens our replay buffers, and LeRobot what is made of ALOHA's files."""

import numpy as np
import pytest
from environments import ask
from formats import raw
from support import EXAMPLE, cli, expects, lerobot

from beam_envlog import open_episodes, operations
from beam_envlog._model import _tree


@expects("")
@pytest.mark.parametrize("source", [EXAMPLE, lerobot("v30_video")])
@pytest.mark.parametrize("name", ["a.zarr", "a.zarr.zip"])
def test_zarr_2_gives_every_value(source, name, tmp_path):
    out = tmp_path / name
    cli("convert", source, "-o", out, "--format", "zarr")
    answer, episodes = ask("zarr2", "use_zarr.py", out), list(map(operations.drop_filler, open_episodes(source)))
    assert answer["version"].startswith("2.18")
    assert np.array_equal(answer["ends"], np.cumsum([episode.num_steps for episode in episodes]))
    paths = [path for path, _ in _tree.leaves(episodes[0].steps) if not path[0].startswith("is_")]
    assert answer["arrays"].keys() == {"_".join(path) for path in paths}
    for path in paths:
        wanted = np.concatenate([_tree.get(episode.steps, path) for episode in episodes])
        found = answer["arrays"]["_".join(path)]
        assert found.dtype == wanted.dtype and np.array_equal(found, wanted)


@pytest.mark.parametrize("cameras", ["raw", "padded"])
def test_lerobot_loads_aloha(cameras, tmp_path, out):
    source = raw.aloha(tmp_path / "raw", range(4), cameras, (480, 640))
    flags = ["--format=lerobot", "--fps=50", "--set=task='walk'", "--rename=observation/qpos=observation/state"]
    cli("convert", source, "-o", out, *flags)
    rows, walks = ask("lerobot", "show_lerobot.py", out)["rows"], list(map(raw.walk, range(4)))
    assert np.array_equal([row["action"] for row in rows], np.concatenate([own.actions for own in walks]))
    assert np.array_equal([row["observation.state"] for row in rows], np.concatenate([w.positions[:-1] for w in walks]))
    colours = np.concatenate([raw.frames(n, len(own.actions))[:, 0, 0] for n, own in enumerate(walks)])
    assert np.abs([row["observation.images.top"].mean(axis=(0, 1)) for row in rows] - colours).max() < 4
