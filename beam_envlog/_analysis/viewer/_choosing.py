"""Which episodes the page shows: all of few, or of many the suspects, the extremes and a sample."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from beam_envlog._analysis.statistics._register import KINDS, Register
from beam_envlog._model._block import Block
from beam_envlog._passes import _preview
from beam_envlog._passes._job_input import JobInput
from beam_envlog._passes._loop import uncounted

ALL_UP_TO = 1000
_MOST_SUSPECTS, _EXTREMES, _SAMPLE = 600, 10, 100


def chosen(register: Register) -> dict[tuple[int, int], list[str]]:
    """By origin and first step, what each is suspected of."""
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
    return {
        (int(table["origin"][row]), int(table["first_step"][row])): [kind for kind in KINDS if table[kind][row]]
        for row in rows
    }


def read(job_input: JobInput, wanted: dict[tuple[int, int], list[str]]) -> Iterator[tuple[Block, list[str]]]:
    """Each as a block of one, as the recipe leaves it. They have all passed its filters."""
    steps = [step for step in job_input.steps if not step.only_filters]
    episodes = job_input.episodes.only(np.array([origin for origin, _ in wanted], np.int64))
    for item in episodes.read(replace(job_input.options, checks_pictures=False)):
        results: list[Block] = []
        with _preview.quietly():
            results = uncounted(steps, [item]) if isinstance(item, Block) else []
        for block in results:
            for slot, key in enumerate(zip(block.values("origin"), block.values("first_step"))):
                if key in wanted:
                    yield block.load().take([slot]), wanted[key]
