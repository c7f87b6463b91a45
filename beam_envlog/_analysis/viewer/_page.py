"""One HTML page that needs no other file. Only its own script and style may run, and it can load nothing."""

import base64
import hashlib
import json
import string
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources
from typing import Any

from beam_envlog._analysis.statistics import _presentation, _suspects
from beam_envlog._analysis.statistics._presentation import number
from beam_envlog._analysis.statistics._register import KINDS, Register
from beam_envlog._analysis.viewer import _choosing, _episodes
from beam_envlog._passes._job_input import JobInput

_POLICY = "default-src 'none'; base-uri 'none'; img-src data:"
_EPISODES_BYTES = 15_000_000
_MOST_FIELDS, _LISTED_DIMENSIONS = 200, 32


def render(statistics: dict[str, Any], register: Register, job_input: JobInput, title: str, command: str) -> str:
    wanted = _choosing.chosen(register)
    entries = _suspects.entries_of(job_input, (origin for origin, _ in wanted))
    rows: list[dict[str, Any]] = []
    data: list[str] = []
    for block, suspicions in _choosing.read(job_input, wanted):
        if len(rows) < 2 * len(wanted):  # A user's function can make many of one.
            rows.append(_episodes.row(block, suspicions, entries[block.values("origin")[0]]))
            data.append(_data(f"episode-{len(data)}", _episodes.details(block, _EPISODES_BYTES // len(wanted))))
    kinds = {kind: {"title": KINDS[kind], "count": own["count"]} for kind, own in statistics["suspects"].items()}
    kinds = {kind: {"title": KINDS[kind], "count": 0} for row in rows for kind in row["suspect"]} | kinds
    fps = next(iter(job_input.episodes.meaning.values("fps")), None)
    data.append(_data("rows", {"rows": rows, "kinds": kinds, "fps": fps, "excluded": _suspects.excluded(job_input)}))
    coverage = (
        f"All {len(rows):,} are here."
        if len(rows) >= statistics["episodes"]
        else f"{len(rows):,} of {statistics['episodes']:,} are here: suspects of each kind, the extremes and a sample. "
        "Only these can be ticked: stats --suspects FILE lists every suspect, and stats --ids shows others."
    )
    page, style, script = (
        resources.files(__package__).joinpath(f"page.{end}").read_text("utf-8") for end in ("html", "css", "js")
    )
    return string.Template(page).substitute(
        policy=f"{_POLICY}; style-src {_hash(style)}; script-src {_hash(script)}",
        title=escape(title),
        headline=escape(_presentation.headline(statistics)),
        coverage=escape(" ".join([coverage, *_presentation.remarks(statistics)])),
        command=escape(command),
        statistics="".join(_sections(statistics)) if statistics["episodes"] else "",
        data="\n".join(data),
        style=style,
        script=script,
    )


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _data(name: str, value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return f'<script type="application/json" id="{name}">{text}</script>'


def _sections(statistics: dict[str, Any]) -> Iterable[str]:
    plots = "".join(_distribution(name, statistics[name.lower()]) for name in ("Return", "Length"))
    yield f'<div class="panes">{plots}</div>'
    if groups := _presentation.group_rows(statistics):
        yield _table(
            "Sources and splits", ["", *_presentation.GROUP_HEADINGS], [[_row(row[0], row[1:])] for row in groups]
        )
    bodies = []
    for name, field in list(statistics["fields"].items())[:_MOST_FIELDS]:
        first, *rest = _presentation.field_rows(field, _LISTED_DIMENSIONS)
        plot = _histogram(field, "small") if "histogram" in field else ""
        bodies.append([_row(name, first, f"<td>{plot}</td>"), *(_row("", row, "<td></td>") for row in rest)])
    title = "Fields" if len(statistics["fields"]) <= _MOST_FIELDS else f"The first {_MOST_FIELDS} fields"
    yield _table(title, ["field", *_presentation.HEADINGS, "all values"], bodies)
    if values := list(statistics["values"].items())[:_MOST_FIELDS]:
        rows = [
            [_row(name, [], f'<td class="words">{escape(_presentation.counted_values(own, 20))}</td>')]
            for name, own in values
        ]
        yield _table("Values", [], rows)


def _row(name: str, cells: Iterable[str], rest: str = "") -> str:
    breakable = escape(name).replace("/", "/<wbr>")
    return f'<tr><th scope="row">{breakable}</th>{"".join(f"<td>{escape(cell)}</td>" for cell in cells)}{rest}</tr>'


def _table(title: str, headings: Sequence[str], bodies: Iterable[Sequence[str]]) -> str:
    head = "".join(f'<th scope="col">{escape(heading)}</th>' for heading in headings)
    body = "".join(f"<tbody>{''.join(rows)}</tbody>" for rows in bodies)
    return (
        f'<h2>{title}</h2><div class="scrolls" tabindex="0"><table><thead><tr>{head}</tr></thead>{body}</table></div>'
    )


def _histogram(summary: dict[str, Any], css_class: str) -> str:
    """The bars span the whole width, so that the first stands over the least value and the last over the greatest."""
    bins = _presentation.bins(summary)
    tallest = max([1, *(count for _, count in bins)])
    bars = "".join(
        f'<rect x="{place + 0.05}" width="0.9" y="{100 - height:.1f}" height="{height:.1f}">'
        f"<title>{escape(label)}: {count:,}</title></rect>"
        for place, (label, count) in enumerate(bins)
        if count and (height := max(1.5, 100 * count / tallest))
    )
    geometry = f'viewBox="0 0 {max(len(bins), 1)} 100" preserveAspectRatio="none"'
    return f'<svg class="{css_class}" role="img" aria-label="histogram" {geometry}>{bars}</svg>'


def _distribution(name: str, summary: dict[str, Any]) -> str:
    tallest = max(summary["histogram"]["counts"], default=0)
    return (
        f"<section><h2>{name}</h2><p>{escape(_presentation.spread(summary))}</p>"
        f'<div class="axis"><span>{tallest:,} episodes</span></div>{_histogram(summary, "large")}'
        f'<div class="axis"><span>{number(summary["min"])}</span><span>{number(summary["max"])}</span></div></section>'
    )
