"""The statistics of a whole dataset."""

import base64
import copy
import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from beam_envlog._analysis.statistics import _symptoms
from beam_envlog._analysis.statistics._display import Display
from beam_envlog._analysis.statistics._groups import Groups, Values
from beam_envlog._analysis.statistics._register import Register
from beam_envlog._model import _columns, _images, _naming, _roles, _rows, _splits, _tree, _types
from beam_envlog._model._block import Block, all_groups
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._legend import FLAGS, Legend
from beam_envlog._model._numbers import Numbers, dimensions_of
from beam_envlog._model._picture_layout import PictureField
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Path
from beam_envlog._model._types import Type
from beam_envlog._system import _meter
from beam_envlog.errors import UsageError
from beam_envlog.operations._scores import _prints, _scoring
from beam_envlog.operations._scores._prints import Prints
from beam_envlog.operations._scores._score import Seen

_FRAMES_PER_FIELD = 6
_THUMBNAIL_SIDE = 256
_EXACT_EPISODES = 1 << 17
_TRANSPOSED_VALUES = 1 << 22
_TRAINED = {None, "", DEFAULT_SPLIT}
_counting = functools.partial(Numbers, counts_values=True)


class Accumulator:
    def __init__(self) -> None:
        self.legend: Legend | None = None
        self.type: Type | None = None
        self.totals: Counter[str] = Counter()  # It counts episodes, rows and filler rows.
        self.endings: Counter[str] = Counter()
        self.returns, self.lengths = _counting((), _EXACT_EPISODES), _counting((), _EXACT_EPISODES)
        self.present: Counter[Path] = Counter()
        self.trained: dict[Path, Numbers] = {}  # These are of `train`, and `held_out` of all other splits.
        self.held_out: dict[Path, Numbers] = {}
        self.splits: set[str] = set()
        # Each frame is its lot, its episode, its step and its PNG.
        self.frames: dict[Path, list[tuple[int, int, int, bytes]]] = {}
        self.register, self.values = Register(), Values()
        self.groups = {"sources": Groups("source"), "splits": Groups("split")}

    def add(self, block: Block) -> None:
        block.load()
        with _meter.timing("transforms"):
            for group in _scoring.groups_of(block):
                splits = set(group.values("split"))
                self.splits.update(split or DEFAULT_SPLIT for split in splits)
                if splits <= _TRAINED:
                    self._add_group(group, self.trained)
                    continue
                is_trained = np.array([split in _TRAINED for split in group.values("split")])
                for kept, numbers in ((is_trained, self.trained), (~is_trained, self.held_out)):
                    for part in all_groups(group.filter(kept)):
                        self._add_group(part, numbers)

    def _add_group(self, block: Block, numbers: dict[Path, Numbers]) -> None:
        if self.legend and not block.legend.is_aligned_with(
            known := self.legend.union(block.legend.replace(rows=self.legend.rows))
        ):
            block = _naming.aligned(block, known)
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
        prints: dict[Path, Prints] = {}
        pictures = _roles.pictures(legend.replace(rows="rlds"), columns)  # The columns hold no windows any more.
        for path, column in _tree.leaves(columns):
            name, own = _tree.name_of(path), column[~filler] if legend.goes_with_action(path) else column
            picture = pictures.get(path)
            if picture and legend.rows != "windows":
                self._pick_frames(path, picture, column, block)
            if picture and legend.rows != "windows" and own is column and _prints.may_freeze(picture, column):
                prints[path] = self._add_camera(numbers, path, picture, column, block.bounds[:-1])
            else:
                self._add_column(numbers, path, picture, own)
                self.values.add_column(name, own, legend.note(name).labels)
        self.register.add(Seen(block, {_prints.of_cameras: prints}), _symptoms.examine(block, prints))
        self.values.add_metadata(block)
        for groups in self.groups.values():
            groups.add(block)

    def _add_camera(
        self, numbers: dict[Path, Numbers], path: Path, picture: PictureField, column: Array, starts: Array
    ) -> Prints:
        """Files are decoded once, and one at a time."""

        def add_counts(counts: Array) -> None:
            (own := _counting((3,))).add_counts(counts)
            numbers[path] = numbers.get(path, _counting((3,))).merged(own)

        self.present[path] += len(column)
        layout, add_pixels = picture.layout(column[0]), functools.partial(_add_numbers, numbers, path, picture)
        assert layout
        return _prints.look_at(column, layout, starts, add_pixels, add_counts)

    def _merge_meaning(self, type_: Type, legend: Legend) -> None:
        schema = Schema(type_, _types.NONE, legend)
        if self.type and self.legend:
            schema = Schema(self.type, _types.NONE, self.legend).union(
                schema._replace(legend=legend.replace(rows=self.legend.rows))
            )
        self.type, self.legend = schema.steps, schema.legend

    def _add_column(
        self, numbers: dict[Path, Numbers], path: Path, picture: PictureField | None, column: Array
    ) -> None:
        if column.dtype != object:
            self.present[path] += len(column)
            _add_numbers(numbers, path, picture, column)
            return
        present = [value for value in column if value is not None]
        self.present[path] += len(present)
        by_shape: dict[tuple[int, ...], list[Array]] = {}
        for value in present:
            if isinstance(value, EncodedImage):  # Images are decoded one at a time, as pixels take far more memory.
                _add_numbers(numbers, path, picture, value.pixels()[np.newaxis])
            elif isinstance(value, np.generic | np.ndarray):
                for part in _columns.numbers_in(value) if value.dtype == object else [np.asarray(value)]:
                    by_shape.setdefault(part.shape, []).append(part)
        for parts in by_shape.values():
            _add_numbers(numbers, path, picture, np.stack(parts))

    def _pick_frames(self, path: Path, picture: PictureField, column: Array, block: Block) -> None:
        """Keeps the middle frames of the episodes that draw the lowest lots, whichever worker reads them."""
        lots = (block.fact("index") * 2654435761 % 2**32).tolist()
        frames = self.frames.get(path, [])
        for slot in np.argsort(lots)[:_FRAMES_PER_FIELD].tolist():
            step = int(block.lengths[slot]) // 2
            row = int(block.bounds[slot]) + step
            display = Display(picture, column[row : row + 1 + (column.dtype != object)])  # The next row shows a stack.
            if display.has_picture(0) and (len(frames) < _FRAMES_PER_FIELD or lots[slot] < frames[-1][0]):
                png = _images.encode(display.pixels(0, _THUMBNAIL_SIDE)).data
                frame = lots[slot], int(block.fact("index")[slot]), step, png
                frames = self.frames[path] = sorted([*frames, frame])[:_FRAMES_PER_FIELD]

    def merge(self, other: "Accumulator") -> None:
        if other.type is None or other.legend is None:
            return
        self._merge_meaning(other.type, other.legend)
        self.totals.update(other.totals)
        self.endings.update(other.endings)
        self.present.update(other.present)
        self.register.merge(other.register)
        self.values.merge(other.values)
        for name, groups in self.groups.items():
            groups.absorb(other.groups[name].numbers.items())
        self.returns, self.lengths = self.returns.merged(other.returns), self.lengths.merged(other.lengths)
        self.splits |= other.splits
        _merge_numbers(self.trained, other.trained)
        _merge_numbers(self.held_out, other.held_out)
        for path, frames in other.frames.items():
            self.frames[path] = sorted(self.frames.get(path, []) + frames)[:_FRAMES_PER_FIELD]

    def _summaries(self, splits: list[str]) -> dict[Path, dict[str, Any]]:
        """Of `train` or of all splits. Values that are not finite are faults, and so are counted in every split."""
        if splits != [DEFAULT_SPLIT]:
            both = copy.deepcopy(self.trained)
            _merge_numbers(both, copy.deepcopy(self.held_out))
            return {path: numbers.result() for path, numbers in both.items()}
        found = {}
        for path, numbers in self.trained.items():
            found[path] = numbers.result()
            if (other := self.held_out.get(path)) and other.shape == numbers.shape:
                faults = {"nan_count": numbers.nan + other.nan, "infinite_count": numbers.infinite + other.infinite}
                found[path] |= {key: counts.reshape(numbers.shape).tolist() for key, counts in faults.items()}
        return found

    def result(self, splits_are_named: bool = False, may_scale: bool = False) -> dict[str, Any]:
        """Where it is open which splits are trained on, all are summarised, unless the result `may_scale` data."""
        try:
            splits = _splits.for_training((("", split) for split in self.splits), splits_are_named)
        except UsageError:
            if may_scale:
                raise
            splits = _splits.for_training((("", split) for split in self.splits), is_named=True)
        summaries = self._summaries(splits)
        leaves = list(_types.leaf_types(self.type or _types.NONE))
        fields, frames, legend = {}, {}, self.legend or Legend()
        for name, (path, leaf) in zip(_tree.unique_names(_tree.name_of(path) for path, _ in leaves), leaves):
            due = self.totals["steps"] - (self.totals["filler"] if legend.goes_with_action(path) else 0)
            count = self.present[path] or max((n for p, n in self.present.items() if p[: len(path)] == path), default=0)
            fields[name] = {"type": leaf.label, "count": count, "null_count": due - count}
            if path in summaries and leaf.kind != "json":
                fields[name] |= summaries[path]
            fields[name] |= legend.note(name).shown()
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
            "summarised_splits": splits,
            **self.register.result(),
            "constant_dimensions": {
                name: own
                for name, field in fields.items()
                if name not in (*FLAGS, *frames) and (own := _constant(field))
            },
            "values": self.values.result(),
            "metadata": self.values.of_metadata(),
            **{name: groups.result() for name, groups in self.groups.items()},
            "frames": frames,
        }


def _add_numbers(numbers: dict[Path, Numbers], path: Path, picture: PictureField | None, values: Array) -> None:
    if not values.size:
        return
    shape, layout = dimensions_of(values.shape[1:]), picture.layout(values[0]) if picture else None
    parts: Iterable[Array] = [values]
    if layout and not layout.is_usual and not (layout.has_channels_last and shape):
        # Each part is a copy with its channels last, so only a few rows are taken at a time.
        rows = max(1, _TRANSPOSED_VALUES // values[0].size)
        starts, shape = range(0, len(values), rows), (layout.channels,)
        parts = (np.concatenate(list(map(layout.frames, values[start : start + rows]))) for start in starts)
    known = numbers.setdefault(path, _counting(shape))
    if known.shape not in (shape, ()):
        known = numbers[path] = known.merged(_counting(()))
    for part in parts:
        known.add(part)


def _merge_numbers(numbers: dict[Path, Numbers], others: dict[Path, Numbers]) -> None:
    for path, other in others.items():
        numbers[path] = numbers.get(path, _counting(other.shape)).merged(other)


def _unwindowed(column: Array, mask: Array) -> Array:
    """The rows of all windows, without their padding."""
    if column.ndim > 1:
        return np.asarray(column[mask])
    rows = [value for window, kept in zip(column, mask) if isinstance(window, np.ndarray) for value in window[kept]]
    return _columns.object_array(rows + [None] * (int(mask.sum()) - len(rows)))


def _constant(field: dict[str, Any]) -> list[str]:
    """The names, or else the places, of a field's dimensions that have only one value."""
    if "min" not in field or field["count"] < 2:
        return []
    low, high = np.array(field["min"], float), np.array(field["max"], float)
    names = field.get("dimensions") if low.ndim == 1 and len(field.get("dimensions", ())) == len(low) else None
    return [names[place[0]] if names else str(place.tolist()) for place in np.argwhere(low == high)]
