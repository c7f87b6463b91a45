"""The statistics of a whole dataset."""

import base64
from collections import Counter
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _images, _rows, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._legend import Legend
from beam_envlog._model._numbers import Numbers, dimensions_of
from beam_envlog._model._tree import Path
from beam_envlog._model._types import Type
from beam_envlog._system import _meter

_FRAMES_PER_FIELD = 6
_THUMBNAIL_SIDE = 256
_EXACT_EPISODES = 1 << 17


class Accumulator:
    def __init__(self) -> None:
        self.legend: Legend | None = None
        self.type: Type | None = None
        self.totals: Counter[str] = Counter()  # episodes, rows and filler rows
        self.endings: Counter[str] = Counter()
        self.returns, self.lengths = Numbers((), _EXACT_EPISODES), Numbers((), _EXACT_EPISODES)
        self.present: Counter[Path] = Counter()
        self.numbers: dict[Path, Numbers] = {}
        self.frames: dict[Path, list[tuple[int, int, int, bytes]]] = {}  # lot, episode, step, PNG

    def add(self, block: Block) -> None:
        block.load()
        with _meter.timing("transforms"):
            for group in block.groups():
                self._add_group(group)

    def _add_group(self, block: Block) -> None:
        columns, filler, legend = block.columns, _rows.marks(block.filler_rows, block.num_rows), block.legend
        if legend.rows == "windows" and "mask" in columns:
            mask = columns["mask"]
            ends_in_filler = np.broadcast_to(block.by_row(block.fact("has_filler"))[:, np.newaxis], mask.shape)[mask]
            columns = _tree.map_leaves(lambda column: _unwindowed(column, mask), columns)
            filler = ends_in_filler & columns.get("is_last", False)
        self._merge_meaning(block.type, legend)
        self.totals.update(episodes=len(block), steps=len(filler), filler=int(filler.sum()))
        self.endings.update(block.values("ending"))
        self.returns.add(block.fact("total_reward"))
        self.lengths.add(block.lengths)
        for path, column in _tree.leaves(columns):
            if legend.rows != "windows":
                self._pick_frames(path, column, block)
            self._add_column(path, column[~filler] if legend.is_move(path) else column)

    def _merge_meaning(self, type_: Type, legend: Legend) -> None:
        self.type = _types.union(self.type or type_, type_)
        self.legend = self.legend.union(legend.replace(rows=self.legend.rows)) if self.legend else legend

    def _add_column(self, path: Path, column: Array) -> None:
        if column.dtype != object:
            self.present[path] += len(column)
            self._add_numbers(path, column)
            return
        present = [value for value in column if value is not None]
        self.present[path] += len(present)
        by_shape: dict[tuple[int, ...], list[Array]] = {}
        for value in present:
            if isinstance(value, EncodedImage):  # one at a time, as pixels take far more memory
                self._add_numbers(path, value.pixels()[np.newaxis])
            elif isinstance(value, np.generic | np.ndarray):
                for part in _columns.numbers_in(value) if value.dtype == object else [np.asarray(value)]:
                    by_shape.setdefault(part.shape, []).append(part)
        for parts in by_shape.values():
            self._add_numbers(path, np.stack(parts))

    def _add_numbers(self, path: Path, values: Array) -> None:
        if values.size:
            shape = dimensions_of(values.shape[1:])
            known = self.numbers.setdefault(path, Numbers(shape))
            if known.shape not in (shape, ()):
                known = self.numbers[path] = known.merged(Numbers(()))
            known.add(values)

    def _pick_frames(self, path: Path, column: Array, block: Block) -> None:
        """Keeps the middle frames of the episodes that draw the lowest lots, whichever worker reads them."""
        if column.dtype != object and not _images.looks_like_image(column[0]):
            return
        lots = (block.fact("index") * 2654435761 % 2**32).tolist()
        frames = self.frames.get(path, [])
        for slot in np.argsort(lots)[:_FRAMES_PER_FIELD].tolist():
            step = int(block.lengths[slot]) // 2
            value = column[block.bounds[slot] + step]
            if _images.looks_like_image(value) and (len(frames) < _FRAMES_PER_FIELD or lots[slot] < frames[-1][0]):
                frame = lots[slot], int(block.fact("index")[slot]), step, _thumbnail(value)
                frames = self.frames[path] = sorted([*frames, frame])[:_FRAMES_PER_FIELD]

    def merge(self, other: "Accumulator") -> None:
        if other.type is None or other.legend is None:
            return
        self._merge_meaning(other.type, other.legend)
        self.totals.update(other.totals)
        self.endings.update(other.endings)
        self.present.update(other.present)
        self.returns, self.lengths = self.returns.merged(other.returns), self.lengths.merged(other.lengths)
        for path, numbers in other.numbers.items():
            self.numbers[path] = self.numbers.get(path, Numbers(numbers.shape)).merged(numbers)
        for path, frames in other.frames.items():
            self.frames[path] = sorted(self.frames.get(path, []) + frames)[:_FRAMES_PER_FIELD]

    def result(self) -> dict[str, Any]:
        leaves = list(_types.leaf_types(self.type or _types.NONE))
        fields, frames, legend = {}, {}, self.legend or Legend()
        for name, (path, leaf) in zip(_tree.unique_names(_tree.name_of(path) for path, _ in leaves), leaves):
            due = self.totals["steps"] - (self.totals["filler"] if legend.is_move(path) else 0)
            count = self.present[path] or max((n for p, n in self.present.items() if p[: len(path)] == path), default=0)
            fields[name] = {"type": leaf.label, "count": count, "null_count": due - count}
            if path in self.numbers and leaf.kind != "json":
                fields[name] |= self.numbers[path].result()
            fields[name] |= legend.to_json()["fields"].get(name, {})
            if path in self.frames:
                frames[name] = [
                    {"episode": episode, "step": step, "png": base64.b64encode(png).decode()}
                    for _, episode, step, png in sorted(self.frames[path], key=lambda frame: frame[1])
                ]
        return {
            "episodes": self.totals["episodes"],
            "steps": self.totals["steps"],
            "endings": dict(sorted(self.endings.items())),
            "return": self.returns.result(),
            "length": self.lengths.result(),
            "fields": fields,
            "frames": frames,
        }


def _unwindowed(column: Array, mask: Array) -> Array:
    """The rows of all windows, without their padding."""
    if column.ndim > 1:
        return np.asarray(column[mask])
    rows = [value for window, kept in zip(column, mask) if isinstance(window, np.ndarray) for value in window[kept]]
    return _columns.object_array(rows + [None] * (int(mask.sum()) - len(rows)))


def _thumbnail(value: Any) -> bytes:
    pixels = value.pixels() if isinstance(value, EncodedImage) else value
    step = -(-max(pixels.shape[:2]) // _THUMBNAIL_SIDE)
    pixels = pixels[::step, ::step]
    if pixels.dtype != np.uint8:  # such as depth, which would look black
        pixels = np.nan_to_num(pixels.astype(float), posinf=0, neginf=0)
        pixels = ((pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))).astype(np.uint8)
    return _images.encode(pixels[..., :3] if pixels.ndim == 3 else pixels).data
