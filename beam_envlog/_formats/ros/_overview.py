"""What `inspect` says of recordings: their topics, the time that will be used, and a command to start from."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from beam_envlog._formats.ros import CLOCK, EPISODE_TOPIC, LATENCY, MAX_AGE, TOPIC, _scanning, messages
from beam_envlog._formats.ros._aligning import ARRIVAL, STAMPS
from beam_envlog._formats.ros._choosing import Chooser, Field, are_in_step, asked_fields, find_topic, snake_name
from beam_envlog._formats.ros._scanning import Track
from beam_envlog._formats.ros.containers import Recording
from beam_envlog._formats.ros.messages import JOINTS, NUMBERS, PICTURE, TEXT, VIDEO, Data
from beam_envlog._model import _roles, _tasks, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._streams import NO_TIME, SECOND
from beam_envlog.errors import DamageError, UsageError

_SAMPLE_BYTES = 64 << 20
_MOST_SAMPLED_MESSAGES = 100_000
_PLACES = 8
_COMMAND = re.compile(r"cmd|command|leader|master|target|goal|action|teleop|desired", re.IGNORECASE)
_TASK = re.compile(r"task|instruction|prompt|language", re.IGNORECASE)
_USUAL_WORDS = re.compile(r"(/(image(_raw|_rect|_color)*|color|rgb|compressed))+$")
_USUAL_RATE = 10


@dataclass
class _Seen:
    """The messages of one topic, in each span of time that was read."""

    arrivals: list[Array] = field(default_factory=list)
    stamps: list[Array] = field(default_factory=list)

    @property
    def is_in_step(self) -> bool | None:
        """It is None without stamps."""
        if not self.stamps or ((stamps := np.concatenate(self.stamps)) == NO_TIME).all():
            return None
        return are_in_step(stamps, np.concatenate(self.arrivals))

    def figures(self) -> dict[str, float | None]:
        gaps = np.concatenate([np.zeros(0), *map(np.diff, self.arrivals)]) / SECOND
        found: dict[str, float | None] = {"rate": float(1 / gaps.mean()) if gaps.any() else None}
        found["longest_gap"] = float(gaps.max()) if len(gaps) else None
        found["stamp_to_arrival"] = None
        if self.is_in_step is not None:
            distances = np.concatenate(self.arrivals).astype(np.longdouble) - np.concatenate(self.stamps)
            found["stamp_to_arrival"] = float(np.median(distances) / SECOND)
        return found


def _spans(recordings: Sequence[Recording], everything: bool) -> Iterator[tuple[Recording, int, int]]:
    count = sum(topic.count for own in recordings for topic in own.topics.values())
    share = min(_SAMPLE_BYTES / max(sum(own.size for own in recordings), 1), _MOST_SAMPLED_MESSAGES / max(count, 1))
    if everything or share >= 1:
        yield from ((own, own.start, own.end + 1) for own in recordings)
        return
    ends = np.cumsum([own.end + 1 - own.start for own in recordings])
    length = int(ends[-1] * share / _PLACES) + 1
    for middle in ((np.arange(_PLACES) + 0.5) * (ends[-1] / _PLACES)).astype(np.int64).tolist():
        own = recordings[place := int(ends.searchsorted(middle, "right"))]
        start = max(own.start, own.end - (int(ends[place]) - middle) - length // 2)
        yield own, start, min(start + length, own.end + 1)


class _Stamper:
    """It learns how to read stamps from the first message. A bad message has none."""

    def __init__(self, recording: Recording, topic: str) -> None:
        self._topic = recording.topics[topic]
        self._stamp: Callable[[Data], int | None] | None = None

    def __call__(self, data: Data) -> int | None:
        self._stamp = self._stamp or messages.stamper(self._topic, data)
        try:
            return self._stamp(data)
        except DamageError:
            return None


def overview(recordings: Sequence[Recording], options: Mapping[str, Any], everything: bool) -> dict[str, Any]:
    topics = dict(sorted({name: topic for own in recordings for name, topic in own.topics.items()}.items()))
    seen = {name: _Seen() for name in topics}
    read = 0
    for recording, start, end in _spans(recordings, everything):
        readable = [name for name, own in recording.topics.items() if not own.other_types]
        tracks = {name: Track(_Stamper(recording, name), {}, keeps_data=False) for name in readable}
        with contextlib.suppress(DamageError):  # Reading the episodes names it.
            _scanning.fill(recording, tracks, tracks, start, end)
        for name, track in ((name, track) for name, track in tracks.items() if len(track.arrivals)):
            seen[name].arrivals.append(track.arrivals)
            seen[name].stamps.append(track.stamps)
        read += end - start
    duration = sum(own.end + 1 - own.start for own in recordings)
    rows = [
        {
            "topic": name,
            "type": " and ".join((topic.type, *topic.other_types)),
            "count": sum(own.topics[name].count for own in recordings if name in own.topics),
            **seen[name].figures(),
        }
        for name, topic in topics.items()
    ]
    fullest = max(recordings, key=lambda own: sum(bool(topic.count) for topic in own.topics.values()))
    flags = _flags(fullest, options, {row["topic"]: row["rate"] for row in rows})
    texts = [value.partition("=")[2] for flag, value in flags if flag == TOPIC.name]
    texts += [value for flag, value in flags if flag == CLOCK.name]
    chosen = {found[0]: seen[found[0]].is_in_step for text in texts if (found := find_topic(text, topics))}
    astray = [name for name, is_in_step in chosen.items() if is_in_step is False]
    return {
        "recordings": len(recordings),
        "seconds": duration / SECOND,
        "sampled_seconds": read / SECOND if read < duration else None,
        "topics": rows,
        "time": STAMPS if any(chosen.values()) and not astray else ARRIVAL,
        "stamps_astray": astray,
        "without_stamps": [name for name, is_in_step in chosen.items() if is_in_step is None],
        "flags": flags,
    }


def _flags(recording: Recording, options: Mapping[str, Any], rates: Mapping[Any, Any]) -> list[tuple[str, str]]:
    """Those that are given, and a guess for the fields and the clock where they are not."""
    asked, guessed = asked_fields(options), [] if TOPIC.key in options else _guessed_fields(recording)
    asked |= {own.name: ".".join(filter(None, [own.topic, own.path])) for own in guessed}
    flags = [(TOPIC.name, f"{name}={text}") for name, text in asked.items()]
    if CLOCK.key not in options and not _has_camera(recording, asked):
        found = (find_topic(text, recording.topics) for name, text in asked.items() if name != _tasks.TASK)
        slowest = min((rates[own[0]] or _USUAL_RATE for own in found if own), default=_USUAL_RATE)
        flags.append((CLOCK.name, str(min(30, max(1, round(slowest))))))
    flags += [(LATENCY.name, f"{topic}={own:g}") for topic, own in options.get(LATENCY.key, {}).items()]
    for flag in (flag for flag in (CLOCK, MAX_AGE, EPISODE_TOPIC) if flag.key in options):
        flags.append((flag.name, value if isinstance(value := options[flag.key], str) else f"{value:g}"))
    return flags


def _has_camera(recording: Recording, asked: Mapping[str, str]) -> bool:
    chooser = Chooser(recording, {})
    for name, text in asked.items():
        with contextlib.suppress(UsageError, DamageError):
            if (found := find_topic(text, recording.topics)) and chooser.field(name, *found).kind in (PICTURE, VIDEO):
                return True
    return False


def _guessed_fields(recording: Recording) -> list[Field]:
    """It goes by the topics' names, so it is only ever shown, and never used unasked."""
    chooser, fields = Chooser(recording, {}), []
    with contextlib.suppress(UsageError, DamageError):
        fields += chooser.default_fields()
    for topic in filter(_TASK.search, recording.topics):
        with contextlib.suppress(UsageError, DamageError):
            if (own := chooser.field(_tasks.TASK, topic, "")).kind == TEXT:
                fields.append(own)
                break
    vectors = sorted(
        (own for own in fields if own.kind == JOINTS or (own.kind == NUMBERS and own.note.dimensions)),
        key=lambda own: own.kind != JOINTS,
    )
    commands = [own for own in fields if own.kind in (JOINTS, NUMBERS) and _COMMAND.search(own.topic)]
    states = [own for own in vectors if own not in commands]
    pictures = [own for own in fields if own.kind in (PICTURE, VIDEO)]
    names = (
        f"{_roles.OBSERVATION}/images/{snake_name(_USUAL_WORDS.sub('', own.topic) or own.topic)}" for own in pictures
    )
    return [
        *(own._replace(name=_roles.USUAL_FIELDS[_roles.STATE]) for own in states[:1]),
        *(own._replace(name=_roles.USUAL_FIELDS[_roles.ACTION]) for own in commands[:1]),
        *(own._replace(name=name) for own, name in zip(pictures, _tree.unique_names(names))),
        *(own for own in fields if own.name == _tasks.TASK),
    ] or fields
