"""Reads Minari datasets, ours and other people's."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats import _manifest
from beam_envlog._formats._reader import Found, Planning, Reader, Source
from beam_envlog._formats._segment import WITH_THE_STEPS, Lister, Listing, LostSegment, ReadOptions, Segment
from beam_envlog._formats._shared import _hdf5, _sidecar, _transitions
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._sidecar import Sidecar
from beam_envlog._formats._writer import DATA
from beam_envlog._formats.minari import _layout
from beam_envlog._formats.minari._layout import DATA_FILE, GROUPS, INFOS, METADATA_FILE, POSITION
from beam_envlog._model import _columns, _facts, _images, _rows, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._json_text import JsonText
from beam_envlog._model._legend import FLAGS, Legend
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import Entry
from beam_envlog.errors import DamageError, UsageError, _MalformedError

_EPISODE = re.compile(r"episode_(0|[1-9]\d{0,17})")
_FIELDS = {stored: name for name, stored in GROUPS.items()} | {INFOS: "custom_data"}
_IMPLIED = frozenset(["id", "total_steps", *(f"rewards_{name}" for name in ("sum", "mean", "std", "min", "max"))])
_SAMPLED_EPISODES = 8
_EAGER_BYTES = 32 << 10  # A smaller episode takes longer to find again than to read.
_SEGMENT_EPISODES = 8192


@dataclass(frozen=True, eq=False, kw_only=True)
class _Episodes(Segment):
    source: str
    numbers: Sequence[int]
    jpegs: dict[Names, tuple[int, ...]]  # These fields are stored as files, and have these shapes.
    steps: _types.Type | None = None  # This and the sidecar are known if we wrote it.
    sidecar: Sidecar | None = None

    def episode_id(self, number: int) -> str:
        return f"{_files.basename(self.source)}/{self.numbers[number]}"

    @contextlib.contextmanager
    def _groups(self, start: int, stop: int) -> Iterator[Iterator[Any]]:
        with _hdf5.opened(self.stamps[0]) as root:
            yield (_group(root, number) for number in self.numbers[start:stop])

    def lister(self, options: ReadOptions, cached: bool) -> Lister:
        if not self.sidecar and self.largest_episode_bytes < _EAGER_BYTES:
            return functools.partial(self._decode_at_once, options)
        return super().lister(options, cached)

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        if self.sidecar:
            facts = self.sidecar.facts(self.numbers[start], self.numbers[stop - 1] + 1)
            return facts | {"num_steps": np.where(facts["num_steps"] > 1, facts["num_steps"], 0)}
        with self._groups(start, stop) as groups:
            return {"num_steps": [_length(_terminations(group)) for group in groups], "metadata": WITH_THE_STEPS}

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        with self._groups(start, stop) as groups:
            return self._block([self._decode(group, _terminations(group), options) for group in groups])

    def _decode_at_once(self, options: ReadOptions, start: int, stop: int) -> Listing:
        lengths, decoded = [], list[Any]()
        with self._groups(start, stop) as groups:
            for group in groups:
                lengths.append(_length(terminations := _terminations(group)))
                decoded.append(self._decode(group, terminations, options) if lengths[-1] else None)
        facts = {"num_steps": lengths, "metadata": WITH_THE_STEPS}
        return Listing(facts, lambda low, high: self._block(decoded[low - start : high - start]))

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> _tree.Tree:
        with self._groups(number, number + 1) as (group,):
            terminations = _terminations(group)
            columns, ending, _ = self._decode(group, terminations, options, slice(start, stop))
        return columns | _transitions.flags_of_rows(start, stop, _length(terminations), ending == "terminated")

    def _decode(
        self, group: Any, terminations: Any, options: ReadOptions, only: slice | None = None
    ) -> tuple[dict[Any, Any], str, Any]:
        """The columns of all rows or of `only` some, the ending and the metadata."""
        stored = _hdf5.datasets(group, passed_over=(b"terminations", b"truncations"))
        ending = "terminated" if terminations[-1] else "truncated" if _is_truncated(group) else "unfinished"
        discount, rows = _columns.extended(_transitions.discounts(terminations)), _length(terminations)
        discount = discount if only is None else discount[only]

        def read(names: Names) -> Any:
            count = rows - (names[0] in ("actions", "rewards"))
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
            names: names[0] in GROUPS.values() or _hdf5.num_rows(node) == rows for names, node in stored.items()
        }
        columns = {_path(names): read(names) for names in stored if is_field[names] and options.enters(_path(names))}
        metadata = {tuple(name.split("/")): value for name, value in _hdf5.attributes(group, _IMPLIED).items()}
        metadata |= {names: _hdf5.read(node) for names, node in stored.items() if not is_field[names]}
        return _hdf5.nested(columns) | {"discount": discount}, ending, _hdf5.nested(metadata) or None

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
def _path(names: Names) -> _tree.Path:
    keys = (int(name[len(POSITION) :]) if re.fullmatch(rf"{POSITION}\d{{1,9}}", name) else name for name in names[1:])
    return (_FIELDS.get(names[0], names[0]), *keys)


def _group(root: Any, number: int) -> Any:
    if not _hdf5.is_group(group := _hdf5.child(root, f"episode_{number}")):
        raise _MalformedError(f"episode_{number} is missing")
    return group


def _terminations(group: Any) -> Any:
    stored = _hdf5.child(group, "terminations")
    return np.zeros(0, bool) if stored is None or not _hdf5.num_rows(stored) else _hdf5.read(stored)


def _length(terminations: Array) -> int:
    """With the closing row. An episode without actions has no steps."""
    return len(terminations) and len(terminations) + 1


def _is_truncated(group: Any) -> bool:
    if (stored := _hdf5.child(group, "truncations")) is None or not _hdf5.num_rows(stored):
        raise _MalformedError("an episode lacks its truncations")
    return bool(_hdf5.read(stored)[-1])


def _images_in(space: Any, names: Names) -> Iterator[tuple[Names, tuple[int, ...]]]:
    if space["type"] in ("Dict", "Tuple"):
        children = space["subspaces"]
        for key, child in (
            children.items() if space["type"] == "Dict" else ((f"{POSITION}{n}", c) for n, c in enumerate(children))
        ):
            yield from _images_in(child, (*names, key))
    elif space["type"] == "Box" and space["dtype"] == "uint8":
        shape, is_full = space["shape"], np.all(np.equal(space["low"], 0)) and np.all(np.equal(space["high"], 255))
        if _layout.is_image_shape(shape) and is_full:
            yield names, tuple(shape)


class MinariReader(Reader):
    def recognise(self, folder: str, files: Mapping[str, Entry]) -> Sequence[Found]:
        if METADATA_FILE not in files:
            return []
        dataset = _files.parent(folder) if _files.basename(folder) == "data" else folder
        if DATA_FILE in files:
            return [Found(dataset, folder)]
        if dataset != folder and b'"minari_version"' in (content := _files.read(_files.join(folder, METADATA_FILE))):
            if b'"hdf5"' in content:
                raise DamageError(f"{_files.shown(_files.join(folder, DATA_FILE))}: missing. Download it again.")
            raise UsageError(
                f"{_files.shown(dataset)}: this Minari dataset is in Arrow storage, and only HDF5 is read. "
                "Save it again in Minari with data_format='hdf5'."
            )
        return []

    def plan(self, found: Found, planning: Planning) -> Source:
        if not found.manifest:
            return self._plan_folder(found.location, found.detail, None, None)
        schema = _manifest.schema_of(found.manifest)
        segments: list[Segment] = []
        entries = [file for file in found.manifest["files"] if file.get("table") == DATA]
        for entry, sidecar in zip(entries, _sidecar.listed(found.location, found.manifest, planning.id), strict=True):
            location = _files.join(found.location, entry["path"])
            if not _files.kind(location):
                segments.append(
                    LostSegment.of(location, entry["episodes"], entry["split"], "missing. Restore it from a copy")
                )
            elif _files.size(location) != entry["size"]:
                raise DamageError(
                    f"{_files.shown(location)}: it has changed since it was written. To read it as it is, "
                    f"name its folder."
                )
            else:
                segments += self._plan_folder(found.location, _files.parent(location), schema, sidecar).segments
        return Source(found.location, segments, schema.legend, "filler", version=_layout.VERSION)

    def _plan_folder(self, dataset: str, folder: str, schema: Any, sidecar: Sidecar | None) -> Source:
        location, described = _files.join(folder, DATA_FILE), _files.join(folder, METADATA_FILE)
        stamp, metadata = Stamp.of(location, _files.entry(location)), _manifest.read_json(described)
        try:
            spaces = {
                (GROUPS[name],): json.loads(metadata[f"{name}_space"])
                for name in ("observation", "action")
                if f"{name}_space" in metadata
            }
            jpegs = dict(image for names, space in spaces.items() for image in _images_in(space, names))
            legend = Legend.of({}, **{key: metadata.get(key) for key in ("description", "license", "citation")})
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise DamageError(
                f"{_files.shown(described)}: an entry is missing or wrong ({error}). Restore it."
            ) from None
        with _hdf5.opened(stamp) as root:
            numbers = sorted(int(match[1]) for name in _hdf5.names_in(root) if (match := _EPISODE.fullmatch(name)))
            sample = [_hdf5.datasets(_group(root, n)) for n in numbers[:: max(1, len(numbers) // _SAMPLED_EPISODES)]]
            size = sum((_hdf5.num_rows(d) or 0) * _hdf5.row_bytes(d) for episode in sample for d in episode.values())
            # Not every release says in its metadata whether it stored files or pixels.
            jpegs = {
                names: shape
                for names, shape in jpegs.items()
                if any(names in own and own[names].shape[1:] != shape for own in sample)
            }
        if metadata.get("total_episodes", 0) > len(numbers):
            raise DamageError(
                f"{_files.shown(location)}: it has {len(numbers):,} of the {metadata['total_episodes']:,} episodes "
                "that its metadata counts. Download it again."
            )
        segments = [
            _Episodes(
                location=location,
                stamps=(stamp,),
                num_episodes=len(own),
                stored_bytes=stamp.size * len(own) // len(numbers),
                decoded_bytes=max(size // len(sample), stamp.size // len(numbers)) * len(own),
                split=sidecar and sidecar.split,
                source=dataset,
                numbers=range(own[0], own[-1] + 1) if own[-1] - own[0] == len(own) - 1 else own,
                jpegs=jpegs,
                legend=schema.legend if schema else legend,
                steps=schema and schema.steps,
                sidecar=sidecar,
            )
            for own in (
                numbers[first : first + _SEGMENT_EPISODES] for first in range(0, len(numbers), _SEGMENT_EPISODES)
            )
        ]
        return Source(dataset, segments, legend, "filler", metadata, version=str(metadata.get("minari_version", "")))
