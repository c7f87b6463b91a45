"""The second stage: from the receipts alone, the schema and what goes into each file."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._writer import Part, Place, table_of
from beam_envlog._model import _schema, _types
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._write._job import Job, Receipt
from beam_envlog._write.layout import _identities
from beam_envlog._write.layout._addresses import AddressBook, Addresses
from beam_envlog._write.layout._keys import UNNAMED, Keys

_FLAG = _types.Leaf("number", seen=frozenset(["bool"]))
_EMPTY = Schema(_types.struct(dict.fromkeys(("is_first", "is_last", "is_terminal"), _FLAG)), _types.NONE, Legend())


class Blueprint(NamedTuple):
    """A final part. Its `files` are those that are already right, and the others are written from `addresses`."""

    part: Part
    schema: Schema
    keys: bytes
    tables: tuple[str, ...]  # still to be written
    addresses: Addresses | None = None
    unnamed: Array | None = None  # if any episode is renamed, those whose id follows their index


class _Draft(NamedTuple):
    """Episodes of one split, by their numbers among those of all receipts."""

    split: str
    members: Array


def lay_out(
    job: Job, new: Sequence[Receipt], old: Sequence[Receipt] = (), gone: Array | None = None
) -> list[Blueprint]:
    """`old` are the parts of a dataset that is appended to. `gone` marks episodes, old then new, to leave out."""
    receipts = [*old, *new]
    all_keys = [Keys.unpack(receipt.keys) for receipt in receipts]
    staged, counts = Keys.join(all_keys), np.array([receipt.episodes for receipt in receipts], np.int64)
    starts, owners = np.cumsum(counts) - counts, np.repeat(np.arange(len(receipts)), counts)
    stays = np.ones(len(owners), bool) if gone is None else ~gone
    if not stays.any():
        part = Part(Place(DEFAULT_SPLIT, 0, 1, 0, 0, 0), 0, 0, 0, {})
        return [Blueprint(part, _EMPTY, staged.take(stays).pack(), job.writer.tables(_EMPTY))]
    is_new = owners >= len(old)
    final = Keys(*(values.copy() for values in staged))
    decided = _identities.distinct(staged.take(stays & is_new), staged.take(stays & ~is_new))
    for values, changed in zip(final, decided):
        values[stays & is_new] = changed
    is_renamed = (final.indices != staged.indices) | (final.copies != np.maximum(staged.copies, 1))

    by_rank = sorted(range(len(old), len(receipts)), key=lambda number: all_keys[number].rank(0))
    schema = _schema.union_of(receipts[number].schema for number in (*range(len(old)), *by_rank)).without_idle_notes()
    decoded, stored = (
        staged.lengths * np.array([size / max(receipt.steps, 1) for receipt, size in zip(receipts, sizes)])[owners]
        for sizes in zip(*((receipt.decoded_bytes, receipt.stored_bytes) for receipt in receipts))
    )

    def members(numbers: Sequence[int]) -> Array:
        places = np.concatenate([np.arange(starts[number], starts[number] + counts[number]) for number in numbers])
        return np.asarray(places[stays[places]])

    drafts: list[_Draft] = []
    for split in sorted({receipt.split for receipt in receipts}):
        own = [members([number]) for number in range(len(old)) if receipts[number].split == split]
        numbers = [number for number in by_rank if receipts[number].split == split]
        for group in filter(None, [numbers]) if job.spills else _overlapping(numbers, all_keys):
            places = members(sorted(group))
            places = places[job.sharding.order(staged.take(places))]
            is_final = len(group) == 1 and receipts[group[0]].frames is None
            own += [places] if is_final else _dealt(job, places, staged.lengths[places], stored[places])
        drafts += [
            _Draft(split, places) for places in ([np.concatenate(own)] if job.writer.one_part else own) if len(places)
        ]

    blueprints, stock = [], functools.cache(lambda: AddressBook(receipts, owners, decoded))
    for draft, place in zip(drafts, _places(drafts, staged.lengths)):
        places = draft.members
        first, has_one_owner = receipts[owners[places[0]]], (owners[places] == owners[places[0]]).all()
        is_intact = has_one_owner and len(places) == first.episodes and not is_renamed[places].any()
        files = _right_files(job, first, schema, place) if is_intact and first.frames is None else {}
        tables = tuple(table for table in job.writer.tables(schema) if table not in map(table_of, files))
        steps, size = int(staged.lengths[places].sum()), round(decoded[places].sum())
        part = Part(place, len(places), steps, size, files, None if tables else first.summary)
        blueprint = Blueprint(part, schema, final.take(places).pack(), tables)
        if tables:
            unnamed = staged.copies[places] == UNNAMED if is_renamed[places].any() else None
            blueprint = blueprint._replace(addresses=stock().addresses(places, part), unnamed=unnamed)
        blueprints.append(blueprint)
    return blueprints


def _overlapping(numbers: list[int], all_keys: list[Keys]) -> list[list[int]]:
    """Groups the parts, in order, so that no two groups interleave. Usually each part is a group of its own."""
    groups: list[list[int]] = []
    reach: tuple[int, ...] = ()
    for number in numbers:
        if all_keys[number].rank(0) > reach:
            groups.append([])
        groups[-1].append(number)
        reach = max(reach, all_keys[number].rank(-1))
    return groups


def _dealt(job: Job, places: Array, lengths: Array, stored: Array) -> list[Array]:
    if job.sharding.num_shards:  # by rows, which unlike bytes do not depend on how the work was split
        cuts = _balanced_cuts(lengths, job.sharding.num_shards)
    else:
        cuts = _balanced_cuts(stored, math.ceil(stored.sum() / (job.sharding.shard_size or job.writer.part_bytes)))
    return [places[start:stop] for start, stop in itertools.pairwise(cuts)]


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
        wanted: Any = writer.signature(table, schema, place if writer.needs_place else None)
        return bool(wanted == writer.signature(table, own, receipt.place if writer.needs_place else None))

    right = set() if own.legend.renumberings(schema.legend) else set(filter(is_right, writer.tables(schema)))
    if writer.needs_place and len(right) < len(writer.tables(schema)):
        return {}
    return {key: file for key, file in receipt.files.items() if table_of(key) in right}
