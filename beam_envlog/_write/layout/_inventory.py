"""All that the layout knows of the episodes: which of them stay, under which ids, in which splits, and their schema."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from beam_envlog._formats._manifest import FORMAT_VERSION, manifest_json
from beam_envlog._formats._writer import Change, Place, RefusesSchemas, Reviser, RevisesParts
from beam_envlog._model import _schema, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog._write._job import Job, Receipt
from beam_envlog._write._roster import Roster
from beam_envlog._write.layout import _former, _identities, _published
from beam_envlog._write.layout._addresses import AddressBook
from beam_envlog._write.layout._former import Former
from beam_envlog._write.layout._patches import NO_PATCH, Patches


class Inventory:
    """The episodes of all receipts, numbered through: first those of the old parts, and then the new ones.

    The arguments are those of `lay_out`.
    """

    def __init__(
        self,
        job: Job,
        old: Sequence[Receipt],
        new: Sequence[Receipt],
        left_out: Array | None,
        patches: Iterable[Block],
        successors: Mapping[int, int] | None,
    ) -> None:
        self._job, self._old, self.receipts = job, old, [*old, *new]
        self.rosters = [Roster.unpack(receipt.roster) for receipt in self.receipts]
        self.roster = Roster.join(self.rosters)
        counts = np.array([receipt.episodes for receipt in self.receipts], np.int64)
        self._bounds = np.concatenate([[0], np.cumsum(counts)])
        self.owners = np.repeat(np.arange(len(self.receipts)), counts)
        self.is_old = self.owners < len(old)
        self.old_receipts = range(len(old))
        self.new_receipts = sorted(range(len(old), len(counts)), key=lambda n: self.rosters[n].rank(0))
        self.decoded_bytes = self._by_episode([receipt.decoded_bytes for receipt in self.receipts])
        self.stored_bytes = self._by_episode([receipt.stored_bytes for receipt in self.receipts])

        is_replaced = self.is_old & np.isin(self.roster.origins, list((successors or {}).values()))
        self.stays = ~is_replaced if left_out is None else ~is_replaced & ~left_out
        earlier = {**manifest_json(job.output), **job.inherited} if job.extends else {}
        self._former = _former.listed_in(earlier)
        # The files of an earlier format version lack keys and hold absolute paths, so none of them can stay.
        is_outdated = earlier.get("format_version") != FORMAT_VERSION and bool(earlier)
        self.is_outdated = self.is_old & is_outdated
        self.predecessors = self._predecessors(successors, is_replaced) if successors else {}
        self.reviser: Reviser | None = None
        if old and not is_outdated and isinstance(job.writer, RevisesParts):
            self.reviser = job.writer.reviser(job.output, old[0].schema, list(map(_published.part_of, old)))
        self.patches = Patches(job, old, patches, self.reviser)
        self.patch_numbers = np.concatenate([self.patches.numbers, np.full((~self.is_old).sum(), NO_PATCH)])

        self.splits = sorted({own.split for own in self.receipts} | {own.split for own in self.predecessors.values()})
        self._split_numbers = np.array([self.splits.index(own.split) for own in self.receipts], np.int32)[self.owners]
        self._split_numbers[list(self.predecessors)] = [self.splits.index(e.split) for e in self.predecessors.values()]

    def _by_episode(self, sizes: Sequence[float]) -> Array:
        """Shares out each receipt's bytes by the lengths of its episodes."""
        row_bytes = np.array([size / max(receipt.steps, 1) for receipt, size in zip(self.receipts, sizes)])
        return np.asarray(self.roster.lengths * row_bytes[self.owners])

    def _predecessors(self, successors: Mapping[int, int], is_replaced: Array) -> dict[int, Former]:
        added = np.flatnonzero(self.stays & ~self.is_old)
        candidates = [*self._former, *_former.among(self._job, self._old, is_replaced)]
        found = _former.predecessors(self.roster.take(added), successors, candidates)
        return {int(added[place]): episode for place, episode in found.items()}

    def change_of(self, number: int, place: Place | None) -> Change:
        own = slice(*self._bounds[number : number + 2])
        return Change(
            _published.part_of(self._old[number]), place, self.stays[own], self.patch_numbers[own] != NO_PATCH
        )

    def members(self, numbers: Sequence[int], split: str) -> Array:
        """The episodes of these receipts that stay, and belong to the split."""
        members = np.concatenate([np.arange(self._bounds[number], self._bounds[number + 1]) for number in numbers])
        return np.asarray(members[self.stays[members] & (self._split_numbers[members] == self.splits.index(split))])

    @functools.cached_property
    def schema(self) -> Schema:
        staying = np.flatnonzero(self.stays & self.is_old)
        if not self.reviser or not len(staying) or np.array_equal(self._is_untouched, self.is_old):
            return self._union()
        added = [self.receipts[number].schema for number in self.new_receipts]
        return self.reviser.with_used_labels(self._union(), staying[np.lexsort(self.roster.take(staying).ranks)], added)

    @property
    def _is_untouched(self) -> Array:
        return np.asarray(self.is_old & self.stays & (self.patch_numbers == NO_PATCH))

    def _union(self) -> Schema:
        """The old parts come first, so that their labels keep their numbers."""
        changes = [*filter(None, [self.patches.schema]), *(self.receipts[n].schema for n in self.new_receipts)]
        new, writer = _schema.union_of(changes) if changes else None, self._job.writer
        old = self._old_schema(new) if (self.stays & self.is_old).any() else None
        if new is None:
            assert old
            return old
        if isinstance(writer, RefusesSchemas):
            return writer.schema_of_all(old, new).without_idle_notes()
        return (old.union(new) if old else new).without_idle_notes()

    def _old_schema(self, new: Schema | None) -> Schema:
        """Without the metadata that only removed or patched episodes had, so that a label can be taken back."""
        schema, is_untouched = self._old[0].schema, self._is_untouched
        if new and not is_untouched.any():
            return schema._replace(metadata=new.metadata)
        if np.array_equal(is_untouched, self.is_old):
            return schema
        added = dict(_types.leaf_types(_types.union(new.metadata, _types.NONE))) if new else {}
        unused = {path for path, own in _types.leaf_types(schema.metadata) if own.nullable and own != added.get(path)}
        for number, part in enumerate(self._old):
            slots = np.flatnonzero(is_untouched[self._bounds[number] : self._bounds[number + 1]])
            batches = _published.facts(self._job, part, "metadata", slots)
            while unused and (batch := next(batches, None)) is not None:
                unused = {path for path in unused if all(_tree.get(own, path) is None for own in batch)}
        metadata = _types.map_types(lambda path, leaf: _types.NONE if path in unused else leaf, schema.metadata)
        return schema._replace(metadata=metadata).without_idle_notes()

    @functools.cached_property
    def final_roster(self) -> Roster:
        """With indices and ids under which no new episode collides with another, old, former or new."""
        added, final = self.stays & ~self.is_old, Roster(*(values.copy() for values in self.roster))
        taken = Roster.join([self.roster.take(self.is_old), _former.roster_of(self._former)])
        heirs, inherited = list(self.predecessors), _former.roster_of(list(self.predecessors.values()))
        final.names[heirs], final.copies[heirs] = inherited.names, inherited.copies
        for values, decided in zip(final, _identities.distinct(final.take(added), taken)):
            values[added] = decided
        final.copies[heirs] = inherited.copies
        return final

    @functools.cached_property
    def is_renamed(self) -> Array:
        final, staged, heirs = self.final_roster, self.roster, list(self.predecessors)
        marks: Array = (final.indices != staged.indices) | (final.copies != np.maximum(staged.copies, 1))
        marks[heirs] |= final.names[heirs] != staged.names[heirs]
        return marks

    @functools.cached_property
    def address_book(self) -> AddressBook:
        return AddressBook(self.receipts, self.owners, self.decoded_bytes)
