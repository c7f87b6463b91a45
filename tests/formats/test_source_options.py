"""Reading options that a recipe gives to one source."""

import importlib
import io
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from support import cli, manifest

from beam_envlog import open_episodes
from beam_envlog._formats import _registry
from beam_envlog.errors import UsageError


def recipe(folder, *sources, top=""):
    (path := folder / "recipe.yaml").write_text(f"sources: [{', '.join(sources)}]\n{top}\n")
    return path


@pytest.fixture
def toys(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setattr(_registry, "FORMATS", [*_registry.FORMATS, importlib.import_module("toy_format").FORMAT])
    for name in ("a/1", "a/2", "b/1", "c/1"):
        (path := tmp_path / "raw" / f"{name}.toy").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([{"action": [1], "reward": [1.0]}]))
    return tmp_path


@pytest.mark.parametrize(
    ("sources", "rewards"),
    [
        (["{path: raw/a, toy-scale: 2}", "raw/b", "{path: raw/c, toy-scale: 5}"], [2, 2, 3, 5]),
        (["raw", "{path: 'raw/[bc]', toy-scale: 2}"], [3, 3, 2, 2]),
    ],
)
def test_they_replace_those_at_the_top(toys, sources, rewards):
    episodes = open_episodes(recipe=recipe(toys, *sources, top="toy-scale: 3"))
    assert [episode.total_reward for episode in episodes] == rewards


@pytest.mark.parametrize(
    ("sources", "text"),
    [
        (["{path: raw, toy-scale: 2}", "{path: raw/b, toy-scale: 5}"], "give it different `toy_scale=`"),
        (["{path: raw/a, toy-scale: 2}", "raw/a"], "listed twice"),
        (["{path: raw/a, episode-ends: 2}"], "is for the format d4rl"),
        (["{path: raw/a, toy-scal: 2}"], "Did you mean 'toy-scale'"),
        (["{path: raw/a, steps: [{toy-scale: 2}]}"], "beside a source's path"),
    ],
)
def test_refusals(toys, sources, text):
    with pytest.raises(UsageError, match=text):
        open_episodes(recipe=recipe(toys, *sources))


def test_the_files_of_one_dataset_are_read_in_one_way(tmp_path):
    Image.new("RGB", (8, 8), "red").save(picture := io.BytesIO(), "png")
    for number in range(2):
        with h5py.File(tmp_path / f"episode_{number}.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = np.full((2, 14), float(number))
            file["observations/images/top"] = np.tile(np.frombuffer(picture.getvalue(), np.uint8), (2, 1))
    first = "{path: episode_0.hdf5, encoded-colours: bgr}"
    (episode,) = open_episodes(recipe=recipe(tmp_path, first))
    assert episode.steps["observation"]["images"]["top"][0, 0, 0].tolist() == [0, 0, 255]
    for other in ("episode_1.hdf5", "."):
        with pytest.raises(UsageError, match="its files are one dataset"):
            open_episodes(recipe=recipe(tmp_path, first, other))


def test_they_are_saved_replayed_and_compared(tmp_path):
    (home := tmp_path / "home").mkdir()
    for number, name in enumerate("abc"):
        with h5py.File(home / f"{name}.hdf5", "w") as file:
            file["observations"] = file["actions"] = np.arange(12.0)[:, None] + 100 * number
            file["rewards"], file["terminals"] = np.ones(12), np.zeros(12, bool)

    def run(*sources, flags, status=0):
        path = recipe(home, *sources, top="episode-ends: every:6")
        return cli("convert", "--recipe", path, "-o", home / "out", "--workers", 1, *flags, status=status).stderr

    def lengths(*sources, **options):
        return [episode.num_steps for episode in open_episodes(*sources, **options)]

    own, changed = "{path: a.hdf5, episode-ends: 'every:4'}", "{path: a.hdf5, episode-ends: 'every:3'}"
    run(own, "b.hdf5", flags=["--save-recipe", home / "saved.yaml"])
    assert lengths(home / "out") == lengths(recipe=home / "saved.yaml") == [4, 4, 4, 6, 6]
    run(own, "b.hdf5", flags=["--resume"])
    run(changed, "b.hdf5", flags=["--resume"], status=2)
    assert 'a.hdf5 was "every:4" and is now not given' in run("a.hdf5", flags=["--append"], status=2)
    run("{path: c.hdf5, episode-ends: 'every:12'}", flags=["--append"])
    assert str(home) not in json.dumps(manifest(home / "out")["recipe"])
    moved = Path(shutil.move(home, tmp_path / "moved"))
    assert lengths(moved / "out") == lengths(recipe=moved / "out") == [4, 4, 4, 6, 6, 12]
