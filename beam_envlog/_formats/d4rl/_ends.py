"""Finds where the episodes of a D4RL file end, and says where its flags mislead."""

from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._shared import _hdf5
from beam_envlog._model import _facts
from beam_envlog._model._columns import Array
from beam_envlog.errors import UsageError

_FLAG_ROWS = 1 << 22  # The flags are read this many rows at a time.


class Ends(NamedTuple):
    bounds: Array
    endings: Array
    keeps_terminals: bool  # Some rows are terminal and end no episode.
    warning: str | None


def _marked_rows(flag: Any, count: int) -> Array:
    starts = range(0, count if flag is not None else 0, _FLAG_ROWS)
    runs = (slice(start, min(count, start + _FLAG_ROWS)) for start in starts)
    marked = (run.start + np.flatnonzero(_hdf5.read(flag, run).reshape(run.stop - run.start)) for run in runs)
    return np.concatenate([np.zeros(0, np.int64), *marked])


def find(name: str, terminals: Any, timeouts: Any, count: int, rule: str | int | None) -> Ends:
    """Rows after the last flag are an unfinished episode. `rule` is the user's `episode_ends`."""
    terminal, timeout = _marked_rows(terminals, count), _marked_rows(timeouts, count)
    if rule == "timeouts" and timeouts is None:
        raise UsageError(
            f"{name}: it has no timeouts. Give the environment's limit of steps, as in `episode_ends=1000`."
        )
    # In AntMaze, terminals only says that the ant is at its goal, and the episode goes on.
    repeats = len(np.setdiff1d(terminal[:-1][np.diff(terminal) == 1], timeout, assume_unique=True))
    marks_a_state = repeats > 1 and 2 * repeats > len(terminal)
    keeps_terminals = rule == "timeouts" or (rule is not None and marks_a_state)
    flagged = timeout if keeps_terminals else np.union1d(terminal, timeout)
    if isinstance(rule, int):
        flagged = _with_limit(flagged, count, rule)
    last_rows = np.union1d(flagged, [count - 1] if count else []).astype(np.int64)
    endings = _facts.endings_of(np.isin(last_rows, terminal), np.isin(last_rows, flagged))
    warning = None
    if rule is None and marks_a_state:
        remedy = (
            "`episode_ends='timeouts'`" if len(timeout) else "`episode_ends=N`, with the environment's limit of steps,"
        )
        warning = (
            f"{name}: terminals stays set for rows on end, as in AntMaze while the goal is held, which makes "
            f"{repeats:,} episodes of one step. {remedy} gives the true episodes."
        )
    elif rule is None and timeouts is None:
        warning = (
            f"{name}: it has no timeouts, so an episode that ran out of time is joined to the next. To part them, give "
            "the environment's limit of steps, which in most of D4RL is `episode_ends=1000`."
        )
    return Ends(np.concatenate([[0], last_rows + 1]), endings, keeps_terminals, warning)


def _with_limit(flagged: Array, count: int, limit: int) -> Array:
    """Adds the rows on which an episode has run for `limit` steps."""
    starts, stops = np.concatenate([[0], flagged + 1]), np.concatenate([flagged + 1, [count]])
    long = np.flatnonzero(stops - starts >= limit)
    return np.unique(np.concatenate([flagged, *(np.arange(starts[n] + limit - 1, stops[n], limit) for n in long)]))
