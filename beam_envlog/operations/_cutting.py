"""Cuts an episode where a condition holds."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._content import sum_rewards
from beam_envlog._model._episode import Episode, piece
from beam_envlog._model._tree import Path
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import columns_of, rebuilt
from beam_envlog.operations._expression import parse


def cut_episode(episode: Episode, condition: str | Callable[[Episode], Any], first_only: bool = False) -> list[Episode]:
    """Cuts after each row where `condition` holds: an expression over rows, or a function that gives a bool a row.

    In RLDS's alignment every piece is a whole episode. It ends with the observation that its last action led to, and
    the next piece starts with the same observation, so no transition is lost. `first_only` keeps the first piece alone.
    """
    marks = parse(condition).per_row(episode) if isinstance(condition, str) else np.asarray(condition(episode))
    if marks.shape != (episode.num_steps,) or marks.dtype != bool:
        raise UsageError(f"A cut needs one boolean for each step, not {marks.dtype} of shape {marks.shape}.")
    overlap = episode._provenance.rows == "rlds"
    cuts = (np.flatnonzero(marks[: max(0, episode.num_steps - 1 - overlap)]) + 1).tolist()
    if not cuts:
        return [episode]
    spans = list(itertools.pairwise([0, *cuts, episode.num_steps]))[: 1 if first_only else None]
    pieces = [piece(episode, start, stop + overlap) for start, stop in spans]
    if overlap:
        pieces = [_made_whole(part, stop < episode.num_steps) for part, (_, stop) in zip(pieces, spans)]
    return pieces


def _made_whole(part: Episode, needs_ending: bool) -> Episode:
    columns, rows = columns_of(part), np.arange(part.num_steps)
    flags = {"is_first": rows == 0}
    if needs_ending:
        flags |= {"is_last": rows == rows[-1], "is_terminal": rows < 0}

        def fill(path: Path, column: Array) -> Array:
            is_filled = _tree.is_within(_tree.name_of(path), part._provenance.filled)
            return _columns.padded(column[:-1]) if is_filled else column

        columns = _tree.map_paths(fill, columns)
    result = rebuilt(part, columns | {name: values for name, values in flags.items() if name in columns})
    if needs_ending:
        total = sum_rewards(_tree.map_leaves(lambda column: column[:-1], columns.get("reward")))
        result._content = result._loaded()._replace(total_reward=total, ending="truncated", padded=True)
    return result
