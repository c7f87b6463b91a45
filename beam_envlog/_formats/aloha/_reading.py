"""Reads folders of episode_N.hdf5. Each row has an observation and the action that was taken on it."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._locator import Locator
from beam_envlog._formats._reader import Found, Planning, Source
from beam_envlog._formats._segment import LostSegment, ReadOptions, Segment
from beam_envlog._formats._shared import _episode_files, _hdf5, _hdf5_rows, _transitions
from beam_envlog._formats._shared._episode_files import FolderReader
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats.aloha import _cameras
from beam_envlog._model import _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import ACTION_FIELDS, Legend
from beam_envlog._model._tree import Tree
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import Entry
from beam_envlog.errors import DamageError, _MalformedError

_FILE = re.compile(r"episode_(\d{1,18})(\D.*)?\.(hdf5|h5)", re.IGNORECASE)
_ACTION, _OBSERVATIONS = "action", "observations"
_JPEG_LENGTHS = ("compress_len",)  # The files themselves show these.
_RATE_ATTRIBUTES = ("fps", "frame_rate")
_TRIED_FILES = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class _EpisodeFile(Segment):
    num_steps: int
    number: int
    metadata: Any
    fields: tuple[Names, ...]
    jpeg_shapes: Mapping[Names, tuple[int, ...]]
    large_cameras: frozenset[Names]
    held_bytes: int  # The large cameras are read a few frames at a time, and so are no part of this.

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
        return {"num_steps": self.num_steps, "metadata": [self.metadata], "ending": "truncated", "has_filler": False}

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        columns, endings = self._columns(slice(0, self.num_steps), options), np.array(["truncated"], object)
        return _transitions.flagged(columns, self.known_lengths(), endings, False, self.legend)

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> Tree:
        flags = _transitions.flags_of_rows(start, stop, self.num_steps, is_terminated=False)
        return self._columns(slice(start, stop), options) | flags

    def _columns(self, rows: slice, options: ReadOptions) -> dict[str, Any]:
        with _hdf5.opened(self.stamps[0]) as root:
            wanted = (names for names in self.fields if options.enters(_path(names)))
            return _tree.nested({_path(names): self._column(_hdf5.at(root, names), names, rows) for names in wanted})

    def _column(self, dataset: Any, names: Names, rows: slice) -> Any:
        if names in self.jpeg_shapes:
            return _cameras.jpegs(dataset, names, self.jpeg_shapes[names], rows)
        if names in self.large_cameras:
            return _cameras.raw_frames(self.stamps[0], names, dataset, rows)
        return _hdf5.read(dataset, None if rows == slice(0, self.num_steps) else rows)

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        found: dict[str, Locator] = {}
        with _hdf5.opened(self.stamps[0]) as root:
            for field in self.fields:
                name, shape = "/".join(_path(field)), self.jpeg_shapes.get(field)
                if name in names and (shape or _hdf5_rows.holds_numbers(_hdf5.at(root, field))):
                    found[name] = _hdf5_rows.RowLocator(self.stamps[0], field, self.num_steps, jpeg_shape=shape)
        return [found]


def _path(names: Names) -> Names:
    return ("observation", *names[1:]) if names[0] == _OBSERVATIONS else names


def _plan_file(found: Found) -> Segment:
    stamp = Stamp.of(found.location, found.detail)
    try:
        with _hdf5.opened(stamp) as root:
            return _segment_of(stamp, root)
    except DamageError as error:
        return LostSegment.of_damage(stamp.location, error, _episode_files.episode_id(stamp.location))


def _segment_of(stamp: Stamp, root: Any) -> _EpisodeFile:
    nodes = _hdf5.nodes(root)
    stored = {names: node for names, node in _hdf5.datasets_among(nodes).items() if names != _JPEG_LENGTHS}
    required = {names: _hdf5.num_rows(node) for names, node in stored.items() if names[0] in (_ACTION, _OBSERVATIONS)}
    length = next((rows for names, rows in required.items() if names[0] == _ACTION), None)
    if length is None:
        raise _MalformedError("it has no action, and so was not recorded to its end")
    if uneven := [names for names, rows in required.items() if rows != length]:
        raise _MalformedError(f"action has {length:,} rows, but {'/'.join(uneven[0])} has {required[uneven[0]] or 0:,}")
    fields = {names: node for names, node in stored.items() if _hdf5.num_rows(node) == length}
    others = {names: _hdf5.read(node) for names, node in stored.items() if names not in fields}
    metadata = _hdf5.attributes(root) | _tree.nested(others | _hdf5.inner_attributes(nodes))
    shapes = {names: _cameras.jpeg_shape(node) for names, node in fields.items() if _cameras.holds_jpegs(node)}
    large = frozenset(names for names, node in fields.items() if _cameras.holds_large_frames(node))
    sizes = {names: length * _hdf5.row_bytes(node) for names, node in fields.items()}
    held = sum(size for names, size in sizes.items() if names not in large) if large or not shapes else stamp.size
    rates = [rate for key in _RATE_ATTRIBUTES if isinstance(rate := metadata.get(key), int | float) and rate > 0]
    actions = sorted({names[0] for names in fields if names[0].endswith(f"_{_ACTION}")})
    match = _FILE.fullmatch(_files.basename(stamp.location))
    assert match
    return _EpisodeFile(
        **_episode_files.segment_fields(stamp, length),
        decoded_bytes=max(1, held + sum(sizes[names] for names in large)),
        legend=Legend.of({}, fps=rates and float(rates[0])).replace(action_fields=(*ACTION_FIELDS, *actions)),
        number=int(match[1]),
        metadata=metadata or None,
        fields=tuple(fields),
        jpeg_shapes=shapes,
        large_cameras=large,
        held_bytes=held,
    )


def _colour_warning(folder: str, cameras: Sequence[Names]) -> str:
    def swap(path: Names) -> str:
        named = "".join(f".{key}" if key.isidentifier() else f"[{key!r}]" for key in path).lstrip(".")
        return f"`SetField({'/'.join(path)!r}, {f'{named}[:, :, :, ::-1]'!r})`"

    return (
        f"{_files.shown(folder)}: nothing in these files says whether their JPEGs have red and blue swapped, as those "
        f"of Mobile ALOHA do. Look at a frame. To swap them, use {' '.join(swap(_path(names)) for names in cameras)}."
    )


class AlohaReader(FolderReader):
    def recognise(self, folder: str, files: Mapping[str, Entry]) -> Sequence[Found]:
        found = [Found(_files.child(folder, name), files[name]) for name in sorted(files) if _FILE.fullmatch(name)]
        for one in sorted(found, key=lambda one: -one.detail.size)[:_TRIED_FILES]:
            with contextlib.suppress(DamageError), _hdf5.opened(Stamp.unread(*one[:2])) as root:
                names = set(_hdf5.names_in(root))
                return found if _ACTION in names and _hdf5.is_group(_hdf5.child(root, _OBSERVATIONS)) else []
        return []

    def plan_folder(self, folder: str, files: Sequence[Found], planning: Planning) -> list[Source]:
        segments = _files.in_parallel(_plan_file, files, _episode_files.threads_for(folder))
        whole = [segment for segment in segments if isinstance(segment, _EpisodeFile)]
        if cameras := sorted({names for own in whole for names, shape in own.jpeg_shapes.items() if shape[2] == 3}):
            planning.notes.append(_colour_warning(folder, cameras))
        legend = Legend()
        for own in dict.fromkeys(segment.legend for segment in whole):
            legend = legend.union(own)
        moved = "observations is called observation. No row is moved."
        return [Source(folder, segments, legend, "action", moved=moved)]
