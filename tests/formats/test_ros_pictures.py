"""Pictures, depth maps and video in ROS messages."""

import io
import itertools
import struct

import av
import numpy as np
import pytest
from formats.test_ros_messages import sent
from PIL import Image
from support import PUBLIC, needs_public

from beam_envlog._formats.ros.containers import open_recording
from beam_envlog._formats.ros.messages import decoder
from beam_envlog._model._images import pixels_of
from beam_envlog.errors import DamageError

RGB = np.random.default_rng(0).integers(0, 256, (8, 10, 3), np.uint8)
DEPTH = np.where(RGB[..., :1] < 90, 0, RGB[..., 1:2].astype(np.uint16) * 250).astype(np.uint16)


def decoded(type, content):
    topic, data = sent(f"sensor_msgs/msg/{type}", content)
    camera = decoder(topic, "", data[0])
    return camera.values(data)[0], camera.note.role


def raw(stored, encoding, **others):
    data = b"".join(row.tobytes() + b"pad" for row in stored)
    sizes = {"height": len(stored), "width": stored.shape[1], "step": len(data) // len(stored)}
    return decoded("Image", {**sizes, "encoding": encoding, "data": data, **others})


def compressed(data, format):
    return decoded("CompressedImage", {"format": format, "data": data})


def file_of(pixels, format):
    Image.fromarray(pixels.squeeze()).save(file := io.BytesIO(), format)
    return file.getvalue()


def test_raw_pictures_with_padding_and_either_byte_order():
    metres, alpha = (DEPTH / 1000).astype(np.float32), RGB[..., :1]
    for encoding, stored, expected, role in [
        ("rgb8", RGB, RGB, "camera"),
        ("bgr8", RGB[..., ::-1], RGB, "camera"),
        ("rgba8", np.dstack([RGB, alpha]), RGB, "camera"),
        ("bgra8", np.dstack([RGB[..., ::-1], alpha]), RGB, "camera"),
        ("mono8", alpha, alpha, "camera"),
        ("mono16", DEPTH, DEPTH, "depth"),
        ("16UC1", DEPTH, DEPTH, "depth"),
        ("32FC1", metres, metres, "depth"),
    ]:
        for order in "<>":
            found = raw(stored.astype(stored.dtype.newbyteorder(order)), encoding, is_bigendian=order == ">")
            np.testing.assert_array_equal(found[0], expected, strict=True)
            assert found[1] == role


def test_bayer_and_yuv():
    colour = {"r": 200, "g": 100, "b": 30}
    for pattern in ("rggb", "bggr", "gbrg", "grbg"):
        mosaic = np.tile(np.array([colour[own] for own in pattern], np.uint8).reshape(2, 2), (4, 4))
        assert (raw(mosaic, f"bayer_{pattern}8")[0] == [200, 100, 30]).all()
        assert (
            compressed(file_of(mosaic, "png"), f"bayer_{pattern}8; png compressed ")[0].pixels() == [200, 100, 30]
        ).all()
    y, u, v = 121, 82, 177  # This is that colour in BT.601.
    for encoding, stored, height in [
        ("yuv422", [[[u, y], [v, y]]], 1),
        ("yuv422_yuy2", [[[y, u], [y, v]]], 1),
        ("nv12", [[y, y], [y, y], [u, v]], 2),
        ("nv21", [[y, y], [y, y], [v, u]], 2),
    ]:
        assert np.abs(raw(np.array(stored, np.uint8), encoding, height=height)[0] - [200, 100, 30]).max() <= 2


def test_compressed_pictures_keep_their_bytes():
    for pixels, format, role in [(RGB, "jpeg", "camera"), (RGB[..., :1], "jpeg", "camera"), (DEPTH, "png", "depth")]:
        image, found = compressed(data := file_of(pixels, format), f"bgr8; {format} compressed ")
        assert (image.data, image.shape, image.dtype, found) == (data, pixels.shape, pixels.dtype, role)


def rvl(depths):
    numbers, last = [], 0
    runs = [list(run) for _, run in itertools.groupby(depths.ravel().tolist(), bool)]
    runs = [[]] * bool(runs[0][0]) + runs
    for zeros, measured in itertools.zip_longest(runs[::2], runs[1::2], fillvalue=[]):
        numbers += [len(zeros), len(measured)]
        for value in measured:
            numbers.append(2 * (value - last) if value >= last else 2 * (last - value) - 1)
            last = value
    digits = ""
    for number in numbers:
        *first, final = reversed(f"{number:o}")
        digits += "".join(f"{int(digit) + 8:x}" for digit in first) + final
    words = [int(digits[at : at + 8].ljust(8, "0"), 16) for at in range(0, len(digits), 8)]
    return struct.pack(f"<{2 + len(words)}I", depths.shape[1], depths.shape[0], *words)


@pytest.mark.parametrize("how", ["", " png", " rvl"])
def test_compressed_depth_has_its_true_units(how):
    data = struct.pack("<iff", 0, 10100, -1009) + (rvl(DEPTH) if "rvl" in how else file_of(DEPTH, "png"))
    image, role = compressed(data, f"16UC1; compressedDepth{how}")
    np.testing.assert_array_equal(image.pixels(), DEPTH, strict=True)
    metres = compressed(data, f"32FC1; compressedDepth{how}")[0].pixels()
    np.testing.assert_allclose(metres, np.where(DEPTH, 10100 / (DEPTH + 1009.0), np.nan), rtol=1e-6)
    assert (role, metres.dtype) == ("depth", np.float32)


def test_pictures_that_are_not_what_they_claim_are_damage():
    for others in ({"height": 9}, {"width": 2**31}, {"step": 3}):
        with pytest.raises(DamageError):
            raw(RGB, "rgb8", **others)
    for data, format in [
        (file_of(RGB, "jpeg")[:-20], "jpeg"),
        (b"nothing", "png"),
        (file_of(RGB[..., 0], "jpeg"), "16UC1; jpeg compressed mono8"),
        (bytes(12) + rvl(DEPTH)[:-8], "16UC1; compressedDepth rvl"),
        (bytes(12) + struct.pack("<3I", 2**20, 2**20, 0), "16UC1; compressedDepth rvl"),
    ]:
        with pytest.raises(DamageError):
            compressed(data, format)


def h264(settings):
    codec = av.CodecContext.create("libx264", "w")
    codec.width, codec.height, codec.pix_fmt, codec.options = 32, 16, "yuv420p", {"x264-params": settings}
    frames = [av.VideoFrame.from_ndarray(np.full((16, 32, 3), 10 * number, np.uint8)) for number in range(24)]
    packets = [bytes(packet) for frame in [*frames, None] for packet in codec.encode(frame)]
    topic, data = sent("sensor_msgs/msg/CompressedImage", *({"format": "h264", "data": own} for own in packets))
    return decoder(topic, "", data[0]), data


def test_h264_gives_each_message_its_frame():
    video, data = h264("keyint=20:scenecut=0:bframes=0:qp=5")
    assert [number for number, own in enumerate(data) if video.is_key(own)] == [0, 20]
    for start in (0, 20):
        frames = video.values(data[start:])
        assert [round(frame.pixels().mean() / 10) for frame in frames] == list(range(start, 24))
    assert (video.kind, frames[0].shape, frames[0].clip.stands_alone(0)) == ("video", (16, 32, 3), True)
    for bad, cause in [(data[1:], "key frame"), (data[:3] + data[4:], "was not recorded")]:
        with pytest.raises(DamageError, match=cause):
            video.values(bad)
    with pytest.raises(DamageError, match="B-frames"):
        video.values(h264("bframes=2:b-adapt=0:scenecut=0")[1])


@needs_public
def test_spots_three_files_show_the_same():
    found = {}
    for name in ("raw", "compressed", "compressedDepth"):
        recording = open_recording(str(PUBLIC / "ros" / "spot" / f"{name}.bag"))
        for topic in (own for own in recording.topics.values() if "Image" in own.type):
            data = recording.sample(topic.name, 1)[0].data
            found[topic.name] = pixels_of(decoder(topic, "", data).values([data])[0])
    pairs = [(own, found[source]) for name, own in found.items() if (source := name.rpartition("/")[0]) in found]
    assert len(pairs) >= 3, {name: (own.shape, own.dtype) for name, own in found.items()}
    for own, source in pairs:
        if source.dtype == np.uint8:
            # JPEG drops the sensor's noise, and keeps the mean of each block. Swapped colours would not.
            blocks = (own.astype(int) - source)[:160, :224].reshape(10, 16, 14, 16, -1).mean(axis=(1, 3))
            assert np.abs(blocks).mean() < 1
        else:
            np.testing.assert_array_equal(own, source, strict=True)
