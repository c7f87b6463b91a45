"""Outputs of dead380 follow their lists, and know their sources again.

`fingerprinted` is that release's `convert walk.hdf5 --append --where "max(action) != 2"`, of `walks(path, [1, 2, 3,
4])`.
"""

import shutil

import h5py
import numpy as np
import pytest
from compatibility import growing
from support import DATA, cli, lerobot, manifest

from beam_envlog import open_episodes

KEPT = DATA / "format-2-last"


def walks(path, values):
    with h5py.File(path, "w") as file:
        file["observations"] = file["actions"] = np.repeat(np.float32(values), 3)[:, None]
        file["rewards"], file["terminals"] = np.zeros((2, 3 * len(values)))
        file["timeouts"] = np.arange(3 * len(values)) % 3 == 2


def test_a_rewritten_source_is_known_by_its_fingerprints(tmp_path, out):
    shutil.copytree(KEPT / "fingerprinted", out)
    call = ("convert", source := tmp_path / "walk.hdf5", "-o", out, "--append", "--where", "max(action) != 2")
    walks(source, [1, 2, 3, 9])
    assert "walk.hdf5/3 has changed" in cli(*call, status=2).stderr
    walks(source, [2, 3, 4, 5])
    assert "new, 1 episode." in cli(*call).stdout
    (ticks := tmp_path / "ticks.txt").write_text(open_episodes(source)[1].key)
    cli(*call, "--exclude-ids", ticks)
    found = {episode.id: episode.steps["action"][0, 0] for episode in open_episodes(out)}
    assert found == {"walk.hdf5/0": 1, "walk.hdf5/3": 4, "walk.hdf5/3~2": 5}
    assert manifest(out)["episodes"] == {"read": 5, "written": 3, "filtered": 2, "damaged": 0}


def test_ticks_of_then_and_now_are_followed(tmp_path):
    old, fresh = shutil.copytree(KEPT / "growing" / "steps", tmp_path / "old"), tmp_path / "fresh"
    growing.lay_out_sources(tmp_path, shards=4)
    (tmp_path / "ids.txt").write_text(open_episodes(old)[2].id)
    for output in (old, fresh):
        cli("convert", "log", "-o", output, *growing.DATASETS["steps"], "--append", cwd=tmp_path)
    appended, expected = ({e.id: e.replace(index=0) for e in open_episodes(output)} for output in (old, fresh))
    assert (appended, manifest(old)["episodes"]) == (expected, manifest(fresh)["episodes"])
    assert [manifest(old)["history"][0][name]["count"] for name in ("removed", "restored")] == [1, 1]


@pytest.mark.parametrize("release", ["format-2", "format-2-last"])
def test_a_task_is_corrected_by_the_outputs_key(release, tmp_path, out):
    shutil.copytree(DATA / release / "lerobot", out)
    before = list(open_episodes(out))
    (tasks := tmp_path / "tasks.csv").write_text(f"episode_id,key,task\n{before[1].id},{before[1].key},stop")
    cli("convert", lerobot("v30_video"), "-o", out, "--format", "lerobot", "--append", "--label", tasks)
    after = list(open_episodes(out))
    assert (after[::2], after[1].id, set(after[1].steps["task"])) == (before[::2], before[1].id, {"stop"})
