"""Small raw recordings of a walk along a line, in which the next observation is this one plus the action."""

import io
import json
from typing import NamedTuple

import h5py
import numpy as np
import zarr
from PIL import Image


class Walk(NamedTuple):
    positions: np.ndarray  # There is one more of these than of the others.
    actions: np.ndarray
    rewards: np.ndarray


def walk(number, count=None):
    rng = np.random.default_rng(number)
    actions = rng.integers(1, 9, (count or 4 + number % 3, 2)).astype(np.float32)
    positions = np.concatenate([np.full((1, 2), 100.0 * number), actions]).cumsum(axis=0).astype(np.float32)
    return Walk(positions, actions, actions[:, 0] / 2)


def frames(number, count, size=(16, 24)):
    colours = np.array([200, 100, 10]) + np.array([0, 5, 10]) * (number % 5 + np.arange(count) % 9)[:, None]
    return np.broadcast_to(colours[:, None, None], (count, *size, 3)).astype(np.uint8)


def jpeg(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg", quality=90 - int(pixels[0, 0, 2]) % 7)
    return file.getvalue()


def aloha(folder, numbers=(0, 1, 10, 2), cameras="raw", size=(16, 24)):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        own = walk(number)
        pixels = frames(number, len(own.actions), size)
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs["sim"] = False
            file["action"], file["base_action"], file["observations/qpos"] = (
                own.actions,
                -own.actions,
                own.positions[:-1],
            )
            # Mobile ALOHA, which pads its files, has red and blue swapped in them.
            files, name = (
                list(map(jpeg, pixels[..., ::-1] if cameras == "padded" else pixels)),
                "observations/images/top",
            )
            if cameras == "raw":
                file.create_dataset(name, data=pixels, chunks=(1, *size, 3))
            elif cameras == "padded":
                file[name] = np.array(files).view(np.uint8).reshape(len(files), -1)
                file["compress_len"], file.attrs["compress"] = np.array([list(map(len, files))], np.float32), True
            elif cameras == "strings":
                file[name] = np.array(files)
            else:
                stored = file.create_dataset(name, (len(files),), h5py.vlen_dtype(np.uint8))
                for row, content in enumerate(files):
                    stored[row] = np.frombuffer(content, np.uint8)
    return folder


def maniskill(folder, numbers=(0, 1, 10, 2), observations="tree"):
    folder.mkdir(exist_ok=True)
    with h5py.File(folder / "trajectory.h5", "w") as file:
        for number in numbers:
            own, group = walk(number), file.create_group(f"traj_{number}")
            group["actions"], group["rewards"], group["env_states/actors/cube"] = (
                own.actions,
                own.rewards,
                own.positions,
            )
            steps = np.arange(len(own.actions))
            group["terminated"] = group["success"] = (steps == 1) | ((steps == steps[-1]) & (number == 1))
            group["truncated"] = steps < 0
            if observations == "tree":
                group["obs/agent/qpos"], group["obs/rgb"] = own.positions, frames(number, len(own.positions))
            else:
                group.create_group("obs")
    entries = [{"episode_id": number, "episode_seed": 7 * number} for number in numbers[::-1]]
    (folder / "trajectory.json").write_text(json.dumps({"env_info": {"env_id": "Walk-v1"}, "episodes": entries}))
    return folder / "trajectory.h5"


def replay_buffer(path, numbers=(0, 1, 2, 10), version=2, **options):
    store = zarr.storage.ZipStore(path, mode="w") if path.suffix == ".zip" else path
    root, walks = zarr.open_group(store, mode="w", zarr_format=version), list(map(walk, numbers))
    arrays = {
        "action": np.concatenate([own.actions for own in walks]),
        "state": np.concatenate([own.positions[:-1] for own in walks]),
        "img": np.concatenate([frames(number, len(own.actions)) for number, own in zip(numbers, walks)]),
    }
    data, meta = root.create_group("data"), root.create_group("meta")
    for name, values in arrays.items():
        data.create_array(name, data=values, **{"chunks": (3, *values.shape[1:])} | options.get(name, {}))
    meta.create_array("episode_ends", data=np.cumsum([len(own.actions) for own in walks]))
    meta.create_array("seed", data=np.array(numbers) + 1)
    if path.suffix == ".zip":
        store.close()
    return path


def _after_a_dummy(values):
    return np.concatenate([np.zeros_like(values[:1]), values])


def dreamer(folder, numbers=(0, 1, 2, 10), kind="v2"):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        own = walk(number)
        steps = np.arange(len(own.positions))
        is_terminal = (steps == steps[-1]) & (number == 1)
        arrays = {
            "position": own.positions,
            "action": _after_a_dummy(own.actions),
            "reward": _after_a_dummy(own.rewards),
        }
        arrays["discount"] = (~is_terminal).astype(np.float32)
        name = f"20260101T{number:06d}-{number:032x}-{len(steps)}"
        if kind == "exorl":
            arrays |= {key: arrays[key][:, None] for key in ("reward", "discount")}
            name = f"episode_{number}_{len(own.actions)}"
        elif kind == "flags":  # A wrapper zeroes the discount on a timeout too.
            arrays |= {"is_first": steps == 0, "is_last": steps == steps[-1], "is_terminal": is_terminal}
            arrays["discount"] = (steps != steps[-1]).astype(np.float32)
        np.savez_compressed(folder / f"{name}.npz", **arrays)
    return folder


def dreamer_chunks(folder, numbers=(0, 1, 2, 10), size=4):
    folder.mkdir(exist_ok=True)
    parts = []
    for number, own in zip(numbers, map(walk, numbers)):
        steps = np.arange(len(own.positions))
        flags = {
            "is_first": steps == 0,
            "is_last": steps == steps[-1],
            "is_terminal": (steps == steps[-1]) & (number == 1),
        }
        action = np.concatenate([own.actions, np.zeros((1, 2), np.float32)])
        parts.append({"position": own.positions, "action": action, "reward": _after_a_dummy(own.rewards), **flags})
    stream = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    # Neither the times nor the ids in the names are in the order of the chunks.
    for place, start in enumerate(range(0, len(stream["reward"]), size)):
        arrays = {key: values[start : start + size] for key, values in stream.items()}
        name = f"20260101T00000{place * 3 % 7}F1-id{99 - place}-id{98 - place}-{len(arrays['reward'])}"
        np.savez_compressed(folder / f"{name}.npz", **arrays)
    return folder


def ogbench(path, numbers=(0, 1, 2, 10)):
    walks = list(map(walk, numbers))
    arrays = {
        "observations": np.concatenate([own.positions[:-1] for own in walks]),
        "actions": np.concatenate([own.actions for own in walks]),
        "terminals": np.concatenate([np.arange(len(own.actions)) == len(own.actions) - 1 for own in walks]),
    }
    np.savez_compressed(path, **arrays, qpos=np.asfortranarray(-arrays["observations"]))
    return path
