"""An append follows its lists, and its history says how."""

import json
import shutil

import numpy as np
import pytest
from support import cli, manifest, snapshot

from beam_envlog import Episode, UsageError, open_episodes, write_episodes
from beam_envlog._video import _encoding


def record(folder, seeds):
    def episode(number, seed):
        state, frames = np.random.default_rng(seed).normal(size=(6, 4)), np.full((6, 16, 16, 3), 20 * seed, np.uint8)
        steps = {"observation": {"state": state, "front": frames}, "action": -state}
        return Episode(steps, id=f"{folder.name}/{number}", metadata={"task": "go"}, final_step="action").replace(
            fps=10
        )

    write_episodes(map(episode, range(len(seeds)), seeds), folder, overwrite=True)
    return folder


@pytest.fixture
def source(tmp_path):
    return record(tmp_path / "day", range(4))


@pytest.fixture
def update(source, tmp_path, out):
    def run(*steps, sources=source, to="parquet"):
        """Each step is a flag's name and its value, which for a list is the text of its file."""
        episodes = open_episodes(sources)
        for number, (name, value) in enumerate(steps):
            if name in ("ids", "exclude_ids", "label"):
                (file := tmp_path / f"{number}.csv").write_text(value)
                value = file
            episodes = episodes.apply(**{name: value})
        write_episodes(episodes, out, format=to, append=True, **{"video": "lossless"} if to == "lerobot" else {})
        found = open_episodes(out)
        return {own.id: own.steps["task"][0] if to == "lerobot" else own.metadata["task"] for own in found}

    return run


def changes(out):
    entries = manifest(out)["history"][1:]
    return [{name: own["ids"] for name, own in entry.items() if isinstance(own, dict)} for entry in entries]


def test_ticks_and_labels_come_and_go_and_a_label_touches_no_video(update, out, monkeypatch):
    first = update(to="lerobot")
    videos = snapshot(out / "videos")
    with monkeypatch.context() as patch:
        patch.setattr(_encoding, "encode", None)
        assert update(("label", "episode_id,task\nday/1,stop"), to="lerobot") == first | {"day/1": "stop"}
        assert (update(to="lerobot"), snapshot(out / "videos")) == (first, videos)
        assert list(update(("exclude_ids", "day/0"), to="lerobot")) == ["day/1", "day/2", "day/3"]
        assert manifest(out)["filters"][0] == {"name": "exclude 1 listed id", "dropped": 1}
    assert list(update(("ids", "day/0\nday/3"), to="lerobot")) == ["day/3", "day/0"]
    assert manifest(out)["episodes"] == {"read": 4, "written": 2, "filtered": 2, "damaged": 0}
    assert [entry["name"] for entry in manifest(out)["filters"] if entry["dropped"]] == ["keep 2 listed ids"]
    assert changes(out) == [
        *[{"relabelled": ["day/1"]}] * 2,
        {"removed": ["day/0"]},
        {"removed": ["day/1", "day/2"], "restored": ["day/0"]},
    ]


@pytest.mark.parametrize("workers", [1, 2])
def test_the_summary_and_inspect_name_what_changed(workers, source, tmp_path, out):
    cli("convert", source, "-o", out)
    (tmp_path / "ticks.txt").write_text("day/2")
    (tmp_path / "tasks.csv").write_text("episode_id,task\nday/1,stop")
    call = ("convert", source, "-o", out, "--append", "--exclude-ids", tmp_path / "ticks.txt", "--workers", workers)
    assert "Change    1 removed: day/2" in cli(*call, "--dry-run").stdout
    assert "  1 removed: day/2\n  1 relabelled: day/1\n" in cli(*call, "--label", tmp_path / "tasks.csv").stdout
    assert "UTC, 3 episodes: 1 removed: day/2; 1 relabelled: day/1" in cli("inspect", out).stdout
    assert json.loads(cli("inspect", out, "--json").stdout)["sources"][0]["history"] == manifest(out)["history"]


@pytest.mark.parametrize("to", ["parquet", "lerobot"])
def test_an_episode_whose_source_is_gone_is_relabelled_and_never_removed(to, update, source, tmp_path, out):
    update(("exclude_ids", "day/3"), to=to)
    away, others = source.rename(tmp_path / "away"), {"sources": record(tmp_path / "next", [7]), "to": to}
    label = ("label", "episode_id,task\nday/1,stop")
    assert update(label, **others) == {"day/0": "go", "day/1": "stop", "day/2": "go", "next/0": "go"}
    assert "no longer leave out day/3" in manifest(out)["remarks"][-1]
    before = snapshot(out)
    with pytest.raises(UsageError, match="would remove day/0, which no listed source has"):
        update(("exclude_ids", "day/0"), label, **others)
    with pytest.raises(UsageError, match=r"changed for day/1.*the output alone cannot show"):
        update(**others)
    assert snapshot(out) == before
    assert update(sources=away.rename(source), to=to) == dict.fromkeys(
        ["next/0", *(f"day/{n}" for n in range(4))], "go"
    )


def test_a_label_that_a_later_step_looks_at_decides_anew(update, out):
    where = "where", "metadata.task != 'bad'"
    assert list(update(("label", "episode_id,task\nday/0,bad"), where)) == ["day/1", "day/2", "day/3"]
    assert list(update(("label", "episode_id,task\nday/1,bad"), where)) == ["day/2", "day/3", "day/0"]
    assert manifest(out)["filters"] == [{"name": "where metadata.task != 'bad'", "dropped": 1}]


def test_a_list_after_a_step_that_changes_rows_is_followed(update, out):
    update(("every", 2), ("exclude_ids", "episode_id,num_steps\nday/0,3"))
    assert list(update(("every", 2), ("exclude_ids", "episode_id,num_steps\nday/2,3"))) == ["day/1", "day/3", "day/0"]
    assert changes(out) == [{"added": ["day/0"], "removed": ["day/2"]}]


def test_a_new_row_that_names_nothing_is_refused(update):
    update()
    with pytest.raises(UsageError, match="match no episode, such as 'day/9'"):
        update(("exclude_ids", "day/9"))


def test_an_id_of_the_output_keeps_its_meaning_when_ids_collide(update, tmp_path, out):
    first, second = (record(tmp_path / f"day{day}" / "pick", [2 * day, 2 * day + 1]) for day in (1, 2))
    update(("exclude_ids", "pick/0"), sources=first)
    ids = ["pick/1", *(episode.id for episode in open_episodes([first, second])[2:])]
    assert list(update(("exclude_ids", "pick/0"), sources=[first, second])) == ids
    shutil.rmtree(second)
    assert "pick/1" not in update(("exclude_ids", "pick/0\npick/1"), sources=first)
