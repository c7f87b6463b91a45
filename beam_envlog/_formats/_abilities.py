"""What only some formats can do. A segment subclasses the abilities that it has."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from cachetools import LRUCache

from beam_envlog._formats._segment import Empty, ReadOptions, Segment
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._model._tree import Path, Tree
from beam_envlog._model._types import Leaf

T = TypeVar("T")
_MOST_OPEN_FILES = 32


class KnowsSizes(Segment):
    """Its episodes differ in size, and it can tell by how much. Those of other segments are taken to be equal."""

    def episode_bytes(self) -> Array:
        raise NotImplementedError

    @property
    def largest_episode_bytes(self) -> int:
        return int(self.episode_bytes().max())

    def sizes_as_read(self, options: ReadOptions) -> Array:
        """As `episode_bytes`, but it may leave out the fields that are not decoded."""
        return self.episode_bytes()


def even_sizes(segment: Segment) -> Array:
    return np.full(segment.num_episodes, segment.decoded_bytes / segment.num_episodes)


def episode_bytes(segment: Segment) -> Array:
    return segment.episode_bytes() if isinstance(segment, KnowsSizes) else even_sizes(segment)


def largest_episode_bytes(segment: Segment) -> int:
    if isinstance(segment, KnowsSizes):
        return segment.largest_episode_bytes
    return segment.decoded_bytes // max(segment.num_episodes, 1)


class NumbersEpisodes(Segment):
    """Its format gives each episode a number. Other episodes are counted through their source."""

    def numbers_in_source(self, numbers: Array) -> Array:
        raise NotImplementedError


class Listing(NamedTuple):
    """What a format knows of some neighbouring episodes before it decodes them, and the way to decode a run of them."""

    facts: Mapping[str, Any]
    decode: Callable[[int, int], Block]
    legend: Legend | None = None  # It has one where the episodes show more than their segment could.


Lister = Callable[[int, int], Listing]


class KeepsState(Segment):
    """It keeps something between `facts` and `decode`, such as an open file, and so has `lister` in their place."""

    least_episode_bytes = 0  # What it keeps of an episode takes this much, however small that is stored.

    def lister(self, options: ReadOptions, cached: bool) -> Lister:
        """Begins one pass over the segment."""
        raise NotImplementedError


def plain_lister(segment: Segment, options: ReadOptions) -> Lister:
    return lambda start, stop: Listing(segment.facts(start, stop), functools.partial(segment.decode, options=options))


RunReader = Callable[[int, int], Iterable[Block | Empty]]


class MakesBlocks(Segment):
    """In place of `facts` and `decode`, it makes blocks with all their facts, and words its errors with `damage`."""

    def grouper(
        self, start: int, stop: int, first_index: int, options: ReadOptions, cached: bool
    ) -> tuple[RunReader, Array]:
        """Begins one pass. It gives a function that reads a run of these episodes, and the size of each."""
        raise NotImplementedError


class LogShard(MakesBlocks):
    """A part of a log, which may still grow. It takes care of `max_episode_steps` itself.

    A log can have thousands of small ones, so they are fetched ahead and read together.
    """

    @property
    def settled_episodes(self) -> int:
        """How many of its first episodes can no longer change."""
        raise NotImplementedError

    def fetched(self) -> Self:
        """A copy that holds its files, if they are small. It needs no stamps once it has checked them."""
        raise NotImplementedError

    def bundle_key(self, options: ReadOptions) -> Hashable:
        """Small neighbours for which this is equal, and not None, are read by `read_together`."""
        raise NotImplementedError

    @staticmethod
    def read_together(spans: Sequence[tuple[Any, int, int, int]], options: ReadOptions) -> Block:
        """One block from several shards, each with the index of its episode 0, a start and a stop."""
        raise NotImplementedError

    def read_rows(self, number: int, start: int, stop: int, first_index: int, options: ReadOptions) -> Tree | None:
        """As `RandomAccess.decode_rows`, but its errors name the episodes."""
        raise NotImplementedError


def may_grow(segment: Segment) -> bool:
    return isinstance(segment, LogShard)


def settled_episodes(segment: Segment) -> int:
    return segment.settled_episodes if isinstance(segment, LogShard) else segment.num_episodes


class HasGlimpse(Segment):
    """Even one of its episodes may take long to read, and a few rows show their types."""

    def glimpse(self) -> Self:
        """A copy whose episodes end early, or itself if it is small."""
        raise NotImplementedError


class HasCameraFiles(Segment):
    """Its cameras lie in files of their own, so the other fields can be read where those are lost."""

    def declared_cameras(self) -> Mapping[Path, Leaf]:
        """Their types, for which their files need not be touched."""
        raise NotImplementedError

    def losses(self) -> Iterable[str]:
        """Names the files that are lost, without opening any."""
        raise NotImplementedError

    def frame_places(self) -> str:
        """While this and its stamps are the same, so are all its pictures. It is empty if that cannot be said."""
        return ""


def frame_places(segment: Segment) -> str:
    return segment.frame_places() if isinstance(segment, HasCameraFiles) else ""


def declared_cameras(segment: Segment) -> Mapping[Path, Leaf]:
    return segment.declared_cameras() if isinstance(segment, HasCameraFiles) else {}


class RandomAccess(Segment):
    """It can read a little for less than whole episodes, which makes training samples fast. Each method is optional."""

    def known_lengths(self) -> Array | None:
        """Those of all its episodes, if it knows them without reading, and if none ends in filler."""
        return None

    def least_episodes_read(self) -> int | None:
        """To read fewer neighbouring episodes than this saves nothing. It is None if its file is best read whole."""
        return None

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> Tree | None:
        """The columns of the rows `start` to `stop` of one episode, or None if that takes the whole episode."""
        return None

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, "Locator"]]:
        """For each of these episodes, which are in order and not empty, of those of the fields that it can locate."""
        return [{} for _ in numbers]


def known_lengths(segment: Segment) -> Array | None:
    return segment.known_lengths() if isinstance(segment, RandomAccess) else None


class OpenFiles:
    """The files that locators keep open. One that is dropped closes when its last user is done with it."""

    def __init__(self) -> None:
        self._files: LRUCache[Hashable, Any] = LRUCache(_MOST_OPEN_FILES)
        self._lock = threading.Lock()

    def get(self, key: Hashable, open_file: Callable[[], T]) -> T:
        with self._lock:
            file: T | None = self._files.get(key)
            if file is None:
                file = self._files[key] = open_file()
            return file


class Locator:
    """Where one large field of one episode lies. It is small, can be pickled, and holds nothing open."""

    # If a row costs far more than its own decoding even so, this says why, as in "its frames are ...".
    slowness = ""

    def fetch(self, rows: Sequence[int], files: OpenFiles) -> Sequence[Any]:
        """The values in these rows, which are in order and distinct. Pictures are still encoded.

        It checks what a whole episode's reader would, and raises DamageError with the file's name.
        """
        raise NotImplementedError

    def neighbours(self, rows: Sequence[int]) -> Iterable[int]:
        """The rows that cost little more once these are decoded. Some may lie outside the episode."""
        return ()
