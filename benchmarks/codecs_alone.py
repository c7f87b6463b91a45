"""Does only what the codecs must do for a conversion, and prints the CPU seconds that this took.

codecs_alone.py parquet DATASET | decode DATASET | transcode DATASET
"""

import io
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import av
import pyarrow as pa
import pyarrow.parquet as pq


def parquet(dataset: Path) -> float:
    """Arrow's writer, on the finished tables."""
    seconds = 0.0
    for path in dataset.glob("*/*/*.parquet"):
        table, started = pq.read_table(path, use_threads=False), time.process_time()
        pq.write_table(table, pa.MockOutputStream(), compression="zstd", use_dictionary=False, write_statistics=False)
        seconds += time.process_time() - started
    return seconds


def _frames(dataset: Path) -> Iterator[av.VideoFrame]:
    for path in dataset.glob("videos/*/*/*.mp4"):
        with av.open(path) as container:
            container.streams.video[0].codec_context.thread_count = 1
            yield from container.decode(video=0)


def decode(dataset: Path) -> float:
    """Without converting the colours."""
    started = time.process_time()
    for _ in _frames(dataset):
        pass
    return time.process_time() - started


def transcode(dataset: Path) -> float:
    """To 224x224 AV1, with LeRobot's settings."""
    os.environ["SVT_LOG"] = "1"
    started, scaler = time.process_time(), av.video.reformatter.VideoReformatter()
    with av.open(io.BytesIO(), "w", format="mp4") as container:
        options = {"g": "2", "crf": "30", "preset": "12", "svtav1-params": "lp=1"}
        stream = container.add_stream("libsvtav1", 30, width=224, height=224, pix_fmt="yuv420p", options=options)
        for frame in _frames(dataset):
            container.mux(stream.encode(scaler.reformat(frame, 224, 224, threads=1)))
        container.mux(stream.encode())
    return time.process_time() - started


if __name__ == "__main__":
    print({"parquet": parquet, "decode": decode, "transcode": transcode}[sys.argv[1]](Path(sys.argv[2])))
