import io

import av
import numpy as np
import pytest

from beam_envlog._model import _columns, _images
from beam_envlog._video import _clips, _frames


def filmed(height, width, pixel_format, matrix=2, colour_range=1):
    """Its brightness is noise, and its colours are smooth and differ from frame to frame."""
    file, rng = io.BytesIO(), np.random.default_rng(0)
    with av.open(file, "w", format="mp4") as container:
        options = {"preset": "ultrafast", "qp": "0"}
        stream = container.add_stream("libx264", 30, options=options, width=width, height=height, pix_fmt=pixel_format)
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, colour_range
        slopes = np.linspace([40, 0, 0], [0, 0, 40], width) + np.linspace(0, [0, 12, 0], height)[:, np.newaxis]
        for number in range(5):
            tint = np.roll([90, 0, 30], number)
            pixels = (rng.integers(0, 120, (height, width, 1)) + slopes + tint).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    with _clips.open_video(io.BytesIO(file.getvalue())) as stream:
        return _frames.column_of(_frames.VideoFrame, _clips.whole(stream), np.arange(5), (height, width, 3))


@pytest.mark.parametrize(
    "form",
    [
        (48, 64, "yuv420p"),
        (48, 640, "yuv420p"),
        (50, 470, "yuv420p"),
        (48, 320, "yuv420p", 1, 1),
        (48, 320, "yuv420p", 1, 2),
        (48, 320, "yuv422p"),
        (48, 320, "yuv444p"),
        (47, 63, "yuv444p"),
        (48, 320, "yuv420p10le"),
    ],
)
def test_a_stack_has_the_pixels_that_each_frame_gives_alone(form):
    column = filmed(*form)[[0, 1, 2, 4, 4, 3, 0]]
    stacks = list(_frames.thinned_stacks(column, 4))
    assert list(map(len, stacks)) == [4, 3] and (np.concatenate(stacks)[..., 3] == 255).all()
    # Pixels share their colour, and FFmpeg may take that of the next pair.
    alone = np.array(list(map(_images.thinned, column)), int)
    np.testing.assert_allclose(np.concatenate(stacks)[..., :3], alone, atol=4)


def test_a_stack_ends_with_its_clip_or_its_kind_of_picture():
    small, large = filmed(48, 64, "yuv420p"), filmed(48, 320, "yuv420p")
    column = _columns.object_array([*small[:2], *large[:3], small[4].pixels()])
    stacks = list(_frames.thinned_stacks(column, 4))
    assert [own.shape for own in stacks] == [(2, 48, 64, 4), (3, 24, 160, 4), (1, 48, 64, 4)]
    np.testing.assert_array_equal(stacks[2][0, ..., :3], column[5])
