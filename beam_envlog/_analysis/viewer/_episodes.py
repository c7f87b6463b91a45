"""One episode as the page shows it: its row in the table, and its cameras, curves and texts, within a budget."""

import base64
import json
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._analysis.statistics._display import Display
from beam_envlog._analysis.viewer import _pictures, _texts
from beam_envlog._lists._label_files import NOTE
from beam_envlog._model import _columns, _images, _roles, _rows, _tasks, _times, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._json_text import plain
from beam_envlog._model._legend import FLAGS

MOST_LINES = 256
_LEAST_BUCKETS = 2
_MOST_PREVIEWED_CAMERAS = 6
_LEAST_FIELD_BYTES = 200
_MOST_NAMED = 40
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


def curves(
    column: Array, steps: Array, budget: int, wanted_steps: list[int], wanted_dimensions: Iterable[int] = ()
) -> dict[str, Any]:
    """`steps` has the step of each row. Of too many rows it keeps each bucket's extremes, and the `wanted_steps`."""
    width = column[0].size
    dimensions = sorted({*range(min(width, MOST_LINES)), *(own for own in wanted_dimensions if own < width)})
    lines, type_ = column.reshape(len(column), -1)[:, dimensions].T, _exact_type(column.dtype)
    room = 3 * budget // 4 // len(lines)  # Each line may take this many bytes.
    found: dict[str, Any] = {"type": type_, "dimensions": dimensions, "width": width, "isThinned": False}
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
    texts = [_texts.task_of(own) if len(own) else "" for own in by_episode]
    returns = plain(block.values("total_reward"), strict=True)
    notes = [own.get(NOTE) if isinstance(own, dict) else None for own in block.values("metadata")]
    columns = {"return": returns, "ending": block.values("ending"), "task": texts}
    return listed_columns(block) | columns | {"oldNote": ["" if own is None else str(own) for own in notes]}


def details(
    block: Block,
    budget: int,
    has_previews: bool,
    evidence: Sequence[Mapping[str, Any]] = (),
    cameras: Mapping[str, Display] | None = None,
) -> dict[str, Any]:
    """Where not all of it fits, what the `evidence` points at is among what is kept."""
    cameras = _pictures.cameras_of(block) if cameras is None else cameras
    found: dict[str, Any] = {"fps": block.legend.fps, "hasFiller": bool(len(block.filler_rows))}
    if (metadata := block.values("metadata")[0]) is not None:
        text = json.dumps(plain(_brief(metadata), strict=True), indent=1, ensure_ascii=False)
        found["metadata"] = _texts.shortened(text, budget // 16)
    found["texts"] = _texts.by_step(block, budget // 16)
    share = (budget - len(json.dumps(found))) // (3 if cameras and has_previews else 1)
    found["fields"] = list(_fields(block, cameras, share, evidence))
    shown = list(cameras)[:_MOST_PREVIEWED_CAMERAS] if has_previews else list(cameras)
    share, steps = (budget - len(json.dumps(found))) // max(len(shown), 1), _steps_of(evidence)
    found["cameras"] = [
        _pictures.described(cameras[name]) | (_pictures.previews(cameras[name], share, steps) if has_previews else {})
        for name in shown
    ]
    drawn = {*(own["name"] for own in (*found["fields"], *found["texts"])), *shown, *FLAGS}
    others = [name for name in _tree.column_names(block.columns).values() if name not in drawn]
    rest = [f"{len(others) - _MOST_NAMED:,} more"] if len(others) > _MOST_NAMED else []
    return found | {"notShown": others[:_MOST_NAMED] + rest}


def _steps_of(evidence: Sequence[Mapping[str, Any]]) -> list[int]:
    return [own["step"] for own in evidence if "step" in own]


def _fields(
    block: Block, cameras: Container[str], budget: int, evidence: Sequence[Mapping[str, Any]]
) -> Iterator[dict[str, Any]]:
    names = {path: name for path, name in _tree.column_names(block.columns).items() if name not in cameras}
    numeric = {path: own for path in names if path[0] not in FLAGS and (own := _numbers(block, path)) is not None}
    roles, wanted = _roles.of(block), [own for step in _steps_of(evidence) for own in (step - 1, step)]
    blamed = {own.get("field") for own in evidence}

    def rank(path: _tree.Path) -> tuple[bool, ...]:
        role = roles.get(names[path])
        return role != _roles.ACTION, role != _roles.STATE, path[0] != "reward"

    ranked = sorted(numeric, key=rank)
    plotted = [own for n, own in enumerate(ranked) if n <= budget // _LEAST_FIELD_BYTES or names[own] in blamed]
    numbers = sum(min(numeric[path][0][0].size, MOST_LINES) for path in plotted)
    for path in plotted:
        (column, steps), name = numeric[path], names[path]
        dimensions = block.legend.note(_tree.name_of(path)).dimensions or ()
        share = budget * min(column[0].size, MOST_LINES) // numbers
        pointed = (own["dimension"] for own in evidence if own.get("field") == name and "dimension" in own)
        described = {
            "name": name,
            "role": roles.get(name),
            "names": dimensions if len(dimensions) == column[0].size else None,
        }
        yield described | curves(column, steps, share, wanted, pointed)
        if _roles.is_time(_tree.name_of(path)):  # A gap is far too small to see in the times themselves.
            rows, times = _times.known(column)
            follows = np.diff(steps[rows]) == 1
            intervals = np.diff(times)[follows]
            if len(intervals) and not np.allclose(intervals, intervals[0], rtol=0.01, atol=0):
                yield described | {"isInterval": True} | curves(intervals, steps[rows][1:][follows], share, wanted)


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
