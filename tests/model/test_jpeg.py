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
