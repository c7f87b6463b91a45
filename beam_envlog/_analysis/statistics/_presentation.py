"""Statistics as the words and cells that the terminal and the page share."""

import itertools
from typing import Any

import numpy as np

_MEASURES = ("mean", "std", "min", "q01", "q99", "max")
HEADINGS = ("type", "count", "null", "NaN", *_MEASURES)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if (value == round(value) or abs(value) >= 1e4) and abs(value) < 1e12 else f"{value:.4g}"


def headline(statistics: dict[str, Any]) -> str:
    endings = ", ".join(f"{count:,} {ending}" for ending, count in statistics["endings"].items())
    return f"{statistics['episodes']:,} episodes{f' ({endings})' * bool(endings)}, {statistics['steps']:,} steps"


def spread(summary: dict[str, Any]) -> str:
    return ", ".join(f"{name} {number(summary[name])}" for name in ("mean", "std", "min", "median", "max"))


def bins(summary: dict[str, Any]) -> list[tuple[str, int]]:
    edges, counts = summary["histogram"]["edges"], summary["histogram"]["counts"]
    labels = []
    for low, high in itertools.pairwise(edges):
        high -= summary["histogram"]["integers"]
        labels.append(number(low) if low == high else f"{number(low)} to {number(high)}")
    return list(zip(labels, counts))


def field_rows(field: dict[str, Any], most: int) -> list[list[str]]:
    """Cells under `HEADINGS`: a row for the field, then one for each of its first dimensions."""
    head = [field["type"], f"{field['count']:,}", f"{field['null_count']:,}"]
    if "mean" not in field:
        return [head + [""] * (len(HEADINGS) - len(head))]
    columns = [np.array(field[name], object) for name in ("nan_count", *_MEASURES)]
    if not columns[0].ndim:
        return [head + [number(column.item()) for column in columns]]
    rows = [[*head, number(int(columns[0].sum())), *[""] * len(_MEASURES)]]
    for place in itertools.islice(np.ndindex(columns[0].shape), most):
        rows.append([f"  {list(place)}", "", "", *(number(column.item(place)) for column in columns)])
    if columns[0].size > most:
        rows.append([f"  {columns[0].size - most:,} more", *[""] * (len(HEADINGS) - 1)])
    return rows
