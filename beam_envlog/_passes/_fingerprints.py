"""Hashes of what an episode's key leaves out, by which an append sees that it was edited. They decode no picture.

Ledgers store them, so what is hashed here must not change without an upgrade.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from beam_envlog._model import _columns, _episode_keys, _identity, _images, _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog._video._frames import VideoFrame

Field = tuple[_tree.Path, Array]
_DENOMINATORS = np.array([*range(33, 65), 100, 255, 1000])[:, None]
_FLOAT32_ERROR = 3e-7
_WIDE_ROW_BYTES = 16 << 10  # Wider rows are hashed where they lie, as a copy would double an episode's memory.
_MOST_ROWS, _MOST_DIMENSIONS, _MOST_TRIED = 64, 64, 48
_LEAST_IRREGULAR, _LEAST_GAPS = 12, 24


def key_numbers(keys: Sequence[str]) -> Array:
    try:
        numbers = np.frombuffer(bytes.fromhex("".join(keys).replace(_episode_keys.PREFIX, "")), ">u8")
    except ValueError:
        numbers = np.zeros(0, np.uint64)
    # Another program may have put any text into the column.
    return numbers if len(numbers) == len(keys) else _identity.hash_names(list(keys))


def key_texts(numbers: Array) -> list[str]:
    return [f"{_episode_keys.PREFIX}{number:016x}" if number else "" for number in numbers.tolist()]


def _fields(run: Block, skipped: Sequence[str] = ()) -> list[Field]:
    leaves = (leaf for leaf in _tree.leaves(run.columns) if not _tree.is_within(_tree.name_of(leaf[0]), skipped))
    return sorted(leaves, key=lambda leaf: repr(leaf[0]))


def _is_picture(column: Array) -> bool:
    value = _images.first_value(column)
    return isinstance(value, EncodedImage) or _roles.has_shape_of_picture(getattr(value, "shape", ()))


def details(run: Block, skipped: Sequence[str], with_numbers: bool) -> Array:
    """Of each episode's text, times, flags, metadata and rate. The episodes all have the same types."""
    legend = run.legend
    fields = [
        (path, with_hashed_labels(path, column, legend))
        for path, column in _fields(run, skipped)
        if not _is_picture(column) and not legend.note(_tree.name_of(path)).is_score
        if with_numbers or not _episode_keys.is_hashed(path, column, legend)
    ]
    heading = repr([legend.fps, *((path, column.dtype.str, column.shape[1:]) for path, column in fields)]).encode()
    regular = [_identity.row_bytes(column) for _, column in fields if column.dtype != object]
    others = [column for _, column in fields if column.dtype == object]
    is_wide, found = sum(column.shape[1] for column in regular) > _WIDE_ROW_BYTES, []
    table = None if is_wide else np.concatenate([np.zeros((run.num_rows, 0), np.uint8), *regular], axis=1)
    for (start, stop), metadata in zip(itertools.pairwise(run.bounds.tolist()), run.values("metadata")):
        digest = xxhash.xxh3_64(heading)
        rows = (column[row] for row in range(start, stop) for column in regular)
        for content in rows if table is None else [table[start:stop].ravel()]:
            digest.update(content.data)
        for column in others:
            _update(digest, column[start:stop])
        for path, value in sorted(_tree.leaves(metadata, (METADATA,)), key=lambda leaf: repr(leaf[0])):
            digest.update(repr(path).encode())
            _update(digest, with_hashed_labels(path, value, legend))
        found.append(digest.intdigest())
    return np.array(found, np.uint64)


def scores(run: Block) -> Array | None:
    """Of each episode's scores and their scorers, or None if there are none."""
    notes = ((path, column, run.legend.note(_tree.name_of(path))) for path, column in _fields(run))
    fields, found = [(repr([path, note.details]).encode(), column) for path, column, note in notes if note.is_score], []
    for start, stop in itertools.pairwise(run.bounds.tolist()) if fields else ():
        digest = xxhash.xxh3_64()
        for heading, column in fields:
            digest.update(heading)
            _update(digest, column[start:stop])
        found.append(digest.intdigest())
    return np.array(found, np.uint64) if fields else None


def pictures(run: Block, skipped: Sequence[str]) -> Array:
    """Of each episode's pictures as they are stored, or zeros if there are none."""
    columns, found = [column for _, column in _fields(run, skipped) if _is_picture(column)], []
    for start, stop in itertools.pairwise(run.bounds.tolist()) if columns else ():
        digest = xxhash.xxh3_64()
        for column in (whole[start:stop] for whole in columns):
            (_update_with_packets if isinstance(column[0], VideoFrame) else _update)(digest, column)
        found.append(digest.intdigest())
    return np.array(found or [0] * len(run), np.uint64)


def _update_with_packets(digest: Any, frames: Array) -> None:
    """A clip may start with packets of the episode before, which do not count."""
    for clip, own in itertools.groupby(frames, lambda frame: getattr(frame, "clip", None)):
        if clip is None:
            continue
        places = np.flatnonzero(np.isin(clip.frames, [frame.number for frame in own]))
        for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1) if len(places) else ():
            digest.update(clip.content[clip.bounds[run[0]] : clip.bounds[run[-1] + 1]])


def _update(digest: Any, value: Any) -> None:
    if isinstance(value, np.ndarray) and value.dtype != object:
        digest.update(f"{value.dtype.str}{value.shape}".encode())
        digest.update(np.ascontiguousarray(value).ravel().view(np.uint8))
    elif isinstance(value, np.ndarray) and _columns.text_kind(value):
        digest.update(repr(value.tolist()).encode())
    elif isinstance(value, np.ndarray | list | tuple | dict):
        digest.update(len(value).to_bytes(8))
        for item in value.flat if isinstance(value, np.ndarray) else value.items() if type(value) is dict else value:
            _update(digest, item)
    elif isinstance(value, EncodedImage):
        digest.update(value.fingerprint())
    else:
        digest.update(repr(value.item() if isinstance(value, np.generic) else value).encode())


def with_hashed_labels(path: _tree.Path, value: Any, legend: Legend) -> Any:
    """A label's number depends on the other sources of a job, so a hash of its text takes its place."""
    if not (labels := legend.note(_tree.name_of(path)).labels) or np.asarray(value).dtype.kind not in "iu":
        return value
    known = (0 <= value) & (value < len(labels))  # noqa: SIM300
    hashes = _identity.hash_names(list(labels)).view(np.int64)
    return np.asarray(np.where(known, hashes[np.where(known, value, 0)], np.asarray(value, np.int64)))


def _numbers(run: Block, skipped: Sequence[str]) -> list[Array]:
    fields = (field for field in _fields(run, skipped) if field[1].dtype != object)
    own = (column for path, column in fields if _episode_keys.is_hashed(path, column, run.legend))
    return [column.reshape(len(column), -1)[:, :_MOST_DIMENSIONS] for column in own]


def starts(run: Block, skipped: Sequence[str]) -> Array:
    """Of the numbers in each episode's first row, which stay as it grows. A row that is also the last gives 0."""
    rows = [column[run.bounds[:-1]] for column in _numbers(run, skipped)]
    table = np.concatenate([np.zeros((len(run), 0)), *rows], axis=1, dtype=np.float64)
    hashes = [xxhash.xxh3_64_intdigest(row.tobytes()) for row in table]
    return np.asarray(np.array(hashes, np.uint64) * (run.lengths > 1))


def are_rich(run: Block, skipped: Sequence[str]) -> Array:
    """Whether each episode has numbers such as a sensor gives, and not only the simple fractions of a grid world."""
    columns, found = _numbers(run, skipped), []
    for start, stop in itertools.pairwise(run.bounds.tolist()):
        parts = (column[start:stop][:_MOST_ROWS].ravel() for column in columns)
        values = np.unique(np.concatenate([np.zeros(0), *parts], dtype=np.float64))
        values = values[np.abs(values) < 1e300]
        scaled = values[:: len(values) // _MOST_TRIED + 1] * _DENOMINATORS
        is_simple = (np.abs(scaled - np.rint(scaled)) <= _FLOAT32_ERROR * np.abs(scaled)).any(axis=0)
        # An encoder counts in whole ticks, and its values lie at all sorts of distances from each other.
        found.append(
            (~is_simple).sum() >= _LEAST_IRREGULAR or len(np.unique(np.log(np.diff(values)).round(2))) >= _LEAST_GAPS
        )
    return np.array(found, bool)
