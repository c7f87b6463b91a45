"""The formats. The code of each is imported only when a file of its own is met, or it is to be written."""

from collections.abc import Mapping
from typing import Any

from beam_envlog._formats import (
    aloha,
    d4rl,
    envlogger,
    lerobot,
    maniskill,
    minari,
    npz,
    parquet,
    rlds,
    robomimic,
    ros,
    zarr,
)
from beam_envlog._formats._format import Format, Preset, load
from beam_envlog._formats._manifest import too_new
from beam_envlog._formats._writer import Writer
from beam_envlog._system._flags import Flag
from beam_envlog.errors import UsageError

# Where several could read a file, the first does.
FORMATS = [
    own.FORMAT for own in (envlogger, parquet, rlds, lerobot, minari, aloha, d4rl, robomimic, maniskill, zarr, npz, ros)
]


def reading_options() -> dict[str, tuple[Flag, Format]]:
    """By their keys."""
    return {flag.key: (flag, format_) for format_ in FORMATS for flag in format_.reading_options}


def outputs() -> dict[str, Format]:
    return {format_.output_name: format_ for format_ in FORMATS if format_.writer}


def preset(name: str | None) -> tuple[str, Preset] | None:
    """With the output that it implies."""
    return next(
        ((name_, own) for name_, format_ in outputs().items() for own in format_.presets if own.name == name), None
    )


def output(name: str) -> Format:
    if not (format_ := outputs().get(name)):
        raise UsageError(f"The format is one of {', '.join(outputs())}, not {name!r}.")
    return format_


def of_manifest(manifest: Mapping[str, Any], location: str) -> Format:
    if not (format_ := outputs().get(manifest["format"])):
        raise too_new(location, f"the format {manifest['format']!r}")
    return format_


def writer_class(name: str) -> type[Writer]:
    found: type[Writer] = load(output(name).writer or "")
    return found


def writer(name: str, location: str, /, **options: Any) -> Writer:
    """Options that are None are not given."""
    flags, given = output(name).writer_arguments, {}
    for key, value in options.items():
        if value is None:
            continue
        if key not in flags:
            takers = [f"`format={other!r}`" for other, own in outputs().items() if key in own.writer_arguments]
            raise UsageError(f"`{key}=` is for {' or '.join(takers) or 'no format'}, not {name}.")
        given[key], choices = flags[key].convert(value), flags[key].kind.choices
        if choices and given[key] not in choices:
            raise UsageError(f"For {name}, `{key}=` is one of {', '.join(choices)}, not {value!r}.")
    return writer_class(name).create(location, **given)
