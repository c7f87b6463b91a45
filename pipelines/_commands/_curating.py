"""The command that converts just the episodes that a page shows, with the marks that were made there."""

import itertools
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from beam_envlog._formats import _registry
from beam_envlog._passes._plan import Plan
from beam_envlog._recipe import _flags
from beam_envlog._recipe._recipe import Given, Recipe, Request
from beam_envlog._system import _files
from beam_envlog.operations import _registry as operations


class Command:
    """`sources` and `given` are what was typed, and `recipe` may have more from a file."""

    def __init__(self, sources: Sequence[str], given: Mapping[str, Given], recipe: Recipe, plan: Plan) -> None:
        self._sources = [_files.shown(_files.locate(source)) for source in sources]
        self._flags = list(_typed_flags(given, ("workers", "ticks")))
        self._folders = [_files.resolved(folder) for folder in plan.folders]
        self._appends = "append" in recipe.settings and "output" in recipe.settings
        requests = (own for own in recipe.requests if isinstance(own, Request))
        converts = any(own.declared.place[0] == operations.CONVERTING for own in requests)
        self._format = [] if converts or recipe.file or recipe.flags.alignment != "rlds" else _same_format(plan)
        self._is_format_open, self.remark = bool(self._format) and len(plan.sources) > 1, ""

    def _output(self) -> list[str]:
        """A folder that is not there yet, and lies in no source."""
        if self._appends:
            return []
        above = ""
        while any(_files.contains(own, os.path.realpath(f"{above}curated")) for own in self._folders if own != os.sep):
            above += "../"
        names = (f"{above}curated{f'-{number}' * (number > 1)}" for number in itertools.count(1))
        return ["-o", next(name for name in names if not os.path.lexists(name))]

    def _words(self, ticks: str | None) -> list[str]:
        marks = ["--ticks", ticks] if ticks else []
        return ["convert", *self._sources, *self._output(), *self._format, *self._flags, *marks]

    def text(self, ticks: str | None) -> str:
        return shlex.join(["beam-envlog", *self._words(ticks)])

    def refusal(self, ticks: str | None) -> str:
        """What a dry run of it says, if that fails."""
        command = [sys.executable, "-P", "-m", "beam_envlog.pipelines", *self._words(ticks), "--dry-run"]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        return result.stderr.rpartition("error: ")[2].strip() if result.returncode > 0 else ""

    def settle_format(self) -> None:
        """Unlike sources may not fit their own format together, and Parquet takes far more."""
        if self._is_format_open and (refusal := self.refusal(None)):
            own_format, self._format = self._format, []
            if self.refusal(None):
                self._format = own_format
            else:
                self.remark = f"This writes Parquet, as the sources do not fit their own format together: {refusal}"
        self._is_format_open = False


def view_command(sources: Sequence[str], given: Mapping[str, Given]) -> str:
    words = [_files.shown(_files.locate(source)) for source in sources]
    return shlex.join(["beam-envlog", "view", *words, *_typed_flags(given, ())])


def _typed_flags(given: Mapping[str, Given], left_out: Sequence[str]) -> Iterator[str]:
    for key, flag in _flags.by_key().items():
        if key in given and key not in left_out:
            yield from [word for text in given[key].texts for word in (flag.name, text)] or [flag.name]


def _same_format(plan: Plan) -> list[str]:
    """Videos stay small only in their own format. Mixed sources, and formats that are only read, get Parquet."""
    outputs = {format_.name: name for name, format_ in _registry.outputs().items()}
    formats = {outputs.get(source.format, "parquet") for source in plan.sources}
    if len(formats) > 1 or formats == {"parquet"}:
        return []
    is_v2 = formats == {"lerobot"} and all(source.version.lstrip("v").startswith("2") for source in plan.sources)
    return ["--format", *formats, *["--lerobot-version", "2.1"] * is_v2]
