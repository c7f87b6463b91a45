"""What every format offers to be read: a frozen, picklable description of a run of episodes."""

import functools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from beam_envlog._model import _tree
from beam_envlog._model._block import BLOCK_BYTES, Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import FLAGS, Legend
from beam_envlog._system import _files, _machine
from beam_envlog._system._limits import COPIES_IN_FLIGHT
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import _SKIP_ADVICE, DamageError, DataWarning, Error, UsageError


@dataclass(frozen=True)
class ReadOptions:
    fields: tuple[str, ...] | None = None
    alignment: str = "rlds"
    skip_damaged: bool = False
    max_episode_steps: int | None = None
    # Those below change no result, and so are no part of a recipe.
    unused: tuple[str, ...] = ()  # An operation will drop these fields before anything looks at them.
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


WITH_THE_STEPS: Any = object()  # In place of a fact's values, this says that `decode` supplies them.


class EpisodesDamageError(DamageError):
    """Damage that touches the episodes `first` to `last` of a segment, whichever of them were asked for."""

    def __init__(self, cause: object, first: int = 0, last: int = 0) -> None:
        super().__init__(str(cause))
        self.first, self.last = first, last


@dataclass(frozen=True, eq=False, kw_only=True)
class Segment:
    """A shard of a log, or a run of episodes in a file. Its episodes are numbered from 0.

    A format supplies `facts` and `decode`, and raises DamageError with the file's name for what it cannot read.
    `read_episodes` does the rest: it adds the episodes and the remedy to such errors, or skips those episodes; stands
    in for episodes without steps; fills in the usual facts; and decodes only when an episode is looked into.
    A format that can do more subclasses some of `_abilities.py` in place of this class.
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
    listed_as: frozenset[str] = frozenset()  # These paths or globs of a recipe, with operations, lead to it.
    id_parents: Mapping[str, str] | None = None  # The plan puts these folders before the ids with these stems.
    block_bytes: int = BLOCK_BYTES
    keeps_indices: bool = False  # It gives the indices that are stored, as when a staged part is read back.

    lists_by_reading: ClassVar[bool] = False  # It has no index, so its facts cost as much reading as its steps.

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

    def episode_id(self, number: int) -> str:
        return f"{_files.basename(self.location)}/{number}"

    def stored_ids(self) -> Sequence[str] | None:
        """For a dataset of ours, whose ids are not those of `episode_id`. It leaves out any that it cannot list."""
        return None

    def facts(self, start: int, stop: int) -> Mapping[str, Any]:
        """The episodes' `num_steps`, and any other facts that are known without decoding, as `as_facts` takes them."""
        raise NotImplementedError

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        """These episodes, none of which is empty, with the facts that were not known before.

        It may leave out the fields that `options.enters` does not name.
        """
        raise NotImplementedError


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


def damage(cause: object, first: int, last: int) -> DamageError:
    hit = f"episodes {first} to {last}" if last > first else f"episode {first}"
    return DamageError(f"{cause} ({hit}). {_SKIP_ADVICE}")


@functools.cache
def episode_memory_limit() -> int:
    return _machine.usable_memory() // COPIES_IN_FLIGHT


def too_long(name: str, size: int, steps: int) -> Error:
    fitting = max(1, steps * min(_machine.usable_memory() // COPIES_IN_FLIGHT, 256 << 20) // size)
    return Error(
        f"{name} has {steps:,} steps and takes about {size / 2**30:,.1f} GiB, which is too much for this machine's "
        f"memory. Use `max_episode_steps={fitting}` to cut it into pieces."
    )
