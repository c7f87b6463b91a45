"""Videos that other programs have written are copied, joined and decoded to the right frames."""

import io

import av
import numpy as np
import pyarrow as pa
import pytest
from formats.handmade import CAMERA, LENGTHS, build, change, decoded, encode, load, numbers_of, read
from PIL import Image
from support import cli, write

from beam_envlog import open_episodes, write_episodes


def test_splits_and_shards_share_one_video_and_one_table_until_an_append(tmp_path, out):
    build(tmp_path / "in/a", video={"g": "1"})
    call = ("convert", tmp_path / "in", "-o", out, "--format", "lerobot", "--split", "train=0.5,val=0.5", "--append")
    cli(*call)
    assert [len(list(out.glob(f"{folder}/**/file-*"))) for folder in ("data", "videos", "meta/episodes")] == [2, 1, 1]
    assert decoded(out) == [number for numbers in read(out)[0] for number in numbers]
    build(tmp_path / "in/b", video={"g": "1"}, first_number=128)
    cli(*call)
    found, said = read(out)
    wanted = [[first + number for number in numbers_of(e)] for first in (0, 128) for e in range(len(LENGTHS))]
    assert (sorted(found), said, len(list(out.glob("meta/episodes/*/*")))) == (wanted, "", 1)
    (out / "manifest.json").unlink()
    assert "ok, 12 episodes" in cli("verify", out).stdout


def test_what_would_fail_in_lerobot_is_said_with_a_flag(tmp_path, out):
    source = build(tmp_path / "source")
    call = ("convert", source, "-o", out, "--format", "lerobot", "--set", "observation/note='x'")
    assert "Use --resample 2," in cli(*call, "--every", 4, status=2).stderr
    renamed = "--rename", "action=action/arm,observation/state=observation/q"
    said = cli(*call, *renamed, "--role", "action=none,observation/state=none").stderr
    assert [text for text in ("--role observation/q=state", "--role action/arm=action") if text not in said] == []
    assert "To train there" not in cli(*call, *renamed, "--overwrite").stderr
    assert load(out / "meta/info.json")["features"].keys() >= {"observation.state", "action", "action.arm"}
    assert "source_observation.note" in load(out / "meta/info.json")["features"]


@pytest.mark.parametrize(("is_full", "levels"), [(False, (63, 102, 240)), (True, (54, 99, 255))])
def test_bt709_red_is_red(is_full, levels, tmp_path):
    def tag(_, stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 1 + is_full

    def red():
        planes = np.repeat(np.uint8(levels), [4096, 1024, 1024]).reshape(96, 64)
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        frame.colorspace, frame.color_range = 1, 1 + is_full
        return frame

    source = build(tmp_path / "source", "v2.1", (2,))
    encode(next(source.glob("videos/**/*.mp4")), [red(), red()], prepare=tag, qp="0")
    assert np.abs(open_episodes(source)[0].steps["observation"]["images"]["top"] - np.array([255, 0, 0])).max() <= 3


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
@pytest.mark.parametrize("to", ["lerobot", "parquet", "tfrecord"])
def test_tiff_depth_keeps_every_value(dtype, to, tmp_path, out):
    depth, file = (np.arange(80).reshape(8, 10) * 300.5).astype(dtype), io.BytesIO()
    Image.fromarray(depth).save(file, "tiff")
    key, unit = "observation.images.depth", "m" if dtype == "float32" else "mm"
    feature = {"dtype": "image", "shape": [8, 10, 1], "info": {"is_depth_map": True, "depth_unit": unit}}
    pictures = {key: pa.array([{"bytes": file.getvalue(), "path": "0.tiff"}] * 3)}
    source = build(tmp_path / "source", lengths=(3,), columns=lambda *_: pictures, features={key: feature}, video=None)
    write(source, out, to=to)
    for folder in (source, out):
        found = open_episodes(folder)[0].steps["observation"]["images"]["depth"]
        assert (found.dtype, found[2, ..., 0].tolist()) == (dtype, depth.tolist())
    if to == "lerobot":
        assert feature.items() <= load(out / "meta/info.json")["features"][key].items()
        assert load(out / "meta/stats.json")[key]["max"] == [[[depth.max()]]]


def test_quantised_depth_becomes_millimetres(tmp_path, out):
    source = build(tmp_path / "source", lengths=(3,))
    frames = [av.VideoFrame(64, 64, "gray12le") for _ in range(3)]
    for frame, code in zip(frames, (0, 2048, 4095)):
        frame.planes[0].update(np.full(frame.planes[0].buffer_size // 2, code, "<u2"))
    settings = {"x265-params": "lossless=1:log-level=none:pools=1:ctu=16"}
    encode(next(source.glob("videos/**/*.mp4")), frames, "libx265", "gray12le", **settings)
    scale = {"is_depth_map": True, "video.depth_min": 1.0, "video.depth_max": 5.095, "video.use_log": False}
    change(source / "meta/info.json", lambda info: info["features"][CAMERA].update(shape=[64, 64, 1], info=scale))
    write(source, out, to="lerobot")
    for folder in (source, out):
        depth = open_episodes(folder)[0].steps["observation"]["images"]["top"]
        assert (depth.dtype, depth[:, 5, 5, 0].tolist()) == (np.uint16, [1000, 3048, 5095])


@pytest.mark.parametrize("small_bytes", [0, 1 << 20])
def test_parts_are_joined_whether_they_are_fetched_whole_or_not(small_bytes, tmp_path, out, monkeypatch):
    monkeypatch.setattr("beam_envlog._formats.lerobot.writing._joining._SMALL_BYTES", small_bytes)
    write_episodes(open_episodes(build(tmp_path / "in", video={"g": "1"})), out, format="lerobot", num_shards=3)
    assert len(list(out.glob("videos/**/*.mp4"))) == 1
    assert read(out) == (list(map(numbers_of, range(6))), "")
