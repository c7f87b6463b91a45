"""Recipes in which sources have steps of their own."""

import shutil

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to
from recipes import merged
from support import cli, expects, manifest, pipeline, snapshot

from beam_envlog import Episode, open_episodes, transforms, write_episodes

JOINTS = ("a", "b", "grip")


def test_the_example_gives_every_row_its_own_frame_action_and_task(out):
    result = cli("convert", "--recipe", merged.EXAMPLE / "recipe.yaml", "-o", out)
    episodes, rows = list(open_episodes(out)), []
    for episode in episodes:
        steps = episode.steps
        cameras = steps["observation"]["images"]
        for t in range(episode.num_steps):
            has_wrist = not cameras["wrist_is_null"][t]
            wrist = cameras["wrist"][t]
            assert merged.shown(wrist) == merged.shown(cameras["front"][t]) if has_wrist else wrist.max() < 3
            row = {"id": episode.id, "shown": merged.shown(cameras["front"][t]), "has_wrist": has_wrist}
            row |= {"task": steps["task"][t], "action": steps["action"][t].tolist()}
            rows.append(row | {"state": steps["observation"]["state"][t].tolist()})
    assert rows == merged.expected_rows()
    assert list(episodes[0].names["action"]) == list(episodes[0].names["observation/state"][:6]) == merged.JOINTS
    assert episodes[0].fps == 15
    assert "2 dropped by: where number not in [3, 7], in " in result.stdout
    assert "are reordered to [shoulder_pan" in result.stdout
    assert "warning" not in result.stderr


def arm(folder, names=JOINTS, field="state", count=3):
    """Joint a has the values 1xx, b 2xx and grip 3xx, in whatever order they are stored."""
    values = np.float32([100 * (1 + JOINTS.index(name)) for name in names or JOINTS]) + np.arange(4)[:, None]
    named = {"names": {f"observation/{field}": names}} if names else {}
    episodes = (
        Episode.from_rollout(
            {field: values + 10 * n}, np.zeros(4), np.full(4, n), id=f"{folder.name}/{n}", index=n, **named
        )
        for n in range(count)
    )
    write_episodes(episodes, folder, overwrite=True)


def run(folder, text, *flags, status=0):
    (folder / "recipe.yaml").write_text(text + "output: out\n")
    return cli("convert", "--recipe", folder / "recipe.yaml", "--workers", 1, *flags, status=status)


def firsts(folder, field):
    return {episode.id: episode.steps[field][0].tolist() for episode in open_episodes(folder / "out")}


def test_own_steps_see_the_stored_order_and_shared_steps_the_common_one(tmp_path):
    arm(tmp_path / "alice", count=1)
    arm(tmp_path / "bob", JOINTS[::-1], count=1)
    arm(tmp_path / "carol", ("b", "grip", "a"), "joints", count=1)
    arm(tmp_path / "dan", None, count=1)
    result = run(
        tmp_path,
        """
sources:
  - path: "*"
    steps:
      - set: own=0
  - path: bob
    steps:
      - set: own=observation.state[:, 0]
  - path: carol
    steps:
      - rename: {observation/joints: observation/state}
  - path: dan
    names: observation/state=grip,b,a
steps:
  - set: shared=observation.state[:, 0]
""",
    )
    assert firsts(tmp_path, "own") == {"alice/0": 0, "bob/0": 300, "carol/0": 0, "dan/0": 0}
    assert firsts(tmp_path, "shared") == {"alice/0": 100, "bob/0": 100, "carol/0": 100, "dan/0": 300}
    (remark,) = (line for line in result.stdout.splitlines() if "are reordered to [a, b, grip]" in line)
    assert "/bob" in remark and "/carol" in remark


def test_steps_run_as_often_as_and_in_the_order_in_which_they_are_written(tmp_path):
    arm(tmp_path / "alice", count=1)
    steps = "  - set: x=observation.state[:, 0]\n  - every: 2\n  - set: x=steps.x * 2\n  - where: num_steps == 2\n"
    run(tmp_path, f"sources: alice\nsteps:\n{steps}  - set: x=steps.x + 1\n  - rename: x=y\n  - set: x=steps.y * 2\n")
    assert open_episodes(tmp_path / "out")[0].steps["x"].tolist() == [402, 410]


def test_a_ranking_of_one_source_compares_only_its_episodes(tmp_path):
    arm(tmp_path / "alice", count=5)
    arm(tmp_path / "bob")
    run(tmp_path, "sources:\n  - alice\n  - path: bob\n    steps:\n      - top: 1\n")
    assert list(firsts(tmp_path, "reward")) == [*(f"alice/{n}" for n in range(5)), "bob/2"]


def test_steps_after_a_function_that_makes_new_episodes_still_know_their_source(tmp_path):
    arm(tmp_path / "alice", count=1)
    arm(tmp_path / "bob", count=1)
    code = "from beam_envlog import Episode\ndef anew(e): return Episode(dict(e.steps), id=e.id, index=e.index)"
    (tmp_path / "mine.py").write_text(code)
    own = "  - path: bob\n    steps:\n      - map: mine:anew\n      - set: reward=reward + 7\n"
    run(tmp_path, f"sources:\n  - alice\n{own}")
    assert firsts(tmp_path, "reward") == {"alice/0": 0, "bob/0": 7}


def test_a_field_that_one_source_drops_is_still_read_from_the_others(tmp_path):
    arm(tmp_path / "alice", count=1)
    arm(tmp_path / "bob", count=1)
    run(tmp_path, "sources:\n  - path: alice\n    steps: [{drop: observation/state}]\n  - bob\n")
    alice, bob = open_episodes(tmp_path / "out")
    assert "observation" not in alice.steps
    assert bob.steps["observation"]["state"][0].tolist() == [100, 200, 300]


def test_a_name_is_looked_for_in_the_source_whose_step_has_it(tmp_path):
    arm(tmp_path / "alice")
    arm(tmp_path / "bob", field="joints")
    text = "sources:\n  - alice\n  - path: bob\n    steps:\n      - rename: observation/state=x\n"
    assert "recipe.yaml:5: rename" in (error := run(tmp_path, text, status=2).stderr)
    assert "no episode has a value for observation/state." in error
    assert not (tmp_path / "out").exists()


SHARED = "steps:\n  - set: x=observation.state[:, 0]\n  - keep-steps: steps.x % 10 != 1\n"
BOB = "  - path: bob\n    steps:\n      - keep-steps: observation.state[:, 0] % 10 != 2\n"
ADAM = "  - path: adam\n    steps:\n      - rename: observation/joints=observation/state\n"


def test_an_append_takes_a_new_source_with_its_own_steps_and_keeps_the_order_of_dimensions(tmp_path):
    arm(tmp_path / "bob", count=2)
    run(tmp_path, f"sources:\n{BOB}{SHARED}", "--append")
    arm(tmp_path / "adam", JOINTS[::-1], "joints", count=1)
    arm(tmp_path / "bob", count=3)
    run(tmp_path, f"sources:\n{BOB}{ADAM}{SHARED}", "--append")
    assert firsts(tmp_path, "x") == {"bob/0": 100, "bob/1": 110, "bob/2": 120, "adam/0": 100}
    before = snapshot(tmp_path / "out")
    error = run(tmp_path, f"sources:\n  - bob\n{ADAM}{SHARED}", "--append", status=2).stderr
    assert f"--keep-steps for {tmp_path / 'bob'} has been left out" in error
    assert snapshot(tmp_path / "out") == before

    arm(tmp_path / "adam", JOINTS[::-1], "joints", count=2)
    run(tmp_path, f"sources:\n{ADAM}{SHARED}", "--append")
    written = manifest(tmp_path / "out")
    assert sorted(entry["rows"] for entry in written["filters"]) == [3, 5]
    assert [step["step"] for step in written["recipe"]["steps"]] == [
        "KeepSteps",
        "RenameFields",
        "SetField",
        "KeepSteps",
    ]
    assert written["options"]["sources"] == ["../bob", "../adam"]


def test_a_finished_recipe_resumes_with_nothing_to_do(tmp_path):
    arm(tmp_path / "bob")
    run(tmp_path, f"sources:\n{BOB}{SHARED}")
    assert "Nothing to do" in run(tmp_path, f"sources:\n{BOB}{SHARED}", "--resume").stdout


def test_sources_and_settings_on_the_command_line_replace_the_files(tmp_path):
    arm(tmp_path / "bob")
    shutil.copytree(tmp_path / "bob", tmp_path / "other")
    (tmp_path / "ids.txt").write_text("bob/1")
    flags = [tmp_path / "other", "--format", "parquet", "--exclude-ids", tmp_path / "ids.txt", "--set", "x=steps.x + 1"]
    result = run(tmp_path, f"sources:\n{BOB}{SHARED}format: lerobot\nfps: 3\n", *flags)
    assert firsts(tmp_path, "x") == {"bob/0": 101, "bob/2": 121}
    assert f"the steps for {tmp_path / 'bob'} are not used" in result.stderr


def test_stats_takes_a_recipe(tmp_path):
    arm(tmp_path / "bob")
    (tmp_path / "recipe.yaml").write_text(f"sources:\n{BOB}{SHARED}output: out\n")
    result = cli("stats", "--recipe", tmp_path / "recipe.yaml", "--workers", 1, "--report", tmp_path / "page.html")
    assert result.stdout.startswith("3 episodes (3 truncated), 6 steps")
    assert f"convert -o curated --recipe {tmp_path / 'recipe.yaml'}" in (tmp_path / "page.html").read_text()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("ranking", ["", "  - top: 100%\n"])
@expects("They are reordered")
def test_a_pipeline_reads_a_recipe(tmp_path, ranking):
    arm(tmp_path / "adam", JOINTS[::-1], "joints", count=1)
    arm(tmp_path / "bob", count=1)
    (tmp_path / "recipe.yaml").write_text(f"sources:\n{BOB}{ADAM}{SHARED}{ranking}")
    with pipeline() as root:
        episodes = root | transforms.ReadRecipe(tmp_path / "recipe.yaml")
        assert_that(episodes | beam.Map(lambda own: own.steps["x"].tolist()), equal_to([[300, 302, 303], [300, 303]]))
        episodes | transforms.WriteEpisodesToParquet(tmp_path / "out")
    assert firsts(tmp_path, "x") == {"adam/0": 300, "bob/0": 300}
