"""What the layout needs to know of each episode, in a few bytes."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _facts
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._identity import drawing_names, hash_names

UNNAMED = 0  # This stands for the copy of an episode whose id follows its index.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


class Roster(NamedTuple):
    indices: Array
    names: Array  # Each is a hash of the uncut id, without a suffix such as ~2.
    copies: Array  # Each is the number in that suffix, or 1.
    first_steps: Array
    origins: Array
    lengths: Array
    rates: Array  # Each is its steps a second, or 0.

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> "Roster":
        return cls.join(list(map(_roster_of, blocks)))

    @classmethod
    def join(cls, parts: Sequence["Roster"]) -> "Roster":
        if len(parts) == 1:
            return parts[0]
        return (
            cls(*map(np.concatenate, zip(*parts))) if parts else cls._make([*np.zeros((6, 0), np.int64), np.zeros(0)])
        )

    def take(self, places: Array | slice) -> "Roster":
        return Roster(*(values[places] for values in self))

    @property
    def ranks(self) -> tuple[Array, ...]:
        """For `np.lexsort`, to give index order."""
        return self.first_steps, self.copies, self.names, self.indices

    def rank(self, place: int) -> tuple[int, ...]:
        return tuple(int(values[place]) for values in self.ranks[::-1])

    def places_in(self, other: "Roster") -> Array:
        """Where each episode is in a later roster of the same dataset, or -1."""
        both = Roster.join([self, other])
        indices, first_steps = both.indices, both.first_steps
        order, places = np.lexsort((first_steps, indices)), np.full(len(self.indices), -1)
        pairs = np.flatnonzero((np.diff(indices[order]) == 0) & (np.diff(first_steps[order]) == 0))
        places[order[pairs]] = order[pairs + 1] - len(places)
        return places

    def pack(self) -> bytes:
        """Neighbours mostly differ by the same amount, so little but the lengths is left."""
        gaps = np.diff(np.stack(self[:5]), prepend=0)
        table = np.vstack([gaps, self.lengths]).astype("<i8")
        planes = table.view(np.uint8).reshape(6, -1, 8).transpose(0, 2, 1)
        return zlib.compress(planes.tobytes(), 1) + zlib.compress(self.rates.astype("<f8").tobytes())

    @classmethod
    def unpack(cls, packed: bytes) -> "Roster":
        planes = np.frombuffer((first := zlib.decompressobj()).decompress(packed), np.uint8).reshape(6, 8, -1)
        table = planes.transpose(0, 2, 1).copy().view("<i8")[..., 0]
        rates = np.frombuffer(zlib.decompress(first.unused_data), "<f8").copy()
        return cls._make([*np.cumsum(table[:-1], axis=1), table[-1], rates])


def name_hashes(ids: Sequence[str]) -> Array:
    """Ids that differ only in a final number get hashes that are evenly spaced."""
    stems: Any
    stem, first = _stem_and_number(ids[0]) if ids else (0, 0)
    prefix = ids[0].removesuffix(str(first)) if ids else ""
    if len(ids) > 1 and first + len(ids) < 10**18 and stem == _stem_hash(prefix) and _is_series(ids, prefix, first):
        stems, numbers = np.uint64(stem), np.arange(first, first + len(ids), dtype=np.uint64)
    else:
        stems, numbers = np.array(list(map(_stem_and_number, ids)), np.uint64).reshape(-1, 2).T
    return np.asarray(stems + numbers * _SPREAD).view(np.int64)


def _is_series(ids: Sequence[str], prefix: str, first: int) -> bool:
    return ids == [f"{prefix}{number}" for number in range(first, first + len(ids))]


def _stem_and_number(name: str) -> tuple[int, int]:
    stem = name.rstrip("0123456789")
    digits = name[len(stem) :]
    is_number = 0 < len(digits) < 19 and (digits[0] != "0" or digits == "0")
    return (_stem_hash(stem), int(digits)) if is_number else (_stem_hash(name + "\0"), 0)


@functools.lru_cache(maxsize=1024)
def _stem_hash(stem: str) -> int:
    return int(hash_names([stem])[0])


def _roster_of(block: Block) -> Roster:
    ids, copies = block.values("id"), np.ones(len(block), np.int64)
    if "~" in "".join(ids):
        ids, numbers = map(list, zip(*map(_facts.split_copy, ids)))
        copies[:] = numbers
    names, is_named = name_hashes(ids), block.fact("is_named")
    copies[~is_named] = UNNAMED
    if len(alike := np.flatnonzero(~is_named & (block.fact("index") == 0))):  # Only their steps can order them.
        names[alike] = hash_names(drawing_names(block.take(alike))).view(np.int64)
    rates = np.full(len(block), block.legend.fps or 0.0)
    return Roster(
        block.fact("index"), names, copies, block.fact("first_step"), block.fact("origin"), block.lengths, rates
    )
