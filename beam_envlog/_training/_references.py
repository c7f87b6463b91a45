"""Puts stand-ins in the place of large fields before the operations, and finds the stored values when they are
drawn.
"""

import dataclasses
import functools
import itertools
import operator
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._abilities import Locator, OpenFiles, declared_cameras, may_grow
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _columns, _facts, _images, _roles, _rows, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._legend import Legend
from beam_envlog._model._picture_layout import layout_of
from beam_envlog._model._stand_ins import Form, Kind, StandIn
from beam_envlog._model._tree import Path, Tree
from beam_envlog._system._cache import Cache
from beam_envlog._system._scratch import PerProcess
from beam_envlog._training._fields import SMALL_ROW_BYTES, first_whole, reading
from beam_envlog._training._store import UNREAD, RowStore
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import DamageError
from beam_envlog.operations._editing._filling import Blank, _FillField
from beam_envlog.operations._operation import Operation, Uses

_LOCATOR_BYTES = 96 << 20
_INDEX, _ROW = operator.attrgetter("index"), operator.attrgetter("row")


class StoredFields:
    """Gives rows of the large fields as they are stored. All workers share the locators that one of them has found."""

    def __init__(self, episodes: EpisodeRange, options: ReadOptions) -> None:
        self.episodes, self._indices = episodes, episodes.indices()
        self._options = dataclasses.replace(options, max_episode_steps=None)
        self._store = RowStore({}, len(self._indices), _LOCATOR_BYTES)
        self._store.open(0)
        self._names: tuple[str, ...] = ()
        self._held: PerProcess[Cache] | None = None
        self._locks: PerProcess[dict[str, threading.Lock]] = PerProcess(dict)
        self._damaged_files: set[str] = set()

    def open(self, names: Iterable[str], held_bytes: int) -> None:
        """For drawing these fields. With `held_bytes`, what has no locator is kept in memory."""
        self._names = tuple(sorted(names))
        self._held = PerProcess(functools.partial(Cache, held_bytes)) if held_bytes else None

    def note(self, indices: Array, locators: Sequence[Mapping[str, Locator]]) -> None:
        self._store.put(self._indices.searchsorted(indices), range(0), {}, locators)

    def locator(self, index: int, name: str) -> Locator | None:
        if self._store.states[slot := int(self._indices.searchsorted(index))] == UNREAD:
            segment, first = self.episodes.part(index, index + 1).spans[0][:2]
            with self._locks.value.setdefault(segment.location, threading.Lock()):
                if self._store.states[slot] == UNREAD and segment.location not in self._damaged_files:
                    try:
                        self._locate(self.episodes.part(first, first + segment.num_episodes).indices())
                    except DamageError:  # Only the samples of the episodes that it touches fail.
                        self._damaged_files.add(segment.location)
                if self._store.states[slot] == UNREAD:
                    self._locate(np.array([index]))
        locator: Locator | None = self._store.extras(slot).get(name)
        return locator

    def _locate(self, indices: Array) -> None:
        self.note(indices, self.episodes.locators(indices, self._names))

    def values(self, index: int, name: str, rows: list[int], files: OpenFiles) -> Sequence[Any]:
        """For rows that are in order and distinct."""
        if self._held and (column := self._held.value.get((index, name))) is not None:
            return list(column[rows])
        if locator := self.locator(index, name):
            return locator.fetch(rows, files)
        if not self._held:
            return list(self.column(index, name, range(rows[0], rows[-1] + 1))[np.array(rows) - rows[0]])
        items = self.episodes.part(index, index + 1).read(reading(self._options, [name]), cached=True)
        (block,) = (item for item in items if isinstance(item, Block))
        column = _column_in(block.columns, name, block.num_rows).copy()
        self._held.value.put((index, name), column, _columns.size_in_bytes(column))
        return list(column[rows])

    def column(self, index: int, name: str, rows: range) -> Array:
        """Without a locator."""
        tree = self.episodes.read_rows(index, rows.start, rows.stop, reading(self._options, [name]))
        return _column_in(tree, name, len(rows))


def _column_in(tree: Tree, name: str, count: int) -> Array:
    path = _tree.find(tree, name)
    return _tree.get(tree, path) if path else np.full(count, None)


class Unread(NamedTuple):
    """A large field that the operations get without its being read."""

    path: Path
    kind: Kind
    is_checked: bool  # Otherwise every episode is taken to have it, as its format says so or nothing depends on it.


class Kinds:
    """Makes one `Kind` for all values that are alike."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Kind] = {}

    def of(self, source: str, name: str, value: Any) -> Kind:
        """The role of floats depends on their values, so each source has its own example of them."""
        is_raw, dtype = isinstance(value, np.ndarray), np.dtype(value.dtype)
        key = name, value.shape, dtype, is_raw, source if is_raw and dtype.kind != "u" else ""
        if key not in self._known:
            self._known[key] = Kind(Form(name, value.shape, dtype.name), value.copy() if is_raw else None)
        return self._known[key]

    def declared(self, name: str, shape: tuple[Any, ...], dtype: str) -> Kind:
        return self._known.setdefault((name, shape, dtype), Kind(Form(name, shape, dtype), is_certain=True))


def _is_large(legend: Legend, path: Path, value: Any) -> bool:
    """Operations compute with vectors, and with anything whose dimensions have a meaning, so those stay as they are."""
    if isinstance(value, EncodedImage):
        return True
    if not isinstance(value, np.ndarray) or value.dtype.hasobject or value.ndim < 2 or value.nbytes <= SMALL_ROW_BYTES:
        return False
    note = legend.note(name := _tree.name_of(path))
    role = _roles.decided(legend, {name: value}).get(name)
    is_plain = not (note.dimensions or note.groups or note.labels or legend.goes_with_action(path))
    return is_plain and role not in (_roles.STATE, _roles.ACTION)


def unread_fields(
    part: EpisodeRange, options: ReadOptions, needed: Sequence[str] | None, kinds: Kinds
) -> dict[str, Unread]:
    """Those of one source, by its first episode. `needed` has the names that matter, or is None if any may."""
    segment, found = part.spans[0].segment, {}
    for path, leaf in declared_cameras(segment).items():
        name = _tree.name_of(path)
        if options.fields is None or _tree.is_within(name, options.fields):
            found[name] = Unread(path, kinds.declared(name, leaf.shape, leaf.dtype.name), False)
    others = dataclasses.replace(options, skip_damaged=True, unused=(*options.unused, *found))
    for run in (run for block in first_whole(part, others) for run in block.runs()):
        for path, name in _tree.column_names(run.columns).items():
            value = _images.first_value(_tree.get(run.columns, path))
            if name not in found and name == _tree.name_of(path) and _is_large(run.legend, path, value):
                # A name that only starts with the field's may be that of the flag which filling adds.
                matters = needed is None or any(_tree.overlaps(name, [own]) or own.startswith(name) for own in needed)
                if not matters or name in part.locators(run.fact("origin")[:1], (name,))[0]:
                    found[name] = Unread(path, kinds.of(segment.source_name, name, value), matters)
    return found


class PutStandIns(Operation):
    """It comes first, for the episodes of one source, and decodes nothing that a later filter leaves out."""

    is_implied = True

    def __init__(self, stored: StoredFields, part: EpisodeRange, unread: Mapping[str, Unread], kinds: Kinds) -> None:
        self._stored, self._part, self._unread, self._kinds = stored, part, unread, kinds
        self._segment = part.spans[0].segment
        self.checked = tuple(name for name, own in unread.items() if own.is_checked)

    @property
    def description(self) -> str:
        return "refer to large fields"

    @property
    def uses(self) -> Uses:
        return Uses(anything=True)

    def apply(self, block: Block) -> Iterator[Block]:
        if may_grow(self._segment):
            starts = np.maximum(block.fact("first_step"), 0)
        else:  # A stored episode may itself be a piece. Those that reading makes of one come in one block.
            starts = block.bounds[:-1] - block.bounds[block.fact("origin").searchsorted(block.fact("origin"))]

        def load(slots: Array) -> Block:
            (own,) = block.filter(_rows.marks(slots, len(block)))
            return self._with_stand_ins(own.load(), starts[slots])

        known = {name: block.fact(name) for name in _facts.DTYPES if block.knows(name)}
        yield Block.lazy(known, block.legend, load, block.range_start)

    def _with_stand_ins(self, block: Block, starts: Array) -> Block:
        places = list(zip(block.values("origin"), map(range, starts.tolist(), (starts + block.lengths).tolist())))
        locators = self._locators(np.unique(block.fact("origin")))

        def unread(name: str, index: int, rows: range) -> Array:
            path, kind, is_checked = self._unread[name]
            if not is_checked or name in locators[index]:
                return kind.column(index, rows)
            return self._replaced(block.legend, path, name, self._stored.column(index, name, rows), [(index, rows)])

        def changed(tree: Tree, own: Sequence[tuple[int, range]]) -> Tree:
            tree, names = _tree.pruned(tree) or {}, _tree.column_names(tree)
            tree = _tree.map_paths(lambda path, old: self._replaced(block.legend, path, names[path], old, own), tree)
            for name, field in self._unread.items():
                parts = [unread(name, *place) for place in own]
                is_alike = len({(part.dtype, part.shape[1:]) for part in parts}) == 1
                column = np.concatenate(parts) if is_alike else _columns.object_array(list(itertools.chain(*parts)))
                tree = _with_field(tree, field.path, column)
            return _columns.as_columns(tree)

        if len(block.trees) == 1:
            columns = changed(block.trees[0], places)
        else:
            columns = [changed(tree, [place]) for tree, place in zip(block.trees, places)]
        return Block(block.facts, columns, block.legend, block.unread_rewards, block.range_start)

    def _locators(self, indices: Array) -> dict[int, Mapping[str, Locator]]:
        """They show which episodes have a field. Unless cameras are still to be located, they are kept for drawing."""
        if not self.checked:
            return {}
        found = self._part.locators(indices, self.checked)
        if not declared_cameras(self._segment):
            self._stored.note(indices, found)
        return dict(zip(indices.tolist(), found))

    def _replaced(
        self, legend: Legend, path: Path, name: str, column: Array, places: Sequence[tuple[int, range]]
    ) -> Array:
        """For a field that had to be read."""
        first = _images.first_value(column)
        if not _is_large(legend, path, first):
            return column
        kind_of = functools.partial(self._kinds.of, self._segment.source_name, name)
        if column.dtype != object:
            return np.concatenate([kind_of(first).column(*place) for place in places])
        rows = ((index, row) for index, own in places for row in own)
        values = [None if value is None else StandIn(kind_of(value), *row) for value, row in zip(column, rows)]
        return _columns.object_array(values)


def _with_field(tree: Tree, path: Path, column: Array) -> Tree:
    """A tuple loses its last members where they are not read."""
    if not path:
        return column
    if isinstance(tree, tuple) or (tree is None and isinstance(path[0], int)):
        items = [*(tree or ()), *[None] * (path[0] + 1 - len(tree or ()))]
        items[path[0]] = _with_field(items[path[0]], path[1:], column)
        return tuple(items)
    return {**(tree or {}), path[0]: _with_field((tree or {}).get(path[0]), path[1:], column)}


class _LargeBlank(Blank):
    def column(self, rows: int) -> Array:
        return np.full(rows, StandIn(_zeros(self.shape, self.dtype, bool(self.encoding)), 0, 0))


@functools.lru_cache(maxsize=64)
def _zeros(shape: tuple[int, ...], dtype: str, is_encoded: bool) -> Kind:
    return Kind(Form("", shape, dtype), None if is_encoded else np.zeros(shape, dtype), is_certain=True)


def with_stand_ins_for_zeros(operation: Operation) -> Operation:
    """Otherwise filling a camera would make a black picture for every row, and resizing would decode each."""
    if not isinstance(operation, _FillField):
        return operation

    def is_large(blank: Blank) -> bool:
        if blank.dtype in ("str", "bytes") or blank.goes_with_action or blank.has_groups or blank.dimensions:
            return False
        legend = _roles.stated(Legend(), {blank.name: blank.role})
        return bool(blank.encoding) or _is_large(legend, (blank.name,), np.zeros(blank.shape, blank.dtype))

    return operation.replace(blanks=tuple(_LargeBlank(*own) if is_large(own) else own for own in operation.blanks))


class References(NamedTuple):
    """One large field of a result, in a few bytes for each row."""

    origins: tuple[tuple[Form, int], ...]  # Each has a form and the index of a source episode.
    numbers: Array  # For each row, this is a place among the origins, or -1 for a value in `others`.
    rows: Array
    others: Array | None

    @classmethod
    def of(cls, column: Array) -> "References":
        if column.dtype != object or column.ndim > 1:
            return cls((), np.full(len(column), -1, np.int32), np.zeros(len(column), np.int32), column)
        places: dict[tuple[Kind, int], int] = {}
        values = column.tolist()
        if type(first := values[0]) is StandIn and first.is_plainly_like(values) and len(set(map(_INDEX, values))) == 1:
            own = np.fromiter(map(_ROW, values), np.int32, len(values))
            return cls(((first.kind.form, first.index),), np.zeros(len(values), np.int32), own, None)
        numbers = [places.setdefault((v.kind, v.index), len(places)) if type(v) is StandIn else -1 for v in values]
        rows = [value.row if type(value) is StandIn else 0 for value in values]
        others = np.where(np.array(numbers) < 0, column, np.array(None)) if -1 in numbers else None
        origins = tuple((kind.form, index) for kind, index in places)
        return cls(origins, np.array(numbers, np.int32), np.array(rows, np.int32), others)


class ResultLocator(Locator):
    """Its rows are those of a result. So the frames that are kept for it are just those that samples can ask for."""

    def __init__(self, references: References, stored: StoredFields) -> None:
        self._references, self._stored = references, stored

    def _by_origin(self, rows: Sequence[int]) -> dict[int, list[tuple[int, int]]]:
        """Each row comes with its stored row."""
        found: dict[int, list[tuple[int, int]]] = {}
        for row in rows:
            found.setdefault(self._references.numbers.item(row), []).append((row, self._references.rows.item(row)))
        return found

    def fetch(self, rows: Sequence[int], files: OpenFiles) -> Sequence[Any]:
        found, others = dict[int, Any](), self._references.others
        for number, pairs in self._by_origin(rows).items():
            if others is not None and number < 0:
                found |= {row: others[row] for row, _ in pairs}
                continue
            (form, index), wanted = self._references.origins[number], sorted({stored for _, stored in pairs})
            if form.name:
                values = [_made(form, value) for value in self._stored.values(index, form.name, wanted, files)]
            else:
                values = [np.zeros(form.shape, form.dtype)] * len(wanted)
            by_row = dict(zip(wanted, values))
            found |= {row: by_row[stored] for row, stored in pairs}
        return [found[row] for row in rows]

    def neighbours(self, rows: Sequence[int]) -> Iterable[int]:
        references = self._references
        for number, pairs in self._by_origin(rows).items():
            form, index = references.origins[number] if number >= 0 else (None, 0)
            locator = self._stored.locator(index, form.name) if form and form.name else None
            if locator and (near := set(locator.neighbours(sorted({stored for _, stored in pairs})))):
                is_close = (references.rows >= min(near)) & (references.rows <= max(near))
                close = np.flatnonzero(is_close & (references.numbers == number)).tolist()
                yield from (row for row in close if references.rows.item(row) in near)


def _made(form: Form, value: Any) -> Any:
    if not form.changes or value is None:
        return value
    layout = layout_of(form.shape)
    return (
        _Changed(form, value)
        if getattr(value, "encoding", "") == VIDEO and layout and layout.is_usual
        else _changed(form, value)
    )


def _changed(form: Form, value: Any) -> Any:
    return functools.reduce(lambda own, change: change(own), form.changes, value)


class _Changed(EncodedImage):
    """A frame of video, which is decoded and changed only if it is used."""

    __slots__ = ("_form", "_value")

    def __init__(self, form: Form, value: Any) -> None:
        super().__init__(b"", form.shape, form.dtype)
        self._form, self._value = form, value

    def pixels(self) -> Array:
        return np.asarray(_images.pixels_of(_changed(self._form, self._value)))
