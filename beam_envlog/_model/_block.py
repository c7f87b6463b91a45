"""The one container: the columns and facts of some neighbouring episodes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _facts, _tree, _types
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import Facts
from beam_envlog._model._lazy_steps import lazy_steps
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema, union_of
from beam_envlog._model._tree import Tree
from beam_envlog._model._types import Type
from beam_envlog.errors import DamageError

BLOCK_BYTES = 4 << 20
SCORES = "scores"  # This fact is there only for the operation that names scores. It has a named float for each.
_SIZED_METADATA = 32  # The metadata of this many episodes stands for that of a whole block.
_BYTES_PER_EPISODE = 300  # This covers an episode's id, its source and its other facts.


class Block:
    """Immutable. Its episodes share one tree of columns, or, where their types differ, have a list of their own.

    `unread_rewards` has each row's reward once that field is left out, so that pieces still get their totals.
    `range_start` is the first index of the range that the block was read from.
    """

    def __init__(
        self,
        facts: Facts,
        columns: Tree | list[Tree],
        legend: Legend,
        unread_rewards: Array | None = None,
        range_start: int | None = None,
    ) -> None:
        self._facts, self._columns, self._unread_rewards = facts, columns, unread_rewards
        self.legend, self.range_start = legend, range_start
        self._load: Callable[[Array], Block] | None = None
        self._values: dict[str, list[Any]] = {}

    @classmethod
    def lazy(
        cls, facts: Facts, legend: Legend, load: Callable[[Array], "Block"], range_start: int | None = None
    ) -> "Block":
        """A block that is decoded when first looked into, so a filter on the facts at hand decodes nothing.

        `load` gives the episodes in some slots, with whatever facts are still missing.
        """
        block = cls(facts, None, legend, range_start=range_start)
        block._load = load
        return block

    @classmethod
    def of_trees(cls, facts: Facts, trees: list[Tree], legend: Legend) -> "Block":
        """From each episode's own columns."""
        if len(trees) > 1 and len(set(map(_columns.signature, trees))) > 1:
            return cls(facts, trees, legend)
        return cls(facts, trees[0] if len(trees) == 1 else _columns.as_columns(_columns.concatenate(trees)), legend)

    def load(self) -> "Block":
        if load := self._load:
            loaded = load(np.arange(len(self))).load()
            self._facts = loaded._facts | self._facts
            self._columns, self._unread_rewards = loaded._columns, loaded._unread_rewards
            self._load = None  # The loader holds on to the reader's buffers.
        return self

    def _fetch(self, slots: Array) -> "Block":
        """Decodes these episodes alone, unless all are decoded already."""
        return load(slots) if (load := self._load) else self.take(slots)

    @property
    def is_loaded(self) -> bool:
        return self._load is None

    def __reduce__(self) -> tuple[Any, ...]:
        facts = self.facts | {"key": _facts.taken_keys(self.fact("key"))}
        return Block, (facts, self.load()._columns, self.legend, self._unread_rewards), self._known_type()

    def _known_type(self) -> dict[str, Type] | None:
        return {"type": self.type} if "type" in vars(self) else None

    def __len__(self) -> int:
        return len(self._facts["num_steps"])

    def fact(self, name: str) -> Array:
        return (self if name in self._facts else self.load())._facts[name]

    def knows(self, name: str) -> bool:
        """Whether it has this fact without decoding any more."""
        return name in self._facts

    @property
    def facts(self) -> Facts:
        return {name: self.fact(name) for name in _facts.DTYPES}

    def values(self, name: str) -> list[Any]:
        """A fact in Python's own types."""
        if name not in self._values:
            self._values[name] = self.fact(name).tolist()
        return self._values[name]

    @functools.cached_property
    def ids(self) -> list[str]:
        """As users see them, with the first step of each piece."""
        if (self.fact("first_step") == _facts.WHOLE).all():
            return self.values("id")
        return list(map(_facts.full_id, self.values("id"), self.values("first_step")))

    @property
    def plain_ids(self) -> list[str]:
        """The uncut ids as each source would give them if it were read alone."""
        return list(map(str.removeprefix, self.values("id"), self.values("id_parents")))

    def episode_name(self, slot: int) -> str:
        """For the start of a message."""
        source = self.values("source")[slot]
        return f"{source}: episode {self.ids[slot]}" if source else f"Episode {self.ids[slot]}"

    @property
    def lengths(self) -> Array:
        return self._facts["num_steps"]

    @functools.cached_property
    def bounds(self) -> Array:
        """Each episode's first row, then the number of rows."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @functools.cached_property
    def _edges(self) -> list[int]:
        return list(self.bounds.tolist())

    @property
    def num_rows(self) -> int:
        return int(self.bounds[-1])

    @property
    def last_rows(self) -> Array:
        return self.bounds[1:] - 1

    @property
    def filler_rows(self) -> Array:
        """A window is never filler, although it may hold some."""
        return np.asarray(self.last_rows[self.fact("has_filler") & (self.legend.rows == "rlds")])

    def by_row(self, values: Array) -> Array:
        """Repeats each episode's value for its rows."""
        return np.repeat(values, self.lengths, axis=0)

    @property
    def positions(self) -> Array:
        """Each row's number in its episode."""
        return np.asarray(np.arange(self.num_rows) - self.by_row(self.bounds[:-1]))

    @property
    def columns(self) -> dict[Any, Any]:
        """Of a block that `runs` or `groups` gave. Images are still encoded here, and unused fields are left out."""
        (tree,) = self.trees
        return dict(_tree.pruned(tree) or {})

    @property
    def trees(self) -> list[Tree]:
        """The shared columns, or those of each episode, with None for fields that never had a value."""
        columns = self.load()._columns
        return columns if isinstance(columns, list) else [columns]

    @functools.cached_property
    def _is_regular(self) -> bool:
        """Whether every episode's own values give it the types that the block has."""
        if isinstance(self.load()._columns, list):
            return False
        return len(self) == 1 or all(_columns.is_regular(column) for _, column in _tree.leaves(self._columns))

    @functools.cached_property
    def _plain_columns(self) -> _tree.Sliceable | None:
        """The columns, if a slice of them is all that an episode's steps need."""
        is_plain = self._is_regular and not any(_columns.is_encoded(c) for _, c in _tree.leaves(self._columns))
        return _tree.Sliceable(self.columns) if is_plain else None

    def episode_columns(self, slot: int) -> Tree:
        """Typed by that episode's values alone."""
        if isinstance(self.load()._columns, list):
            return self._columns[slot]
        own = _tree.sliced(self._columns, slice(*self._edges[slot : slot + 2]))
        return own if self._is_regular else _columns.as_columns(own)

    def episode_steps(self, slot: int) -> Tree:
        """As users see them: read-only, and with pixels for a column of images once it is asked for."""
        if plain := self._plain_columns:
            return plain[self._edges[slot] : self._edges[slot + 1]]
        return lazy_steps(_tree.pruned(self.episode_columns(slot)) or {})

    @property
    def unread_rewards(self) -> Array | None:
        return self.load()._unread_rewards

    def row_rewards(self) -> Array | None:
        """What each row earned, or None if that is not known."""
        if self.unread_rewards is not None:
            return self.unread_rewards
        if not isinstance(self._columns, list):
            return _facts.row_rewards(self.columns.get("reward"))
        parts = (_facts.row_rewards(tree.get("reward")) for tree in self._columns)
        return np.concatenate([np.zeros(size) if part is None else part for part, size in zip(parts, self.lengths)])

    @functools.cached_property
    def type(self) -> Type:
        return _columns.type_of(self.columns)

    @functools.cached_property
    def _metadata_columns(self) -> Tree:
        return _columns.from_values(self.values("metadata"))

    @functools.cached_property
    def schema(self) -> Schema:
        return Schema(self.type, _columns.type_of(self._metadata_columns), self.legend)

    def metadata_columns(self, type_: Type) -> Tree:
        """The metadata as columns of `type_`, with a row for each episode."""
        columns = self._metadata_columns
        return _columns.conform(columns, _columns.type_of(columns, measure=False), type_, len(self))

    @functools.cached_property
    def nbytes(self) -> int:
        metadata = self.fact("metadata")
        sample = metadata[:: -(-len(metadata) // _SIZED_METADATA) or 1]
        metadata_bytes = _columns.size_in_bytes(sample) * len(metadata) // max(len(sample), 1)
        return _columns.size_in_bytes(tuple(self.trees)) + metadata_bytes + _BYTES_PER_EPISODE * len(self)

    def replace(self, *, legend: Legend | None = None, range_start: int | None = None, **facts: Any) -> "Block":
        """The same rows with other facts. It decodes nothing."""
        return self._with_facts(self._facts | _facts.as_facts(len(self), facts), legend, range_start)

    def with_scores(self, scores: Array) -> "Block":
        return self._with_facts(self._facts | {SCORES: scores})

    def _with_facts(self, changed: Facts, legend: Legend | None = None, range_start: int | None = None) -> "Block":
        range_start = self.range_start if range_start is None else range_start
        if not self.is_loaded:
            return Block.lazy(changed, legend or self.legend, self._fetch, range_start)
        block = Block(changed, self._columns, legend or self.legend, self._unread_rewards, range_start)
        return block._typed(vars(self).get("type"))

    def with_columns(self, columns: Tree, legend: Legend | None = None, **facts: Any) -> "Block":
        """Other columns for the same rows. If `reward` is gone, pieces can still be given their totals."""
        columns = _columns.as_columns(columns)
        rewards = self.row_rewards() if _tree.pruned(columns.get("reward")) is None else self.unread_rewards
        return self.with_rows(columns, legend, rewards, **facts)

    def with_rows(
        self, columns: Tree, legend: Legend | None = None, unread_rewards: Array | None = None, **facts: Any
    ) -> "Block":
        """The same episodes with other rows."""
        changed = self.facts | _facts.as_facts(len(self), facts)
        return Block(changed, _columns.as_columns(columns), legend or self.legend, unread_rewards, self.range_start)

    def with_fields(self, select: Callable[[Tree], Tree]) -> "Block":
        """Leaves fields out, once the block is decoded."""

        def load(slots: Array) -> Block:
            whole = self._fetch(slots)
            trees = [select(tree) for tree in whole.trees]
            return Block(whole._facts, trees if len(trees) > 1 else trees[0], self.legend, whole.row_rewards())

        return Block.lazy(self._facts, self.legend, load, self.range_start)

    def with_keys(self, keyed: "Callable[[Block], Block]") -> "Block":
        """Unless its source has stored them. `keyed` gets the episodes once they are decoded, and adds their keys."""
        if "key" in self._facts and all(type(key) is str and key for key in self.values("key")):
            return self
        facts = {name: values for name, values in self._facts.items() if name != "key"}

        def load(slots: Array) -> Block:
            decoded, own = self._fetch(slots).load(), {name: values[slots] for name, values in facts.items()}
            own = _facts.as_facts(len(slots), {"key": ""}) | decoded._facts | own
            new = keyed(Block(own, decoded._columns, self.legend, decoded._unread_rewards))
            if "key" not in self._facts or not self.fact("key")[slots].any():
                return new
            return new.replace(key=[old or key for old, key in zip(self.fact("key")[slots], new.values("key"))])

        lazy = Block.lazy(facts, self.legend, load, self.range_start)
        return lazy.load() if self.is_loaded else lazy

    def guarded(self, on_failure: Callable[[], None]) -> "Block":
        """If decoding fails later, `on_failure` may raise an error that says more."""

        def load(slots: Array) -> Block:
            try:
                return self._fetch(slots).load()
            except (DamageError, FileNotFoundError):
                on_failure()
                raise

        return self if self.is_loaded else Block.lazy(self._facts, self.legend, load, self.range_start)

    def watched(self, see: "Callable[[Array, Block], Block]") -> "Block":
        """`see` gets the slots and the block of any episodes as they are decoded, and gives that block back."""

        def load(slots: Array) -> Block:
            return see(slots, self._lazy_part(slots, lambda own: self._fetch(slots[own])).load())

        if self.is_loaded:
            return see(np.arange(len(self)), self)
        return Block.lazy(self._facts, self.legend, load, self.range_start)

    def _typed(self, type_: Type | None) -> "Block":
        if type_ is not None:
            vars(self)["type"] = type_
        return self

    def take(self, slots: Array | Sequence[int]) -> "Block":
        """These episodes, typed by their own values. It decodes nothing."""
        chosen = np.asarray(slots, np.int64)
        if len(chosen) == len(self) and (chosen == np.arange(len(self))).all():
            return self
        if not self.is_loaded:
            return self._lazy_part(chosen, lambda slots: self.load().take(chosen[slots]))
        taken = self._pick(chosen)
        if not isinstance(self._columns, list):
            taken._columns = _tree.map_leaves(_columns.frozen, taken._columns)
            taken._columns = taken._columns if self._is_regular else _columns.as_columns(taken._columns)
        elif len(chosen) == 1:
            taken._columns = taken._columns[0]
        return taken

    def filter(self, kept: Array) -> "list[Block]":
        """As `take`, but the others need never be decoded. It gives no block at all if nothing is kept."""
        chosen = np.flatnonzero(kept)
        if not len(chosen):
            return []
        if self.is_loaded or len(chosen) == len(self):
            return [self.take(chosen)]
        return [self._lazy_part(chosen, lambda slots: self._fetch(chosen[slots]))]

    def _lazy_part(self, chosen: Array, load: Callable[[Array], "Block"]) -> "Block":
        facts = {name: values[chosen] for name, values in self._facts.items()}
        return Block.lazy(facts, self.legend, load, self.range_start)

    def reorder(self, slots: Array) -> "Block":
        """As `take`, but the columns keep this block's type."""
        return self._pick(slots)._typed(self.type)

    def _pick(self, slots: Array) -> "Block":
        rows: Any
        if len(slots) == 1 or (np.diff(slots) == 1).all():
            rows = slice(self._edges[slots[0]], self._edges[slots[-1] + 1])
        else:
            rows = spans(self.bounds[slots], self.lengths[slots])
        if isinstance(self.load()._columns, list):
            columns = [self._columns[slot] for slot in slots.tolist()]
        else:
            columns = _tree.map_leaves(lambda column: column[rows], self._columns)
        facts = {name: values[slots] for name, values in self._facts.items()}
        rewards = None if self._unread_rewards is None else self._unread_rewards[rows]
        return Block(facts, columns, self.legend, rewards, self.range_start)

    def compacted(self, waste: float = 4) -> "Block":
        """A copy of columns that are a small part of others, so that a few episodes do not pin a whole block."""

        def copy(column: Array) -> Array:
            return column.copy() if getattr(column.base, "nbytes", 0) > waste * column.nbytes + (1 << 16) else column

        columns = _tree.map_leaves(copy, self.columns)
        return Block(self.facts, columns, self.legend, self._unread_rewards, self.range_start)

    def _sharing(self, slots: list[int], trees: list[Tree]) -> "Block":
        block = self._pick(np.array(slots))
        block._columns = _tree.map_leaves(_columns.frozen, _columns.concatenate([trees[slot] for slot in slots]))
        return block

    def runs(self) -> "Iterator[Block]":
        """The episodes in order, in blocks whose episodes have the same types. Operations take these."""
        if self._is_regular:
            yield self
            return
        trees = list(map(self.episode_columns, range(len(self))))
        for _, slots in itertools.groupby(range(len(self)), lambda slot: _columns.signature(trees[slot])):
            yield self._sharing(list(slots), trees)

    def groups(self) -> "list[Block]":
        """Few blocks with shared columns, in which no value is converted yet. Writers take these."""
        if not isinstance(self.load()._columns, list):
            return [self]
        by_signature: dict[Any, list[int]] = {}
        for slot, tree in enumerate(self._columns):
            by_signature.setdefault(_columns.signature(tree), []).append(slot)
        return [self._sharing(slots, self._columns) for slots in by_signature.values()]

    def conformed(self, type_: Type) -> "Block":
        """With the columns brought to a type that includes their own."""
        columns = (
            self.columns if self.type == type_ else _columns.conform(self.columns, self.type, type_, self.num_rows)
        )
        block = Block(self.facts, columns, self.legend, None, self.range_start)._typed(type_)
        vars(block).update({name: value for name, value in vars(self).items() if name == "_metadata_columns"})
        return block


def merge(blocks: Sequence[Block], type_: Type | None = None) -> Block:
    """Joins blocks with shared columns under `type_`, by default the union of their own."""
    type_ = type_ or _types.union_of(block.type for block in blocks)
    parts = [block if len(blocks) > 1 and block.type == type_ else block.conformed(type_) for block in blocks]
    if len(parts) == 1:
        return parts[0]
    facts = {name: np.concatenate([part.fact(name) for part in parts]) for name in _facts.DTYPES}
    legend = union_of(Schema(block.type, _types.NONE, block.legend) for block in blocks).legend
    return Block(facts, _columns.concatenate([part.trees[0] for part in parts]), legend)._typed(type_)


def stacked(singles: Sequence[Block]) -> Block:
    """One block of blocks that each hold one episode, and have one legend. No column is copied."""
    names = [name for name in singles[0].load()._facts if name != SCORES]
    facts = {name: np.concatenate([block.fact(name) for block in singles]) for name in names}
    rewards = [part for block in singles if (part := block.unread_rewards) is not None]
    unread = np.concatenate(rewards) if len(rewards) == len(singles) else None
    trees = [block.trees[0] for block in singles]
    return Block(facts, trees if len(trees) > 1 else trees[0], singles[0].legend, unread, singles[0].range_start)


def spans(starts: Array, lengths: Array) -> Array:
    """The numbers of `lengths[i]` rows from each `starts[i]`, end to end."""
    return np.asarray(np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum()))


def group_by_size(sizes: Sequence[float] | Array, limit: int, offset: int = 0) -> Iterator[tuple[int, int]]:
    """Cuts items into runs of at most `limit` in all, or of one item where that alone is more."""
    ends = np.cumsum(sizes)
    start = 0
    while start < len(ends):
        stop = max(start + 1, int(np.searchsorted(ends, (ends[start - 1] if start else 0) + limit, "right")))
        yield offset + start, offset + stop
        start = stop


def metadata_values(columns: Tree, count: int) -> Array:
    """The reverse of `Block.metadata_columns`, with Python's own ints and bools as in a log."""

    def natural(column: Array) -> Array:
        return _columns.object_array([v.item() if type(v) in (np.int64, np.bool_) else v for v in column])

    return _columns.object_array(_columns.to_values(_tree.map_leaves(natural, columns), count))


def all_groups(blocks: Iterable[Block]) -> list[Block]:
    return [group for block in blocks for group in block.groups()]
