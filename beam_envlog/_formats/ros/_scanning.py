"""One pass over the messages of an episode. It notes their times, and sets the small ones aside to be decoded."""

import io
import itertools
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
import xxhash

from beam_envlog._formats.ros.containers import Message, Recording
from beam_envlog._formats.ros.messages import Data
from beam_envlog._model._columns import Array
from beam_envlog._model._streams import LATEST_TIME, NO_TIME

_HELD_BYTES = 8 << 20
_BATCH_BYTES = 4 << 20
_BATCH_MESSAGES, _LARGE_BYTES = 512, 4000
Sorter = Callable[[Data], object]


class Track:
    """The messages of one topic in some span of time.

    Args:
        sorters: By field, what gives each message's sort, such as the joints that it names.
        keeps_data: Whether messages are set aside. Past a few megabytes they go to a temporary file.
        is_hashed: Whether each message gets a hash, which spares reading pictures again for an episode's fingerprint.
    """

    def __init__(
        self,
        stamp: Callable[[Data], int | None],
        sorters: Mapping[str, Sorter],
        keeps_data: bool,
        is_hashed: bool = False,
    ) -> None:
        self._is_hashed, self._hashes = is_hashed, array("Q")
        self._stamp, self._keeps_data = stamp, keeps_data
        self._arrivals, self._stamps, self._ends = array("q"), array("q"), array("q", [0])
        self._sorts = {name: (sort, dict[object, int](), array("i")) for name, sort in sorters.items()}
        self._held, self._file_bytes = bytearray(), 0
        self._file: IO[bytes] | None = None

    def add(self, batch: Sequence[Message]) -> None:
        _, arrivals, every = zip(*batch)
        self._arrivals.extend(_as_times(arrivals))
        self._stamps.extend(_as_times(list(map(self._stamp, every))))
        for sort, known, numbers in self._sorts.values():
            numbers.extend([known.setdefault(own, len(known)) for own in map(sort, every)])
        if self._is_hashed:
            self._hashes.extend(map(xxhash.xxh3_64_intdigest, every))
        self._ends.extend(itertools.accumulate(map(len, every), initial=self._ends.pop()))
        if self._keeps_data:
            self._held += b"".join(every)
            if len(self._held) > _HELD_BYTES:
                self._flush()

    def _flush(self) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        self._file.seek(0, io.SEEK_END)
        self._file_bytes += self._file.write(self._held)
        self._held = bytearray()

    def close(self) -> None:
        if self._file:
            self._file.close()

    @property
    def arrivals(self) -> Array:
        return np.frombuffer(self._arrivals, np.int64)

    @property
    def stamps(self) -> Array:
        """They are `NO_TIME` without a header."""
        return np.frombuffer(self._stamps, np.int64)

    @property
    def sizes(self) -> Array:
        return np.diff(np.frombuffer(self._ends, np.int64))

    @property
    def hashes(self) -> Array:
        return np.frombuffer(self._hashes, np.uint64)

    def sorts(self, field: str) -> tuple[list[object], Array]:
        """The sorts that were met, and each message's place among them."""
        _, known, numbers = self._sorts[field]
        return list(known), np.frombuffer(numbers, np.intc)

    def batches(self, positions: Array) -> Iterator[Sequence[Data]]:
        """The messages in these sorted positions, a few megabytes at a time."""
        ends = np.frombuffer(self._ends, np.int64)
        starts, stops = ends[positions], ends[positions + 1]
        if self._file:
            self._flush()
        for run in np.split(np.arange(len(starts)), np.flatnonzero(np.diff(starts // _BATCH_BYTES)) + 1):
            low, high = int(starts[run[0]]), int(stops[run[-1]])
            if self._file:
                self._file.seek(low)
            content = memoryview(self._file.read(high - low) if self._file else self._held[low:high])
            yield [content[a:b] for a, b in zip((starts[run] - low).tolist(), (stops[run] - low).tolist())]


def _as_times(values: Sequence[Any]) -> Sequence[int]:
    if None not in values and min(values) > -LATEST_TIME and max(values) < LATEST_TIME:
        return values
    return [NO_TIME if own is None else own if abs(own) < LATEST_TIME else LATEST_TIME for own in values]


def fill(recording: Recording, tracks: Mapping[str, Track], topics: Iterable[str], start: int, end: int) -> None:
    """Small messages are added many at a time. A large one does not wait, as it keeps its chunk in memory."""
    waiting: dict[str, list[Message]] = {topic: [] for topic in topics}
    for message in recording.messages(waiting, start, end):
        batch = waiting[message[0]]
        batch.append(message)
        if len(message[2]) >= _LARGE_BYTES or len(batch) == _BATCH_MESSAGES:
            tracks[message[0]].add(batch)
            batch.clear()
    for topic, batch in waiting.items():
        if batch:
            tracks[topic].add(batch)
