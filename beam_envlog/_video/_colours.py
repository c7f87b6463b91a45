"""Scales frames, and converts between the pixel formats of codecs and RGB."""

from typing import Any

from beam_envlog._video._clips import library

# These are the matrices that differ from BT.601, by the numbers under which FFmpeg tags a frame with them.
_MATRICES = {1: "ITU709", 4: "FCC", 7: "SMPTE240M"}
_FULL_RANGE = 2
_USUAL_MATRICES = (2, 5, 6)  # The first is that of a frame without a tag, and the others are BT.601's.


def has_usual_colours(frame: Any) -> bool:
    """Whether its values mean what they would in a video without tags, such as we write."""
    return int(frame.colorspace) in _USUAL_MATRICES and frame.color_range != _FULL_RANGE


class Converter:
    """It starts no thread. Each worker has one core, and a forked child would wait for ever for its parent's."""

    def __init__(self) -> None:
        self._reformatter, self._scaler = (library().video.reformatter.VideoReformatter() for _ in range(2))
        # PyAV got this option together with its threads.
        self._options = {"threads": 1} if "threads" in (self._reformatter.reformat.__doc__ or "") else {}

    def scale(self, frame: Any, height: int, width: int, is_smooth: bool) -> Any:
        """In the frame's own pixel format, so that only the smaller frame's colours need converting."""
        method = "BILINEAR" if is_smooth else "POINT"
        scaled = self._scaler.reformat(frame, width, height, interpolation=method, **self._options)
        scaled.colorspace, scaled.color_range = frame.colorspace, frame.color_range
        return scaled

    def convert(self, frame: Any, pixel_format: str) -> Any:
        options: dict[str, Any] = dict(self._options)
        if pixel_format in ("rgb24", "rgba") and frame.format.name.startswith("yuv"):
            # PyAV 15 takes every frame for BT.601 in the limited range, unless it is told otherwise.
            if matrix := _MATRICES.get(int(frame.colorspace)):
                options |= {"src_colorspace": matrix, "dst_colorspace": "ITU601"}  # It converts only if these differ.
            if frame.color_range == _FULL_RANGE and not frame.format.name.startswith("yuvj"):
                options["src_color_range"] = "JPEG"
        return self._reformatter.reformat(frame, format=pixel_format, **options)
