"""The scores that a block carries to the operation which names them."""

from collections.abc import Iterable

import numpy as np

from beam_envlog._model._block import SCORES, Block
from beam_envlog._model._columns import Array

_IS_TRIAL = "is a trial"


def blank(names: Iterable[str], count: int) -> Array:
    """A record for each episode, in which no score has a value."""
    values = np.zeros(count, [(_IS_TRIAL, bool), *((name, float) for name in names)])
    for name in (values.dtype.names or ())[1:]:
        values[name] = np.nan
    return values


def on_trial(block: Block, names: Iterable[str]) -> Block:
    """With numbers that only show types and mistakes, for episodes that are tried before any has been judged."""
    return block.with_scores(np.ones(len(block), blank(names, 0).dtype))


def is_trial(block: Block) -> bool:
    return bool(block.fact(SCORES)[_IS_TRIAL].any())


def listed(values: Array) -> list[float | None]:
    return list(np.where(np.isnan(values), np.array(None), values).tolist())
