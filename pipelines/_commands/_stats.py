"""The `stats` command."""

import functools
import itertools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from beam_envlog._analysis.statistics import _presentation, _register, _scope, _suspects
from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._analysis.statistics._register import KINDS
from beam_envlog._analysis.viewer import _report
from beam_envlog._passes._plan import Plan
from beam_envlog._recipe._recipe import Given
from beam_envlog._system import _files
from beam_envlog.errors import UsageError
from beam_envlog.operations._editing._describing import SetFps
from beam_envlog.operations._editing._resampling import Resample
from beam_envlog.operations._editing._thinning import KeepEvery
from beam_envlog.operations._scores._timing import corrected_at
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._commands import _curating, _openpi, _recipe, _summing

_BAR_WIDTH = 40
_LISTED_DIMENSIONS = 12
_LISTED_IDS, _LISTED_VALUES, _LISTED_GROUPS = 3, 5, 20
_LISTS = {"suspects": _suspects.as_list, "scores": _suspects.as_scores}  # Each has a flag, and needs every episode.


def stats(flags: SimpleNamespace, given: Mapping[str, Given]) -> None:
    recipe = _recipe.of_command(flags.sources, given)
    if flags.openpi and flags.scores:
        raise UsageError("--openpi writes nothing else. Ask for --scores in a run of its own.")
    if flags.openpi:
        _openpi.write_statistics(flags, recipe)
        return
    if flags.horizon or flags.relative:
        raise UsageError(f"{'--horizon' if flags.horizon else '--relative'} does nothing without --openpi.")
    report = flags.report and _files.locate(flags.report)
    if report and _files.kind(report) == "folder":
        raise UsageError(f"{_files.shown(report)}: this is a folder. Name a file, such as report.html.")
    for name in (own for own in _LISTS if getattr(flags, own)):
        if _files.kind(_files.locate(getattr(flags, name))) == "folder":
            raise UsageError(f"{getattr(flags, name)}: this is a folder. Name a file, such as {name}.csv.")
    plan, accumulator, dropped = _summing.sum_up(recipe, flags.beam_options, functools.partial(_maker, flags))
    is_named = _scope.names_splits([plan], plan.operations)
    statistics: dict[str, Any] = dict(accumulator.result(is_named, may_scale=flags.json), dropped=dropped)
    if statistics["compared_episodes"] < statistics["episodes"]:
        _refuse_lists(flags, statistics["episodes"])
    if thinnings := len({"every", "resample"} & set(given)):
        timing = statistics.get("timing", [])
        timing[:] = [corrected_at(own, _rate_at_set(plan, own["source"], thinnings)) for own in timing]
    if report:
        command, ticks = _curating.Command(flags.sources, given, recipe, plan), _ticks_of_report(report, given)
        command.settle_format()
        viewing = _curating.view_command(flags.sources, given)
        commands = _report.Commands(command.text(ticks), command.remark, viewing, ticks)
        page = _report.render(statistics, accumulator.register, plan, commands)
        _files.replace(report, page.encode(errors="backslashreplace"))
        _console.note(f"Wrote {_files.shown(report)}")
    for name, as_text in _LISTS.items():
        if path := getattr(flags, name):
            _files.replace(_files.locate(path), as_text(accumulator.register, plan).encode(errors="backslashreplace"))
            _console.note(f"Wrote {_files.shown(_files.locate(path))}")
    if flags.json:
        _console.print_json({key: value for key, value in statistics.items() if key != "frames"})
    else:
        _show(statistics, None if flags.all_dimensions else _LISTED_DIMENSIONS)


def _ticks_of_report(report: str, given: Mapping[str, Given]) -> str:
    """The name of the file that the page gives, which must not replace a list that the command needs too."""
    taken = {_files.basename(text) for own in given.values() for text in own.texts}
    stem = _files.basename(report).rpartition(".")[0] or "report"
    names = (f"{stem}-ticks{f'-{number}' * (number > 1)}.csv" for number in itertools.count(1))
    return next(name for name in names if name not in taken)


def _rate_at_set(plan: Plan, source: str, thinnings: int) -> float | None:
    """The source's rate before the last few operations that thin rows, if it has just one."""
    segments = [span.segment for span in plan.episodes.spans]
    changes = [own for own in plan.operations if isinstance(own, SetFps | KeepEvery | Resample)][:-thinnings]
    rates = set()
    for segment in [own for own in segments if own.source_name == source] or segments:
        rate = segment.legend.fps
        for change in (own for own in changes if own.applies_to(segment.listed_as)):
            if isinstance(change, KeepEvery):
                rate = rate and rate / change.n
            else:
                rate = change.fps if isinstance(change, SetFps) else change.rate
        rates.add(rate)
    return rates.pop() if len(rates) == 1 else None


def _maker(flags: SimpleNamespace, plan: Plan) -> Callable[[], Accumulator]:
    """Without steps, the plan already shows what the result would be refused for."""
    if not plan.operations:
        if flags.json:
            _scope.trained_splits(plan)
        if plan.episodes.count > _register.MOST_EPISODES:
            _refuse_lists(flags, plan.episodes.count)
    return Accumulator


def _refuse_lists(flags: SimpleNamespace, count: int) -> None:
    for name in (own for own in _LISTS if getattr(flags, own)):
        raise UsageError(
            f"--{name} compares up to {_register.MOST_EPISODES:,} episodes, and there are {count:,}. List them in "
            f"parts, as with --episodes 0:{_register.MOST_EPISODES}. Duplicates across parts are found only by "
            "--dedupe."
        )


def _show(statistics: dict[str, Any], most_dimensions: int | None) -> None:
    _console.say(_presentation.headline(statistics))
    if not statistics["episodes"]:
        return
    for key, title in (("return", "Return"), ("length", "Length")):
        _console.say()
        _console.say(f"{title}: {_presentation.spread(statistics[key])}")
        bins = _presentation.bins(statistics[key])
        tallest = max((count for _, count in bins), default=1)
        amount = functools.partial(_presentation.amount, statistics[key])
        rows = ([label, amount(count), "█" * -(-_BAR_WIDTH * count // tallest)] for label, count in bins)
        _console.table([title.lower(), "episodes", ""], rows, right=(0, 1))
    _show_fields(statistics["fields"], most_dimensions)
    if groups := _presentation.group_rows(statistics)[:_LISTED_GROUPS]:
        _console.say()
        _console.table(["split or source", *_presentation.GROUP_HEADINGS], groups, right=range(1, 5))
    if values := list(statistics["values"].items())[:_LISTED_GROUPS]:
        _console.say()
        _console.table(
            ["field", "values"], ([name, _presentation.counted_values(own, _LISTED_VALUES)] for name, own in values)
        )
    if metadata := _presentation.metadata_rows(statistics)[:_LISTED_GROUPS]:
        _console.say()
        _console.table(["metadata", *_presentation.METADATA_HEADINGS], metadata, right=range(1, 7))
    _show_scores(statistics)
    if timing := _presentation.timing(statistics):
        _console.say()
        for line in timing:
            _console.say(line)
    _console.say()
    for kind, own in statistics["suspects"].items():
        ids = ", ".join(own["ids"][:_LISTED_IDS]) + ", ..." * (own["count"] > _LISTED_IDS)
        _console.say(f"Suspect, {KINDS[kind]}: {_console.counted(own['count'], 'episode')} ({ids})")
        for evidence in own["evidence"][:_LISTED_IDS]:
            _console.say(f"  {evidence['id']}: {evidence['text']}.")
    for remark in _presentation.remarks(statistics):
        _console.say(remark)


def _show_scores(statistics: dict[str, Any]) -> None:
    _console.say()
    if rows := _presentation.score_rows(statistics):
        _console.table(["score", *_presentation.SCORE_HEADINGS], rows, right=range(1, 6))
        _console.say(_presentation.CORRELATION_NOTE)
    for remark in _presentation.score_remarks(statistics, _LISTED_IDS):
        _console.say(remark)


def _show_fields(fields: dict[str, Any], most: int | None) -> None:
    """In two tables, so that each fits 80 columns."""
    rows = {name: _presentation.field_rows(field, most) for name, field in fields.items()}
    _console.say()
    _console.table(
        ["field", *_presentation.HEADINGS[:4]], ([name, *own[0][:4]] for name, own in rows.items()), right=(2, 3, 4)
    )
    _console.say()
    numeric = ((name, own) for name, own in rows.items() if "mean" in fields[name])
    cells = ([row[0] if place else name, *row[4:]] for name, own in numeric for place, row in enumerate(own))
    _console.table(["field", *_presentation.HEADINGS[4:]], cells, right=range(1, 7))
    if any(len(own) > 1 and not own[-1][-1] for own in rows.values()):  # The last row only counts the others.
        _console.say("--all-dimensions prints the rest.")
