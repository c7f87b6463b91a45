"""Many episodes in one set of columns: the form in which they are written."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _tree, _types
from beam_envlog._model._columns import Array
from beam_envlog._model._content import Decoded
from beam_envlog._model._episode import Episode, split_id
from beam_envlog._model._tree import Tree
from beam_envlog._model._types import Type

_MOST_LOOSE_EPISODES = 2048
_BYTES_PER_EPISODE = 300  # its id, source and so on
_BYTES_PER_BATCH = 8192  # the objects around its arrays


@dataclass
class Batch:
    columns: Tree
    type: Type
    rows: str  # as `Provenance.rows`
    lengths: Array
    about: dict[str, Array]  # for each episode: index, id, source, total_reward, ending, padded, metadata

    def __len__(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def bounds(self) -> Array:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @functools.cached_property
    def first_steps(self) -> Array:
        """Zero, except for pieces of cut episodes."""
        return np.array([split_id(name)[1] if "#" in name else 0 for name in self.about["id"]], np.int64)

    @functools.cached_property
    def nbytes(self) -> int:
        return _columns.size_in_bytes((self.columns, self.about.get("metadata"))) + _BYTES_PER_EPISODE * len(self)

    def slice(self, start: int, stop: int) -> "Batch":
        if (start, stop) == (0, len(self)):
            return self
        rows = slice(self.bounds[start], self.bounds[stop])
        about = {name: values[start:stop] for name, values in self.about.items()}
        columns = _tree.map_leaves(lambda column: column[rows], self.columns)
        return Batch(columns, self.type, self.rows, self.lengths[start:stop], about)

    def take(self, order: Array) -> "Batch":
        if len(order) and (np.diff(order) == 1).all():
            return self.slice(int(order[0]), int(order[-1]) + 1)
        lengths = self.lengths[order]
        rows = np.repeat(self.bounds[order] - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
        columns = _tree.map_leaves(lambda column: column.take(rows, axis=0), self.columns)
        return Batch(columns, self.type, self.rows, lengths, {name: part[order] for name, part in self.about.items()})

    def conformed(self, type_: Type) -> "Batch":
        columns = _columns.conform(self.columns, self.type, type_, int(self.bounds[-1]))
        return Batch(columns, type_, self.rows, self.lengths, self.about)

    def decoded(self) -> Decoded:
        """The episodes' content, each typed by its own values as when it was first read."""
        columns = _tree.map_leaves(_columns.frozen, self.columns or {})
        facts = (self.about[name].tolist() for name in ("total_reward", "ending", "padded"))
        shared = Decoded(columns, None, self.bounds.tolist(), *facts)
        if all(leaf.dense for _, leaf in _types.leaf_types(self.type)):
            return shared
        separate = [_columns.as_columns(shared.content(slot).columns) for slot in range(len(self))]
        return shared._replace(columns=None, separate=separate)


def merge(batches: Sequence[Batch], type_: Type | None = None) -> Batch:
    """Joins batches under `type_`, by default the union of their own."""
    type_ = type_ or _types.union_of(batch.type for batch in batches)
    parts = [batch.conformed(type_) for batch in batches]
    if len(parts) == 1:
        return parts[0]
    return Batch(
        _columns.concatenate([part.columns for part in parts]),
        type_,
        parts[0].rows,
        np.concatenate([part.lengths for part in parts]),
        {name: np.concatenate([part.about[name] for part in parts]) for name in parts[0].about},
    )


class Gatherer:
    """Collects episodes into batches that each have one type, so that no value is converted yet.

    Untouched neighbours are taken from their block in one piece. Anything less than a block is copied out when the
    next block starts, so a few kept episodes do not pin many blocks in memory.
    """

    def __init__(self) -> None:
        self._batches: list[Batch] = []
        self._loose: list[Episode] = []
        self.nbytes = 0  # of the batches made so far
        self._loose_bytes = 0

    def add(self, episode: Episode) -> None:
        loose = self._loose
        if loose and episode._origin is not loose[-1]._origin:
            self.settle()
        self._loose.append(episode)
        if episode._block is None:
            self._loose_bytes += _columns.size_in_bytes(episode._loaded().columns)
            if self._loose_bytes > 8 << 20 or (episode._origin is None and len(self._loose) >= _MOST_LOOSE_EPISODES):
                self.settle()
        elif episode._slot + 2 == len(episode._block.decoded().bounds):
            self.settle()

    def take(self) -> list[Batch]:
        self.settle()
        batches, self._batches, self.nbytes = self._batches, [], 0
        return batches

    def settle(self) -> None:
        loose, self._loose, self._loose_bytes = self._loose, [], 0
        if not loose:
            return
        block = loose[0]._block
        if block and block.decoded().separate is None and all(episode._block is block for episode in loose):
            made = [_from_block(block.decoded(), loose)]
        else:
            groups: dict[Any, list[Episode]] = {}
            for episode in loose:
                signature = _columns.signature(episode._loaded().columns)
                groups.setdefault((signature, episode._provenance.rows), []).append(episode)
            made = list(map(_from_episodes, groups.values()))
        self._batches += made
        self.nbytes += sum(batch.nbytes + _BYTES_PER_BATCH for batch in made)


def _from_block(decoded: Decoded, episodes: list[Episode]) -> Batch:
    slots = np.array([episode._slot for episode in episodes])
    lengths, columns = np.diff(decoded.bounds), _tree.pruned(decoded.columns)
    if len(slots) != len(lengths) or (slots != np.arange(len(slots))).any():
        columns = Batch(columns, _types.NONE, "", lengths, {}).take(slots).columns
        columns = _tree.map_leaves(lambda column: column if column.base is None else column.copy(), columns)
    facts = (np.array(values, kind)[slots] for values, kind in zip(decoded[3:], (float, object, bool)))
    return _assemble(columns, episodes, *facts)


def _from_episodes(episodes: list[Episode]) -> Batch:
    trees, totals, endings, padded = zip(*(episode._loaded() for episode in episodes))
    return _assemble(
        _columns.concatenate(trees), episodes, np.array(totals), np.array(endings, object), np.array(padded)
    )


def _assemble(columns: Tree, episodes: list[Episode], totals: Array, endings: Array, padded: Array) -> Batch:
    about = {
        "index": np.array([episode._index for episode in episodes], np.int64),
        "id": _columns.object_array([episode._id for episode in episodes]),
        "source": _columns.object_array([episode._provenance.source for episode in episodes]),
        "metadata": _columns.object_array([episode._metadata for episode in episodes]),
        "total_reward": totals,
        "ending": endings,
        "padded": padded,
    }
    lengths = np.array([episode._num_steps for episode in episodes], np.int64)
    return Batch(columns, _columns.type_of(columns), episodes[0]._provenance.rows, lengths, about)


def metadata_type(batch: Batch) -> Type:
    return _columns.type_of(_columns.from_values(batch.about["metadata"].tolist()))


def metadata_columns(batch: Batch, type_: Type) -> Tree:
    """The episodes' metadata as columns with a row for each episode."""
    columns = _columns.from_values(batch.about["metadata"].tolist())
    return _columns.conform(columns, _columns.type_of(columns, measure=False), type_, len(batch))


def metadata_values(columns: Tree, count: int) -> Array:
    """The reverse of `metadata_columns`, with Python's own ints and bools as in a log."""

    def natural(column: Array) -> Array:
        return _columns.object_array([v.item() if type(v) in (np.int64, np.bool_) else v for v in column])

    return _columns.object_array(_columns.to_values(_tree.map_leaves(natural, columns), count))
