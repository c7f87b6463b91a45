"""Picks episodes by comparing them: a first pass gathers keys, and a second keeps the chosen."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import episodes_of
from beam_envlog._model._identity import hash_names, step_digests
from beam_envlog._model._json_text import to_json_text
from beam_envlog._system._flags import EXPRESSION, SWITCH, Flag, Kind
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import bare_block
from beam_envlog.operations._expressions._expression import parse
from beam_envlog.operations._operation import (
    Condition,
    Filter,
    Operation,
    Survey,
    Uses,
    describe,
)
from beam_envlog.operations._picking._filtering import PickEpisodes
from beam_envlog.operations._registry import PICKING, OperationFlag, register
from beam_envlog.operations._scores import _scoring
from beam_envlog.operations._scores._nearest import NEAREST, OWN_REASONS
from beam_envlog.operations._scores._score import Seen

_KEY = np.dtype([("episode", "u8"), ("index", "i8"), ("first_step", "i8"), ("group", "V16"), ("score", "f8")])


class Ranking(Survey, Filter):
    """Until it is fitted, it keeps everything."""

    @property
    def spans_rows(self) -> bool:
        return True

    def look(self, block: Block) -> Any:
        keys = np.zeros(len(block), _KEY)
        keys["episode"], keys["index"] = PickEpisodes.marks_of(block), block.fact("index")
        keys["first_step"] = block.fact("first_step")
        keys["group"], keys["score"] = self._groups(block), self._scores(block)
        return keys

    def fitted(self, findings: Iterable[Array]) -> Operation:
        keys = np.concatenate([np.zeros(0, _KEY), *findings])
        groups = np.unique(keys["group"], return_inverse=True)[1]
        order = np.lexsort((keys["episode"], keys["first_step"], keys["index"], -keys["score"], groups))
        sizes = np.bincount(groups)
        ranks = np.arange(len(keys)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        kept = ranks < np.repeat(np.array([self._quota(size) for size in sizes.tolist()], np.int64), sizes)
        self._check(keys["score"], kept)
        chosen = keys["episode"][order][kept]
        if np.isin(keys["episode"][order][~kept], chosen).any():
            raise UsageError("Two episodes have the same index and id, so one cannot be picked. Give each its own.")
        return PickEpisodes(chosen, self.description)

    def keeps(self, block: Block) -> Array:
        return np.ones(len(self.look(block)), bool)

    def _check(self, scores: Array, kept: Array) -> None:
        """Raises if the scores cannot say which episodes to keep."""

    def _groups(self, block: Block) -> Any:
        raise NotImplementedError

    def _scores(self, block: Block) -> Any:
        return 0

    def _quota(self, size: int) -> int:
        return 1


@register(
    OperationFlag(
        Flag("--dedupe", SWITCH, "Of episodes whose steps are equal, keep the first."),
        (PICKING, 50),
        [Flag("--near", SWITCH, "With --dedupe, also drop copies that were rounded, trimmed or resampled.")],
    )
)
@dataclass(frozen=True)
class DedupeEpisodes(Ranking):
    """Of episodes whose steps are equal, keeps the one with the lowest index. It reads its input twice.

    With `near`, it also drops an episode whose state and action repeat those of another, although it was rounded,
    trimmed or resampled. Of an episode and a part of it, the whole stays.

        DedupeEpisodes(near=True)
    """

    near: bool = False

    @property
    def description(self) -> str:
        return "dedupe near" if self.near else "dedupe"

    def _arguments(self) -> dict[str, Any]:
        return {"near": True} if self.near else {}  # The entry then equals that in a manifest of an earlier release.

    def look(self, block: Block) -> Any:
        if not self.near:
            return super().look(block)
        keys_of = super().look
        return _scoring.joined(
            [_scoring.measured([NEAREST], Seen(run)) | {"key": keys_of(run)} for run in block.runs()]
        )

    def keeps(self, block: Block) -> Array:
        return np.ones(len(block), bool)

    def fitted(self, findings: Iterable[Any]) -> Operation:
        if not self.near:
            return super().fitted(findings)
        if not (tables := list(findings)):
            return super().fitted([])
        table = _scoring.joined(tables)
        order = np.lexsort([table["key"][name] for name in ("episode", "first_step", "index")])
        table = {name: column[order] for name, column in table.items()}
        scored, keys = _scoring.judged([NEAREST], table)[NEAREST.name], table["key"]
        if np.isnan(scored.values).all() and set(scored.reasons).isdisjoint(OWN_REASONS):
            raise UsageError(
                f"{self.title}: no episode can be compared by its joints. As for {table['id'][0]}, "
                f"{scored.reasons[0]}. "
                "Name the state with `SetRoles`, or leave out `DedupeEpisodes.near`."
            )
        # Only the best of a group is kept, so the copies join that of an episode which stays, and rank below it.
        _, firsts, groups = np.unique(keys["group"], return_index=True, return_inverse=True)
        is_copy = np.isin(firsts[groups], list(scored.suspects))
        keys["group"][is_copy], keys["score"][is_copy] = keys["group"][is_copy.argmin()], -1
        return super().fitted([keys])

    def _groups(self, block: Block) -> Any:
        return np.frombuffer(b"".join(step_digests(block)), "V16")


@register(
    OperationFlag(
        Flag("--top", Kind("N|P%"), "Keep this many of the best episodes, or this share.", "amount"),
        (PICKING, 60),
        [
            Flag("--by", EXPRESSION, "What --top ranks by. By default total_reward."),
            Flag("--per", EXPRESSION, "Apply --top to each group that has one value of this."),
        ],
    )
)
@dataclass(frozen=True)
class TopEpisodes(Ranking):
    """Keeps the best `amount`, such as 50 or "10%", by an expression or a function, in each group of `per`.

    A share rounds up, and ties go to the lower index. It reads its input twice.

        TopEpisodes("10%", by="total_reward")
    """

    amount: int | str
    by: Condition = "total_reward"
    per: Condition | None = None

    def __post_init__(self) -> None:
        self._quota(1)
        for text in self.uses.expressions:
            parse(text).by_episode(bare_block())

    @property
    def description(self) -> str:
        return f"top {self.amount} by {describe(self.by)}{f' per {describe(self.per)}' if self.per else ''}"

    @property
    def uses(self) -> Uses:
        return Uses.of(self.by, self.per)

    def _quota(self, size: int) -> int:
        match = re.fullmatch(r"\s*(?:(\d+)|(\d+\.?\d*|\.\d+)\s*%)\s*", str(self.amount))
        if match and match[1] and int(match[1]) > 0:
            return min(size, int(match[1]))
        if match and match[2] and 0 < Fraction(match[2]) <= 100:
            return math.ceil(Fraction(match[2]) * size / 100)
        raise UsageError(f"The top is a number of episodes such as 50, or a share such as 10%, not {self.amount}.")

    def _check(self, scores: Array, kept: Array) -> None:
        if len(np.unique(scores)) == 1 and not kept.all():
            have = "no value" if np.isnan(scores[0]) else f"the value {scores[0]:g}"
            raise UsageError(
                f"{self.title}: all {len(scores):,} episodes have {have}, so none is better than another. Rank them by "
                "something else, or keep the first ones with `TopEpisodes.by='0 - index'`."
            )

    def _groups(self, block: Block) -> Any:
        if self.per is None:
            return bytes(16)
        names = [to_json_text(_canonical(value)) for value in _values(self.per, block)]
        return np.repeat(hash_names(list(names)), 2).view("V16")

    def _scores(self, block: Block) -> Any:
        values = _values(self.by, block)
        for value in values:
            if not isinstance(value, int | float | np.number | np.bool_ | None):
                raise UsageError(f"Episodes are ranked by one number each, but {describe(self.by)} gives {value!r}.")
        return np.array([np.nan if value is None else value for value in values], float)  # NaN sorts last


def _canonical(value: Any) -> Any:
    """An episode is typed by its own values, so 1 in one may be 1.0 in the next."""
    return int(value) if isinstance(value, float | np.floating) and float(value).is_integer() else value


def _values(condition: Condition, block: Block) -> list[Any]:
    if not isinstance(condition, str):
        return list(map(condition, episodes_of(block)))
    return parse(condition).by_episode(block)
