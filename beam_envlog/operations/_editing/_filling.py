"""Gives zeros to the episodes that lack a field, and a flag that says so."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _columns, _groups, _images, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._legend import Note
from beam_envlog._system._flags import NAMES, Flag
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import require_room
from beam_envlog.operations._operation import (
    Edit,
    Operation,
    Survey,
    Uses,
)
from beam_envlog.operations._registry import EDITING, OperationFlag, register

_FLAG_SUFFIX = "_is_null"
_TEXTS = {"str": "", "bytes": b""}


class Blank(NamedTuple):
    """What the zeros of one field look like, going by an episode that has it."""

    name: str
    dtype: str  # This is NumPy's name, or a key of `_TEXTS`.
    shape: tuple[int, ...]
    encoding: str = ""  # Pictures that are not raw pixels get black files of this kind.
    dimensions: tuple[str, ...] = ()
    details: str = ""
    goes_with_action: bool = False
    role: str = ""
    has_groups: bool = False

    def column(self, rows: int) -> Array:
        if self.dtype in _TEXTS:
            return np.full((rows, *self.shape), _TEXTS[self.dtype], object)
        zeros = np.zeros(self.shape, self.dtype)
        if self.encoding:
            return _columns.object_array([_images.encode(zeros, self.encoding)] * rows)
        require_room(rows * zeros.nbytes, f"Filling {self.name}")
        return np.zeros((rows, *self.shape), self.dtype)


def _blank_like(block: Block, path: _tree.Path, column: Array) -> Blank:
    name, value, encoding = _tree.name_of(path), _images.first_value(column), ""
    if isinstance(value, EncodedImage):
        dtype = value.dtype
        if _images.can_encode(value.shape, np.dtype(dtype)):
            encoding = "jpeg" if value.encoding == "jpeg" or getattr(value, "is_jpeg", False) else "png"
    elif type(first := np.asarray(value, object).flat[0] if np.size(value) else None) in (str, bytes):
        dtype = type(first).__name__
    elif (dtype := getattr(value, "dtype", np.dtype(object)).name) == "object":
        raise UsageError(f"{name} holds neither numbers, text nor pictures, so it has no zeros. Use `SetField`.")
    note, shape = block.legend.note(name), tuple(getattr(value, "shape", ()))
    if note.labels:
        raise UsageError(
            f"{name} holds labels, so a zero would mean {note.labels[0]!r}. Leave it out with `DropFields`."
        )
    meaning = note.dimensions or (), note.details, block.legend.goes_with_action(path), note.role, bool(note.groups)
    return Blank(name, dtype, shape, encoding, *meaning)


@register(
    OperationFlag(
        Flag("--fill", NAMES, "Zeros where a source lacks these, and a boolean NAME_is_null.", "field"),
        (EDITING, 33),
        each=True,
    )
)
@dataclass(frozen=True)
class FillField(Survey, Edit):
    """Puts zeros where a field or group has no value, and adds a boolean `<name>_is_null` beside each field.

    They are shaped as in the first source that has the field. Pictures become black, and text empty.

        FillField("reward")
    """

    sees_all = False
    field: str

    @property
    def description(self) -> str:
        return f"fill {self.field}"

    @property
    def uses(self) -> Uses:
        return Uses((self.field,))

    def narrowed(self, wanted: Collection[str]) -> Operation | None:
        return self if _fills_any(self.field, wanted) else None

    def look(self, block: Block) -> list[Blank]:
        path = _tree.find(block.columns, self.field)
        leaves = _tree.leaves(_tree.get(block.columns, path), path) if path else ()
        return [_blank_like(block, *leaf) for leaf in leaves if not _tree.name_of(leaf[0]).endswith(_FLAG_SUFFIX)]

    def fitted(self, findings: Iterable[list[Blank]]) -> Operation:
        blanks: dict[str, Blank] = {}
        for found in findings:
            blanks = {blank.name: blank for blank in found} | blanks
            if self.field in blanks:  # Only a group can have more members in a later source.
                break
        # Without any, the check of names says what is wrong, unless the job itself finds the field.
        return _FillField(self.field, tuple(blanks[name] for name in sorted(blanks))) if blanks else self

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Operation:
        stored = (Blank(**own) for own in arguments.get("blanks", ()))
        blanks = [own._replace(shape=tuple(own.shape), dimensions=tuple(own.dimensions)) for own in stored]
        return cls(arguments["field"]).fitted([blanks])

    def edit(self, block: Block) -> Block:
        if not (blanks := self.look(block)):
            raise UsageError(
                f"{self.description}: no episode that was tried has this field, so its shape is not known. Add a "
                "source that has it, or make it with `SetField`."
            )
        return functools.reduce(_filled, blanks, block)


@dataclass(frozen=True)
class _FillField(Edit):
    """Once the shapes are known."""

    field: str
    blanks: tuple[Blank, ...]

    @property
    def description(self) -> str:
        return FillField(self.field).description

    @property
    def uses(self) -> Uses:
        return Uses()

    def narrowed(self, wanted: Collection[str]) -> Operation | None:
        return self if _fills_any(self.field, wanted) else None

    def _arguments(self) -> dict[str, Any]:
        unsaid = {("role", ""), ("has_groups", False)}
        blanks = [dict(entry for entry in blank._asdict().items() if entry not in unsaid) for blank in self.blanks]
        return {"field": self.field, "blanks": blanks}

    def edit(self, block: Block) -> Block:
        return functools.reduce(_filled, self.blanks, block)


def _fills_any(field: str, wanted: Collection[str]) -> bool:
    return any(_tree.overlaps(name, wanted) for name in (field, field + _FLAG_SUFFIX))


def _filled(block: Block, blank: Blank) -> Block:
    columns, legend = block.columns, block.legend
    path = _tree.find(columns, blank.name) or tuple(blank.name.split("/"))
    for depth in range(1, len(path)):
        if not isinstance(_tree.get(columns, path[:depth]), dict | None):
            raise UsageError(f"{blank.name} cannot be filled, as {_tree.name_of(path[:depth])} is no group. Rename it.")
    if (column := _tree.get(columns, path)) is None:
        column, is_null = blank.column(block.num_rows), np.ones(block.num_rows, bool)
        groups = _groups.padding(math.prod(blank.shape) * blank.has_groups)
        legend = legend.with_notes({blank.name: Note("", (), blank.dimensions, blank.details, blank.role, groups)})
        if blank.goes_with_action and not legend.goes_with_action(path):
            legend = legend.replace(action_fields=(*legend.action_fields, blank.name))
    elif not isinstance(column, np.ndarray):
        raise UsageError(f"{blank.name} is a group in one source and a field in another. Rename one of them.")
    elif (is_null := ~_columns.is_present(column)).any():
        zero = _blank_like(block, path, column).column(1)[0]
        column = _columns.object_array([zero if value is None else value for value in column])
    flag = (*path[:-1], f"{path[-1]}{_FLAG_SUFFIX}")
    if isinstance(earlier := _tree.get(columns, flag), np.ndarray):  # The source is itself the result of a fill.
        is_null = is_null | earlier.reshape(len(earlier), -1).all(axis=1)
    return block.with_columns(_tree.replaced(_tree.replaced(columns, path, column), flag, is_null), legend)
