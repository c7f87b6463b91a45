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


def listing(folder, text):
    (file := folder / "ids.txt").write_text(text)
    return file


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


def test_a_copy_with_a_list_takes_its_originals_recipe_and_no_other(update, source, tmp_path, out):
    def append(sources, excluded, **steps):
        episodes = open_episodes(sources).apply(exclude_ids=listing(tmp_path, excluded)).apply(**steps)
        write_episodes(episodes, copy, append=True, splits=splits)
        return {own.id: (own.num_steps, own.split) for own in open_episodes(copy)}

    copy, splits, later = tmp_path / "copy", {"a": 0.5, "b": 0.5}, record(tmp_path / "next", [7])
    write_episodes(open_episodes(source).apply(every=2), out, splits=splits)
    write_episodes(open_episodes([source, later]).apply(every=2), tmp_path / "fresh", splits=splits)
    fresh = {own.id: (own.num_steps, own.split) for own in open_episodes(tmp_path / "fresh")}
    write_episodes(open_episodes(out).apply(exclude_ids=listing(tmp_path, "day/1")), copy)
    shutil.rmtree(out)
    with pytest.raises(
        UsageError, match=r"`KeepEvery` has been left out.*would lose day/[023], day/[023], day/[023], whose"
    ):
        append(later, "day/1", where="num_steps > 0")
    assert append(later, "day/1", every=2) == {id: own for id, own in fresh.items() if id != "day/1"}
    assert manifest(copy)["episodes"] == {"read": 5, "written": 4, "filtered": 1, "damaged": 0}
    assert append([source, later], "day/2", every=2) == {id: own for id, own in fresh.items() if id != "day/2"}


def test_a_copy_whose_episodes_cannot_be_traced_refuses_its_originals_sources(update, source, tmp_path, out):
    update(("every", 2))
    write_episodes(open_episodes(out, max_episode_steps=2), tmp_path / "copy")
    with pytest.raises(UsageError, match="was made from another output"):
        write_episodes(open_episodes(source, max_episode_steps=2), tmp_path / "copy", append=True)


def test_overwriting_refuses_an_id_that_has_gone_to_another_episode(update, source, tmp_path, out):
    update(("exclude_ids", "day/1"))
    write_episodes(open_episodes(source).apply(exclude_ids=listing(tmp_path, "day/1")), out, overwrite=True)
    record(source, [0, 2, 3])
    with pytest.raises(UsageError, match=r"'day/1' now names the episode that .* knows as 'day/2'"):
        write_episodes(open_episodes(source).apply(exclude_ids=listing(tmp_path, "day/1")), out, overwrite=True)


def test_pieces_keep_their_ids_in_a_copy_and_in_lists(update, tmp_path, out):
    def follow():
        write_episodes(open_episodes(out), tmp_path / "copy", append=True)
        return [own.id for own in open_episodes(tmp_path / "copy")]

    cut = "cut_at", "action[:, 0] == max(action[1:5, 0])"
    ids = list(update(cut))
    assert follow() == ids
    assert len(ids) == 8
    assert set(update(("exclude_ids", f"{ids[1]}\nday/2"), cut)) == {ids[0], *ids[2:4], *ids[6:]}
    assert changes(out) == [{"removed": ["day/2"], "replaced": ["day/0"]}]
    assert follow() == ids
    assert update(("label", f"episode_id,task\n{ids[1]},stop"), cut) == dict.fromkeys(ids, "go") | {ids[1]: "stop"}
    assert set(update(("ids", f"{ids[1]}\nday/3"), cut)) == {ids[1], *ids[6:]}


def test_a_label_may_not_move_an_episode_to_a_group_of_another_split(source, tmp_path, out):
    def append(scenes):
        (file := tmp_path / "scenes.csv").write_text(
            "episode_id,scene\n" + "".join(f"day/{n},{scene}\n" for n, scene in enumerate(scenes))
        )
        episodes = open_episodes(source).apply(label=file)
        write_episodes(episodes, out, append=True, splits={"a": 0.5, "b": 0.5}, split_by="metadata.scene")
        return {own.metadata["scene"]: own.split for own in open_episodes(out)}

    splits = append([0, 1, 2, 3])
    other = next(scene for scene in splits if splits[scene] != splits[0])
    with pytest.raises(UsageError, match="change the value of `split_by=` for day/0"):
        append([other, 1, 2, 3])
    shutil.rmtree(source), record(source, [0, 1, 2])
    with pytest.raises(UsageError, match="change the value of `split_by=` for day/3"):
        append([0, 1, 2, 0])


def test_notes_name_the_episodes_that_an_append_cannot_follow(update, source, tmp_path, out):
    where = "where", "metadata.task != 'bad'"
    update(("label", "episode_id,task\nday/3,bad"), where)
    record(source, [0, 1])
    assert list(update(("label", "episode_id,task\n"), where, sources=[source, record(tmp_path / "next", [7])])) == [
        *("day/0", "day/1", "day/2", "next/0")
    ]
    gone, retried = manifest(out)["remarks"]
    assert gone.startswith("The sources no longer have day/2.")
    assert retried.startswith("The lists have changed for day/3, which a step had dropped.")
