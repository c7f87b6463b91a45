"""The command that converts just the episodes that a report shows, but for those that were ticked."""

import shlex
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

from beam_envlog._formats import _registry
from beam_envlog._passes._job_input import JobInput
from beam_envlog._read._plan import Plan
from beam_envlog._system import _files
from beam_envlog.operations import _registry as steps

# The flag takes one list, so the new list has the rows of an earlier one too.
_OF_STATS_ALONE = ("--json", "--report", "--suspects", "--workers", "--exclude-ids")


def command(flags: SimpleNamespace, words: Mapping[str, Sequence[str]], plan: Plan, job_input: JobInput) -> str:
    sources = [_files.shown(_files.locate(source)) for source in flags.sources]
    recipe = [word for name, own in words.items() if name not in _OF_STATS_ALONE for word in own]
    converts = any(flag.place[0] == steps.CONVERTING for flag, _ in steps.asked_for(vars(flags)))
    written = [] if converts or job_input.options.alignment != "rlds" else _same_format(plan)
    return shlex.join(
        ["beam-envlog", "convert", *sources, "-o", "curated", *written, *recipe, "--exclude-ids", "exclude.csv"]
    )


def _same_format(plan: Plan) -> list[str]:
    """Videos stay small only in their own format. Mixed sources, and formats that are only read, get Parquet."""
    outputs = {format_.name: name for name, format_ in _registry.outputs().items()}
    formats = {outputs.get(source.format, "parquet") for source in plan.sources}
    if len(formats) > 1 or formats == {"parquet"}:
        return []
    is_v2 = formats == {"lerobot"} and all(source.version.lstrip("v").startswith("2") for source in plan.sources)
    return ["--format", *formats, *["--lerobot-version", "2.1"] * is_v2]
