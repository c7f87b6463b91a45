"""One episode as the page shows it: its row in the table, and its cameras, curves and texts, within a budget."""

import base64
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from beam_envlog._analysis.viewer import _pictures
from beam_envlog._model import _columns, _images, _roles, _rows, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._json_text import plain
from beam_envlog._model._legend import FLAGS, METADATA

MOST_LINES = 256
_LEAST_BUCKETS = 2
_MOST_PREVIEWED_CAMERAS = 6
_LEAST_FIELD_BYTES = 200
_LONGEST_TEXT, _LONGEST_TASK, _MOST_TEXTS = 500, 120, 8
_LISTED_FACTS = {"index": "index", "steps": "num_steps", "split": "split", "source": "source"}


def _exact_type(dtype: np.dtype[Any]) -> str:
    """JavaScript has an array for each of these."""
    if dtype.itemsize == 8:
        return f"{dtype.kind}8"
    return "f8" if dtype.kind in "iu" and dtype.itemsize == 4 else "f4"


def _packed(values: Array, type_: str) -> str:
    return base64.b64encode(np.ascontiguousarray(values, f"<{type_}").data).decode()


def _extremes(lines: Array, buckets: int) -> Array:
    """For each line, the rows of each bucket's least and greatest finite value, and of any other value."""
    size = -(-lines.shape[1] // buckets)
    padded = np.pad(lines, ((0, 0), (0, -lines.shape[1] % size)), "edge").reshape(len(lines), -1, size)
    is_finite = np.isfinite(padded)
    if is_finite.all():  # Integers stay as they are, since floats would round large ones.
        places = [padded.argmin(axis=2), padded.argmax(axis=2)]
    else:
        lows, highs = np.where(is_finite, padded, np.inf), np.where(is_finite, padded, -np.inf)
        places = [lows.argmin(axis=2), highs.argmax(axis=2), is_finite.argmin(axis=2)]
    rows = np.sort(np.concatenate([own + size * np.arange(padded.shape[1]) for own in places], axis=1), axis=1)
    return np.asarray(np.minimum(rows, lines.shape[1] - 1))


def curves(column: Array, steps: Array, budget: int, wanted_steps: list[int]) -> dict[str, Any]:
    """`steps` has the step of each row. Of too many rows it keeps each bucket's extremes, and the `wanted_steps`."""
    lines, type_ = column.reshape(len(column), -1)[:, :MOST_LINES].T, _exact_type(column.dtype)
    room = 3 * budget // 4 // len(lines)  # Each line may take this many bytes.
    found: dict[str, Any] = {"type": type_, "lines": len(lines), "width": column[0].size, "isThinned": False}
    buckets = max(_LEAST_BUCKETS, room // (2 * (int(type_[1]) + 4)))
    if len(column) * int(type_[1]) <= room or len(column) <= 2 * buckets:
        is_every_step = steps[-1] == len(steps) - 1
        return found | {"values": _packed(lines, type_), "steps": None if is_every_step else _packed(steps, "i4")}
    wanted = np.flatnonzero(np.isin(steps, [steps[0], steps[-1], *wanted_steps]))
    rows = np.sort(np.hstack([_extremes(lines, buckets), np.tile(wanted, (len(lines), 1))]), axis=1)
    values = np.take_along_axis(lines, rows, axis=1)
    return found | {"values": _packed(values, type_), "steps": _packed(steps[rows], "i4"), "isThinned": True}


def listed_columns(block: Block) -> dict[str, list[Any]]:
    """Those of the table's columns that are known without decoding."""
    return {"name": block.ids} | {key: block.values(fact) for key, fact in _LISTED_FACTS.items()}


def table_columns(block: Block) -> dict[str, list[Any]]:
    """For a block whose episodes share their columns."""
    tasks = _tasks.tasks_of(block)
    by_episode = np.split(tasks.by_row, block.bounds[1:-1]) if any(tasks.places) else [np.zeros(0)] * len(block)
    texts = [" → ".join(filter(None, dict.fromkeys(own)))[:_LONGEST_TASK] for own in by_episode]
    returns = plain(block.values("total_reward"), strict=True)
    return listed_columns(block) | {"return": returns, "ending": block.values("ending"), "task": texts}


def details(block: Block, budget: int, has_previews: bool, wanted_steps: Sequence[int] = ()) -> dict[str, Any]:
    """Where not all of it fits, the `wanted_steps` and those before them are among what is kept."""
    cameras, wanted = _pictures.cameras_of(block), [own for step in wanted_steps for own in (step - 1, step)]
    found: dict[str, Any] = {"fps": block.legend.fps, "hasFiller": bool(len(block.filler_rows))}
    if (metadata := block.values("metadata")[0]) is not None:
        text, room = json.dumps(plain(_brief(metadata), strict=True), indent=1, ensure_ascii=False), budget // 16
        found["metadata"] = text[:room] + "\n(The rest is left out.)" * (len(text) > room)
    found["texts"] = {name: text[: min(_LONGEST_TEXT, budget // 64)] for name, text in _texts(block).items()}
    names = {path: name for path, name in _tree.column_names(block.columns).items() if name not in cameras}
    numeric = {path: own for path in names if path[0] not in FLAGS and (own := _numbers(block, path)) is not None}
    share = (budget - len(json.dumps(found))) // (3 if cameras and has_previews else 1)
    roles = _roles.of(block)

    def rank(path: _tree.Path) -> tuple[bool, ...]:
        role = roles.get(names[path])
        return role != _roles.ACTION, role != _roles.STATE, path[0] != "reward"

    plotted = sorted(numeric, key=rank)[: max(1, share // _LEAST_FIELD_BYTES)]
    numbers = sum(min(numeric[path][0][0].size, MOST_LINES) for path in plotted)
    found["fields"] = []
    for path in plotted:
        (column, steps), dimensions = numeric[path], block.legend.note(_tree.name_of(path)).dimensions or ()
        own_share = share * min(column[0].size, MOST_LINES) // numbers
        described = {"name": names[path], "names": dimensions if len(dimensions) == column[0].size else None}
        found["fields"].append(described | curves(column, steps, own_share, wanted))
    shown = list(cameras)[:_MOST_PREVIEWED_CAMERAS] if has_previews else list(cameras)
    share = (budget - len(json.dumps(found))) // max(len(shown), 1)
    found["cameras"] = [
        {"name": name} | (_pictures.previews(cameras[name], share, list(wanted_steps)) if has_previews else {})
        for name in shown
    ]
    drawn = {*(names[path] for path in plotted), *shown, *found["texts"], *FLAGS}
    return found | {"notShown": [name for name in _tree.column_names(block.columns).values() if name not in drawn][:40]}


def _numbers(block: Block, path: _tree.Path) -> tuple[Array, Array] | None:
    """The rows of a field that have numbers of one shape, and their steps. Filler is none."""
    column = _tree.get(block.columns, path)
    is_real = ~_rows.marks(block.filler_rows, len(column)) | (not block.legend.goes_with_action(path))
    if column.dtype == object:
        is_real &= _columns.is_present(column) if column.ndim == 1 else False
        if not is_real.any() or not isinstance(_images.first_value(column), np.ndarray | np.generic):
            return None
    values = _columns.as_columns(column[is_real]) if column.dtype == object else column[is_real]
    return (values, np.flatnonzero(is_real)) if values.dtype != object and values.size else None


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
    if found.get(_tasks.TASK) == found.get(_tasks.IN_METADATA):
        found.pop(_tasks.IN_METADATA, None)
    return dict(list(found.items())[:_MOST_TEXTS])
