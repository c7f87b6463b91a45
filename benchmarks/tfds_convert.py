"""EnvLogger to RLDS with TFDS's own converter: the baseline for TFRecord output.

    tfds_convert.py LOG OUT

The features, which a user would write by hand, are taken from the first steps. The dataset is OUT/converted/1.0.0.
"""

import os
import sys
from pathlib import Path
from typing import Any

os.environ["NO_GCE_CHECK"] = "true"

import numpy as np
import tensorflow_datasets as tfds
from envlogger import reader
from tensorflow_datasets.core.utils import gcs_utils
from tensorflow_datasets.rlds import rlds_base

gcs_utils._is_gcs_disabled = True


def feature(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: feature(item) for key, item in value.items()}
    if isinstance(value, str):
        return tfds.features.Text()
    return None if value is None else tfds.features.Tensor(shape=np.shape(value), dtype=np.asarray(value).dtype)


def convert(log: Path, out: Path) -> None:
    with reader.Reader(str(log)) as source:
        (_, reward, discount, observation), action, custom_data = source.steps[1]
        values = observation, action, reward, discount, source.episode_metadata()[0], custom_data
    names = ("observation", "action", "reward", "discount", "episode_metadata", "step_metadata")
    config = rlds_base.DatasetConfig(
        name="log", **{f"{name}_info": feature(value) for name, value in zip(names, values)}
    )

    class Converted(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> Any:
            return rlds_base.build_info(config, self)

        def _split_generators(self, manager: Any) -> Any:
            return {"train": self._generate_examples(log)}

        def _generate_examples(self, path: Path) -> Any:
            yield from rlds_base.generate_examples(path)

    Converted(data_dir=str(out)).download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
