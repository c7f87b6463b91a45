"""The steps that make unlike robot datasets alike, through the command."""

import json

import numpy as np
import pytest
from formats.robots import camera, robot
from support import cli, expects, manifest

from beam_envlog import Episode, UsageError, open_episodes, write_episodes
from beam_envlog import operations as ops

pytestmark = expects("became av1", "Terminated episodes")
SMALL = (32, 32, 3)


def dataset(path, fps=30, cameras=("front",), video="lossless", length=12, **more):
    made = (robot(n, length, dict.fromkeys(cameras, SMALL), terminated=False, **more) for n in range(2))
    write_episodes(made, path, format="lerobot", fps=fps, video=video)
    return path


def test_sources_of_two_rates_and_cameras_become_one_dataset(tmp_path, out):
    fast, slow = dataset(tmp_path / "a", 30, ("front", "wrist")), dataset(tmp_path / "b", 20)
    flags = ("--resample", 10, "--fill", "observation/images/wrist", "--format", "lerobot", "--video", "lossless")
    cli("convert", fast, slow, "-o", out, *flags)
    info = json.loads((out / "meta/info.json").read_text())
    assert info["fps"] == 10 and "source_timestamp" not in info["features"]
    for found, source, step in zip(open_episodes(out), open_episodes([fast, slow]), (3, 3, 2, 2), strict=True):
        np.testing.assert_array_equal(camera(found), camera(source)[::step])
        np.testing.assert_array_equal(camera(found, "wrist"), camera(source)[::step] * (step == 3))
        assert set(camera(found, "wrist_is_null")) == {step == 2}
        assert found.total_reward == source.total_reward


def test_a_slower_source_is_refused_before_any_work(tmp_path, out):
    sources = dataset(tmp_path / "a", 30, ()), dataset(tmp_path / "b", 10, ())
    error = cli("convert", *sources, "-o", out, "--resample", 15, status=2).stderr
    assert f"{sources[1]}: episode" in error and "has 10 steps a second" in error and "--source-fps" in error
    assert not out.exists()
    cli("convert", sources[1], "-o", out, "--resample", 15, "--source-fps", 30)
    assert open_episodes(out)[0].num_steps == 6


def test_trimming_copies_the_video_and_starts_the_clock_again(tmp_path, out):
    source = dataset(tmp_path / "a", video="av1", moving=np.isin(np.arange(12), [5, 8]))
    result = cli("convert", source, "-o", out, "--trim", "steps.moving", "--trim-margin", 1, "--format", "lerobot")
    assert "encoded again" not in result.stderr and manifest(out)["filters"][0]["rows"] == 12
    for found, episode in zip(open_episodes(out), open_episodes(source), strict=True):
        np.testing.assert_array_equal(camera(found), camera(episode)[4:10])
        assert "source_timestamp" not in found.steps
    trimmed = ops.trim_episode(open_episodes(source)[0], "steps.moving")
    np.testing.assert_array_equal(trimmed.steps["timestamp"], np.float32(np.arange(4) / 30), strict=True)


def test_a_misspelt_field_is_not_filled(tmp_path, out):
    error = cli("convert", dataset(tmp_path / "a"), "-o", out, "--fill", "observation/images/frnt", status=2).stderr
    assert "Did you mean 'observation/images/front'" in error


@pytest.mark.parametrize(
    ("times", "fps", "cause"),
    [
        ([0, 0.1, 0.05, 0.3], 10, "goes back or is no number, at step 2"),
        (np.uint32([5, 6, 4, 7]), 10, "goes back or is no number, at step 2"),
        ([0, np.nan, 0.2, 0.3], 10, "at step 1"),
        ([0, 100, 210, 300], 10, "Bring that field to seconds"),
        ([0, 0.1, 0.2, 9000], 10, "gap of 9,000 seconds"),
        ([0, 1, 2, 3], None, "has 1 steps a second"),
        (None, None, "neither a rate nor a timestamp"),
    ],
)
def test_times_that_cannot_be_followed(times, fps, cause):
    episode = Episode({"action": np.ones(4), "timestamp": times})
    with pytest.raises(UsageError, match=cause):
        ops.resample(episode.replace(fps=fps), 5)


def test_filling_keeps_names_types_and_an_earlier_flag():
    rich = Episode({"arm": {"joints": np.ones((2, 2), "i2"), "word": ["a", "b"]}}).replace(
        names={"arm/joints": ["x", "y"]}
    )
    filled = ops.fill_field(Episode({"action": np.ones(3)}), "arm", like=rich)
    np.testing.assert_array_equal(filled.steps["arm"]["joints"], np.zeros((3, 2), "i2"), strict=True)
    assert filled.names == rich.names and filled.steps["arm"]["word"].tolist() == [""] * 3
    assert ops.fill_field(filled, "arm") == filled
    with pytest.raises(UsageError, match="its shape is not known"):
        ops.fill_field(rich, "leg")
