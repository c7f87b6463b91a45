"""The sink's second stage: from the receipts alone, the schema and what goes into each file."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from beam_envlog._formats._format import StoredFile, Types
from beam_envlog._formats._segment import group_by_size
from beam_envlog._model import _types
from beam_envlog._model._columns import Array
from beam_envlog._write._job import Job, Keys, Receipt
from beam_envlog._write._options import DEFAULT_FILE_BYTES, DEFAULT_SPLIT

_WINDOW_BYTES = 32 << 20
_FLAG = _types.Leaf("number", seen=frozenset(["bool"]))
_EMPTY = Types(_types.struct(dict.fromkeys(("is_first", "is_last", "is_terminal"), _FLAG)), _types.NONE, "rlds")


@dataclass(frozen=True)
class Shard:
    """One final file of each table."""

    split: str
    number: int
    count: int
    types: Types
    episodes: int
    steps: int
    decoded_bytes: int
    source_episodes: int  # in the whole dataset, where an episode that was cut counts once
    files: dict[str, StoredFile]  # the tables that are already right
    # The other tables are written window by window. Each row of a window is (receipt, start, stop).
    receipts: list[Receipt]
    windows: list[Array]


def lay_out(job: Job, receipts: Iterable[Receipt]) -> list[Shard]:
    ordered = sorted(receipts, key=lambda receipt: receipt.split)
    if not ordered:
        return [Shard(DEFAULT_SPLIT, 0, 1, _EMPTY, 0, 0, 0, 0, {}, [], [])]
    types = functools.reduce(Types.union, (receipt.types for receipt in ordered))
    shards: list[Shard] = []
    for _, of_split in itertools.groupby(ordered, lambda receipt: receipt.split):
        members = list(of_split)
        groups = [members] if job.sharding.regroups else _overlapping(members)
        own = [shard for group in groups for shard in _deal(job, group, types)]
        shards += [dataclasses.replace(shard, number=number, count=len(own)) for number, shard in enumerate(own)]
    total = _count_sources(ordered)
    return [dataclasses.replace(shard, source_episodes=total) for shard in shards]


def _count_sources(receipts: list[Receipt]) -> int:
    if not any(Keys.unpack(receipt.keys).first_steps.any() for receipt in receipts):
        return sum(receipt.episodes for receipt in receipts)
    return len(np.unique(np.concatenate([np.unique(Keys.unpack(receipt.keys).indices) for receipt in receipts])))


def _overlapping(receipts: list[Receipt]) -> list[list[Receipt]]:
    """Groups the parts, in order, so that no two groups interleave. Usually each part is a group of its own."""
    spans = []
    for receipt in receipts:
        keys = Keys.unpack(receipt.keys)
        spans.append([(int(keys.indices[end]), int(keys.first_steps[end])) for end in (0, -1)])
    groups: list[list[Receipt]] = []
    reach = (0, 0)
    for (first, last), receipt in sorted(zip(spans, receipts), key=lambda pair: pair[0]):
        if not groups or first >= reach:
            groups.append([])
            reach = last
        groups[-1].append(receipt)
        reach = max(reach, last)
    return groups


def _deal(job: Job, receipts: list[Receipt], types: Types) -> Iterator[Shard]:
    keys = Keys.join([Keys.unpack(receipt.keys) for receipt in receipts])
    order = job.sharding.order(keys.indices, keys.first_steps)
    counts = np.array([receipt.episodes for receipt in receipts])
    owners = np.repeat(np.arange(len(receipts)), counts)[order]
    places = order - (np.cumsum(counts) - counts)[owners]
    lengths = keys.lengths[order]
    decoded = lengths * np.array([receipt.decoded_bytes / receipt.steps for receipt in receipts])[owners]
    stored = lengths * np.array([receipt.stored_bytes / receipt.steps for receipt in receipts])[owners]

    ready: dict[str, StoredFile] = {}
    if len(receipts) == 1 and receipts[0].frames is None:
        cuts, signature = [0, len(order)], job.format.signature
        files = receipts[0].files.items()
        ready = {table: file for table, file in files if signature(table, receipts[0].types) == signature(table, types)}
    elif job.sharding.num_shards:  # by rows, which unlike bytes do not depend on how the work was split
        cuts = _balanced_cuts(lengths, job.sharding.num_shards)
    else:
        cuts = _balanced_cuts(stored, math.ceil(stored.sum() / (job.sharding.shard_size or DEFAULT_FILE_BYTES)))

    for start, stop in itertools.pairwise(cuts):
        used, numbers = np.unique(owners[start:stop], return_inverse=True)
        windows = [
            _window(numbers[low:high], places[start + low : start + high])
            for low, high in group_by_size(decoded[start:stop], _WINDOW_BYTES)
        ]
        yield Shard(
            receipts[0].split,
            number=0,
            count=0,
            types=types,
            episodes=stop - start,
            steps=int(lengths[start:stop].sum()),
            decoded_bytes=round(decoded[start:stop].sum()),
            source_episodes=0,
            files=ready,
            receipts=[dataclasses.replace(receipts[owner], keys=b"") for owner in used],
            windows=windows,
        )


def _window(owners: Array, places: Array) -> Array:
    # A run is in final order, so the episodes that a window takes from it are neighbours.
    used, first, counts = np.unique(owners, return_index=True, return_counts=True)
    return np.stack([used, places[first], places[first] + counts], axis=1)


def _balanced_cuts(weights: Array, count: int) -> list[int]:
    """The bounds of `count` runs of about equal weight, none of them empty."""
    count = max(1, min(count, len(weights)))
    middles = np.cumsum(weights) - weights / 2
    cuts = [0]
    for number, ideal in enumerate(middles.searchsorted(weights.sum() * np.arange(1, count) / count).tolist(), 1):
        cuts.append(min(max(ideal, cuts[-1] + 1), len(weights) - (count - number)))
    return [*cuts, len(weights)]
