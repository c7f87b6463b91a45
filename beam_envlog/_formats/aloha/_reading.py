"""Reads folders of episode_N.hdf5. Each row has an observation and the action that was taken on it."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._abilities import KnowsSizes, Locator, NumbersEpisodes, RandomAccess, even_sizes
from beam_envlog._formats._reader import Found, Planning, Source
from beam_envlog._formats._segment import LostSegment, ReadOptions, Segment
from beam_envlog._formats._shared import _episode_files, _hdf5, _hdf5_metadata, _hdf5_rows, _names, _transitions
from beam_envlog._formats._shared._episode_files import FolderReader
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._hdf5_metadata import Allowance
from beam_envlog._formats.aloha import _cameras
from beam_envlog._model import _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._legend import ACTION_FIELDS, FLAGS, Legend
from beam_envlog._model._tree import Tree
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import DamageError, _MalformedError

_FILE = re.compile(r"episode_(\d{1,18})(\D.*)?\.(hdf5|h5)", re.IGNORECASE)
_ACTION, _OBSERVATIONS = "action", "observations"
_JPEG_LENGTHS = ("compress_len",)  # The files themselves show these.
_TERMINAL = ("is_terminal",)
_RATE_ATTRIBUTES = ("fps", "frame_rate")
_TRIED_FILES = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class _EpisodeFile(KnowsSizes, NumbersEpisodes, RandomAccess):
    num_steps: int
    number: int
    ending: str
    metadata: Any  # The arrays among it are read only when they are asked for, so that the plan stays small.
    constants: tuple[Names, ...]  # These arrays have no row for each step.
    fields: Mapping[Names, Names]  # It has the path of each dataset with a row for each step.
    is_swapped: bool  # Its JPEGs have red and blue in each other's place.
    jpeg_shapes: Mapping[Names, tuple[int, ...]]
    large_cameras: frozenset[Names]
    held_bytes: int  # The large cameras are read a few frames at a time, and so are no part of this.

    def episode_bytes(self) -> Array:
        return even_sizes(self)

    @property
    def largest_episode_bytes(self) -> int:
        return self.held_bytes

    def episode_id(self, number: int) -> str:
        return _episode_files.episode_id(self.location)

    def numbers_in_source(self, numbers: Array) -> Array:
        return numbers + self.number

    def known_lengths(self) -> Array:
        return np.array([self.num_steps])

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        metadata = self.metadata
        if self.constants:
            with _hdf5.opened(self.stamps[0]) as root:
                nodes, allowance = _hdf5.nodes(root), Allowance(self.stamps[0])
                stated, arrays = _hdf5_metadata.attributes(root, allowance), {n: nodes[n] for n in self.constants}
                metadata = _hdf5_metadata.gathered(stated, arrays, nodes, allowance)
        return {"num_steps": self.num_steps, "metadata": [metadata], "ending": self.ending, "has_filler": False}

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        columns, endings = self._columns(slice(0, self.num_steps), options), np.array([self.ending], object)
        return _transitions.flagged(columns, self.known_lengths(), endings, False, self.legend)

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> Tree:
        flags = _transitions.flags_of_rows(start, stop, self.num_steps, self.ending == "terminated")
        return self._columns(slice(start, stop), options) | flags

    def _columns(self, rows: slice, options: ReadOptions) -> dict[str, Any]:
        with _hdf5.opened(self.stamps[0]) as root:
            stored = {names: _hdf5.at(root, names) for names, path in self.fields.items() if options.enters(path)}
            large = {names: stored.pop(names) for names in self.large_cameras & stored.keys()}
            jpegs = {names: stored.pop(names) for names in self.jpeg_shapes.keys() & stored.keys()}
            fields = _hdf5.FieldReader()
            fields.reserve(jpegs, lambda _: rows)
            columns = fields.read(stored, lambda _: None if rows == slice(0, self.num_steps) else rows)
            for names, dataset in jpegs.items():
                columns[names] = _cameras.jpegs(dataset, names, self.jpeg_shapes[names], rows, self._jpeg_type(names))
            for names, dataset in large.items():
                columns[names] = _cameras.raw_frames(self.stamps[0], names, dataset, rows)
        return _tree.nested({path: columns[names] for names, path in self.fields.items() if names in columns})

    def _jpeg_type(self, names: Names) -> type[EncodedImage]:
        return _cameras.SwappedJpeg if self.is_swapped and self.jpeg_shapes.get(names, ())[2:] == (3,) else EncodedImage

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        found: dict[str, Locator] = {}
        with _hdf5.opened(self.stamps[0]) as root:
            for field, path in self.fields.items():
                name, shape = "/".join(path), self.jpeg_shapes.get(field)
                if name in names and (shape or _hdf5.holds_numbers(_hdf5.at(root, field))):
                    found[name] = _hdf5_rows.RowLocator(
                        self.stamps[0], field, self.num_steps, jpeg_shape=shape, jpeg_type=self._jpeg_type(field)
                    )
        return [found]


def _plan_file(found: Found, planning: Planning) -> Segment:
    stamp = Stamp.of(found.location, found.detail)
    try:
        with _hdf5.opened(stamp) as root:
            return _segment_of(stamp, root, Allowance(stamp, planning))
    except DamageError as error:
        return LostSegment.of_damage(stamp.location, error, _episode_files.episode_id(stamp.location))


def _segment_of(stamp: Stamp, root: Any, allowance: Allowance) -> _EpisodeFile:
    nodes = _hdf5.nodes(root, allowance.spend)
    stored = _hdf5.datasets_among(nodes)
    required = {names: _hdf5.num_rows(node) for names, node in stored.items() if names[0] in (_ACTION, _OBSERVATIONS)}
    length = next((rows for names, rows in required.items() if names[0] == _ACTION), None)
    if length is None:
        raise _MalformedError("it has no action, and so was not recorded to its end")
    if uneven := [names for names, rows in required.items() if rows != length]:
        raise _MalformedError(f"action has {length:,} rows, but {'/'.join(uneven[0])} has {required[uneven[0]] or 0:,}")
    fields = {n: node for n, node in stored.items() if _hdf5.num_rows(node) == length and n != _JPEG_LENGTHS}
    shapes = {names: _cameras.jpeg_shape(node) for names, node in fields.items() if _cameras.holds_jpegs(node)}
    constants = tuple(names for names in stored if names not in fields and not (shapes and names == _JPEG_LENGTHS))
    allowance.spend(constant_bytes := sum(_hdf5.bytes_when_read(stored[names]) for names in constants))
    metadata = _hdf5_metadata.gathered(_hdf5_metadata.attributes(root, allowance), {}, nodes, allowance)
    called = _names.field_names((names[0] for names in fields), {_OBSERVATIONS: "observation"}, FLAGS)
    is_terminated = bool(length) and _TERMINAL in fields and _hdf5.is_set(fields[_TERMINAL], length - 1)
    large = frozenset(names for names, node in fields.items() if _cameras.holds_large_frames(node))
    sizes = {names: length * _hdf5.row_bytes(node) for names, node in fields.items()}
    held = sum(size for names, size in sizes.items() if names not in large) if large or not shapes else stamp.size
    held += constant_bytes
    stated = {key: _hdf5.read(stored[key,]) for key in _RATE_ATTRIBUTES if (key,) in constants} | metadata
    rates = [rate for key in _RATE_ATTRIBUTES if isinstance(rate := stated.get(key), int | float) and rate > 0]
    actions = sorted({names[0] for names in fields if names[0].endswith(f"_{_ACTION}")})
    match = _FILE.fullmatch(_files.basename(stamp.location))
    assert match
    return _EpisodeFile(
        **_episode_files.segment_fields(stamp, length),
        decoded_bytes=max(1, held + sum(sizes[names] for names in large)),
        legend=Legend.of({}, fps=rates and float(rates[0])).replace(action_fields=(*ACTION_FIELDS, *actions)),
        number=int(match[1]),
        metadata=metadata or None,
        ending="terminated" if is_terminated else "truncated",
        constants=constants,
        fields={names: (called[names[0]], *names[1:]) for names in fields},
        # Mobile ALOHA's recorders leave both marks, and hand RGB pixels to an encoder that takes BGR.
        is_swapped=_JPEG_LENGTHS in stored and str(metadata.get("compress")) in ("True", "1"),
        jpeg_shapes=shapes,
        large_cameras=large,
        held_bytes=held,
    )


class AlohaReader(FolderReader):
    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        found = [Found(_files.child(folder, name), files[name]) for name in sorted(files) if _FILE.fullmatch(name)]
        for one in sorted(found, key=lambda one: -one.detail.size)[:_TRIED_FILES]:
            with contextlib.suppress(DamageError), _hdf5.opened(Stamp.unread(*one[:2])) as root:
                names = set(_hdf5.names_in(root))
                return found if _ACTION in names and _hdf5.is_group(_hdf5.child(root, _OBSERVATIONS)) else []
        return []

    def plan_folder(self, folder: str, files: Sequence[Found], planning: Planning) -> list[Source]:
        segments = _files.in_parallel(lambda one: _plan_file(one, planning), files, _episode_files.threads_for(folder))
        whole = [segment for segment in segments if isinstance(segment, _EpisodeFile)]
        legend = Legend()
        for own in dict.fromkeys(segment.legend for segment in whole):
            legend = legend.union(own)
        moved = "observations is called observation. No row is moved."
        if any(own.is_swapped and own.jpeg_shapes for own in whole):
            moved += " Red and blue, which Mobile ALOHA's JPEGs have swapped, are put back."
        return [Source(folder, segments, legend, "action", moved=moved)]
