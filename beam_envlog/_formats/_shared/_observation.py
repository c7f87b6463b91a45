"""Puts the state, the cameras and the action where the trainers of RLDS and Minari look for them."""

from collections.abc import Iterator
from dataclasses import dataclass

from beam_envlog._model import _roles, _tree, _types, _vectors
from beam_envlog._model._block import Block
from beam_envlog._model._legend import ACTION_FIELDS, FLAGS
from beam_envlog._model._roles import ACTION, OBSERVATION, STATE
from beam_envlog._model._schema import Schema
from beam_envlog.errors import UsageError
from beam_envlog.operations._converting._fields import FlattenField, RenameFields
from beam_envlog.operations._operation import Edit

_THE_STATE, _THE_ACTION = _roles.USUAL_FIELDS[STATE], _roles.USUAL_FIELDS[ACTION]
_IN_PLACE = frozenset([OBSERVATION, *ACTION_FIELDS, *FLAGS, "custom_data"])


@dataclass(frozen=True)
class GatherObservation(Edit):
    """What lies in the observation stays as it is. A state outside it becomes one vector, if its fields are floats."""

    is_implied = True
    prefers_plain_vector: bool = False  # A state that is all that was observed becomes the observation itself.
    is_optional: bool = False  # The format holds any fields, so the user's own names stay, as do data without actions.

    @property
    def description(self) -> str:
        return "put the state and the cameras into the observation"

    def apply(self, block: Block) -> Iterator[Block]:
        has_others = block.legend.rows == "rlds" and not all(_IN_PLACE.issuperset(tree) for tree in block.trees)
        return super().apply(block) if has_others else iter([block])

    def edit(self, block: Block) -> Block:
        roles, columns = _roles.of(block), block.columns
        if self.is_optional:
            is_for_training = ACTION in roles.values() or {STATE, _roles.CAMERA} <= set(roles.values())
            roles = {
                name: role for name, role in roles.items() if is_for_training and not block.legend.note(name).is_placed
            }
        block = _with_action(block, _roles.fields(roles, ACTION))
        if not isinstance(columns.get(OBSERVATION), dict | None):
            return block
        outside = [
            name
            for name in _roles.fields(roles, STATE, *_roles.PICTURES)
            if not _tree.is_within(name, [OBSERVATION]) and _roles.may_be_observed(block.legend, name)
        ]
        state, renames = _roles.fields(roles, STATE), {name: f"{OBSERVATION}/{name}" for name in outside}
        is_floats = all(column.dtype.kind == "f" for _, column in _vectors.called(columns, state))
        is_whole = set(state) <= set(outside) and not _tree.find(columns, _THE_STATE)
        is_alone = self.prefers_plain_vector and outside == state and OBSERVATION not in columns
        target, joins = OBSERVATION if is_alone else _THE_STATE, is_whole and is_floats and len(state) > 1
        if joins or (is_whole and len(state) == 1):
            renames |= {name: f"{target}/{name}" if joins else target for name in state}
        if renames := {old: new for old, new in renames.items() if not _tree.find(columns, new)}:
            block = RenameFields(renames).edit(block)
        return FlattenField(target).edit(block) if joins else block


def _with_action(block: Block, names: list[str]) -> Block:
    if not names or _tree.find(block.columns, _THE_ACTION) or any(_tree.is_within(n, [_THE_ACTION]) for n in names):
        return block
    renames = {name: f"{_THE_ACTION}/{name}" if len(names) > 1 else _THE_ACTION for name in names}
    block = RenameFields(renames).edit(block)
    moves = tuple(dict.fromkeys([*block.legend.action_fields, _THE_ACTION]))
    return block.replace(legend=block.legend.replace(action_fields=moves))


def refuse_earlier_layout(old: Schema, new: Schema) -> None:
    """A dataset that was written without this operation would get its new episodes under other names."""
    before, now = ({_tree.name_of(path) for path, _ in _types.leaf_types(own.steps)} for own in (old, new))
    gone, gathered = before - now, {name for name in now - before if _tree.is_within(name, [OBSERVATION, _THE_ACTION])}
    if gathered and (outside := sorted(name for name in gone if name.partition("/")[0] not in _IN_PLACE)):
        has_new_place = (f"{OBSERVATION}/{name}" in gathered for name in outside)
        if any(has_new_place) or gathered & {_THE_STATE, _THE_ACTION}:
            raise UsageError(
                f"The dataset has {outside[0]} where the new episodes have {min(gathered)}, so `append=True` cannot "
                "build on it. Convert once with `overwrite=True`."
            )
