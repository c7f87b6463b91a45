"""Steps that say what a source does not, or correct it. They change no value."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from beam_envlog._model import _naming, _times, _tree
from beam_envlog._model._block import Block
from beam_envlog._system._flags import Flag, Kind, number
from beam_envlog.operations._operation import Operation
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
class SetFps(Operation):
    only_describes = True
    fps: float

    def __post_init__(self) -> None:
        _naming.checked_fps(self.fps)

    @property
    def description(self) -> str:
        return f"take the rate as {self.fps:g} steps a second"

    def apply(self, block: Block) -> Iterator[Block]:
        yield _times.with_rate_stated(block.replace(legend=block.legend.with_value("fps", float(self.fps))))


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
@dataclass(frozen=True)
class SetNames(Operation):
    only_describes = True
    field: str
    dimensions: tuple[str, ...]

    @property
    def description(self) -> str:
        return f"name the dimensions of {self.field} {','.join(self.dimensions) or 'nothing'}"

    @property
    def names(self) -> tuple[str, ...]:
        return (self.field,)

    def narrowed(self, wanted: Collection[str]) -> Operation | None:
        return self if _tree.overlaps(self.field, wanted) else None

    def change(self, block: Block) -> Iterator[Block]:
        given = {self.field: self.dimensions} if _tree.find(block.columns, self.field) else {}
        yield block.replace(legend=block.legend.with_dimension_names(_naming.checked_names(block.columns, given)))


@register(
    OperationFlag(Flag("--robot-type", Kind("TYPE"), "The kind of robot, such as so101_follower."), (READING, 30))
)
@dataclass(frozen=True)
class SetRobotType(Operation):
    only_describes = True
    robot_type: str

    @property
    def description(self) -> str:
        return f"take the robot as {self.robot_type}"

    def apply(self, block: Block) -> Iterator[Block]:
        yield block.replace(legend=block.legend.with_value("robot_type", self.robot_type or None))
