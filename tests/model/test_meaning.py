import json
import pickle
import shutil

import numpy as np
import pytest
from formats.robots import robot
from support import EXAMPLE, cli, expects, lerobot, manifest

from beam_envlog import Episode, UsageError, open_episodes, operations, write_episodes
from beam_envlog._model import _tasks
from beam_envlog._model._episode import block_of

JOINTS = ("shoulder", "elbow", "gripper")


def edited_copy(target, name="v30_image", **info):
    shutil.copytree(lerobot(name), target)
    (target / "meta/info.json").write_text(json.dumps(json.loads((target / "meta/info.json").read_text()) | info))
    return target


def test_each_episode_has_the_rate_and_the_names_of_its_own_source(tmp_path):
    sources = [
        edited_copy(tmp_path / "a"),
        edited_copy(tmp_path / "b", fps=30),
        shutil.copytree(EXAMPLE, tmp_path / "c"),
    ]
    episodes = open_episodes(sources)[:7]
    assert [episode.fps for episode in episodes] == [10, 10, 10, 30, 30, 30, None]
    assert [episode.names for episode in episodes[5:]] == [{"action": JOINTS, "observation/state": JOINTS}, {}]
    assert pickle.loads(pickle.dumps(episodes[4])).fps == 30
    assert operations.keep_every(episodes[4], 3).fps == 10
    assert open_episodes(sources[0], fields=["action"])[0].names == {"action": JOINTS}


def test_two_rates_are_refused_before_the_work(tmp_path, out):
    cli("convert", slow := edited_copy(tmp_path / "a"), "-o", tmp_path / "b", "--format", "lerobot", "--source-fps", 30)
    call = ("convert", slow, tmp_path / "b", "-o", out, "--format", "lerobot")
    assert "The sources have 10 and 30 frames a second" in cli(*call, status=2).stderr
    assert "would stretch its time" in cli(*call, "--fps", 30, status=2).stderr
    assert not out.exists()
    cli(*call, "--where", "index >= 3")
    assert manifest(out)["meaning"]["fps"] == 30


@pytest.mark.parametrize("to", ["parquet", "tfrecord", "lerobot", "minari"])
def test_a_rate_and_names_that_are_given_reach_every_format(to, out):
    given = {"fps": 15, "names": {"action": ["x", "y"]}, "metadata": {"task": "go"}, "terminated": True}
    episode = Episode.from_rollout(np.zeros((4, 3)), np.ones((3, 2)), np.ones(3), **given)
    write_episodes([episode], out, format=to)
    assert (open_episodes(out)[0].fps, open_episodes(out)[0].names) == (15, {"action": ("x", "y")})


def test_replace_takes_both_and_checks_them():
    episode = robot(0, cameras={}).replace(fps=5, names={"action": ["x", "y"], "observation/state": JOINTS})
    assert episode.replace(names={"action": ("u", "v")}).names == {"action": ("u", "v")}
    assert (episode.replace(fps=None).fps, episode.replace(names=None).names, episode.replace(id="a").fps) == (
        None,
        {},
        5,
    )
    for changes, message in [
        ({"fps": 0}, "positive number"),
        ({"names": {"action": JOINTS}}, "action has 2 dimensions, and 3 names"),
        ({"names": {"actoin": JOINTS}}, "Did you mean 'action'"),
        ({"names": {"action": "xy"}}, "a list of different texts"),
    ]:
        with pytest.raises(UsageError, match=message):
            episode.replace(**changes)


def task_of(episode):
    return _tasks.tasks_of(block_of(episode)).by_row[0]


def test_the_task_is_the_first_place_with_text_unless_another_was_set():
    def episode(metadata=None, **texts):
        return Episode({"action": [0, 1], **{name: [text] * 2 for name, text in texts.items()}}, metadata=metadata)

    both = episode({"task": "of metadata"}, language_instruction="long", task="short")
    assert task_of(both) == "short"
    assert task_of(episode({"task": "of metadata"}, task=" ")) == "of metadata"
    assert (task_of(episode(task="")), task_of(episode({"task": 3}))) == ("", None)
    assert task_of(both.with_steps(language_instruction=["new"] * 2)) == "new"
    assert task_of(both.replace(metadata={"task": "new"})) == "new"
    assert task_of(both.with_steps(action=[1, 1]).replace(metadata={"task": "of metadata", "more": 1})) == "short"
    assert task_of(operations.rename_fields(episode(task="old", note="new"), {"note": "instruction"})) == "new"


@expects("still holds another")
def test_the_task_that_was_set_last_is_the_one_that_lerobot_and_the_report_get(out, tmp_path):
    sets = ("--set", "task='first'", "--set", "metadata/language_instruction='last'")
    cli("convert", lerobot("v30_image"), "-o", tmp_path / "table", *sets)
    cli("convert", tmp_path / "table", "-o", out, "--format", "lerobot")
    assert {task for episode in open_episodes(out) for task in episode.steps["task"]} == {"last"}
    cli("stats", tmp_path / "table", "--report", tmp_path / "report.html")
    assert '"task":"last"' in (tmp_path / "report.html").read_text()
