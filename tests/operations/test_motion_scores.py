"""The scores of motion, and trimming by the data's own noise, on a made-up arm with a gripper."""

import numpy as np
import pytest

from beam_envlog import Episode, UsageError, open_episodes, write_episodes
from beam_envlog._model._block import merge
from beam_envlog._model._episode import block_of
from beam_envlog.operations import trim_episode
from beam_envlog.operations._scores._registry import SCORES
from beam_envlog.operations._scores._score import Seen
from beam_envlog.operations._scores._scoring import joined, judged, measured

NAMES = ("idle", "roughness", "tracking_error", "action_lag", "joint_use")
FPS, LAG = 30, 3


def path(seed, length=240):
    """Three joints that swing throughout, and a gripper that closes and opens."""
    rng, rows = np.random.default_rng(seed), np.arange(length)[:, np.newaxis]
    arm = sum(np.sin(rows / rng.uniform(period, 1.3 * period, 3) + rng.uniform(0, 6, 3)) for period in (9, 23)) / 4
    return np.hstack([arm, (rows > length // 3) & (rows < 2 * length // 3)])


def shifted(values, rows):
    return values[(np.arange(len(values)) + rows).clip(0, len(values) - 1)]


def episode(targets, kind="absolute", early=0, jitter=0.0, units=1.0, fps=FPS):
    rng = np.random.default_rng(len(targets))
    state = shifted(targets, -LAG) + rng.normal(0, 2e-4, targets.shape)
    action = targets.copy()
    if kind != "absolute":
        action[:, :3] = (shifted(targets, 1) - targets)[:, :3] * (FPS if kind == "velocity" else 1)
    action[:, :3] += rng.normal(0, 1, (len(action), 3)) * np.ptp(action[:, :3]) * (3e-4 + jitter)
    steps = {"observation": {"state": state * units}, "action": shifted(action, early) * units}
    return Episode(steps).replace(fps=fps, groups=f"action.arm=0:3 {kind},action.gripper=3 absolute")


def scored(episodes, together=True):
    scores, blocks = [SCORES[name] for name in NAMES], list(map(block_of, episodes))
    return judged(scores, joined([measured(scores, Seen(own)) for own in ([merge(blocks)] if together else blocks)]))


def suspects(episodes):
    return {(name, row): own for name, verdict in scored(episodes).items() for row, own in verdict.suspects.items()}


def held(targets, row, count):
    return np.insert(targets, row, np.repeat(targets[[row]], count, axis=0), axis=0)


@pytest.fixture(params=["absolute", "delta", "velocity"])
def kind(request):
    return request.param


@pytest.fixture
def clean(kind):
    return [episode(path(seed, 200 + 20 * seed), kind) for seed in range(3)]


def test_clean_episodes_have_their_lag_and_no_suspect(clean, kind):
    episodes = [*clean, episode(path(9), kind)]
    assert not suspects(episodes)
    assert scored(episodes)["action_lag"].values == pytest.approx([LAG / FPS] * 4, abs=0.01)


def test_a_wait_is_found_with_its_steps(clean, kind):
    episodes = [*clean, episode(held(path(9), 50, 150), kind)]
    ((key, evidence),) = suspects(episodes).items()
    assert key == ("idle", 3)
    assert (evidence.step, evidence.last_step) == pytest.approx((50, 200), abs=8)
    assert scored(episodes)["idle"].values[3] == pytest.approx(150 / 390, abs=0.03)


def test_jitter_is_found_with_its_joint_and_steps(clean, kind):
    action = clean[0].steps["action"].copy()
    action[100:150, 1] += np.random.default_rng(0).normal(0, 0.2 * np.ptp(action[:, 1]), 50)
    shaky = clean[0].replace(steps={**clean[0].steps, "action": action}, groups=f"action.arm=0:3 {kind}")
    ((key, evidence),) = suspects([*clean, shaky]).items()
    assert (key, evidence.field, evidence.dimension) == (("roughness", 3), "action", 1)
    assert (evidence.step, evidence.last_step) == (100, 149)


def test_a_few_wrong_values_are_no_jitter():
    spiky = path(9)
    spiky[[40, 90, 170], 1] += 2
    assert not suspects([episode(own) for own in (path(0), path(1), path(2), spiky)])


def test_a_gripper_that_never_closes_is_found(clean, kind):
    episodes = [*clean, episode(path(9) * [1, 1, 1, 0], kind)]
    ((key, evidence),) = suspects(episodes).items()
    assert (key, evidence.field, evidence.dimension) == (("joint_use", 3), "action", 3)
    assert scored(episodes)["joint_use"].values[3] == 0


@pytest.mark.parametrize("early", [20, -10])
def test_shifted_actions_are_found_with_their_lag(clean, kind, early):
    episodes = [*clean, episode(path(9), kind, early=early)]
    ((key, evidence),) = suspects(episodes).items()
    assert key == ("action_lag", 3)
    assert evidence.lag == pytest.approx((LAG + early) / FPS, abs=0.02)
    errors = scored(episodes)["tracking_error"].values
    assert errors[3] > 1.5 * errors[:3].max()


def test_scores_do_not_depend_on_units_or_on_blocks(kind):
    paths = [path(0), held(path(1), 0, 40), path(2, 100), path(3)]
    plain = scored([episode(own, kind) for own in paths])
    scaled = scored([episode(own, kind, units=np.array([1e3, 1e-2, 57, 100])) for own in paths], together=False)
    for name in NAMES:
        assert scaled[name].values == pytest.approx(plain[name].values, rel=0.01)


def test_roughness_follows_the_jitter_and_not_the_length():
    episodes = [episode(path(1, length), jitter=0.01) for length in (150, 400, 1200)]
    *alike, rough = scored([*episodes, episode(path(1, 400), jitter=0.05)])["roughness"].values
    assert max(alike) < 1.3 * min(alike)
    assert rough > 3 * max(alike)


def test_scores_that_do_not_apply_say_why():
    broken = path(1)
    broken[5, 0] = np.nan
    found = scored([episode(own, fps=None) for own in (path(0), broken, path(2)[:5])])
    assert found["idle"].reasons.tolist() == [None, "its state or action is not finite", "it has fewer than 12 steps"]
    assert found["action_lag"].reasons[0] == "it has no frame rate"


def test_an_angle_that_wraps_around_is_at_rest():
    targets = held(path(0), 0, 120)
    targets[:, 0] += np.pi - targets[0, 0]
    state = (targets + np.random.default_rng(0).normal(0, 1e-3, targets.shape) + np.pi) % (2 * np.pi) - np.pi
    assert trim_episode(Episode({"observation": {"state": state}}), "auto").num_steps == pytest.approx(240, abs=3)


@pytest.mark.parametrize("margin", [0, 5])
def test_trimming_keeps_a_pause_and_the_last_movement_of_the_gripper(kind, margin):
    targets = held(held(held(path(4), 239, 90), 100, 60), 0, 45)
    targets[395:, 3] = 1
    whole = episode(targets, kind).with_steps(row=np.arange(len(targets)))
    rows = trim_episode(whole, "auto", margin).steps["row"]
    assert 43 <= rows[0] + margin <= 45
    assert 395 + LAG <= rows[-1] - margin <= 397 + LAG
    assert (np.diff(rows) == 1).all()


def test_trimming_cuts_nothing_from_jitter_or_broken_values_and_drops_what_never_moves():
    assert trim_episode(episode(path(0), jitter=0.1), "auto").num_steps >= 237
    broken = held(path(0), 0, 50)
    broken[100, 0] = np.inf
    assert trim_episode(Episode({"observation": {"state": broken}}), "auto").num_steps == 290
    assert trim_episode(episode(np.zeros((100, 4))), "auto") is None


def test_trimming_keeps_a_short_jerky_episode():
    state = np.random.default_rng(0).normal(size=(14, 3))
    assert trim_episode(Episode({"observation": {"state": state}}), "auto").num_steps == 14


def test_trimming_refuses_what_it_cannot_tell():
    with pytest.raises(UsageError, match="rest or motion"):
        trim_episode(Episode({"action": path(0)}), "auto")
    with pytest.raises(UsageError, match="no state or action"):
        trim_episode(Episode({"action": np.arange(20)}), "auto")


def test_trimming_gives_the_same_episodes_when_they_are_appended(tmp_path):
    for day in (0, 1):
        waits = [episode(held(path(day), 0, wait)).replace(id=f"{day}-{wait}") for wait in (30, 60)]
        write_episodes(waits, tmp_path / "raw" / str(day))
        trimmed = open_episodes(sorted((tmp_path / "raw").iterdir())).apply(trim="auto", trim_margin=2)
        write_episodes(trimmed, tmp_path / "out", append=True)
    lengths = [own.num_steps for own in open_episodes(tmp_path / "out")]
    assert lengths == [own.num_steps for own in trimmed] == pytest.approx([242] * 4, abs=2)


def kept_rows(targets, glitched=(), wrong=0):
    steps = episode(targets).steps
    state, action = steps["observation"]["state"].copy(), steps["action"].copy()
    state[list(glitched)] = action[list(glitched)] = wrong
    whole = Episode({"observation": {"state": state}, "action": action, "row": np.arange(len(state))}).replace(fps=FPS)
    rows = trim_episode(whole, "auto").steps["row"]
    return rows[0], rows[-1]


@pytest.mark.parametrize("wrong", [4095, -1, 0])
@pytest.mark.parametrize("rows", [[150], [150, 151, 152], [100, 200]])
def test_a_glitch_does_not_change_what_is_trimmed(wrong, rows):
    targets = held(held(path(4), 239, 60), 0, 45) + 20
    assert kept_rows(targets, rows, wrong) == kept_rows(targets) == pytest.approx((45, 284 + LAG), abs=2)


def test_a_glitch_in_the_first_row_and_a_pulse_of_the_gripper_are_kept():
    targets = held(held(path(4), 239, 60), 0, 45) * [1, 1, 1, 0]
    targets[320, 3] = 1
    assert kept_rows(targets, [0], 4095) == (0, 321 + LAG)


@pytest.mark.parametrize("period", [4, 5, 7.5, 15])
def test_wiping_is_motion(period):
    wave = np.sin(np.arange(150) * 2 * np.pi / period)
    assert kept_rows(np.outer(wave, [1, 0, 0, 0])) == (0, 149)
    targets = held(held(path(4), 239, 240), 0, 45)
    targets[285:435, 0] += wave / 20
    first, last = kept_rows(targets)
    assert 43 <= first <= 45
    assert 434 + LAG <= last <= 434 + LAG + 32
    idle = scored([episode(own) for own in (path(0), path(1), path(2), targets[45:435])])["idle"]
    assert not idle.suspects
    assert idle.values[3] < 0.05


def travelling(values):
    return Episode({"observation": {"state": values}, "action": values, "row": np.arange(len(values))})


def test_a_long_walk_is_neither_idle_nor_trimmed_more_than_a_short_one():
    walks = [np.random.default_rng(n).normal(0, 0.02, (n, 3)).cumsum(axis=0) for n in (20_000, 25, 26, 27)]
    episodes = list(map(travelling, walks))
    idle = scored(episodes)["idle"]
    assert (idle.values[0] < 0.02, idle.suspects) == (True, {})
    assert len(trim_episode(episodes[0], "auto").steps["row"]) > 19_900


@pytest.mark.parametrize("length", [250, 3000])
@pytest.mark.parametrize("noise", [0, 2e-4])
def test_slow_steady_motion_is_no_pause_and_a_wait_within_it_is(length, noise):
    line = np.linspace(0, [1, 2, 3], length)
    paths = [line, held(line, length // 2, length)]
    episodes = [travelling(own + np.random.default_rng(0).normal(0, noise, own.shape)) for own in paths]
    assert scored(episodes)["idle"].values == pytest.approx([0, 0.5], abs=0.03)
    assert len(trim_episode(episodes[0], "auto").steps["row"]) >= length - 60


def test_a_score_in_an_expression_goes_by_the_state_beside_an_episode_without_one(tmp_path):
    steps = [{"observation": {"note": ["a"] * 240} | ({"state": path(n)} if n else {})} for n in range(4)]
    write_episodes([Episode(own, id=f"e{n}") for n, own in enumerate(steps)], tmp_path / "data", num_shards=1)
    assert [own.id for own in open_episodes(tmp_path / "data").where("score.idle < 0.5")] == ["e1", "e2", "e3"]
