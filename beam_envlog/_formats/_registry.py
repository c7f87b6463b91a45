"""The formats. Each is imported only when a file of its own is met, or it is to be written."""

import fnmatch
import functools
import importlib
import inspect
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from beam_envlog.errors import UsageError

if TYPE_CHECKING:
    from beam_envlog._formats._reader import Reader
    from beam_envlog._formats._writer import Writer


class Format(NamedTuple):
    name: str
    markers: tuple[str, ...]  # patterns of the file names that make a folder worth showing to the reader
    reader: str  # "module:class", with the module relative to this package or absolute
    writer: str | None = None
    output: str | None = None  # what `format=` and a manifest call it, if not `name`


FORMATS = [
    Format("envlogger", ("steps.riegeli", "*.riegeli"), ".envlogger._log:LogReader"),
    Format("parquet", (), ".parquet._reading:ParquetReader", ".parquet._writing:ParquetWriter"),
    Format("rlds", ("features.json",), ".rlds._planning:RldsReader", ".rlds._writing:TFRecordWriter", "tfrecord"),
    Format("lerobot", ("info.json",), ".lerobot._planning:LeRobotReader", ".lerobot._writing:LeRobotWriter"),
    Format("minari", ("metadata.json",), ".minari._reading:MinariReader", ".minari._writing:MinariWriter"),
    Format("d4rl", ("*.hdf5", "*.h5"), ".d4rl._reading:D4rlReader"),
    Format("robomimic", ("*.hdf5", "*.h5"), ".robomimic._reading:RobomimicReader"),
]


def _load(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(importlib.import_module(module, __package__), name)


def reader(format_: Format) -> "Reader":
    made: Reader = _load(format_.reader)(format_.name)
    return made


def outputs() -> dict[str, Format]:
    return {format_.output or format_.name: format_ for format_ in FORMATS if format_.writer}


def writer_class(output: str) -> "type[Writer]":
    if not (format_ := outputs().get(output)):
        raise UsageError(f"The format is one of {', '.join(outputs())}, not {output!r}.")
    found: type[Writer] = _load(format_.writer or "")
    return found


def options_of(output: str) -> list[str]:
    return list(inspect.signature(writer_class(output).create).parameters)[1:]


def writer(output: str, location: str, **options: Any) -> "Writer":
    """Options that are None are not given."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - set(options_of(output)):
        takers = [f"`format={other!r}`" for other in outputs() if name in options_of(other)]
        raise UsageError(f"`{name}=` is for {' or '.join(takers) or 'no format'}, not {output}.")
    return writer_class(output).create(location, **given)


@functools.lru_cache(maxsize=64)
def marker_pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, markers)) or "(?!)", re.IGNORECASE)
