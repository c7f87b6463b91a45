"""What the real TFDS reads and writes: ANSWER ACTION PATH..."""

import pickle
import sys
from pathlib import Path

import numpy as np
import tfds_convert  # also takes TFDS offline

import tensorflow as tf  # isort: skip
import tensorflow_datasets as tfds  # isort: skip


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tf.data.Dataset):
        return list(map(plain, value))
    return (
        value.to_list()
        if isinstance(value, tf.RaggedTensor)
        else np.asarray(value.numpy(), value.dtype.as_numpy_dtype).tolist()
    )


def read(builder):
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    splits = [name for name, split in builder.info.splits.items() if split.num_examples]
    return {name: plain(builder.as_dataset(split=name, read_config=in_order)) for name in splits}


def load(folder):
    """The folder is <root>/<name>/<version>."""
    by_name = tfds.builder(folder.parent.name, data_dir=str(folder.parents[1]), try_gcs=False)
    return read(tfds.builder_from_directory(str(folder))), read(by_name)


def convert(log):
    out = Path(sys.argv[1]).with_name(f"{log.parent.name}-{log.name}")
    tfds_convert.convert(log, out)
    return read(tfds.builder_from_directory(str(out / "converted" / "1.0.0")))


def write(root):
    """A dataset with every kind of feature that we read, and one from EnvLogger's TFDS backend."""
    kinds, rng = tfds.features, np.random.default_rng(0)
    fields = {
        "png": (kinds.Image(shape=(9, 8, 3)), lambda t: rng.integers(256, size=(9, 8, 3), dtype=np.uint8)),
        "any_size": (kinds.Image(), lambda t: rng.integers(256, size=(4 + t, 5, 3), dtype=np.uint8)),
        "grey16": (
            kinds.Image(shape=(4, 4, 1), dtype=np.uint16),
            lambda t: rng.integers(65536, size=(4, 4, 1), dtype=np.uint16),
        ),
        "depth": (kinds.Image(shape=(4, 4, 1), dtype=np.float32), lambda t: rng.random((4, 4, 1), np.float32)),
        "jpeg": (
            kinds.Image(shape=(16, 16, 3), encoding_format="jpeg"),
            lambda t: np.full((16, 16, 3), 40 * t, np.uint8),
        ),
        "double": (kinds.Tensor(shape=(2,), dtype=np.float64), lambda t: rng.random(2)),
        "raw": (kinds.Tensor(shape=(2, 2), dtype=np.float64, encoding="bytes"), lambda t: rng.random((2, 2))),
        "zipped": (
            kinds.Tensor(shape=(None, 2), dtype=np.int16, encoding="zlib"),
            lambda t: np.full((t + 1, 2), -t, np.int16),
        ),
        "grid": (
            kinds.Tensor(shape=(None, None), dtype=np.int32, encoding="bytes"),
            lambda t: np.full((t + 1, 2), t, np.int32),
        ),
        "half": (kinds.Tensor(shape=(), dtype=np.float16), lambda t: np.float16(t / 3)),
        "label": (kinds.ClassLabel(names=["a", "b"]), lambda t: t % 2),
        "box": (kinds.BBoxFeature(), lambda t: kinds.BBox(0.1, 0.2, 0.3, 0.4)),
        "words": (kinds.Sequence(kinds.Text()), lambda t: ["é"] * (t + 1)),
        "points": (
            kinds.Sequence(kinds.Tensor(shape=(2,), dtype=np.float32)),
            lambda t: np.ones((t + 1, 2), np.float32),
        ),
        "blob": (kinds.Tensor(shape=(), dtype=np.str_), lambda t: b"\xff" * (t + 1)),
    }
    steps = {
        "observation": {name: kind for name, (kind, _) in fields.items()},
        "reward": kinds.Scalar(np.float32),
        "is_last": np.bool_,
    }
    about = {"path": kinds.Text(), "scores": kinds.Sequence(np.int64), "goal": kinds.Image(shape=(4, 4, 3))}

    class Rich(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = kinds.FeaturesDict({"steps": kinds.Dataset(steps), "episode_metadata": about})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            return {"train": self._generate_examples(7), "val": self._generate_examples(2)}

        def _generate_examples(self, count):
            for e in range(count):
                rows = [
                    {
                        "observation": {name: make(t) for name, (_, make) in fields.items()},
                        "reward": t,
                        "is_last": t == e % 4,
                    }
                    for t in range(1 + e % 4)
                ]
                metadata = {"path": f"run/{e}", "scores": list(range(e + 1)), "goal": np.full((4, 4, 3), e, np.uint8)}
                yield e, {"steps": rows, "episode_metadata": metadata}

    Rich(data_dir=str(root)).download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    )
    write_with_backend(root / "backend")
    return {name: read(tfds.builder_from_directory(str(root / name))) for name in ("rich/1.0.0", "backend")}


def write_with_backend(folder):
    import envlogger
    from envlogger.backends import tfds_backend_writer
    from envlogger.testing import catch_env

    folder.mkdir()
    board = tfds.features.Tensor(shape=(10, 5), dtype=np.float32, encoding="zlib")
    config = tfds.rlds.rlds_base.DatasetConfig(
        name="catch", observation_info=board, action_info=tf.int64, reward_info=tf.float64, discount_info=tf.float64
    )
    backend = tfds_backend_writer.TFDSBackendWriter(str(folder), config, max_episodes_per_file=2, split_name="train")
    with envlogger.EnvLogger(catch_env.Catch(), backend=backend) as env:
        for _ in range(5):
            timestep = env.reset()
            while not timestep.last():
                timestep = env.step(1)


def meaning(folder):
    info = tfds.builder_from_directory(str(folder)).info

    def walk(feature, path=()):
        if isinstance(feature, tfds.features.FeaturesDict | tfds.features.Sequence) and hasattr(feature, "keys"):
            return [item for key in sorted(feature.keys()) for item in walk(feature[key], (*path, key))]
        return [(path, feature.doc.desc, getattr(feature, "names", None))]

    fields = [field for field in walk(info.features) if any(field[1:])]
    return {
        "fields": fields,
        "description": info.description,
        "citation": info.citation,
        "license": info.redistribution_info.license,
    }


def action_statistics(folder):
    """As loaders built on dlimp go about it: whole trajectories as tensors, and every row counts."""
    builder = tfds.builder_from_directory(str(folder))
    episodes = builder.as_dataset(split="all", decoders={"steps": tfds.decode.SkipDecoding()})
    actions = np.concatenate([episode["steps"]["action"].numpy() for episode in episodes])
    found = {name: getattr(actions, name)(0) for name in ("mean", "std", "min", "max")}
    found |= {"q01": np.quantile(actions, 0.01, axis=0), "q99": np.quantile(actions, 0.99, axis=0)}
    return {name: value.tolist() for name, value in found.items()} | {"count": len(actions)}


action = {
    "meaning": meaning,
    "action_statistics": action_statistics,
    "load": load,
    "convert": convert,
    "write": write,
    "read": lambda path: read(tfds.builder_from_directory(str(path))),
}[sys.argv[2]]
Path(sys.argv[1]).write_bytes(pickle.dumps([action(Path(path)) for path in sys.argv[3:]]))
