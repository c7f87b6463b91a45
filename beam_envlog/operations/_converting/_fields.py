"""Operations on which fields there are, and on their names and types."""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _roles, _tasks, _tree, _vectors
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import FLAGS, METADATA, Legend
from beam_envlog._model._tree import Path, Tree
from beam_envlog._system._flags import NAMES, Flag, pairs
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import (
    Names,
    changed_columns,
    map_numbers,
    metadata_names,
    rebuilt,
    with_metadata,
)
from beam_envlog.operations._editing import _task_trail
from beam_envlog.operations._operation import (
    Edit,
    Operation,
    Uses,
)
from beam_envlog.operations._registry import CONVERTING, OperationFlag, register


def _listed(mapping: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={value}" for key, value in mapping.items())


@register(
    OperationFlag(
        Flag("--select", NAMES, "Keep only these fields, after the steps above.", "fields"), (CONVERTING, 100)
    )
)
class SelectFields(Edit):
    """Keeps these fields, and the flags `is_first`, `is_last`, `is_terminal` and `step_type`.

    Metadata stays whole, unless some of it is named.

        SelectFields(["observation/state", "action"])
    """

    def __init__(self, fields: Names) -> None:
        self.fields = _tree.as_names(fields)
        if not self.fields:
            raise UsageError("The list of fields is empty. Name at least one.")

    @property
    def description(self) -> str:
        return f"select {','.join(self.fields)}"

    @property
    def uses(self) -> Uses:
        return Uses(self.fields, metadata=True)

    def narrowed(self, wanted: Collection[str]) -> Operation | None:
        within = [name for name in wanted if _tree.is_within(name, self.fields)]
        return self.replace(fields=(*within, *(name for name in self.fields if _tree.is_within(name, wanted)), *FLAGS))

    def edit(self, block: Block) -> Block:
        if names := metadata_names(block, self.fields):
            block = with_metadata(block, lambda tree: _tree.selected(tree, names))
        return rebuilt(block, _tree.selected(block.columns, (*self.fields, *FLAGS)))


@register(OperationFlag(Flag("--drop", NAMES, "Remove these fields.", "fields"), (CONVERTING, 110)))
class DropFields(Edit):
    """Removes these fields, or metadata named as `metadata/...`.

    DropFields(["discount"])
    """

    def __init__(self, fields: Names) -> None:
        self.fields = _tree.as_names(fields)

    @property
    def description(self) -> str:
        return f"drop {','.join(self.fields)}"

    @property
    def uses(self) -> Uses:
        return Uses(self.fields, metadata=True)

    def narrowed(self, wanted: Collection[str]) -> Operation | None:
        fields = tuple(name for name in self.fields if _tree.overlaps(name, wanted))
        return self.replace(fields=fields) if fields else None

    def edit(self, block: Block) -> Block:
        def without(tree: Tree) -> Tree:
            dropped = _tree.chosen_paths(tree, self.fields)
            return _tree.map_paths(lambda path, value: None if path in dropped else value, tree)

        block = with_metadata(block, without) if metadata_names(block, self.fields) else block
        return rebuilt(block, without(block.columns), block.legend.without_notes(*self.fields))


@register(OperationFlag(Flag("--rename", pairs("OLD=NEW,..."), "Rename fields.", "names"), (CONVERTING, 120)))
class RenameFields(Edit):
    """Moves each field, group or `metadata/...` from its old name to its new one. A slash in the new name nests it.

    RenameFields({"observation/state": "proprio"})
    """

    def __init__(self, names: Mapping[str, str]) -> None:
        self.renames = dict(names)

    def _arguments(self) -> dict[str, Any]:
        return {"renames": self.renames}

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Operation:
        return cls(arguments["renames"])

    @property
    def description(self) -> str:
        return f"rename {_listed(self.renames)}"

    @property
    def uses(self) -> Uses:
        return Uses(tuple(self.renames), metadata=True)

    def narrowed(self, wanted: Collection[str]) -> Operation | None:
        renames = {old: new for old, new in self.renames.items() if any(_tree.overlaps(n, wanted) for n in (old, new))}
        return self.replace(renames=renames) if renames else None

    def apply(self, block: Block) -> Iterator[Block]:
        return (own for run in block.runs() for own in _task_trail.renamed(run, self.edit(run), self._moved))

    def _moved(self, name: str) -> str:
        old = max((old for old in self.renames if _tree.is_within(name, [old])), key=len, default=None)
        return name if old is None else self.renames[old] + name[len(old) :]

    def edit(self, block: Block) -> Block:
        of_metadata = {old: self.renames[old] for old in metadata_names(block, self.renames)}
        for old, new in of_metadata.items():
            if not _tree.is_within(new, [METADATA]):
                raise UsageError(
                    f"{old} is metadata, so its new name starts with {METADATA}/. To make it a field, use `SetField`."
                )
        if of_metadata:
            block = with_metadata(block, functools.partial(_renamed, of_metadata))
        columns = _renamed(self.renames, block.columns)
        return rebuilt(block, columns, self._legend(block, columns))

    def _legend(self, block: Block, columns: Tree) -> Legend:
        moved = self._moved
        found = [old for old in self.renames if _tree.find(block.columns, old)]
        action_fields = [name for name in block.legend.action_fields if name not in (*found, *self.renames.values())]
        action_fields += [self.renames[old] for old in found if _tree.is_within(old, block.legend.action_fields)]
        legend = block.legend.with_notes_moved(moved).replace(action_fields=tuple(action_fields))
        legend = _roles.stated(
            legend, {name: "" for name in _roles.USUAL_FIELDS.values() if name in self.renames.values()}
        )
        roles, usual = _roles.of(block), (_roles.OBSERVATION, _roles.ACTION)
        legend = _roles.carried({moved(name): role for name, role in roles.items()}, legend, columns)
        renamed = (moved(name) for name in roles if moved(name) != name)
        legend = legend.with_notes(
            {name: legend.note(name)._replace(is_placed=not _tree.is_within(name, usual)) for name in renamed}
        )
        return functools.reduce(_tasks.with_task_set, self.renames.values(), legend)


def _renamed(renames: Mapping[str, str], tree: Tree) -> Tree:
    found = {old: path for old in renames if (path := _tree.find(tree, old))}
    renamed: Tree = tree
    for path in found.values():
        renamed = _tree.replaced(renamed, path, None) if _tree.get(renamed, path) is not None else renamed
    for old, path in found.items():
        renamed, target = _tree.pruned(renamed) or {}, tuple(renames[old].split("/"))
        holders = (_tree.get(renamed, target[:depth]) for depth in range(len(target)))
        if _tree.find(renamed, renames[old]) or not all(isinstance(holder, dict | None) for holder in holders):
            raise UsageError(f"{old} cannot be renamed to {renames[old]}, where another field is. Drop that one first.")
        renamed = _tree.replaced(renamed, target, _tree.get(tree, path))
    return renamed


def _checked_dtypes(dtypes: Mapping[str, Any]) -> dict[str, str]:
    def checked(dtype: Any) -> str:
        try:
            known: np.dtype[Any] = np.dtype(dtype)
            if known.kind in "biuf" and known.itemsize <= 8:
                return known.name
        except (TypeError, ValueError, SyntaxError):
            pass
        raise UsageError(f"{dtype!r} is not a number type. Use one such as float32, int64, uint8 or bool.")

    return {name: checked(dtype) for name, dtype in dtypes.items()}


@register(OperationFlag(Flag("--cast", pairs("FIELD=DTYPE,..."), "Cast fields.", "dtypes"), (CONVERTING, 130)))
class CastFields(Edit):
    """Casts the numbers in each field or group. Floats may round; any other change of value is an error.

    CastFields({"reward": "float32"})
    """

    def __init__(self, dtypes: Mapping[str, Any]) -> None:
        self.dtypes = _checked_dtypes(dtypes)

    @property
    def description(self) -> str:
        return f"cast {_listed(self.dtypes)}"

    @property
    def uses(self) -> Uses:
        return Uses(tuple(self.dtypes), metadata=True)

    def narrowed(self, wanted: Collection[str]) -> Operation | None:
        return self if any(_tree.overlaps(name, wanted) for name in self.dtypes) else None

    @property
    def growth(self) -> float:
        return 4

    def edit(self, block: Block) -> Block:
        def cast(name: str, column: Array) -> Array:
            nearest = max((group for group in self.dtypes if _tree.is_within(name, [group])), key=len, default=None)
            if nearest is None:
                return column
            return map_numbers(functools.partial(_cast, name, np.dtype(self.dtypes[nearest])), _columns.decoded(column))

        def cast_value(path: Path, value: Any) -> Any:
            is_named = _tree.is_within(_tree.name_of(path), self.dtypes)
            column = _columns.from_values([value]) if is_named else None
            return value if column is None else cast(_tree.name_of(path), column)[0]

        if metadata_names(block, self.dtypes):
            block = with_metadata(block, functools.partial(_tree.map_paths, cast_value))
        names = _tree.column_names(block.columns)
        return rebuilt(
            block,
            changed_columns(
                block,
                self.dtypes,
                lambda path, column: cast(names[path] if names[path] in self.dtypes else _tree.name_of(path), column),
            ),
        )


def _cast(name: str, dtype: np.dtype[Any], values: Array) -> Array:
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if values.itemsize < dtype.itemsize and np.can_cast(values.dtype, dtype):
            return cast
        if dtype.kind == "f":
            changed = np.isinf(cast) & np.isfinite(values)
        else:
            changed = (cast.astype(values.dtype) != values) | ((cast < 0) != (values < 0))
    if changed.any():
        raise UsageError(f"{name} holds {values[changed][0]}, which {dtype} cannot hold. Cast to a wider type.")
    return cast


@register(
    OperationFlag(
        Flag("--flatten", NAMES, "Join each of these groups into one vector.", "field"), (CONVERTING, 50), each=True
    )
)
@dataclass(frozen=True)
class FlattenField(Edit):
    """Joins all numbers of a group into one vector, in the order of the output's columns.

    Writers keep that order as the names of the vector's dimensions.

        FlattenField("observation")
    """

    field: str = "observation"

    @property
    def description(self) -> str:
        return f"flatten {self.field}"

    @property
    def uses(self) -> Uses:
        return Uses((self.field,))

    def narrowed(self, wanted: Collection[str]) -> Operation | None:
        return self if _tree.overlaps(self.field, wanted) else None

    @property
    def growth(self) -> float:
        return 4

    def edit(self, block: Block) -> Block:
        if not (path := _tree.find(block.columns, self.field)):
            return block
        group, legend = _tree.get(block.columns, path), block.legend
        leaves = _vectors.in_order(group, path)
        columns = _tree.replaced(block.columns, path, _vectors.joined(leaves))
        if not isinstance(group, np.ndarray):
            roles = {role for name, role in _roles.of(block).items() if _tree.is_within(name, [self.field])}
            note = _vectors.joined_note(leaves, legend, path)
            legend = legend.without_notes(self.field).with_notes({self.field: note})
            legend = _task_trail.joined(block, legend, self.field, self.field)
            for role in roles - set(_roles.PICTURES):
                legend = _roles.carried({self.field: role}, legend, columns)
        return rebuilt(block, columns, legend)
