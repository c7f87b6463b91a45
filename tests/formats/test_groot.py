"""`--preset groot`. GR00T's own loader is not run; these tests do the lookups that its source does."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from formats.robots import robot
from support import cli, convert, expects, lerobot, manifest

from beam_envlog import write_episodes

ARM = {"arm": {"start": 0, "end": 1}, "gripper": {"start": 1, "end": 2}}


def meta(folder, name):
    return json.loads((folder / "meta" / f"{name}.json").read_text())


def assert_groot_finds_everything(folder):
    info, modality, statistics = (meta(folder, name) for name in ("info", "modality", "stats"))
    assert info["codebase_version"] == "v2.1"
    lines = {name: (folder / "meta" / f"{name}.jsonl").read_text().splitlines() for name in ("episodes", "tasks")}
    tasks = {task["task_index"] for task in map(json.loads, lines["tasks"])}
    tables = []
    for episode in map(json.loads, lines["episodes"]):
        place = {"episode_chunk": 0, "episode_index": episode["episode_index"]}
        tables.append(table := pq.read_table(folder / info["data_path"].format(**place)).to_pydict())
        for camera in modality["video"].values():
            assert info["features"][camera["original_key"]]["dtype"] == "video"
            assert (folder / info["video_path"].format(**place, video_key=camera["original_key"])).is_file()
        for annotation in modality["annotation"].values():
            assert set(table[annotation["original_key"]]) <= tasks
    for name, key in (("state", "observation.state"), ("action", "action")):
        values = np.concatenate([table[key] for table in tables])
        assert set(statistics[key]) == {"mean", "std", "min", "max", "q01", "q99"}
        for group in modality[name].values():
            places = np.arange(group["start"], group["end"])
            np.testing.assert_allclose(np.array(statistics[key]["mean"])[places], values[:, places].mean(axis=0), 1e-5)


@pytest.fixture
def source(tmp_path):
    write_episodes([robot(0), robot(1)], tmp_path / "source")
    return tmp_path / "source"


def test_groups_are_written_kept_by_a_copy_and_replayed(source, tmp_path):
    flags = "--preset=groot", "--fps=10", "--groups=arm=0:1,gripper=1,state.base=2:3"
    cli("convert", source, "-o", out := tmp_path / "out", *flags)
    assert_groot_finds_everything(out)
    modality = meta(out, "modality")
    assert (modality["state"], modality["action"]) == (ARM | {"base": {"start": 2, "end": 3}}, ARM)
    assert modality["video"] == {"front": {"original_key": "observation.images.front"}}
    assert meta(out, "info")["features"]["observation.images.front"]["info"]["video.codec"] == "h264"
    cli("verify", out)
    for name, more in {"copy": [out, "--preset=groot", "--where=index > 0"], "replay": ["--recipe", out]}.items():
        assert "modality" not in cli("convert", *more, "-o", tmp_path / name).stderr
        assert meta(tmp_path / name, "modality") == modality


def test_an_append_keeps_the_file(source, tmp_path):
    flags = "-o", tmp_path / "out", "--preset=groot", "--fps=10", "--groups=arm=0:1,gripper=1:2", "--append"
    cli("convert", source, *flags)
    write_episodes([robot(2)], tmp_path / "more")
    cli("convert", source, tmp_path / "more", *flags)
    assert manifest(tmp_path / "out")["episodes"]["written"] == 3 and meta(tmp_path / "out", "modality")["state"] == ARM
    assert_groot_finds_everything(tmp_path / "out")


def test_the_groups_of_a_source_stay_while_its_fields_do(tmp_path):
    source = shutil.copytree(lerobot("v21_video"), tmp_path / "source")
    (source / "meta" / "modality.json").write_text(json.dumps({"state": ARM, "action": ARM}))
    result = cli("convert", source, "-o", tmp_path / "out", "--preset=groot", "--set=action=concat(action, action)")
    assert_groot_finds_everything(tmp_path / "out")
    width = meta(tmp_path / "out", "info")["features"]["action"]["shape"][0]
    modality = meta(tmp_path / "out", "modality")
    assert (modality["state"], modality["action"]) == (ARM, {"action": {"start": 0, "end": width}})
    assert "has all of action as one group" in result.stderr and "Name its parts with --groups" in result.stderr


@expects("lossy")
def test_the_sink_takes_the_preset(source, tmp_path):
    convert(source, tmp_path / "out", to="lerobot", fps=10, preset="groot", groups={"arm": (0, 1), "gripper": "1:2"})
    assert meta(tmp_path / "out", "modality")["action"] == ARM


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--preset=groot", "--groups=arm=0:3"], "arm ends at 3, and action has 2 dimensions"),
        (["--preset=groot", "--groups=arm=3:1"], "arm is a range such as 0:6"),
        (["--preset=groot", "--drop=observation/state"], "a vector of two or more numbers called observation/state"),
        (["--preset=groot", "--lerobot-version=3.0"], "GR00T reads no later one"),
        (["--preset=groot", "--video=none"], "only from videos"),
        (["--format=lerobot", "--groups=arm=0:1"], "--groups does nothing without --preset groot"),
    ],
)
def test_what_groot_could_not_use_is_refused_before_any_work(flags, cause, source, tmp_path):
    assert cause in cli("convert", source, "-o", tmp_path / "out", "--fps=10", *flags, status=2).stderr
    assert not (tmp_path / "out").exists()
