"""Finds replay buffers: groups with arrays under data/, and the ends of the episodes in meta/episode_ends."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from beam_envlog._formats import _manifest
from beam_envlog._formats._reader import Found, Planning, Reader, Source, refuse_pointer
from beam_envlog._formats._segment import Segment
from beam_envlog._formats.parquet import _sidecar
from beam_envlog._formats.zarr import _buffer, _writing
from beam_envlog._formats.zarr._buffer import Buffer
from beam_envlog._formats.zarr._store import ARRAY_FILES, Group
from beam_envlog._formats.zarr._writing import ENDS
from beam_envlog._model import _tree
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import UsageError

_ENDS_IN_ZIP = re.compile(rf"((?:[^/]+/)?){ENDS}/(?:\.zarray|zarr\.json)")
_LASTING = ("description", "license", "citation", "robot_type")  # No edit of the values makes these untrue.


class ZarrReader(Reader):
    own_files = re.compile(r"(.*/)?(\.z(group|attrs|metadata)|zarr\.json)")

    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        if _files.path_of(folder).replace("\\", "/").endswith(f"/{ENDS}") and not files.keys().isdisjoint(ARRAY_FILES):
            return [Found(root := _files.parent(_files.parent(folder)), [Group(root)])]
        found = []
        for name in sorted(name for name in files if name.lower().endswith(".zarr.zip") and name[:2] != "._"):
            group = Group(location := _files.child(folder, name), Stamp.of(location, files[name]))
            refuse_pointer(location, files[name].size)
            with group.naming_damage():
                prefixes = sorted({match[1] for match in map(_ENDS_IN_ZIP.fullmatch, group.sizes()) if match})
            if prefixes:
                found.append(Found(location, [group._replace(prefix=prefix) for prefix in prefixes]))
        return found

    def plan(self, found: Found, planning: Planning) -> Source:
        if found.manifest:
            return _plan_ours(found.location, found.manifest, planning)
        if len(found.detail) > 1:
            raise UsageError(
                f"{_files.shown(found.location)}: it holds {len(found.detail)} replay buffers. Unpack it, and name "
                "those that you want."
            )
        buffer = Buffer(found.detail[0], _written_as_split(found.detail[0]))
        if not buffer.num_rows:
            planning.flaws.append(f"{_files.shown(found.location)}: it holds no steps")
        version = f"format {buffer.arrays[ENDS].metadata.zarr_format}"
        segments = list(buffer.segments(found.location))
        moved = "Each array under data/ is a field of that name. No row is moved."
        return Source(
            found.location, segments, Legend(), "action", buffer.metadata or None, version=version, moved=moved
        )


def _written_as_split(group: Group) -> dict[str, Mapping[str, Any]]:
    """One split of a dataset of ours can be named by itself, and its hashes then lie in the folder above."""
    above = _files.parent(group.location)
    if group.archive or not group.location.endswith(".zarr") or not _manifest.is_manifest(above):
        return {}
    return _buffer.files_in(_manifest.read_manifest(above), _files.basename(group.location))


def _plan_ours(folder: str, manifest: Mapping[str, Any], planning: Planning) -> Source:
    schema, buffers = _manifest.schema_of(manifest), []
    paths = {f"data/{name}": path for name, (path, _) in _writing.arrays_of(schema).items()}
    for sidecar in _sidecar.listed(folder, manifest, planning.id):
        name = _writing.group_of(sidecar.split, len(manifest["splits"]) == 1)
        buffers.append((Buffer(Group(_files.join(folder, name)), _buffer.files_in(manifest, name)), sidecar))
    edited = {key for buffer, _ in buffers for key in buffer.edited}
    legend = _legend_after_edit(schema, [paths[key] for key in edited & paths.keys()]) if edited else schema.legend
    segments, metadata = list[Segment](), dict[str, Any]()
    for buffer, sidecar in buffers:
        if buffer.edited:
            planning.notes.append(
                f"{buffer.name}: another program has changed {', '.join(sorted(buffer.edited))}, so the buffer is "
                "read as it is now, without the ids, endings and metadata that were written with it."
            )
        segments += buffer.segments(folder, paths, legend, sidecar.split, None if buffer.edited else sidecar)
        metadata |= {sidecar.split: buffer.metadata} if buffer.metadata and len(buffers) > 1 else buffer.metadata
    return Source(folder, segments, legend, "action", metadata or None, is_edited=bool(edited or metadata))


def _legend_after_edit(schema: Schema, edited: Collection[_tree.Path]) -> Legend:
    """An edit may have changed the rate, and the order or the meaning of the values that it touched."""
    legend = schema.legend.without_notes(METADATA, *map(_tree.name_of, edited))
    return legend.replace(dataset=tuple(entry for entry in legend.dataset if entry[0] in _LASTING))
