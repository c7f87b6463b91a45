"""Decides of each episode alone whether to keep it."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode, block_of, episodes_of
from beam_envlog._model._identity import stable_fractions
from beam_envlog._system._flags import EXPRESSION, Flag, number, path
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import within_unit
from beam_envlog.operations._expressions._expression import parse
from beam_envlog.operations._id_files import Entry, is_heading, read_list
from beam_envlog.operations._registry import PICKING, StepFlag, register
from beam_envlog.operations._step import Filter, Step, name_of_function, undigested

Condition = str | Callable[[Episode], Any]
_LIST = ("ids", "entries")
_LISTED_IDS = 3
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
class Conditional(Step):
    """A step that goes by one expression or function."""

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
    StepFlag(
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
    return bool(parse(expression).holds_for(block_of(episode))[0])


@register(
    StepFlag(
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
    StepFlag(
        Flag("--ids", path("FILE"), "Keep these: an id on each line, or a CSV with episode_id.", _LIST, read_list),
        (PICKING, 10),
    ),
    StepFlag(
        Flag("--exclude-ids", path("FILE"), "Keep all but these.", _LIST, read_list),
        (PICKING, 20),
        fixed={"exclude": True},
    ),
)
@dataclass(frozen=True)
class FilterByIds(Filter):
    """An id stands for that episode, or for all of its pieces."""

    ids: frozenset[str]
    exclude: bool = False
    entries: frozenset[Entry] = frozenset()

    reads_only_its_names = True

    @property
    def description(self) -> str:
        count = len(self.ids) + sum(entry != Entry(entry.id) for entry in self.entries)
        return f"{'exclude' if self.exclude else 'keep'} {count:,} listed id{'' if count == 1 else 's'}"

    @functools.cached_property
    def _by_id(self) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for entry in (*map(Entry, self.ids), *self.entries):
            found.setdefault(entry.id, []).append(entry)
        return found

    def as_json(self) -> dict[str, Any]:
        def digested(lines: list[str], value: list[Any]) -> dict[str, Any]:
            digest = hashlib.sha256("\n".join(lines).encode(errors="surrogatepass")).hexdigest()
            return {"count": len(lines), "sha256": digest, "value": value}

        entries = sorted(map(list, self.entries), key=repr)
        more = {"entries": digested(list(map(repr, entries)), entries)} if entries else {}
        return {
            "step": "FilterByIds",
            "ids": digested(sorted(self.ids), sorted(self.ids)),
            "exclude": self.exclude,
            **more,
        }

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Self:
        arguments = undigested(arguments, "entries", lambda rows: frozenset(map(Entry._make, rows)))
        return super().from_json(undigested(arguments, "ids", frozenset))

    def _candidates(self, block: Block) -> Iterator[tuple[int, Entry, str, bool]]:
        """Each episode's slot with an entry that has its id, its source, and whether the rest of the entry matches."""
        for slot, (full, whole) in enumerate(zip(block.ids, block.values("id"))):
            if full in self._by_id or whole in self._by_id:
                source, steps = block.values("source")[slot], block.values("num_steps")[slot]
                for name in {full, whole}:
                    for entry in self._by_id.get(name, ()):
                        yield slot, entry, source, entry.matches(source, steps if name == full else None)

    def observe(self, block: Block) -> set[tuple[Entry, str, bool]]:
        return {(entry, source, matches) for _, entry, source, matches in self._candidates(block)}

    def warnings_about(self, observed: Set[Any]) -> Iterator[str]:
        sources: dict[Entry, set[str]] = {}
        for entry, source, _ in (own for own in observed if own[2]):
            sources.setdefault(entry, set()).add(source)
        listed = {
            entry
            for own in self._by_id.values()
            for entry in own
            if entry != Entry(entry.id) or not is_heading(entry.id)
        }
        if unknown := sorted(listed - sources.keys(), key=repr):
            examples = ", ".join(repr(entry.id) for entry in unknown[:_LISTED_IDS])
            namesakes = len({entry for entry, *_ in observed} & set(unknown))
            why = f" Of these, {namesakes:,} differ only in source or num_steps, as after renumbering." * bool(
                namesakes
            )
            yield f"Of the {len(listed):,} listed ids, {len(unknown):,} match no episode, such as {examples}.{why}"
        if shared := sorted((entry.id, sorted(own)) for entry, own in sources.items() if len(own) > 1):
            yield (
                f"Of the listed ids, {len(shared):,} match in several sources, such as {shared[0][0]!r} in "
                f"{' and '.join(shared[0][1])}. To mean one of them, give the list a column source."
            )

    def keeps(self, block: Block) -> Array:
        listed = np.zeros(len(block), bool)
        listed[[slot for slot, *_, matches in self._candidates(block) if matches]] = True
        return np.asarray(listed != self.exclude)
