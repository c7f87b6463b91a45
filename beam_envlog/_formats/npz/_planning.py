"""Tells the kinds of .npz file apart, by the names of their arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from beam_envlog._formats._reader import Found, Planning, Source
from beam_envlog._formats._segment import LostSegment, Segment
from beam_envlog._formats._shared import _episode_files
from beam_envlog._formats._shared._episode_files import FolderReader
from beam_envlog._formats.npz import _archive, _chunks, _dreamer, _ogbench
from beam_envlog._formats.npz._archive import Archive, Header
from beam_envlog._formats.npz._chunks import Chunk
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import Entry
from beam_envlog.errors import DamageError


class _Planned(NamedTuple):
    """`content` is an episode's segment, a chunk, or the source that a flat file is."""

    content: Any
    headers: Mapping[str, Header] = {}


def _plan_file(location: str, entry: Entry) -> _Planned | None:
    """Returns None for a file of another kind."""
    stamp = Stamp.of(location, entry)
    try:
        with _archive.naming_damage(stamp):
            headers = (archive := Archive(stamp)).headers()
            if headers.keys() >= _ogbench.KEYS and not headers.keys() & _ogbench.FOREIGN_KEYS:
                segments = list(_ogbench.segments_of(stamp, archive, headers))
                source = Source(location, segments, final_step="action", version="OGBench", moved=_ogbench.MOVED)
                return _Planned(source, headers)
            if not headers.keys() >= {"action", "reward"}:
                return None
            if _chunks.NAME.fullmatch(_files.basename(location)) and headers.keys() >= {"is_first", "is_last"}:
                return _Planned(Chunk.of(stamp, archive, headers), headers)
            # Without one of these, nothing shows that its rows are aligned as Dreamer's are.
            if not headers.keys() & {"discount", "is_first"}:
                return None
            return _Planned(_dreamer.EpisodeFile.of(stamp, archive, headers), headers)
    except DamageError as error:
        return _Planned(LostSegment.of_damage(location, error, _episode_files.episode_id(location)))


class NpzReader(FolderReader):
    def recognise(self, folder: str, files: Mapping[str, Entry]) -> Sequence[Found]:
        # macOS leaves a file that starts with ._ beside each real one.
        names = sorted(name for name in files if name.lower().endswith(".npz") and not name.startswith("._"))

        def plan(name: str) -> Found:
            return Found(location := _files.child(folder, name), _plan_file(location, files[name]))

        found = [one for one in _files.in_parallel(plan, names, _episode_files.threads_for(folder)) if one.detail]
        if found and all(isinstance(one.detail.content, LostSegment) for one in found) and len(names) == len(files):
            raise DamageError(f"{_files.shown(found[0].location)}: {found[0].detail.content.cause}. Restore the file.")
        return found if any(not isinstance(one.detail.content, LostSegment) for one in found) else []

    def plan_folder(self, folder: str, files: Sequence[Found], planning: Planning) -> list[Source]:
        contents = [one.detail.content for one in files]
        every_header = {name: header for one in files for name, header in one.detail.headers.items()}
        planning.notes += _archive.unreadable_note(folder, every_header)
        sources = [own for own in contents if isinstance(own, Source)]
        segments = [own for own in contents if isinstance(own, Segment)]
        version, moved = "Dreamer", _dreamer.MOVED
        if chunks := [own for own in contents if isinstance(own, Chunk)]:
            episodes = _chunks.episodes_in(chunks)
            segments += _chunks.segments_of(folder, episodes)
            version, moved = "DreamerV3", _chunks.MOVED
            if headless := sum(not episode.has_start for episode in episodes):
                planning.notes.append(
                    f"{_files.shown(folder)}: episodes whose first chunk is missing start at their first row that is "
                    f"there: {headless:,}."
                )
        if segments:
            sources.append(Source(folder, segments, final_step="filler", version=version, moved=moved))
        return sources
