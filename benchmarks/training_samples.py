"""`Episodes.samples`, against LeRobot's loader and against the work that no loader can avoid."""

import contextlib
import itertools
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import footage
import h5py
import numpy as np
import simplejpeg
from converting import HERE, Rows, converted
from processes import medians, python, run
from workloads import HOME

from beam_envlog import Samples, open_episodes
from beam_envlog._model._episode import block_of

Baseline = Callable[[Path, int, int], Callable[[], float]]


def _samples(dataset: Path, frames: int = 1) -> Samples:
    cameras = 0 if frames == 1 else range(1 - frames, 1)
    fields = {"observation/images": cameras, "observation/state": 0, "action": range(50)}
    return open_episodes(dataset).samples(fields, scratch_bytes=0)


def _each(draw: Callable[[int], object], size: int, count: int) -> Callable[[], float]:
    """CPU seconds for a draw. All contenders of one size get the same positions in a round."""
    rng = np.random.default_rng(0)

    def measure() -> float:
        positions, start = rng.integers(size, size=count).tolist(), time.process_time()
        for position in positions:
            draw(position)
        return (time.process_time() - start) / count

    return measure


def _ours(dataset: Path, frames: int = 1, count: int = 100) -> Callable[[], float]:
    samples = _samples(dataset, frames)
    return _each(samples.__getitem__, len(samples), count)


def _decoding_video(dataset: Path) -> Callable[[], float]:
    """From packets in memory to RGB, for one camera whose frames are not reordered."""
    stream = av.open(min(dataset.glob("videos/*/*/*.mp4"))).streams.video[0]
    codec, converter = stream.codec_context, av.video.reformatter.VideoReformatter()
    codec.thread_count = 1
    packets = [packet for packet in stream.container.demux(stream) if packet.size]
    keys = np.maximum.accumulate([number * packet.is_keyframe for number, packet in enumerate(packets)])

    def draw(number: int) -> object:
        codec.flush_buffers()
        frames = [frame for packet in [*packets[keys[number] : number + 1], None] for frame in codec.decode(packet)]
        return converter.reformat(frames[-1], format="rgb24", threads=1).to_ndarray(), stream

    return _each(draw, len(packets), 100)


def _decoding_jpegs(dataset: Path) -> Callable[[], float]:
    cameras = (block_of(episode).columns["observation"]["images"] for episode in open_episodes(dataset))
    files = [image.data for own in cameras for column in own.values() for image in column]
    return _each(lambda number: simplejpeg.decode_jpeg(files[number]), len(files), 500)


@contextlib.contextmanager
def lerobot_loader() -> Iterator[Baseline]:
    """Gives contenders for a dataset, its frames of history and a number of draws. LeRobot is imported only once."""
    command = list(map(str, [*python("torchcodec"), HERE / "baseline_loader.py"]))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def measure(dataset: Path, frames: int, draws: int) -> float:
            print(json.dumps([str(dataset), frames, draws]), file=process.stdin, flush=True)
            return float(process.stdout.readline() or sys.exit("LeRobot's loader failed."))

        yield lambda *request: lambda: measure(*request)


def _by_the_clock(samples: Samples, threads: int) -> Callable[[], float]:
    def measure() -> float:
        start = time.perf_counter()
        for _ in samples.batches(16, epochs=1, threads=threads, share=(0, 2)):
            pass
        return time.perf_counter() - start

    return measure


def _column(name: str, dataset: Path, lerobot: Baseline) -> dict[str, str]:
    def copy(format: str, *flags: object) -> Path:
        return converted(dataset, f"{name}-{format}-v0", *footage.SMALL_JPEGS, "--format", format, *flags)

    small, rlds = footage.as_small_jpegs(name, dataset), copy("tfrecord")
    minari = copy("minari", "--set", "reward=0.0")
    ours, floor = medians(_ours(dataset), _decoding_video(dataset), rounds=15)
    jpeg_floor, *jpegs = medians(_decoding_jpegs(rlds), _ours(rlds, 1, 500), _ours(minari, 1, 500), rounds=15)
    contenders = (lerobot(dataset, 1, 300), _ours(dataset, 1, 300), _ours(small, 1, 2000))
    theirs, beside, from_small, *history = medians(
        *contenders, lerobot(dataset, 2, 300), _ours(dataset, 2, 300), rounds=3
    )
    one, two = medians(*(_by_the_clock(_samples(dataset), threads) for threads in (1, 2)))
    size = sum(path.stat().st_size for path in dataset.rglob("*.mp4")) / len(_samples(dataset))
    return {
        "stored bytes for a frame": f"{size:,.0f}",
        "AV1: samples a second": f"{1 / ours:,.0f}",
        "its time over that of decoding alone": f"**{ours / floor:.2f}**",
        "against LeRobot with torchcodec": f"**{theirs / beside:.1f}x**",
        "the same with two frames of history": f"**{history[0] / history[1]:.1f}x**",
        "a copy with 224x224 JPEGs, against LeRobot on the original": f"**{theirs / from_small:.1f}x**",
        "those JPEGs in RLDS, over decoding them alone": f"**{jpegs[0] / jpeg_floor:.2f}**",
        "and in Minari's HDF5": f"**{jpegs[1] / jpeg_floor:.2f}**",
        "AV1 batches on two threads against one, by the clock": f"**{one / two:.2f}x**",
    }


def samples(repeat: int) -> Rows:
    """Random samples of a 640x480 frame, the state and 50 actions, with `scratch_bytes=0`, in CPU time"""
    with lerobot_loader() as lerobot:
        columns = {name: _column(name, dataset, lerobot) for name, dataset in footage.every().items()}
    yield ["footage", *columns]
    for row in columns["made-up"]:
        yield [row, *(column[row] for column in columns.values())]


def transitions(repeat: int) -> Rows:
    """A batch of 256 from a million D4RL transitions, once they are loaded, in CPU time"""
    rng, rows, count = np.random.default_rng(0), 1_000_000, 2000
    seen = rng.random((rows + 1, 17), np.float32)
    arrays = {"observations": seen[:-1], "next_observations": seen[1:].copy(), "terminals": np.zeros(rows, bool)}
    arrays |= {"actions": rng.random((rows, 6), np.float32), "rewards": rng.random(rows, np.float32)}
    with h5py.File(path := HOME / "transitions.hdf5", "w") as file:
        file.update(arrays, timeouts=np.arange(rows) % 1000 == 999)
    fields = {"observation": [0, 1], "action": 0, "reward": 0, "discount": 0}
    batches = open_episodes(path).samples(fields).batches(256)

    def index(_: int) -> object:
        chosen = rng.integers(rows, size=256)
        return {name: values[chosen] for name, values in arrays.items()}

    next(itertools.islice(batches, count, None))
    theirs, ours = medians(_each(index, 1, count), _each(lambda _: next(batches), 1, count), rounds=9)
    path.unlink()
    yield ["indexing NumPy arrays", "`batches`"]
    yield [f"{theirs * 1e6:.0f} µs", f"{ours * 1e6:.0f} µs, **{ours / theirs:.2f}**"]


def many_episodes(repeat: int) -> Rows:
    """Samples from 10,000 episodes of 300 steps with two cameras"""
    output = run([*python("ours"), __file__, footage.many_episodes()]).output
    opening, first, peak = map(float, output.split())
    yield ["opening", "the first batch of 32", "peak memory after 20,000 samples"]
    yield [f"{opening:.2f} s", f"{first:.1f} s", f"{peak:.0f} MiB"]


if __name__ == "__main__":
    started = time.perf_counter()
    opened = _samples(Path(sys.argv[1]))
    print(time.perf_counter() - started)
    next(opened.batches(32, threads=1))
    print(time.perf_counter() - started)
    for drawn in np.random.default_rng(0).integers(len(opened), size=20_000):
        opened[drawn]
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
