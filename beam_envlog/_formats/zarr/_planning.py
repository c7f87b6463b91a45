"""Finds replay buffers: groups with arrays under data/, and the ends of the episodes in meta/episode_ends."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from beam_envlog._formats import _manifest
from beam_envlog._formats._reader import Found, Planning, Reader, Source, refuse_pointer
from beam_envlog._formats._segment import Segment
from beam_envlog._formats.parquet import _sidecar
from beam_envlog._formats.zarr import FORMAT, _buffer, _recorders, _videos, _writing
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
_VIDEO_IN_ZIP = re.compile(rf"(.*/)?{_videos.FOLDER}/\d+/[^/]+\.mp4")
_CACHE = re.compile(r"[0-9a-f]{32}\.zarr\.zip")
_LASTING = ("description", "license", "citation", "robot_type")  # No edit of the values makes these untrue.


class ZarrReader(Reader):
    own_files = re.compile(r"(.*/)?(\.z(group|attrs|metadata)|zarr\.json)")

    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        if _files.path_of(folder).replace("\\", "/").endswith(f"/{ENDS}") and not files.keys().isdisjoint(ARRAY_FILES):
            return [Found(root := _files.parent(_files.parent(folder)), [Group(root)])]
        names = sorted(name for name in files if name.lower().endswith(".zip") and name[:2] != "._")
        return [found for name in names if (found := _in_zip(_files.child(folder, name), files[name]))]

    def plan_all(self, found: Sequence[Found], planning: Planning) -> list[Source]:
        locations = {one.location for one in found}
        caches = [
            one
            for one in found
            if _CACHE.fullmatch(_files.basename(one.location))
            and _files.child(_files.parent(one.location), _videos.RECORDED_BUFFER) in locations
        ]
        planning.notes += [
            f"{_files.shown(one.location)}: it is left out, as it is diffusion_policy's copy of the recording beside "
            "it."
            for one in caches
        ]
        return super().plan_all([one for one in found if one not in caches], planning)

    def plan(self, found: Found, planning: Planning) -> Source:
        if found.manifest:
            return _plan_ours(found.detail or Group(found.location), found.manifest, planning)
        if len(found.detail) > 1:
            raise UsageError(
                f"{_files.shown(found.location)}: it holds {len(found.detail)} replay buffers. Unpack it, and name "
                "those that you want."
            )
        buffer = Buffer(found.detail[0], _written_as_split(found.detail[0]))
        if not buffer.num_rows:
            planning.flaws.append(f"{_files.shown(found.location)}: it holds no steps")
        version = f"format {buffer.arrays[ENDS].metadata.zarr_format}"
        videos = _videos.beside(found.location, buffer.bounds, buffer.times, buffer.field_shapes)
        legend = _recorders.legend_of(buffer, has_videos=videos is not None)
        segments = list(buffer.segments(found.location, legend=legend, videos=videos))
        moved = "Each array under data/ is a field of that name. No row is moved."
        if videos:
            moved += f" Each row has the frames of its time in {_videos.FOLDER}/."
        return Source(found.location, segments, legend, "action", buffer.metadata or None, version=version, moved=moved)


def _in_zip(location: str, entry: FileInfo) -> Found | None:
    """Other people's zip files count only as *.zarr.zip, since a download often lies beside what it was unpacked to."""
    is_ours = _manifest.is_manifest(location)
    if not is_ours and not _files.path_of(location).lower().endswith(".zarr.zip"):
        return None
    group = Group(location, Stamp.of(location, entry))
    if is_ours and (manifest := _manifest.read_manifest(location))["format"] == FORMAT.name:
        return Found(location, group, manifest)
    refuse_pointer(location, entry.size)
    with group.naming_damage():
        members = group.sizes()
    prefixes = sorted({match[1] for match in map(_ENDS_IN_ZIP.fullmatch, members) if match})
    if prefixes and any(map(_VIDEO_IN_ZIP.fullmatch, members)):
        raise UsageError(
            f"{_files.shown(location)}: its cameras are videos, which are not read in a zip file. Unpack it."
        )
    return Found(location, [group._replace(prefix=prefix) for prefix in prefixes]) if prefixes else None


def _written_as_split(group: Group) -> dict[str, Mapping[str, Any]]:
    """One split of a dataset of ours can be named by itself, and its hashes then lie in the folder above."""
    above = _files.parent(group.location)
    if group.archive or not _files.path_of(group.location).endswith(".zarr") or not _manifest.is_manifest(above):
        return {}
    return _buffer.files_in(_manifest.read_manifest(above), _files.basename(group.location))


def _plan_ours(root: Group, manifest: Mapping[str, Any], planning: Planning) -> Source:
    folder, schema, buffers = root.location, _manifest.schema_of(manifest), []
    paths = {f"data/{name}": path for name, (path, _) in _writing.arrays_of(schema).items()}
    for sidecar in _sidecar.listed(folder, manifest, planning.id, root.unpack if root.archive else None):
        name = _writing.group_of(sidecar.split, len(manifest["splits"]) == 1)
        group = root._replace(prefix=f"{name}/".lstrip("/")) if root.archive else Group(_files.join(folder, name))
        buffers.append((Buffer(group, _buffer.files_in(manifest, name)), sidecar))
    edited = {key for buffer, _ in buffers for key in buffer.edited}
    legend = _legend_after_edit(schema, [paths[key] for key in edited & paths.keys()]) if edited else schema.legend
    segments, metadata = list[Segment](), dict[str, Any]()
    for buffer, sidecar in buffers:
        if buffer.edited:
            planning.notes.append(
                f"{buffer.name}: another program has changed {', '.join(sorted(buffer.edited))}, so the buffer is "
                "read as it is now, without the ids, endings and metadata that were written with it."
            )
            planning.flaws.append(planning.notes[-1])
        segments += buffer.segments(folder, paths, legend, sidecar.split, None if buffer.edited else sidecar)
        metadata |= {sidecar.split: buffer.metadata} if buffer.metadata and len(buffers) > 1 else buffer.metadata
    return Source(folder, segments, legend, "action", metadata or None, is_edited=bool(edited or metadata))


def _legend_after_edit(schema: Schema, edited: Collection[_tree.Path]) -> Legend:
    """An edit may have changed the rate, and the order or the meaning of the values that it touched."""
    legend = schema.legend.without_notes(METADATA, *map(_tree.name_of, edited))
    return legend.replace(dataset=tuple(entry for entry in legend.dataset if entry[0] in _LASTING))
