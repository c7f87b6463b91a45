"""The operations that users can ask for. Each is declared once, in its own file, and all else follows from that.

    @register(OperationFlag(Flag("--every", COUNT, "Keep rows 0, N, 2N and so on.", "n"), (EDITING, 50), [SUM_FIELDS]))
    @dataclass(frozen=True)
    class KeepEvery(Operation): ...

That gives the flag, its help and its place in the order. Messages that name `KeepEvery` name the flag on the command
line. The fields of the class are the step's entry in a manifest, and `from_json` makes the operation of it again.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from beam_envlog._system._flags import SWITCH, Flag, is_given
from beam_envlog.errors import UsageError, _suggestion
from beam_envlog.operations._operation import Operation

S = TypeVar("S", bound=type[Operation])


class Section(NamedTuple):
    """A heading in the help. The sections apply in the order of their numbers."""

    number: int
    title: str


READING = Section(0, "Reading")
PICKING, EDITING, CONVERTING = Section(1, "Picking episodes"), Section(2, "Editing steps"), Section(3, "Converting")
REVIEWING = Section(4, "Applying a review")


@dataclass(frozen=True)
class OperationFlag:
    """A flag that asks for an operation.

    Attributes:
        place: The section, and the rank in it. The ranks leave gaps for later operations.
        companions: Flags for the step's other arguments. Several operations may share one.
        fixed: Arguments that the flag implies.
        each: Whether each of the flag's values makes an operation of its own.
        when: The one value that asks for this operation, if the flag has other uses too.
        is_for_stats: Whether `stats` takes it although it converts.
        make: Gives the operations for the flag's arguments, where that is more than one of its class.
    """

    flag: Flag
    place: tuple[Section, int]
    companions: Sequence[Flag] = ()
    fixed: Mapping[str, Any] = field(default_factory=dict)
    each: bool = False
    when: str | None = None
    is_for_stats: bool = False
    make: Callable[..., Iterable[Operation]] | None = None

    @property
    def spelling(self) -> str:
        return f"{self.flag.name} {self.when}" if self.when else self.flag.name

    def is_among(self, values: Mapping[str, Any]) -> bool:
        """`values` has the parsed value of each flag, by its key."""
        return values.get(self.flag.key) == self.when if self.when else is_given(values.get(self.flag.key))

    def arguments(self, values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Those of each operation that it asks for."""
        shared = dict(self.fixed)
        for companion in self.companions:
            shared |= companion.arguments(values.get(companion.key))
        for value in values[self.flag.key] if self.each else [values[self.flag.key]]:
            yield shared if self.when or self.flag.kind is SWITCH else shared | self.flag.arguments(value)


_CLASSES: dict[str, type[Operation]] = {}
_FLAGS: list[tuple[OperationFlag, type[Operation]]] = []


def register(*flags: OperationFlag) -> Callable[[S], S]:
    def add(operation_class: S) -> S:
        _CLASSES[operation_class.__name__] = operation_class
        _FLAGS.extend((flag, operation_class) for flag in flags)
        return operation_class

    return add


def operation_flags() -> list[tuple[OperationFlag, type[Operation]]]:
    """In the order in which they apply."""
    return sorted(_FLAGS, key=lambda entry: entry[0].place)


def asked_for(values: Mapping[str, Any]) -> list[tuple[OperationFlag, type[Operation]]]:
    """This makes no operation, so it reads no file and imports none of the user's code."""
    return [(flag, operation_class) for flag, operation_class in operation_flags() if flag.is_among(values)]


def class_named(name: str) -> type[Operation]:
    if name not in _CLASSES:
        raise UsageError(f"There is no step {name!r}. {_suggestion(name, _CLASSES)} Or upgrade beam_envlog.")
    return _CLASSES[name]
