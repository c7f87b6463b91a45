"""`--ticks` applies a review after every other step, and the viewer knows when a job reads its own file."""

import numpy as np
import pytest
from support import cli

from beam_envlog import Episode, UsageError, open_episodes, write_episodes
from beam_envlog._analysis.viewer._ticks import Ticks
from beam_envlog._lists._id_files import ListRow
from beam_envlog._recipe._recipe import Given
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
