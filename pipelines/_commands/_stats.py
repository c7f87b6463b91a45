"""The `stats` command."""

import dataclasses
import pickle
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from beam_envlog._analysis.statistics import _presentation
from beam_envlog._analysis.viewer._page import render_report
from beam_envlog._read import _preview
from beam_envlog._read._plan import Plan, make_plan
from beam_envlog._system import _files
from beam_envlog._write import _accounting
from beam_envlog.errors import UsageError
from beam_envlog.operations._counting import as_warnings
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._commands import _recipe
from beam_envlog.pipelines._runners import _local

_BAR_WIDTH = 40
_LISTED_DIMENSIONS = 12


def stats(flags: SimpleNamespace) -> None:
    _recipe.check_flags(flags)
    report = flags.report and _files.locate(flags.report)
    if report and _files.kind(report) == "folder":
        raise UsageError(f"{_files.shown(report)}: this is a folder. Name a file, such as report.html.")
    plan = make_plan(flags.sources, flags.final_step)
    statistics = _compute(flags, plan)
    if report:
        title = ", ".join(map(_files.basename, plan.roots[:3])) + " and more" * (len(plan.roots) > 3)
        _files.write(report, render_report(statistics, title).encode(errors="backslashreplace"))
        _console.note(f"Wrote {_files.shown(report)}")
    if flags.as_json:
        _console.print_json({key: value for key, value in statistics.items() if key != "frames"})
    else:
        _show(statistics)


def _compute(flags: SimpleNamespace, plan: Plan) -> dict[str, Any]:
    intake = _recipe.make_intake(flags, plan)
    workers = flags.workers or _local.choose_workers(intake, is_plain=not flags.maps)
    may_fork = not any(map(_files.is_remote, plan.roots))
    with tempfile.TemporaryDirectory() as folder, _local.LocalRun(workers, may_fork) as run:
        import apache_beam as beam

        from beam_envlog.transforms import _statistics

        intake = dataclasses.replace(intake, workers=workers, steps=tuple(_recipe.make_steps(flags)))
        _preview.check_recipe(intake.episodes, intake.options, intake.steps)
        pipeline, result = run.pipeline(), Path(folder, "statistics")
        parts = _statistics.by_range(pipeline, _recipe.make_flow(pipeline, intake))
        tallies = parts | "Tallies" >> beam.Values().with_output_types(beam.typehints.Any)
        accumulators = parts | "Parts" >> beam.Keys().with_output_types(beam.typehints.Any)
        _statistics.merged(accumulators) | beam.Map(_save, result, beam.pvalue.AsList(tallies))
        run.run(pipeline, intake.episodes.count)
        statistics, tally = pickle.loads(result.read_bytes())
    dropped = dict(tally.dropped) | ({"damaged": len(tally.damaged)} if tally.damaged else {})
    for warning in (*as_warnings(tally.counts), *_accounting.id_warnings(tally, intake.steps)):
        _console.warn(warning)
    for name, count in dropped.items():
        _console.note(f"{count:,} dropped by: {name}")
    return dict(statistics, dropped=dropped)


def _save(statistics: dict[str, Any], path: Path, tallies: list[Any]) -> None:
    path.write_bytes(pickle.dumps((statistics, _accounting.total(tallies))))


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
    _console.say()
    rows = (
        [name if not place else "", *row]
        for name, field in statistics["fields"].items()
        for place, row in enumerate(_presentation.field_rows(field, _LISTED_DIMENSIONS))
    )
    _console.table(["field", *_presentation.HEADINGS], rows, right=range(2, 12))
