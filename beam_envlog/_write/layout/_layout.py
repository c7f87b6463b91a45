"""The second stage: from the receipts alone, the schema and what goes into each file."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._writer import JoinsParts, OnePartPerSplit, Part, Place, RefusesSchemas, Writer, table_of
from beam_envlog._model import _schema, _types
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._write._job import Job, Receipt
from beam_envlog._write._roster import UNNAMED, Roster
from beam_envlog._write.layout import _identities
from beam_envlog._write.layout._addresses import AddressBook, Addresses

_FLAG = _types.Leaf("number", seen=frozenset(["bool"]))
_EMPTY = Schema(_types.struct(dict.fromkeys(("is_first", "is_last", "is_terminal"), _FLAG)), _types.NONE, Legend())


class Blueprint(NamedTuple):
    """A final part. Its `files` are those that are already right, and its `tables` are written from `addresses`."""

    part: Part
    schema: Schema
    roster: bytes
    tables: tuple[str, ...]
    addresses: Addresses | None = None
    unnamed: Array | None = None  # If any episode is renamed, this marks those whose id follows their index.


class _Draft(NamedTuple):
    """The episodes of one final part, by their numbers in the inventory."""

    split: str
    members: Array


class _Inventory:
    """The episodes of all receipts, numbered through: first those of the old parts, and then the new ones."""

    def __init__(self, writer: Writer, old: Sequence[Receipt], new: Sequence[Receipt], left_out: Array | None) -> None:
        self._writer, self.receipts = writer, [*old, *new]
        self.rosters = [Roster.unpack(receipt.roster) for receipt in self.receipts]
        self.roster = Roster.join(self.rosters)
        counts = np.array([receipt.episodes for receipt in self.receipts], np.int64)
        self._bounds = np.concatenate([[0], np.cumsum(counts)])
        self.owners = np.repeat(np.arange(len(self.receipts)), counts)
        self.stays = np.ones(len(self.owners), bool) if left_out is None else ~left_out
        self.old_receipts = range(len(old))
        self.new_receipts = sorted(range(len(old), len(counts)), key=lambda n: self.rosters[n].rank(0))
        self.decoded_bytes = self._by_episode([receipt.decoded_bytes for receipt in self.receipts])
        self.stored_bytes = self._by_episode([receipt.stored_bytes for receipt in self.receipts])

    def _by_episode(self, sizes: Sequence[float]) -> Array:
        """Shares out each receipt's bytes by the lengths of its episodes."""
        row_bytes = np.array([size / max(receipt.steps, 1) for receipt, size in zip(self.receipts, sizes)])
        return np.asarray(self.roster.lengths * row_bytes[self.owners])

    def members(self, numbers: Sequence[int]) -> Array:
        """The episodes of these receipts that stay."""
        members = np.concatenate([np.arange(self._bounds[number], self._bounds[number + 1]) for number in numbers])
        return np.asarray(members[self.stays[members]])

    @functools.cached_property
    def schema(self) -> Schema:
        """The old parts come first, so that their labels keep their numbers."""
        old = self.receipts[0].schema if self.old_receipts else None
        if old and not self.new_receipts:
            return old
        new = _schema.union_of(self.receipts[number].schema for number in self.new_receipts)
        if isinstance(self._writer, RefusesSchemas):
            return self._writer.schema_of_all(old, new).without_idle_notes()
        return (old.union(new) if old else new).without_idle_notes()

    @functools.cached_property
    def final_roster(self) -> Roster:
        """With indices and ids under which no new episode collides with another, old or new."""
        is_new = self.owners >= len(self.old_receipts)
        added, kept = self.stays & is_new, self.stays & ~is_new
        final = Roster(*(values.copy() for values in self.roster))
        for values, decided in zip(final, _identities.distinct(self.roster.take(added), self.roster.take(kept))):
            values[added] = decided
        return final

    @functools.cached_property
    def is_renamed(self) -> Array:
        final, staged = self.final_roster, self.roster
        return np.asarray((final.indices != staged.indices) | (final.copies != np.maximum(staged.copies, 1)))

    @functools.cached_property
    def address_book(self) -> AddressBook:
        return AddressBook(self.receipts, self.owners, self.decoded_bytes)


def lay_out(
    job: Job, new: Sequence[Receipt], old: Sequence[Receipt] = (), left_out: Array | None = None
) -> list[Blueprint]:
    """`old` are the parts of a dataset that is appended to. `left_out` has a bool for each episode, old then new."""
    inventory = _Inventory(job.writer, old, new, left_out)
    if not inventory.stays.any():
        part = Part(Place(DEFAULT_SPLIT, 0, 1, 0, 0, 0), 0, 0, 0, {})
        return [Blueprint(part, _EMPTY, Roster.join([]).pack(), job.writer.tables(_EMPTY))]
    splits = sorted({receipt.split for receipt in inventory.receipts})
    drafts = [
        _Draft(split, members) for split in splits for members in _parts_of(job, inventory, split) if len(members)
    ]
    blueprints: list[Blueprint] = []
    for draft, place in zip(drafts, _places(drafts, inventory.roster.lengths)):
        # Where files were joined, a part can point into those of the parts before it.
        may_stay = not (isinstance(job.writer, JoinsParts) and blueprints and blueprints[-1].tables)
        blueprints.append(_blueprint(job, inventory, draft.members, place, may_stay))
    return blueprints


def _parts_of(job: Job, inventory: _Inventory, split: str) -> list[Array]:
    """The members of each final part of a split. Old parts stay as they are, and so do new ones where they can."""
    receipts = inventory.receipts
    parts = [inventory.members([number]) for number in inventory.old_receipts if receipts[number].split == split]
    if new := [number for number in inventory.new_receipts if receipts[number].split == split]:
        for group in [new] if job.spills else _overlapping(new, inventory.rosters):
            members = inventory.members(sorted(group))
            members = members[job.sharding.order(inventory.roster.take(members))]
            if len(group) == 1 and receipts[group[0]].frames is None:
                parts.append(members)
            else:
                parts += _dealt(job, members, inventory.roster.lengths[members], inventory.stored_bytes[members])
    return [np.concatenate(parts)] if isinstance(job.writer, OnePartPerSplit) else parts


def _blueprint(job: Job, inventory: _Inventory, members: Array, place: Place, may_stay: bool) -> Blueprint:
    schema, owners, any_renamed = inventory.schema, inventory.owners[members], inventory.is_renamed[members].any()
    receipt = inventory.receipts[owners[0]]
    is_one_whole_part = receipt.frames is None and len(members) == receipt.episodes and (owners == owners[0]).all()
    files = _right_files(job, receipt, schema, place) if may_stay and is_one_whole_part and not any_renamed else {}
    tables = tuple(table for table in job.writer.tables(schema) if table not in map(table_of, files))
    tables = () if files and isinstance(job.writer, JoinsParts) else tables
    steps, size = int(inventory.roster.lengths[members].sum()), round(inventory.decoded_bytes[members].sum())
    part = Part(place, len(members), steps, size, files, None if tables else receipt.summary)
    roster = inventory.final_roster.take(members).pack()
    if not tables:
        return Blueprint(part, schema, roster, tables)
    unnamed = inventory.roster.copies[members] == UNNAMED if any_renamed else None
    return Blueprint(part, schema, roster, tables, inventory.address_book.look_up(members, part), unnamed)


def _overlapping(numbers: list[int], rosters: list[Roster]) -> list[list[int]]:
    """Groups the parts, in order, so that no two groups interleave. Usually each part is a group of its own."""
    groups: list[list[int]] = []
    reach: tuple[int, ...] = ()
    for number in numbers:
        if rosters[number].rank(0) > reach:
            groups.append([])
        groups[-1].append(number)
        reach = max(reach, rosters[number].rank(-1))
    return groups


def _dealt(job: Job, members: Array, lengths: Array, stored: Array) -> list[Array]:
    if job.sharding.num_shards:
        # Rows, unlike estimated bytes, do not depend on how the work was split.
        cuts = _balanced_cuts(lengths, job.sharding.num_shards)
    else:
        cuts = _balanced_cuts(stored, math.ceil(stored.sum() / (job.sharding.shard_size or job.writer.part_bytes)))
    return [members[start:stop] for start, stop in itertools.pairwise(cuts)]


def _balanced_cuts(weights: Array, count: int) -> list[int]:
    """The bounds of `count` runs of about equal weight, none of them empty."""
    count = max(1, min(count, len(weights)))
    middles = np.cumsum(weights) - weights / 2
    cuts = [0]
    for number, ideal in enumerate(middles.searchsorted(weights.sum() * np.arange(1, count) / count).tolist(), 1):
        cuts.append(min(max(ideal, cuts[-1] + 1), len(weights) - (count - number)))
    return [*cuts, len(weights)]


def _places(drafts: list[_Draft], lengths: Array) -> Iterator[Place]:
    counts, episodes, rows = Counter(draft.split for draft in drafts), 0, 0
    numbers: Counter[str] = Counter()
    for serial, (split, members) in enumerate(drafts):
        yield Place(split, numbers[split], counts[split], serial, episodes, rows, len(counts) == 1)
        numbers[split] += 1
        episodes, rows = episodes + len(members), rows + int(lengths[members].sum())


def _right_files(job: Job, receipt: Receipt, schema: Schema, place: Place) -> dict[str, StoredFile]:
    writer, own = job.writer, receipt.schema.without_idle_notes()

    def is_right(table: str) -> bool:
        wanted: Any = writer.signature(table, schema, place if job.needs_places else None)
        return bool(wanted == writer.signature(table, own, receipt.place if job.needs_places else None))

    right = set(filter(is_right, writer.tables(schema))) if own.legend.is_aligned_with(schema.legend) else set()
    if job.needs_places and len(right) < len(writer.tables(schema)):
        return {}
    return {key: file for key, file in receipt.files.items() if table_of(key) in right}
