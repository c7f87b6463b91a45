"""`stats --openpi`."""

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace

from beam_envlog._analysis.statistics import _openpi, _scope
from beam_envlog._analysis.statistics._openpi import Chunking, NormStatistics
from beam_envlog._formats._manifest import json_bytes
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog._passes import _checking, _fitting, _preview, _unused
from beam_envlog._passes._plan import Plan
from beam_envlog._recipe._recipe import Recipe
from beam_envlog._system import _files
from beam_envlog.errors import UsageError
from beam_envlog.operations._editing._mapping import MapEpisodes
from beam_envlog.operations._operation import Filter
from beam_envlog.operations._picking._scored import scoring_for
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._commands import _summing


def write_statistics(flags: SimpleNamespace, recipe: Recipe) -> None:
    location = _files.locate(flags.openpi)
    if flags.report or flags.suspects:
        raise UsageError(
            "--openpi reads only states and actions. Run --report and --suspects in a command of their own."
        )
    if _files.kind(location) == "folder":
        raise UsageError(f"{_files.shown(location)}: this is a folder. Name a file, such as norm_stats.json.")
    chunking = Chunking(flags.horizon or _openpi.USUAL_HORIZON, tuple(sorted(set(flags.relative or ()))))
    make, prepare = functools.partial(_maker, chunking), functools.partial(_prepared, chunking, recipe)
    statistics = _summing.sum_up(recipe, flags.beam_options, make, prepare).accumulator
    _files.replace(location, json_bytes(described := statistics.as_json()))
    chunks = f"{_console.counted(statistics.rows, 'chunk')} of {_console.counted(chunking.horizon, 'action')}"
    episodes = _console.counted(statistics.episodes, "episode") + f" of {DEFAULT_SPLIT}" * bool(statistics.left_out)
    _console.note(f"Wrote {_files.shown(location)}, from {chunks} in {episodes}.")
    for state, action in sorted(statistics.labels):
        _console.note(f"The state is {state}, and the action is {action}.")
    if flags.json:
        _console.print_json(described)


def _maker(chunking: Chunking, plan: Plan) -> Callable[[], NormStatistics]:
    return functools.partial(NormStatistics, chunking, _scope.trained_splits(plan) == [DEFAULT_SPLIT])


def _prepared(chunking: Chunking, recipe: Recipe, plan: Plan) -> Plan:
    """It reads only vectors and what they depend on, and tries them on an episode."""
    plan, operations = _checking.with_fields_checked(plan), recipe.operations()
    fields, needed = _unused.only_for(_preview.vector_names(plan.episodes, plan.options, operations), operations)
    if any(scoring and scoring.needs_pictures for scoring in map(scoring_for, operations)):
        fields, needed = None, operations
    options = dataclasses.replace(plan.options, fields=plan.options.fields or fields)
    narrow = _fitting.with_operations(dataclasses.replace(plan, options=options), needed)
    examples = _preview.examples(narrow.episodes, options, narrow.operations)
    narrow = _checking.extended(dataclasses.replace(plan, options=options), needed)
    if not any(isinstance(operation, MapEpisodes | Filter) for operation in narrow.operations):
        for block in examples:
            _maker(chunking, narrow)().add(block)
    return narrow
