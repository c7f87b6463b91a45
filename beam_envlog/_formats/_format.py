"""How a format is declared. Each does that in its `__init__.py`, which imports none of its code."""

import fnmatch
import functools
import importlib
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from beam_envlog._formats._reader import Reader
from beam_envlog._system._flags import PRESET, Flag, choice


class Preset(NamedTuple):
    """A choice of `--preset`, which implies its format."""

    name: str
    help: str
    is_writer_option: bool = True  # Otherwise it only asks for an operation.
    # From the keys of the operations' flags that are given, this gives the values of those that the preset sets too.
    implied_flags: Callable[[Collection[str]], Mapping[str, Any]] = lambda keys: {}


class Format(NamedTuple):
    """An option's flag also gives its key in a recipe, its keyword in Python and its entry in a manifest."""

    name: str
    markers: tuple[str, ...]  # A folder with a file whose name matches one of these is shown to the reader.
    reader: str  # This and the writer are "module:class", with the module absolute or relative to `_formats`.
    writer: str | None = None
    output: str | None = None  # This is what `format=` and a manifest call it, if not `name`.
    reading_options: tuple[Flag, ...] = ()  # The reader finds those that are given in `Planning.options`.
    writing_options: tuple[Flag, ...] = ()  # These are the arguments of the writer's `create`.
    presets: tuple[Preset, ...] = ()
    modules: tuple[str, ...] = ()  # It may need these, which extras install.

    @property
    def output_name(self) -> str:
        return self.output or self.name

    @property
    def writer_arguments(self) -> dict[str, Flag]:
        """By their names in Python."""
        presets = [preset.name for preset in self.presets if preset.is_writer_option]
        flags = (*self.writing_options, *([replace(PRESET, kind=choice(*presets))] if presets else []))
        return {flag.argument_names[0]: flag for flag in flags}

    @property
    def marker_pattern(self) -> re.Pattern[str]:
        return _marker_pattern(self.markers)

    def new_reader(self) -> Reader:
        made: Reader = load(self.reader)(self.name)
        return made


def load(reference: str) -> Any:
    """The class that a format names as its reader or writer."""
    module, _, name = reference.partition(":")
    return getattr(importlib.import_module(module, __package__), name)


@functools.lru_cache(maxsize=64)
def _marker_pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, markers)) or "(?!)", re.IGNORECASE)
