"""A copy of someone else's LeRobot dataset takes the statistics of its videos from there, where they are right."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import PUBLIC, expects, needs_public

from beam_envlog import Episode, open_episodes, operations, write_episodes
from beam_envlog._formats.lerobot import _statistics

KEY = "observation.images.top"


def frames(number, count=12, size=(64, 96)):
    ramp = np.linspace(0, 120, size[1])[None, None, :, None] + np.arange(count)[:, None, None, None]
    return np.broadcast_to(ramp + np.array([10, 40, 70]) + 20 * number, (count, *size, 3)).astype(np.uint8)


def foreign(folder, version):
    """Without the files in which we keep our own counts."""
    episodes = [
        Episode(
            {
                "observation": {"images": {"top": frames(n)}, "state": np.zeros((12, 2), np.float32)},
                "action": np.zeros((12, 2), np.float32),
            },
            metadata={"task": "t"},
        )
        for n in range(3)
    ]
    write_episodes(episodes, folder, format="lerobot", fps=10, video="h264", lerobot_version=version)
    shutil.rmtree(folder / "meta" / "beam_envlog")
    (folder / "manifest.json").unlink()
    return folder


@pytest.fixture
def measured(monkeypatch):
    """How many frames each call has decoded."""
    counts, colours_of = [], _statistics.colours_of
    monkeypatch.setattr(_statistics, "colours_of", lambda own: counts.append(len(own)) or colours_of(own))
    return counts


def totals(folder):
    return json.loads((folder / "meta" / "stats.json").read_text())[KEY]


@pytest.mark.parametrize(
    ("source", "output", "decoded"), [("3.0", "3.0", 9), ("2.1", "2.1", 9), ("3.0", "2.1", 9), ("2.1", "3.0", 36)]
)
def test_stated_ones_are_used_if_they_are_enough(source, output, decoded, measured, tmp_path):
    original = foreign(tmp_path / "in", source)
    for name, dataset in (("out", original), ("again", tmp_path / "out")):
        write_episodes(open_episodes(dataset), tmp_path / name, format="lerobot", lerobot_version=output)
        for measure in ("min", "max", "mean", "std", "count"):
            assert np.allclose(totals(tmp_path / name)[measure], totals(original)[measure], atol=0.02)
        assert name == "again" or sum(measured) == decoded
    assert ("q99" in totals(tmp_path / "out")) == ("3.0" in (source, output))


@pytest.mark.parametrize("measure", ["mean", "std", "count"])
def test_wrong_ones_are_measured_again(measure, measured, tmp_path, out):
    (path,) = foreign(tmp_path / "in", "3.0").glob("meta/episodes/*/*.parquet")
    rows = pq.read_table(path).to_pylist()
    rows[1][f"stats/{KEY}/{measure}"] = [5] if measure == "count" else [[[0.0]]] * 3
    pq.write_table(pa.Table.from_pylist(rows), path)
    write_episodes(open_episodes(tmp_path / "in"), out, format="lerobot")
    assert measured.count(12) == 1
    assert np.allclose(totals(out)[measure], totals(tmp_path / "in")[measure], atol=0.01)


@needs_public
@expects("")
def test_those_of_real_footage_are_borne_out(measured, out):
    write_episodes(open_episodes(PUBLIC / "g1_footage"), out, format="lerobot")
    assert measured == [3] * 4


def test_video_is_scaled_much_as_its_pixels_would_be(tmp_path):
    episode = open_episodes(foreign(tmp_path / "in", "3.0"))[1]
    as_pixels = Episode({"camera": np.array(episode.steps["observation"]["images"]["top"])})
    scaled = operations.resize_images(episode, 32, 40).steps["observation"]["images"]["top"]
    assert np.abs(scaled.astype(int) - operations.resize_images(as_pixels, 32, 40).steps["camera"]).max() <= 5
