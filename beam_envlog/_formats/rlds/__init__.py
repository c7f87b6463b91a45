"""RLDS datasets as TFDS stores them: TFRecord files of tf.train.Example messages. Private."""

from beam_envlog._formats._format import Format, Preset
from beam_envlog._system._flags import Flag, Kind

FORMAT = Format(
    "rlds",
    ("features.json",),
    ".rlds._planning:RldsReader",
    ".rlds._writing:TFRecordWriter",
    output="tfrecord",
    writing_options=(
        Flag("--name", Kind("NAME"), "The dataset's name in TFDS. By default from OUT."),
        Flag(
            "--dataset-version",
            Kind("X.Y.Z"),
            "The dataset's version in TFDS. By default from OUT, or 1.0.0.",
            "version",
        ),
    ),
    presets=(
        Preset(
            "vla",
            "TFRecord for Octo and OpenVLA.",
            # The writer drops filler too, but cannot reach it inside a window.
            implied_flags=lambda keys: {} if "transitions" in keys else {"drop_filler": True},
        ),
    ),
)
