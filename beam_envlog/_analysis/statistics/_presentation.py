"""Statistics as the words and cells that the terminal and the page share."""

import itertools
import math
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from beam_envlog._analysis.statistics._register import KINDS
from beam_envlog.operations._scores._timing import lag_in_words

_MEASURES = ("mean", "std", "min", "q01", "q99", "max")
HEADINGS = ("type", "count", "null", "NaN", *_MEASURES)
_SPREAD = ("mean", "std", "min", "median", "max")
METADATA_HEADINGS = ("episodes", *_SPREAD)
SCORE_HEADINGS = ("episodes", "min", "median", "max", "with length")
CORRELATION_NOTE = "With length is the rank correlation. Near 1 or -1, a score only tells long from short."
GROUP_HEADINGS = ("episodes", "steps", "mean return", "mean length")


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return "-"
    is_whole = value == round(value) or abs(value) >= 10**digits
    return f"{value:,.0f}" if is_whole and abs(value) < 1e12 else f"{value:.{digits}g}"


def numbers(values: Sequence[float | None]) -> list[str]:
    """With as many digits as it takes to show a hundredth of their range."""
    distinct = {value for value in values if value is not None}
    span = max(distinct, default=0) - min(distinct, default=0)
    least = math.ceil(math.log10(100 * max(map(abs, distinct)) / span)) if 0 < span < math.inf else 0
    return [number(value, min(max(4, least), 17)) for value in values]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def headline(statistics: dict[str, Any]) -> str:
    endings = ", ".join(f"{count:,} {ending}" for ending, count in statistics["endings"].items())
    episodes, steps = counted(statistics["episodes"], "episode"), counted(statistics["steps"], "step")
    return f"{episodes}{f' ({endings})' * bool(endings)}, {steps}"


def spread(summary: dict[str, Any]) -> str:
    return ", ".join(map(" ".join, zip(_SPREAD, _measures(_SPREAD, [summary[name] for name in _SPREAD]))))


def _measures(names: Sequence[str], values: Sequence[float | None]) -> list[str]:
    on_scale = iter(numbers([value for name, value in zip(names, values) if name != "std"]))
    return [number(value) if name == "std" else next(on_scale) for name, value in zip(names, values)]


def bins(summary: dict[str, Any]) -> list[tuple[str, int]]:
    edges, counts = summary["histogram"]["edges"], summary["histogram"]["counts"]
    lows, highs = edges[:-1], [edge - summary["histogram"]["integers"] for edge in edges[1:]]
    texts = numbers([*lows, *highs])
    return [(low if low == high else f"{low} to {high}", n) for low, high, n in zip(texts, texts[len(lows) :], counts)]


def amount(summary: dict[str, Any], count: int) -> str:
    """Of a bin of its histogram."""
    return f"{count:,}" if summary["histogram"]["exact"] else f"about {count:,}"


def field_rows(field: dict[str, Any], most: int | None) -> list[list[str]]:
    """Cells under `HEADINGS`: a row for the field, then one for each of its first dimensions, or for all."""
    head = [field["type"], f"{field['count']:,}", f"{field['null_count']:,}"]
    if "mean" not in field:
        return [head + [""] * (len(HEADINGS) - len(head))]
    columns = [np.array(field[name], object) for name in ("nan_count", *_MEASURES)]

    def cells(place: tuple[int, ...]) -> list[str]:
        return [number(columns[0][place]), *_measures(_MEASURES, [column[place] for column in columns[1:]])]

    if not columns[0].ndim:
        return [head + cells(())]
    rows = [[*head, number(int(columns[0].sum())), *[""] * len(_MEASURES)]]
    names = field.get("dimensions", ())
    most = columns[0].size if most is None else most if columns[0].ndim == 1 else min(most, 4)
    for place in itertools.islice(np.ndindex(columns[0].shape), most):
        label = names[place[0]] if (len(names),) == columns[0].shape else list(place)
        rows.append([f"  {label}", "", "", *cells(place)])
    if columns[0].size > most:
        rows.append([f"  {columns[0].size - most:,} more", *[""] * (len(HEADINGS) - 1)])
    return rows


def group_rows(statistics: dict[str, Any]) -> list[list[str]]:
    """A name and the cells under `GROUP_HEADINGS`, for each source and split, where there are several."""
    return [
        [
            name,
            f"{own['episodes']:,}",
            f"{own['steps']:,}",
            number(own["return"]["mean"]),
            number(own["length"]["mean"]),
        ]
        for groups in (statistics["splits"], statistics["sources"])
        for name, own in (groups.items() if len(groups) > 1 else ())
    ]


def metadata_rows(statistics: dict[str, Any]) -> list[list[str]]:
    """A name and the cells under `METADATA_HEADINGS`."""
    return [
        [name, f"{own['finite_count']:,}", *_measures(_SPREAD, [own[key] for key in _SPREAD])]
        for name, own in statistics["metadata"].items()
    ]


def score_rows(statistics: dict[str, Any]) -> list[list[str]]:
    """A name and the cells under `SCORE_HEADINGS`, for each score that any episode has."""
    return [
        [
            name,
            f"{own['count']:,}",
            *(number(own[key]) for key in ("min", "median", "max")),
            "-" if own["length_correlation"] is None else f"{own['length_correlation']:+.2f}",
        ]
        for name, own in statistics["scores"].items()
        if own["count"]
    ]


def score_remarks(statistics: dict[str, Any], most: int) -> list[str]:
    """The worst episodes by each score that tells any apart, and why some have no value."""
    found, lacking = [], dict[tuple[int, str], list[str]]()
    for name, own in statistics["scores"].items():
        if own["min"] != own["max"]:
            worst = ", ".join(f"{entry['id']} ({number(entry['value'])})" for entry in own["worst"][:most])
            found.append(f"Worst {name} ({own['unit']}): {worst}")
        for reason, count in list(own["reasons"].items())[:most]:
            lacking.setdefault((count, reason), []).append(name)
    return found + [
        f"No {', '.join(names)} for {counted(count, 'episode')}: {reason}."
        for (count, reason), names in lacking.items()
    ]


def counted_values(values: dict[str, Any], most: int) -> str:
    listed = list(values["counts"].items())
    others = values["others"] + sum(count for _, count in listed[most:])
    return ", ".join(
        [
            *(f"{value.strip() or '(empty)'} ({count:,})" for value, count in listed[:most]),
            *[f"others ({others:,})"] * bool(others),
        ]
    )


def timing(statistics: dict[str, Any]) -> list[str]:
    """A line for each source and camera, and under it the flag that corrects its lag."""
    lines, cameras = [], statistics.get("timing", [])
    has_several_sources = len(statistics["sources"]) > 1
    for own in cameras:
        line = own["camera"] + f" of {own['source']}" * has_several_sources
        if own["lag"] is None:
            line += f": no lag is given, as {own['reason']}."
        else:
            low, high = (round(1000 * own[end]) for end in ("low", "high"))
            line += f": {lag_in_words(own['lag'])} the joints (95% interval {low:,} to {high:,} ms)."
        if own["true_fps"]:
            line += f" {own['repeated_frames']:.0%} of its frames repeat, "
            line += f"so its true rate is {own['true_fps']:g} Hz, not {own['fps']:g}."
        lines.append(line)
        if own["correction"]:
            scope = ", convert that source alone" * has_several_sources or ", convert"
            lines.append(f"  To correct it{scope} with --set {shlex.quote(own['correction'])}")
    return lines


def remarks(statistics: dict[str, Any]) -> list[str]:
    """What goes with the suspects."""
    found = [] if statistics["suspects"] else ["No episode is a suspect."]
    found += [f"Not counted, as it holds for every episode: {KINDS[kind]}." for kind in statistics["shared_traits"]]
    if (leaks := statistics.get("copies_across_splits")) and leaks["count"]:
        pairs = (
            f"{own['ids'][0]} in {own['splits'][0]} repeats {own['ids'][1]} in {own['splits'][1]}"
            for own in leaks["pairs"][:3]
        )
        found.append(f"Copies in different splits ({leaks['count']:,}): {'; '.join(pairs)}.")
    if statistics["compared_episodes"] < statistics["episodes"]:
        found.append(
            f"Scores, duplicates, stillness and outliers are from a sample of {statistics['compared_episodes']:,} "
            "episodes."
        )
    if statistics["splits"].keys() - set(summarised := statistics["summarised_splits"]):
        found.append(
            f"Fields are summarised over {' and '.join(summarised)} alone. Counts and suspects cover every split."
        )
    constant = [
        name if own == ["[]"] else f"{name} {', '.join(own[:8])}{' and more' * (len(own) > 8)}"
        for name, own in statistics["constant_dimensions"].items()
    ]
    return found + [f"Constant: {'; '.join(constant[:12])}{'; and more' * (len(constant) > 12)}."] * bool(constant)
