"""Reads raw recordings, and prints the CPU seconds that this took once all was imported.

read_raw.py ours|aloha|maniskill|zarr|dreamer|ogbench|encode SOURCE
"""

import io
import os
import sys
import time
from pathlib import Path

import av
import h5py
import numpy as np
import zarr

from beam_envlog import open_episodes
from beam_envlog._formats import _registry
from beam_envlog._model import _tree


def ours(source: Path) -> None:
    for episode in open_episodes(source):
        list(_tree.leaves(episode.steps))


def _everything(group: h5py.Group) -> dict[str, object]:
    return {name: _everything(node) if isinstance(node, h5py.Group) else node[()] for name, node in group.items()}


def hdf5(source: Path) -> None:
    for path in source.glob("*.h*5"):
        with h5py.File(path) as file:
            for group in file.values() if "traj_0" in file else [file]:
                _everything(group)


def replay_buffer(source: Path) -> None:
    root, start = zarr.open_group(source, mode="r"), 0
    arrays = list(root["data"].array_values())
    for end in root["meta/episode_ends"][:].tolist():
        [array[start:end] for array in arrays]
        start = end


def npz(source: Path) -> None:
    for path in source.glob("*.npz"):
        arrays = dict(np.load(path))
        if "terminals" in arrays:
            [np.split(values, np.flatnonzero(arrays["terminals"]) + 1) for values in arrays.values()]


def encode(source: Path) -> None:
    """Every camera of ALOHA's files to AV1, with LeRobot's settings. Reading the frames is part of the time."""
    os.environ["SVT_LOG"], options = "1", {"g": "2", "crf": "30", "preset": "12", "svtav1-params": "lp=1"}
    converter = av.video.reformatter.VideoReformatter()
    for path in source.glob("*.hdf5"):
        with h5py.File(path) as file:
            for frames in file["observations/images"].values():
                with av.open(io.BytesIO(), "w", format="mp4") as container:
                    stream = container.add_stream("libsvtav1", 50, width=640, height=480, options=options)
                    for pixels in frames:
                        frame = converter.reformat(av.VideoFrame.from_ndarray(pixels), format="yuv420p", threads=1)
                        container.mux(stream.encode(frame))
                    container.mux(stream.encode())


if __name__ == "__main__":
    [format_.new_reader() for format_ in _registry.FORMATS]
    ways = {"ours": ours, "zarr": replay_buffer, "encode": encode}
    ways |= {"aloha": hdf5, "maniskill": hdf5, "dreamer": npz, "ogbench": npz}
    started = time.process_time()
    ways[sys.argv[1]](Path(sys.argv[2]))
    print(time.process_time() - started)
