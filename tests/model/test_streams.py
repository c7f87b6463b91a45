import io
import itertools
import math
import random

import numpy as np
import pytest
from PIL import Image

from beam_envlog import Episode, open_episodes, write_episodes
from beam_envlog._model._streams import NO_TIME, SECOND, Run, Stream, Timeline, runs
from beam_envlog.errors import DamageError, UsageError

EPOCH = 1_700_000_000 * SECOND


def made_up(draw, is_held):
    """A stream with flaws, and the truth: its good messages as (time, position), and the tick of each time."""
    rate, jitter = draw.choice([5, 10, 29.97, 30, 60, 100]), draw.choice([0, 0.05, 0.15])
    start, latency, count = draw.uniform(0, 0.6), draw.choice([0, 0, 0.04]), int(draw.uniform(6, 7) * rate)
    lost = set()
    for first in draw.sample(range(1, count - 5, 9), draw.randrange(3)):
        lost |= set(range(first, first + draw.choice([1, 1, 2, 4])))
    ticks = {
        EPOCH + int((start + (tick + draw.uniform(-jitter, jitter)) / rate) * SECOND): tick
        for tick in range(count)
        if tick not in lost
    }
    stamps = [*ticks, *draw.sample(list(ticks), draw.randrange(3))]
    for bad in draw.sample([0, 0, 1, -EPOCH, 2 * EPOCH, 2**63 - 1, NO_TIME], draw.randrange(3)):
        stamps.insert(draw.randrange(len(stamps)), bad)
    if draw.random() < 0.3:
        draw.shuffle(stamps)
    shift = round(latency * SECOND)
    good = [(stamp - shift, position) for position, stamp in enumerate(stamps) if stamp in ticks]
    return Stream(np.array(stamps), is_held, latency), good, {time - shift: own for time, own in ticks.items()}, rate


def rows_one_by_one(streams, good, ticks, clock):
    first = max(min(own)[0] for own in good.values())
    last = min(max(good[key])[0] for key in good if not streams[key].is_held)
    if isinstance(clock, str):
        frames = sorted(ticks[clock].items())
        times = [frames[-1][0]]
        for (time, tick), (later, next_tick) in itertools.pairwise(frames):
            times += [time + round(step * ((later - time) / (next_tick - tick))) for step in range(next_tick - tick)]
    else:
        times = [first + round(row * (SECOND / clock)) for row in range(math.ceil(10 * clock))]
    return sorted(time for time in times if first <= time <= last)


@pytest.mark.parametrize("seed", range(80))
def test_aligning_is_what_a_loop_over_the_rows_gives(seed):
    draw, keys = random.Random(seed), ["camera", "joints", "action"]
    parts = zip(*(made_up(draw, key == "action") for key in keys))
    streams, good, ticks, rates = (dict(zip(keys, own)) for own in parts)
    clock, max_age = draw.choice(["camera", "camera", 12.5]), draw.choice([0.3, 2, 2])
    times = rows_one_by_one(streams, good, ticks, clock)
    taken = {key: [max(own for own in good[key] if own[0] <= time) for time in times] for key in keys}
    ages = {key: max(time - own[0] for time, own in zip(times, taken[key])) / SECOND for key in keys}
    timeline = Timeline(streams, clock, max_age)
    assert timeline.fps == (round(rates["camera"]) if clock == "camera" else clock)
    assert timeline.row_times().tolist() == times
    if max(ages["camera"], ages["joints"]) > max_age:
        with pytest.raises(DamageError, match="seconds old at step"):
            timeline.aligned()
        return
    found = timeline.aligned()
    assert {key: own.tolist() for key, own in found.taken.items()} == {k: [p for _, p in taken[k]] for k in keys}
    begins, ends = ({key: pick(good[key])[0] for key in keys} for pick in (min, max))
    late, early = max(keys, key=begins.get), min(keys[:2], key=ends.get)
    start = min(begins["camera"], begins["joints"], sorted(ticks["action"])[1])
    before, after = begins[late] - start, max(ends.values()) - ends[early]
    assert found.metadata == {
        "cut_time": {
            "start": before / SECOND,
            "start_by": late,
            "end": after / SECOND,
            "end_by": early,
            "share": (before + after) / (max(ends.values()) - start),
        },
        "greatest_age": ages,
        "repeated_rows": {key: len(times) - len(set(taken[key])) for key in keys},
        "unused_stamps": {key: len(streams[key].times) - len(ticks[key]) for key in keys},
    }
    if clock == "camera":
        start, stop = sorted(draw.sample(times, 2))
        assert timeline.aligned(start, stop).times.tolist() == [time for time in times if start <= time < stop]


def timeline_of(seconds):
    return Timeline({"camera": Stream(EPOCH + np.rint(np.array(seconds) * SECOND).astype(np.int64))}, "camera")


@pytest.mark.parametrize("jitter", [0, 0.3])
def test_an_hour_at_29_97_loses_and_repeats_no_frame(jitter):
    frames = np.arange(107_892.0) + np.random.default_rng(0).uniform(-jitter, jitter, 107_892)
    frames[500:503] = frames[503] - [0.03, 0.02, 0.01]  # These came late, all at once.
    timeline = timeline_of(frames / 29.97)
    assert timeline.fps == 30
    assert np.array_equal(timeline.aligned().taken["camera"], np.arange(107_892))


def test_a_clock_that_changes_its_pace_has_no_rate():
    assert timeline_of([*np.arange(200) / 10, *20 + np.arange(100) / 30]).fps is None


@pytest.mark.parametrize(
    ("rate", "gap", "is_damage"), [(100, 0.2, False), (100, 0.4, True), (2, 1, False), (2, 2, True)]
)
def test_the_default_age_is_a_quarter_second_or_three_periods(rate, gap, is_damage):
    times = np.arange(10 * rate) / rate
    times = times[(times <= 3) | (times >= 3 + gap)]
    streams = {"observation/state": (times, times), "action": ([0], [1]), "task": ([0], ["go"]), "goal": ([0], [2])}
    if is_damage:
        with pytest.raises(DamageError, match=r"observation/state is .* old .* `max_age="):
            Episode.from_streams(streams, clock=20, held=["goal"])
    episode = Episode.from_streams(streams, clock=20, held=["goal"], max_age=gap if is_damage else None)
    assert episode.metadata["greatest_age"]["observation_state"] == pytest.approx(gap - 0.05)


@pytest.mark.parametrize(("start", "dtype"), [(0, float), (1 / 30, float), (1.7e9, float), (7, np.float32)])
def test_the_rounding_of_floats_shifts_no_row(start, dtype):
    times = (start + np.arange(300) / 30).astype(dtype)
    episode = Episode.from_streams({"x": (times, np.arange(300)), "task": ([0], ["go"])}, clock=30)
    assert episode.steps["x"].tolist() == list(range(300))


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([0, 0.2, 0.4], [1, 0, 2, 0, 4]),
        ([0.11, 0.12, 0.43], [0, 0, 3, 0, 4]),
        ([-5, 0.3, 5], [0, 0, 0, 2, 0]),
    ],
)
def test_a_reward_is_earned_once(times, expected):
    streams = {"x": (np.arange(5) / 10, range(5)), "reward": (times, [1.0, 2.0, 4.0])}
    assert Episode.from_streams(streams, clock=10).steps["reward"].tolist() == expected


def test_runs():
    times = EPOCH + np.arange(6)
    assert runs(times, np.array([0, 1, 1, 0, 0, 1], bool)) == [
        Run(EPOCH + 1, EPOCH + 3, True),
        Run(EPOCH + 5, None, True),
    ]
    assert [own.value for own in runs(times, ["a", "a", "", "a", "b", "b"])] == ["a", "a", "b"]
    assert runs(times[::-1], [1, 1, 1, math.nan, 0, 0]) == [Run(EPOCH, EPOCH + 2, 0), Run(EPOCH + 3, None, 1)]
    assert runs(times[:0], []) == []


def encoded(pixels, kind):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def recording(rate, lost):
    frames = np.delete(np.arange(40), lost)
    times = 1.7e9 + (frames + np.random.default_rng(1).uniform(-0.1, 0.1, len(frames))) / rate
    fast = np.arange(-10, 300) / 200
    streams = {
        "observation/depth": (1.7e9 + fast[::10], [encoded(np.full((32, 32), 999, np.uint16), "png")] * 31),
        "observation/images/top": (times, [encoded(np.full((32, 32, 3), 6 * n, np.uint8), "jpeg") for n in frames]),
        "observation/state": (1.7e9 + fast, fast[:, None]),
        "action": ([1.7e9 - 1], [[0.5]]),
    }
    return Episode.from_streams(streams, metadata={"task": "go"}, names={"action": ["grip"]})


def test_recordings_of_one_camera_share_a_lerobot_dataset(tmp_path):
    write_episodes([recording(29.97, []), recording(30.1, [7, 8])], tmp_path / "out", format="lerobot")
    (episode,) = open_episodes(tmp_path / "out").apply(where="metadata.repeated_rows.observation_images_top == 2")
    seen = episode.steps["observation"]
    assert (episode.fps, episode.names["action"]) == (30, ("grip",))
    assert np.rint(seen["images"]["top"].mean(axis=(1, 2, 3)) / 6).tolist() == [*range(7), 6, 6, *range(9, 40)]
    assert seen["state"].ravel() == pytest.approx(np.arange(40) / 30.1, abs=0.01)
    assert np.unique(seen["depth"]).tolist() == [999]


PAIR = ([0, 0.1], [1, 2])


@pytest.mark.parametrize(
    ("streams", "options", "error", "text"),
    [
        ({"x": PAIR}, {"clock": None}, UsageError, "No stream is a camera"),
        ({"state": PAIR}, {"clock": "stat"}, UsageError, "Did you mean 'state'"),
        ({"state": PAIR}, {"latency": {"stat": 1}}, UsageError, "Did you mean 'state'"),
        ({"x": PAIR}, {"clock": math.nan}, UsageError, "or a rate"),
        ({"x": PAIR}, {"max_age": -1}, UsageError, "0 or more"),
        ({"x": PAIR, "x/y": PAIR}, {}, UsageError, "both a stream and the group"),
        ({"x": ([0, 1], [1])}, {}, UsageError, "2 times and 1 values"),
        ({"x": ([EPOCH, EPOCH + 1], [1, 2])}, {}, UsageError, "are not seconds"),
        ({"x": (np.float32([1.7e9, 1.7e9 + 0.1]), [1, 2])}, {}, UsageError, "float32.* steps of 128 seconds"),
        ({"x": (np.float32([1.7e9, 1.7e9 + 0.1]).tolist(), [1, 2])}, {}, UsageError, "rounded to float32"),
        ({"x": PAIR, "reward": ([9], [1])}, {}, DamageError, "reward has no time within the rows"),
        ({"x": PAIR, "y": ([], [])}, {}, DamageError, "y has no messages"),
        ({"x": ([1e9, 1e9 + 1], [1, 2]), "y": ([0, 0], [1, 2])}, {}, DamageError, "y has no stamp near"),
        ({"x": PAIR, "y": ([5, 6], [1, 2])}, {}, DamageError, "y begins 4.9 seconds after x ends"),
        ({"x": ([1] * 5, range(5))}, {"clock": "x"}, DamageError, "most would be lost"),
        ({"x": ([1, 80_000], [1, 2])}, {"clock": 1000}, DamageError, "at most 10,000,000"),
        ({"x": ([1, 1.001, 1.002, 80_000], range(4))}, {"clock": "x"}, DamageError, "at most 10,000,000"),
    ],
)
def test_refusals(streams, options, error, text):
    with pytest.raises(error, match=text):
        Episode.from_streams(streams, **{"clock": 10} | options)
