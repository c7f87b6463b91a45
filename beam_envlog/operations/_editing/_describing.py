"""Steps that say what a source does not, or correct it. They change no value."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from beam_envlog._model import _naming, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._legend import RATE_IS_STATED, Legend
from beam_envlog._system._flags import Flag, Kind, number
from beam_envlog.operations._operation import (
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
