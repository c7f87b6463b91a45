"""Makes the rows of one episode: it scans the time around it, aligns the topics, and decodes what the rows take."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats.ros import _scanning, messages
from beam_envlog._formats.ros._choosing import Choice, Field, are_in_step
from beam_envlog._formats.ros._pictures import Place, Shots
from beam_envlog._formats.ros._scanning import Track
from beam_envlog._formats.ros.containers import Recording
from beam_envlog._formats.ros.messages import JOINTS, PICTURE, VIDEO, Decoder
from beam_envlog._model import _columns, _times
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import TIMESTAMP, Legend
from beam_envlog._model._streams import NO_TIME, SECOND, Stream, Timeline
from beam_envlog.errors import DamageError

STAMPS, ARRIVAL = "stamps", "arrival"
_MARGIN = 2 * SECOND  # Stamps are used only within a second of their arrival.
_WIDENING = 8
_CLOCK = ("", 0)  # This is the strand of a clock that is no field.


class Rows(NamedTuple):
    """An episode without its pictures.

    Attributes:
        columns: A field that cannot be decoded has the cause, which matters only if it is read.
        keys: For each video, the key frame that its first row needs.
    """

    length: int
    columns: dict[str, Array | str]
    shots: dict[str, Shots]
    keys: dict[str, Place]
    metadata: dict[str, Any]
    legend: Legend

    @property
    def nbytes(self) -> int:
        return _columns.size_in_bytes((self.columns, self.shots))


class _Strand(NamedTuple):
    """The messages that one stream is made of: all of a topic's, or those that name certain joints."""

    topic: str
    positions: Array
    is_held: bool
    joints: tuple[str, ...] = ()


class _Aligner:
    def __init__(self, recording: Recording, choice: Choice) -> None:
        self._recording, self._choice = recording, choice
        self._tracks: dict[str, Track] = {}
        self._topics = dict.fromkeys(own.topic for own in choice.fields)
        self._topics |= {choice.clock: None} if isinstance(choice.clock, str) else {}
        self._decoders = {own.name: self._decoder(own) for own in choice.fields}

    def _decoder(self, field: Field) -> Decoder:
        example = field.example or self._recording.sample(field.topic, 1)[0].data
        return messages.decoder(self._recording.topics[field.topic], field.path, example)

    def close(self) -> None:
        for track in self._tracks.values():
            track.close()

    def _track(self, topic: str) -> Track:
        decoders = {own.name: self._decoders[own.name] for own in self._choice.fields if own.topic == topic}
        sorters: dict[str, _scanning.Sorter] = {name: own.names for name, own in decoders.items() if own.kind == JOINTS}
        sorters |= {name: own.is_key for name, own in decoders.items() if own.kind == VIDEO}
        keeps_data = any(own.kind not in (PICTURE, VIDEO) for own in decoders.values())
        if decoders:
            is_hashed = any(own.kind in (PICTURE, VIDEO) for own in decoders.values())
            return Track(next(iter(decoders.values())).stamp, sorters, keeps_data, is_hashed)
        example = self._recording.sample(topic, 1)[0].data
        return Track(messages.stamper(self._recording.topics[topic], example), sorters, keeps_data)

    def _strands(self) -> dict[tuple[str, int], _Strand]:
        strands = {
            (field.name, number): strand
            for field in self._choice.fields
            for number, strand in enumerate(self._strands_of(field))
        }
        if isinstance(clock := self._choice.clock, str) and all(own.topic != clock for own in strands.values()):
            strands[_CLOCK] = _Strand(clock, np.arange(len(self._tracks[clock].arrivals)), False)
        return strands

    def _strands_of(self, field: Field) -> Iterator[_Strand]:
        track = self._tracks[field.topic]
        whole = _Strand(field.topic, np.arange(len(track.arrivals)), field.is_held)
        if field.kind == VIDEO:  # Frames before the first key frame cannot be decoded.
            yield whole._replace(positions=np.flatnonzero(np.logical_or.accumulate(self._are_keys(field))))
        elif field.kind == JOINTS:
            layouts, numbers = track.sorts(field.name)
            named: dict[str, list[int]] = {joint: [] for joint in field.note.dimensions or ()}
            for number, layout in enumerate(layouts):
                assert isinstance(layout, tuple)
                for joint in layout:
                    named.setdefault(joint, []).append(number)
            together: dict[tuple[int, ...], list[str]] = {}  # Joints that always come together are one stream.
            for joint, own in named.items():
                together.setdefault(tuple(own), []).append(joint)
            for those, joints in (together or {(): []}).items():
                yield whole._replace(positions=np.flatnonzero(np.isin(numbers, those)), joints=tuple(joints))
        else:
            yield whole

    def _are_keys(self, field: Field) -> Array:
        sorts, numbers = self._tracks[field.topic].sorts(field.name)
        return np.array(sorts, bool)[numbers]

    def scan(self, start: int | None, stop: int | None) -> None:
        """A topic is read further back until it has begun, and an observation further on until it shows no gap."""
        first, end = self._recording.start, self._recording.end + 1
        reach = SECOND + round(SECOND * max(map(abs, self._choice.latency.values()), default=0))
        before = after = _MARGIN + reach
        due = set(self._topics)
        while due:
            low = first if start is None else max(first, start - before)
            high = end if stop is None else min(end, stop + after)
            for topic in due & self._tracks.keys():
                self._tracks[topic].close()
            self._tracks |= {topic: self._track(topic) for topic in due}
            _scanning.fill(self._recording, self._tracks, due, low, high)
            late, early = set(), set()
            for strand in (own for own in self._strands().values() if own.topic in due):
                arrivals = self._tracks[strand.topic].arrivals[strand.positions]
                if start is not None and low > first and not (arrivals <= start - reach).any():
                    late.add(strand.topic)
                may_hold = strand.is_held and strand.topic != self._choice.clock
                if stop is not None and high < end and not (may_hold or (arrivals >= stop + reach).any()):
                    early.add(strand.topic)
            due, before, after = late | early, before * _WIDENING ** bool(late), after * _WIDENING ** bool(early)

    def _times(self, strands: Mapping[Any, _Strand]) -> tuple[str, dict[Any, Array]]:
        """A topic without headers has only its arrivals, whatever the others go by."""
        arrivals = {key: self._tracks[own.topic].arrivals[own.positions] for key, own in strands.items()}
        stamps = {key: self._tracks[own.topic].stamps[own.positions] for key, own in strands.items()}
        stamps = {key: own for key, own in stamps.items() if (own != NO_TIME).any()}
        if stamps and all(are_in_step(own, arrivals[key]) for key, own in stamps.items()):
            return STAMPS, arrivals | stamps
        return ARRIVAL, arrivals

    def rows(self, start: int | None, stop: int | None) -> Rows:
        choice, strands = self._choice, self._strands()
        for strand in (own for own in strands.values() if not len(own.positions)):
            lack = f"the joint {strand.joints[0]}" if strand.joints else "a value that can be used"
            raise DamageError(f"no message of {strand.topic} has {lack} by the end of the episode")
        basis, times = self._times(strands)
        streams = {
            repr(key): Stream(times[key], own.is_held, choice.latency.get(own.topic, 0.0), own.topic)
            for key, own in strands.items()
        }
        ticking = (repr(key) for key, own in strands.items() if own.topic == choice.clock)
        timeline = Timeline(streams, next(ticking, choice.clock), choice.max_age)
        alignment = timeline.aligned(start, stop)
        taken = {key: own.positions[alignment.taken[repr(key)]] for key, own in strands.items()}
        metadata = {"time": basis, **alignment.metadata}
        rows = Rows(len(alignment.times), {}, {}, {}, metadata, choice.legend)
        names = {}
        for field in choice.fields:
            track, first = self._tracks[field.topic], taken[field.name, 0]
            parts = [(own.joints, taken[key]) for key, own in strands.items() if key[0] == field.name]
            if field.kind == JOINTS:
                every = [*(field.note.dimensions or ()), *(joint for joints, _ in parts for joint in joints)]
                names[field.name] = tuple(dict.fromkeys(every))
            if field.kind == VIDEO:
                key_frame = np.flatnonzero(self._are_keys(field)[: first.min() + 1])[-1:]
                (rows.keys[field.name],) = Shots.of(track, key_frame).places(field.topic)
            if field.kind in (PICTURE, VIDEO):
                rows.shots[field.name] = Shots.of(track, first)
                continue
            try:
                rows.columns[field.name] = self._column(field, parts, names.get(field.name))
            except DamageError as error:
                rows.columns[field.name] = str(error)
        rows.columns[TIMESTAMP] = alignment.seconds
        legend = choice.legend.with_dimension_names(names)
        return rows._replace(legend=legend.with_value("fps", _rate(timeline.fps, choice.fps, rows.length)))

    def _column(self, field: Field, parts: list[tuple[tuple[str, ...], Array]], names: tuple[str, ...] | None) -> Array:
        """Only the messages that rows take are decoded, each once."""
        decoder, track, columns = self._decoders[field.name], self._tracks[field.topic], []
        for joints, taken in parts:
            used, places = np.unique(taken, return_inverse=True)
            batches = [decoder.joints(own, joints) if joints else decoder.values(own) for own in track.batches(used)]
            if len({(own.dtype, own.shape[1:]) for own in batches}) > 1:
                batches = [_columns.from_values([value for own in batches for value in own])]
            columns.append(np.concatenate(batches)[places])
        if names is None:
            return np.asarray(columns[0])
        order = [joint for joints, _ in parts for joint in joints]
        return np.ascontiguousarray(np.concatenate(columns, axis=1)[:, list(map(order.index, names))])


def _rate(own: float | None, planned: float | None, length: int) -> float | None:
    """The episodes of a recording share an odd rate, which each would measure a little differently."""
    if own is None or planned is None or length < 3:
        return planned if length < 3 else own
    return own if (2 * own).is_integer() or abs(own / planned - 1) > _times.RATE_TOLERANCE else planned


def rows_between(recording: Recording, choice: Choice, start: int | None, stop: int | None) -> Rows:
    """From `start` to before `stop`. None stands for the recording's own."""
    with contextlib.closing(_Aligner(recording, choice)) as aligner:
        aligner.scan(start, stop)
        return aligner.rows(start, stop)
