"""Each operation that edits steps, over a block, against a naive version that goes row by row."""

from fractions import Fraction

import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import episodes, examples, neighbours, num_actions, together
from support import expects

from beam_envlog import Episode, UsageError
from beam_envlog import operations as ops
from beam_envlog._model._episode import block_of
from beam_envlog._model._times import steady_rate
from beam_envlog.operations._converting import _fields, _rewards, _windows
from beam_envlog.operations._editing import _cutting, _filling, _resampling, _setting, _thinning
from beam_envlog.operations._picking import _filtering

LOST = "lost their last action"


def rows_of(episode):
    return [{name: np.asarray(value).tolist() for name, value in row} for row in oracle.episode_rows(episode)[0]]


def flagged(rows, ending):
    last = len(rows) - 1
    flags = (
        {"is_first": t == 0, "is_last": t == last, "is_terminal": t == last and ending == "terminated"}
        for t in range(last + 1)
    )
    return [row | own for row, own in zip(rows, flags)]


def thinned(episode, keeps, sum_fields):
    rows, kept, early = rows_of(episode), [], []

    def fold(target, row):
        for name in ("reward", *sum_fields):
            target[name] = np.add(target[name], row[name]).tolist()
        target["discount"] *= row["discount"]

    for t, row in enumerate(rows[: num_actions(episode)]):
        if keeps(t, row):
            kept.append(row)
            while early:
                fold(row, early.pop())
        else:
            fold(kept[-1], row) if kept else early.append(row)
    return kept and flagged(kept + rows[num_actions(episode) :], episode.ending)


def assert_thinned(step, given, keeps, sum_fields):
    wanted = [(episode, rows) for episode in given if (rows := thinned(episode, keeps, sum_fields))]
    for found, (episode, rows) in zip(together(step, given), wanted, strict=True):
        assert rows_of(found) == rows
        assert (found.id, found.ending, found.final_step) == (episode.id, episode.ending, episode.final_step)
        assert found.total_reward == episode.total_reward == found.steps["reward"].sum()


@examples
@given(neighbours, st.sampled_from([(), ("action",)]))
def test_keeping_steps(given, sum_fields):
    step = _thinning.KeepSteps("norm(action) > 1.2 or observation.t == 4", sum_fields)
    assert_thinned(step, given, lambda t, row: all(row["action"]) or t == 4, sum_fields)


@examples
@given(neighbours, st.integers(1, 10), st.sampled_from([(), ("action",)]))
def test_keeping_every_nth(given, n, sum_fields):
    assert_thinned(_thinning.KeepEvery(n, sum_fields), given, lambda t, row: t % n == 0, sum_fields)


@examples
@given(neighbours, st.integers(0, 3))
def test_trimming(given, margin):
    results = iter(together(_thinning.TrimEpisodes("norm(action) > 1.2", margin), given))
    for episode in given:
        if moves := [t for t, row in enumerate(rows_of(episode)) if all(row["action"])]:
            kept, found = range(moves[0] - margin, moves[-1] + margin + 1), next(results)
            assert rows_of(found) == thinned(episode, lambda t, row, kept=kept: t in kept, ())
            assert (found.id, found.ending, found.total_reward) == (episode.id, episode.ending, episode.total_reward)
    assert next(results, None) is None


def resampled(episode, times, rate, sum_fields):
    times, picks = times[: num_actions(episode)], []
    while times and (tick := times[0] + Fraction(len(picks), rate)) <= times[-1]:
        picks.append(max(t for t, time in enumerate(times) if time <= tick))
    rows = []
    for row in thinned(episode, lambda t, row: t in picks, sum_fields):
        waiting = row | {"discount": 1} | {name: np.multiply(row[name], 0).tolist() for name in ("reward", *sum_fields)}
        rows += [waiting] * (picks.count(row["observation/t"]) - 1) + [row]
    return rows and flagged(rows, episode.ending)


@expects("more than one tick")
@examples
@given(neighbours, st.sampled_from([7, 15, 20, 30]), st.sampled_from([(), ("action",)]), st.booleans(), st.data())
def test_resampling(given, rate, sum_fields, is_recorded, data):
    given, wanted = [episode.replace(fps=30) for episode in given], []
    for slot, episode in enumerate(given):
        times = [Fraction(t, 30) for t in range(episode.num_steps)]
        if is_recorded:
            gaps = data.draw(st.lists(st.integers(10, 150), min_size=len(times), max_size=len(times)))
            recorded = [1_700_000_000 + Fraction(int(total), 1000) for total in np.cumsum(gaps)]
            # A steady stream goes by its rate, and test_refusals.py has those.
            stored, count = np.array(recorded, float), num_actions(episode)
            if count < 2 or (count > 2 and not steady_rate(stored[:count] - stored[0])):
                given[slot] = episode = episode.with_steps(timestamp=stored)
                times = recorded
        wanted += [(episode, rows)] if (rows := resampled(episode, times, rate, sum_fields)) else []
    for found, (episode, rows) in zip(together(_resampling.Resample(rate, sum_fields), given), wanted, strict=True):
        assert rows_of(found) == rows
        assert (found.fps, found.ending, found.final_step) == (rate, episode.ending, episode.final_step)
        assert found.total_reward == episode.total_reward == found.steps["reward"].sum()


def filling(example):
    fill = _filling.FillField("force")
    return fill.fitted([fill.look(block_of(example))])


@examples
@given(neighbours, st.data())
def test_filling(given, data):
    values = [np.float32([1, 2]), None]
    held = [data.draw(st.lists(st.sampled_from([0, 1]), min_size=e.num_steps, max_size=e.num_steps)) for e in given]
    holed = [e if all(own) else e.with_steps(force=[values[n] for n in own]) for e, own in zip(given, held)]
    step = filling(Episode({"force": [values[0]]}))
    for found, episode, own in zip(together(step, holed), given, held, strict=True):
        forces = [{"force": [0, 0] if n else [1, 2], "force_is_null": bool(n)} for n in own]
        assert rows_of(found) == [row | force for row, force in zip(rows_of(episode), forces)]
        assert found.steps["force"].dtype == np.float32


def test_filling_a_field_of_single_numbers_that_is_there_changes_none():
    episode = Episode({"force": np.float32([1, 2, 3])})
    (found,) = together(filling(episode), [episode])
    assert (found.steps["force"].tolist(), found.steps["force_is_null"].tolist()) == ([1, 2, 3], [False] * 3)


@examples
@given(neighbours)
def test_terminating(given):
    for found, episode in zip(together(_cutting.TerminateEpisodes("reward > 0.6"), given), given, strict=True):
        rows = rows_of(episode)
        if (end := next((t for t, row in enumerate(rows) if row["reward"] > 0.6), None)) is None:
            assert found == episode
            continue
        closing = [row | {"action": [0, 0], "reward": 0, "discount": 0} for row in rows[end + 1 : end + 2]]
        assert rows_of(found) == flagged([*rows[:end], rows[end] | {"discount": 0}, *closing], "terminated")
        assert (found.ending, found.total_reward) == ("terminated", sum(row["reward"] for row in rows[: end + 1]))


@examples
@given(neighbours)
def test_dropping_filler(given):
    for found, episode in zip(together(_thinning.DropFiller(), given), filter(num_actions, given), strict=True):
        assert rows_of(found) == flagged(rows_of(episode)[: num_actions(episode)], episode.ending)
        assert (found.final_step, found.total_reward, found.ending) == ("action", episode.total_reward, episode.ending)


@examples
@given(episodes(), st.data())
def test_slicing(episode, data):
    start = data.draw(st.integers(0, episode.num_steps - 1))
    stop = data.draw(st.integers(start + 1, episode.num_steps + 1))
    found, rows, is_end = episode.slice(start, stop), rows_of(episode)[start:stop], stop >= episode.num_steps
    assert (found.ending, found.final_step) == (
        (episode.ending, episode.final_step) if is_end else ("truncated", "action")
    )
    assert rows_of(found) == flagged(rows, found.ending)
    assert found.total_reward == sum(row["reward"] for row in rows)


EXPRESSIONS = {
    "concat(action, observation.t, 7)": lambda row, following, moves: [*row["action"], row["observation/t"], 7],
    "norm(observation.x)": lambda row, following, moves: float(np.hypot(*row["observation/x"])),
    "clip(reward, 0, 0.5)": lambda row, following, moves: min(max(row["reward"], 0), 0.5),
    "where(reward > 0, action, -1)": lambda row, following, moves: row["action"] if row["reward"] > 0 else [-1, -1],
    "diff(observation.x)": lambda row, following, moves: np.subtract(following["observation/x"], row["observation/x"]),
    "reward - mean(reward)": lambda row, following, moves: row["reward"] - np.mean([m["reward"] for m in moves]),
    "action * reward": lambda row, following, moves: np.multiply(row["action"], row["reward"]),
    "observation.x - observation.x[0]": lambda row, following, moves: np.subtract(
        row["observation/x"], moves[0]["observation/x"]
    ),
    "shift(observation.x, 1)": lambda row, following, moves: following["observation/x"],
    "shift(action, -2)": lambda row, following, moves: moves[max(min(row["observation/t"] - 2, len(moves) - 1), 0)][
        "action"
    ],
    "pad(action, 5)": lambda row, following, moves: [*row["action"], 0, 0, 0],
    "num_steps > 0": lambda row, following, moves: True,
}


@examples
@given(neighbours, st.sampled_from(list(EXPRESSIONS)))
def test_setting(given, expression):
    given = list(filter(num_actions, given))
    for found, episode in zip(given and together(_setting.SetField("new/x", expression), given), given, strict=True):
        rows, count = rows_of(episode), num_actions(episode)
        wanted = [
            EXPRESSIONS[expression](row, following, rows[:count]) for row, following in zip(rows, rows[1:] + rows[-1:])
        ]
        if "action" in expression or "reward" in expression:
            wanted[count:] = [np.zeros_like(wanted[0])] * (len(rows) - count)
        np.testing.assert_allclose(found.steps["new"]["x"], wanted, atol=1e-12)


@expects(LOST)
@examples
@given(neighbours, st.integers(1, 10))
def test_transitions_of_either_final_step(given, n):
    wanted = []
    for episode in given:
        rows, terminated = rows_of(episode), episode.ending == "terminated"
        rows += rows[-1:] if terminated and episode.final_step == "action" else []
        for start in range(len(rows) - 1):
            stop, reward, discount = min(start + n, len(rows) - 1), 0, 1
            for row in rows[start:stop]:
                reward, discount = reward + discount * row["reward"], discount * 0.5 * row["discount"]
            is_final = terminated and stop == len(rows) - 1
            wanted.append(
                [rows[start]["action"], rows[stop]["observation/t"], reward, 0 if is_final else discount, is_final]
            )
    names = ("action", "next_observation/t", "reward", "discount", "terminated")
    found = [row for episode in together(_rewards.ToTransitions(n, 0.5), given) for row in rows_of(episode)]
    assert [[row[name] for name in names] for row in found] == wanted


@expects(LOST)
@examples
@given(neighbours, st.data())
def test_neighbours_in_a_block_never_affect_each_other(given, data):
    steps = [
        _cutting.CutEpisodes("reward > 0.6"),
        _cutting.CutEpisodes("changes(observation.x[:, 0] > 4)", first_only=True),
        _filtering.FilterEpisodes("max(reward) > 0.5 and sum(action[:, 0]) >= 0 or reward[-1] == 0"),
        _rewards.AddReturnsToGo(0.9),
        _rewards.ToTransitions(3, 0.9),
        _rewards.ToRLlib(),
        _windows.ToWindows(3, 2, pad=True),
        _windows.ToWindows(3),
        _windows.StackFrames(3),
        _fields.FlattenField(),
        _setting.SetField("metadata/best", "max(reward)"),
    ]
    step = data.draw(st.sampled_from(steps))
    poisoned = [e.with_steps(reward=e.steps["reward"] * (np.nan if e.index == 1 else 1)) for e in given]
    assert together(step, poisoned) == [result for episode in poisoned for result in together(step, [episode])]


def test_what_set_is_for():
    action = {"world_vector": np.float32([[1, 2], [3, 4], [0, 0]]), "gripper": np.float32([1, 0, 0])}
    episode = Episode({"action": action, "reward": [5.0, -3, 0], "is_last": [False, False, True]})
    joined = ops.set_field(episode, "action", "concat(action.world_vector, action.gripper)").steps["action"]
    np.testing.assert_array_equal(joined, np.float32([[1, 2, 1], [3, 4, 0], [0, 0, 0]]), strict=True)
    assert ops.set_field(episode, "reward", "clip(reward, -1, 0.5)").total_reward == -0.5
    assert ops.set_field(episode, "reward", "1").steps["reward"].tolist() == [1, 1, 0]
    assert ops.set_field(episode, "metadata/success", "total_reward > 0").metadata == {"success": True}
    named = ops.set_field(episode, "task", "'Pick up the cup'")
    assert ops.set_field(named, "task", "lower(steps.task)").steps["task"].tolist() == ["pick up the cup"] * 3
    for name, expression, advice in [
        ("metadata/x", "reward", "for each step"),
        ("action.x", "1", "slashes"),
        ("reward/x", "1", "no group"),
    ]:
        with pytest.raises(UsageError, match=advice):
            ops.set_field(episode, name, expression)


def test_nulls_stay_null():
    episode = Episode({"x": [1.0, None, 4.0], "word": ["A", None, "B"]})
    assert ops.set_field(episode, "y", "steps.x * 2").steps["y"].tolist() == [2, None, 8]
    assert ops.set_field(episode, "y", "diff(steps.x)").steps["y"].tolist() == [3, None, 0]
    assert ops.set_field(episode, "y", "lower(steps.word)").steps["y"].tolist() == ["a", None, "b"]
    assert ops.keep_steps(episode, "steps.x < 9").num_steps == 2
