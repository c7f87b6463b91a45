"""Finds recordings, and plans them from their indexes and first messages. Those of one folder are one source."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from beam_envlog._formats._reader import Found, Planning, Reader, Source, Verdict, refuse_pointer
from beam_envlog._formats._segment import LostSegment, Segment
from beam_envlog._formats._shared import _episode_files
from beam_envlog._formats.ros import EPISODE_TOPIC, _choosing, _overview, containers
from beam_envlog._formats.ros._choosing import Chooser, OpenChoiceError, naming
from beam_envlog._formats.ros._reading import RecordedEpisodes
from beam_envlog._formats.ros.containers import Recording
from beam_envlog._model._legend import Legend
from beam_envlog._model._streams import SECOND
from beam_envlog._system import _files, _installation
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import DamageError, UsageError

_FILE = re.compile(r"(?!\._)(.*)\.(mcap|bag|bag\.active|db3)", re.IGNORECASE | re.DOTALL)
_METADATA = "metadata.yaml"
_LONGEST_SEAM = SECOND // 2
_CUT_OFF = "the recording was cut off, and is read as far as it goes."


def _is_rosbag2(folder: str) -> bool:
    location = _files.child(folder, _METADATA)
    return _files.kind(location) == "file" and b"rosbag2_bagfile_information" in _files.read(location, 0, 4096)


def _name_of(location: str) -> str:
    name = _files.basename(location)
    return f"{_files.basename(_files.parent(location))}/{match[1] if (match := _FILE.fullmatch(name)) else name}"


def _opened(found: Found) -> Recording | DamageError:
    for module in ("mcap", "rosbags"):
        _installation.require(module, "Reading ROS recordings")
    try:
        if found.detail:
            refuse_pointer(found.location, found.detail.size)
        return containers.open_recording(found.location)
    except DamageError as error:
        return error


def _is_split(folder: str, files: Mapping[str, FileInfo]) -> bool:
    """A recorder that was killed leaves parts without metadata.yaml. Unlike episodes, each starts as the last ends."""
    stem = re.escape(_files.basename(folder))
    names = [name for name in files if _FILE.fullmatch(name.removesuffix(".zstd"))]
    if not names or not all(re.fullmatch(rf"{stem}_\d+\.(mcap|db3)(\.zstd)?", name) for name in names):
        return False
    if any(name.endswith(".zstd") for name in names):
        return True
    if len(names) < 2 or not isinstance(recording := _opened(Found(folder)), Recording):
        return False
    parts = [part for part in recording.parts if any(topic.count for topic in part.topics.values())]
    return all(abs(later.start - part.end) < _LONGEST_SEAM for part, later in itertools.pairwise(parts))


def _segment(recording: Recording, planning: Planning) -> Segment:
    stamps = tuple(Stamp.of(location, _files.entry(location)) for location in recording.files)
    chooser, size = Chooser(recording, planning.options), sum(stamp.size for stamp in stamps)
    with naming(recording):
        choice, runs = chooser.choice(), chooser.runs()
    return RecordedEpisodes(
        location=recording.location,
        source=_files.parent(recording.location),
        stamps=stamps,
        num_episodes=1 if runs is None else len(runs),
        stored_bytes=size,
        decoded_bytes=size,
        legend=choice.legend,
        recording=recording,
        choice=choice,
        runs=runs,
        name=_name_of(recording.location),
        plan_id=planning.id,
    )


def _source(folder: str, opened: Mapping[str, Recording | DamageError], planning: Planning) -> Source:
    refusals = []

    def planned(location: str) -> Segment | None:
        try:
            if isinstance(recording := opened[location], DamageError):
                raise recording
            if not any(topic.count for topic in recording.topics.values()):
                raise DamageError("the recording has no messages")
            return _segment(recording, planning)
        except DamageError as error:
            return LostSegment.of_damage(location, error, _name_of(location))
        except OpenChoiceError as error:
            refusals.append(str(error))
            return None

    segments = list(filter(None, _files.in_parallel(planned, list(opened), _episode_files.threads_for(folder))))
    whole = [segment for segment in segments if isinstance(segment, RecordedEpisodes)]
    for own in whole:
        name, marker = _files.shown(own.location), planning.options.get(EPISODE_TOPIC.key)
        planning.notes += [f"{name}: {_CUT_OFF}"] * own.recording.is_cut_off
        planning.notes += [f"{name}: {marker} marks no episode in this recording."] * (not own.num_episodes)
    legend = functools.reduce(Legend.union, dict.fromkeys(own.legend for own in whole), Legend())
    return Source(folder, segments, legend, "action", refusal=min(refusals, default=""))


class RosReader(Reader):
    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        if (_METADATA in files and _is_rosbag2(folder)) or _is_split(folder, files):
            return [Found(folder)]
        named = [name for name in sorted(files) if _FILE.fullmatch(name) and files[name].size]
        return [Found(_files.child(folder, name), files[name]) for name in named]

    def plan_all(self, found: Sequence[Found], planning: Planning) -> list[Source]:
        folders = {}
        for folder, own in _episode_files.by_folder(found).items():
            if sum(bool(one.detail) for one in own) > 1 and _is_rosbag2(folder):
                raise UsageError(f"{_files.shown(folder)}: its files are the parts of one recording. Name the folder.")
            every = _files.in_parallel(_opened, own, _episode_files.threads_for(folder))
            folders[folder] = {one.location: recording for one, recording in zip(own, every)}
        recordings = [own for opened in folders.values() for own in opened.values() if isinstance(own, Recording)]
        if recordings:
            topics = {topic for own in recordings for topic in own.topics}
            _choosing.check_spelling(planning.options, topics, _files.shown(recordings[0].location))
        first, *others = (_source(folder, opened, planning) for folder, opened in folders.items())
        overview = functools.partial(_overview.overview, recordings, planning.options) if recordings else None
        return [first._replace(overview=overview), *others]

    def verify(self, found: Sequence[Found]) -> Iterator[Verdict]:
        """It reads every message. What the episodes are depends on options, so each recording counts as one."""
        for one in found:
            name = _files.shown(one.location)
            try:
                if isinstance(recording := _opened(one), DamageError):
                    raise recording
                for _ in recording.messages([key for key, own in recording.topics.items() if not own.other_types]):
                    pass
                problems = [f"{name}: {_CUT_OFF}"] * recording.is_cut_off
            except DamageError as error:
                problems = [str(error)]
            yield Verdict(name, "dataset", 1, problems)
