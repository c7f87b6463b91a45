"""What every format offers to be read: a frozen, picklable description of a run of episodes."""

import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from beam_envlog._formats._locator import Locator
from beam_envlog._model import _columns, _facts, _tree
from beam_envlog._model._block import BLOCK_BYTES, Block, group_by_size, stacked
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import FLAGS, Legend
from beam_envlog._model._tree import Tree
from beam_envlog._model._types import Leaf
from beam_envlog._system import _files, _machine, _meter
from beam_envlog._system._limits import COPIES_IN_FLIGHT
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import _SKIP_ADVICE, DamageError, DataWarning, Error, UsageError

_SPARSE = 16  # Where fewer than one episode in this many is wanted, each is decoded alone.


@dataclass(frozen=True)
class ReadOptions:
    fields: tuple[str, ...] | None = None
    alignment: str = "rlds"
    skip_damaged: bool = False
    max_episode_steps: int | None = None
    # Those below change no result, and so are no part of a recipe.
    unused: tuple[str, ...] = ()  # A step will drop these fields before anything looks at them.
    checks_pictures: bool = True  # With `skip_damaged`, every picture is decoded once to find the damaged ones.
    unconfirmed: frozenset[str] = frozenset()  # The check before the work did not find these of the fields.
    located: tuple[str, ...] = ()  # The locators of these fields will be asked for next.

    def as_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("fields", "alignment", "skip_damaged", "max_episode_steps")}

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
        if self.fields is None and not self.unused:
            return True
        if _tree.is_within(name := _tree.name_of(path), self.unused):
            return False
        if self.fields is None:
            return True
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


def blocks_with_warnings(items: Iterable[Item]) -> Iterator[Block]:
    """For readers that keep no tally of what they leave out."""
    for item in items:
        warn_if_left_out(item)
        if isinstance(item, Block):
            yield item


def warn_if_left_out(item: Item) -> None:
    if not isinstance(item, Block):
        cause = (
            f"is damaged, and is left out: {item.cause}"
            if isinstance(item, Damaged)
            else "has no steps, and is left out."
        )
        warnings.warn(f"Episode {item.episode_index} ({item.episode_id}) {cause}", DataWarning, stacklevel=3)


class Listing(NamedTuple):
    """What a format knows of some neighbouring episodes before it decodes them, and the way to decode a run of them."""

    facts: Mapping[str, Any]
    decode: Callable[[int, int], Block]


Lister = Callable[[int, int], Listing]
WITH_THE_STEPS: Any = object()  # In place of a fact's values, this says that `decode` supplies them.


class EpisodesDamageError(DamageError):
    """Damage that touches the episodes `first` to `last` of a segment, whichever of them were asked for."""

    def __init__(self, cause: object, first: int = 0, last: int = 0) -> None:
        super().__init__(str(cause))
        self.first, self.last = first, last


@dataclass(frozen=True, eq=False, kw_only=True)
class Segment:
    """A shard of a log, or a run of episodes in a file. Its episodes are numbered from 0.

    A format supplies `facts` and `decode`, and raises DamageError with the file's name for what it cannot read. The
    base does the rest: it adds the episodes and the remedy to such errors, or skips those episodes; stands in for
    episodes without steps; fills in the usual facts; and decodes only when an episode is looked into.

    A format that keeps something between the two calls supplies `lister` in their place. One that can read part of
    an episode for less than the whole also supplies `decode_rows`. One that can go straight to a row's picture
    supplies `locators`, which makes training samples fast.
    """

    location: str
    stamps: tuple[Stamp, ...]  # These are of the files that hold its steps.
    num_episodes: int
    stored_bytes: int
    decoded_bytes: int  # This is an estimate, as are the sizes of its episodes.
    num_steps: int | None = None
    split: str | None = None
    source: str | None = None  # This is the location of its log or dataset, if that is more than this one file.
    legend: Legend = field(default_factory=Legend)
    first_in_source: int = 0  # The plan fills in how many episodes of its source come before it.
    rates: Array | None = None  # If its episodes have rates of their own, this has each one's, or 0 for none.
    listed_as: frozenset[str] = frozenset()  # These paths or globs of a recipe lead to it, and have their own steps.
    block_bytes: int = BLOCK_BYTES
    keeps_indices: bool = False  # It gives the indices that are stored, as when a staged part is read back.

    least_episode_bytes = 0  # An episode takes this much in memory, however small it is stored.
    may_grow = False
    lists_by_reading = False  # It has no index, so its facts cost as much reading as its steps.
    cuts_episodes = False  # It takes care of `max_episode_steps` itself.

    @classmethod
    def of_file(cls, location: str, num_episodes: int, **more: Any) -> Self:
        """All episodes of one file, which take about as much in memory as they do there."""
        stamp = Stamp.of(location, _files.entry(location))
        sizes: dict[str, Any] = {"stored_bytes": stamp.size, "decoded_bytes": stamp.size}
        return cls(location=location, stamps=(stamp,), num_episodes=num_episodes, **sizes | more)

    @property
    def source_name(self) -> str:
        return _files.shown(self.source or self.location)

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

    def sizes_as_read(self, options: ReadOptions) -> Array:
        """As `episode_bytes`, but it may leave out the fields that are not decoded."""
        return self.episode_bytes()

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

    def numbers_in_source(self, numbers: Array) -> Array:
        """A format that numbers its episodes itself gives those numbers."""
        return self.first_in_source + numbers

    def facts(self, start: int, stop: int) -> Mapping[str, Any]:
        """The episodes' `num_steps`, and any other facts that are known without decoding, as `as_facts` takes them."""
        raise NotImplementedError

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        """These episodes, none of which is empty, with the facts that were not known before.

        It may leave out the fields that `options.enters` does not name.
        """
        raise NotImplementedError

    def lister(self, options: ReadOptions, cached: bool) -> Lister:
        """Begins one pass over the segment."""
        return lambda start, stop: Listing(self.facts(start, stop), functools.partial(self.decode, options=options))

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> Tree | None:
        """The columns of the rows `start` to `stop` of one episode, or None if that takes the whole episode."""
        return None

    def known_lengths(self) -> Array | None:
        """Those of all its episodes, if it knows them without reading, and if none ends in filler."""
        return None

    def declared_cameras(self) -> Mapping[_tree.Path, Leaf]:
        """The types of those cameras whose files need not be touched to know them."""
        return {}

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        """For each of these episodes, which are in order and not empty, of those of the fields that it can locate."""
        return [{} for _ in numbers]

    def read(self, start: int, stop: int, first_index: int, options: ReadOptions, cached: bool) -> Iterator[Item]:
        """Yields episodes `start` to `stop`, with indices such that the segment's first is `first_index`.

        `cached` asks to share what is decoded with later reads, for random access.
        """
        sizes = self.sizes_as_read(options)[start:stop] if stop - start > 1 else np.zeros(stop - start)
        group = functools.partial(self._group, self.lister(options, cached), first_index)
        return self.read_groups(group, np.maximum(sizes, self.least_episode_bytes), start, first_index, options)

    def read_rows(self, number: int, start: int, stop: int, first_index: int, options: ReadOptions) -> Tree | None:
        with _blaming(first_index, number, number + 1), _meter.timing("decoding"):
            return self.decode_rows(number, start, stop, options)

    def read_groups(
        self,
        group: Callable[[int, int], Iterable[Block | Empty]],
        sizes: Array,
        start: int,
        first_index: int,
        options: ReadOptions,
    ) -> Iterator[Item]:
        """Calls `group` for a few megabytes of episodes at a time."""
        for low, high in group_by_size(sizes, self.block_bytes, start):
            if options.skip_damaged:
                check = self._check_pictures if options.checks_pictures else Block.load
                yield from _salvage(group, check, low, high, first_index, self.episode_id)
            else:
                yield from group(low, high)

    def _check_pictures(self, block: Block) -> None:
        try:
            for _, column in _tree.leaves(tuple(block.trees)):
                for image in column if _columns.is_encoded(column) else ():
                    if image is not None:
                        image.check()
        except DamageError as error:
            if str(error).endswith(_SKIP_ADVICE):  # A video names its own file.
                raise
            raise DamageError(f"{_files.shown(self.location)}: {error}") from None

    def _group(self, lister: Lister, first_index: int, start: int, stop: int) -> Iterator[Block | Empty]:
        with _blaming(first_index, start, stop), _meter.timing("decoding"):
            listing = lister(start, stop)
        facts = self._with_usual_facts(listing.facts, first_index, start, stop)

        def decode(low: int, high: int) -> Block:
            with _blaming(first_index, low, high):
                return listing.decode(low, high)

        has_steps = facts["num_steps"] > 0
        edges = [0, *(np.flatnonzero(np.diff(has_steps)) + 1).tolist(), stop - start]
        for low, high in itertools.pairwise(edges):
            own = {name: values[low:high] for name, values in facts.items()}
            if has_steps[low]:
                yield Block.lazy(own, self.legend, loader(decode, start + low, start + high))
            else:
                yield from map(Empty, own["index"].tolist(), own["id"])

    def _with_usual_facts(self, known: Mapping[str, Any], first_index: int, start: int, stop: int) -> _facts.Facts:
        given = {"source": self.source_name, **known, "split": self.split}
        if not self.keeps_indices:
            given["index"] = given["origin"] = np.arange(start, stop) + first_index
            if isinstance(stored := given["source"], np.ndarray):  # An episode that was made in Python has none.
                given["source"] = np.where(stored == "", self.source_name, stored)
        if "id" not in given:
            given["id"] = list(map(self.episode_id, range(start, stop)))
        facts = _facts.new_facts(stop - start, **given)
        return {name: values for name, values in facts.items() if given.get(name) is not WITH_THE_STEPS}


@dataclass(frozen=True, eq=False, kw_only=True)
class LostSegment(Segment):
    """A file that is listed, and missing or cut short."""

    cause: str
    ids: Sequence[str] = ()

    def episode_id(self, number: int) -> str:
        return self.ids[number] if self.ids else super().episode_id(number)

    @classmethod
    def of(cls, location: str, count: int, split: str | None, cause: str, **more: Any) -> "LostSegment":
        return cls(
            location=location,
            stamps=(),
            num_episodes=count,
            stored_bytes=0,
            decoded_bytes=count,
            split=split,
            cause=cause,
            **more,
        )

    @classmethod
    def of_damage(cls, location: str, error: DamageError, episode_id: str) -> "LostSegment":
        """For the file of one episode, in a folder of such files."""
        cause = str(error).removeprefix(f"{_files.shown(location)}: ").rstrip(".")
        return cls.of(location, 1, None, cause, ids=[episode_id], source=_files.parent(location))

    def error(self, first_index: int) -> DamageError:
        return damage(f"{_files.shown(self.location)}: {self.cause}", first_index, first_index + self.num_episodes - 1)

    def facts(self, start: int, stop: int) -> Mapping[str, Any]:
        raise EpisodesDamageError(f"{_files.shown(self.location)}: {self.cause}", 0, self.num_episodes - 1)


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


@contextlib.contextmanager
def _blaming(first_index: int, start: int, stop: int) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        first, last = (error.first, error.last) if isinstance(error, EpisodesDamageError) else (start, stop - 1)
        raise damage(str(error).rstrip("."), first_index + first, first_index + last) from None


def _salvage(
    read: Callable[[int, int], Iterable[Block | Empty]],
    check: Callable[[Block], object],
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
                check(item)
            if kept and stop - start == 1:  # The pieces of one episode are too large to keep together.
                kept = None
            if kept is not None:
                kept.append(item)
    except DamageError as error:
        if stop - start == 1:
            yield Damaged(first_index + start, id_of(start), str(error).removesuffix(_SKIP_ADVICE).strip())
        else:
            yield from _salvage(read, check, start, (start + stop) // 2, first_index, id_of)
            yield from _salvage(read, check, (start + stop) // 2, stop, first_index, id_of)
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
