"""Finds replay buffers: groups with arrays under data/, and the ends of the episodes in meta/episode_ends."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._formats import _edits, _manifest
from beam_envlog._formats._reader import Found, Planning, Reader, Source
from beam_envlog._formats._segment import Segment
from beam_envlog._formats._shared import _sidecar
from beam_envlog._formats._shared._pointers import refuse_pointer
from beam_envlog._formats._shared._sidecar import Sidecar
from beam_envlog._formats.zarr import _reading, _writing
from beam_envlog._formats.zarr._reading import Episodes, Field
from beam_envlog._formats.zarr._store import ARRAY_FILES, Group
from beam_envlog._formats.zarr._writing import ENDS
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files
from beam_envlog._system._limits import MAX_TABLE_ROWS
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import Entry
from beam_envlog.errors import _MalformedError

_ENDS_IN_ZIP = re.compile(rf"((?:[^/]+/)?){ENDS}/(?:\.zarray|zarr\.json)")
_SEGMENT_EPISODES = 4096
_MOST_META_BYTES = 64 << 20


class ZarrReader(Reader):
    own_files = re.compile(r"(.*/)?(\.z(group|attrs|metadata)|zarr\.json)")

    def recognise(self, folder: str, files: Mapping[str, Entry]) -> Sequence[Found]:
        if _files.path_of(folder).replace("\\", "/").endswith(f"/{ENDS}") and not files.keys().isdisjoint(ARRAY_FILES):
            return [Found(root := _files.parent(_files.parent(folder)), Group(root))]
        found = []
        for name in sorted(name for name in files if name.lower().endswith(".zarr.zip") and name[:2] != "._"):
            group = Group(location := _files.child(folder, name), Stamp.of(location, files[name]))
            refuse_pointer(location, files[name].size)
            with group.naming_damage():
                matches = list(filter(None, map(_ENDS_IN_ZIP.fullmatch, group.names())))
            found += [Found(location, group._replace(prefix=match[1])) for match in matches[:1]]
        return found

    def plan(self, found: Found, planning: Planning) -> Source:
        if found.manifest:
            return _plan_ours(found.location, found.manifest, planning)
        buffer = _Buffer(found.detail, planning)
        version = f"format {buffer.arrays[ENDS].metadata.zarr_format}"
        segments = list(buffer.segments(found.location))
        moved = "Each array under data/ is a field of that name. No row is moved."
        return Source(
            found.location, segments, Legend(), "action", buffer.metadata or None, version=version, moved=moved
        )


def _plan_ours(folder: str, manifest: Mapping[str, Any], planning: Planning) -> Source:
    schema, present = _manifest.schema_of(manifest), _files.list_files(folder)
    telling = [own for own in manifest["files"] if own["path"].endswith(".zarray") or f"{ENDS}/" in own["path"]]
    if is_edited := bool(_edits.changed_files(folder, telling, present, is_quick=True)):
        planning.notes.append(
            f"{_files.shown(folder)}: another program has changed this dataset, so it is read without the ids and the "
            "metadata that were written with it."
        )
    segments: list[Segment] = []
    for sidecar in _sidecar.listed(folder, manifest, planning.id):
        root = _files.join(folder, _writing.group_of(sidecar.split, len(manifest["splits"]) == 1))
        buffer = _Buffer(Group(root, has_every_chunk=not is_edited), planning)
        segments += buffer.segments(folder, schema, sidecar.split, None if is_edited else sidecar)
    return Source(folder, segments, schema.legend, "action", is_edited=is_edited)


class _Buffer:
    """What the metadata of one group says, held against its files."""

    def __init__(self, group: Group, planning: Planning) -> None:
        self._group, self._name, self._planning = group, _files.shown(group.location), planning
        with group.naming_damage():
            self._stamps, keys = self._listing()
            self._described = dict(self._arrays_among(keys))
            self.arrays = {path: group.array(path, described) for path, described in self._described.items()}
            self._bounds = self._read_bounds()
            self.metadata = group.attributes("") | group.attributes("meta")
            self._by_episode: dict[str, Array] = {}
            self._read_meta()
        self._warn_of_missing_chunks(keys)

    def _listing(self) -> tuple[tuple[Stamp, ...], list[str]]:
        group = self._group
        if group.archive:
            return (group.archive,), [key.removeprefix(group.prefix) for key in group.names() if not key.endswith("/")]
        listed = {top: _files.list_files(_files.child(group.location, top)) for top in ("data", "meta")}
        stamps = tuple(Stamp.of_folder(_files.child(group.location, top), files) for top, files in listed.items())
        return stamps, [f"{top}/{path}" for top, files in listed.items() for path in files]

    def _arrays_among(self, keys: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        for path, _, name in sorted(key.rpartition("/") for key in keys if key.endswith(ARRAY_FILES)):
            if name in ARRAY_FILES and path.startswith(("data/", "meta/")):
                described = json.loads(self._group.read(f"{path}/{name}") or b"")
                if described.get("node_type", "array") == "array":
                    yield path, described

    def _read_bounds(self) -> Array:
        ends = self.arrays[ENDS]
        if ends.ndim != 1 or ends.dtype.kind not in "iu" or ends.nbytes > _MOST_META_BYTES:
            raise _MalformedError(f"{ENDS} is no list of rows, or is past the limit of 8 million episodes")
        bounds = np.concatenate([[0], ends[...].astype(np.int64)])
        if (np.diff(bounds) < 0).any() or bounds[-1] > MAX_TABLE_ROWS:
            raise _MalformedError(f"{ENDS} does not rise from one episode to the next. Restore it")
        return bounds

    def _read_meta(self) -> None:
        for path, array in self.arrays.items():
            if path.startswith("meta/") and path != ENDS and array.nbytes <= _MOST_META_BYTES:
                name, values = path.removeprefix("meta/"), _reading.as_column(np.asarray(array[...]))
                if array.shape[:1] == (len(self._bounds) - 1,):
                    self._by_episode[name] = values
                else:
                    self.metadata[name] = values.tolist()
            elif path != ENDS and (path.startswith("meta/") or not array.shape):
                self._planning.notes.append(f"{self._name}: {path} is no field and no metadata, and is left out.")
            elif path != ENDS and (spare := array.shape[0] - int(self._bounds[-1])) > 0:
                self._planning.notes.append(
                    f"{self._name}: {spare:,} rows of {path} follow the last episode, and are left out."
                )

    def _warn_of_missing_chunks(self, keys: Collection[str]) -> None:
        """A writer may leave out a chunk that holds only the fill value, and so may a download that broke off."""
        stored: Counter[str] = Counter()
        for key in keys:
            if key.rpartition("/")[2][:1].isdigit() or key.rpartition("/")[2].startswith("c."):
                stored.update(path for path in self.arrays if key.startswith(f"{path}/"))
        for path, array in self.arrays.items() if not self._group.has_every_chunk else ():
            due = math.prod(-(-size // step) for size, step in zip(array.shape, array.shards or array.chunks))
            if array.shape and stored[path] < due:
                self._planning.notes.append(
                    f"{self._name}: {due - stored[path]:,} of the {due:,} chunks of {path} are not stored, so their "
                    f"values are {array.fill_value}. If that is not meant, download or copy it again."
                )

    def segments(
        self, source: str, schema: Schema | None = None, split: str | None = None, sidecar: Sidecar | None = None
    ) -> Iterator[Segment]:
        """A dataset of ours has a `schema`, which says how its arrays were nested."""
        paths = {f"data/{name}": path for name, (path, _) in _writing.arrays_of(schema).items()} if schema else {}
        fields = [
            Field(
                key,
                paths.get(key, tuple(key.split("/")[1:])),
                self._described[key],
                _reading.row_bytes(array),
                array.chunks[0],
            )
            for key, array in self.arrays.items()
            if key.startswith("data/") and array.shape
        ]
        for first in range(0, len(self._bounds) - 1, _SEGMENT_EPISODES):
            bounds = self._bounds[first : first + _SEGMENT_EPISODES + 1]
            rows = int(bounds[-1] - bounds[0])
            yield Episodes(
                location=self._group.location,
                source=source,
                stamps=self._stamps,
                num_episodes=len(bounds) - 1,
                num_steps=rows,
                stored_bytes=sum(stamp.size for stamp in self._stamps) * rows // max(int(self._bounds[-1]), 1),
                decoded_bytes=max(1, rows * sum(field.row_bytes for field in fields)),
                split=split,
                legend=schema.legend if schema else Legend(),
                group=self._group,
                name=_files.basename(self._group.location).removesuffix(".zip"),
                fields=fields,
                bounds=bounds,
                first_number=first,
                metadata={name: own[first : first + _SEGMENT_EPISODES] for name, own in self._by_episode.items()},
                sidecar=sidecar,
            )
