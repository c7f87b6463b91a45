"""Patches: published episodes as the recipe gives them now, but without their pictures, which stay as they are.

A corrected task is a patch, so that it costs no encoding.
"""

import functools
from collections.abc import Iterable, Sequence, Set

import numpy as np

from beam_envlog._formats._output import Output
from beam_envlog._formats._writer import Reviser
from beam_envlog._model import _episode_keys, _roles, _schema, _tree, _types
from beam_envlog._model._block import Block, spans
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Path
from beam_envlog._system._limits import MAX_FRAME_SIDE
from beam_envlog._write._job import Job, Receipt
from beam_envlog._write._packing import HEADING
from beam_envlog._write._roster import Roster
from beam_envlog._write.layout._addresses import AddressBook
from beam_envlog._write.staging import _spill
from beam_envlog.errors import Error

NO_PATCH = -1
_PATCHED_FACTS = ("key", "metadata", "total_reward", "ending", "has_filler")


def as_patch(block: Block, old: Sequence[Receipt]) -> Block | None:
    """The block without its pictures, or None unless the `old` parts have each episode once, at its length and rate.

    It has been through the recipe and the writer's operations. Those of the writer that are costly may be left out,
    as they change only pictures. Episodes are matched by `origin` and `first_step`, and keep their published ids.
    """
    if not old or _numbers_of(block, old) is None:
        return None
    block, pictures = _episode_keys.settled(block.load()), _pictures(old[0].schema)
    trees = [_tree.map_paths(lambda path, own: None if path in pictures else own, tree) for tree in block.trees]
    return Block(block.facts, trees if len(trees) > 1 else trees[0], block.legend)


def _pictures(schema: Schema) -> set[Path]:
    def is_picture(path: Path, leaf: _types.Leaf) -> bool:
        has_role = schema.legend.note(_tree.name_of(path)).role in _roles.PICTURES
        shape = tuple(MAX_FRAME_SIDE if size is None else size for size in leaf.shape)
        return leaf.kind == "image" or has_role or (leaf.dtype == np.uint8 and _roles.has_shape_of_picture(shape))

    return {path for path, leaf in _types.leaf_types(schema.steps) if is_picture(path, leaf)}


@functools.lru_cache(maxsize=1)
def _by_origin(packed: tuple[bytes, ...]) -> tuple[Roster, Array, Array]:
    roster = Roster.join(list(map(Roster.unpack, packed)))
    order = np.argsort(roster.origins, kind="stable")
    return roster, order, roster.origins[order]


def _numbers_of(block: Block, old: Sequence[Receipt]) -> Array | None:
    """Those of the block's episodes among all of the old parts."""
    roster, order, origins = _by_origin(tuple(part.roster for part in old))
    starts, stops = (origins.searchsorted(block.fact("origin"), side) for side in ("left", "right"))
    slots, candidates = np.repeat(np.arange(len(block)), stops - starts), order[spans(starts, stops - starts)]
    matches = roster.first_steps[candidates] == block.fact("first_step")[slots]
    numbers = candidates[matches]
    if not np.array_equal(slots[matches], np.arange(len(block))) or len(np.unique(numbers)) < len(numbers):
        return None
    is_alike = (roster.lengths[numbers] == block.lengths) & (roster.rates[numbers] == (block.legend.fps or 0.0))
    return numbers if is_alike.all() else None


class Patches:
    """All of a job. They are spilled as they come, so that only their addresses go to the workers.

    Attributes:
        numbers: For each old episode the number of its patch, or `NO_PATCH`.
    """

    def __init__(self, job: Job, old: Sequence[Receipt], blocks: Iterable[Block], reviser: Reviser | None) -> None:
        self.numbers, self._old = np.full(sum(part.episodes for part in old), NO_PATCH), old
        runs, lengths, output = [], list[int](), None
        for block in (group for whole in blocks for group in self._checked(whole).groups()):
            if output is None:
                output = Output(job.new_staged_name())
                output.write(HEADING)
            numbers = _numbers_of(block, old)
            assert numbers is not None
            self.numbers[numbers] = len(lengths) + np.arange(len(block))
            if reviser:
                reviser.note_patches(numbers, block)
            lengths += block.lengths.tolist()
            runs.append((block.schema, _spill.write_frames(output, [block]), len(block), block.num_rows, block.nbytes))
        files = {"spill": output.finish()} if output else {}
        self._receipts = [
            Receipt("", schema, files, frames, b"", episodes, steps, size, stored_bytes=0)
            for schema, frames, episodes, steps, size in runs
        ]
        self._lengths = np.array(lengths)

    def _checked(self, block: Block) -> Block:
        if (patch := as_patch(block, self._old)) is None:
            raise Error(
                f"{block.episode_name(0)} or a neighbour is not in the dataset as it was planned. Nothing was "
                "published. Run the job again, and report this if it repeats."
            )
        return patch

    @functools.cached_property
    def _own_schema(self) -> Schema:
        return _schema.union_of(receipt.schema for receipt in self._receipts)

    @functools.cached_property
    def unchanged(self) -> frozenset[Path]:
        """The fields that no patch has, and that may be pictures."""
        had, schema = dict(_types.leaf_types(self._own_schema.steps)), self._old[0].schema
        leaves = ((path, leaf) for path, leaf in _types.leaf_types(schema.steps) if path not in had)
        return frozenset(_pictures(schema) | {path for path, own in leaves if len(own.shape) > 1 or own.kind == "json"})

    @property
    def schema(self) -> Schema | None:
        """That of the patched episodes, with their pictures."""
        if not self._receipts:
            return None
        old, steps = self._old[0].schema, self._own_schema.steps
        for path, leaf in _types.leaf_types(old.steps):
            steps = _with_leaf(steps, old.steps, path, leaf) if path in self.unchanged else steps
        return self._own_schema._replace(steps=steps)

    @functools.cached_property
    def address_book(self) -> AddressBook:
        owners = np.repeat(np.arange(len(self._receipts)), [receipt.episodes for receipt in self._receipts])
        row_bytes = np.array([receipt.decoded_bytes / receipt.steps for receipt in self._receipts])
        return AddressBook(self._receipts, owners, self._lengths * row_bytes[owners])


def _with_leaf(type_: _types.Type, model: _types.Type, path: Path, leaf: _types.Leaf) -> _types.Type:
    """The groups on the way are tuples where those of the `model` are."""
    if not isinstance(model, _types.Struct):
        return leaf
    fields = dict(type_.fields) if isinstance(type_, _types.Struct) else {}
    child = _with_leaf(fields.get(path[0], _types.NONE), dict(model.fields)[path[0]], path[1:], leaf)
    return _types.struct(fields | {path[0]: child}, model.is_tuple)


def without(schema: Schema, fields: Set[Path]) -> Schema:
    return schema._replace(steps=_types.map_types(lambda p, leaf: _types.NONE if p in fields else leaf, schema.steps))


def applied(block: Block, slots: Array, patches: Block) -> Block:
    """The patches are those of the episodes in these slots, and have been brought to the same types."""

    def changed(values: Array, places: Array, new: Array | None) -> Array:
        if new is None:
            return values
        (values := values.copy())[places] = new
        return values

    rows, new = spans(block.bounds[slots], block.lengths[slots]), patches.trees[0]
    columns = _tree.map_paths(lambda path, column: changed(column, rows, _tree.get(new, path)), block.trees[0])
    facts = {name: changed(block.fact(name), slots, patches.fact(name)) for name in _PATCHED_FACTS}
    return Block(block.facts | facts, columns, block.legend)
