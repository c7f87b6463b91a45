"""Looks at one range of episodes, in a worker process, for the served table and its suspects."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._analysis.viewer import _choosing, _episodes
from beam_envlog._analysis.viewer._choosing import Key
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import Damaged, ReadOptions
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import WHOLE
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._tally import Tally
from beam_envlog.errors import DataWarning
from beam_envlog.operations._step import Step


class Rows(NamedTuple):
    """Some rows of the table."""

    keys: list[Key]
    entries: list[tuple[Any, ...]]  # Each has the fields of the `Entry` for the source episode behind the row.
    columns: dict[str, list[Any]]


class Scanned(NamedTuple):
    rows: list[Rows]
    accumulator: Accumulator
    problems: list[str]


def entries_of(block: Block) -> list[tuple[Any, ...]]:
    """Of episodes as they were read. One that is read in pieces has no `num_steps`."""
    lengths = block.values("num_steps") if (block.fact("first_step") == WHOLE).all() else [None] * len(block)
    return list(zip(block.values("id"), block.values("source"), lengths))


def listed(block: Block) -> Rows:
    """It decodes nothing."""
    return Rows(_choosing.keys_of(block), entries_of(block), _episodes.listed_columns(block))


def scan(episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step]) -> Scanned:
    scanned, reading = Scanned([], Accumulator(), []), Pass(episodes, options, steps, Tally())
    with warnings.catch_warnings(record=True, action="always") as notes:
        for item in reading.items():
            entries = dict(zip(item.values("origin"), entries_of(item))) if isinstance(item, Block) else {}
            if isinstance(item, Damaged):
                scanned.problems.append(f"{item.episode_id} is damaged: {item.cause}")
            for block in reading.results(item):
                scanned.accumulator.add(block)
                for group in block.groups():
                    own = [entries[origin] for origin in group.values("origin")]
                    scanned.rows.append(Rows(_choosing.keys_of(group), own, _episodes.table_columns(group)))
    scanned.problems.extend({str(note.message) for note in notes if issubclass(note.category, DataWarning)})
    return scanned


def ranking_keys(episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step], step: Step) -> list[Array]:
    """For a step that compares episodes, and that follows the `steps`."""
    return list(map(step.keys, Pass(episodes.listed_under(step.only), options, steps, Tally()).blocks()))
