"""What every format offers to be read: a frozen, picklable description of a run of episodes."""

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _tree
from beam_envlog._model._block import BLOCK_BYTES, Block, group_by_size, stacked
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import FLAGS
from beam_envlog._system import _files, _machine, _meter
from beam_envlog._system._limits import COPIES_IN_FLIGHT
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import DamageError, Error, UsageError

_SKIP_ADVICE = "Use `skip_damaged=True` to convert the rest."
_SPARSE = 16  # of fewer than one episode in this many, each is decoded alone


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

    @functools.cached_property
    def _needed(self) -> tuple[str, ...]:
        named = self.fields or ()
        return (*named, *(re.sub(r"~\d+$", "", name) for name in named), *FLAGS, "reward")

    def enters(self, path: _tree.Path) -> bool:
        """Whether this field or group, or something in it, must be decoded. What is not wanted is left out later."""
        if self.fields is None:
            return True
        name = _tree.name_of(path)
        return _tree.is_within(name, self._needed) or any(other.startswith(f"{name}/") for other in self._needed)


class Damaged(NamedTuple):
    """Stands in for an episode that was skipped."""

    episode_index: int
    episode_id: str
    cause: str


class Empty(NamedTuple):
    """Stands in for an episode without steps."""

    episode_index: int
    episode_id: str


Item = Block | Damaged | Empty


@dataclass(frozen=True, eq=False, kw_only=True)
class Segment:
    """A shard of a log, or a file of a dataset. A format supplies `group`, or all of `read`."""

    location: str
    stamps: tuple[Stamp, ...]  # of the files that hold its steps
    num_episodes: int
    stored_bytes: int
    decoded_bytes: int  # an estimate, as are the sizes of its episodes
    num_steps: int | None = None
    split: str | None = None
    block_bytes: int = BLOCK_BYTES

    may_grow = False
    cuts_episodes = False  # it can decode less than an episode, and so takes care of `max_episode_steps`

    @property
    def requests_are_slow(self) -> bool:
        return _files.store_of(self.location).requests_are_slow

    @property
    def settled_episodes(self) -> int:
        """How many of its first episodes can no longer change."""
        return self.num_episodes

    @property
    def largest_episode_bytes(self) -> int:
        return self.decoded_bytes // max(self.num_episodes, 1)

    def episode_bytes(self) -> Array:
        return np.full(self.num_episodes, self.decoded_bytes / self.num_episodes)

    def fetched(self) -> "Segment":
        """A copy that holds its files, if they are small. It needs no stamps once it has checked them."""
        return self

    def bundle_key(self, options: ReadOptions) -> Hashable:
        """Small neighbours for which this is equal, and not None, are read by `read_together`."""
        return None

    @staticmethod
    def read_together(spans: Sequence[tuple[Any, int, int, int]], options: ReadOptions) -> Block:
        """One block from several segments, each with the index of its episode 0, a start and a stop."""
        raise NotImplementedError

    def episode_id(self, number: int) -> str:
        return f"{_files.basename(self.location)}/{number}"

    def group(self, start: int, stop: int, first_index: int, options: ReadOptions) -> Iterable[Block | Empty]:
        """A few megabytes of episodes."""
        raise NotImplementedError

    def read(self, start: int, stop: int, first_index: int, options: ReadOptions, cached: bool) -> Iterator[Item]:
        """Yields episodes `start` to `stop`, numbered so that the segment's first is `first_index`.

        `cached` asks to share what is decoded with later reads, for random access.
        """
        group = functools.partial(self.group, first_index=first_index, options=options)
        return self.read_groups(group, self.episode_bytes()[start:stop], start, first_index, options, self.episode_id)

    def read_groups(
        self,
        read: Callable[[int, int], Iterable[Block | Empty]],
        sizes: Array,
        start: int,
        first_index: int,
        options: ReadOptions,
        id_of: Callable[[int], str],
    ) -> Iterator[Item]:
        for low, high in group_by_size(sizes, self.block_bytes, start):
            yield from _salvage(read, low, high, first_index, id_of) if options.skip_damaged else read(low, high)


@dataclass(frozen=True, eq=False, kw_only=True)
class LostSegment(Segment):
    """A file that is listed, and missing or cut short."""

    cause: str

    @classmethod
    def of(cls, location: str, count: int, split: str | None, cause: str) -> "LostSegment":
        return cls(
            location=location,
            stamps=(),
            num_episodes=count,
            stored_bytes=0,
            decoded_bytes=count,
            split=split,
            cause=cause,
        )

    def error(self, first_index: int) -> DamageError:
        return damage(f"{_files.shown(self.location)}: {self.cause}", first_index, first_index + self.num_episodes - 1)

    def group(self, start: int, stop: int, first_index: int, options: ReadOptions) -> Iterable[Block]:
        raise self.error(first_index)


def loader(decode: Callable[[int, int], Block], start: int, stop: int) -> Callable[[Array], Block]:
    """For `Block.lazy`, from a function that decodes a run of the episodes `start` to `stop`."""

    def load(slots: Array) -> Block:
        low, high = int(slots.min()), int(slots.max()) + 1
        with _meter.timing("decoding"):
            if len(slots) < high - low and (len(slots) * _SPARSE < high - low or stop - start < 4 * _SPARSE):
                return stacked([decode(start + slot, start + slot + 1) for slot in slots.tolist()])
            return decode(start + low, start + high).take(slots - low)

    return load


def damage(cause: object, first: int, last: int) -> DamageError:
    hit = f"episodes {first} to {last}" if last > first else f"episode {first}"
    return DamageError(f"{cause} ({hit}). {_SKIP_ADVICE}")


def _salvage(
    read: Callable[[int, int], Iterable[Block | Empty]],
    start: int,
    stop: int,
    first_index: int,
    id_of: Callable[[int], str],
) -> Iterator[Item]:
    """Decodes a group of episodes at once, and halves it until the damaged ones stand alone."""
    kept: list[Block | Empty] | None = []
    try:
        for item in read(start, stop):
            if isinstance(item, Block):
                item.load()
            if kept and stop - start == 1:  # pieces, too large to keep together
                kept = None
            if kept is not None:
                kept.append(item)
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
        f"memory. Use `max_episode_steps={fitting}` to cut it into pieces."
    )
