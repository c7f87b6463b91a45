"""Raw recordings, against a plain loop with their own library."""

import json
from collections.abc import Callable
from pathlib import Path

import footage
import h5py
import numpy as np
import zarr
from converting import HERE, Rows, convert, relative
from processes import medians, python, run
from workloads import HOME

from beam_envlog import open_episodes

_CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")
_rng = np.random.default_rng(0)


def _numbers(*shape: int) -> np.ndarray:
    return _rng.normal(size=shape).astype(np.float32)


def _footage(count: int) -> np.ndarray:
    frames = open_episodes(footage.made_up())[0].steps["observation"]["images"]["top"]
    return np.concatenate([frames, frames[::-1]])[:count]


def _aloha(folder: Path) -> None:
    frames = _footage(400)
    for number in range(4):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            for name in ("action", "observations/qpos", "observations/qvel"):
                file[name] = _numbers(400, 14)
            for camera in _CAMERAS:
                file.create_dataset(f"observations/images/{camera}", data=frames, chunks=(1, 480, 640, 3))


def _maniskill(folder: Path) -> None:
    with h5py.File(folder / "trajectory.h5", "w") as file:
        for number in range(500):
            arrays = {
                "obs": _numbers(101, 42),
                "env_states/actors/cube": _numbers(101, 13),
                "actions": _numbers(100, 8),
            }
            arrays |= {"rewards": _numbers(100)} | dict.fromkeys(("terminated", "truncated"), np.zeros(100, bool))
            for name, values in arrays.items():
                file[f"traj_{number}/{name}"] = values
    (folder / "trajectory.json").write_text(json.dumps({"episodes": [{"episode_id": n} for n in range(500)]}))


def _zarr(folder: Path) -> None:
    root, frames = (
        zarr.open_group(folder, mode="w", zarr_format=2),
        np.tile(_footage(125)[:, ::5, :480:5], (100, 1, 1, 1)),
    )
    for name, values in {"img": frames, "action": _numbers(12_500, 2), "state": _numbers(12_500, 5)}.items():
        root.create_array(f"data/{name}", data=values, chunks=(161, *values.shape[1:]))
    root.create_array("meta/episode_ends", data=125 * np.arange(1, 101))


def _dreamer(folder: Path) -> None:
    arrays = {"image": _footage(501)[:, :448:7, ::10], "action": _numbers(501, 6), "reward": _numbers(501)}
    arrays["action"][0] = arrays["reward"][0] = 0
    np.savez_compressed(first := folder / "0-0-501.npz", **arrays, discount=np.ones(501, np.float32))
    for number in range(1, 30):
        (folder / f"{number}-{number}-501.npz").hardlink_to(first)


def _ogbench(folder: Path) -> None:
    rows = np.arange(1_000_000)
    arrays = {
        "observations": _numbers(len(rows), 29),
        "actions": _numbers(len(rows), 8),
        "terminals": rows % 1000 == 999,
    }
    np.savez_compressed(folder / "walk-v0.npz", **arrays)


_MAKERS = {"aloha": _aloha, "maniskill": _maniskill, "zarr": _zarr, "dreamer": _dreamer, "ogbench": _ogbench}


def _recording(name: str) -> Path:
    if not (ready := HOME / "raw" / f"{name}.ready").exists():
        ready.with_suffix("").mkdir(parents=True, exist_ok=True)
        _MAKERS[name](ready.with_suffix(""))
        ready.touch()
    return ready.with_suffix("")


def _reading(way: str, name: str) -> Callable[[], float]:
    return lambda: float(run([*python("ours"), HERE / "read_raw.py", way, _recording(name)]).output)


def raw(repeat: int) -> Rows:
    """Reading raw recordings, in CPU time without start-up"""
    yield ["source", "a plain loop with its library", "`open_episodes`"]
    for name in _MAKERS:
        plain, ours = medians(_reading(name, name), _reading("ours", name), rounds=3)
        yield [name, f"{plain:.2f} s", relative(plain, ours)]


def aloha(repeat: int) -> Rows:
    """Four ALOHA episodes of 400 steps with three raw 480x640 cameras to LeRobot, on one worker"""
    limit = _reading("encode", "aloha")()
    ours = convert(_recording("aloha"), "--format=lerobot", "--fps=50", "--set=task='wave'", memory=True)
    yield ["reading and encoding alone, in CPU time", "ours, with start-up", "peak memory"]
    yield [f"{limit:.1f} s", relative(limit, ours.cpu), f"{ours.peak_bytes / 2**20:.0f} MiB"]
