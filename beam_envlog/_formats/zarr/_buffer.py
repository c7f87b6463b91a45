"""What the metadata of one replay buffer says, held against its files."""

import contextlib
import functools
import itertools
import json
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._segment import LostSegment, Segment
from beam_envlog._formats._shared import _names
from beam_envlog._formats.parquet._sidecar import Sidecar
from beam_envlog._formats.zarr import _codecs, _gaps, _reading
from beam_envlog._formats.zarr._reading import BufferEpisodes, StoredArray
from beam_envlog._formats.zarr._store import ARRAY_FILES, CHANGED, IF_MEANT, Chunks, Group, chunk_bytes, short_digest
from beam_envlog._formats.zarr._videos import Videos
from beam_envlog._formats.zarr._writing import ENDS
from beam_envlog._model import _columns, _rows, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import FLAGS, TIMESTAMP, Legend
from beam_envlog._system import _files
from beam_envlog._system._limits import MAX_CHUNK_BYTES, MAX_FIELDS, MAX_TABLE_ROWS
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import DamageError, _MalformedError

_SEGMENT_EPISODES = 4096
_FILMED_SEGMENT_EPISODES = 16  # Each reading looks whether any video of its segment has changed.
_MOST_FLAG_BYTES = 64 << 20  # A larger array of flags is not compared with ours, and is kept beside them.
# Each of these limits holds for all of a buffer.
_MOST_JSON_BYTES = 16 << 20
_MOST_META_BYTES = 64 << 20
_MOST_META_VALUES = 4 << 20  # These become Python objects. Of episodes' own values, those of one segment count.
_PAST_META_LIMIT = f"its metadata is past the limit of {_MOST_META_BYTES >> 20} MiB or 4 million values"


class Buffer:
    def __init__(self, group: Group, written: Mapping[str, Mapping[str, Any]]) -> None:
        """If we wrote it, `written` has the manifest's entries for its files."""
        self._group, self.name = group, _files.shown(group.location)
        with group.naming_damage():
            self._stamps, sizes = self._listing()
            digests, self.edited = _changes_in(group, written, sizes) if written else ({}, frozenset[str]())
            self._described, attributes = self._read_json(sizes)
            self._chunks = {path: Chunks(digests.get(path, {})) for path in self._described}
            self.arrays = {path: self._open(path) for path in self._described}
            self.bounds = self._read_bounds()
            self.num_rows = int(self.bounds[-1])
            self._field_keys = [key for key, array in self.arrays.items() if key.startswith("data/") and array.shape]
            if self.num_rows and not self._field_keys:
                raise _MalformedError("it has episode_ends, and no array under data/. Download or copy it again.")
            self._allow_gaps(sizes)
            self._by_episode: dict[str, Array] = {}
            self.metadata: dict[str, Any] = {}
            self._read_meta(attributes)

    def _listing(self) -> tuple[tuple[Stamp, ...], dict[str, int]]:
        group = self._group
        if group.archive:
            return (group.archive,), {key: size for key, size in group.sizes().items() if key[:5] in ("data/", "meta/")}
        listed = {top: _files.list_files(_files.child(group.location, top)) for top in ("data", "meta")}
        stamps = tuple(Stamp.of_folder(_files.child(group.location, top), files) for top, files in listed.items())
        return stamps, {f"{top}/{path}": own.size for top, files in listed.items() for path, own in files.items()}

    def _read_json(self, sizes: Mapping[str, int]) -> tuple[dict[str, dict[str, Any]], dict[str, dict[str, Any]]]:
        """By their paths, the arrays' descriptions, and the attributes of arrays and groups."""
        names = (*ARRAY_FILES, ".zattrs")
        keys = [".zattrs", "zarr.json", *sorted(key for key in sizes if key.rpartition("/")[2] in names)]
        if len(keys) > MAX_FIELDS:
            raise _MalformedError(f"it is past the limit of {MAX_FIELDS:,} arrays and groups")
        arrays, attributes, left = {}, {}, _MOST_JSON_BYTES
        for key in keys:
            if (size := sizes[key] if key in sizes else self._group.size(key)) is None:
                continue
            if (left := left - size) < 0:
                raise _MalformedError(f"its JSON files are past the limit of {_MOST_JSON_BYTES >> 20} MiB")
            (path, _, name), content = key.rpartition("/"), dict(json.loads(self._group.read(key) or b""))
            if own := content if name == ".zattrs" else content.pop("attributes", None):
                attributes[path] = dict(own)
            if name in ARRAY_FILES and "/" in path and content.get("node_type", "array") == "array":
                arrays[path] = content
        return dict(sorted(arrays.items())), attributes

    def _open(self, path: str) -> Any:
        array = self._group.array(path, self._described[path], self._chunks[path])
        if chunk_bytes(array) > MAX_CHUNK_BYTES:
            raise _MalformedError(f"the chunks of {path} are past the limit of 2 GiB")
        return array

    def _read_bounds(self) -> Array:
        ends = self.arrays[ENDS]
        if ends.ndim != 1 or ends.dtype.kind not in "iu" or max(ends.size * 8, chunk_bytes(ends)) > _MOST_META_BYTES:
            raise _MalformedError(f"{ENDS} is no list of rows, or is past the limit of 8 million episodes")
        bounds = np.concatenate([[0], ends[...].astype(np.int64)])
        if (np.diff(bounds) < 0).any() or bounds[-1] > MAX_TABLE_ROWS:
            raise _MalformedError(f"{ENDS} does not rise from one episode to the next. Restore it")
        return bounds

    def _allow_gaps(self, sizes: Mapping[str, int]) -> None:
        """A writer may leave out a chunk that holds only the fill value, and so may a download that broke off."""
        places: dict[str, list[_gaps.ChunkPosition]] = {path: [] for path in self.arrays}
        for key in sizes:
            path = key
            while path and path not in places:
                path = path.rpartition("/")[0]
            if path and (place := _gaps.place_of(key[len(path) + 1 :])):
                places[path].append(place)
            elif not path and _gaps.place_of(key.rpartition("/")[2]):
                raise _MalformedError(
                    f"the chunk {key} has no .zarray or zarr.json to describe it. Download or copy the buffer again."
                )
        search = _gaps.FillSearch()
        for path, array in self.arrays.items():
            rows = self.num_rows if path.startswith("data/") else MAX_TABLE_ROWS
            if fillable := search.fillable(array, places[path], rows):
                self._chunks[path] = self._chunks[path]._replace(fillable=fillable)
                self.arrays[path] = self._open(path)

    def _read_meta(self, attributes: dict[str, dict[str, Any]]) -> None:
        others = self.arrays.keys() - {ENDS, *self._field_keys}
        arrays, count = {path: self.arrays[path] for path in sorted(others)}, len(self.bounds) - 1
        shapes = (
            (min(count, _SEGMENT_EPISODES), *own.shape[1:]) if own.shape[:1] == (count,) else own.shape
            for own in arrays.values()
        )
        values = sum(sum(itertools.accumulate(shape, operator.mul)) for shape in shapes)
        if (
            values > _MOST_META_VALUES
            or sum(max(own.nbytes, chunk_bytes(own)) for own in arrays.values()) > _MOST_META_BYTES
        ):
            raise _MalformedError(_PAST_META_LIMIT)
        left, shared = _MOST_META_BYTES, list[tuple[str, Any]]()
        for path, array in arrays.items():
            name, column = path.removeprefix("meta/"), _reading.as_column(np.asarray(array[...]))
            if (left := left - _columns.size_in_bytes(column.ravel())) < 0:  # Text shows its size only now.
                raise _MalformedError(_PAST_META_LIMIT)
            if array.shape[:1] == (count,):
                self._by_episode[name] = column
            else:
                shared.append((name, column.tolist()))
        shared += [*attributes.pop("meta", {}).items(), *attributes.pop("", {}).items(), *attributes.items()]
        taken = {name for name, _ in shared}
        for name, value in shared:
            taken.add(free := _names.free_name(name, taken) if name in self.metadata else name)
            self.metadata[free] = value

    @functools.cached_property
    def field_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of one row of each array under data/."""
        return {key.removeprefix("data/"): tuple(self.arrays[key].shape[1:]) for key in self._field_keys}

    def first_rows(self, name: str, count: int) -> Array | None:
        """It is None unless they are numbers that can be read. Reading the episodes will name any damage."""
        array = self.arrays[key := f"data/{name}"]
        with contextlib.suppress(DamageError), self._group.naming_damage(key):
            return np.asarray(array[:count], np.float64) if array.dtype.kind in "iuf" else None
        return None

    @functools.cached_property
    def times(self) -> Array | None:
        """The time of each row, if the buffer has that."""
        if self.field_shapes.get(TIMESTAMP) not in ((), (1,)) or self.num_rows * 8 > _MOST_META_BYTES:
            return None
        times = self.first_rows(TIMESTAMP, self.num_rows)
        return times.ravel() if times is not None and len(times) == self.num_rows else None

    def _is_our_flag(self, key: str) -> bool:
        """Whether this array says just what the flag of its name will."""
        array = self.arrays[key]
        if array.ndim != 1 or array.dtype.kind not in "biuf" or array.nbytes > _MOST_FLAG_BYTES:
            return False
        if array.shape[0] < self.num_rows:
            return False
        try:
            with self._group.naming_damage(key):
                stored, bounds = array[: self.num_rows], np.unique(self.bounds)
        except DamageError:  # Reading its episodes will say so.
            return False
        return np.array_equal(stored, _rows.new_flags(bounds, stored[bounds[1:] - 1] != 0)[key.removeprefix("data/")])

    def _fields(self, known: Mapping[str, _tree.Path]) -> list[StoredArray]:
        keys = sorted(self._field_keys, key=lambda key: key not in known)
        wanted = {key: known.get(key, tuple(key.split("/")[1:])) for key in keys}
        flags = {key: path for key, path in wanted.items() if path[0] in FLAGS[:3] and len(path) == 1}
        flags = {key: path for key, path in flags.items() if self._is_our_flag(key)}
        paths = _names.free_paths({key: wanted[key] for key in keys if key not in flags}, FLAGS[:3]) | flags
        return [
            StoredArray(
                key,
                paths[key],
                self._described[key],
                self._chunks[key],
                _reading.row_bytes(array := self.arrays[key]),
                array.chunks[0],
                tells_ending=wanted[key] == ("is_terminal",)
                and array.dtype.kind in "biuf"
                and math.prod(array.shape[1:]) == 1,
            )
            for key in self._field_keys
        ]

    def segments(
        self,
        source: str,
        paths: Mapping[str, _tree.Path] = {},
        legend: Legend = Legend(),  # noqa: B008
        split: str | None = None,
        sidecar: Sidecar | None = None,
        videos: Videos | None = None,
    ) -> Iterator[Segment]:
        """A dataset of ours has `paths`, which say how its arrays were nested."""
        fields, count = self._fields(paths), len(self.bounds) - 1
        name = _files.basename(self._group.location).removesuffix(".zip")
        step, cameras = (_FILMED_SEGMENT_EPISODES, videos.cameras.values()) if videos else (_SEGMENT_EPISODES, [])
        row_bytes = sum(field.row_bytes for field in fields) + sum(camera.row_bytes for camera in cameras)
        for first in range(0, count, step):
            bounds, own_videos = self.bounds[first : first + step + 1], videos and videos.part(first, first + step)
            rows, filmed = int(bounds[-1] - bounds[0]), tuple(own_videos.files.values()) if own_videos else ()
            yield BufferEpisodes(
                location=self._group.location,
                source=source,
                stamps=(*self._stamps, *filmed),
                num_episodes=len(bounds) - 1,
                num_steps=rows,
                stored_bytes=sum(stamp.size for stamp in self._stamps) * rows // max(self.num_rows, 1)
                + sum(stamp.size for stamp in filmed),
                decoded_bytes=max(1, rows * row_bytes),
                split=split,
                legend=legend,
                group=self._group,
                name=name,
                fields=fields,
                bounds=bounds,
                first_number=first,
                metadata={key: own[first : first + step] for key, own in self._by_episode.items()},
                sidecar=sidecar,
                videos=own_videos,
            )
        longest = max(self._field_keys, key=lambda key: self.arrays[key].shape[0], default=None)
        if longest and (spare := self.arrays[longest].shape[0] - self.num_rows) > 0:
            cause = f"{spare:,} rows of {longest} follow the last episode, and {ENDS} has no end for them"
            yield LostSegment.of(self._group.location, 1, split, cause, ids=[f"{name}/{count}"], source=source)


class _ChunkChanges(NamedTuple):
    digests: Mapping[str, Mapping[str, int]]  # For each array, those of the chunks that no program has written anew.
    edited: frozenset[str]  # These arrays were changed or added.


def files_in(manifest: Mapping[str, Any], folder: str) -> dict[str, Mapping[str, Any]]:
    """The manifest's entries for the arrays of the group in this folder, by their paths in the group."""
    prefix = f"{folder}/".lstrip("/")
    tops = (f"{prefix}data/", f"{prefix}meta/")
    own = (file for file in manifest["files"] if file["path"].startswith(tops) and not file.get("carried"))
    return {file["path"].removeprefix(prefix): file for file in own if not file["path"].endswith("/.zgroup")}


def _changes_in(group: Group, written: Mapping[str, Mapping[str, Any]], sizes: Mapping[str, int]) -> _ChunkChanges:
    """`sizes` are those of the files that are there. Chunks are checked when they are read."""
    edited = {
        key.rpartition("/")[0]
        for key in sizes.keys() | written.keys()
        if key.endswith(ARRAY_FILES) and _is_described_anew(group, key, written.get(key), sizes.get(key))
    }
    digests: dict[str, dict[str, int]] = {}
    for key, file in written.items():
        path, _, name = key.rpartition("/")
        is_resized = sizes.get(key, file["size"]) != file["size"]
        if is_resized and (path in edited or _codecs.blosc_size(group.read(key, 0, 16) or b"") == sizes[key]):
            edited.add(path)
        elif name not in ARRAY_FILES:
            digests.setdefault(path, {})[name] = int(file["sha256"][:16], 16)
    return _ChunkChanges(digests, frozenset(edited))


def _is_described_anew(group: Group, key: str, file: Mapping[str, Any] | None, size: int | None) -> bool:
    if file is None:
        return True
    if size is None:
        raise _MalformedError(f"{key} is missing. Restore it from a copy. {IF_MEANT}.")
    if size == file["size"] and short_digest(group.read(key) or b"") != int(file["sha256"][:16], 16):
        raise _MalformedError(f"{key} {CHANGED}. {IF_MEANT}.")
    return bool(size != file["size"])
