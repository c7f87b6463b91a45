"""Statistics as one HTML page that needs no other file, and runs no script."""

from collections.abc import Iterable
from html import escape
from importlib import resources
from typing import Any

from beam_envlog._analysis.statistics import _presentation
from beam_envlog._analysis.statistics._presentation import number

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_LISTED_DIMENSIONS = 64


def render_report(statistics: dict[str, Any], title: str) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    sections = [f"<h1>{escape(title)}</h1><p>{escape(_presentation.headline(statistics))}</p>"]
    if statistics["episodes"]:
        plots = "".join(_distribution(name, statistics[name.lower()]) for name in ("Return", "Length"))
        sections += [f'<div class="plots">{plots}</div>', *map(_frames, statistics["frames"].items())]
        sections.append(_fields(statistics["fields"]))
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{style}</style></head><body>{''.join(sections)}</body></html>\n"
    )


def _histogram(summary: dict[str, Any], css_class: str) -> str:
    bins = _presentation.bins(summary)
    tallest = max([1, *(count for _, count in bins)])
    bars = "".join(
        f'<rect x="{place + 0.05}" width="0.9" y="{100 - height:.1f}" height="{height:.1f}">'
        f"<title>{escape(label)}: {count:,}</title></rect>"
        for place, (label, count) in enumerate(bins)
        if count and (height := max(1.5, 100 * count / tallest))
    )
    margin = max(0, 6 - len(bins)) / 2  # so that a lone bar does not fill the plot
    box = f"{-margin} 0 {len(bins) + 2 * margin} 100"
    geometry = f'viewBox="{box}" preserveAspectRatio="none"'
    return f'<svg class="{css_class}" role="img" aria-label="histogram" {geometry}>{bars}</svg>'


def _distribution(name: str, summary: dict[str, Any]) -> str:
    tallest = max(summary["histogram"]["counts"], default=0)
    return (
        f"<section><h2>{name}</h2><p>{escape(_presentation.spread(summary))}</p>"
        f'<div class="axis"><span>{tallest:,} episodes</span></div>{_histogram(summary, "large")}'
        f'<div class="axis"><span>{number(summary["min"])}</span><span>{number(summary["max"])}</span></div></section>'
    )


def _frames(entry: tuple[str, list[dict[str, Any]]]) -> str:
    name, frames = entry
    figures = "".join(
        f'<figure><img alt="a frame of {escape(name)}" src="data:image/png;base64,{escape(frame["png"])}">'
        f"<figcaption>episode {frame['episode']}, step {frame['step']}</figcaption></figure>"
        for frame in frames
    )
    return f'<h2>Frames of {escape(name)}</h2><div class="frames">{figures}</div>'


def _cells(tag: str, values: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(value)}</{tag}>" for value in values)


def _fields(fields: dict[str, dict[str, Any]]) -> str:
    groups = []
    for name, field in fields.items():
        first, *rest = _presentation.field_rows(field, _LISTED_DIMENSIONS)
        plot = _histogram(field, "small") if "histogram" in field else ""
        rows = "".join(f"<tr><th></th>{_cells('td', row)}<td></td></tr>" for row in rest)
        groups.append(f"<tbody><tr>{_cells('th', [name])}{_cells('td', first)}<td>{plot}</td></tr>{rows}</tbody>")
    head = _cells("th", ["field", *_presentation.HEADINGS, "all values"])
    return f'<h2>Fields</h2><div class="wide"><table><thead><tr>{head}</tr></thead>{"".join(groups)}</table></div>'
