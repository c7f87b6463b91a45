"""An operation of a recipe: an operation with its arguments, as a value."""

import dataclasses
import functools
import hashlib
import inspect
import pickle
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from beam_envlog._model import _columns
from beam_envlog._model._block import Block, group_by_size
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode, block_of, episodes_of
from beam_envlog._model._json_text import plain
from beam_envlog._model._legend import Legend
from beam_envlog.errors import UsageError
from beam_envlog.operations._expressions._expression import parse
from beam_envlog.operations._user_code import state_of

ANY_IMAGE = (
    "any field that looks like an image"  # This stands among the names of an operation that chooses its own fields.
)
_WORKING_BYTES = 32 << 20


@dataclass(frozen=True)
class Operation:
    """The class has the name of its transform, and the fields are that transform's arguments.

    Attributes:
        only: The path or glob of the sources that it is for, if a recipe gives it to some of them.
        written_at: The file and line of the recipe that asks for it, for messages.
        unconfirmed: The names that it needs and that the check before the work did not find. The job looks for them.
    """

    drops: ClassVar[bool] = False  # It can leave episodes out.
    only_filters: ClassVar[bool] = False  # It changes nothing in the episodes that it keeps.
    only_describes: ClassVar[bool] = False  # It changes only the legend.
    drops_rows: ClassVar[bool] = False  # The rows that it removes are counted.
    is_costly: ClassVar[bool] = False  # It can take long even on little data.
    is_implied: ClassVar[bool] = False  # A writer adds it, so it is no part of what the user asked for.
    ignores_pictures: ClassVar[bool] = False  # It passes them on unseen, and does the same to any few rows.
    takes_metadata: ClassVar[bool] = False  # Its `names` may be those of metadata too.
    runs_user_code: ClassVar[bool] = (
        False  # What it gives cannot be foreseen, so no later operation is tried in advance.
    )
    spans_rows: ClassVar[bool] = False  # A row of its result depends on other rows, so it cannot see across a cut.
    compares_episodes: ClassVar[bool] = False  # It needs a first pass over all episodes: see `keys`.

    only: str | None = dataclasses.field(default=None, kw_only=True)
    written_at: str = dataclasses.field(default="", kw_only=True, compare=False)
    unconfirmed: frozenset[str] = dataclasses.field(default=frozenset(), kw_only=True, compare=False)

    @property
    def description(self) -> str:
        """For people only."""
        raise NotImplementedError

    @property
    def title(self) -> str:
        """The description, with the sources that it is for."""
        return f"{self.description}, in {self.only}" if self.only else self.description

    def applies_to(self, listed_as: Set[str]) -> bool:
        """`listed_as` has the paths and globs under which a recipe lists some episodes."""
        return self.only is None or self.only in listed_as

    @property
    def names(self) -> tuple[str, ...]:
        """The fields and metadata that it needs."""
        return ()

    @property
    def reads_only_its_names(self) -> bool:
        """Whether what it makes of each field depends on no field but that one and those in its `names`."""
        return self.only_describes

    def narrowed(self, wanted: Collection[str]) -> "Operation | None":
        """As far as the operation has an effect on these fields, or on which rows there are. None if it has none."""
        return self

    @property
    def removed_fields(self) -> tuple[str, ...]:
        return ()

    @property
    def expressions(self) -> tuple[str, ...]:
        """Where its names are spelt with dots."""
        return ()

    @property
    def cuts(self) -> bool:
        """Whether one episode can become several."""
        return False

    @property
    def growth(self) -> float:
        """How many times its decoded input the operation holds in memory, if that is worth bounding."""
        return 0

    def change(self, block: Block) -> Iterable[Block]:
        """Does the work, on episodes that all have the same types."""
        raise NotImplementedError

    def apply(self, block: Block) -> Iterator[Block]:
        for run in block.runs():
            is_bounded = self.growth and len(run) > 1
            size = self.growth * _columns.pixel_bytes(run.columns) if is_bounded else 0
            for portion in portions(run, size / run.num_rows) if is_bounded else [run]:
                yield from self.change(portion)

    def apply_before(self, block: Block, later: Iterable["Operation"]) -> Iterator[Block]:
        """As `apply`, for an operation that can save work once it knows which operations its results go through."""
        return self.apply(block)

    def encodes_pictures(self, fields: tuple[str, ...] | None) -> bool:
        """Whether it turns the pictures in these fields, or in all, into files or video, one after another."""
        return False

    def summary(self, legend: Legend) -> Iterable[str]:
        """Lines for the summary of a conversion whose output has this legend."""
        return ()

    def keys(self, block: Block) -> Array:
        """In the first pass, a small record for each episode. What `decide` makes of them all is the side data."""
        raise NotImplementedError

    def decide(self, keys: Iterable[Array]) -> Any:
        raise NotImplementedError

    @property
    def awaits_side_data(self) -> bool:
        """Whether it needs a value that is only computed while the pipeline runs."""
        return self.compares_episodes

    def bound(self, side_data: Any) -> "Operation":
        """The operation to apply, once that value is known."""
        raise NotImplementedError

    @property
    def is_tried_on_each_source(self) -> bool:
        """Whether it may suit one source and refuse the next, which should show before any work."""
        return False

    @property
    def awaits_examples(self) -> bool:
        """Whether it must see what the sources hold before the job starts."""
        return False

    def fitted(self, examples: Iterable[Block]) -> "Operation":
        """The operation to apply, given some episodes of each source as they reach it."""
        raise NotImplementedError

    def as_json(self) -> dict[str, Any]:
        """The step's entry in a manifest."""
        names = [field.name for field in dataclasses.fields(self) if field.compare and field.name != "only"]
        return self._entry(**{name: argument_as_json(getattr(self, name)) for name in names})

    def _entry(self, **arguments: Any) -> dict[str, Any]:
        return {"step": type(self).__name__, **arguments, **({"only": self.only} if self.only else {})}

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Self:
        """The reverse of `as_json`, without the step's name."""
        for name, value in arguments.items():
            if is_digest(value):
                raise UsageError(
                    f"The manifest has only a checksum of `{cls.__name__}.{name}`, so that step cannot be made again."
                )
        restored: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in arguments.items()}
        return cls(**restored)


@dataclass(frozen=True)
class Filter(Operation):
    """An operation that only picks episodes. It decodes no more than it looks at."""

    drops = only_filters = takes_metadata = True

    def keeps(self, block: Block) -> Any:
        """A bool for each episode."""
        raise NotImplementedError

    def apply(self, block: Block) -> Iterator[Block]:
        return iter(block.filter(self.keeps(block)))


@dataclass(frozen=True)
class Implied(Operation):
    """A writer's own use of an operation that the user has asked for too. It is applied again, and listed only once."""

    is_implied = True
    operation: Operation

    @property
    def description(self) -> str:
        return self.operation.description

    @property
    def ignores_pictures(self) -> bool:  # type: ignore[override]
        return self.operation.ignores_pictures

    def apply(self, block: Block) -> Iterator[Block]:
        return self.operation.apply(block)


def portions(block: Block, row_bytes: float) -> Iterator[Block]:
    """Runs of episodes that stay small although each row grows to this size."""
    for start, stop in group_by_size(block.lengths * row_bytes, _WORKING_BYTES):
        yield block.take(range(start, stop))


def results(operation: Operation, episode: Episode) -> list[Episode]:
    for text in operation.expressions:
        parse(text).require_words(block_of(episode))
    return [result for block in operation.apply(block_of(episode)) for result in episodes_of(block)]


def result(operation: Operation, episode: Episode) -> Episode:
    (only,) = results(operation, episode)
    return only


def result_or_none(operation: Operation, episode: Episode) -> Episode | None:
    return next(iter(results(operation, episode)), None)


def name_of_function(function: Callable[..., Any]) -> str:
    code, name = getattr(function, "__code__", None), getattr(function, "__name__", type(function).__name__)
    return f"{name} at line {code.co_firstlineno}" if code and name == "<lambda>" else name


def is_digest(value: Any) -> bool:
    """Whether this argument in a manifest is compared by its checksum. Its `value`, if it has one, gives it back."""
    return isinstance(value, dict) and "sha256" in value


def undigested(arguments: Mapping[str, Any], name: str, restore: Callable[[Any], Any]) -> dict[str, Any]:
    """The arguments from a manifest, with the value of one in place of its checksum where the manifest has that."""
    stored = arguments.get(name)
    return {**arguments, name: restore(stored["value"])} if stored and "value" in stored else dict(arguments)


def argument_as_json(value: Any) -> Any:
    if callable(value):
        state = getattr(value, "state", None) if hasattr(value, "fingerprint") else state_of(value)
        return {"function": name_of_function(value), "sha256": _fingerprint(value), "state": state}
    if isinstance(value, Mapping):
        return {str(key): argument_as_json(item) for key, item in value.items()}
    return plain(value, strict=True)


def _fingerprint(function: Any) -> str:
    """Of the function's module and of the values bound to it. What cannot be told is never the same twice."""
    if known := getattr(function, "fingerprint", None):
        return str(known)
    bound: list[Any] = []
    while isinstance(function, functools.partial):
        bound, function = [*bound, function.args, function.keywords], function.func
    try:
        if inspect.isfunction(function):
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
            bound += [function.__defaults__, function.__kwdefaults__, *cells]
        else:
            bound.append(function)
        source = inspect.getsource(inspect.getmodule(function))  # type: ignore[arg-type]
        return hashlib.sha256(source.encode() + pickle.dumps(bound)).hexdigest()
    except (OSError, TypeError, ValueError, AttributeError, pickle.PicklingError):
        return uuid.uuid4().hex
