"""The flags of the commands, by section. Those of operations, formats and sharding are declared beside what they
set.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from beam_envlog._formats import _registry as formats
from beam_envlog._system._flags import (
    COUNT,
    NAMES,
    PRESET,
    SWITCH,
    Flag,
    Kind,
    choice,
    dimension_range,
    number,
    pairs,
    path,
)
from beam_envlog._write import _sharding
from beam_envlog.operations import _registry as operations
from beam_envlog.operations._editing._mapping import DEPENDS
from beam_envlog.operations._user_code import FUNCTION

F = TypeVar("F", bound=Callable[..., Any])
Sections = dict[str, list[Flag]]  # The keys are the headings in the help.


def _episodes(text: str) -> slice:
    start, stop = (int(part) if part.strip() else None for part in text.split(":"))
    if start is not None and stop is not None and 0 <= stop < start:
        raise ValueError
    return slice(start, stop)


def _dimensions(text: str) -> tuple[int, ...]:
    return tuple(place for part in text.split(",") for place in dimension_range(part))


_MOST_ACTIONS = 100_000
OUTPUT = Flag("--output", path("OUT"), "The folder to write.")
_JSON = Flag("--json", SWITCH, "Print the result as JSON.")
_FROM_SPLIT = Flag("--from-split", NAMES, "Read only this split of a dataset, or these.", "split")
_FINAL_STEP = Flag(
    "--final-step",
    choice("auto", "filler", "action"),
    "What the final rows of other people's RLDS hold. By default a sample of them decides.",
    default="auto",
)
READER = Flag("--reader", FUNCTION, "Read a format of your own. The function gets each path, and gives its Episode.")
_RECIPE = Flag("--recipe", path("FILE"), "Do what this YAML file says, or what made the dataset of this manifest.json.")
_RUN_CODE = Flag("--run-code", SWITCH, "Let a manifest that is replayed run the functions that it names.")
_SAVE_RECIPE = Flag("--save-recipe", path("FILE"), "Also write this command as a recipe.")
_WORKERS = Flag("--workers", COUNT, "Worker processes. By default, what cores and memory allow.")
_FIELDS = Flag("--fields", NAMES, "Decode only these fields or groups, such as observation/rgb,action.")
_READING = [
    _WORKERS,
    Flag(
        "--episodes",
        Kind("A:B", _episodes, "of the form 100:200, :50 or 1000:"),
        "Read only the episodes with indices A up to, but not, B.",
    ),
    _FROM_SPLIT,
    _FIELDS,
    Flag(
        "--alignment",
        choice("rlds", "logged"),
        "rlds (default): a row holds an observation and the action taken on it. logged: rows as stored.",
        default="rlds",
    ),
    _FINAL_STEP,
    READER,
    Flag("--skip-damaged", SWITCH, "Leave out the episodes that damage touches, and list them."),
    Flag("--max-episode-steps", COUNT, "Cut longer episodes into pieces."),
]


def _preset() -> Flag:
    presets = [preset for format_ in formats.FORMATS for preset in format_.presets]
    described = " ".join(f"{preset.name}: {preset.help}" for preset in presets)
    return replace(PRESET, kind=choice(*(preset.name for preset in presets)), help=described)


def _of_operations(for_stats: bool) -> Sections:
    sections: Sections = {operations.READING.title: [*_READING, *of_readers()]}
    for declared, _ in operations.operation_flags():
        section = declared.place[0]
        if for_stats and section >= operations.CONVERTING and not declared.is_for_stats:
            continue
        flag = _preset() if declared.flag is PRESET else declared.flag
        if declared.each and not flag.kind.join:
            flag = replace(flag, kind=replace(flag.kind, join=tuple))
        sections.setdefault(section.title, []).extend([flag, *declared.companions])
    return sections


def of_readers() -> list[Flag]:
    return [flag for flag, _ in formats.reading_options().values()]


def of_writers() -> list[Flag]:
    return [flag for format_ in formats.FORMATS for flag in format_.writing_options]


def of_convert() -> Sections:
    output = [
        OUTPUT,
        Flag("--format", choice(*formats.outputs()), "By default parquet. tfrecord is RLDS for TFDS."),
        Flag("--overwrite", SWITCH, "Replace an earlier dataset in OUT, once the new one is whole."),
        Flag("--resume", SWITCH, "Use the finished work of the same job that stopped."),
        Flag("--append", SWITCH, "Add the episodes that the dataset in OUT lacks, and follow changed lists."),
        Flag("--dry-run", SWITCH, "Show the schema, the plan and the workers, and write nothing."),
    ]
    writing = [*_sharding.FLAGS, *of_writers()]
    return {
        "Output": output,
        "Recipes": [_RECIPE, _SAVE_RECIPE, _RUN_CODE],
        **_of_operations(for_stats=False),
        "Writing": writing,
    }


def _kept_until_more_is_registered(find: Callable[[], dict[str, Flag]]) -> Callable[[], dict[str, Flag]]:
    """Opening a dataset asks for the flags several times, and listing them takes longer than reading a small file."""
    last: tuple[object, dict[str, Flag]] = None, {}

    @functools.wraps(find)
    def kept() -> dict[str, Flag]:
        nonlocal last
        if (registered := ([*formats.FORMATS], operations.operation_flags())) != last[0]:
            last = registered, find()
        return dict(last[1])

    return kept


@_kept_until_more_is_registered
def by_key() -> dict[str, Flag]:
    """The flags of `convert`, in the order of its help."""
    return {flag.key: flag for flags in of_convert().values() for flag in flags}


@_kept_until_more_is_registered
def settings() -> dict[str, Flag]:
    """The flags that hold for a whole job. Each of the others belongs to an operation, which has a place in a
    recipe.
    """
    of_operations = {
        flag.key
        for declared, _ in operations.operation_flags()
        if declared.place[0] != operations.READING and declared.flag is not PRESET
        for flag in (declared.flag, *declared.companions)
    }
    left_out = (of_operations - {flag.key for flag in (*_sharding.FLAGS, DEPENDS)}) | {
        _RECIPE.key,
        _SAVE_RECIPE.key,
        _RUN_CODE.key,
    }
    return {key: flag for key, flag in by_key().items() if key not in left_out}


def of_stats() -> Sections:
    report = Flag("--report", path("FILE.html"), "Write a page with plots and frames.")
    suspects = Flag("--suspects", path("FILE"), "Write every suspect to a list of ids, with its kinds.")
    scores = Flag("--scores", path("FILE"), "Write every episode's scores to a CSV, which --label takes.")
    in_full = Flag("--all-dimensions", SWITCH, "Print every dimension of a field, and not just the first 12.")
    dimensions = Kind("DIMS", _dimensions, "of the form 0:6,7:13", join=lambda values: sum(values, ()))
    openpi = [
        Flag("--openpi", path("FILE"), "Write openpi's norm_stats.json, and nothing else."),
        Flag("--horizon", number("N", int, 1, _MOST_ACTIONS), "The actions in each of its chunks. By default 50."),
        Flag(
            "--relative", dimensions, "In these dimensions, such as 0:6,7:13, a chunk is relative to its first state."
        ),
    ]
    return {
        "Options": [_JSON, report, suspects, scores, in_full, _RECIPE, _RUN_CODE],
        "openpi": openpi,
        **_of_operations(for_stats=True),
    }


def of_train() -> Sections:
    example = "aloha=0.7,so100=0.3"
    weights = Flag("--weights", pairs("SHARES", float, example), f"Each source's share of the samples: {example}.")
    of_copy = [flag for flag in (*of_writers(), *_sharding.FLAGS) if flag.key in ("fps", "split", "split_by")]
    sections = {
        title: [flag for flag in flags if flag.key not in (_WORKERS.key, PRESET.key)]
        for title, flags in _of_operations(for_stats=False).items()
    }
    return {"Options": [weights, *of_copy, _RECIPE, _RUN_CODE], **sections}


def of_view() -> Sections:
    ticks = Flag("--ticks", path("FILE"), "Where ticks, tasks and notes are saved. By default ticks.csv.")
    port = Flag("--port", number("N", int, 0, 65535), "The port on this machine. By default one that is free.")
    return {"Options": [ticks, port, _RECIPE, _RUN_CODE], **_of_operations(for_stats=True)}


def of_inspect() -> Sections:
    everything = Flag("--all", SWITCH, "Take the types from every episode, not from 512 MB of them.")
    return {"Options": [_JSON, everything, _FROM_SPLIT, _FINAL_STEP, *of_readers(), READER]}


def of_diff() -> Sections:
    return {
        "Options": [
            _JSON,
            _FIELDS,
            _WORKERS,
            _FINAL_STEP,
            *of_readers(),
            replace(READER, help="Read A with this function."),
        ]
    }


def with_reading_options(function: F) -> F:
    """For a function or class that takes the formats' reading options as `**options`. Its help then lists them."""
    signature = inspect.signature(function)
    added = [inspect.Parameter(flag.key, inspect.Parameter.KEYWORD_ONLY, default=None) for flag in of_readers()]
    shown: Any = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
    parameters = list(inspect.signature(shown).parameters.values())
    shown.__signature__ = signature.replace(parameters=[*parameters[:-1], *added])
    function.__doc__ = "\n    ".join(
        [inspect.getdoc(function) or "", *(f"{own.key}: {own.help}" for own in of_readers())]
    )
    return function
