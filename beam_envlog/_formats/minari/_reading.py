"""Reads the episodes of a Minari dataset, ours or someone else's."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._locator import Locator
from beam_envlog._formats._segment import WITH_THE_STEPS, Lister, Listing, ReadOptions, Segment
from beam_envlog._formats._shared import _hdf5, _hdf5_rows, _transitions
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._sidecar import Sidecar
from beam_envlog._formats.minari import _layout
from beam_envlog._formats.minari._layout import GROUPS, INFOS, POSITION
from beam_envlog._model import _columns, _facts, _images, _rows, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._json_text import JsonText
from beam_envlog._model._legend import FLAGS
from beam_envlog._system import _files
from beam_envlog.errors import _MalformedError

_FIELDS = {stored: name for name, stored in GROUPS.items()} | {INFOS: "custom_data"}
_IMPLIED = frozenset(["id", "total_steps", *(f"rewards_{name}" for name in ("sum", "mean", "std", "min", "max"))])
_EAGER_BYTES = 32 << 10  # A smaller episode takes longer to find again than to read.


@dataclass(frozen=True, eq=False, kw_only=True)
class Episodes(Segment):
    source: str
    numbers: Sequence[int]
    jpegs: dict[Names, tuple[int, ...]]  # These fields are stored as files, and have these shapes.
    short: frozenset[Names]  # These infos have a row for each action, and none for the reset.
    steps: _types.Type | None = None  # This and the sidecar are known if we wrote it.
    sidecar: Sidecar | None = None

    def episode_id(self, number: int) -> str:
        return f"{_files.basename(self.source)}/{self.numbers[number]}"

    def numbers_in_source(self, numbers: Array) -> Array:
        return np.array([self.numbers[number] for number in numbers.tolist()], np.int64)

    @contextlib.contextmanager
    def _groups(self, start: int, stop: int) -> Iterator[Iterator[Any]]:
        with _hdf5.opened(self.stamps[0]) as root:
            yield (group_of(root, number) for number in self.numbers[start:stop])

    def lister(self, options: ReadOptions, cached: bool) -> Lister:
        if not self.sidecar and self.largest_episode_bytes < _EAGER_BYTES:
            return functools.partial(self._decode_at_once, options)
        return super().lister(options, cached)

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        if self.sidecar:
            facts = self.sidecar.facts(self.numbers[start], self.numbers[stop - 1] + 1)
            return facts | {"num_steps": np.where(facts["num_steps"] > 1, facts["num_steps"], 0)}
        with self._groups(start, stop) as groups:
            return {"num_steps": [_length(terminations_of(group)) for group in groups], "metadata": WITH_THE_STEPS}

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        with self._groups(start, stop) as groups:
            return self._block([self._decode(group, terminations_of(group), options) for group in groups])

    def _decode_at_once(self, options: ReadOptions, start: int, stop: int) -> Listing:
        lengths, decoded = [], list[Any]()
        with self._groups(start, stop) as groups:
            for group in groups:
                lengths.append(_length(terminations := terminations_of(group)))
                decoded.append(self._decode(group, terminations, options) if lengths[-1] else None)
        facts = {"num_steps": lengths, "metadata": WITH_THE_STEPS}
        return Listing(facts, lambda low, high: self._block(decoded[low - start : high - start]))

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> _tree.Tree:
        with self._groups(number, number + 1) as (group,):
            terminations = terminations_of(group)
            columns, ending, _ = self._decode(group, terminations, options, slice(start, stop))
        return columns | _transitions.flags_of_rows(start, stop, _length(terminations), ending == "terminated")

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        with _hdf5.opened(self.stamps[0]) as root:
            return [self._locators(root, self.numbers[number], names) for number in numbers]

    def _locators(self, root: Any, number: int, wanted: tuple[str, ...]) -> dict[str, Locator]:
        """Only observations have them, as those never have gaps, and have a value in the closing row."""
        group, found = group_of(root, number), dict[str, Locator]()
        rows = _length(terminations_of(group))
        paths = {field.names: field.path for field in _layout.stored_fields(self.steps)} if self.steps else {}
        for names, dataset in _hdf5.datasets(group).items():
            name = _tree.name_of(paths.get(names) or path_of(names))
            is_plain = names in self.jpegs or _hdf5_rows.holds_numbers(dataset)
            if name in wanted and names[0] == GROUPS["observation"] and is_plain and _hdf5.num_rows(dataset) == rows:
                place = (f"episode_{number}", *names)
                found[name] = _hdf5_rows.RowLocator(self.stamps[0], place, rows, jpeg_shape=self.jpegs.get(names))
        return found

    def _decode(
        self, group: Any, terminations: Any, options: ReadOptions, only: slice | None = None
    ) -> tuple[dict[Any, Any], str, Any]:
        """The columns of all rows or of `only` some, the ending and the metadata."""
        stored = _hdf5.datasets_among(nodes := _hdf5.nodes(group))
        truncations, _ = stored.pop(("truncations",), None), stored.pop(("terminations",))
        ending = "terminated" if terminations[-1] else "truncated" if _is_set_last(truncations) else "unfinished"
        discount, rows = _columns.extended(_transitions.discounts(terminations)), _length(terminations)
        discount = discount if only is None else discount[only]

        def goes_with_action(names: Names) -> bool:
            may_do = names[0] == INFOS if self.steps else names in self.short
            return names[0] in ("actions", "rewards") or (may_do and _hdf5.num_rows(stored[names]) == rows - 1)

        def read(names: Names) -> Any:
            count = rows - goes_with_action(names)
            if _hdf5.num_rows(stored[names]) != count:
                raise _MalformedError(f"{'/'.join(names)} of an episode does not go with its {rows - 1} actions")
            # At least one stored row is read, as the filler takes its type from it.
            span = only and slice(min(only.start, count - 1), min(only.stop, count))
            values = _hdf5.read(stored[names], span)
            if names in self.jpegs:
                values = _columns.object_array(
                    [_images.wrap(row.tobytes(), self.jpegs[names], "uint8") for row in values]
                )
            values = _columns.extended(values) if count < rows else values
            return values[only.start - span.start : only.stop - span.start] if only and span else values

        if self.steps:
            return _as_written(self.steps, options, read, stored, discount), ending, None
        is_field = {
            names: names[0] in GROUPS.values() or _hdf5.num_rows(node) == rows - goes_with_action(names)
            for names, node in stored.items()
        }
        columns = {
            path_of(names): read(names) for names in stored if is_field[names] and options.enters(path_of(names))
        }
        metadata = {tuple(name.split("/")): value for name, value in _hdf5.attributes(group, _IMPLIED).items()}
        metadata |= {names: _hdf5.read(node) for names, node in stored.items() if not is_field[names]}
        metadata |= _hdf5.inner_attributes(nodes)
        return _tree.nested(columns) | {"discount": discount}, ending, _tree.nested(metadata) or None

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


def _as_written(
    steps: _types.Type, options: ReadOptions, read: Any, stored: Mapping[Names, Any], discount: Array
) -> Any:
    """The fields under the names and in the forms that they had."""
    fields = {field.path: field for field in _layout.stored_fields(steps)}

    def column(path: _tree.Path, leaf: _types.Leaf) -> Array | None:
        if path[0] in FLAGS or not options.enters(path):
            return None
        field = fields[path]
        if path == ("discount",) and field.names not in stored:
            return discount.astype(leaf.dtype)
        values = read(field.names)
        if leaf.kind == "json":
            values = _columns.object_array(list(map(JsonText, values)))
        if field.nulls:
            values = _columns.object_array(
                [None if is_null else value for value, is_null in zip(values, read(field.nulls))]
            )
        return np.asarray(values)

    return _types.build_tree(steps, column)


@functools.lru_cache(maxsize=1024)
def path_of(names: Names) -> _tree.Path:
    keys = (int(name[len(POSITION) :]) if re.fullmatch(rf"{POSITION}\d{{1,9}}", name) else name for name in names[1:])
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


def _is_set_last(truncations: Any) -> bool:
    if truncations is None or not _hdf5.num_rows(truncations):
        raise _MalformedError("an episode lacks its truncations")
    return bool(_hdf5.read(truncations)[-1])
