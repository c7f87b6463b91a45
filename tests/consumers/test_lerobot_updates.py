"""The real LeRobot scores our output, and loads its frames, tasks and scores after an update and after a shuffle."""

import pickle
import subprocess

import numpy as np
from environments import SCRIPTS, python
from formats.robots import robot
from updating import update

from beam_envlog import open_episodes, write_episodes

OPTIONS = {"format": "lerobot", "fps": 10, "video": "lossless"}


def demo(number, task=None):
    episode = robot(number, 4, action=np.stack([100 * number + np.arange(4), np.ones(4)], axis=1).astype("f4"))
    return episode.replace(metadata={"task": task or f"task {number}"}, split="val" if number == 3 else "train")


def test_scores_and_frames_after_an_update_and_a_shuffle(tmp_path):
    answer, out, copy = (tmp_path / name for name in ("answer", "out", "copy"))
    write_episodes(map(demo, range(4)), out, **OPTIONS)
    command = [*python("lerobot"), SCRIPTS / "score_lerobot.py", answer, out, copy]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as peer:
        assert "scored\n" in peer.stdout
        update(out, removed=[0], patched=[demo(2, "wipe")], added=[demo(4)], **OPTIONS)
        write_episodes(open_episodes(out), copy, **OPTIONS, shuffle=True, seed=3, repo_id="me/copy")
        peer.communicate("\n", timeout=600)
    assert peer.returncode == 0
    episodes = {own.id: own for own in (demo(1), demo(2, "wipe"), demo(3), demo(4))}
    for folder, loaded in zip((out, copy), pickle.loads(answer.read_bytes())):
        wanted = [episodes[own.id] for own in open_episodes(folder)]
        assert loaded["info"] == {"model": "m"}
        assert sorted(loaded["pairs"]) == [(mark, mark) for mark in (201, 202, 301, 302)]
        assert loaded["tasks"] == [own.metadata["task"] for own in wanted for _ in range(4)]
        assert np.array_equal(loaded["pictures"], np.concatenate([own.steps["observation"]["front"] for own in wanted]))
