"""A whole operation in one file: it adds a number to some fields."""

from dataclasses import dataclass

from beam_envlog._system._flags import NAMES, Flag, number
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import changed_columns, rebuilt
from beam_envlog.operations._operation import Edit, Uses
from beam_envlog.operations._registry import EDITING, OperationFlag, register


@register(
    OperationFlag(
        Flag("--add", number("X", float), "Add this to some fields.", "amount"),
        (EDITING, 35),
        [Flag("--add-fields", NAMES, "What to add to. By default observation.", "fields")],
    )
)
@dataclass(frozen=True)
class AddNumber(Edit):
    spans_rows = True  # That is not so, but lets a test see the refusal.
    amount: float
    fields: tuple[str, ...] = ("observation",)

    def __post_init__(self):
        if not self.amount:
            raise UsageError("`AddNumber` of 0 changes none of `AddNumber.fields`.")

    @property
    def description(self):
        return f"add {self.amount}"

    @property
    def uses(self):
        return Uses(self.fields)

    def edit(self, block):
        return rebuilt(block, changed_columns(block, self.fields, lambda _, column: column + self.amount))
