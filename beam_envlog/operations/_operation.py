"""The kinds of operation. Each has one method that a new operation must write, besides its `description`.

| Kind     | Method      | What it does                                                |
|----------|-------------|-------------------------------------------------------------|
| Describe | `described` | Says what the episodes mean, and changes no value.          |
| Filter   | `keeps`     | Picks episodes, and changes none.                           |
| Edit     | `edit`      | Changes fields, and keeps every episode and row.            |
| Reshape  | `reshape`   | Makes other rows, and may cut or drop episodes.             |
| Survey   | `look`      | Looks at the data first, and is then replaced by `fitted`.  |
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from beam_envlog._model import _columns
from beam_envlog._model._block import Block, group_by_size
from beam_envlog._model._episode import Episode
from beam_envlog._model._json_text import plain
from beam_envlog._model._legend import Legend
from beam_envlog.errors import UsageError
from beam_envlog.operations._expressions._expression import parse
from beam_envlog.operations._user_code import describe_function, name_of_function

Condition = str | Callable[[Episode], Any]
# These stand among the names of an operation that chooses its fields by what they are.
ANY_IMAGE, ANY_ROTATION = "any field that looks like an image", "any rotation"
THE_STATE, THE_ACTION = "the state", "the action"
_WORKING_BYTES = 32 << 20


class Uses(NamedTuple):
    """What an operation looks at. A job checks that these exist, and need not read anything else for it."""

    names: tuple[str, ...] = ()
    expressions: tuple[str, ...] = ()  # In these, names are spelt with dots.
    metadata: bool = False  # The names may be those of metadata too.
    anything: bool = False  # What it makes of one field may depend on others, which it does not name.

    @classmethod
    def of(cls, *conditions: Condition | None, names: Iterable[str] = ()) -> "Uses":
        texts = tuple(own for own in conditions if isinstance(own, str))
        mentioned = sorted({name for text in texts for name in parse(text).names})
        is_open = any(map(callable, conditions)) or any(parse(text).uses_all_steps for text in texts)
        return cls(tuple(dict.fromkeys([*mentioned, *names])), texts, True, is_open)

    @property
    def scores(self) -> tuple[str, ...]:
        return tuple(sorted({name for text in self.expressions for name in parse(text).scores}))


class Operation:
    """A value that is never changed once it is made.

    A public one is declared by its class alone. That has the name, the arguments and the docstring of its transform and
    its plain function, and keeps each argument under its own name, for the manifest.

    Attributes:
        only: The path or glob of the sources that it is for, if a recipe gives it to some of them.
        written_at: The file and line of the recipe that asks for it, for messages.
        unconfirmed: The names that the check before the work did not find. The job looks for them.
    """

    is_costly: ClassVar[bool] = False  # It can take long even on little data.
    is_implied: ClassVar[bool] = False  # A writer adds it, so it is no part of what the user asked for.
    ignores_pictures: ClassVar[bool] = False  # It passes them on unseen, and does the same to any few rows.

    only: str | None = None
    written_at = ""
    unconfirmed: frozenset[str] = frozenset()

    @property
    def description(self) -> str:
        """For people only."""
        raise NotImplementedError

    @property
    def title(self) -> str:
        """The description, with the sources that it is for."""
        return f"{self.description}, in {self.only}" if self.only else self.description

    @property
    def uses(self) -> Uses:
        return Uses(anything=True)

    @property
    def spans_rows(self) -> bool:
        """Whether a row of its result depends on other rows, so that it cannot see across a cut."""
        return False

    def applies_to(self, listed_as: Set[str]) -> bool:
        """`listed_as` has the paths and globs under which a recipe lists some episodes."""
        return self.only is None or self.only in listed_as

    def narrowed(self, wanted: Collection[str]) -> "Operation | None":
        """As far as it has an effect on these fields, or on which rows there are. None if it has none."""
        return self

    def apply(self, block: Block) -> Iterator[Block]:
        raise NotImplementedError

    def replace(self, **changes: Any) -> Self:
        """A copy with other attributes. No argument is checked again, and no file is read again."""
        return self._of(**self._attributes() | changes)

    def _attributes(self) -> dict[str, Any]:
        is_cached = {
            name: isinstance(getattr(type(self), name, None), functools.cached_property) for name in vars(self)
        }
        return {name: value for name, value in vars(self).items() if not is_cached[name]}

    @classmethod
    def _of(cls, **attributes: Any) -> Self:
        made = cls.__new__(cls)
        vars(made).update(attributes)
        return made

    def as_json(self) -> dict[str, Any]:
        """Its entry in a manifest."""
        arguments = {name: _argument_as_json(value) for name, value in self._arguments().items()}
        return {"step": type(self).__name__.lstrip("_"), **arguments, **({"only": self.only} if self.only else {})}

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> "Operation":
        """The reverse of `as_json`, without `step` and `only`."""
        return cls(**{name: stored_value(cls, arguments, name) for name in arguments})


class Describe(Operation):
    def described(self, block: Block) -> Legend:
        raise NotImplementedError

    @property
    def uses(self) -> Uses:
        return Uses()

    def apply(self, block: Block) -> Iterator[Block]:
        for run in block.runs() if self.uses.names else [block]:  # Without names, it need decode nothing.
            yield run.replace(legend=self.described(run))


class Filter(Operation):
    """It decodes no more than it looks at."""

    def keeps(self, block: Block) -> Any:
        """A bool for each episode."""
        raise NotImplementedError

    def apply(self, block: Block) -> Iterator[Block]:
        return iter(block.filter(self.keeps(block)))


class Edit(Operation):
    def edit(self, block: Block) -> Block:
        """The block's episodes all have the same types."""
        raise NotImplementedError

    @property
    def growth(self) -> float:
        """How many times its decoded input it holds in memory, if that is worth bounding."""
        return 0

    def apply(self, block: Block) -> Iterator[Block]:
        return map(self.edit, _bounded_runs(block, self.growth))


class Reshape(Operation):
    drops_rows: ClassVar[bool] = False  # It only leaves rows out, and those are counted.

    def reshape(self, block: Block) -> Iterable[Block]:
        """The block's episodes all have the same types."""
        raise NotImplementedError

    @property
    def growth(self) -> float:
        """As that of an `Edit`."""
        return 0

    @property
    def spans_rows(self) -> bool:
        return True

    def apply(self, block: Block) -> Iterator[Block]:
        return (result for run in _bounded_runs(block, self.growth) for result in self.reshape(run))


class Survey(Operation):
    """It is also of another kind, and acts as that on the few episodes that are tried before it has been fitted."""

    sees_all: ClassVar[bool] = True  # Otherwise an episode of each source will do, and it takes no pass of its own.

    def look(self, block: Block) -> Any:
        """What it needs to know of these episodes. That may cross a shuffle, and so is small."""
        raise NotImplementedError

    def fitted(self, findings: Iterable[Any]) -> Operation:
        """The operation to apply, given all that `look` has found. It holds none of the user's functions."""
        raise NotImplementedError

    def replacement(self, findings: Iterable[Any]) -> Operation:
        return self.fitted(findings).replace(only=self.only, written_at=self.written_at, unconfirmed=self.unconfirmed)


@dataclass(frozen=True)
class Implied(Operation):
    """A writer's own use of an operation that the user has asked for too. It is applied again, and listed once."""

    is_implied = ignores_pictures = True  # The only such operation drops filler.
    operation: Operation

    @property
    def description(self) -> str:
        return self.operation.description

    def apply(self, block: Block) -> Iterator[Block]:
        return self.operation.apply(block)


def needs_a_pass(operation: Operation) -> bool:
    return isinstance(operation, Survey) and operation.sees_all


def drops_rows(operation: Operation) -> bool:
    return isinstance(operation, Reshape) and operation.drops_rows


def keeps_every_episode(operation: Operation) -> bool:
    """Whether each episode gives exactly one."""
    return isinstance(operation, Describe | Edit)


def _bounded_runs(block: Block, growth: float) -> Iterator[Block]:
    for run in block.runs():
        is_bounded = growth and len(run) > 1
        yield from portions(run, growth * _columns.pixel_bytes(run.columns) / run.num_rows) if is_bounded else [run]


def portions(block: Block, row_bytes: float) -> Iterator[Block]:
    """Runs of episodes that stay small although each row grows to this size."""
    for start, stop in group_by_size(block.lengths * row_bytes, _WORKING_BYTES):
        yield block.take(range(start, stop))


def describe(condition: Condition) -> str:
    return condition if isinstance(condition, str) else name_of_function(condition)


def is_digest(value: Any) -> bool:
    """Whether this argument in a manifest is compared by its checksum. Its `value`, if it has one, gives it back."""
    return isinstance(value, dict) and "sha256" in value


def stored_value(owner: type[Operation], arguments: Mapping[str, Any], name: str) -> Any:
    """One argument from a manifest."""
    if is_digest(value := arguments[name]) and value.get("value") is None:
        raise UsageError(
            f"The manifest has only a checksum of `{owner.__name__}.{name}`, so that cannot be made again."
        )
    value = value["value"] if is_digest(value) else value
    return tuple(value) if isinstance(value, list) else value


def _argument_as_json(value: Any) -> Any:
    if callable(value):
        return describe_function(value)
    if isinstance(value, Mapping):
        return {str(key): _argument_as_json(item) for key, item in value.items()}
    return plain(value, strict=True)
