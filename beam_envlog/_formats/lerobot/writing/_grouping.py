"""`groups=`, which says the groups of the vectors as they are written."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from beam_envlog._formats.lerobot import _features, _modality
from beam_envlog._formats.lerobot._features import VECTORS
from beam_envlog._model import _group_statements, _groups, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._group_statements import Statement
from beam_envlog._model._groups import DimensionGroup
from beam_envlog._model._legend import Legend, Note
from beam_envlog._model._roles import USUAL_FIELDS
from beam_envlog._model._tree import Tree
from beam_envlog.errors import UsageError, _suggestion
from beam_envlog.operations._operation import Edit

Said = tuple[tuple[str, str], ...]  # Each is what stands on the two sides of an equals sign.


def checked(groups: str | Mapping[str, Any]) -> Said:
    """In one spelling, since an append compares them."""

    def spelt(name: str, text: str) -> str:
        return str(group).rpartition("=")[2] if (group := _group(name, text)) else ""

    return tuple((name, spelt(name, text)) for name, text in _group_statements.as_entries(groups).items())


def _group(name: str, text: str) -> DimensionGroup | None:
    """Here a name may hold dots."""
    (statement,) = _group_statements.parsed({name.replace("/", "."): text})
    return statement.group and statement.group._replace(name=name)


@dataclass(frozen=True)
class StateGroups(Edit):
    """It runs on arranged episodes that have both vectors."""

    is_implied = ignores_pictures = True
    groups: Said

    @property
    def description(self) -> str:
        return "group the dimensions for GR00T"

    def edit(self, block: Block) -> Block:
        legend, columns = block.legend, block.columns
        statements = [_statement(name, text, columns) for name, text in self.groups]
        of_fields = [own for own in statements if own.vector not in ("", *VECTORS)]
        if not of_fields and all(own and not own.kind and not own.rotation for _, own in statements):
            for role in VECTORS:
                legend = _with_only(legend, role, statements, _width(columns, USUAL_FIELDS[role]))
            return block.replace(legend=legend)
        legend = _with_parts_followed(legend, _group_statements.applied(legend, columns, of_fields), columns)
        others = [own for own in statements if own not in of_fields]
        legend = _group_statements.applied(legend, columns, others)
        for name in USUAL_FIELDS.values():
            for known, said in itertools.product(block.legend.groups.get(name, ()), legend.groups.get(name, ())):
                if _groups.contradicts(known, said):
                    raise UsageError(
                        f"`groups=` says that {name} has {said}, and it has {known}. It converts nothing: use "
                        "`ConvertRotations` for another form, or `SetGroups` if the source is wrong."
                    )
        return block.replace(legend=legend)


def _width(columns: Tree, name: str) -> int:
    return math.prod(_tree.get(columns, _tree.find(columns, name) or ()).shape[1:])


def _written_name(name: str, columns: Tree) -> str | None:
    """Of a field or a group, by the name that it has or had."""
    key = _features.key_of([name])
    names = {_features.key_of([own]): own for own in _tree.all_names(columns)}
    return names.get(f"source_{key}" if key in VECTORS.values() and f"source_{key}" in names else key)


def _statement(full_name: str, text: str, columns: Tree) -> Statement:
    vector, _, name = full_name.rpartition(".") if text else (full_name, "", "")
    if vector in ("", *VECTORS):
        return Statement(vector, _group(name, text) if text else None)
    if vector.replace("/", ".") == VECTORS["state"]:
        return Statement("state", _group(name, text) if text else None)
    if field := _written_name(vector, columns):
        return Statement(field, _group(name, text) if text else None)
    if "/" in vector or not text or " " in text:
        hint = _suggestion(vector.replace(".", "/"), _tree.all_names(columns))
        raise UsageError(f"In `groups=`, {full_name} names {vector}, which is no field that is written. {hint}")
    role, _, rest = full_name.partition(".")
    return Statement(role, _group(rest, text)) if role in VECTORS else Statement("", _group(full_name, text))


def _with_only(legend: Legend, role: str, statements: Sequence[Statement], width: int) -> Legend:
    """Bare ranges are the whole list of a vector's entries, and so may overlap, or leave dimensions out."""
    name = USUAL_FIELDS[role]
    note, given = legend.note(name), {own.name: own for vector, own in statements if own and vector in ("", role)}
    for group in (own for own in given.values() if own.dimensions[-1] >= width):
        raise UsageError(
            f"In `groups=`, {group.name} ends at {group.dimensions[-1] + 1}, and {name} has {width} dimensions. Where "
            f"the two differ, give each its own, as state.{group.name} and action.{group.name}."
        )
    groups = [_as_known(group, note, width) for group in given.values()]
    entries = dict(pair for group in groups for pair in _modality.of_group(group, role))
    return legend.with_notes(
        {name: _modality.with_entries(note, {role: entries}, groups, is_all=True)} if groups else {}
    )


def _as_known(group: DimensionGroup, note: Note, width: int) -> DimensionGroup:
    """Another name changes no kind and no rotation."""
    members = _groups.members(note.groups, width) or [None] * width
    known = {member and member[0] for member in map(members.__getitem__, group.dimensions)}
    if len(known) == 1 and (same := next(iter(known))) and set(same.dimensions) == set(group.dimensions):
        return same._replace(name=group.name)
    kinds = {own and own.without_rotation().kind for own in known}
    return group._replace(kind=kinds.pop() if len(kinds) == 1 else None)


def _with_parts_followed(before: Legend, legend: Legend, columns: Tree) -> Legend:
    """What was said of a field holds for its place in the vector that it was joined into."""
    for name in USUAL_FIELDS.values():
        note, width = legend.note(name), _width(columns, name)
        members = list(_groups.members(note.groups, width) or [None] * width)
        for field, places in _modality.joined_fields(note, width).items():
            part = _written_name(field, columns) or ""
            if (groups := legend.note(part).groups) != before.note(part).groups:
                members[places.start : places.stop] = _groups.members(groups, len(places)) or [None] * len(places)
                legend = legend.with_groups({name: _groups.of_members(members)})
    return legend
