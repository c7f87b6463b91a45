"""The `stats` command."""

import dataclasses
import pickle
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from beam_envlog._analysis.statistics import _presentation, _suspects
from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._analysis.statistics._register import KINDS
from beam_envlog._analysis.viewer import _page
from beam_envlog._model._tree import unique_names
from beam_envlog._passes import _accounting, _fitting, _preview, _tally
from beam_envlog._passes._job_input import JobInput
from beam_envlog._read._plan import Plan
from beam_envlog._recipe._recipe import Given, Recipe
from beam_envlog._system import _files
from beam_envlog.errors import UsageError
from beam_envlog.operations._counting import as_warnings
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._commands import _curating, _recipe
from beam_envlog.pipelines._runners import _local

_BAR_WIDTH = 40
_LISTED_DIMENSIONS = 12
_LISTED_IDS, _LISTED_VALUES, _LISTED_GROUPS = 3, 5, 20


def stats(flags: SimpleNamespace, given: Mapping[str, Given]) -> None:
    recipe = _recipe.of_command(flags.sources, given)
    report = flags.report and _files.locate(flags.report)
    if report and _files.kind(report) == "folder":
        raise UsageError(f"{_files.shown(report)}: this is a folder. Name a file, such as report.html.")
    if flags.suspects and _files.kind(_files.locate(flags.suspects)) == "folder":
        raise UsageError(f"{flags.suspects}: this is a folder. Name a file, such as suspects.csv.")
    plan = recipe.plan()
    job_input, accumulator, dropped = _compute(recipe, plan)
    statistics: dict[str, Any] = dict(accumulator.result(), dropped=dropped)
    if report:
        title = ", ".join(map(_files.basename, plan.roots[:3])) + " and more" * (len(plan.roots) > 3)
        command = _curating.command(flags.sources, given, recipe, plan)
        page = _page.render(statistics, accumulator.register, job_input, title, command)
        _files.write(report, page.encode(errors="backslashreplace"))
        _console.note(f"Wrote {_files.shown(report)}")
    if flags.suspects:
        listed = _suspects.as_list(accumulator.register, job_input)
        _files.write(_files.locate(flags.suspects), listed.encode(errors="backslashreplace"))
        _console.note(f"Wrote {_files.shown(_files.locate(flags.suspects))}")
        if statistics["compared_episodes"] < statistics["episodes"]:
            _console.warn(f"{flags.suspects} has only the suspects of a sample. List the rest in parts, by --episodes.")
    if flags.json:
        _console.print_json({key: value for key, value in statistics.items() if key != "frames"})
    else:
        _show(statistics)


def _compute(recipe: Recipe, plan: Plan) -> tuple[JobInput, Accumulator, dict[str, int]]:
    job_input = recipe.job_input(plan)
    step_classes = [request.step_class for request in recipe.requests]
    workers = recipe.flags.workers or _local.choose_workers(job_input, not any(own.is_costly for own in step_classes))
    runs_user_code = any(own.runs_user_code for own in step_classes)
    may_fork = all(_files.store_of(root).allows_forking for root in plan.roots)
    with tempfile.TemporaryDirectory() as folder, _local.LocalRun(workers, may_fork, runs_user_code) as run:
        import apache_beam as beam

        from beam_envlog.transforms import _passes, _statistics

        job_input = _fitting.with_steps(dataclasses.replace(job_input, workers=workers), recipe.steps())
        for warning in (*job_input.reordering_warnings(), *job_input.joining_warnings()):
            _console.warn(warning)
        _preview.check_recipe(job_input.episodes, job_input.options, job_input.steps)
        pipeline, result = run.pipeline(), Path(folder, "statistics")
        parts = _statistics.by_range(pipeline, _passes.flow_of_job(pipeline, job_input))
        tallies = parts | "Tallies" >> beam.Values().with_output_types(beam.typehints.Any)
        accumulators = parts | "Parts" >> beam.Keys().with_output_types(beam.typehints.Any)
        _statistics.combined(accumulators) | beam.Map(_save, result, beam.pvalue.AsList(tallies))
        run.run(pipeline, job_input.episodes.count)
        accumulator, tally = pickle.loads(result.read_bytes())
    drops = _accounting.named_drops(tally.dropped, job_input.steps)
    dropped = dict(zip(unique_names(name for name, _ in drops), (count for _, count in drops)))
    dropped |= {"damaged": len(tally.damaged)} if tally.damaged else {}
    for warning in (*as_warnings(tally.counts), *_accounting.step_warnings(tally, job_input.steps)):
        _console.warn(warning)
    for name, count in dropped.items():
        _console.note(f"{count:,} dropped by: {name}")
    for position, count in sorted(tally.dropped_rows.items()):
        _console.note(f"{_console.counted(count, 'row')} dropped by: {job_input.steps[position].title}")
    return job_input, accumulator, dropped


def _save(accumulator: Any, path: Path, tallies: list[Any]) -> None:
    path.write_bytes(pickle.dumps((accumulator, _tally.total(tallies))))


def _show(statistics: dict[str, Any]) -> None:
    _console.say(_presentation.headline(statistics))
    if not statistics["episodes"]:
        return
    for key, title in (("return", "Return"), ("length", "Length")):
        _console.say()
        _console.say(f"{title}: {_presentation.spread(statistics[key])}")
        bins = _presentation.bins(statistics[key])
        tallest = max((count for _, count in bins), default=1)
        rows = ([label, f"{count:,}", "█" * -(-_BAR_WIDTH * count // tallest)] for label, count in bins)
        _console.table([title.lower(), "episodes", ""], rows, right=(0, 1))
    _show_fields(statistics["fields"])
    if groups := _presentation.group_rows(statistics)[:_LISTED_GROUPS]:
        _console.say()
        _console.table(["split or source", *_presentation.GROUP_HEADINGS], groups, right=range(1, 5))
    if values := list(statistics["values"].items())[:_LISTED_GROUPS]:
        _console.say()
        _console.table(
            ["field", "values"], ([name, _presentation.counted_values(own, _LISTED_VALUES)] for name, own in values)
        )
    _console.say()
    for kind, own in statistics["suspects"].items():
        ids = ", ".join(own["ids"][:_LISTED_IDS]) + ", ..." * (own["count"] > _LISTED_IDS)
        _console.say(f"Suspect, {KINDS[kind]}: {_console.counted(own['count'], 'episode')} ({ids})")
    for remark in _presentation.remarks(statistics):
        _console.say(remark)


def _show_fields(fields: dict[str, Any]) -> None:
    """In two tables, so that each fits 80 columns."""
    rows = {name: _presentation.field_rows(field, _LISTED_DIMENSIONS) for name, field in fields.items()}
    _console.say()
    _console.table(
        ["field", *_presentation.HEADINGS[:4]], ([name, *own[0][:4]] for name, own in rows.items()), right=(2, 3, 4)
    )
    _console.say()
    numeric = ((name, own) for name, own in rows.items() if "mean" in fields[name])
    cells = ([row[0] if place else name, *row[4:]] for name, own in numeric for place, row in enumerate(own))
    _console.table(["field", *_presentation.HEADINGS[4:]], cells, right=range(1, 7))
