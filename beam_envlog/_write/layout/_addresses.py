"""Where each episode of a final part is to be read from, in a few dozen bytes however many files there are."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from beam_envlog._formats._writer import Part
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog._write._job import Receipt

# A holder is a part or a spill, by its number. A frame is given by its bytes in a spill, and a part is one frame.
_ADDRESS = np.dtype([(name, np.int64) for name in ("holder", "frame_start", "frame_end", "slot", "decoded_bytes")])


class Addresses(NamedTuple):
    """The holders are numbered through the parts, and then through the spills."""

    parts: Sequence[tuple[Part, Schema]]
    packed_spills: bytes
    episodes: Array  # It has an `_ADDRESS` for each episode, in their final order.

    @property
    def spills(self) -> list[str]:
        return zlib.decompress(self.packed_spills).decode(errors="surrogateescape").split("\0")[:-1]

    def as_bytes(self) -> bytes:
        """Equal for addresses that lead to the same episodes of the spills, and to the same places in the parts."""
        return self.packed_spills + self.episodes.tobytes()

    @classmethod
    def join(cls, several: Sequence["Addresses"]) -> "Addresses":
        """None of them may lead to a part."""
        numbers: dict[str, int] = {}
        holders = []
        for addresses in several:
            renumbered = np.array([numbers.setdefault(location, len(numbers)) for location in addresses.spills])
            holders.append(renumbered[addresses.episodes["holder"]])
        episodes = np.concatenate([addresses.episodes for addresses in several])
        episodes["holder"] = np.concatenate(holders)
        return cls((), _packed(list(numbers)), episodes)


def _packed(locations: Sequence[str]) -> bytes:
    return zlib.compress("".join(f"{location}\0" for location in locations).encode(errors="surrogateescape"), 1)


class AddressBook:
    """Knows the address of every episode of some receipts. The episodes are numbered through all of them."""

    def __init__(self, receipts: Sequence[Receipt], owners: Array, decoded_bytes: Array) -> None:
        """`owners` has the number of each episode's receipt."""
        self._receipts, self._owners, self._decoded_bytes = receipts, owners, decoded_bytes
        self._is_spill = np.array([receipt.frames is not None for receipt in receipts])
        # Each receipt has a mark at the start of each frame, and one at its end: an episode's number and a byte.
        own_marks = [np.array([[0, 0], [r.episodes, 0]]) if r.frames is None else r.frames for r in receipts]
        marks, closing_marks = np.concatenate(own_marks), np.cumsum(list(map(len, own_marks))) - 1
        opening_marks = np.delete(np.arange(len(marks)), closing_marks)
        (first_episodes, self._frame_starts), (stops, self._frame_ends) = (
            marks[opening_marks].T,
            marks[opening_marks + 1].T,
        )
        counts = stops - first_episodes
        self._frames = np.repeat(np.arange(len(counts)), counts)
        self._first_in_frame = np.cumsum(counts) - counts

    def look_up(self, members: Array, part: Part) -> Addresses:
        """`part` lends its place to staged parts, which have none yet."""
        owners, frames = self._owners[members], self._frames[members]
        # Adding the number of receipts to each spill's number sorts the spills behind the parts.
        used, holders = np.unique(owners + self._is_spill[owners] * len(self._receipts), return_inverse=True)
        receipts = [self._receipts[number] for number in (used % len(self._receipts)).tolist()]
        parts = [
            (Part(r.place or part.place, r.episodes, r.steps, r.decoded_bytes, r.files, r.summary), r.schema)
            for r in receipts
            if r.frames is None
        ]
        episodes = np.empty(len(members), _ADDRESS)
        episodes["holder"], episodes["slot"] = holders, members - self._first_in_frame[frames]
        episodes["frame_start"], episodes["frame_end"] = self._frame_starts[frames], self._frame_ends[frames]
        episodes["decoded_bytes"] = self._decoded_bytes[members]
        spills = _packed([receipt.files["spill"].location for receipt in receipts[len(parts) :]])
        return Addresses(parts, spills, episodes)
