"""The command that converts just the episodes that a report shows, but for those that were ticked."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from beam_envlog._formats import _registry
from beam_envlog._passes._plan import Plan
from beam_envlog._recipe import _flags
from beam_envlog._recipe._recipe import Given, Recipe, Request
from beam_envlog._system import _files
from beam_envlog.operations import _registry as steps

# The new list has the rows of an earlier one too.
_LEFT_OUT = ("workers", "exclude_ids")


def command(
    sources: Sequence[str], given: Mapping[str, Given], recipe: Recipe, plan: Plan, ticks: str = "exclude.csv"
) -> str:
    """`sources` and `given` are what was typed, and `recipe` may have more from a file."""
    words = [_files.shown(_files.locate(source)) for source in sources] + ["-o", "curated"]
    converts = any(own.declared.place[0] == steps.CONVERTING for own in recipe.requests if isinstance(own, Request))
    if not (converts or recipe.file or recipe.flags.alignment != "rlds"):
        words += _same_format(plan)
    return shlex.join(["beam-envlog", "convert", *words, *_typed_flags(given, _LEFT_OUT), "--exclude-ids", ticks])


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
