"""Makes the rows of one episode: it scans the time around it, aligns the topics, and decodes what the rows take."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats.ros import _scanning, messages
from beam_envlog._formats.ros._choosing import Choice, Field, are_in_step, since_first_of_stamp
from beam_envlog._formats.ros._pictures import Place, Shots
from beam_envlog._formats.ros._scanning import Track
from beam_envlog._formats.ros.containers import Recording
from beam_envlog._formats.ros.messages import JOINTS, PICTURE, TEXT, VIDEO, Decoder
from beam_envlog._model import _columns, _streams, _tasks, _times
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import TIMESTAMP, Legend
from beam_envlog._model._streams import NO_TIME, SECOND, Alignment, Run, Stream, Timeline
from beam_envlog.errors import DamageError

STAMPS, ARRIVAL = "stamps", "arrival"
_MARGIN = 2 * SECOND  # Stamps are used only within a second of their arrival.
_WIDENING = 8
_CLOCK = ("", 0)  # This is the strand of a clock that is no field.
_TASK_DELAY = SECOND  # A task that changes so soon after an episode's start was meant for all of it.
_JUST_BEFORE = SECOND // 4  # What is sent so shortly before an episode is meant for it.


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
    is_summed: bool = False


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
        whole = _Strand(field.topic, np.arange(len(track.arrivals)), field.is_held, is_summed=field.is_summed)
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

    def _bounds(self, strand: _Strand) -> bool:
        """Whether the rows wait for it. Rewards may be rare."""
        return not strand.is_summed or strand.topic == self._choice.clock or len(self._topics) == 1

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
            for strand in (own for own in self._strands().values() if own.topic in due and self._bounds(own)):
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
            for key, own in stamps.items():
                is_kept = strands[key].is_held or strands[key].is_summed
                stamps[key] = _told_apart(own, arrivals[key], is_kept and strands[key].topic != self._choice.clock)
            return STAMPS, arrivals | stamps
        return ARRIVAL, arrivals

    def _latency(self, topic: str) -> int:
        return round(self._choice.latency.get(topic, 0.0) * SECOND)

    def _refuse_if_older(self, age: int, cause: str, remedy: str) -> None:
        if age > max(_JUST_BEFORE, (self._choice.max_age or 0) * SECOND):
            raise DamageError(f"{cause}. {remedy}, give `max_age={math.ceil(age / SECOND * 100) / 100:g}`.")

    def _own_tasks(
        self, field: Field, strand: _Strand, times: Array, start: int, stop: int | None, earlier: Sequence[Run]
    ) -> Array:
        """Which messages may give the task. One that comes just after the start ends those before it."""
        times, are_own = times - self._latency(field.topic), np.ones(len(times), bool)
        before = np.flatnonzero(times <= start)
        within = np.flatnonzero((times > start) & (stop is None or times < stop))
        if not len(before) or not len(within) or field.topic == self._choice.clock:
            return are_own
        held = before[times[before] == times[before].max()][-1]
        texts = self._column(field, [((), strand.positions[np.append(held, within)])], None).tolist()
        changes = [time for time, text in zip(times[within].tolist(), texts[1:]) if not np.array_equal(text, texts[0])]
        if changes and min(changes) - start <= _TASK_DELAY:
            return np.asarray(times >= min(changes))
        if changes and earlier and times[held] < (earlier[-1].stop or start):
            delay = (min(changes) - start) / SECOND
            cause = f"{field.topic} has the task of an earlier episode for the first {delay:.3g} seconds of this one"
            remedy = "If tasks are sent so late, give that topic a `latency=`. To keep the earlier task"
            self._refuse_if_older(start - int(times[held]), cause, remedy)
        return are_own

    def _check_actions(
        self, streams: Mapping[str, Stream], alignment: Alignment, start: int, earlier: Sequence[Run]
    ) -> None:
        """One joint may rest for whole episodes. Where all do, the commands had ended with an earlier episode."""
        actions = {own.name for own in self._choice.fields if own.is_held and own.kind != TEXT}
        newest = [
            (int(own.times[alignment.taken[key][-1]]) - self._latency(own.label), own.label)
            for key, own in streams.items()
            if own.field in actions
        ]
        if newest and earlier[0].start <= (time := max(newest)[0]) < ((earlier[-1].stop or start) + start) // 2:
            cause = f"{max(newest)[1]} has no command for this episode, so every action would be an earlier one's last"
            self._refuse_if_older(start - time, cause, "To hold it all the same")

    def _rewards(self, field: Field, times: Array, rows: Array, start: int | None, stop: int | None) -> Array:
        times = times - self._latency(field.topic)
        positions, places = _streams.earning_rows(times, rows, 1)
        is_own = (start is None or times[positions] >= start) & (stop is None or times[positions] < stop)
        is_own = np.broadcast_to(is_own, positions.shape)
        if is_own.any():
            values = self._column(field, [((), positions[is_own])], None)
        else:
            values = self._decoders[field.name].values([field.example])[:0]
        if values.dtype == object:
            raise DamageError(f"the rewards of {field.topic} change their shape, so they cannot be summed")
        return _streams.summed(values, places[is_own], len(rows))

    def rows(self, start: int | None, stop: int | None, earlier: Sequence[Run]) -> Rows:
        choice, strands = self._choice, self._strands()
        for strand in (own for own in strands.values() if not len(own.positions) and self._bounds(own)):
            lack = f"the joint {strand.joints[0]}" if strand.joints else "a value that can be used"
            raise DamageError(f"no message of {strand.topic} has {lack} by the end of the episode")
        basis, times = self._times(strands)
        for field in choice.fields:
            if start is not None and field.kind == TEXT and _tasks.can_hold_task(field.name):
                strand = strands[key := (field.name, 0)]
                are_own = self._own_tasks(field, strand, times[key], start, stop, earlier)
                strands[key], times[key] = strand._replace(positions=strand.positions[are_own]), times[key][are_own]
        strands = {key: own for key, own in strands.items() if self._bounds(own)}
        streams = {
            repr(key): Stream(times[key], own.is_held, choice.latency.get(own.topic, 0.0), own.topic, key[0] or "clock")
            for key, own in strands.items()
        }
        ticking = (repr(key) for key, own in strands.items() if own.topic == choice.clock)
        timeline = Timeline(streams, next(ticking, choice.clock), choice.max_age)
        alignment = timeline.aligned(start, stop)
        if earlier and start is not None:
            self._check_actions(streams, alignment, start, earlier)
        taken = {key: own.positions[alignment.taken[repr(key)]] for key, own in strands.items()}
        metadata = {"time": basis, **alignment.metadata}
        rows = Rows(len(alignment.times), {}, {}, {}, metadata, choice.legend)
        names = {}
        for field in choice.fields:
            if field.is_summed:
                rows.columns[field.name] = self._rewards(field, times[field.name, 0], alignment.times, start, stop)
                continue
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


def _told_apart(stamps: Array, arrivals: Array, keeps_all: bool) -> Array:
    """Only the first message with a stamp was made then. Later ones are left out, or timed by how much later they
    came.
    """
    delays = since_first_of_stamp(stamps, arrivals)
    if not delays.any():
        return stamps
    if not keeps_all:
        return np.where(delays > 0, NO_TIME, stamps)
    distinct = np.append(np.unique(stamps), _streams.LATEST_TIME)
    return np.asarray(np.minimum(stamps + delays, distinct[np.searchsorted(distinct, stamps, "right")] - 1))


def _rate(own: float | None, planned: float | None, length: int) -> float | None:
    """The episodes of a recording share an odd rate, which each would measure a little differently."""
    if own is None or planned is None or length < 3:
        return planned if length < 3 else own
    return own if (2 * own).is_integer() or abs(own / planned - 1) > _times.RATE_TOLERANCE else planned


def rows_between(
    recording: Recording, choice: Choice, start: int | None, stop: int | None, earlier: Sequence[Run] = ()
) -> Rows:
    """From `start` to before `stop`. None stands for the recording's own. `earlier` are the episodes before it."""
    with contextlib.closing(_Aligner(recording, choice)) as aligner:
        aligner.scan(start, stop)
        return aligner.rows(start, stop, earlier)
