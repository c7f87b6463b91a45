"""Follows groups of dimensions through an expression, and keeps of each only what is still true."""

import ast
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from beam_envlog._model import _groups
from beam_envlog._model._groups import ABSOLUTE, DELTA, SMALL_ANGLE_FORMS, DimensionGroup, Member, Members
from beam_envlog.operations._expressions._values import Each, Rows, is_written_list


def width_of(value: Any) -> int:
    if isinstance(value, Rows):
        return math.prod(value.values.shape[1:])
    return int(np.size(value.values[0] if isinstance(value, Each) else value))


def members_after(operation: str | type[ast.AST], operands: Sequence[Any], result: Rows) -> Members:
    """`operation` is the name of a function, or the class of an operator."""
    grouped = [own for own in operands if isinstance(own, Rows) and own.members]
    if not grouped or result.values.dtype.kind not in "iuf" or result.values.ndim > 2:
        return ()
    if operation == "concat":
        return tuple(member for part in operands for member in _of_part(part))
    if operation == "pad":
        return (*grouped[0].members, *_padding(width_of(result) - len(grouped[0].members)))
    if operation == "norm" or not (
        like := next((own for own in grouped if len(own.members) == width_of(result)), None)
    ):
        return ()
    if operation in ("shift", ast.UAdd):
        return like.members
    others = [own for own in operands if own is not like]
    constants = _constants([-1] if operation is ast.USub else others, len(like.members))
    choices = operands[1:] if operation == "where" else ()  # A dead band chooses between a value and zero.
    is_chosen = any(own is like for own in choices) and all(
        own is like or (type(own) in (int, float) and not own) for own in choices
    )
    if is_chosen or (operation == "clip" and like is operands[0]):
        return _each(like, lambda group, _: group if group.rotation in SMALL_ANGLE_FORMS else group.without_rotation())
    if constants and (operation in (ast.Mult, ast.USub) or (operation is ast.Div and like is operands[0])):
        return _each(like, lambda group, place: _scaled(group, constants[place], operation is ast.Div))
    if constants and operation in (ast.Add, ast.Sub):
        return _each(like, lambda group, place: group.shifted() if constants[place] else group)
    return _each(like, lambda group, _: group.unknown())


def _of_part(part: Any) -> Members:
    if isinstance(part, Rows) and part.members:
        return part.members
    is_zeros = not isinstance(part, Rows | Each) and not np.any(part)
    return _padding(width_of(part)) if is_zeros else (None,) * width_of(part)


def _padding(width: int) -> Members:
    return _groups.members(_groups.padding(width), width)


def _constants(others: Sequence[Any], width: int) -> list[float] | None:
    """The number that each dimension meets, if one is written out."""
    if len(others) != 1 or not (type(others[0]) in (int, float) or is_written_list(others[0])):
        return None
    return list(np.broadcast_to(np.array(others[0], float), (width,)).tolist())


def _each(rows: Rows, change: Callable[[DimensionGroup, int], DimensionGroup]) -> Members:
    return tuple(member and (change(member[0], place), member[1]) for place, member in enumerate(rows.members))


def _scaled(group: DimensionGroup, number: float, is_divisor: bool) -> DimensionGroup:
    """Another sign is a rotation in another frame, and another unit changes no kind."""
    if not number:
        return group.unknown()
    if not group.rotation or abs(number) == 1:
        return group
    if group.rotation not in SMALL_ANGLE_FORMS:
        return group.without_rotation()
    if group.rotation != "rotvec" or group.angle_scale == 1:
        # The angles may have been brought to radians, or away from them.
        return (group.unknown() if group.kind == DELTA else group.without_rotation())._replace(
            is_formless=group.is_orientation
        )
    scale = group.angle_scale * abs(number) if is_divisor else group.angle_scale / abs(number)
    return group._replace(angle_scale=round(scale, 12))


def after_setting(old: Member, new: Member, is_from_itself: bool) -> Member:
    """For one dimension of a vector that is set. A gripper that is made binary is still the gripper."""
    if not old or old[0].name == _groups.PADDING:
        return new
    if new and is_from_itself:
        return new
    kind = new[0].kind if new else ABSOLUTE if is_from_itself and old[0].kind == ABSOLUTE else None
    rotated = new and new[0].rotation
    return new if rotated else (DimensionGroup(old[0].name, old[0].dimensions, kind), old[1])
