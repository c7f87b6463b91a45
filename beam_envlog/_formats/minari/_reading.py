"""Reads the episodes of a Minari dataset, ours or someone else's."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._abilities import (
    KeepsState,
    Lister,
    Listing,
    Locator,
    NumbersEpisodes,
    RandomAccess,
    largest_episode_bytes,
    plain_lister,
)
from beam_envlog._formats._segment import WITH_THE_STEPS, ReadOptions
from beam_envlog._formats._shared import _hdf5, _hdf5_metadata, _hdf5_rows, _names, _transitions
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._hdf5_metadata import Allowance
from beam_envlog._formats._shared._hdf5_pictures import PictureFormat
from beam_envlog._formats.minari import _mapping
from beam_envlog._formats.minari._mapping import GROUPS, INFOS, POSITION
from beam_envlog._formats.parquet._sidecar import Sidecar
from beam_envlog._model import _columns, _facts, _images, _rows, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._json_text import JsonText
from beam_envlog._model._legend import FLAGS
from beam_envlog._system import _files
from beam_envlog.errors import _MalformedError

_FIELDS = {stored: name for name, stored in GROUPS.items()} | {INFOS: "custom_data"}
_IMPLIED = frozenset(["id", "total_steps", *(f"rewards_{name}" for name in ("sum", "mean", "std", "min", "max"))])
_MADE = (*FLAGS, "discount", "observation")
_TRUNCATIONS = ("truncations",)
_ENDS = (("terminations",), _TRUNCATIONS)
_EAGER_BYTES = 32 << 10  # A smaller episode takes longer to find again than to read.


class _Room(NamedTuple):
    """Holds the episodes of one block to the limits."""

    fields: _hdf5.FieldReader
    allowance: Allowance


@dataclass(frozen=True, eq=False, kw_only=True)
class EpisodeGroups(NumbersEpisodes, KeepsState, RandomAccess):
    source: str
    numbers: Sequence[int]
    jpegs: dict[Names, tuple[int, ...]]  # These fields are stored as files, and have these shapes.
    short: frozenset[Names]  # These infos have a row for each action, and none for the reset.
    steps: _types.Type | None = None  # This and the sidecar are known if we wrote it.
    sidecar: Sidecar | None = None

    def episode_id(self, number: int) -> str:
        return f"{_files.basename(self.source)}/{self.numbers[number]}"

    def stored_ids(self) -> list[str] | None:
        return self.sidecar.ids(self.numbers[0], self.num_episodes) if self.sidecar else None

    def numbers_in_source(self, numbers: Array) -> Array:
        return np.array([self.numbers[number] for number in numbers.tolist()], np.int64)

    @contextlib.contextmanager
    def _groups(self, start: int, stop: int) -> Iterator[Iterator[Any]]:
        with _hdf5.opened(self.stamps[0]) as root:
            yield (group_of(root, number) for number in self.numbers[start:stop])

    def lister(self, options: ReadOptions, cached: bool) -> Lister:
        if not self.sidecar and largest_episode_bytes(self) < _EAGER_BYTES:
            return functools.partial(self._decode_at_once, options)
        return plain_lister(self, options)

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        if self.sidecar:
            facts = self.sidecar.facts(self.numbers[start], self.numbers[stop - 1] + 1)
            return facts | {"num_steps": np.where(facts["num_steps"] > 1, facts["num_steps"], 0)}
        with self._groups(start, stop) as groups:
            return {"num_steps": [_length(terminations_of(group)) for group in groups], "metadata": WITH_THE_STEPS}

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        room = _Room(_hdf5.FieldReader(), Allowance(self.stamps[0]))
        with self._groups(start, stop) as groups:
            return self._block([self._decode(group, terminations_of(group), options, room) for group in groups])

    def _decode_at_once(self, options: ReadOptions, start: int, stop: int) -> Listing:
        lengths, decoded, room = [], list[Any](), _Room(_hdf5.FieldReader(), Allowance(self.stamps[0]))
        with self._groups(start, stop) as groups:
            for group in groups:
                lengths.append(_length(terminations := terminations_of(group)))
                decoded.append(self._decode(group, terminations, options, room) if lengths[-1] else None)
        facts = {"num_steps": lengths, "metadata": WITH_THE_STEPS}
        return Listing(facts, lambda low, high: self._block(decoded[low - start : high - start]))

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> _tree.Tree:
        with self._groups(number, number + 1) as (group,):
            terminations, room = terminations_of(group), _Room(_hdf5.FieldReader(), Allowance(self.stamps[0]))
            columns, ending, _ = self._decode(group, terminations, options, room, slice(start, stop))
        return columns | _transitions.flags_of_rows(start, stop, _length(terminations), ending == "terminated")

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        with _hdf5.opened(self.stamps[0]) as root:
            return [self._locators(root, self.numbers[number], names) for number in numbers]

    def _locators(self, root: Any, number: int, wanted: tuple[str, ...]) -> dict[str, Locator]:
        """Only observations have them, as those never have gaps, and have a value in the closing row."""
        group, found = group_of(root, number), dict[str, Locator]()
        rows = _length(terminations_of(group))
        paths = {field.names: field.path for field in _mapping.stored_fields(self.steps)} if self.steps else {}
        for names, dataset in _hdf5.datasets(group).items():
            name = _tree.name_of(paths.get(names) or path_of(names))
            is_plain = names in self.jpegs or _hdf5.holds_numbers(dataset)
            if name in wanted and names[0] == GROUPS["observation"] and is_plain and _hdf5.num_rows(dataset) == rows:
                place = (f"episode_{number}", *names)
                picture = PictureFormat(self.jpegs[names]) if names in self.jpegs else None
                found[name] = _hdf5_rows.RowLocator(self.stamps[0], place, rows, picture=picture)
        return found

    def _decode(
        self, group: Any, terminations: Any, options: ReadOptions, room: _Room, only: slice | None = None
    ) -> tuple[dict[Any, Any], str, Any]:
        """The columns of all rows or of `only` some, the ending and the metadata."""
        stored = _hdf5.datasets_among(nodes := _hdf5.nodes(group, room.allowance.spend))
        truncations, rows = _truncations(stored.get(_TRUNCATIONS)), _length(terminations)
        ending = "terminated" if terminations[-1] else "truncated" if truncations[-1] else "unfinished"
        if ending == "unfinished":
            _check_whole(group, rows - 1)
        discount = _columns.extended(_transitions.discounts(terminations))
        discount = discount if only is None else discount[only]
        counts = {names: _hdf5.num_rows(node) for names, node in stored.items() if names not in _ENDS}

        def span_of(names: Names) -> slice | None:
            count = rows - _goes_with_action(names, self.short if not self.steps else None, counts[names], rows)
            if counts[names] != count:
                raise _MalformedError(f"{'/'.join(names)} of an episode does not go with its {rows - 1} actions")
            # At least one stored row is read, as the filler takes its type from it.
            return only and slice(min(only.start, count - 1), min(only.stop, count))

        def read(wanted: Iterable[Names]) -> dict[Names, Any]:
            columns = room.fields.read({names: stored[names] for names in wanted}, span_of)
            for names, values in columns.items():
                if names in self.jpegs:
                    values = _columns.object_array(
                        [_images.wrap(row.tobytes(), self.jpegs[names], "uint8") for row in values]
                    )
                values, span = values if counts[names] == rows else _columns.extended(values), only and span_of(names)
                columns[names] = values[only.start - span.start : only.stop - span.start] if only and span else values
            return columns

        if self.steps:
            return _as_written(self.steps, options, read, stored, discount), ending, None
        fields = _fields_among(counts, self.short, rows)
        called = _names.field_names([names[0] for names in fields], _FIELDS, _MADE)
        paths = {names: (called[names[0]], *path_of(names)[1:]) for names in fields}
        columns = read(names for names, path in paths.items() if options.enters(path))
        arrays = {names: stored[names] for names in counts if names not in paths}
        if truncations[:-1].any():  # The ending cannot say this.
            arrays[_TRUNCATIONS] = stored[_TRUNCATIONS]
        tree = _tree.nested({paths[names]: column for names, column in columns.items()})
        return tree | {"discount": discount}, ending, _metadata(group, nodes, arrays, room.allowance)

    def _block(self, episodes: list[tuple[dict[Any, Any], str, Any]]) -> Block:
        trees, endings, metadata = map(list, zip(*episodes))
        lengths = np.array([len(next(_tree.leaves(tree))[1]) for tree in trees])
        facts = _facts.as_facts(
            len(trees), {"num_steps": lengths, "ending": endings, "metadata": metadata, "has_filler": True}
        )
        is_terminated = np.array(endings) == "terminated"
        if len(set(map(_columns.signature, trees))) == 1 and not any(
            c.dtype == object for _, c in _tree.leaves(trees[0])
        ):
            flags = _rows.new_flags(np.cumsum([0, *lengths]), is_terminated)
            block = Block(facts, _columns.as_columns(_columns.concatenate(trees) | flags), self.legend)
        else:
            own = (_rows.new_flags(np.array([0, size]), is_terminated[[slot]]) for slot, size in enumerate(lengths))
            block = Block.of_trees(facts, [_columns.as_columns(a | b) for a, b in zip(trees, own)], self.legend)
        return block.replace(total_reward=_facts.total_rewards(block.row_rewards(), block.bounds, facts["has_filler"]))


def _goes_with_action(names: Names, short: frozenset[Names] | None, count: int | None, rows: int) -> bool:
    """Without a list of the `short` infos, any may be one."""
    may_do = names[0] == INFOS if short is None else names in short
    return names[0] in ("actions", "rewards") or (may_do and count == rows - 1)


def _fields_among(counts: Mapping[Names, int | None], short: frozenset[Names], rows: int) -> list[Names]:
    return [
        names
        for names, count in counts.items()
        if names[0] in GROUPS.values() or count == rows - _goes_with_action(names, short, count, rows)
    ]


def _metadata(group: Any, nodes: Mapping[Names, Any], arrays: Mapping[Names, Any], allowance: Allowance) -> Any:
    stated = _hdf5.attributes(group, allowance.spend, _IMPLIED)
    entries = [(tuple(name.split("/")), value) for name, value in stated.items()]
    return _hdf5_metadata.gathered(entries, arrays, nodes, allowance) or None


def metadata_of(group: Any, short: frozenset[Names], allowance: Allowance) -> Any:
    """That of someone else's episode, without its rows."""
    stored = _hdf5.datasets_among(nodes := _hdf5.nodes(group, allowance.spend))
    counts = {names: _hdf5.num_rows(node) for names, node in stored.items() if names not in _ENDS}
    others = counts.keys() - _fields_among(counts, short, (_hdf5.num_rows(stored[_ENDS[0]]) or 0) + 1)
    return _metadata(group, nodes, {names: stored[names] for names in others}, allowance)


def _check_whole(group: Any, count: int) -> None:
    """An episode that has no end, and fewer steps than it says, has lost the others."""
    stated = _hdf5.library().Group(group).attrs.get("total_steps")
    if isinstance(stated, np.integer) and stated > count:
        raise _MalformedError(f"an episode has only {count:,} of its {stated:,} steps. Restore the file")


def _as_written(
    steps: _types.Type, options: ReadOptions, read: Any, stored: Mapping[Names, Any], discount: Array
) -> Any:
    """The fields under the names and in the forms that they had."""
    fields = {field.path: field for field in _mapping.stored_fields(steps) if options.enters(field.path)}
    is_implied = ("discount",) in fields and fields["discount",].names not in stored
    wanted = (field for path, field in fields.items() if not (is_implied and path == ("discount",)))
    columns = read(names for field in wanted for names in (field.names, field.nulls) if names)

    def column(path: _tree.Path, leaf: _types.Leaf) -> Array | None:
        if (field := fields.get(path)) is None:
            return None
        if is_implied and path == ("discount",):
            return discount.astype(leaf.dtype)
        values = columns[field.names]
        if leaf.kind == "json":
            values = _columns.object_array(list(map(JsonText, values)))
        if field.nulls:
            values = _columns.object_array(
                [None if is_null else value for value, is_null in zip(values, columns[field.nulls])]
            )
        return np.asarray(values)

    return _types.build_tree(steps, column)


@functools.lru_cache(maxsize=1024)
def path_of(names: Names) -> _tree.Path:
    keys = (
        int(name[len(POSITION) :]) if re.fullmatch(rf"{POSITION}(0|[1-9][0-9]{{0,8}})", name) else name
        for name in names[1:]
    )
    return (_FIELDS.get(names[0], names[0]), *keys)


def group_of(root: Any, number: int) -> Any:
    if not _hdf5.is_group(group := _hdf5.child(root, f"episode_{number}")):
        raise _MalformedError(f"episode_{number} is missing")
    return group


def terminations_of(group: Any) -> Any:
    stored = _hdf5.child(group, "terminations")
    if stored is not None and _hdf5.num_rows(stored):
        return _hdf5.read(stored)
    if (rewards := _hdf5.child(group, "rewards")) is not None and _hdf5.num_rows(rewards):
        raise _MalformedError("an episode has rewards, and lacks its terminations")
    return np.zeros(0, bool)


def _length(terminations: Array) -> int:
    """With the closing row. An episode without actions has no steps."""
    return len(terminations) and len(terminations) + 1


def _truncations(stored: Any) -> Any:
    if stored is None or not _hdf5.num_rows(stored):
        raise _MalformedError("an episode lacks its truncations")
    return _hdf5.read(stored)
