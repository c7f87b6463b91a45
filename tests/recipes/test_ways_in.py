"""Flags, a recipe, `apply` and the transforms build the same dataset, or refuse it alike."""

import pickle
import re
import sys

import click
import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import EXAMPLE, convert, pipeline

from beam_envlog import Episode, UsageError, open_episodes, transforms, write_episodes
from beam_envlog._episodes import Episodes
from beam_envlog._passes._results import Results
from beam_envlog.pipelines import cli as command_line
from beam_envlog.pipelines._commands import _recipe

pytestmark = pytest.mark.filterwarnings("ignore::beam_envlog.DataWarning")
t = transforms
# In the order of the flags, each as a step of a recipe and as a transform. Some must be refused on these episodes.
STEPS = [
    ({"source_fps": 20}, lambda: t.SetFps(20)),
    ({"names": "action=c,d"}, lambda: t.SetNames("action", ["c", "d"])),
    ({"sample": 0.8}, lambda: t.SampleEpisodes(0.8)),
    ({"where": "num_steps > 6"}, lambda: t.FilterEpisodes("num_steps > 6")),
    ({"where": "metadata.scor > 0"}, lambda: t.FilterEpisodes("metadata.scor > 0")),
    ({"dedupe": True}, t.DedupeEpisodes),
    ({"top": "60%", "by": "metadata.score"}, lambda: t.TopEpisodes("60%", by="metadata.score")),
    ({"end_at": "reward > 5"}, lambda: t.CutEpisodes("reward > 5", first_only=True)),
    ({"cut_at": "reward == 2"}, lambda: t.CutEpisodes("reward == 2")),
    ({"set": "speed=norm(action)"}, lambda: t.SetField("speed", "norm(action)")),
    ({"fill": "force"}, lambda: t.FillField("force")),
    ({"trim": "reward > 0", "trim_margin": 1}, lambda: t.TrimEpisodes("reward > 0", margin=1)),
    ({"every": 2}, lambda: t.KeepEvery(2)),
    ({"resample": 8}, lambda: t.Resample(8)),
    ({"returns_to_go": True}, t.AddReturnsToGo),
    ({"drop_filler": True}, t.DropFiller),
    ({"flatten": "observation"}, lambda: t.FlattenField("observation")),
    ({"transitions": 2}, lambda: t.ToTransitions(2)),
    ({"window": 3}, lambda: t.ToWindows(3)),
    ({"drop": "speed"}, lambda: t.DropFields("speed")),
    ({"rename": "action=move"}, lambda: t.RenameFields({"action": "move"})),
    ({"cast": "reward=uint8"}, lambda: t.CastFields({"reward": "uint8"})),
]


def rollout(number, name):
    count = 4 + 2 * (number % 3)
    values = np.arange(2 * count + 2, dtype=np.float32).reshape(-1, 2) + number % 5
    episode = Episode.from_rollout(
        {"arm": values, "grip": values[:, 0]},
        values[1:],
        np.arange(count, dtype=float),
        terminated=number % 2,
        metadata={"score": (number * 7) % 11},
        id=f"{name}/{number}",
        fps=10,
    )
    return episode.with_steps(force=values[:, 1]) if name == "b" else episode


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    write_episodes((rollout(number, "a") for number in range(5)), folder / "a")
    write_episodes((rollout(number, "b") for number in range(3, 7)), folder / "b", format="minari")
    return [str(folder / "a"), str(folder / "b")]


def outcome(write):
    """The episodes that are written, or the refusal without the line of a recipe that it starts with."""
    try:
        return [episode.replace(index=0) for episode in open_episodes(write())]
    except UsageError as error:
        return re.sub(r"^\S+\.yaml:\d+: | \[while running.*", "", str(error))


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(range(len(STEPS))), unique=True, max_size=5).map(sorted))
def test_every_way_in_gives_the_same_episodes_or_the_same_refusal(sources, tmp_path_factory, chosen):
    folder, steps = tmp_path_factory.mktemp("ways"), [STEPS[number][0] for number in chosen]

    def written(episodes, name):
        write_episodes(episodes, folder / name)
        alone = [episodes[position].steps for position in range(len(episodes))]
        np.testing.assert_equal(alone, [episode.steps for episode in episodes])
        return folder / name

    def by_flags():
        flags = (
            [f"--{key.replace('_', '-')}", str(value)][: 2 - (value is True)]
            for step in steps
            for key, value in step.items()
        )
        words = [*sources, *(word for flag in flags for word in flag)]
        context = command_line.convert.make_context("convert", words, click.Context(command_line._cli))
        return written(
            Episodes(Results(_recipe.of_command(sources, command_line.convert.given(context)).open())), "flags"
        )

    def by_recipe():
        (folder / "recipe.yaml").write_text(yaml.dump({"sources": sources, "steps": steps}, sort_keys=False))
        return written(open_episodes(recipe=folder / "recipe.yaml"), "recipe")

    def by_apply():
        episodes = open_episodes(sources)
        for step in steps:
            episodes = episodes.apply(**step)
        return written(episodes, "apply")

    def by_transforms():
        convert(sources, folder / "transforms", *(STEPS[number][1]() for number in chosen))
        return folder / "transforms"

    expected = outcome(by_flags)
    assert [outcome(way) for way in (by_recipe, by_apply, by_transforms)] == [expected] * 3


def test_positions_are_those_after_the_steps(out):
    whole = open_episodes(EXAMPLE)[:6]
    pieces = whole.apply(cut_at="action == 1").apply(where="num_steps > 2")
    listed = list(pieces)
    assert len(pieces) == len(listed) > 20 and (pieces[7], pieces[-1]) == (listed[7], listed[-1])
    assert list(pieces[[9, 2, 9]]) == [listed[9], listed[2], listed[9]] and pieces.by_id(listed[5].id) == listed[5]
    assert pieces.table()["episode_id"].to_pylist() == [episode.id for episode in listed]
    assert list(pickle.loads(pickle.dumps(pieces))[3:5]) == listed[3:5]
    assert list(pieces.where("num_steps > 3")) == [episode for episode in listed if episode.num_steps > 3]
    longest = pieces[1::2].apply(top=2, by="num_steps")
    expected = sorted(sorted(listed[1::2], key=lambda episode: -episode.num_steps)[:2], key=listed.index)
    write_episodes(longest, out)
    assert (
        [episode.id for episode in open_episodes(out)]
        == [episode.id for episode in longest]
        == [e.id for e in expected]
    )


def test_apply_takes_functions_and_pythons_values():
    episodes = open_episodes(EXAMPLE)[:4].apply(map=lambda episode: [episode.slice(0, 3)] * (episode.index % 3))
    assert [(episode.index, episode.num_steps) for episode in episodes] == [(1, 3), (2, 3), (2, 3)]
    changed = episodes.apply(where=lambda episode: episode.index == 1).apply(cast={"reward": np.float16})
    assert [episode.steps["reward"].dtype for episode in changed] == [np.float16]
    assert len(open_episodes(EXAMPLE).apply(exclude_ids={open_episodes(EXAMPLE)[3].id})) == 99


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"resampel": 3}, "Did you mean 'resample'"),
        ({"every": 2, "resample": 3}, "one after the other"),
        ({"every": 2, "gamma": 1}, "does not go with every"),
        ({"every": "two"}, "whole number"),
        ({"drop": "rewad"}, "Did you mean 'reward'"),
    ],
)
def test_a_wrong_step_is_refused_at_once(step, cause):
    with pytest.raises(UsageError, match=cause):
        open_episodes(EXAMPLE).apply(**step)


def test_picks_that_repeat_reach_a_pipeline_as_they_reach_write_episodes(tmp_path):
    picked = open_episodes(EXAMPLE)[[7, 7, 2]]
    write_episodes(picked, tmp_path / "plain")
    with pipeline() as root:
        root | t.ReadEpisodes(picked) | t.WriteEpisodesToParquet(tmp_path / "beam")
    assert list(open_episodes(tmp_path / "beam")) == list(open_episodes(tmp_path / "plain"))
    assert [episode.num_steps for episode in open_episodes(tmp_path / "beam")] == [own.num_steps for own in picked]


def test_a_preset_refuses_another_version_in_a_sink_too(out):
    with pytest.raises(UsageError, match=r"2\.1"):
        t.WriteEpisodesToLeRobot(out, preset="groot", lerobot_version="3.0")


def test_an_append_sees_an_edit_to_a_module_that_the_function_imports(tmp_path, out, monkeypatch):
    (tmp_path / "scaling.py").write_text("def scale(x):\n    return x * 2\n")
    (tmp_path / "job.py").write_text(
        "def scaled(e):\n    import scaling\n    return e.with_steps(reward=scaling.scale(e.steps['reward']))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("job", "scaling"):
        monkeypatch.setitem(sys.modules, name, None), monkeypatch.delitem(sys.modules, name)
    episodes = open_episodes(EXAMPLE).apply(map=__import__("job").scaled)
    for _ in range(2):
        write_episodes(episodes, out, append=True)
    (tmp_path / "scaling.py").write_text("def scale(x):\n    return x / 2\n")
    with pytest.raises(UsageError, match="has changed"):
        write_episodes(episodes, out, append=True)
