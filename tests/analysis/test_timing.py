import shlex

import numpy as np
import pytest
from scipy import ndimage
from support import PUBLIC, cli, needs_public

from beam_envlog import Episode, open_episodes, write_episodes
from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._model._episode import block_of
from beam_envlog._video import _frames
from beam_envlog.operations._scores import _scoring
from beam_envlog.operations._scores._score import Seen
from beam_envlog.operations._scores._timing import CAMERA_LAG, REPEATED_FRAMES

pytestmark = pytest.mark.filterwarnings("ignore::beam_envlog.DataWarning")
TASK = {"task": "follow the spots"}


def filmed(seed, lag, rows=150, fps=30, side=16, hold=1, path=None):
    """Four joints move two spots. The camera shows them `lag` seconds late, and takes a frame every `hold` rows."""
    rng, fine = np.random.default_rng(seed), np.arange(-2, rows / fps + 2, 0.01)
    wander = ndimage.gaussian_filter1d(rng.normal(size=(4, len(fine))), 20)
    wander = np.tanh(wander / wander.std() / 1.5) if path is None else path(fine)
    joints, shown = (
        np.stack([np.interp(times, fine, own) for own in wander], axis=1)
        for times in (np.arange(rows) / fps, np.arange(rows) // hold * hold / fps - lag)
    )
    spots = np.exp(-np.square((np.linspace(-1.2, 1.2, side) - shown[..., np.newaxis]) / 0.3))
    light = 40 + 130 * spots[:, 0, :, None] * spots[:, 1, None] + 70 * spots[:, 2, :, None] * spots[:, 3, None]
    light = (light + rng.normal(size=light.shape))[np.arange(rows) // hold * hold]
    frames = np.repeat(light.astype(np.uint8)[..., np.newaxis], 3, axis=3)
    state = (joints + 0.002 * rng.normal(size=joints.shape)) * [1, 57, 1000, 0.01]
    return Episode({"observation": {"front": frames, "state": state}, "action": state}, metadata=TASK).replace(fps=fps)


def scored(episodes):
    scores = CAMERA_LAG, REPEATED_FRAMES
    tables = [_scoring.measured(scores, Seen(block_of(own))) for own in episodes]
    lag, repeats = _scoring.judged(scores, _scoring.joined(tables)).values()
    return lag, repeats, lag.pooled["timing"][0]


def statistics(folder):
    accumulator = Accumulator()
    for episode in open_episodes(folder):
        accumulator.add(block_of(episode))
    return accumulator.result()


def test_the_interval_holds_a_known_lag_nine_times_in_ten():
    held = []
    for trial, lag in enumerate(np.linspace(0, 0.3, 20)):
        found, _, timing = scored(filmed([trial, own], lag, fps=(30, 20, 15, 60)[trial % 4]) for own in range(4))
        held.append(timing["lag"] is not None and timing["low"] <= lag <= timing["high"] < timing["low"] + 0.12)
        assert not found.suspects
    assert np.mean(held) >= 0.9


def test_one_late_camera_is_named_and_leaves_the_pooled_lag_alone():
    found, _, timing = scored(filmed(seed, lag) for seed, lag in enumerate([0.1, 0.1, 0.6, 0.1, 0.1]))
    assert list(found.suspects) == [2] and found.suspects[2].field == "observation/front"
    assert found.suspects[2].lag == pytest.approx(0.6, abs=1 / 30)
    assert found.values == pytest.approx([0.1, 0.1, 0.6, 0.1, 0.1], abs=1 / 30)
    assert timing["low"] < 0.1 < timing["high"] < 0.14


def unrelated(seed):
    seen, felt = (filmed(own, 0).steps["observation"] for own in (seed, seed + 100))
    return Episode({"observation": {"front": seen["front"], "state": felt["state"]}}).replace(fps=30)


def periodic(seed):
    return filmed(seed, 0.2, path=lambda times: np.sin(4 * np.pi * times + np.arange(4)[:, np.newaxis] + seed))


def swaying(seed, lag, hertz):
    rng = np.random.default_rng(seed)
    rates, phases = hertz * rng.uniform(0.7, 1.2, (2, 4, 1)) * [[[1]], [[2]]], rng.random((2, 4, 1))
    return filmed(seed, lag, path=lambda times: 0.4 * np.sin(2 * np.pi * (rates * times + phases)).sum(axis=0))


@pytest.mark.parametrize("hertz", [0.1, 0.2, 0.3, 0.6])
@pytest.mark.parametrize("lag", [0.133, -0.1])
def test_smooth_motion_gives_the_true_lag_or_none(lag, hertz):
    found, _, timing = scored(swaying(seed, lag, hertz) for seed in range(6))
    assert not found.suspects
    if timing["lag"] is None:
        assert hertz < 0.6 and timing["correction"] is None
    else:
        assert timing["low"] <= lag <= timing["high"]


@pytest.mark.parametrize(
    ("make", "count", "reason"),
    [
        (unrelated, 6, "clearly"),
        (periodic, 6, "clearly"),
        (lambda seed: swaying(seed, 0.1, 0.15), 4, "too smooth"),
        (lambda seed: filmed(seed, 0.1), 2, "it takes 3 episodes"),
        (lambda seed: filmed(seed, 0.1, rows=20), 4, "too few steps"),
        (lambda seed: Episode(filmed(seed, 0.1).steps), 4, "no frame rate"),
    ],
)
def test_no_lag_is_given_where_the_data_cannot_tell(make, count, reason):
    found, _, timing = scored(map(make, range(count)))
    assert timing["lag"] is timing["low"] is timing["high"] is timing["correction"] is None
    assert reason in timing["reason"] and not found.suspects


@pytest.mark.parametrize(("hold", "video"), [(1, "h264"), (2, "h264"), (3, "h264"), (3, "lossless")])
def test_repeated_frames_give_the_true_rate(out, hold, video):
    write_episodes([filmed(seed, 0, side=64, hold=hold) for seed in range(2)], out, format="lerobot", video=video)
    _, repeats, timing = scored(open_episodes(out))
    assert repeats.values == pytest.approx([1 - 1 / hold] * 2, abs=0.04)
    assert timing["true_fps"] == (pytest.approx(30 / hold, abs=1) if hold > 1 else None)


def test_the_printed_shift_corrects_video_which_is_decoded_once(tmp_path, monkeypatch):
    late, fixed = tmp_path / "late", tmp_path / "fixed"
    write_episodes([filmed(seed, 0.2, side=64) for seed in range(4)], late, format="lerobot", video="h264")
    (line,) = (line for line in cli("stats", late).stdout.splitlines() if "--set" in line)
    flags = shlex.split(line[line.index("--set") :])
    assert flags == ["--set", "observation/images/front=shift(observation.images.front, 6)"]
    cli("convert", late, "-o", fixed, "--format", "lerobot", *flags)

    decoded, frame = [], _frames._Cursor.frame
    monkeypatch.setattr(_frames._Cursor, "frame", lambda self, number: decoded.append(number) or frame(self, number))
    (timing,) = statistics(fixed)["timing"]
    assert timing["low"] < 0 < timing["high"] < 0.03 and timing["correction"] is None
    assert 600 <= len(decoded) <= 600 + 4  # Each episode also gives a thumbnail.


@pytest.mark.parametrize("flags", ["--every 2", "--resample 20", "--source-fps 60 --every 2 --resample 20"])
def test_the_printed_shift_counts_the_rows_before_thinning(out, flags):
    write_episodes([filmed(seed, 0.2, rows=240) for seed in range(4)], out)
    assert "--set 'observation/front=shift(observation.front, 6)'" in cli("stats", out, *flags.split()).stdout


def frozen_among(frames, length, video, out):
    parts = [frames[start : start + length] for start in range(0, 4 * length, length)]
    parts[2] = parts[2][[0] * length]
    steps = ({"observation": {"front": own}, "action": np.ones((length, 2))} for own in parts)
    write_episodes([Episode(own, metadata=TASK).replace(fps=30) for own in steps], out, format="lerobot", video=video)
    return [int(own.rpartition("/")[2]) for own in statistics(out)["suspects"]["frozen_camera"]["ids"]]


@pytest.mark.parametrize(("video", "side"), [("h264", 64), ("h264", 160), ("av1", 96)])
def test_a_frozen_camera_is_found_in_a_scene_whose_key_frames_differ(out, video, side):
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(side, side, 3)), (1.5, 1.5, 0.6))
    frames = filmed(0, 0, rows=60, side=side).steps["observation"]["front"] + 30 * texture / texture.std()
    assert frozen_among(frames.clip(0, 255).astype(np.uint8), 15, video, out) == [2]


@needs_public
def test_a_frozen_camera_is_found_in_real_footage(out):
    episode = open_episodes(PUBLIC / "g1_footage")[:1].apply(resize="120x160")[0]
    assert frozen_among(np.asarray(episode.steps["observation"]["images"]["cam_high"][:60]), 15, "h264", out) == [2]


def test_expressions_take_the_scores_without_stats(out):
    write_episodes([filmed(seed, lag) for seed, lag in enumerate([0, 0.5, 0, 0])], out)
    kept = open_episodes(out).where("score.camera_lag < 0.2 and score.repeated_frames < 0.1")
    assert [own.index for own in kept] == [0, 2, 3]
