"""The short way to decode a JPEG gives what Pillow's own does."""

import io

import numpy as np
import pytest
from PIL import Image

from beam_envlog import DamageError
from beam_envlog._model import _images
from beam_envlog._model._images import EncodedImage

PIXELS = np.random.default_rng(0).integers(256, size=(19, 34, 3), dtype=np.uint8)


def jpeg(mode="RGB", **options):
    Image.fromarray(PIXELS).convert(mode).save(file := io.BytesIO(), "jpeg", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("options", "is_plain"),
    [
        *(({"subsampling": kind}, True) for kind in (0, 1, 2)),
        ({"keep_rgb": True}, True),
        ({"comment": b"\xff\xc0", "restart_marker_rows": 1}, True),
        ({"progressive": True}, False),
        ({"mode": "L"}, False),
        ({"mode": "CMYK"}, False),
    ],
)
def test_the_pixels_are_pillows(options, is_plain):
    data = jpeg(**options)
    assert (_images.plain_picture(data, PIXELS.shape) is not None) == is_plain
    expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    assert np.array_equal(EncodedImage(data, PIXELS.shape, "uint8").pixels(), expected)


@pytest.mark.parametrize(("length", "shape"), [(None, (19, 8, 3)), (None, (34, 19, 3)), (-200, None), (100, None)])
def test_another_size_or_a_cut_is_damage(length, shape):
    with pytest.raises(DamageError):
        EncodedImage(jpeg()[:length], shape or PIXELS.shape, "uint8").pixels()


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("quality", [10, 75, 100])
def test_simplejpeg_gives_pillows_pixels(subsampling, quality):
    pytest.importorskip("simplejpeg")
    for size in [(1, 1), (2, 3), (3, 2), (7, 5), (17, 33), (224, 224), (101, 203)]:
        pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg", quality=quality, subsampling=subsampling)
        assert np.array_equal(_images.plain_pixels(file.getvalue(), pixels.shape), np.asarray(Image.open(file)))


def test_a_flawed_file_fares_the_same_without_simplejpeg(monkeypatch):
    pytest.importorskip("simplejpeg")

    def outcome(data):
        try:
            return EncodedImage(data, PIXELS.shape, "uint8").pixels().tobytes()
        except DamageError:
            return None

    data = jpeg()
    flawed = [data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :] for at in range(len(data))]
    flawed += [data[:-1], data[:-2], data + b"more"]
    found = list(map(outcome, flawed))
    monkeypatch.setattr(_images, "_simplejpeg", lambda: None)
    assert [number for number, own in enumerate(flawed) if outcome(own) != found[number]] == []
