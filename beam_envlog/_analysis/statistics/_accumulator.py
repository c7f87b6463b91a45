"""The statistics of a whole dataset."""

import base64
from collections import Counter
from typing import Any

import numpy as np

from beam_envlog._analysis.statistics._numbers import Numbers, dimensions_of
from beam_envlog._formats._segment import BLOCK_BYTES
from beam_envlog._model import _columns, _images, _tree, _types
from beam_envlog._model._batch import Batch, Gatherer
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._tree import Path
from beam_envlog._model._types import Type
from beam_envlog._system import _meter

_FRAMES_PER_FIELD = 6
_THUMBNAIL_SIDE = 256
_EXACT_EPISODES = 1 << 17


class Accumulator:
    """Call `settle` after the last `add`."""

    def __init__(self) -> None:
        self._gatherer = Gatherer()
        self._filled: tuple[str, ...] = ()
        self._type: Type | None = None
        self._totals: Counter[str] = Counter()  # episodes, rows and filler rows
        self._endings: Counter[str] = Counter()
        self._returns, self._lengths = Numbers((), _EXACT_EPISODES), Numbers((), _EXACT_EPISODES)
        self._present: Counter[Path] = Counter()
        self._numbers: dict[Path, Numbers] = {}
        self._frames: dict[Path, list[tuple[int, int, int, bytes]]] = {}  # lot, episode, step, PNG

    def add(self, episode: Episode) -> None:
        self._filled = episode._provenance.filled
        self._gatherer.add(episode)
        if self._gatherer.nbytes >= BLOCK_BYTES:
            self.settle()

    def settle(self) -> None:
        with _meter.timing("transforms"):
            for batch in self._gatherer.take():
                self._add_batch(batch)

    def _add_batch(self, batch: Batch) -> None:
        columns, filler = batch.columns, np.zeros(batch.bounds[-1], bool)
        filler[(batch.bounds[1:] - 1)[batch.about["padded"]]] = True
        if batch.rows == "windows" and "mask" in columns:
            columns = _tree.map_leaves(lambda column: _unwindowed(column, batch.columns["mask"]), columns)
            filler = columns.get("is_last", ~columns["mask"])
        self._type = _types.union(self._type or batch.type, batch.type)
        self._totals.update(episodes=len(batch), steps=len(filler), filler=int(filler.sum()))
        self._endings.update(batch.about["ending"].tolist())
        self._returns.add(batch.about["total_reward"])
        self._lengths.add(batch.lengths)
        for path, column in _tree.leaves(columns):
            if batch.rows != "windows":
                self._pick_frames(path, column, batch)
            self._add_column(path, column[~filler] if self._is_filled(path) else column)

    def _is_filled(self, path: Path) -> bool:
        return _tree.is_within(_tree.name_of(path), self._filled)

    def _add_column(self, path: Path, column: Array) -> None:
        if column.dtype != object:
            self._present[path] += len(column)
            self._add_numbers(path, column)
            return
        present = [value for value in column if value is not None]
        self._present[path] += len(present)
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
            known = self._numbers.setdefault(path, Numbers(shape))
            if known.shape not in (shape, ()):
                known = self._numbers[path] = known.merged(Numbers(()))
            known.add(values)

    def _pick_frames(self, path: Path, column: Array, batch: Batch) -> None:
        """Keeps the middle frames of the episodes that draw the lowest lots, whichever worker reads them."""
        if column.dtype != object and not _images.looks_like_image(column[0]):
            return
        lots = (batch.about["index"] * 2654435761 % 2**32).tolist()
        frames = self._frames.get(path, [])
        for slot in np.argsort(lots)[:_FRAMES_PER_FIELD].tolist():
            step = int(batch.lengths[slot]) // 2
            value = column[batch.bounds[slot] + step]
            if _images.looks_like_image(value) and (len(frames) < _FRAMES_PER_FIELD or lots[slot] < frames[-1][0]):
                frame = lots[slot], int(batch.about["index"][slot]), step, _thumbnail(value)
                frames = self._frames[path] = sorted([*frames, frame])[:_FRAMES_PER_FIELD]

    def merge(self, other: "Accumulator") -> None:
        if other._type is None:
            return
        self._type, self._filled = _types.union(self._type or other._type, other._type), other._filled
        self._totals.update(other._totals)
        self._endings.update(other._endings)
        self._present.update(other._present)
        self._returns, self._lengths = self._returns.merged(other._returns), self._lengths.merged(other._lengths)
        for path, numbers in other._numbers.items():
            self._numbers[path] = self._numbers.get(path, Numbers(numbers.shape)).merged(numbers)
        for path, frames in other._frames.items():
            self._frames[path] = sorted(self._frames.get(path, []) + frames)[:_FRAMES_PER_FIELD]

    def result(self) -> dict[str, Any]:
        leaves = list(_types.leaf_types(self._type or _types.NONE))
        fields, frames = {}, {}
        for name, (path, leaf) in zip(_tree.unique_names(_tree.name_of(path) for path, _ in leaves), leaves):
            due = self._totals["steps"] - self._totals["filler"] * self._is_filled(path)
            count = self._present[path] or max(
                (n for p, n in self._present.items() if p[: len(path)] == path), default=0
            )
            fields[name] = {"type": leaf.label, "count": count, "null_count": due - count}
            if path in self._numbers and leaf.kind != "json":
                fields[name] |= self._numbers[path].result()
            if path in self._frames:
                frames[name] = [
                    {"episode": episode, "step": step, "png": base64.b64encode(png).decode()}
                    for _, episode, step, png in sorted(self._frames[path], key=lambda frame: frame[1])
                ]
        return {
            "episodes": self._totals["episodes"],
            "steps": self._totals["steps"],
            "endings": dict(sorted(self._endings.items())),
            "return": self._returns.result(),
            "length": self._lengths.result(),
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
