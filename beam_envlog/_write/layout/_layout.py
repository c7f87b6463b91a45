"""The second stage: from the receipts alone, the schema and what goes into each file."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._writer import JoinsParts, OnePartPerSplit, Part, Place, Reviser, Revision, table_of
from beam_envlog._model import _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Path
from beam_envlog._write._job import Job, Receipt
from beam_envlog._write._roster import UNNAMED, Roster
from beam_envlog._write.layout._addresses import Addresses
from beam_envlog._write.layout._inventory import Inventory
from beam_envlog._write.layout._patches import NO_PATCH

_FLAG = _types.Leaf("number", seen=frozenset(["bool"]))
_EMPTY = Schema(_types.struct(dict.fromkeys(("is_first", "is_last", "is_terminal"), _FLAG)), _types.NONE, Legend())


class Renaming(NamedTuple):
    unnamed: Array  # This marks the episodes whose id follows their index.
    ids: dict[int, str]  # By their slots, successors have the ids of the episodes that they replace.


class Patching(NamedTuple):
    slots: Array
    addresses: Addresses  # These lead to the patches for the episodes in those slots.
    unchanged: frozenset[Path]


class Blueprint(NamedTuple):
    """A final part. Its `files` are those that are already right, and its `tables` are written from `addresses`."""

    part: Part
    schema: Schema
    roster: bytes
    tables: tuple[str, ...]
    addresses: Addresses | None = None
    renaming: Renaming | None = None  # It has one if any episode gets another index or id than it was staged with.
    patching: Patching | None = None
    revision: Revision | None = None  # With one, it needs no addresses.


class _Draft(NamedTuple):
    """The episodes of one final part, by their numbers in the inventory."""

    split: str
    members: Array


def lay_out(
    job: Job,
    new: Sequence[Receipt],
    old: Sequence[Receipt] = (),
    left_out: Array | None = None,
    patches: Iterable[Block] = (),
    successors: Mapping[int, int] | None = None,
) -> list[Blueprint]:
    """The final parts. The other arguments are for a dataset that is updated.

    Args:
        old: Its parts.
        left_out: A bool for each episode, old then new. The id of an old one goes to no other episode, ever.
        patches: Old episodes for which `_patches.as_patch` gives a patch. They keep their place, id, index, split and
            pictures.
        successors: For the origin of a new episode, that of the one which it replaces, and whose id and split it
            takes. That one is left out, if an earlier run has not removed it.
    """
    inventory = Inventory(job, old, new, left_out, patches, successors)
    if not inventory.stays.any():
        part = Part(Place(DEFAULT_SPLIT, 0, 1, 0, 0, 0), 0, 0, 0, {})
        return [Blueprint(part, _EMPTY, Roster.join([]).pack(), job.writer.tables(_EMPTY))]
    drafts = [_Draft(split, own) for split in inventory.splits for own in _parts_of(job, inventory, split) if len(own)]
    places = list(_places(drafts, inventory.roster.lengths))
    if inventory.reviser:
        return _revised(job, inventory, inventory.reviser, drafts, places)
    return [
        _blueprint(job, inventory, draft.members, place, _right_files(job, inventory, draft.members, place))
        for draft, place in zip(drafts, places)
    ]


def _revised(
    job: Job, inventory: Inventory, reviser: Reviser, drafts: Sequence[_Draft], places: Sequence[Place]
) -> list[Blueprint]:
    owners, old = [int(inventory.owners[draft.members[0]]) for draft in drafts], inventory.old_receipts
    moves = dict(zip(owners, places))
    revisions = reviser.revisions(inventory.schema, [inventory.change_of(n, moves.get(n)) for n in old])
    added = [place.first_episode for owner, place in zip(owners, places) if owner not in old]
    shift, blueprints = reviser.shift(added[0]) if revisions and added else 0, []
    for (_, members), owner, place in zip(drafts, owners, places):
        if not revisions or owner not in old:
            blueprints.append(_blueprint(job, inventory, members, place._replace(shift=shift), {}))
        else:
            files = revision.kept if (revision := revisions[owner]) else inventory.receipts[owner].files
            blueprints.append(_blueprint(job, inventory, members, place, files, revision))
    return blueprints


def _parts_of(job: Job, inventory: Inventory, split: str) -> list[Array]:
    """The members of each final part of a split. Old parts stay as they are, and so do new ones where they can."""
    receipts = inventory.receipts
    parts = [inventory.members([number], split) for number in inventory.old_receipts]
    if new := [number for number in inventory.new_receipts if len(inventory.members([number], split))]:
        for group in [new] if job.spills else _overlapping(new, inventory.rosters):
            members = inventory.members(sorted(group), split)
            members = members[job.sharding.order(inventory.roster.take(members))]
            if len(group) == 1 and receipts[group[0]].frames is None:
                parts.append(members)
            else:
                parts += _dealt(job, inventory, members)
    return [np.concatenate(parts)] if parts and isinstance(job.writer, OnePartPerSplit) else parts


def _blueprint(
    job: Job,
    inventory: Inventory,
    members: Array,
    place: Place,
    files: dict[str, StoredFile],
    revision: Revision | None = None,
) -> Blueprint:
    """The `files` are right already. Those of a part whose files were joined need not be of every table."""
    schema, receipt = inventory.schema, inventory.receipts[inventory.owners[members[0]]]
    tables = job.writer.tables(schema)
    if files and not revision:
        done = tables if isinstance(job.writer, JoinsParts) else set(map(table_of, files))
        tables = tuple(table for table in tables if table not in done)
    steps, size = int(inventory.roster.lengths[members].sum()), round(inventory.decoded_bytes[members].sum())
    part = Part(place, len(members), steps, size, files, None if tables else receipt.summary)
    blueprint = Blueprint(part, schema, inventory.final_roster.take(members).pack(), tables)
    if not tables:
        return blueprint
    if len(slots := np.flatnonzero(inventory.patch_numbers[members] != NO_PATCH)):
        addresses = inventory.patches.address_book.look_up(inventory.patch_numbers[members[slots]], part)
        blueprint = blueprint._replace(patching=Patching(slots, addresses, inventory.patches.unchanged))
    if revision:
        return blueprint._replace(revision=revision)
    if inventory.is_renamed[members].any():
        before = map(inventory.predecessors.get, members.tolist() if inventory.predecessors else ())
        ids = {slot: episode.id for slot, episode in enumerate(before) if episode}
        unnamed = inventory.roster.copies[members] == UNNAMED
        unnamed[list(ids)] = False
        blueprint = blueprint._replace(renaming=Renaming(unnamed, ids))
    return blueprint._replace(addresses=inventory.address_book.look_up(members, part))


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


def _dealt(job: Job, inventory: Inventory, members: Array) -> list[Array]:
    lengths, stored = inventory.roster.lengths[members], inventory.stored_bytes[members]
    if job.sharding.num_shards:
        # Rows, unlike estimated bytes, do not depend on how the work was split.
        cuts = _balanced_cuts(lengths, job.sharding.num_shards)
    elif job.sharding.shard_size:
        cuts = _balanced_cuts(stored, math.ceil(stored.sum() / job.sharding.shard_size))
    else:
        count = max(stored.sum() / job.writer.part_bytes, len(members) / job.writer.most_episodes(inventory.schema))
        cuts = _balanced_cuts(stored, math.ceil(count))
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


def _right_files(job: Job, inventory: Inventory, members: Array, place: Place) -> dict[str, StoredFile]:
    """Those that a part has already, if it is all of one staged or published part, and nothing in it changes."""
    schema, owners = inventory.schema, inventory.owners[members]
    receipt = inventory.receipts[owners[0]]
    if receipt.frames is not None or len(members) != receipt.episodes or (owners != owners[0]).any():
        return {}
    is_changed = inventory.is_renamed[members] | (inventory.patch_numbers[members] != NO_PATCH)
    if is_changed.any() or inventory.is_outdated[members[0]]:
        return {}
    writer, own = job.writer, receipt.schema.without_idle_notes()

    def is_right(table: str) -> bool:
        wanted: Any = writer.signature(table, schema, place if job.needs_places else None)
        return bool(wanted == writer.signature(table, own, receipt.place if job.needs_places else None))

    right = set(filter(is_right, writer.tables(schema))) if own.legend.is_aligned_with(schema.legend) else set()
    if job.needs_places and len(right) < len(writer.tables(schema)):
        return {}
    return {key: file for key, file in receipt.files.items() if table_of(key) in right}
