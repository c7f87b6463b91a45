"""Reads folders of episode_N.hdf5. Each row has an observation and the action that was taken on it."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._abilities import KnowsSizes, Locator, NumbersEpisodes, RandomAccess, even_sizes
from beam_envlog._formats._reader import Found, Planning, Source
from beam_envlog._formats._segment import LostSegment, ReadOptions, Segment
from beam_envlog._formats._shared import (
    _episode_files,
    _hdf5,
    _hdf5_fields,
    _hdf5_metadata,
    _hdf5_rows,
    _hdf5_text,
    _names,
    _transitions,
)
from beam_envlog._formats._shared._episode_files import FolderReader
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._hdf5_fields import Coding, Outline
from beam_envlog._formats._shared._hdf5_metadata import Allowance
from beam_envlog._formats._shared._hdf5_pictures import PictureFormat
from beam_envlog._formats.aloha import ENCODED_COLOURS, _cameras, _meaning
from beam_envlog._model import _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import ACTION_FIELDS, FLAGS, Legend
from beam_envlog._model._tree import Tree
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import DamageError, UsageError, _MalformedError

# A name may have a prefix, as act-plus-plus's mirror_episode_N.hdf5 has.
_FILE = re.compile(r"(?:[^.].*?[_-])??episode_(\d{1,18})(\D.*)?\.(hdf5|h5)", re.IGNORECASE)
_ACTION, _OBSERVATIONS = "action", "observations"
_JPEG_LENGTHS = ("compress_len",)  # The files themselves show these.
_SENSED = ("qpos", "qvel", "effort", "images")  # These observations always have a row for each step.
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
    coding: Coding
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
                metadata = _hdf5_text.with_instruction(metadata, {names: nodes[names] for names in self.fields})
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
            part = None if rows == slice(0, self.num_steps) else rows
            columns = self.coding.read(_hdf5.FieldReader(), stored, lambda _: part)
            for names, dataset in large.items():
                columns[names] = _cameras.raw_frames(self.stamps[0], names, dataset, rows)
        return _tree.nested({path: columns[names] for names, path in self.fields.items() if names in columns})

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        found: dict[str, Locator] = {}
        with _hdf5.opened(self.stamps[0]) as root:
            for field, path in self.fields.items():
                if (name := "/".join(path)) in names and self.coding.can_locate(field, _hdf5.at(root, field)):
                    picture = self.coding.pictures.get(field)
                    found[name] = _hdf5_rows.RowLocator(self.stamps[0], field, self.num_steps, picture=picture)
        return [found]


def _plan_file(found: Found, planning: Planning, once: frozenset[Names] = frozenset()) -> tuple[Segment, Outline]:
    """With the outline of the arrays that may be stated only once. Those in `once` are known to be."""
    stamp = Stamp.of(found.location, found.detail)
    outline: Outline = {}
    try:
        with _hdf5.opened(stamp) as root:
            nodes = _hdf5.nodes(root, (allowance := Allowance(stamp, planning)).spend)
            stored = _hdf5.datasets_among(nodes)
            length = _length({names: node for names, node in stored.items() if _is_required(names)})
            outline = {n: (node.shape or (), length) for n, node in stored.items() if _may_be_constant(n)}
            once |= {names for names, node in stored.items() if _hdf5_text.is_one_instruction(names, node)}
            colours = planning.options.get(ENCODED_COLOURS.key)
            return _segment_of(root, nodes, once, colours, allowance), outline
    except DamageError as error:
        return LostSegment.of_damage(stamp.location, error, _episode_files.episode_id(stamp.location)), outline


def _is_required(names: Names) -> bool:
    return names[0] == _ACTION or (names[0] == _OBSERVATIONS and (len(names) < 2 or names[1] in _SENSED))


def _may_be_constant(names: Names) -> bool:
    return not (_is_required(names) or names in (_JPEG_LENGTHS, _TERMINAL) or names[0].endswith(f"_{_ACTION}"))


def _length(required: Mapping[Names, Any]) -> int:
    rows = {names: _hdf5.num_rows(node) for names, node in required.items()}
    length = next((own for names, own in rows.items() if names[0] == _ACTION), None)
    if length is None:
        raise _MalformedError("it has no action, and so was not recorded to its end")
    if uneven := [names for names, own in rows.items() if own != length]:
        raise _MalformedError(f"action has {length:,} rows, but {'/'.join(uneven[0])} has {rows[uneven[0]] or 0:,}")
    return length


def _coding(fields: Mapping[Names, Any], is_marked: bool, colours: str | None) -> Coding:
    """Mobile ALOHA's recorders mark their files, and hand RGB pixels to a JPEG encoder that takes BGR."""
    coding = Coding.of(fields)
    swapped = {
        names: own._replace(image_type=_cameras.SwappedPicture)
        for names, own in coding.pictures.items()
        if own.shape[2] == 3 and (colours == "bgr" if colours else is_marked and own.kind == "JPEG")
    }
    return coding._replace(pictures={**coding.pictures, **swapped})


def _segment_of(
    root: Any, nodes: Mapping[Names, Any], once: frozenset[Names], colours: str | None, allowance: Allowance
) -> _EpisodeFile:
    stamp, stored = allowance.stamp, _hdf5.datasets_among(nodes)
    length = _length({n: node for n, node in stored.items() if n[0] in (_ACTION, _OBSERVATIONS) and n not in once})
    fields = {n: d for n, d in stored.items() if _hdf5.num_rows(d) == length and n != _JPEG_LENGTHS and n not in once}
    metadata = _hdf5_metadata.gathered(_hdf5_metadata.attributes(root, allowance), {}, nodes, allowance)
    is_marked = _JPEG_LENGTHS in stored and str(metadata.get("compress")).lower() in ("true", "1")
    coding = _coding(fields, is_marked, colours)
    constants = tuple(n for n in stored if n not in fields and not (coding.pictures and n == _JPEG_LENGTHS))
    allowance.spend(constant_bytes := sum(_hdf5.bytes_when_read(stored[names]) for names in constants))
    called = _names.field_names((names[0] for names in fields), {_OBSERVATIONS: "observation"}, FLAGS)
    paths = {names: (called[names[0]], *names[1:]) for names in fields}
    is_terminated = bool(length) and _TERMINAL in fields and _hdf5.is_set(fields[_TERMINAL], length - 1)
    large = frozenset(names for names, node in fields.items() if _cameras.holds_large_frames(node))
    sizes = {names: length * _hdf5.row_bytes(node) for names, node in fields.items()}
    held = sum(size for n, size in sizes.items() if n not in large) if large or not coding.pictures else stamp.size
    held += constant_bytes
    stated = {key: _hdf5.read(stored[key,]) for key in _RATE_ATTRIBUTES if (key,) in constants} | metadata
    rates = [rate for key in _RATE_ATTRIBUTES if isinstance(rate := stated.get(key), int | float) and rate > 0]
    actions = sorted({names[0] for names in fields if names[0].endswith(f"_{_ACTION}")})
    legend = Legend.of({}, fps=rates and float(rates[0])).replace(action_fields=(*ACTION_FIELDS, *actions))
    match = _FILE.fullmatch(_files.basename(stamp.location))
    assert match
    return _EpisodeFile(
        **_episode_files.segment_fields(stamp, length),
        decoded_bytes=max(1, held + sum(sizes[names] for names in large)),
        legend=_meaning.described(legend, fields, paths, coding),
        number=int(match[1]),
        metadata=_hdf5_text.with_instruction(metadata, fields),
        ending="terminated" if is_terminated else "truncated",
        constants=constants,
        fields=paths,
        coding=coding,
        large_cameras=large,
        held_bytes=held,
    )


def _plan_files(files: Sequence[Found], planning: Planning, threads: int) -> list[Segment]:
    """Only all files together show which arrays are stated once, so those that took one for a field are planned
    again.
    """
    planned = _files.in_parallel(lambda one: _plan_file(one, planning), files, threads)
    once = _hdf5_fields.stated_once((outline for _, outline in planned), [_OBSERVATIONS])

    def settled(place: int) -> Segment:
        segment, outline = planned[place]
        is_right = isinstance(segment, _EpisodeFile) and once.isdisjoint(segment.fields)
        return segment if is_right or once.isdisjoint(outline) else _plan_file(files[place], planning, once)[0]

    return _files.in_parallel(settled, range(len(files)), threads) if once else [segment for segment, _ in planned]


def _encoded_cameras(segments: Iterable[Segment]) -> list[PictureFormat]:
    return [own for one in segments if isinstance(one, _EpisodeFile) for own in one.coding.pictures.values()]


class AlohaReader(FolderReader):
    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        found = [Found(_files.child(folder, name), files[name]) for name in sorted(files) if _FILE.fullmatch(name)]
        for one in sorted(found, key=lambda one: -one.detail.size)[:_TRIED_FILES]:
            with contextlib.suppress(DamageError), _hdf5.opened(Stamp.unread(*one[:2])) as root:
                names = set(_hdf5.names_in(root))
                return found if _ACTION in names and _hdf5.is_group(_hdf5.child(root, _OBSERVATIONS)) else []
        return []

    def plan_folder(self, folder: str, files: Sequence[Found], planning: Planning) -> list[Source]:
        segments = _plan_files(files, planning, _episode_files.threads_for(folder))
        whole = [segment for segment in segments if isinstance(segment, _EpisodeFile)]
        legend = Legend()
        for own in dict.fromkeys(segment.legend for segment in whole):
            legend = legend.union(own)
        moved = "observations is called observation. No row is moved."
        if any(own.image_type is _cameras.SwappedPicture for own in _encoded_cameras(segments)):
            moved += " Red and blue, which Mobile ALOHA's JPEGs have swapped, are put back."
        return [Source(folder, segments, legend, "action", moved=moved)]

    def plan_all(self, found: Sequence[Found], planning: Planning) -> list[Source]:
        sources = super().plan_all(found, planning)
        if ENCODED_COLOURS.key in planning.options and not any(_encoded_cameras(own.segments) for own in sources):
            raise UsageError(
                f"{_files.shown(sources[0].location)}: its cameras hold no JPEG or PNG files. Leave "
                f"`{ENCODED_COLOURS.key}=` out, and swap raw colours with `SetField`."
            )
        return sources
