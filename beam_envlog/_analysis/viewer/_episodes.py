"""One episode as the page shows it: some of its frames and some points of its curves, within a budget of bytes."""

import base64
import json
import math
from typing import Any

import numpy as np

from beam_envlog._analysis.statistics._thumbnails import displayable
from beam_envlog._model import _images, _rows, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._json_text import plain
from beam_envlog._model._legend import FLAGS, METADATA
from beam_envlog.operations._id_files import Entry

_MOST_CAMERAS, _MOST_FRAMES, _MOST_SIDE, _LEAST_SIDE = 6, 120, 256, 48
_MOST_PLOTS, _MOST_LINES, _MOST_POINTS, _POINT_BYTES = 8, 16, 400, 8
_LONGEST_TEXT, _MOST_TEXTS = 500, 8
_FIRST = {"reward": 0, "action": 1, "observation": 2}


def row(block: Block, suspicions: list[str], entry: Entry) -> dict[str, Any]:
    """For the table. `entry` is what --exclude-ids takes, and `name` tells its pieces apart."""
    facts = {
        key: block.values(name)[0]
        for key, name in (
            ("index", "index"),
            ("id", "id"),
            ("steps", "num_steps"),
            ("return", "total_reward"),
            ("ending", "ending"),
            ("split", "split"),
        )
    }
    task = " → ".join(filter(None, dict.fromkeys(_tasks.tasks_of(block).by_row)))
    facts |= {"entry": list(entry), "source": entry.source}
    return dict(plain(facts | {"name": block.ids[0], "task": task[:120], "suspect": suspicions}, strict=True))


def details(block: Block, budget: int) -> dict[str, Any]:
    columns = _tree.column_names(block.columns)
    leaves = {
        name: _tree.get(block.columns, path) for path, name in columns.items() if path[0] not in (*FLAGS, "discount")
    }
    pictures = {name: c for name, c in leaves.items() if _images.looks_like_picture(name, _images.first_value(c))}
    cameras = list(pictures.items())[:_MOST_CAMERAS]
    numeric = [
        path
        for path, name in columns.items()
        if name in leaves and name not in pictures and leaves[name].dtype != object
    ]
    plotted = sorted(numeric, key=lambda path: _FIRST.get(path[0], len(_FIRST)))[:_MOST_PLOTS]
    metadata = json.dumps(plain(_brief(block.values("metadata")[0]), strict=True), indent=1, ensure_ascii=False)
    found = {"source": block.values("source")[0][-_LONGEST_TEXT:], "metadata": metadata[: min(8000, budget // 16)]}
    found["texts"] = {name: text[: min(_LONGEST_TEXT, budget // 64)] for name, text in _texts(block).items()}
    share = (budget - len(json.dumps(found))) // (3 if cameras else 1)
    found["plots"] = [_plot(block, path, columns[path], share // len(plotted)) for path in plotted]
    share = (budget - len(json.dumps(found))) // max(len(cameras), 1)
    return found | {"cameras": [_camera(name, column, share) for name, column in cameras]}


def _brief(metadata: Any) -> Any:
    def brief(value: Any) -> Any:
        return f"an array of shape {list(value.shape)}" if math.prod(getattr(value, "shape", ())) > 64 else value

    return _tree.map_leaves(brief, metadata)


def _texts(block: Block) -> dict[str, str]:
    """The different values of each field of text or labels, and any instruction in the metadata."""
    found = {}
    fields = [(_tree.name_of(path), column) for path, column in _tree.leaves(block.columns) if column.ndim == 1]
    in_metadata = _tasks.candidates(block.values("metadata")[0], (METADATA,))
    stated = [(name, np.array([value], object)) for name, value in in_metadata if np.ndim(value) == 0]
    for field, column in [*fields, *stated]:
        labels = block.legend.note(field).labels
        if labels or isinstance(_images.first_value(column), str):
            names = (
                labels[v] if isinstance(v, int | np.integer) and 0 <= v < len(labels) else v
                for v in dict.fromkeys(column)
            )
            found[field] = " → ".join(str(name) for name in names if name not in (None, ""))
    return dict(list(found.items())[:_MOST_TEXTS])


def _plot(block: Block, path: _tree.Path, name: str, budget: int) -> dict[str, Any]:
    column = _tree.get(block.columns, path)
    values = column.reshape(len(column), -1)[:, :_MOST_LINES].astype(float)
    if block.legend.goes_with_action(path):
        values = values[~_rows.marks(block.filler_rows, len(values))]
    count = min(len(values), _MOST_POINTS, max(2, budget // (_POINT_BYTES * (values.shape[1] + 1)) - 3))
    rows = np.linspace(0, len(values) - 1, count).round().astype(int)
    if values.size:  # A spike or a NaN must not fall between the points.
        sums = np.nan_to_num(values).clip(-1e300, 1e300).sum(axis=1)
        rows = np.union1d(rows, [sums.argmin(), sums.argmax(), np.isfinite(values).all(axis=1).argmin()])
    names = block.legend.note(_tree.name_of(path)).dimensions or [str(place) for place in range(values.shape[1])]
    lines = [
        [float(f"{value:.4g}") if abs(value) < 1e308 else None for value in line] for line in values[rows].T.tolist()
    ]
    return {
        "name": name,
        "rows": rows.tolist(),
        "lines": lines,
        "names": [own[:40] for own in names[: len(lines)]],
        "width": column[0].size,
    }


def _camera(name: str, column: Array, budget: int) -> dict[str, Any]:
    present = (
        np.flatnonzero([value is not None for value in column]) if column.dtype == object else np.arange(len(column))
    )
    # About a sixth of a byte for each pixel, and at least a dozen frames before they get any larger.
    side = int(np.clip(math.sqrt(6 * max(budget, 0) / min(len(present), 12)), _LEAST_SIDE, _MOST_SIDE))

    def file(row: int) -> str:
        content = _images.encode(displayable(_images.pixels_of(column[row]), side), "jpeg", 70).data
        return base64.b64encode(content).decode()

    count = min(len(present), _MOST_FRAMES, max(1, budget // (len(file(present[len(present) // 2])) + 16)))
    rows = present[np.linspace(0, len(present) - 1, count).round().astype(int)]
    frames = list(map(file, rows))
    while len(frames) > 1 and sum(map(len, frames)) > 1.05 * budget:
        rows, frames = rows[::2], frames[::2]
    return {"name": name, "rows": rows.tolist(), "frames": frames}
