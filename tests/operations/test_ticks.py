"""`--ticks` applies a review after every other step, and the viewer knows when a job reads its own file."""

import re
import shutil

import numpy as np
import pytest
from support import cli

from beam_envlog import Episode, UsageError, open_episodes, write_episodes
from beam_envlog._analysis.viewer._ticks import Ticks
from beam_envlog._lists._id_files import ListRow
from beam_envlog._model import _tree
from beam_envlog._model._episode import place_of
from beam_envlog._model._legend import Legend, Note
from beam_envlog._recipe._recipe import Given
from beam_envlog.operations._converting._fields import FlattenField
from beam_envlog.operations._converting._windows import StackFrames
from beam_envlog.operations._editing import _task_trail
from beam_envlog.pipelines._viewing import _review

TICKS = "Week 3\nepisode_id,ticked,task,note,,grade\n,,,a heading of mine\nrun/4,yes,,,,1\nrun/3,no,wipe,12,loose,2\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    def episode(n):
        return Episode.from_rollout(
            np.ones((3, 2)) * n, np.zeros(3), np.ones(3) * n, id=f"run/{n}", metadata={"task": "pick"}
        )

    write_episodes(map(episode, range(5)), tmp_path / "data")
    (tmp_path / "ticks.csv").write_text(TICKS)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def marks(episodes):
    return {own.id: (own.metadata["task"], own.metadata.get("note")) for own in episodes}


def test_no_episode_takes_a_ticked_ones_place_and_no_filter_sees_a_corrected_task(folder):
    cli("convert", "data", "-o", "out", "--ticks", "ticks.csv", "--top", 3, "--where", "metadata.task == 'pick'")
    assert marks(open_episodes("out")) == {"run/2": ("pick", None), "run/3": ("wipe", "12")}
    assert marks(open_episodes("data").apply(top=3).apply(ticks="ticks.csv")) == marks(open_episodes("out"))
    assert marks(open_episodes(recipe="out")) == marks(open_episodes("out"))


def test_an_append_follows_it(folder):
    job = ("convert", "data", "-o", "out", "--every", 2, "--ticks", "ticks.csv", "--append")
    cli(*job)
    (folder / "ticks.csv").write_text("episode_id,ticked,task\nrun/0,x,\nrun/4,,pour\n")
    cli(*job)
    assert marks(open_episodes("out")) == {f"run/{n}": ("pour" if n == 4 else "pick", None) for n in range(1, 5)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("episode_id,task\nrun/1,wipe", "no column ticked"),
        ("episode_id,ticked\n,yes", "has no episode_id"),
        ("episode_id,ticked,task,Task\nrun/1,no,a,b", "two columns are called task"),
        ("episode_id,ticked,task\nrun/1,no,a\nrun/1,no,b", "two rows for run/1 disagree"),
        ("episode_id,ticked\nrun/9,yes", "match no episode"),
    ],
)
def test_a_file_that_leaves_something_open_is_refused(text, cause, folder):
    (folder / "ticks.csv").write_text(text)
    with pytest.raises(UsageError, match=cause):
        list(open_episodes("data").apply(ticks="ticks.csv"))


def test_a_mark_changes_nothing_else_in_the_file(folder):
    ticks = Ticks("ticks.csv")
    ticks.change([ListRow("run/4"), ListRow("run/1", "", 4)], {"ticked": ""})
    ticks.change([ListRow("run/0", "data", 4)], {"note": "=x"})
    assert (folder / "ticks.csv").read_text().replace('"', "").splitlines() == [
        "Week 3",
        "episode_id,ticked,task,note,,grade,source,num_steps,key",
        ",,,a heading of mine,,,,,",
        "run/4,no,,,,1,,,",
        "run/3,no,wipe,12,loose,2,,,",
        "run/0,no,,'=x,,,data,4,",
    ]
    ticks.change([ListRow("run/0", "data", 4)], {"note": ""})
    assert "run/0" not in (folder / "ticks.csv").read_text()


@pytest.mark.parametrize(
    ("steps", "left", "refusal"),
    [
        ("[{exclude-ids: ticks.csv}, {label: ticks.csv}, {every: 2}]", ["every"], None),
        ("[{top: 2}, {ticks: ticks.csv}]", ["top"], None),
        ("[{exclude-ids: ticks.csv}, {top: 2}]", None, "before the step 'top 2"),
        ("[{label: ticks.csv}, {where: metadata.task == 'pick'}]", None, "before the step"),
        ("[{ids: ticks.csv}]", None, "to pick its episodes"),
    ],
)
def test_the_viewer_takes_its_own_file_out_of_a_recipe(steps, left, refusal, folder):
    (folder / "recipe.yaml").write_text(f"sources: [data]\nsteps: {steps}\n")
    given = {"recipe": Given("recipe.yaml", ["recipe.yaml"])}
    if refusal:
        with pytest.raises(UsageError, match=refusal):
            _review.of_command([], given)
    else:
        review = _review.of_command([], given)
        assert [own.declared.flag.key for own in review.recipe.written] == left
        assert review.is_applied_by_recipe == ("top" in left)


@pytest.mark.parametrize(
    ("flags", "kept"),
    [([], ["take#0", "take#2"]), (["--max-episode-steps", 2], ["take#0#0", "take#0#2", "take#2#0", "take#2#2"])],
)
@pytest.mark.parametrize("has_keys", [True, False])
def test_an_id_may_end_like_that_of_a_piece(flags, kept, has_keys, folder):
    equal = [Episode.from_rollout(np.ones((3, 2)), np.zeros(3), np.ones(3), id=f"take#{n}") for n in range(3)]
    write_episodes(equal, "takes")
    rows = [ListRow(own.id, key=own.key * has_keys) for own in open_episodes("takes")]
    ticks = Ticks("takes.csv")
    for row, tick in ((rows[0], "yes"), (rows[0], ""), (rows[1], "yes")):
        ticks.change([row], {"ticked": tick})
    assert [ticks.marks_of(row)["ticked"] for row in rows] == [False, True, False]
    cli("convert", "takes", "-o", "out", "--workers", 1, "--ticks", "takes.csv", *flags, cwd=folder)
    assert [own.id for own in open_episodes("out")] == kept


@pytest.mark.parametrize(
    ("flags", "refusal"),
    [
        (["--label", "ticks.csv", "--where", "metadata.task == 'wipe'"], "--label reads .*ticks.csv before the step"),
        (["--label", "ticks.csv"], "the column grade"),
        (["--exclude-ids", "ticks.csv", "--top", 3], "--exclude-ids reads .*ticks.csv before the step 'top 3"),
        (["--ids", "ticks.csv", "--top", 3], "--ids reads .*ticks.csv before the step 'top 3"),
    ],
)
def test_the_viewer_refuses_a_flag_with_its_own_file_that_its_command_would_lose(flags, refusal, folder):
    (folder / "ticks.csv").write_text("episode_id,ticked,task,grade\nrun/4,yes,,\nrun/3,no,wipe,2\n")
    assert re.search(refusal, cli("view", "data", *flags, status=2).stderr)


def instructed(folder, old="old", name="language_instruction"):
    def episode(n):
        texts, rows = np.array([old] * 4, object), np.ones((4, 2), np.float32) * n
        steps = {"observation": {"state": rows}, "action": rows, "reward": np.ones(4, np.float32)}
        steps["low_level_instruction"] = np.array(["reach"] * 4, object) if old else rows
        (steps["observation"] if "/" in name else steps)[name.rpartition("/")[2]] = texts
        return Episode(steps, id=f"run/{n}")

    write_episodes(map(episode, range(2)), folder / "said")
    (folder / "new.csv").write_text("episode_id,ticked,task\nrun/1,no,NEW\n")


def texts_in(episodes):
    leaves = ((own.id, path, column) for own in episodes for path, column in _tree.leaves(own.steps))
    return {(id, _tree.name_of(path)): column.tolist() for id, path, column in leaves if column.dtype == object}


@pytest.mark.parametrize("old", ["old", ""])
@pytest.mark.parametrize(
    ("name", "flags", "field", "first_row"),
    [
        ("language_instruction", "--window 3", "language_instruction", ["NEW"] * 3),
        ("language_instruction", "--window 5 --pad", "language_instruction", ["NEW"] * 4 + [""]),
        ("language_instruction", "--rename language_instruction=prompt", "prompt", "NEW"),
        ("language_instruction", "--window 2 --rename language_instruction=a/b", "a/b", ["NEW"] * 2),
        ("language_instruction", "--set prompt=language_instruction --drop language_instruction", "prompt", "NEW"),
        ("language_instruction", "--set prompt=language_instruction", "language_instruction", "NEW"),
        ("language_instruction", "--set prompt=language_instruction", "prompt", "NEW"),
        ("observation/task", "--stack-frames 2 --drop low_level_instruction", "observation/task", ["NEW"] * 2),
    ],
)
def test_a_corrected_task_reaches_the_field_that_held_it(name, flags, field, first_row, old, folder):
    instructed(folder, old, name)
    cli("convert", "said", "-o", "out", "--ticks", "new.csv", *flags.split())
    found = texts_in(open_episodes("out"))
    assert found["run/1", field][0] == first_row
    assert set(np.ravel(found["run/0", field])) <= {old, ""}
    assert set(np.ravel(found.get(("run/1", "low_level_instruction"), []))) <= {"reach", ""}
    assert not any(own.metadata for own in open_episodes("out"))
    assert texts_in(open_episodes(recipe="out")) == found


@pytest.mark.filterwarnings("ignore:Episodes that lost their last action")
@pytest.mark.parametrize("old", ["old", ""])
@pytest.mark.parametrize("name", ["observation/prompt", "observation/task"])
def test_it_follows_a_task_into_the_next_observation(name, old, folder):
    instructed(folder, old)
    moved = open_episodes("said").apply(drop="low_level_instruction").apply(rename={"language_instruction": name})
    found = texts_in(moved.apply(transitions=1).apply(ticks="new.csv"))
    assert {*found["run/1", name], *found["run/1", f"next_{name}"]} == {"NEW"}


def test_a_label_leaves_a_task_that_was_renamed_before_it(folder):
    instructed(folder)
    moved = open_episodes("said").apply(rename={"language_instruction": "observation/prompt"})
    assert set(texts_in(moved.apply(label="new.csv"))["run/1", "observation/prompt"]) == {"old"}


def test_padding_stays_blank_without_its_mask_or_is_refused(folder):
    def corrected():
        return texts_in(open_episodes("said").apply(window=3, pad=True).apply(drop="mask").apply(ticks="new.csv"))

    instructed(folder)
    assert corrected()["run/1", "language_instruction"] == [["NEW"] * 3, ["NEW", "", ""]]
    shutil.rmtree("said")
    instructed(folder, "")
    with pytest.raises(UsageError, match="only the field mask tells"):
        corrected()


@pytest.mark.parametrize(
    ("change", "is_known"),
    [(lambda texts: texts, True), (lambda texts: "Do " + texts, False), (lambda texts: np.ones(len(texts)), False)],
)
def test_what_a_function_made_of_the_task_is_corrected_or_refused(change, is_known, folder):
    def function(episode):
        steps = dict(episode.steps)
        return episode.replace(steps={"prompt": change(steps.pop("language_instruction")), **steps})

    instructed(folder)
    episodes = open_episodes("said").apply(map=function)
    if is_known:
        assert texts_in(episodes.apply(ticks="new.csv"))["run/1", "prompt"] == ["NEW"] * 4
    else:
        with pytest.raises(UsageError, match="computed prompt from the old task"):
            list(episodes.apply(ticks="new.csv"))


def test_a_task_that_a_function_has_made_tokens_is_refused(folder):
    def function(episode):
        return episode.replace(steps={**episode.steps, "language_instruction": np.ones((4, 8), int)})

    instructed(folder)
    with pytest.raises(UsageError, match="computed language_instruction from the old task"):
        list(open_episodes("said").apply(map=function).apply(ticks="new.csv"))


def test_a_numbered_task_keeps_its_type_in_a_stack_and_is_refused_in_a_vector(folder):
    steps = {"observation": {"task": np.zeros(3, np.int32), "state": np.ones((3, 2))}, "action": np.ones(3)}
    block, _ = place_of(Episode(steps, id="run/1"))
    block = block.replace(legend=Legend.of({"observation/task": Note(labels=("old",))}))
    (stacked,) = StackFrames(2).apply(block)
    fixed = _task_trail.corrected(stacked, "NEW", follows=True)
    assert fixed.legend.note("observation/task").labels == ("old", "NEW")
    np.testing.assert_array_equal(fixed.columns["observation"]["task"], np.ones((3, 2), np.int32), strict=True)
    with pytest.raises(UsageError, match="computed observation from the old task"):
        _task_trail.corrected(FlattenField().edit(block), "NEW", follows=True)


def test_windows_of_a_lerobot_dataset_get_the_text_and_its_number(folder):
    instructed(folder)
    cli("convert", "said", "-o", "robot", "--format", "lerobot", "--fps", 10)
    (folder / "new.csv").write_text(f"episode_id,ticked,task\n{open_episodes('robot')[1].id},no,NEW\n")
    cli("convert", "robot", "-o", "late", "--ticks", "new.csv", "--window", 2)
    cli("convert", "robot", "-o", "early", "--label", "new.csv", "--window", 2)
    late, early = (open_episodes(name)[1] for name in ("late", "early"))
    assert late.steps["task"][0].tolist() == ["NEW", "NEW"]
    np.testing.assert_equal(late.steps, early.steps)
    assert late.metadata == early.metadata
