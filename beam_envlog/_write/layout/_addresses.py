"""Where each episode of a final part is to be read from, in a few dozen bytes however many files there are."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from beam_envlog._formats._writer import Part
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog._write._job import Receipt


class Addresses(NamedTuple):
    """The arrays have a value for each episode."""

    parts: Sequence[tuple[Part, Schema]]  # sources in the final format
    packed_spills: bytes  # the locations of the other sources
    sources: Array  # numbered through the parts, and then the spills
    starts: Array  # of its frame, in a spill
    ends: Array
    slots: Array  # in its frame, or in its part
    sizes: Array  # decoded

    @property
    def spills(self) -> list[str]:
        return zlib.decompress(self.packed_spills).decode(errors="surrogateescape").split("\0")[:-1]

    def as_bytes(self) -> bytes:
        """Equal for addresses that lead to the same episodes of the spills, and to the same places in the parts."""
        arrays = self.sources, self.starts, self.ends, self.slots
        return b"".join([self.packed_spills, *(array.tobytes() for array in arrays)])

    @classmethod
    def join(cls, addresses: Sequence["Addresses"]) -> "Addresses":
        """Of some that have spills alone."""
        numbers: dict[str, int] = {}
        sources = [
            np.array([numbers.setdefault(name, len(numbers)) for name in own.spills])[own.sources] for own in addresses
        ]
        others = (np.concatenate(arrays) for arrays in zip(*(own[3:] for own in addresses)))
        return cls((), _packed(list(numbers)), np.concatenate(sources), *others)


def _packed(locations: Sequence[str]) -> bytes:
    return zlib.compress("".join(f"{location}\0" for location in locations).encode(errors="surrogateescape"), 1)


class AddressBook:
    """The episodes of some receipts, numbered through."""

    def __init__(self, receipts: Sequence[Receipt], owners: Array, sizes: Array) -> None:
        self._receipts, self._owners, self._sizes = receipts, owners, sizes.astype(np.int64)
        self._is_spill = np.array([receipt.frames is not None for receipt in receipts])
        frames = [np.array([[0, 0], [r.episodes, 0]]) if r.frames is None else r.frames for r in receipts]
        marks, is_last = np.concatenate(frames), np.cumsum(list(map(len, frames))) - 1
        low = np.delete(np.arange(len(marks)), is_last)
        counts = marks[low + 1, 0] - marks[low, 0]
        self._frames = np.repeat(np.arange(len(low)), counts)
        self._starts, self._ends, self._firsts = marks[low, 1], marks[low + 1, 1], np.cumsum(counts) - counts

    def addresses(self, members: Array, part: Part) -> Addresses:
        """`part` lends its place to staged parts, which have none yet."""
        owners, frames = self._owners[members], self._frames[members]
        used, sources = np.unique(owners + self._is_spill[owners] * len(self._receipts), return_inverse=True)
        receipts = [self._receipts[number] for number in (used % len(self._receipts)).tolist()]
        parts = [
            (Part(r.place or part.place, r.episodes, r.steps, r.decoded_bytes, r.files, r.summary), r.schema)
            for r in receipts
            if r.frames is None
        ]
        spills = _packed([receipt.files["spill"].location for receipt in receipts[len(parts) :]])
        slots = members - self._firsts[frames]
        return Addresses(parts, spills, sources, self._starts[frames], self._ends[frames], slots, self._sizes[members])
