"""Video that is resized on its way into other video, or into files, is scaled one frame at a time."""

import av
import numpy as np
import pyarrow as pa
import pytest
from formats.handmade import CAMERA, LENGTHS, build, encode, load, number_in, numbers_of
from support import cli, expects, table, write

from beam_envlog import open_episodes, operations, transforms, write_episodes
from beam_envlog._video._clips import Clip


def camera(episode):
    return np.asarray(episode.steps["observation"]["images"]["top"])


@pytest.mark.parametrize(
    "flags",
    [(), ("--video", "h264"), ("--video", "lossless"), ("--video", "none"), ("--images", "jpeg", "--video", "copy")],
    ids=lambda flags: flags[-1] if flags else "av1",
)
def test_every_row_keeps_its_frame_and_the_statistics_are_true(flags, tmp_path, out):
    source = build(tmp_path / "source", video={"g": "5", "bf": "2"})
    cli("convert", source, "-o", out, "--format", "lerobot", "--resize", "128x128", *flags)
    found = list(map(camera, open_episodes(out)))
    assert [[number_in(frame[::2, ::2]) for frame in own] for own in found] == list(map(numbers_of, range(6)))
    wanted = np.concatenate([camera(operations.resize_images(own, 128, 128)) for own in open_episodes(source)])
    is_exact = flags[-1:] in (("lossless",), ("none",))
    assert np.abs(np.concatenate(found).astype(int) - wanted).mean() <= (0 if is_exact else 2)
    mean = np.ravel(load(out / "meta/stats.json")[CAMERA]["mean"])
    np.testing.assert_allclose(mean, wanted.mean(axis=(0, 1, 2)) / 255, atol=0.005)


@pytest.mark.parametrize("codec", ["av1", "h264"])
def test_the_key_frames_are_not_those_of_the_source(codec, tmp_path, out):
    source = build(tmp_path / "source", lengths=(12,), video={"g": "3", "bf": "0", "x264-params": "scenecut=0"})
    cli("convert", source, "-o", out, "--format", "lerobot", "--resize", "128x128", "--video", codec)
    pixels = [operations.resize_images(episode, 128, 128) for episode in open_episodes(source)]
    write_episodes(pixels, tmp_path / "plain", format="lerobot", video=codec)

    def packets(folder):
        with av.open(next(folder.glob("videos/**/*.mp4"))) as container:
            return [(packet.pts, packet.is_keyframe) for packet in container.demux() if packet.size]

    assert packets(out) == packets(tmp_path / "plain")


@pytest.mark.parametrize(
    ("matrix", "is_full", "levels"), [(1, False, (63, 102, 240)), (2, True, (76, 85, 255)), (2, False, (81, 90, 240))]
)
def test_red_stays_red(matrix, is_full, levels, tmp_path, out):
    def tag(_, stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + is_full

    def red():
        frame = av.VideoFrame.from_ndarray(np.repeat(np.uint8(levels), [4096, 1024, 1024]).reshape(96, 64), "yuv420p")
        frame.colorspace, frame.color_range = matrix, 1 + is_full
        return frame

    source = build(tmp_path / "source", "v2.1", (2,))
    encode(next(source.glob("videos/**/*.mp4")), [red(), red()], prepare=tag, qp="0")
    cli("convert", source, "-o", out, "--format", "lerobot", "--resize", "96x96")
    assert np.abs(camera(open_episodes(out)[0]) - np.array([255, 0, 0])).max() <= 4


@expects("which is lossy")
def test_each_frame_is_decoded_once(tmp_path, out, monkeypatch):
    source, fed, packets = build(tmp_path / "source"), [], Clip.packets

    def counted(clip, start=0, **options):
        for packet in packets(clip, start, **options):
            fed.extend([packet] * (clip.form.codec == "h264"))
            yield packet

    monkeypatch.setattr(Clip, "packets", counted)
    write(source, out, transforms.ResizeImages(128, 128), to="lerobot")
    assert sum(LENGTHS) <= len(fed) <= sum(LENGTHS) + 2 * 4  # A recipe is first tried on a few rows.


def test_parquet_gets_pixels_and_no_files(tmp_path, out):
    cli("convert", build(tmp_path / "source"), "-o", out, "--resize", "32x32")
    assert table(out).schema.field("observation/images/top").type == pa.binary(32 * 32 * 3)
