"""Converts between the pixel formats of codecs and RGB."""

from typing import Any

from beam_envlog._video._clips import library


class Converter:
    """It starts no thread. Each worker has one core, and a forked child would wait for ever for its parent's."""

    def __init__(self) -> None:
        self._reformatter = library().video.reformatter.VideoReformatter()
        # PyAV got this option together with its threads.
        self._options = {"threads": 1} if "threads" in (self._reformatter.reformat.__doc__ or "") else {}

    def convert(self, frame: Any, pixel_format: str) -> Any:
        return self._reformatter.reformat(frame, format=pixel_format, **self._options)
