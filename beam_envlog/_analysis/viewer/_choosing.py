"""Which episodes the page shows: all of few, or of many the suspects, the extremes and a sample."""

import itertools
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from beam_envlog._analysis.statistics._register import KINDS, Explainer, Register
from beam_envlog._model._block import Block
from beam_envlog._passes._job_input import JobInput
from beam_envlog._passes._loop import uncounted

Key = tuple[int, int]  # This is an episode's origin and its first step.
ALL_UP_TO = 1000
_MOST_SUSPECTS, _EXTREMES, _SAMPLE = 600, 10, 100


def chosen(register: Register) -> dict[Key, list[dict[str, Any]]]:
    """The evidence against each."""
    table, _ = register.judged()
    rows: Sequence[int] = range(len(table["id"]))
    if len(rows) > ALL_UP_TO:
        by_kind = itertools.zip_longest(*(np.flatnonzero(table[kind])[:_MOST_SUSPECTS].tolist() for kind in KINDS))
        suspects = [row for turn in by_kind for row in turn if row is not None][:_MOST_SUSPECTS]
        orders = [
            np.argsort(sign * table[name], kind="stable") for name in ("num_steps", "total_reward") for sign in (1, -1)
        ]
        sample = np.linspace(0, len(rows) - 1, _SAMPLE).astype(int)
        rows = [*suspects, *np.concatenate([sample, *(order[:_EXTREMES] for order in orders)]).tolist()]
    explain = Explainer(table)
    return {(int(table["origin"][row]), int(table["first_step"][row])): explain.of_row(row) for row in rows}


def read(job_input: JobInput, wanted: Collection[Key], cached: bool = False) -> Iterator[tuple[Key, Block]]:
    """Each as a block of one, as the recipe leaves it. They have all passed its filters."""
    steps = [step for step in job_input.steps if not step.only_filters]
    episodes = job_input.episodes.only(np.array([origin for origin, _ in wanted], np.int64))
    for item in episodes.read(replace(job_input.options, checks_pictures=False), cached):
        with warnings.catch_warnings(action="ignore"):  # The pass over all episodes gives them.
            results = uncounted(steps, [item], episodes.listing_of(item)) if isinstance(item, Block) else []
        for block in results:
            for slot, key in enumerate(keys_of(block)):
                if key in wanted:
                    yield key, block.load().take([slot])


def keys_of(block: Block) -> list[Key]:
    return list(zip(block.values("origin"), block.values("first_step")))
