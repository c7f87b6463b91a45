"""The statistics of the whole dataset, as the tables and histograms of the page."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from beam_envlog._analysis.statistics import _presentation
from beam_envlog._analysis.statistics._presentation import counted

_MOST_FIELDS, _LISTED_DIMENSIONS, _LISTED_IDS = 200, 32, 3


def as_html(statistics: dict[str, Any]) -> str:
    return "".join(_sections(statistics)) if statistics["episodes"] else ""


def _sections(statistics: dict[str, Any]) -> Iterable[str]:
    plots = "".join(_distribution(name, statistics[name.lower()]) for name in ("Return", "Length"))
    yield f'<div class="pair">{plots}</div>'
    if groups := _presentation.group_rows(statistics):
        yield _table(
            "Sources and splits", ["", *_presentation.GROUP_HEADINGS], [[_row(row[0], row[1:])] for row in groups]
        )
    if scores := _presentation.score_rows(statistics):
        yield _table("Scores", ["", *_presentation.SCORE_HEADINGS], [[_row(row[0], row[1:])] for row in scores])
        remarks = [_presentation.CORRELATION_NOTE, *_presentation.score_remarks(statistics, _LISTED_IDS)]
        yield f'<p class="quiet">{"<br>".join(map(escape, remarks))}</p>'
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
    if metadata := _presentation.metadata_rows(statistics)[:_MOST_FIELDS]:
        yield _table("Metadata", ["", *_presentation.METADATA_HEADINGS], [[_row(row[0], row[1:])] for row in metadata])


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
        f"<title>{escape(label)}: {_presentation.amount(summary, count)}</title></rect>"
        for place, (label, count) in enumerate(bins)
        if count and (height := max(1.5, 100 * count / tallest))
    )
    geometry = f'viewBox="0 0 {max(len(bins), 1)} 100" preserveAspectRatio="none"'
    return f'<svg class="{css_class}" role="img" aria-label="histogram" {geometry}>{bars}</svg>'


def _distribution(name: str, summary: dict[str, Any]) -> str:
    tallest = max(summary["histogram"]["counts"], default=0)
    low, high = _presentation.numbers([summary["min"], summary["max"]])
    return (
        f"<section><h2>{name}</h2><p>{escape(_presentation.spread(summary))}</p>"
        f'<div class="axis"><span>{counted(tallest, "episode")}</span></div>{_histogram(summary, "large")}'
        f'<div class="axis"><span>{low}</span><span>{high}</span></div></section>'
    )
