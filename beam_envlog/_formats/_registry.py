"""The formats. Each is imported only when a file of its own is met, or it is to be written."""

import fnmatch
import functools
import importlib
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from beam_envlog._system._flags import PRESET, Flag, Kind, choice, number, pairs
from beam_envlog.errors import UsageError

if TYPE_CHECKING:
    from beam_envlog._formats._reader import Reader
    from beam_envlog._formats._writer import Writer


class Preset(NamedTuple):
    """A choice of `--preset`, which implies its format."""

    name: str
    help: str
    is_writer_option: bool = True  # Otherwise it only asks for a step.
    # From the keys of the steps' flags that are given, this gives the values of those that the preset sets too.
    implied_flags: Callable[[Collection[str]], Mapping[str, Any]] = lambda keys: {}


class Format(NamedTuple):
    """The reader and the writer are named as "module:class", with the module relative to this package or absolute."""

    name: str
    markers: tuple[str, ...]  # A folder with a file whose name matches one of these is shown to the reader.
    reader: str
    writer: str | None = None
    output: str | None = None  # This is what `format=` and a manifest call it, if not `name`.
    options: tuple[Flag, ...] = ()  # These are the arguments of the writer's `create`.
    presets: tuple[Preset, ...] = ()
    modules: tuple[str, ...] = ()  # It may need these, which extras install.

    @property
    def option_flags(self) -> tuple[Flag, ...]:
        presets = [preset.name for preset in self.presets if preset.is_writer_option]
        return (*self.options, replace(PRESET, kind=choice(*presets))) if presets else self.options


FORMATS = [
    Format("envlogger", ("steps.riegeli", "*.riegeli"), ".envlogger._log:LogReader"),
    Format(
        "parquet",
        (),
        ".parquet._reading:ParquetReader",
        ".parquet._writing:ParquetWriter",
        presets=(Preset("rllib", "Parquet for RLlib.", is_writer_option=False),),
    ),
    Format(
        "rlds",
        ("features.json",),
        ".rlds._planning:RldsReader",
        ".rlds._writing:TFRecordWriter",
        output="tfrecord",
        options=(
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
    ),
    Format(
        "lerobot",
        ("info.json",),
        ".lerobot.reading._planning:LeRobotReader",
        ".lerobot.writing._writer:LeRobotWriter",
        options=(
            Flag("--fps", number("F", float), "Steps a second, for LeRobot. By default the source's."),
            Flag(
                "--video",
                choice("av1", "h264", "lossless", "copy", "none"),
                "How LeRobot's frames are stored. By default videos are copied, and other frames become av1.",
            ),
            Flag(
                "--lerobot-version",
                choice("3.0", "2.1"),
                "By default 3.0.",
                convert=lambda version: str(version).removeprefix("v"),
            ),
            Flag(
                "--groups",
                pairs("NAME=A:B,...", example="arm=0:6,gripper=6:7"),
                "GR00T's groups of the state's and the action's dimensions. By default the source's.",
            ),
        ),
        presets=(Preset("groot", "LeRobot v2.1 with GR00T's modality.json."),),
        modules=("av",),
    ),
    Format(
        "minari",
        ("metadata.json", "main_data.hdf5"),
        ".minari._planning:MinariReader",
        ".minari._writing:MinariWriter",
        modules=("h5py",),
    ),
    Format("aloha", ("episode_*.hdf5", "episode_*.h5"), ".aloha._reading:AlohaReader", modules=("h5py",)),
    Format("d4rl", ("*.hdf5", "*.h5"), ".d4rl._reading:D4rlReader", modules=("h5py",)),
    Format("robomimic", ("*.hdf5", "*.h5"), ".robomimic._reading:RobomimicReader", modules=("h5py",)),
    Format("maniskill", ("*.h5", "*.hdf5"), ".maniskill._reading:ManiSkillReader", modules=("h5py",)),
    Format(
        "zarr",
        (".zarray", "zarr.json", "*.zarr.zip"),
        ".zarr._planning:ZarrReader",
        ".zarr._writing:ZarrWriter",
        modules=("zarr", "imagecodecs"),
    ),
    Format("npz", ("*.npz",), ".npz._planning:NpzReader"),
]


def _load(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(importlib.import_module(module, __package__), name)


def reader(format_: Format) -> "Reader":
    made: Reader = _load(format_.reader)(format_.name)
    return made


def outputs() -> dict[str, Format]:
    return {format_.output or format_.name: format_ for format_ in FORMATS if format_.writer}


def preset(name: str | None) -> tuple[str, Preset] | None:
    """With the output that it implies."""
    return next(
        ((output, own) for output, format_ in outputs().items() for own in format_.presets if own.name == name), None
    )


def _output(name: str) -> Format:
    if not (format_ := outputs().get(name)):
        raise UsageError(f"The format is one of {', '.join(outputs())}, not {name!r}.")
    return format_


def writer_class(output: str) -> "type[Writer]":
    found: type[Writer] = _load(_output(output).writer or "")
    return found


def options_of(output: str) -> dict[str, Flag]:
    """By the names of their Python arguments."""
    return {flag.argument_names[0]: flag for flag in _output(output).option_flags}


def writer(output: str, location: str, **options: Any) -> "Writer":
    """Options that are None are not given."""
    flags, given = options_of(output), {}
    for name, value in options.items():
        if value is None:
            continue
        if name not in flags:
            takers = [f"`format={other!r}`" for other in outputs() if name in options_of(other)]
            raise UsageError(f"`{name}=` is for {' or '.join(takers) or 'no format'}, not {output}.")
        given[name], choices = flags[name].convert(value), flags[name].kind.choices
        if choices and given[name] not in choices:
            raise UsageError(f"For {output}, `{name}=` is one of {', '.join(choices)}, not {value!r}.")
    return writer_class(output).create(location, **given)


def writer_from_manifest(entry: Mapping[str, Any], location: str) -> "Writer":
    """The reverse of `Writer.options`. `entry` is the part `write` of a manifest's recipe."""
    options = {name: entry.get(flag.key) for name, flag in options_of(entry["format"]).items()}
    return writer(entry["format"], location, **options)


@functools.lru_cache(maxsize=64)
def marker_pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, markers)) or "(?!)", re.IGNORECASE)
