"""The scores that a block carries to the operation which names them."""

from collections.abc import Collection

import numpy as np

from beam_envlog._model._block import SCORES, Block
from beam_envlog._model._columns import Array

_IS_TRIAL = "is a trial"


def why(name: str) -> str:
    """The entry that has the reason why this score has no value."""
    return f"why no {name}"


def blank(names: Collection[str], count: int) -> Array:
    """A record for each episode, in which no score has a value."""
    entries = [(_IS_TRIAL, bool), *((name, float) for name in names), *((why(name), object) for name in names)]
    values = np.zeros(count, entries)
    for name in names:
        values[name], values[why(name)] = np.nan, None
    return values


def on_trial(block: Block, names: Collection[str]) -> Block:
    """With numbers that only show types and mistakes, for episodes that are tried before any has been judged."""
    return block.with_scores(np.ones(len(block), blank(names, 0).dtype))


def is_trial(block: Block) -> bool:
    return bool(block.fact(SCORES)[_IS_TRIAL].any())


def reasons(block: Block, name: str) -> Array:
    """Why each episode lacks this score, or None."""
    scores = block.fact(SCORES)
    return np.where(np.isnan(scores[name]), scores[why(name)], np.array(None))


def listed(values: Array) -> list[float | None]:
    return list(np.where(np.isnan(values), np.array(None), values).tolist())
