"""The viewer and the statistics show data as it is."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from beam_envlog import Episode
from beam_envlog._analysis.statistics import _presentation
from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._analysis.viewer import _episodes, _pictures
from beam_envlog._model._episode import block_of

GREY = np.random.default_rng(0).integers(0, 256, (12, 84, 84), np.uint8)


def details(steps, evidence=(), budget=1 << 20):
    return _episodes.details(block_of(Episode(steps)), budget, False, evidence)


def shown(values, row, name="pixels"):
    (camera,) = _pictures.cameras_of(block_of(Episode({"observation": {name: values}}))).values()
    return np.array(Image.open(io.BytesIO(_pictures.served_file(camera, row)))), _pictures.described(camera)


def test_text_is_shown_by_step_and_a_cut_is_said():
    tasks = np.array(["open", "open", "pick", "open"], object)
    assert details({"task": tasks})["texts"] == [
        {"name": "task", "texts": ["open", "pick"], "runs": [[0, 0], [2, 1], [3, 0]], "end": None}
    ]
    assert _episodes.table_columns(block_of(Episode({"task": tasks})))["task"] == ["open → pick → open"]
    many = np.array([f"move {n} " + "x" * 200 for n in range(500)], object)
    (found,) = details({"task": many}, budget=50_000)["texts"]
    assert 0 < found["end"] == len(found["runs"]) < 500
    (task,) = _episodes.table_columns(block_of(Episode({"task": many})))["task"]
    assert (task.startswith("499 changes among"), "move 50 " in task, task.endswith("more characters)")) == (True,) * 3


@pytest.mark.parametrize(("order", "size"), [(1, 4), (-1, 4), (1, 3)])
def test_of_a_stack_on_the_axis_of_the_channels_the_newest_frame_is_shown(order, size):
    stack = np.stack([GREY[age : age + 8] for age in range(size)][::order], axis=-1)
    picture, said = shown(stack, 5)
    assert (np.array_equal(picture, GREY[5 + size - 1]), said["remark"]) == (
        True,
        f"the newest of {size} stacked frames",
    )


def test_four_channels_are_colours_only_if_the_last_is_opaque():
    four = np.stack([GREY[:3], GREY[3:6], GREY[6:9], GREY[9:]], axis=-1)
    assert np.array_equal(shown(four, 1)[0], np.block([[GREY[1], GREY[4]], [GREY[7], GREY[10]]]))
    four[..., 3] = 255
    assert np.array_equal(shown(four, 1)[0], four[1, ..., :3])


def test_depth_has_one_scale_for_the_episode():
    depth = np.full((3, 40, 40), 1000, np.uint16)
    depth[1, :20], depth[2, :20], depth[0, 0, 0] = 500, 3000, 0
    pictures = [shown(depth, row, "depth")[0] for row in range(3)]
    assert len({tuple(own[30, 30]) for own in pictures}) == 1 != len({tuple(own[5, 5]) for own in pictures})
    assert (shown(depth, 0, "depth")[1]["scale"], pictures[0][0, 0].tolist()) == ((500, 3000), [0, 0, 0])


def test_evidence_has_something_to_point_at():
    times = np.arange(10) / 10 + (np.arange(10) > 6)
    steps = {"observation": {"wide": np.zeros((10, 300)), "time": times}}
    gap = {"kind": "time_gap", "field": "observation/time", "dimension": 0, "step": 7}
    fields = details(steps, [{"kind": "non_finite", "field": "observation/wide", "dimension": 290}, gap])["fields"]
    assert next(own for own in fields if own["width"] == 300)["dimensions"][-2:] == [255, 290]
    (intervals,) = (own for own in fields if own.get("isInterval"))
    assert np.frombuffer(base64.b64decode(intervals["values"])).round(3).tolist() == [0.1] * 6 + [1.1, 0.1, 0.1]
    assert not any(own.get("isInterval") for own in details({"timestamp": np.arange(10) / 10})["fields"])


def test_a_histogram_counts_rare_values_or_says_that_it_estimates():
    rewards, noise = np.zeros(40_000), np.random.default_rng(0).normal(size=40_000)
    rewards[[5, 20_001, 39_000]], rewards[7] = 1, 2
    parts = [Accumulator(), Accumulator()]
    for part, rows in zip(parts, (slice(25_000), slice(25_000, None))):
        part.add(block_of(Episode({"reward": rewards[rows], "noise": noise[rows]})))
    parts[0].merge(parts[1])
    fields = parts[0].result()["fields"]
    assert _presentation.bins(fields["reward"]) == [("0", 39_996), ("1", 3), ("2", 1)]
    assert [_presentation.amount(fields[name], 3) for name in ("reward", "noise")] == ["3", "about 3"]


def test_numbers_that_differ_read_differently():
    assert _presentation.numbers([1000.01, 1000.04]) == ["1000.01", "1000.04"]
    assert _presentation.numbers([0.123456, 20, 123456.7, None]) == ["0.1235", "20", "123,457", "-"]


@pytest.mark.parametrize("missing", [None, np.nan])
def test_uneven_time_is_plotted_by_its_intervals_wherever_it_is(missing):
    times = [0.0, 0.1, missing, 0.3, 0.4, 2.5, 2.6]
    (found,) = (own for own in details({"observation": {"timestamp": times}})["fields"] if own.get("isInterval"))
    assert np.frombuffer(base64.b64decode(found["values"])).round(3).tolist() == [0.1, 0.1, 2.1, 0.1]
    assert np.frombuffer(base64.b64decode(found["steps"]), "<i4").tolist() == [1, 4, 5, 6]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_normalised_pictures_are_shown_on_one_scale(axes):
    colours = np.random.default_rng(0).integers(0, 256, (4, 32, 48, 3), np.uint8)
    values = (colours.astype(np.float32) / 127.5 - 1).transpose(axes)
    picture, said = shown(values, 2, "input")
    assert (np.array_equal(picture, colours[2]), said["scale"], said["size"]) == (True, (-1, 1), [48, 32])
    found = details({"observation": {"input": values, "points": np.ones((4, 10, 21, 3)) * -2}})
    assert [own["name"] for own in found["fields"]] == ["observation/points"]
