"""Copies are found however they were changed, and honest tries never are."""

import json

import numpy as np
import pytest
from support import cli

from beam_envlog import Episode, open_episodes, write_episodes
from beam_envlog._model._episode import block_of
from beam_envlog.errors import UsageError
from beam_envlog.operations._scores import _traces
from beam_envlog.operations._scores._nearest import NEAREST
from beam_envlog.operations._scores._score import Seen
from beam_envlog.operations._scores._scoring import joined, judged, measured


def tries(count, length=80, width=7):
    """One reach from one start, a little different each time."""
    rng, time = np.random.default_rng(0), np.linspace(0, 1, length)[:, None]
    task = np.sin(time * np.arange(2, 2 + width))
    return [task + 0.02 * rng.normal(size=task.shape).cumsum(axis=0) * time for _ in range(count)]


def episode(state, number, field="state", **facts):
    steps = {"observation": {field: state.astype(np.float32)}, "action": np.zeros((len(state), 2), np.float32)}
    return Episode(steps, id=f"e{number}", index=number).replace(**facts)


def scored(states):
    tables = [measured([NEAREST], Seen(block_of(episode(state, number)))) for number, state in enumerate(states)]
    return judged([NEAREST], joined(tables))["nearest"]


def copies(states):
    return {row: evidence.repeats for row, evidence in scored(states).suspects.items()}


def interpolated(state, stride):
    times = np.arange(0, len(state) - 1, stride)
    return np.stack([np.interp(times, np.arange(len(state)), joint) for joint in state.T], axis=1)


CHANGES = [
    lambda state: state,
    lambda state: state + np.random.default_rng(1).normal(size=state.shape) * 1e-6,
    lambda state: state.round(2),
    lambda state: state.astype(np.float16),
    lambda state: state[15:-15],
    lambda state: state[[*range(0, 79, 3), 79]],
    lambda state: state[np.arange(0, 79, 1.5).astype(int)],
    lambda state: interpolated(state, 1.5),
    lambda state: interpolated(state, 0.6),
    lambda state: state[7:-5:2].round(2),
    lambda state: np.concatenate([state[:1].repeat(30, axis=0), state]),
]


@pytest.mark.parametrize("count", [11, 120])
@pytest.mark.parametrize("units", [1, 57.3, np.array([1, 1000, 1, 0.01, 1, 57.3, 1])])
def test_each_copy_names_its_original_in_any_units(count, units):
    states = tries(count)
    states += [change(state) for change, state in zip(CHANGES, states)]
    last = len(CHANGES) - 1  # That change makes the episode longer, so the earlier one is a part of it.
    expected = {count + n: f"e{n}" for n in range(last)} | {last: f"e{count + last}"}
    assert copies([state * units for state in states]) == expected


def test_the_evidence_says_how_the_two_lie_in_each_other():
    first, second, third = tries(3)
    found = scored([first, second[10:70], third, first[5:60], second, third[::2]])
    assert [evidence.text for evidence in found.suspects.values()] == [
        "it is nearly the same as steps 10 to 69 of e4",
        "it is nearly the same as steps 5 to 59 of e0",
        "it is nearly the same as e2, at 0.5 times the rate",
    ]
    assert np.isnan(found.values[0])
    assert found.values[[1, 3, 5]].max() < 1e-4 < 1e-2 < found.values[[2, 4]].min()


def test_the_distance_is_a_share_of_the_usual_range():
    ramp = np.linspace(0, [2, 2000], 20)
    assert scored([ramp, ramp + ramp[-1] / 10, ramp + ramp[-1] / 2]).values[1:] == pytest.approx([0.1, 0.4], abs=1e-4)


def test_of_many_copies_only_the_first_is_left():
    (state,), rng = tries(1, length=12), np.random.default_rng(2)
    assert sorted(copies([state + rng.normal(size=state.shape) * 1e-6 for _ in range(300)])) == list(range(1, 300))


def honest(kind, rng):
    time = np.linspace(0, 1, 60)[:, None]
    reach = np.sin(time * [2, 3, 5])
    match kind:
        case "rests in one pose":
            return 0.7 + 1e-5 * rng.normal(size=(60, 3))
        case "is perfectly still":
            return np.full((rng.integers(30, 60), 3), 0.7)
        case "shares all but its end":
            return reach + np.maximum(time - 0.9, 0) * rng.normal(size=3) * 5
        case "follows a script with noise":
            return reach + 0.002 * rng.normal(size=(60, 3))
        case "has a coarse encoder":
            return (reach + 0.002 * rng.normal(size=(60, 3))).round(2)
        case "moves another object":
            return np.concatenate([reach, np.ones((60, 1)) * rng.random(2)], axis=1)
        case "goes straight":
            return np.linspace(0, rng.uniform(0.5, 1) * np.array([1, 2, 3]), rng.integers(30, 60))
        case _:
            return np.minimum(np.arange(rng.integers(8, 16))[:, None], [5, 20]).astype(float)


@pytest.mark.parametrize(
    "kind",
    [
        "rests in one pose",
        "is perfectly still",
        "shares all but its end",
        "follows a script with noise",
        "has a coarse encoder",
        "moves another object",
        "goes straight",
        "walks on a grid",
    ],
)
def test_honest_tries_are_no_copies(kind):
    rng = np.random.default_rng(3)
    assert copies([honest(kind, rng) for _ in range(25)]) == {}


def test_a_try_that_ends_within_the_shared_start_is_no_copy():
    (state,) = tries(1)
    assert copies([state, state[:15]]) == {}


def test_few_pairs_are_tested(monkeypatch):
    counts, matches = [], _traces.Traces.matches

    def counted(self, copies, originals, settled):
        counts.append(len(copies))
        return matches(self, copies, originals, settled)

    monkeypatch.setattr(_traces.Traces, "matches", counted)
    assert copies(tries(400, length=20)) == {}
    assert 0 < sum(counts) < 16 * 400


def test_dedupe_and_stats_across_sources_field_names_and_splits(tmp_path):
    states = tries(5)
    write_episodes([episode(state, n, split="train") for n, state in enumerate(states[:4])], tmp_path / "a")
    later = [states[1].round(3), states[4], states[2][10:], states[1].round(3)]
    write_episodes([episode(state, n + 4, "qpos", split="val") for n, state in enumerate(later)], tmp_path / "b")
    sources = [tmp_path / "a", tmp_path / "b"]
    assert [own.id for own in open_episodes(sources).apply(dedupe=True, near=True)] == ["e0", "e1", "e2", "e3", "e5"]
    assert len(open_episodes(sources).apply(dedupe=True)) == 7
    found = json.loads(cli("stats", *sources, "--json").stdout)
    assert [(own["id"], own["repeats"]) for own in found["suspects"]["near_duplicate"]["evidence"]] == [
        ("e4", "e1"),
        ("e6", "e2"),
    ]
    assert found["suspects"]["duplicate"]["ids"] == ["e7"]
    assert [own["ids"] for own in found["copies_across_splits"]["pairs"]] == [["e4", "e1"], ["e6", "e2"]]
    assert "e4 in val repeats e1 in train" in " ".join(cli("stats", *sources).stdout.split())


def test_episodes_without_joints_are_refused(tmp_path):
    write_episodes([Episode({"reward": np.arange(9.0) * n}, id=str(n)) for n in range(2)], tmp_path / "a")
    with pytest.raises(UsageError, match="it has no state or action"):
        list(open_episodes(tmp_path / "a").apply(dedupe=True, near=True))


def kept(folder, *takes):
    episodes = [Episode.from_rollout({"state": state}, action, id=str(n)) for n, (state, action) in enumerate(takes)]
    write_episodes(episodes, folder)
    return [int(own.id) for own in open_episodes(folder).apply(dedupe=True, near=True)]


@pytest.mark.parametrize("closed", [1, 0.3, 1e-4])
@pytest.mark.parametrize("arm", [0, 6])
def test_a_take_whose_action_alone_closes_the_gripper_stays(out, closed, arm):
    (state,), gripper = tries(1), np.zeros((80, 1))
    never = np.hstack([100 * state[:, :arm], gripper])
    closes = never.copy()
    closes[41:43, -1] = closed
    assert kept(out, (state * 100, never), (state * 100, closes), (state * 100 + 1e-6, closes + 1e-6)) == [0, 1]


@pytest.mark.parametrize("width", [20, 70])
def test_takes_that_differ_in_any_one_joint_stay(out, width):
    states = tries(1, width=width) * (width + 1)
    for joint in range(width):
        states[joint] = states[joint].copy()
        states[joint][20:50, joint] = states[joint][20:50, joint][::-1]
    assert kept(out, *((state, np.ones((80, 2))) for state in states)) == list(range(width + 1))


def test_the_whole_stays_and_not_its_earlier_part(out):
    first, second = tries(2)
    other_end = np.concatenate([first[:50], second[50:]])
    takes = [first[:50], first[:50], first[10:], first, other_end, first + 1e-6]
    assert kept(out, *((state, state[:, :3]) for state in takes)) == [3, 4]


def test_a_part_whose_last_row_has_no_action_is_a_copy(out):
    (state,) = tries(1)
    assert kept(out, (state[:50], state[:49] + 5), (state, state[:79] + 5)) == [1]


def test_the_distance_does_not_change_with_the_units():
    states = tries(8)
    for seed, state in enumerate(states):
        state[:, 6] = np.random.default_rng(seed).normal(0, 1e-6, 80)
    units, offsets = np.array([57, 57, 1000, 1e-3, 1e-5, 2048, 1e6]), np.array([0, 180, 5000, 0, 0, 2048, 0])
    expected = scored([state[:, :6] for state in states]).values[1:]
    for changed in (states, [state * units + offsets for state in states]):
        assert scored(changed).values[1:] == pytest.approx(expected, rel=1e-3)
