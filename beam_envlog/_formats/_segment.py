"""What every format offers to readers: a frozen, picklable description of a run of episodes."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from beam_envlog._model import _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode, piece
from beam_envlog._system import _machine
from beam_envlog.errors import DamageError, Error, UsageError

BLOCK_BYTES = 4 << 20
FLAGS = ("is_first", "is_last", "is_terminal", "step_type")
COPIES_IN_FLIGHT = 4  # of an episode, between decoding and writing
_SKIP_ADVICE = "Use --skip-damaged to convert the rest."


@dataclass(frozen=True)
class ReadOptions:
    fields: tuple[str, ...] | None = None
    alignment: str = "rlds"
    skip_damaged: bool = False
    max_episode_steps: int | None = None

    def __post_init__(self) -> None:
        if self.alignment not in ("rlds", "logged"):
            raise UsageError(f"The alignment is 'rlds' or 'logged', not {self.alignment!r}.")
        if self.max_episode_steps is not None and self.max_episode_steps < 1:
            raise UsageError(f"max_episode_steps must be 1 or more, not {self.max_episode_steps}.")
        if self.fields is not None and not self.fields:
            raise UsageError("The list of fields is empty. Leave it out to read all fields.")

    def keeps(self, path: _tree.Path) -> bool:
        """Whether this field is wanted."""
        return self.fields is None or _tree.is_within(_tree.name_of(path), (*self.fields, *FLAGS))

    def enters(self, path: _tree.Path) -> bool:
        """Whether this field or group, or something in it, is wanted."""
        return self.keeps(path) or any(_tree.is_within(name, [_tree.name_of(path)]) for name in self.fields or ())


def field_names(fields: str | Iterable[str]) -> tuple[str, ...]:
    return (fields,) if isinstance(fields, str) else tuple(fields)


class Damaged(NamedTuple):
    """Stands in for an episode that was skipped."""

    episode_index: int
    episode_id: str
    cause: str


class Source(NamedTuple):
    """A log or dataset as a whole."""

    location: str
    format: str
    metadata: Any
    manifest: dict[str, Any] | None = None  # the parts of it that outlive a conversion


class Segment(Protocol):
    """A shard of a log, or a file of a dataset."""

    @property
    def location(self) -> str: ...
    @property
    def num_episodes(self) -> int: ...
    @property
    def num_steps(self) -> int | None: ...
    @property
    def stored_bytes(self) -> int: ...
    @property
    def decoded_bytes(self) -> int:
        """An estimate, as are the next two."""

    @property
    def largest_episode_bytes(self) -> int: ...
    def episode_bytes(self) -> Array: ...
    def read(
        self, start: int, stop: int, first_index: int, options: ReadOptions, run: object
    ) -> Iterator[Episode | Damaged]:
        """Yields episodes `start` to `stop`, numbered so that the segment's first is `first_index`.

        `run` names the sweep that this read is part of. It is None for random access, which uses a shared cache.
        """


def group_by_size(sizes: Sequence[int] | Array, limit: int, offset: int = 0) -> Iterator[tuple[int, int]]:
    """Cuts items into runs of at most `limit` in all, or of one item where that alone is more."""
    ends = np.cumsum(sizes)
    start = 0
    while start < len(ends):
        stop = max(start + 1, int(np.searchsorted(ends, (ends[start - 1] if start else 0) + limit, "right")))
        yield offset + start, offset + stop
        start = stop


def read_groups(
    read: Callable[[int, int], Iterable[Episode]],
    groups: Iterable[tuple[int, int]],
    first_index: int,
    options: ReadOptions,
    id_of: Callable[[int], str],
) -> Iterator[Episode | Damaged]:
    for start, stop in groups:
        yield from _salvage(read, start, stop, first_index, id_of) if options.skip_damaged else read(start, stop)


def cut_long(items: Iterable[Episode | Damaged], limit: int | None) -> Iterator[Episode | Damaged]:
    """`max_episode_steps`, for formats that cannot decode less than an episode."""
    for item in items:
        if limit and isinstance(item, Episode) and item.num_steps > limit:
            yield from (piece(item, start, start + limit) for start in range(0, item.num_steps, limit))
        else:
            yield item


def damage(cause: object, first: int, last: int) -> DamageError:
    hit = f"episodes {first} to {last}" if last > first else f"episode {first}"
    return DamageError(f"{cause} ({hit}). {_SKIP_ADVICE}")


def _salvage(
    read: Callable[[int, int], Iterable[Episode]], start: int, stop: int, first_index: int, id_of: Callable[[int], str]
) -> Iterator[Episode | Damaged]:
    """Decodes a group of episodes at once, and halves it until the damaged ones stand alone."""
    kept: list[Episode] | None = []
    try:
        for episode in read(start, stop):
            if episode._block:
                episode._block.decoded()
            if kept and episode._block is not kept[0]._block:  # pieces, too large to keep together
                kept = None
            if kept is not None:
                kept.append(episode)
    except DamageError as error:
        if stop - start == 1:
            yield Damaged(first_index + start, id_of(start), str(error).removesuffix(_SKIP_ADVICE).strip())
        else:
            yield from _salvage(read, start, (start + stop) // 2, first_index, id_of)
            yield from _salvage(read, (start + stop) // 2, stop, first_index, id_of)
    else:
        yield from read(start, stop) if kept is None else kept


@functools.cache
def episode_memory_limit() -> int:
    return _machine.usable_memory() // COPIES_IN_FLIGHT


def too_long(name: str, size: int, steps: int) -> Error:
    fitting = max(1, steps * min(_machine.usable_memory() // COPIES_IN_FLIGHT, 256 << 20) // size)
    return Error(
        f"{name} has {steps:,} steps and takes about {size / 2**30:,.1f} GiB, which is too much for this machine's "
        f"memory. Use --max-episode-steps {fitting} to cut it into pieces."
    )
