"""Decides of each episode alone whether to keep it."""

import functools
import hashlib
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from beam_envlog._lists._id_files import ListRow, ids_and_entries, is_key, read_list
from beam_envlog._lists._locating import piece_of, whole_of
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import episodes_of
from beam_envlog._model._identity import drawing_names, hash_names, stable_fractions
from beam_envlog._system._files import PathLike
from beam_envlog._system._flags import EXPRESSION, Flag, number, path
from beam_envlog.errors import UsageError
from beam_envlog.operations import _counting
from beam_envlog.operations._common import bare_block, within_unit
from beam_envlog.operations._expressions._expression import parse
from beam_envlog.operations._operation import (
    Condition,
    Filter,
    Uses,
    describe,
    stored_value,
)
from beam_envlog.operations._picking._listed import ByListedIds
from beam_envlog.operations._registry import PICKING, OperationFlag, register
from beam_envlog.operations._scores import _values

SEED = Flag("--seed", number("S", int), "For --sample and --shuffle. By default 0.", default=0)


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
class FilterEpisodes(Filter):
    """Keeps the episodes for which an expression or a function is true.

    Steps are decoded only if the condition looks at them, at `total_reward` or at `ending`.

        FilterEpisodes("total_reward > 0")
    """

    condition: Condition

    def __post_init__(self) -> None:
        if isinstance(self.condition, str):
            self.keeps(bare_block())

    @property
    def spans_rows(self) -> bool:
        return isinstance(self.condition, str) and parse(self.condition).sees_whole_episode

    @property
    def description(self) -> str:
        return f"where {describe(self.condition)}"

    @property
    def uses(self) -> Uses:
        return Uses.of(self.condition)

    def keeps(self, block: Block) -> Array:
        if isinstance(self.condition, str):
            holds = (expression := parse(self.condition)).holds_for(block)
            if expression.scores and _values.is_trial(block):
                return np.ones_like(holds)
            for name in expression.scores:
                self._count_unscored(name, _values.reasons(block, name)[~holds])
            return holds
        return np.array([_as_bool(self.condition(episode)) for episode in episodes_of(block)])

    def _count_unscored(self, name: str, reasons: Array) -> None:
        if re.search(rf"\b{name}\W*(is|is not|==|!=)\s*None", describe(self.condition)):
            return  # The user has said what becomes of them.
        for reason, amount in Counter(filter(None, reasons)).items():
            what = f"Episodes that have no score.{name} ({reason}) and were dropped by {self.description}"
            _counting.count(amount, what, f'To keep them, add "or score.{name} is None".')


def _as_bool(result: Any) -> bool:
    if isinstance(result, np.ndarray) and result.size != 1:
        raise UsageError(f"A filter must give one boolean, not an array of shape {result.shape}. Use .any() or .all().")
    return bool(result)


@register(
    OperationFlag(
        Flag("--sample", number("FRACTION", float, 0, 1), "Keep a stable, random part.", "fraction"),
        (PICKING, 30),
        [SEED],
    )
)
@dataclass(frozen=True)
class SampleEpisodes(Filter):
    """Picks about `fraction` of all episodes by their ids. A larger fraction with the same seed keeps them all.

    SampleEpisodes(0.1)
    """

    fraction: float
    seed: int = 0

    def __post_init__(self) -> None:
        within_unit(fraction=self.fraction)

    @property
    def description(self) -> str:
        return f"sample {self.fraction} with seed {self.seed}"

    @property
    def uses(self) -> Uses:
        return Uses()

    def keeps(self, block: Block) -> Array:
        return stable_fractions(block, f"sample {self.seed}") < self.fraction


@register(
    OperationFlag(
        Flag("--ids", path("FILE"), "Keep these: an id or a key on each line, or a CSV with episode_id or key.", "ids"),
        (PICKING, 10),
    ),
    OperationFlag(
        Flag("--exclude-ids", path("FILE"), "Keep all but these. Repeatable.", "ids"),
        (PICKING, 20),
        fixed={"exclude": True},
        each=True,
    ),
)
class FilterByIds(ByListedIds, Filter):
    """Keeps the episodes with these ids or keys, or with `exclude` the others. A path is that of a file of them.

    FilterByIds(["run/3", "run/8"], exclude=True)
    """

    def __init__(self, ids: Iterable[str] | PathLike, exclude: bool = False) -> None:
        if isinstance(ids, str | os.PathLike):
            self.ids, self.entries = read_list(ids)
        else:
            keys = set(filter(is_key, given := frozenset(ids)))
            self.ids, self.entries = given - keys, frozenset(ListRow("", key=key.lower()) for key in keys)
        self.exclude = exclude

    @property
    def description(self) -> str:
        count = len(self.ids) + sum(entry != ListRow(entry.id) for entry in self.entries)
        return f"{'exclude' if self.exclude else 'keep'} {count:,} listed id{'' if count == 1 else 's'}"

    @functools.cached_property
    def listed(self) -> list[ListRow]:
        return [*map(ListRow, sorted(self.ids)), *sorted(self.entries, key=repr)]

    def _arguments(self) -> dict[str, Any]:
        def digested(lines: list[str], value: list[Any]) -> dict[str, Any]:
            digest = hashlib.sha256("\n".join(lines).encode(errors="surrogatepass")).hexdigest()
            return {"count": len(lines), "sha256": digest, "value": value}

        entries = sorted((entry.stored for entry in self.entries), key=repr)
        more = {"entries": digested(list(map(repr, entries)), entries)} if entries else {}
        return {"ids": digested(sorted(self.ids), sorted(self.ids)), "exclude": self.exclude, **more}

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Self:
        rows = stored_value(cls, arguments, "entries") if "entries" in arguments else ()
        ids, entries = frozenset(stored_value(cls, arguments, "ids")), frozenset(ListRow(*row) for row in rows)
        return cls._of(ids=ids, entries=entries, exclude=arguments["exclude"])

    def around_a_cut(self) -> tuple[Self, Self]:
        def of(rows: Iterable[ListRow]) -> Any:
            ids, entries = ids_and_entries(rows)
            return self.replace(ids=ids, entries=entries)

        pieces = [row for row in self.listed if piece_of(row.id)]
        wholes = [row for row in self.listed if not piece_of(row.id)]
        if self.exclude:
            return of(wholes), of(pieces)
        owners = (row._replace(id=whole_of(row.id), num_steps=None) for row in pieces)
        return of([*wholes, *owners]), self

    def effect(self, block: Block) -> list[Hashable]:
        """Whether each is dropped."""
        return list((~self.keeps(block)).tolist())

    def keeps(self, block: Block) -> Array:
        listed = np.zeros(len(block), bool)
        listed[[slot for slot, _, matches in self.candidates(block) if matches]] = True
        return np.asarray(listed != self.exclude)


@register()
class PickEpisodes(Filter):
    """Keeps episodes that were chosen earlier, by a ranking or by their positions."""

    def __init__(self, marks: Array, description: str) -> None:
        self.marks, self._description = np.sort(marks), description

    @staticmethod
    def marks_of(block: Block) -> Array:
        """A number for each episode, by which a later pass finds it again."""
        return hash_names(
            list(map(repr, zip(block.values("index"), block.ids, drawing_names(block), block.values("source"))))
        )

    @property
    def description(self) -> str:
        return self._description

    @property
    def uses(self) -> Uses:
        return Uses(metadata=True)  # It looks for any name that its ranking could not confirm.

    def _arguments(self) -> dict[str, Any]:
        return {"episodes": {"count": len(self.marks), "sha256": hashlib.sha256(self.marks.tobytes()).hexdigest()}}

    def keeps(self, block: Block) -> Array:
        own = self.marks_of(block)
        return np.asarray(self.marks.searchsorted(own, "right") > self.marks.searchsorted(own))
