"""Sources of every kind that others write, with more arrays and attributes, each of which has numbers of its own."""

import functools
import itertools
import json
import shutil

import h5py
import numpy as np
import zarr
from formats import raw
from formats.handmade import LIST, build, change
from formats.test_hdf5 import write_d4rl
from support import minari

from beam_envlog._formats.rlds._tfrecord import frame


class Planter:
    """Plants something under each of `names` that is free, in each place that a format has."""

    def __init__(self, names):
        self._names, self._numbers, self.planted = names, itertools.count(1_000_001), []

    def arrays(self, place, rows, taken=()):
        """Without `rows`, each is a single number."""
        found = {}
        for name in (name for name in self._names if name not in taken):
            numbers = list(itertools.islice(self._numbers, rows or 1))
            self.planted.append((f"{place}: {name}", numbers))
            found[name] = np.array(numbers) if rows else numbers[0]
        return found

    def into_hdf5(self, group, rows):
        """An array of each name, and attributes of the group, of one of its arrays, and of the file."""
        inner = next(node for node in group.values() if isinstance(node, h5py.Dataset))
        for node in {node.name: node for node in (group, inner, group.file)}.values():
            node.attrs.update(self.arrays(f"attribute of {node.name}", None, node.attrs))
        group.update(self.arrays(f"array in {group.name}", rows, group))


def _hdf5(path, planter, episodes, rows):
    """One episode gets arrays with a row for each step, and any other gets arrays without."""
    with h5py.File(path, "r+") as file:
        for episode, count in zip(episodes, [rows(file[episodes[0]]), 41]):
            planter.into_hdf5(file[episode], count)
        if episodes != ["/"]:
            file.update(planter.arrays("array of the file", 3, file))


def _aloha(folder, planter):
    raw.aloha(folder, [0, 1])
    _hdf5(folder / "episode_0.hdf5", planter, ["/"], lambda group: len(group["action"]))
    _hdf5(folder / "episode_1.hdf5", planter, ["/"], lambda _: 41)


def _d4rl(folder, planter):
    _hdf5(path := write_d4rl(folder / "a.hdf5"), planter, ["/"], lambda group: len(group["actions"]))
    with h5py.File(path, "r+") as file:
        file["metadata"].update(planter.arrays("array in metadata", 2, file["metadata"]))
    _hdf5(write_d4rl(folder / "b.hdf5"), planter, ["/"], lambda _: 41)


def _maniskill(folder, planter):
    path = raw.maniskill(folder, [0, 1])
    _hdf5(path, planter, ["traj_0", "traj_1"], lambda group: len(group["actions"]))

    def add(stated):
        for place, entries in (("the JSON file", stated), ("an entry", stated["episodes"][0])):
            entries.update(planter.arrays(f"key of {place}", None, entries))

    change(path.with_suffix(".json"), add)


def _robomimic(folder, planter, is_libero=False):
    with h5py.File(folder / "a.hdf5", "w") as file:
        file["data/demo_0/actions"], file["data/demo_0/obs/x"], file["mask/good"] = np.ones(4), np.ones(4), [b"demo_0"]
        file["data"].attrs.update(planter.arrays("attribute of /data", None))
        if is_libero:
            file["data"].attrs["problem_info"] = json.dumps({"language_instruction": "lift"})
    shutil.copy(folder / "a.hdf5", folder / "b.hdf5")
    _hdf5(folder / "a.hdf5", planter, ["data/demo_0"], lambda _: 4)
    _hdf5(folder / "b.hdf5", planter, ["data/demo_0"], lambda _: 41)


def _minari(folder, planter):
    data = shutil.copytree(minari("cartpole-v0") / "data", folder / "data")
    _hdf5(data / "main_data.hdf5", planter, ["episode_0", "episode_1"], lambda group: len(group["observations"]))
    change(data / "metadata.json", lambda stated: stated.update(planter.arrays("key of metadata.json", None, stated)))


def _zarr(folder, planter):
    root = zarr.open_group(raw.replay_buffer(folder / "a.zarr", [0, 1]), mode="r+")
    for group, rows in (("data", root["data/action"].shape[0]), ("meta", 2)):
        for name, values in planter.arrays(f"array in {group}", rows, list(root[group])).items():
            root[group].create_array(name, data=values)
    for node in (root, root["data"], root["meta"], root["data/action"]):
        node.attrs.update(planter.arrays(f"attribute of /{node.path}", None))


def _npz(make, folder, planter, own=("is_first", "discount")):
    """Dreamer gives its `own` names a meaning, which not every number has."""
    make(folder)
    for path in sorted(folder.iterdir()):
        with np.load(path) as archive:
            arrays = dict(archive)
        np.savez(path, **arrays, **planter.arrays("array", len(next(iter(arrays.values()))), [*arrays, *own]))


def _lerobot(version, folder, planter):
    own = ("action", "timestamp", "index", "episode_index", "frame_index", "task_index")
    own += ("is_first", "is_last", "is_terminal")  # The reader replaces columns of these names by its own flags.
    build(folder, version, (4, 5), columns=lambda _, rows: planter.arrays("column", rows, own), video=None)
    change(folder / "meta/info.json", lambda info: info.update(planter.arrays("key of info.json", None, info)))
    change(folder / LIST[version], lambda listed: [e.update(planter.arrays("entry", None, e)) for e in listed])


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _message(*fields):
    return b"".join(bytes([number << 3 | 2]) + _varint(len(content)) + content for number, content in fields)


def _rlds(folder, planter):
    steps = {"observation": [1, 2, 3], "action": [4, 5, 6], "is_first": [1, 0, 0], "is_last": [0, 0, 1]}
    steps |= planter.arrays("feature of steps", 3, steps)
    stated, beside = planter.arrays("episode_metadata", None), planter.arrays("feature", None, ["steps"])

    def described(kind, **content):
        return {"pythonClassName": f"tensorflow_datasets.core.features.{kind}", **content}

    def group(names, **more):
        number = described("tensor_feature.Tensor", tensor={"dtype": "int64", "encoding": "none", "shape": {}})
        return described("features_dict.FeaturesDict", featuresDict={"features": dict.fromkeys(names, number) | more})

    sequence = described("dataset_feature.Dataset", sequence={"feature": group(steps), "length": "-1"})
    (folder / "features.json").write_text(json.dumps(group(beside, steps=sequence, episode_metadata=group(stated))))
    groups = {"steps/": steps, "episode_metadata/": stated, "": beside}
    lists = {
        prefix + name: _message((1, b"".join(map(_varint, np.ravel(values).tolist()))))
        for prefix, own in groups.items()
        for name, values in own.items()
    }
    entries = ((1, _message((1, name.encode()), (2, _message((3, numbers))))) for name, numbers in lists.items())
    (folder / "a-train.tfrecord-00000-of-00001").write_bytes(b"".join(frame(_message((1, _message(*entries))))))
    info = {
        "name": "a",
        "version": "1.0.0",
        "fileFormat": "tfrecord",
        "splits": [{"name": "train", "shardLengths": ["1"]}],
    }
    (folder / "dataset_info.json").write_text(json.dumps(info | planter.arrays("key of dataset_info.json", None, info)))


SOURCES = {
    "aloha": _aloha,
    "d4rl": _d4rl,
    "maniskill": _maniskill,
    "robomimic": _robomimic,
    "libero": functools.partial(_robomimic, is_libero=True),
    "minari": _minari,
    "zarr": _zarr,
    "dreamer": functools.partial(_npz, lambda folder: raw.dreamer(folder, [0, 1])),
    "exorl": functools.partial(_npz, lambda folder: raw.dreamer(folder, [0, 1], "exorl")),
    "dreamer-v3": functools.partial(_npz, lambda folder: raw.dreamer_chunks(folder, [0, 1])),
    "ogbench": functools.partial(_npz, lambda folder: raw.ogbench(folder / "walk-v0.npz", [0, 1]), own=()),
    **{f"lerobot-{version}": functools.partial(_lerobot, version) for version in LIST},
    "rlds": _rlds,
}
