"""Video workloads: made-up footage with the bit rate of a real robot's, and a dataset of 10,000 such episodes."""

import json
import os
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from converting import converted
from PIL import Image
from processes import ROOT
from workloads import HOME

from beam_envlog import Episode, open_episodes, write_episodes

REAL = ROOT.parent / "shared" / "logs" / "public" / "g1_footage"
LENGTH, JOINTS, FPS = 300, 26, 30
SMALL_JPEGS = ("--resize", "224x224", "--images", "jpeg")
_NOISE = 2.0


def _scene(rng: np.random.Generator) -> np.ndarray:
    """Colours that change at every scale, and less at the finer ones."""
    total = np.full((640, 800, 3), 128.0)
    for cells, strength in ((6, 45), (24, 22), (96, 9), (320, 3)):
        for channel, plane in enumerate(rng.normal(size=(3, cells, cells)) * 0.4 + rng.normal(size=(cells, cells))):
            layer = Image.fromarray(plane.astype(np.float32)).resize((800, 640), Image.Resampling.BICUBIC)
            total[..., channel] += strength * np.asarray(layer)
    return total


def _episode(number: int) -> Episode:
    rng, frames = np.random.default_rng(number), np.empty((LENGTH, 480, 640, 3), np.uint8)
    scene, arm, noise = _scene(rng), _scene(rng)[:200, :160], rng.normal(0, _NOISE, (560, 720, 1))
    for step in range(LENGTH):
        top, left, down, across = (int(80 + 78 * np.sin(step / period + number)) for period in (90, 70, 23, 31))
        frame = scene[top : top + 480, left : left + 640].copy()
        frame[down : down + 200, 3 * across : 3 * across + 160] = arm
        shift = rng.integers(0, 80, 2)
        frames[step] = (frame + noise[shift[0] : shift[0] + 480, shift[1] : shift[1] + 640]).clip(0, 255)
    joints = rng.normal(0, 0.01, (LENGTH, JOINTS)).cumsum(axis=0).astype(np.float32)
    observations = {"images": {"top": frames}, "state": joints}
    return Episode.from_rollout(observations, joints + 0.01, np.zeros(LENGTH), metadata={"task": "wave"}, fps=FPS)


def made_up() -> Path:
    """Five episodes of one 640x480 camera, as LeRobot v3.0 with AV1."""
    if not (HOME / "footage" / "manifest.json").exists():
        write_episodes(map(_episode, range(5)), HOME / "footage", format="lerobot", overwrite=True)
    return HOME / "footage"


def every() -> dict[str, Path]:
    return {"made-up": made_up()} | ({"real": REAL} if REAL.is_dir() else {})


def with_few_key_frames(name: str, dataset: Path) -> Path:
    """The same dataset in H.264 with a key frame every 250, which is x264's default."""
    target = HOME / f"{name}-h264-250"
    if (target / "meta" / "info.json").exists():
        return target
    ours = shutil.ignore_patterns("manifest.json", "beam_envlog", "info.json")
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(dataset, target, ignore=ours, copy_function=shutil.copyfile)
    for video in dataset.rglob("*.mp4"):
        with av.open(video) as source, av.open(target / video.relative_to(dataset), "w") as copy:
            options = {"g": "250", "sc_threshold": "0", "preset": "veryfast"}
            stream = copy.add_stream("libx264", FPS, options=options, width=640, height=480, pix_fmt="yuv420p")
            for number, frame in enumerate(source.decode(video=0)):
                frame.pts, frame.time_base = number, Fraction(1, FPS)
                frame.pict_type = av.video.frame.PictureType.NONE
                copy.mux(stream.encode(frame))
            copy.mux(stream.encode())
    (target / "meta" / "info.json").write_text((dataset / "meta" / "info.json").read_text().replace('"av1"', '"h264"'))
    return target


def as_small_jpegs(name: str, dataset: Path) -> Path:
    target = HOME / f"{name}-jpeg-224"
    if not (target / "manifest.json").exists():
        converted(dataset, target.name, *SMALL_JPEGS, "--format", "lerobot", "--video", "copy")
    return target


def many_episodes(count: int = 10_000, in_a_video: int = 50, in_a_table: int = 1000) -> Path:
    """Laid out as LeRobot does it, with two cameras. Its videos are links to one file."""
    target, keys = HOME / "many-episodes", ("observation.images.top", "observation.images.wrist")
    if (target / "meta" / "info.json").exists():
        return target
    write_episodes(
        open_episodes(made_up())[[0, 1, 2, 3, 4] * (in_a_video // 5)], target, format="lerobot", overwrite=True
    )
    (video,), (data,) = (list(target.glob(pattern)) for pattern in ("videos/*/*/*.mp4", "data/*/*.parquet"))
    info, rows = json.loads((target / "meta" / "info.json").read_text()), pq.read_table(data).slice(0, LENGTH)
    for name in ("meta/beam_envlog", "meta/episodes", "data"):
        shutil.rmtree(target / name)
    for name in ("manifest.json", "meta/info.json"):
        (target / name).unlink()
    listed = []
    for first in range(0, count, in_a_table):
        path = target / info["data_path"].format(chunk_index=0, file_index=first // in_a_table)
        path.parent.mkdir(parents=True, exist_ok=True)
        with pq.ParquetWriter(path, rows.schema) as writer:
            for number in range(first, first + in_a_table):
                own = {"episode_index": np.full(LENGTH, number), "index": number * LENGTH + np.arange(LENGTH)}
                writer.write_table(
                    pa.table({name: own.get(name, rows[name]) for name in rows.schema.names}, rows.schema)
                )
                entry = {"episode_index": number, "length": LENGTH, "tasks": ["wave"]}
                entry |= {"dataset_from_index": number * LENGTH, "dataset_to_index": (number + 1) * LENGTH}
                entry |= {"data/chunk_index": 0, "data/file_index": first // in_a_table}
                for key in keys:
                    start = number % in_a_video * LENGTH / FPS
                    place = {"chunk_index": 0, "file_index": number // in_a_video}
                    link = target / info["video_path"].format(video_key=key, **place)
                    if not link.exists():
                        link.parent.mkdir(parents=True, exist_ok=True)
                        os.link(video, link)
                    place |= {"from_timestamp": start, "to_timestamp": start + LENGTH / FPS}
                    entry |= {f"videos/{key}/{name}": value for name, value in place.items()}
                listed.append(entry)
    (target / "meta/episodes/chunk-000").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(listed), target / "meta/episodes/chunk-000/file-000.parquet")
    info["features"][keys[1]] = info["features"][keys[0]]
    totals = {"total_episodes": count, "total_frames": count * LENGTH, "splits": {"train": f"0:{count}"}}
    (target / "meta" / "info.json").write_text(json.dumps(info | totals))
    return target
