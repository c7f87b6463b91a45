"""What `beam-envlog train` serves is what a copy holds. The real LeRobot is in tests/consumers/test_train.py."""

import importlib.metadata
import io
import json
import pickle

import numpy as np
import pyarrow.parquet as pq
import pytest
from formats import mixed
from support import cli, expects

from beam_envlog import Episode, UsageError, open_episodes, write_episodes
from beam_envlog._recipe._recipe import Given, Recipe
from beam_envlog._training.lerobot._mixture import Mixture
from beam_envlog.pipelines._commands import _train

pytestmark = expects("are slow", "lost their last action", "next.done", "timestamp")


def rollouts(root, count=3):
    """With filler, a state of two fields, a stack of frames with the channels first, and large depth maps."""

    def episode(number):
        rng = np.random.default_rng(number)
        seen = {"arm": rng.normal(size=(6, 3)), "hand": rng.integers(0, 9, 6), "depth": rng.random((6, 40, 40), "f4")}
        seen["stack"] = rng.integers(0, 256, (6, 2, 3, 32, 48), np.uint8)
        return Episode.from_rollout(
            seen, rng.normal(size=(5, 2)), np.ones(5), metadata={"task": f"go {number % 2}"}, fps=5
        )

    write_episodes(map(episode, range(count)), root / "in")
    return open_episodes(root / "in")


@pytest.mark.parametrize(
    "make", [lambda root: open_episodes(recipe=mixed.write(root)), rollouts], ids=["mix", "rollouts"]
)
def test_the_description_and_the_rows_are_those_of_a_copy(make, tmp_path):
    write_episodes(episodes := make(tmp_path), copy := tmp_path / "copy", format="lerobot", video="lossless")
    mixture = Mixture(episodes._plan)
    meta = mixture.meta(measures_all_frames=False)
    info, wanted = json.loads(meta["meta/info.json"]), json.loads((copy / "meta/info.json").read_text())
    for feature in (*info["features"].values(), *wanted["features"].values()):
        feature["info"] = {key: own for key, own in feature.get("info", {}).items() if not key.startswith("video.")}
    assert info == wanted | {"storage_format": "beam_envlog"} and list(info["features"]) == list(wanted["features"])
    assert meta["meta/tasks.parquet"] == (copy / "meta/tasks.parquet").read_bytes()
    listed = pq.read_table(io.BytesIO(meta[path := "meta/episodes/chunk-000/file-000.parquet"]))
    assert listed.to_pydict() == pq.read_table(copy / path, columns=listed.column_names).to_pydict()
    statistics, wanted = json.loads(meta["meta/stats.json"]), json.loads((copy / "meta/stats.json").read_text())
    assert statistics.keys() == wanted.keys()
    for key, name in ((own, name) for own, measures in wanted.items() for name in measures):
        np.testing.assert_allclose(
            statistics[key][name], wanted[key][name], atol=2e-3 * ("depth" in key) + 1e-9, err_msg=key
        )

    table = pq.read_table(sorted(copy.glob("data/*/*.parquet"))).to_pydict()
    rows = pickle.loads(pickle.dumps(mixture.rows({"action": [-1, 0, 3]})))(range(len(mixture)))
    for key in table.keys() - {"action"}:
        assert [row[key].tolist() for row in rows] == table[key], key
    for number, row in enumerate(rows):
        own = [index for index in table["index"] if table["episode_index"][index] == row["episode_index"]]
        assert row["action"].tolist() == [table["action"][np.clip(number + by, own[0], own[-1])] for by in (-1, 0, 3)]
        assert row["action_is_pad"].tolist() == [number + by not in own for by in (-1, 0, 3)]
    for name in open_episodes(copy)[0].steps["observation"]["images"]:
        frames = np.concatenate([own.steps["observation"]["images"][name] for own in open_episodes(copy)])
        np.testing.assert_array_equal([row[f"observation.images.{name}"] for row in rows], np.moveaxis(frames, -1, 1))


def test_weights_find_the_episodes_of_each_source(tmp_path):
    weighted = Mixture(open_episodes(recipe=mixed.write(tmp_path))._plan).weighted({"arm": 1, "aloha": 3})
    assert [(own.tolist(), weight) for own, weight in weighted] == [([0, 1], 3), ([2, 3, 4], 1)]


def test_drawn_splits_are_held_out_as_in_a_copy(tmp_path):
    episodes, shares = rollouts(tmp_path, 12), {"train": 0.5, "val": 0.5}
    write_episodes(episodes, tmp_path / "copy", splits=shares)
    mixture = Mixture(_train._plan(Recipe.of_flags([str(tmp_path / "in")], {"split": Given(shares)})))
    trained = [own.steps["action"][0].tolist() for own in open_episodes(tmp_path / "copy", split="train")]
    assert 0 < len(trained) < len(episodes)
    assert [row["action"].tolist() for row in mixture.rows({})(mixture.firsts)] == trained


def test_sources_with_other_features_are_refused_by_name(tmp_path):
    mixed.write(tmp_path)
    episodes = open_episodes([tmp_path / "aloha", tmp_path / "arm"]).apply(source_fps=10).apply(set="task='go'")
    with pytest.raises(UsageError, match=r"aloha has observation.qpos and .*arm has not"):
        Mixture(episodes._plan)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Give the arguments of lerobot-train"),
        (["--", "--dataset.root", "x"], "Leave out --dataset.root"),
        (["--", "--dataset.streaming=true"], "Leave out --dataset.streaming"),
        (["--", "--policy.type=act"], "LeRobot, which is not installed"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_any_reading(arguments, cause):
    assert cause in cli("train", "nowhere", *arguments, status=2).stderr


@pytest.mark.parametrize("version", ["0.4.4", "0.8.0"])
def test_another_release_of_lerobot_is_refused(version, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    with pytest.raises(UsageError, match=f"{version} is installed"):
        _train._require_lerobot()
