"""The `stats` command."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from beam_envlog._analysis.statistics import _presentation
from beam_envlog._analysis.statistics._report import render_report
from beam_envlog._read._plan import Plan, make_plan
from beam_envlog._system import _files
from beam_envlog.errors import UsageError
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._runners import _local

_BAR_WIDTH = 40
_LISTED_DIMENSIONS = 12


def stats(flags: SimpleNamespace) -> None:
    report = flags.report and _files.locate(flags.report)
    if report and _files.kind(report) == "folder":
        raise UsageError(f"{_files.shown(report)}: this is a folder. Name a file, such as report.html.")
    plan = make_plan(flags.sources)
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
    indices = plan.select(flags.episodes)
    workers = flags.workers or _local.choose_workers(plan, indices, flags.max_episode_steps, is_plain=True)
    may_fork = not any(map(_files.is_remote, plan.roots))
    with tempfile.TemporaryDirectory() as folder, _local.LocalRun(workers, may_fork) as run:
        import apache_beam as beam

        from beam_envlog import transforms
        from beam_envlog.pipelines._commands import _preview, _recipe
        from beam_envlog.transforms._flow import flow_of

        source, filters = _recipe.make_source(flags, plan, workers), list(_recipe.make_filters(flags))
        _preview.check_names(plan, indices, source._options, filters)
        pipeline, result = run.pipeline(), Path(folder, "statistics.json")
        episodes = _recipe.chain(pipeline, source, filters)
        tallies = map(beam.pvalue.AsList, flow_of(episodes).tallies)
        episodes | transforms.ComputeStatistics() | beam.Map(_save, result, *tallies)
        run.run(pipeline, len(indices))
        statistics: dict[str, Any] = json.loads(result.read_bytes())
    for name, count in statistics["dropped"].items():
        _console.note(f"{count:,} dropped by: {name}")
    return statistics


def _save(statistics: dict[str, Any], path: Path, *tallies: Any) -> None:
    dropped: dict[str, int] = {}
    for tally in (tally for collection in tallies for tally in collection):
        dropped[tally.name] = dropped.get(tally.name, 0) + tally.dropped + len(tally.damaged)
    path.write_text(json.dumps(statistics | {"dropped": dropped}, allow_nan=False))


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
