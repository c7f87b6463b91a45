"""LeRobot datasets that are built without LeRobot or this package, and so can be given any fault.

Step t of episode e has the number 16 e + t. That is its action, and its frame shows it as a grid of cells.
"""

import json
import warnings

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog import open_episodes

CAMERA, FPS, LENGTHS = "observation.images.top", 10, (5, 7, 6, 4, 8, 5)
LIST = {"v3.0": "meta/episodes/chunk-000/file-000.parquet", "v2.1": "meta/episodes.jsonl"}
_FILES = {
    "v3.0": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}",
    ),
    "v2.1": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}",
    ),
}


def frame_of(number):
    cells = np.unpackbits(np.uint8(number)).reshape(2, 4) * np.uint8(255)
    return np.ascontiguousarray(np.dstack([np.kron(cells, np.ones((32, 16), np.uint8))] * 3))


def number_in(frame):
    return int(np.packbits(frame[16::32, 8::16, 0] > 128)[0])


def numbers_of(episode, lengths=LENGTHS):
    return list(range(16 * episode, 16 * episode + lengths[episode]))


def encode(path, frames, codec="libx264", pix_fmt="yuv420p", prepare=lambda container, stream: None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(
            codec, FPS, options=options or {"g": "2", "bf": "0"}, width=64, height=64, pix_fmt=pix_fmt
        )
        prepare(container, stream)
        for frame in frames:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24") if isinstance(frame, np.ndarray) else frame)
            )
        container.mux(stream.encode())


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(content if isinstance(content, pa.Table) else pa.Table.from_pylist(content), path)
    else:
        path.write_text("\n".join(map(json.dumps, content if path.suffix == ".jsonl" else [content])))


def load(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return (
        list(map(json.loads, path.read_text().splitlines()))
        if path.suffix == ".jsonl"
        else json.loads(path.read_text())
    )


def change(path, edit):
    edit(content := load(path))
    save(path, content)


def build(
    folder,
    version="v3.0",
    lengths=LENGTHS,
    tasks=("pour",),
    columns=lambda e, n: {},
    features=None,
    video=(),
    first_number=0,
):
    """A v3.0 file holds three episodes. `video` has options for `encode`, or is None for a dataset without a camera."""
    is_v3, (data_path, video_path), listed = version == "v3.0", _FILES[version], []
    bounds, size = np.cumsum([0, *lengths]).tolist(), 3 if is_v3 else 1
    for file, first in enumerate(range(0, len(lengths), size)):
        tables, shown = [], []
        for episode in range(first, min(first + size, len(lengths))):
            count, numbers = lengths[episode], [first_number + number for number in numbers_of(episode, lengths)]
            vectors, steps = pa.array([[number, -1] for number in numbers], pa.list_(pa.float32(), 2)), np.arange(count)
            own = {
                "action": vectors,
                "observation.state": vectors,
                "timestamp": np.float32(steps / FPS),
                "frame_index": steps,
            }
            own |= {"index": bounds[episode] + steps, "episode_index": np.full(count, episode)}
            tables.append(
                pa.table(own | {"task_index": np.full(count, episode % len(tasks))} | columns(episode, count))
            )
            entry = {"episode_index": episode, "length": count, "tasks": [tasks[episode % len(tasks)]]}
            if is_v3:
                entry |= {"dataset_from_index": bounds[episode], "dataset_to_index": bounds[episode + 1]}
                for prefix in ("data", *([] if video is None else [f"videos/{CAMERA}"])):
                    entry |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": file}
                for end, frames in () if video is None else (("from", len(shown)), ("to", len(shown) + count)):
                    entry[f"videos/{CAMERA}/{end}_timestamp"] = frames / FPS
            listed.append(entry)
            shown += numbers
        names = {"chunk_index": 0, "episode_chunk": 0, "file_index": file, "episode_index": first, "video_key": CAMERA}
        save(folder / f"{data_path}.parquet".format(**names), pa.concat_tables(tables))
        if video is not None:
            encode(folder / f"{video_path}.mp4".format(**names), map(frame_of, shown), **dict(video))
    declared = {
        f.name: {"dtype": str(f.type).replace("float", "float32"), "shape": [1], "names": None}
        for f in tables[0].schema
    }
    declared |= {
        key: {"dtype": "float32", "shape": [2], "names": ["arm", "hand"]} for key in ("action", "observation.state")
    }
    declared |= {} if video is None else {CAMERA: {"dtype": "video", "shape": [64, 64, 3]}}
    info = {"codebase_version": version, "fps": FPS, "features": declared | (features or {}), "chunks_size": 1000}
    info |= {"total_episodes": len(lengths), "total_frames": bounds[-1], "total_tasks": len(tasks)}
    info |= {
        "splits": {"train": f"0:{len(lengths)}"},
        "data_path": f"{data_path}.parquet",
        "video_path": f"{video_path}.mp4",
    }
    save(folder / "meta/info.json", info)
    save(folder / LIST[version], listed)
    save(
        folder / f"meta/tasks.{'parquet' if is_v3 else 'jsonl'}",
        [{"task_index": n, "task": t} for n, t in enumerate(tasks)],
    )
    return folder


def decoded(folder):
    """The numbers in all frames of its videos, without this package."""
    numbers = []
    for path in sorted(folder.glob("videos/**/*.mp4")):
        with av.open(path) as container:
            numbers += [number_in(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
    return numbers


def shown_by(episode):
    """The numbers in its frames, once they are found to be those of its actions."""
    numbers = list(map(number_in, episode.steps["observation"]["images"]["top"]))
    assert numbers == episode.steps["action"][:, 0].tolist()
    return numbers


def read(folder, look=shown_by, **options):
    """What `look` makes of each episode, and the warnings as one text."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = list(map(look, open_episodes(folder, **options)))
    return found, "\n".join(str(warning.message) for warning in caught)
