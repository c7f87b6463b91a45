"""Operations that say what a source does not, or correct it. They change no value."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from beam_envlog._model import _group_statements, _naming, _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._legend import RATE_IS_STATED, Legend
from beam_envlog._system._flags import Flag, Kind, number, pairs
from beam_envlog.operations._operation import (
    THE_ACTION,
    THE_STATE,
    Describe,
    Operation,
    Uses,
)
from beam_envlog.operations._registry import READING, OperationFlag, register


@register(
    OperationFlag(
        Flag(
            "--source-fps",
            number("F", float),
            "The sources' steps a second, where they do not say or are wrong.",
            "fps",
        ),
        (READING, 10),
    )
)
@dataclass(frozen=True)
class SetFps(Describe):
    """Says how many steps a second the episodes have. It drops and adds no row.

    SetFps(30)
    """

    fps: float

    def __post_init__(self) -> None:
        _naming.checked_fps(self.fps)

    @property
    def description(self) -> str:
        return f"take the rate as {self.fps:g} steps a second"

    def described(self, block: Block) -> Legend:
        return block.legend.with_value("fps", float(self.fps)).with_value(RATE_IS_STATED, True)


def _field_and_names(text: str) -> tuple[str, tuple[str, ...]]:
    field, listed = (part.strip() for part in text.split("=", 1))
    names = tuple(name.strip() for name in listed.split(",")) if listed else ()
    if not field or not all(names):
        raise ValueError
    return field, names


@register(
    OperationFlag(
        Flag(
            "--names",
            Kind("FIELD=A,B,...", _field_and_names, "of the form action=shoulder,elbow,gripper"),
            "Name a vector's dimensions, in the order in which they are stored. FIELD= removes its names. Repeatable.",
            ("field", "dimensions"),
        ),
        (READING, 20),
        each=True,
    )
)
class SetNames(Describe):
    """Names the dimensions of a vector. Straight after reading, they are in the order that is stored.

    SetNames("reward", ["progress"])
    """

    def __init__(self, field: str, dimensions: Iterable[str]) -> None:
        self.field, self.dimensions = field, _tree.as_names(dimensions)

    @property
    def description(self) -> str:
        return f"name the dimensions of {self.field} {','.join(self.dimensions) or 'nothing'}"

    @property
    def uses(self) -> Uses:
        return Uses((self.field,))

    def narrowed(self, wanted: Collection[str]) -> Operation | None:
        return self if _tree.overlaps(self.field, wanted) else None

    def described(self, block: Block) -> Legend:
        given = {self.field: self.dimensions} if _tree.find(block.columns, self.field) else {}
        return block.legend.with_dimension_names(_naming.checked_names(block.columns, given))


@register(
    OperationFlag(Flag("--robot-type", Kind("TYPE"), "The kind of robot, such as so101_follower."), (READING, 30))
)
@dataclass(frozen=True)
class SetRobotType(Describe):
    """Says which kind of robot recorded the episodes.

    SetRobotType("so101_follower")
    """

    robot_type: str

    @property
    def description(self) -> str:
        return f"take the robot as {self.robot_type}"

    def described(self, block: Block) -> Legend:
        return block.legend.with_value("robot_type", self.robot_type or None)


@register(
    OperationFlag(
        Flag(
            "--role",
            pairs("FIELD=ROLE", str.lower, "observation/qpos=state"),
            "Say that a field is the state, the action, a camera, depth, or none of these. Repeatable.",
            "roles",
        ),
        (READING, 24),
    )
)
class SetRoles(Describe):
    """Says that fields are "state", "action", "camera", "depth", or with "none" plain data.

    Other fields keep their roles, so the state may be several. Only a state that was guessed from many gives way.

        SetRoles({"reward": "none"})
    """

    def __init__(self, roles: Mapping[str, str]) -> None:
        self.roles = _roles.checked(roles)

    @property
    def description(self) -> str:
        return f"take {', '.join(f'{field} as {role}' for field, role in self.roles.items())}"

    @property
    def uses(self) -> Uses:
        return Uses(tuple(self.roles))

    def described(self, block: Block) -> Legend:
        return _roles.overruled(block.legend, block.columns, self.roles)


GROUPS = Kind(
    "FIELD.NAME=A:B KIND FORM,...",
    _group_statements.entries,
    f"of the form {_group_statements.EXAMPLE!r}",
    join=lambda values: {name: text for own in values for name, text in own.items()},
)


@register(
    OperationFlag(
        Flag(
            "--source-groups",
            GROUPS,
            "Name groups of dimensions, and say which are absolute, deltas, velocities and rotations.",
            "groups",
        ),
        (READING, 26),
    )
)
class SetGroups(Describe):
    """Names groups of a vector's dimensions, as in "action.turn=3:6 delta rotvec, gripper=6:7 absolute".

    Before the dot stands a field, or the role `state` or `action`. A group without one is of the action, and of a state
    of the same width. After the range may stand a kind ("absolute", "delta" or "velocity") and a form of rotation. A
    group takes the place of those with its name or its dimensions, and "FIELD=" removes all.

        SetGroups("reward.progress=0:1 delta")
    """

    def __init__(self, groups: str | Mapping[str, Any]) -> None:
        self.groups = _group_statements.as_entries(groups)
        self.statements = _group_statements.parsed(self.groups)

    @property
    def description(self) -> str:
        return f"take the groups as {', '.join(f'{name}={text}' for name, text in self.groups.items())}"

    @property
    def uses(self) -> Uses:
        by_role = {"": THE_ACTION, _roles.ACTION: THE_ACTION, _roles.STATE: THE_STATE}
        return Uses(tuple(dict.fromkeys(by_role.get(own.vector, own.vector) for own in self.statements)))

    def described(self, block: Block) -> Legend:
        return _group_statements.applied(block.legend, block.columns, self.statements)
