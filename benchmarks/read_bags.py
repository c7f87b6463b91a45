"""Does one job on ROS recordings, and prints its CPU seconds. A first run on SMALL takes the start-up away.

read_bags.py deserialise|copy|encode SMALL SOURCE OUT | read_bags.py inspect|convert SMALL SOURCE OUT [FLAGS]
"""

import contextlib
import gc
import io
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import simplejpeg
from rosbags.highlevel import AnyReader

from beam_envlog.pipelines import cli


def _messages(source: Path, topic: str = "") -> Iterator[Any]:
    for path in sorted(source.glob("*.mcap")):
        with AnyReader([path]) as reader:
            wanted = [own for own in reader.connections if own.topic.startswith(topic)]
            for connection, _, data in reader.messages(wanted):
                yield reader.deserialize(data, connection.msgtype)


def deserialise(source: Path, out: Path) -> None:
    for _ in _messages(source):
        pass


def copy(source: Path, out: Path) -> None:
    shutil.copytree(source, out)


def encode(source: Path, out: Path) -> float:
    """With LeRobot's settings. It gives the seconds that went in reading, which do not count."""
    os.environ["SVT_LOG"] = "1"
    started = time.process_time()
    cameras = [[own.data.tobytes() for own in _messages(source, topic)] for topic in ("/top", "/wrist")]
    reading, scaler = time.process_time() - started, av.video.reformatter.VideoReformatter()
    for files in cameras:
        with av.open(io.BytesIO(), "w", format="mp4") as container:
            options = {"g": "2", "crf": "30", "preset": "12", "svtav1-params": "lp=1"}
            stream = container.add_stream("libsvtav1", 30, width=640, height=480, pix_fmt="yuv420p", options=options)
            for file in files:
                frame = av.VideoFrame.from_ndarray(simplejpeg.decode_jpeg(file, "RGB"), "rgb24")
                container.mux(stream.encode(scaler.reformat(frame, format="yuv420p", threads=1)))
            container.mux(stream.encode())
    return reading


def _command(*words: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        sys.argv = ["beam-envlog", *map(str, words)]
        if status := cli._run():
            sys.exit(status)


def inspect(source: Path, out: Path) -> None:
    _command("inspect", source)


def convert(source: Path, out: Path, *flags: str) -> None:
    _command("convert", source, "-o", out, "--workers=1", *flags)


if __name__ == "__main__":
    _, job, small, source, out, *flags = sys.argv
    gc.set_threshold(50_000)  # The command does this too.
    for folder in (small, source):
        shutil.rmtree(out, ignore_errors=True)
        started = time.process_time()
        uncounted = globals()[job](Path(folder), Path(out), *flags) or 0
    print(time.process_time() - started - uncounted)
