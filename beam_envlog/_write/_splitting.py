"""Draws each episode's split: by its key, by its id, or by the value of an expression."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._model import _episode_keys
from beam_envlog._model._block import Block
from beam_envlog._model._identity import drawing_names, fractions_of
from beam_envlog._model._json_text import plain
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import bare_block
from beam_envlog.operations._expressions._expression import parse
from beam_envlog.operations._operation import Edit, Uses

# These two hold through any operation, so they are drawn by as episodes are staged.
BY_KEY, BY_ID = "key", "id"


def drawn(shares: Mapping[str, float], by: str, block: Block) -> list[str]:
    names = sorted(shares)  # The order in which splits are written down must change nothing.
    limits = np.cumsum([shares[name] for name in names])[:-1]
    lots = _episode_keys.keys_of(block) if by == BY_KEY else drawing_names(block) if by == BY_ID else _texts(by, block)
    return [names[place] for place in limits.searchsorted(fractions_of(lots, "split"), "right").tolist()]


@dataclass(frozen=True)
class DrawSplits(Edit):
    """It comes before the writer's own operations, so that the expression sees the same fields for every format."""

    is_implied = True
    shares: Mapping[str, float]
    by: str

    def __post_init__(self) -> None:
        expression = parse(self.by)
        if expression.scores:
            expression.fail("Splits cannot be drawn by a score. Make it metadata with `SetField`, and name that.")
        expression.by_episode(bare_block())
        if not expression.names and not expression.facts and not expression.uses_all_steps:
            expression.fail("It is the same for every episode, so all would get one split. Leave out its inner quotes.")

    @property
    def description(self) -> str:
        return f"split by {self.by}"

    @property
    def uses(self) -> Uses:
        return Uses.of(self.by)

    @property
    def spans_rows(self) -> bool:
        return parse(self.by).sees_whole_episode

    def apply(self, block: Block) -> Iterator[Block]:
        yield block.replace(split=drawn(self.shares, self.by, block))


def _texts(expression: str, block: Block) -> list[str]:
    texts = []
    for slot, value in enumerate(parse(expression).by_episode(block, as_texts=True)):
        if not (text := _text(plain(value))):
            raise UsageError(
                f"{block.episode_name(slot)} has no value for `split_by={expression!r}`, so it cannot be given a "
                "split. "
                "Check the name, give the episode a value with `LabelEpisodes`, or leave it out with `FilterEpisodes`."
            )
        texts.append(text)
    return texts


def _text(value: Any) -> str:
    """One source may have 3 where another has 3.0 or "3". It is empty if the value, or a part of it, is missing."""
    if isinstance(value, list | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        parts = {name: _text(item) for name, item in items}
        return repr(parts) if parts and all(parts.values()) else ""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
