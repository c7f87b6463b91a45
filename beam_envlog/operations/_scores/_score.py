"""What a score is. It has two halves, as an episode can only be judged beside the others.

`measure` sees a block, and gives a few numbers for each of its episodes. Those cross a shuffle. `judge` sees them for
all episodes, and gives each one's value, and the evidence against each suspect. `_registry.py` lists the scores.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog.operations._scores._evidence import Evidence

# Each array has a row for each episode. Where blocks differ in a column's width or lack it, floats are filled up with
# NaN, objects with None, and others with 0. So an object column should say what the places of a wide one stand for.
Table = dict[str, Array]
REASON = "reason"  # This column of objects may say, for any episode, why there was nothing to measure.
_Result = TypeVar("_Result")


class Seen:
    """A block whose episodes share their columns, with what several scores derive from it.

    `known` has results that the caller has already, as `stats` has after it has decoded the cameras.
    """

    def __init__(self, block: Block, known: Mapping[Callable[[Block], Any], Any] | None = None) -> None:
        self.block, self._known = block, dict(known or {})

    def once(self, derive: Callable[[Block], _Result]) -> _Result:
        if derive not in self._known:
            self._known[derive] = derive(self.block)
        result: _Result = self._known[derive]
        return result


class Summaries:
    """What one `measure` gave, in the order of the dataset, for the episodes that it could measure. There are some.

    Beside its own columns it has the facts `id`, `source`, `split` and `num_steps`, and `fps`, which may be NaN.
    """

    def __init__(self, table: Table) -> None:
        self.table, self._known = table, dict[Any, Any]()

    def __len__(self) -> int:
        return len(self.table["id"])

    def __getitem__(self, name: str) -> Array:
        return self.table[name]

    def once(self, derive: "Callable[[Summaries], _Result]") -> _Result:
        """For scores that share a `measure`, and part of the judging too."""
        if derive not in self._known:
            self._known[derive] = derive(self)
        result: _Result = self._known[derive]
        return result


@dataclass(frozen=True)
class Verdict:
    """What `judge` finds.

    Attributes:
        values: A float for each row of the summaries. NaN stands for None.
        suspects: The evidence by row, for the score's own kind of suspect.
        reasons: Why a value is NaN, as in "it has too few steps". It is one text for all, or an object for each row.
        pooled: What is found of the data as a whole. Each entry becomes one of `stats --json`.
    """

    values: Array
    suspects: Mapping[int, Evidence] = field(default_factory=dict)
    reasons: str | Array = "the data cannot tell"
    pooled: Mapping[str, Any] = field(default_factory=dict)


class Suspect(NamedTuple):
    """A kind of suspect."""

    name: str
    label: str
    may_be_trait: bool = False  # It is no fault where every episode has it.


@dataclass(frozen=True)
class Score:
    """A number for each episode.

    Attributes:
        unit: As in "seconds" or "share of rows".
        meaning: One sentence.
        needs: An episode is measured if it has a field of each of these roles. A tuple is a choice among roles.
        measure: Scores that have the same function share its result, and must have the same `needs` and `also_reads`.
        worst: Which values are listed as the worst: the `high`, the `low`, or those `far` from 0.
        also_reads: Roles that are used where they are there. No field of any other role need be read.
        infinite_if: An episode that has no value for this reason is above all others where episodes are picked.
    """

    name: str
    unit: str
    meaning: str
    needs: tuple[str | tuple[str, ...], ...]
    measure: Callable[[Seen], Table]
    judge: Callable[[Summaries], Verdict]
    suspect: Suspect | None = None
    worst: str = "high"
    also_reads: tuple[str, ...] = ()
    infinite_if: str = ""

    @property
    def choices(self) -> list[tuple[str, ...]]:
        return [(need,) if isinstance(need, str) else need for need in self.needs]

    @property
    def roles(self) -> set[str]:
        return {role for choice in self.choices for role in choice} | set(self.also_reads)


def unmeasured(block: Block, reason: str) -> Table:
    """What `measure` gives where it applies to none of the block's episodes."""
    return {REASON: np.full(len(block), reason, object)}
