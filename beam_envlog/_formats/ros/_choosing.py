"""Works out from the reading options which topics of a recording are which fields, by its first messages."""

import contextlib
import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats.ros import CLOCK, EPISODE_TOPIC, LATENCY, MAX_AGE, TOPIC, messages
from beam_envlog._formats.ros.containers import Message, Recording
from beam_envlog._formats.ros.messages import JOINTS, NUMBERS, PICTURE, TEXT, VIDEO, Decoder
from beam_envlog._model import _roles, _streams, _tree
from beam_envlog._model._legend import FLAGS, TIMESTAMP, Legend, Note
from beam_envlog._model._streams import SECOND, Run, Stream, Timeline
from beam_envlog._system import _files
from beam_envlog.errors import _SKIP_ADVICE, DamageError, UsageError, _suggestion

_RATE_MESSAGES = 32
_DECODED_TOGETHER = 1024
_MOST_AHEAD, _LONGEST_FREEZE = SECOND // 10, SECOND // 4


class Field(NamedTuple):
    name: str
    topic: str
    path: str
    kind: str
    note: Note
    example: bytes  # It is the topic's first message, unless that is a picture, which a plan has no room for.

    @property
    def is_held(self) -> bool:
        return self.kind == TEXT or _tree.is_within(self.name, [_roles.ACTION])

    @property
    def is_summed(self) -> bool:
        return self.kind == NUMBERS and _streams.is_reward(self.name)


class Choice(NamedTuple):
    """How a recording becomes rows."""

    fields: tuple[Field, ...]
    clock: str | float  # It is a topic, or a rate.
    latency: Mapping[str, float]
    max_age: float | None
    fps: float | None
    begun: int  # By this arrival, every topic has a message.

    @property
    def legend(self) -> Legend:
        return Legend.of({field.name: field.note for field in self.fields}, fps=self.fps)


class OpenChoiceError(UsageError):
    """The options leave open how a recording becomes rows. `inspect` can still list its topics."""


@contextlib.contextmanager
def naming(recording: Recording) -> Iterator[None]:
    """Puts the recording's name before errors that lack it. Whoever knows the episode adds how to skip it."""
    try:
        yield
    except (DamageError, UsageError) as error:
        name, cause = _files.shown(recording.location), str(error).removesuffix(_SKIP_ADVICE).strip()
        raise type(error)(cause if cause.startswith(name) else f"{name}: {cause}") from None


def find_topic(text: str, topics: Collection[str]) -> tuple[str, str] | None:
    """The topic and the path in TOPIC[.PATH]. The leading slash is optional, and a topic may have dots of its own."""
    for end in sorted({len(text), *(match.start() for match in re.finditer(r"[.\[]", text))}, reverse=True):
        bare = text[:end].strip("/")
        if name := next((own for own in (text[:end], f"/{bare}", bare) if own in topics), None):
            return name, text[end:].removeprefix(".")
    return None


def asked_fields(options: Mapping[str, Any]) -> dict[str, str]:
    """What each field is to be made of."""
    pairs = [text.partition("=")[::2] for text in options.get(TOPIC.key, ())]
    for place, (name, _) in enumerate(pairs):
        if _tree.is_within(name, [TIMESTAMP, *FLAGS]):
            raise UsageError(f"The field {name} is made by aligning. Give its topic another name in `topic=`.")
        for other in (other for other, _ in pairs[:place] if _tree.overlaps(name, [other])):
            cause = f"the field {name} twice" if name == other else f"both {other} and {name}, one within the other"
            raise UsageError(f"`topic=` names {cause}. Give each topic a field of its own, and join them with concat.")
    return dict(pairs)


def check_spelling(options: Mapping[str, Any], topics: Collection[str], name: str) -> None:
    """`topics` are those of all recordings. One that only some of them lack is damage of those."""
    clock = options.get(CLOCK.key)
    whole = [*options.get(LATENCY.key, ()), *[clock] * isinstance(clock, str)]
    for text in filter(None, [*asked_fields(options).values(), options.get(EPISODE_TOPIC.key), *whole]):
        if not (found := find_topic(text, topics)):
            topic = text.partition(".")[0]
            raise UsageError(f"{name}: there is no topic {topic}. {_suggestion(topic, topics)}")
        if found[1] and text in whole:
            raise UsageError(f"`clock=` and `latency=` take a whole topic. Write {found[0]}, not {text}.")


def snake_name(topic: str) -> str:
    return re.sub(r"[^0-9A-Za-z]+", "_", topic).strip("_") or "topic"


class Chooser:
    """For one recording. It reads only the first messages of the topics that it needs."""

    def __init__(self, recording: Recording, options: Mapping[str, Any]) -> None:
        self._recording, self._options = recording, options
        self.first = functools.cache(self._first)

    def _first(self, topic: str) -> Message:
        if not (found := self._recording.sample(topic, 1)):
            raise DamageError(f"it has no message on {topic}")
        return found[0]

    def _find(self, text: str) -> tuple[str, str]:
        if not (found := find_topic(text, self._recording.topics)):
            raise DamageError(f"it lacks the topic {text.partition('.')[0]}, which other recordings have")
        return found

    def _decoder(self, topic: str, path: str) -> Decoder:
        return messages.decoder(self._recording.topics[topic], path, self.first(topic).data)

    def default_path(self, topic: str) -> str | None:
        """It is None for a topic that is no field by default, as one is that cannot be decoded."""
        own = self._recording.topics[topic]
        with contextlib.suppress(UsageError, DamageError):
            if own.count and not own.other_types:
                return messages.default_path(own, self.first(topic).data)
        return None

    def default_fields(self) -> list[Field]:
        """A topic that was sent only once, beside others that run, would end the rows."""
        paths = {topic: path for topic in self._recording.topics if (path := self.default_path(topic)) is not None}
        running = [topic for topic in paths if self._recording.topics[topic].count > 1] or list(paths)
        names = _tree.unique_names(f"{_roles.OBSERVATION}/{snake_name(topic)}" for topic in running)
        return [self.field(name, topic, paths[topic]) for name, topic in zip(names, running)]

    def field(self, name: str, topic: str, path: str) -> Field:
        decoder, first = self._decoder(topic, path), self.first(topic)
        note = decoder.note
        if decoder.kind == JOINTS:  # Publishers that share a topic each send some of its joints.
            early = self._recording.messages([topic], first.arrival, first.arrival + SECOND)
            layouts = dict.fromkeys(decoder.names(message.data) for message in early)
            note = note._replace(dimensions=tuple(dict.fromkeys(joint for own in layouts for joint in own)))
        example = b"" if decoder.kind in (PICTURE, VIDEO) else bytes(first.data)
        return Field(name, topic, path, decoder.kind, note, example)

    def choice(self) -> Choice:
        asked = asked_fields(self._options)
        fields = [self.field(name, *self._find(text)) for name, text in asked.items()] or self.default_fields()
        if not fields:
            raise OpenChoiceError("no topic holds pictures or plain numbers. Name the fields with `topic=`.")
        if (clock := self._options.get(CLOCK.key)) is None:
            pictures = [own for own in fields if own.kind in (PICTURE, VIDEO)]
            if not pictures:
                raise OpenChoiceError("no field is a camera. Give `clock=` a topic, or a number of rows a second.")
            clock = min(pictures, key=lambda own: own.note.role == _roles.DEPTH).topic
        clock = self._find(clock)[0] if isinstance(clock, str) else float(clock)
        topics = {own.topic for own in fields} | ({clock} if isinstance(clock, str) else set())
        return Choice(
            _in_one_order(fields),
            clock,
            self._latency(topics),
            self._options.get(MAX_AGE.key),
            self._rate(clock) if isinstance(clock, str) else clock,
            max(self.first(topic).arrival for topic in topics),
        )

    def _latency(self, used: Collection[str]) -> dict[str, float]:
        given = {self._find(text)[0]: float(own) for text, own in self._options.get(LATENCY.key, {}).items()}
        marker = self._options.get(EPISODE_TOPIC.key)
        for topic in given.keys() - {*used, marker and self._find(marker)[0]}:
            raise UsageError(f"`latency=` names {topic}, which no field is made of. Leave it out.")
        return given

    def _rate(self, topic: str) -> float | None:
        early = self._recording.sample(topic, _RATE_MESSAGES)
        stamp = messages.stamper(self._recording.topics[topic], early[0].data)
        arrivals = np.array([own.arrival for own in early], np.int64)
        stamps = np.array([stamp(own.data) or 0 for own in early], np.int64)
        with contextlib.suppress(DamageError):
            return Timeline({topic: Stream(stamps if are_in_step(stamps, arrivals) else arrivals)}, topic).fps
        return None

    def runs(self) -> list[Run] | None:
        """Those of the episode topic, by its arrivals."""
        if not (text := self._options.get(EPISODE_TOPIC.key)):
            return None
        topic, path = self._find(text)
        if not self._recording.topics[topic].count:
            return []
        decoder, arrivals, pending, values = self._decoder(topic, path), [], [], []
        if decoder.kind not in (NUMBERS, TEXT) or np.size(decoder.values([self.first(topic).data])) != 1:
            raise UsageError(f"`episode_topic=` takes one boolean, number or text, and {text} is not. Add a path.")
        for message in self._recording.messages([topic]):
            arrivals.append(message.arrival)
            pending.append(bytes(message.data))
            if len(pending) == _DECODED_TOGETHER:
                values += decoder.values(pending).ravel().tolist()
                pending = []
        values += decoder.values(pending).ravel().tolist() if pending else []
        latencies = self._options.get(LATENCY.key, {}).items()
        latency = next((own for name, own in latencies if self._find(name)[0] == topic), 0)
        return _streams.runs(np.array(arrivals, np.int64) - round(latency * SECOND), values)


def are_in_step(stamps: Any, arrivals: Any) -> bool:
    """Whether stamps agree with their arrivals to a second. A few may be unset.

    No message arrives before it is made, and a clock that stands still tells no time.
    """
    delays = arrivals - stamps.astype(np.float64)
    is_near = (delays >= -_MOST_AHEAD) & (delays <= SECOND)
    if not ((is_near | (stamps == 0)).all() and 2 * is_near.sum() > len(stamps)):
        return False
    return bool(since_first_of_stamp(stamps, arrivals).max() <= _LONGEST_FREEZE)


def since_first_of_stamp(stamps: Any, arrivals: Any) -> Any:
    """How long after the first message with its stamp each one arrived. Unset stamps have nothing in common."""
    _, firsts, places = np.unique(stamps, return_index=True, return_inverse=True)
    return np.where(stamps == 0, 0, arrivals - arrivals[firsts][places])


def _in_one_order(fields: list[Field]) -> tuple[Field, ...]:
    """Fields with the same joints get the first one's order, so that an action lines up with the state."""
    orders: dict[frozenset[str], tuple[str, ...]] = {}

    def ordered(note: Note) -> Note:
        names = note.dimensions or ()
        return note._replace(dimensions=orders.setdefault(frozenset(names), names))

    return tuple(own._replace(note=ordered(own.note)) if own.kind == JOINTS else own for own in fields)
