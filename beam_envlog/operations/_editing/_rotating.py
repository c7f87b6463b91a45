"""Brings rotations to one form."""

from collections.abc import Iterable
from dataclasses import dataclass

from beam_envlog._model import _rotations, _rows, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._groups import FORMS
from beam_envlog._system._flags import Flag, choice
from beam_envlog.errors import UsageError, _suggestion
from beam_envlog.operations._operation import ANY_ROTATION, Edit, Operation, Survey, Uses
from beam_envlog.operations._registry import EDITING, OperationFlag, register


@register(
    OperationFlag(Flag("--rotation", choice(*FORMS), "Bring every rotation to this form.", "form"), (EDITING, 31))
)
@dataclass(frozen=True)
class ConvertRotations(Survey, Edit):
    """Brings every group that is a rotation to one form. Later dimensions move up or down to make room.

    The forms are "quat_xyzw", "quat_wxyz", "rotvec", "euler_xyz" (radians about the fixed axes x, y and z), "matrix"
    (row by row) and "6d" (the matrix's first two columns, one after the other). Within an episode, each quaternion gets
    the sign that is nearer to the one before. An angular velocity stays as it is.

        ConvertRotations("6d")
    """

    sees_all = False
    form: str

    def __post_init__(self) -> None:
        if self.form not in FORMS:
            raise UsageError(f"{self.form!r} is no form of rotation. {_suggestion(self.form, FORMS)}")

    @property
    def description(self) -> str:
        return f"convert rotations to {self.form}"

    @property
    def uses(self) -> Uses:
        return Uses((ANY_ROTATION,))

    @property
    def spans_rows(self) -> bool:
        return self.form.startswith("quat")

    def look(self, block: Block) -> list[tuple[str, tuple[int, ...], str, bool | None]]:
        """Each vector with its shape and source, and whether it has a rotation. That is None if it has no groups."""
        vectors = ((_tree.name_of(path), own.shape[1:]) for path, own in _tree.leaves(block.columns) if own.ndim == 2)
        rotates = {name: any(group.is_orientation for group in own) for name, own in block.legend.groups.items()}
        return [(name, shape, block.values("source")[0], rotates.get(name)) for name, shape in vectors]

    def fitted(self, findings: Iterable[list[tuple[str, tuple[int, ...], str, bool | None]]]) -> Operation:
        every = [entry for found in findings for entry in found]
        rotating = {(name, shape): source for name, shape, source, rotates in every if rotates}
        for name, shape, source, rotates in every:
            if rotates is None and (name, shape) in rotating:
                raise UsageError(
                    f"{self.title}: {name} has a rotation in {rotating[name, shape]}, and no groups in {source}, "
                    "where it "
                    "would stay as it is. Say what its dimensions are there with `SetGroups`."
                )
        return self

    def edit(self, block: Block) -> Block:
        columns, notes = block.columns, {}
        for name, groups in block.legend.groups.items():
            forms = {group.name: self.form for group in groups if group.is_orientation}
            for group in (own for own in groups if own.is_formless and _tree.find(columns, name)):
                raise UsageError(
                    f"{self.title}: in {name}, {group} is a rotation whose form or unit is not known. Say it with "
                    "`SetGroups`, which in a recipe may follow a `SetField`."
                )
            if forms and (path := _tree.find(columns, name)):
                vectors = _rotations.with_forms(name, _tree.get(columns, path), groups, forms, block.bounds)
                columns, notes[name] = _tree.replaced(columns, path, vectors), block.legend.note(name).with_forms(forms)
        return block.with_columns(_rows.blank_filler(block, columns), block.legend.with_notes(notes))
