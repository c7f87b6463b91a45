"""Reads episodes for the page: all of them for its table and suspects, and the chosen ones for their content."""

import itertools
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._analysis.statistics._register import KINDS, Explainer, Register
from beam_envlog._analysis.viewer import _episodes
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import Damaged, ReadOptions
from beam_envlog._lists._id_files import ListRow
from beam_envlog._lists._locating import rows_of
from beam_envlog._model import _episode_keys
from beam_envlog._model._block import Block
from beam_envlog._passes._loop import uncounted
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import Tally
from beam_envlog.errors import DataWarning
from beam_envlog.operations._operation import Filter, Operation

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


def scores_of(register: Register) -> tuple[list[Key], dict[str, list[Any]]]:
    """The episodes, and the table's column for each score that any of them has."""
    table, _ = register.judged()
    columns = {f"score.{name}": own for name, own in register.score_columns().items() if own.count(None) < len(own)}
    return list(zip(table["origin"].tolist(), table["first_step"].tolist())), columns


def read(plan: Plan, wanted: Collection[Key], cached: bool = False) -> Iterator[tuple[Key, Block]]:
    """Each as a block of one, as the recipe leaves it. They have all passed its filters."""
    operations = [operation for operation in plan.operations if not isinstance(operation, Filter)]
    episodes = plan.episodes.only(np.array([origin for origin, _ in wanted], np.int64))
    for item in episodes.read(replace(plan.options, checks_pictures=False), cached):
        with warnings.catch_warnings(action="ignore"):  # The pass over all episodes gives them.
            results = uncounted(operations, [item], episodes.listing_of(item)) if isinstance(item, Block) else []
        for block in results:
            for slot, key in enumerate(keys_of(block)):
                if key in wanted:
                    yield key, block.load().take([slot])


def keys_of(block: Block) -> list[Key]:
    return list(zip(block.values("origin"), block.values("first_step")))


class Rows(NamedTuple):
    """Some rows of the table."""

    keys: list[Key]
    entries: list[ListRow]  # Each names the source episode behind the row.
    columns: dict[str, list[Any]]


class Scanned(NamedTuple):
    rows: list[Rows]
    accumulator: Accumulator
    problems: list[str]


def listed(block: Block) -> Rows:
    """It decodes nothing, so the entries have no keys yet."""
    return Rows(keys_of(block), rows_of(block), _episodes.listed_columns(block))


def scan(episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]) -> Scanned:
    scanned, reading = Scanned([], Accumulator(), []), Pass(episodes, options, operations, Tally())
    with warnings.catch_warnings(record=True, action="always") as notes:
        for item in reading.items():
            entries = dict(zip(item.values("origin"), rows_of(item))) if isinstance(item, Block) else {}
            if isinstance(item, Damaged):
                scanned.problems.append(f"{item.episode_id} is damaged: {item.cause}")
            for block in reading.results(item):
                scanned.accumulator.add(block)
                for group in block.groups():
                    own = [
                        entries[origin]._replace(key=key)
                        for origin, key in zip(group.values("origin"), _episode_keys.keys_of(group))
                    ]
                    scanned.rows.append(Rows(keys_of(group), own, _episodes.table_columns(group)))
    scanned.problems.extend({str(note.message) for note in notes if issubclass(note.category, DataWarning)})
    return scanned
