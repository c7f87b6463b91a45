"""Decides of each episode alone whether to keep it."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from beam_envlog._lists._id_files import ListRow, read_list
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode, block_of, episodes_of
from beam_envlog._model._identity import stable_fractions
from beam_envlog._system._flags import EXPRESSION, Flag, number, path
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import within_unit
from beam_envlog.operations._expressions._expression import parse
from beam_envlog.operations._operation import Filter, Operation, name_of_function, undigested
from beam_envlog.operations._picking._listed import ByListedIds
from beam_envlog.operations._registry import PICKING, OperationFlag, register

Condition = str | Callable[[Episode], Any]
_LIST = ("ids", "entries")
SEED = Flag("--seed", number("S", int), "For --sample and --shuffle. By default 0.", default=0)


def bare_block() -> Block:
    """Shows what is wrong with an expression on any data."""
    return block_of(Episode({"is_first": np.array([True, False])}))


def describe(condition: Condition) -> str:
    return condition if isinstance(condition, str) else name_of_function(condition)


def expressions_in(*conditions: Condition | None) -> tuple[str, ...]:
    return tuple(condition for condition in conditions if isinstance(condition, str))


def names_in(*conditions: Condition | None) -> tuple[str, ...]:
    return tuple(sorted({name for text in expressions_in(*conditions) for name in parse(text).names}))


@dataclass(frozen=True)
class Conditional(Operation):
    """An operation that goes by one expression or function."""

    takes_metadata = True
    condition: Condition

    @property
    def reads_only_its_names(self) -> bool:
        return isinstance(self.condition, str) and not parse(self.condition).uses_all_steps

    @property
    def names(self) -> tuple[str, ...]:
        return names_in(self.condition)

    @property
    def expressions(self) -> tuple[str, ...]:
        return expressions_in(self.condition)


@register(
    OperationFlag(
        Flag(
            "--where",
            EXPRESSION,
            'Keep the episodes for which this holds, such as "num_steps > 10 and max(reward) > 0". Repeatable.',
            "condition",
        ),
        (PICKING, 40),
        each=True,
    )
)
@dataclass(frozen=True)
class FilterEpisodes(Conditional, Filter):
    def __post_init__(self) -> None:
        if isinstance(self.condition, str):
            self.keeps(bare_block())

    @property
    def spans_rows(self) -> bool:  # type: ignore[override]
        return isinstance(self.condition, str) and parse(self.condition).sees_whole_episode

    @property
    def description(self) -> str:
        return f"where {describe(self.condition)}"

    def keeps(self, block: Block) -> Array:
        if isinstance(self.condition, str):
            return parse(self.condition).holds_for(block)
        return np.array([_as_bool(self.condition(episode)) for episode in episodes_of(block)])


def _as_bool(result: Any) -> bool:
    if isinstance(result, np.ndarray) and result.size != 1:
        raise UsageError(f"A filter must give one boolean, not an array of shape {result.shape}. Use .any() or .all().")
    return bool(result)


def matches(episode: Episode, expression: str) -> bool:
    """Evaluates a filter expression such as `"num_steps > 10 and max(reward) > 0"`.

    matches(episode, "total_reward > 0")
    """
    parse(expression).require_words(block_of(episode))
    return bool(parse(expression).holds_for(block_of(episode))[0])


@register(
    OperationFlag(
        Flag("--sample", number("FRACTION", float, 0, 1), "Keep a stable, random part.", "fraction"),
        (PICKING, 30),
        [SEED],
    )
)
@dataclass(frozen=True)
class SampleEpisodes(Filter):
    fraction: float
    seed: int = 0

    def __post_init__(self) -> None:
        within_unit(fraction=self.fraction)

    reads_only_its_names = True

    @property
    def description(self) -> str:
        return f"sample {self.fraction} with seed {self.seed}"

    def keeps(self, block: Block) -> Array:
        return stable_fractions(block, f"sample {self.seed}") < self.fraction


def in_sample(episode: Episode, fraction: float, seed: int = 0) -> bool:
    """Picks about `fraction` of all episodes by their ids. A larger fraction with the same seed keeps them all.

    in_sample(episode, 0.1)
    """
    return bool(SampleEpisodes(fraction, seed).keeps(block_of(episode))[0])


@register(
    OperationFlag(
        Flag("--ids", path("FILE"), "Keep these: an id on each line, or a CSV with episode_id.", _LIST, read_list),
        (PICKING, 10),
    ),
    OperationFlag(
        Flag("--exclude-ids", path("FILE"), "Keep all but these.", _LIST, read_list),
        (PICKING, 20),
        fixed={"exclude": True},
    ),
)
@dataclass(frozen=True)
class FilterByIds(ByListedIds, Filter):
    ids: frozenset[str]
    exclude: bool = False
    entries: frozenset[ListRow] = frozenset()

    reads_only_its_names = True

    @property
    def description(self) -> str:
        count = len(self.ids) + sum(entry != ListRow(entry.id) for entry in self.entries)
        return f"{'exclude' if self.exclude else 'keep'} {count:,} listed id{'' if count == 1 else 's'}"

    @functools.cached_property
    def listed(self) -> list[ListRow]:
        return [*map(ListRow, sorted(self.ids)), *sorted(self.entries, key=repr)]

    def as_json(self) -> dict[str, Any]:
        def digested(lines: list[str], value: list[Any]) -> dict[str, Any]:
            digest = hashlib.sha256("\n".join(lines).encode(errors="surrogatepass")).hexdigest()
            return {"count": len(lines), "sha256": digest, "value": value}

        entries = sorted(map(list, self.entries), key=repr)
        more = {"entries": digested(list(map(repr, entries)), entries)} if entries else {}
        return self._entry(ids=digested(sorted(self.ids), sorted(self.ids)), exclude=self.exclude, **more)

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Self:
        arguments = undigested(arguments, "entries", lambda rows: frozenset(map(ListRow._make, rows)))
        return super().from_json(undigested(arguments, "ids", frozenset))

    def keeps(self, block: Block) -> Array:
        listed = np.zeros(len(block), bool)
        listed[[slot for slot, _, matches in self.candidates(block) if matches]] = True
        return np.asarray(listed != self.exclude)
