"""Tells the kinds of .npz file apart, by the names of their arrays."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from beam_envlog._formats._reader import Found, Planning, Source
from beam_envlog._formats._segment import LostSegment, Segment
from beam_envlog._formats._shared import _episode_files
from beam_envlog._formats._shared._episode_files import FolderReader
from beam_envlog._formats.npz import _archive, _chunks, _dreamer, _ogbench
from beam_envlog._formats.npz._archive import Archive
from beam_envlog._formats.npz._chunks import ChunkFile
from beam_envlog._model._legend import Legend
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import DamageError

_RECORDING = re.compile(r".*\d(-val)?\.npz", re.IGNORECASE)  # All the kinds end their names in a number.


class _Planned(NamedTuple):
    """`content` is an episode's segment, a chunk, or the source that a flat file is."""

    content: Any
    is_stray: bool = False  # It has only some of an episode's arrays, and so counts only beside whole ones.


def _plan_file(location: str, entry: FileInfo) -> _Planned | None:
    """Returns None for a file of another kind."""
    stamp = Stamp.of(location, entry)
    try:
        with _archive.naming_damage(stamp):
            headers = (archive := Archive(stamp)).headers()
            if headers.keys() >= _ogbench.KEYS and not headers.keys() & _ogbench.FOREIGN_KEYS:
                segments = list(_ogbench.segments_of(stamp, archive, headers))
                source = Source(
                    location, segments, segments[0].legend, final_step="action", version="OGBench", moved=_ogbench.MOVED
                )
                return _Planned(source)
            if not headers.keys() & {"action", "reward"}:
                return None
            has_both = headers.keys() >= {"action", "reward"}
            if has_both and _chunks.NAME.fullmatch(_files.basename(location)) and {"is_first", "is_last"} <= {*headers}:
                return _Planned(ChunkFile.of(stamp, archive, headers))
            # Without one of these, nothing shows that its rows are aligned as Dreamer's are.
            if has_both and headers.keys() & {"discount", "is_first"}:
                return _Planned(_dreamer.EpisodeFile.of(stamp, headers))
            cause = DamageError("it lacks one of action, reward, and discount or is_first, which the others here have")
            lost = LostSegment.of_damage(location, cause, _episode_files.episode_id(location))
            return _Planned(lost, is_stray=True) if _RECORDING.fullmatch(_files.path_of(location)) else None
    except DamageError as error:
        return _Planned(LostSegment.of_damage(location, error, _episode_files.episode_id(location)))


def _without_unreadable(content: Any) -> Any:
    """For `verify`, to which an array that is not read is no damage."""
    if isinstance(content, Source):
        return content._replace(segments=list(map(_without_unreadable, content.segments)))
    if isinstance(content, ChunkFile):
        return content._replace(unreadable=())
    return content if isinstance(content, LostSegment) else replace(content, unreadable=())


class NpzReader(FolderReader):
    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        # macOS leaves a file that starts with ._ beside each real one.
        names = sorted(name for name in files if name.lower().endswith(".npz") and not name.startswith("._"))

        starts = 0

        def plan(name: str) -> Found:
            nonlocal starts
            planned = _plan_file(location := _files.child(folder, name), files[name])
            if planned and isinstance(chunk := planned.content, ChunkFile):
                starts += max(len(chunk.firsts), len(chunk.lasts))
                if starts > _chunks.MOST_EPISODES:
                    limit = f"{_chunks.MOST_EPISODES:,} episodes"
                    raise DamageError(f"{_files.shown(folder)}: its chunks are past the limit of {limit}.")
            return Found(location, planned)

        found = [one for one in _files.in_parallel(plan, names, _episode_files.threads_for(folder)) if one.detail]
        if not any(isinstance(one.detail.content, ChunkFile | _dreamer.EpisodeFile) for one in found):
            found = [one for one in found if not one.detail.is_stray]
        if found and all(isinstance(one.detail.content, LostSegment) for one in found) and len(names) == len(files):
            raise DamageError(f"{_files.shown(found[0].location)}: {found[0].detail.content.cause}. Restore the file.")
        is_known = (
            not isinstance(one.detail.content, LostSegment) or _RECORDING.fullmatch(_files.path_of(one.location))
            for one in found
        )
        return found if any(is_known) else []

    def plan_folder(self, folder: str, files: Sequence[Found], planning: Planning) -> list[Source]:
        contents = [one.detail.content for one in files]
        if planning.is_thorough:
            contents = list(map(_without_unreadable, contents))
        sources = [own for own in contents if isinstance(own, Source)]
        segments = [own for own in contents if isinstance(own, Segment)]
        version, moved = "Dreamer", _dreamer.MOVED
        if chunks := [own for own in contents if isinstance(own, ChunkFile)]:
            segments += _chunks.segments_of(folder, _chunks.episodes_in(chunks))
            version, moved = "DreamerV3", _chunks.MOVED
        if segments:
            legend = functools.reduce(Legend.union, dict.fromkeys(segment.legend for segment in segments))
            sources.append(Source(folder, segments, legend, final_step="filler", version=version, moved=moved))
        return sources
