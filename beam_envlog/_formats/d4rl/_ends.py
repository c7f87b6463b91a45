"""Finds where the episodes of a D4RL file end, and refuses a file whose flags leave that open."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._shared import _hdf5
from beam_envlog._model import _facts
from beam_envlog._model._columns import Array
from beam_envlog.errors import UsageError, _MalformedError

_RUN_BYTES = 16 << 20  # About this much of a dataset is read at a time.
_MARK_BYTES = 16  # This much of the plan goes to each row that ends an episode.
_NO_ROWS = np.zeros(0, np.int64)


class Table(NamedTuple):
    name: str
    num_rows: int
    terminals: Any
    timeouts: Any  # It is None in a file without them.
    twins: Sequence[tuple[Any, Any]]  # Each is a dataset of observations, and that of the next ones.
    spend: _hdf5.Spend


class Ends(NamedTuple):
    bounds: Array
    endings: Array
    kept_flags: tuple[str, ...]  # These are set in rows that end no episode, and so stay as fields.
    remark: str


def find(table: Table, rule: str | int | None) -> Ends:
    """Rows after the last end are an unfinished episode. `rule` is the user's `episode_ends`."""
    terminal, timeout, remark = _marked_rows(table, table.terminals), _marked_rows(table, table.timeouts), ""
    if rule is None:
        flagged, remark = _settled_ends(table, terminal, timeout)
    else:
        flagged = _ruled_ends(table, terminal, timeout, str(rule))
    last_rows = np.union1d(flagged, [table.num_rows - 1] if table.num_rows else []).astype(np.int64)
    endings = _facts.endings_of(np.isin(last_rows, terminal), np.isin(last_rows, np.union1d(flagged, timeout)))
    marks = {"terminals": terminal, "timeouts": timeout}
    kept = tuple(flag for flag, rows in marks.items() if not np.isin(rows, last_rows).all())
    # The fields that were asked for do not depend on whether this file happens to need them.
    kept = ("terminals",) if rule == "timeouts" else kept
    return Ends(np.concatenate([[0], last_rows + 1]), endings, kept, remark)


def _ruled_ends(table: Table, terminal: Array, timeout: Array, rule: str) -> Array:
    word, _, limit = ("", "", rule) if rule.isdigit() else rule.partition(":")
    if word == "timeouts" and table.timeouts is None:
        raise UsageError(
            f"{table.name}: it has no timeouts. Give the environment's limit of steps, as in `episode_ends=1000`."
        )
    ends = {
        "terminals": np.union1d(terminal, timeout),
        "timeouts": timeout,
        "runs": np.union1d(np.setdiff1d(terminal, terminal - 1), timeout),
        "every": _NO_ROWS,
    }
    flagged = ends[word or ("timeouts" if _marks_a_state(terminal, timeout) else "terminals")]
    return _with_limit(flagged, table.num_rows, int(limit)) if limit else flagged


def _settled_ends(table: Table, terminal: Array, timeout: Array) -> tuple[Array, str]:
    """The rows that end an episode, and a remark if those are not simply the ones with either flag."""
    flagged = np.union1d(terminal, timeout)
    is_held = _marks_a_state(terminal, timeout)
    if not is_held and (len(timeout) or len(flagged) == table.num_rows):
        return flagged, ""
    if is_held and _timeouts_alone_end(terminal, timeout, table.num_rows):
        return (
            timeout,
            "terminals stays set while the goal is held, so episodes end at timeouts. It is kept as a field.",
        )
    resets = _resets(table)
    # Next observations that were made by shifting the others show no resets, and noisy ones show one in every row.
    is_news = table.timeouts is None or is_held or not np.isin(resets, flagged).all()
    if len(resets) and is_news and np.isin(timeout[timeout < table.num_rows - 1], resets).all():
        unflagged = len(np.setdiff1d(resets, flagged))
        if 2 * unflagged <= table.num_rows - len(flagged):
            ends = np.union1d(resets, flagged[flagged == table.num_rows - 1] if is_held else flagged)
            return ends, "Episodes end where next_observations is not the observation of the next row."
    if not is_held and table.timeouts is not None:
        return flagged, ""
    if not is_held:
        raise UsageError(
            f"{table.name}: it has no timeouts, so nothing shows where an episode ran out of time. Give the "
            "environment's limit of steps, which in most of D4RL is `episode_ends=1000`. If it has no limit, use "
            "`episode_ends='terminals'`."
        )
    at_timeouts = "`episode_ends='timeouts'`, or else " if len(timeout) else ""
    raise UsageError(
        f"{table.name}: terminals stays set for rows on end, as in AntMaze while the goal is held, and nothing shows "
        f"which of those rows end an episode. If none does, use {at_timeouts}the environment's limit of steps, as in "
        "`episode_ends=1000`. If the last of each run does, use `episode_ends='runs'`. If each does, use "
        "`episode_ends='terminals'`."
    )


def _held_rows(terminal: Array, timeout: Array) -> Array:
    """The terminal rows that another one follows, with no timeout between them."""
    return np.setdiff1d(terminal[:-1][np.diff(terminal) == 1], timeout, assume_unique=True)


def _marks_a_state(terminal: Array, timeout: Array) -> bool:
    """In AntMaze, terminals only says that the ant is at its goal. Elsewhere, a few episodes may have one step."""
    held = _held_rows(terminal, timeout)
    # No episode of one step runs out of time, so a run that reaches a timeout is no run of episodes.
    return bool((len(held) > 1 and 2 * len(held) > len(terminal)) or np.isin(held + 1, timeout).any())


def _timeouts_alone_end(terminal: Array, timeout: Array, count: int) -> bool:
    """Whether the goal is always held until a timeout, or timeouts keep a pace that no terminal restarts."""
    run_ends = np.setdiff1d(terminal, _held_rows(terminal, timeout), assume_unique=True)
    if np.isin(run_ends, timeout).any() and np.isin(run_ends, np.append(timeout, count - 1)).all():
        return True
    lengths = np.diff(timeout[timeout < count - 1] if len(timeout) > 2 else timeout, prepend=-1)
    return len(lengths) > 1 and bool((lengths == lengths[0]).all()) and count - 1 - timeout[-1] <= lengths[0]


def _rows_where(table: Table, count: int, row_bytes: int, test: Callable[[slice], Array]) -> Array:
    step, found = max(1, _RUN_BYTES // max(row_bytes, 8)), [_NO_ROWS]
    for start in range(0, count, step):
        found.append(start + np.flatnonzero(test(slice(start, min(count, start + step)))))
        table.spend(_MARK_BYTES * len(found[-1]))
    return np.concatenate(found)


def _marked_rows(table: Table, flag: Any) -> Array:
    if flag is None:
        return _NO_ROWS
    if math.prod(flag.shape[1:]) != 1:
        raise _MalformedError("terminals or timeouts has several values for each row")
    return _rows_where(table, table.num_rows, _hdf5.row_bytes(flag), lambda rows: _hdf5.read(flag, rows))


def _resets(table: Table) -> Array:
    """The rows whose next observation is not that of the next row."""

    def differs(rows: slice) -> Array:
        found = np.zeros(rows.stop - rows.start, bool)
        for seen, following in table.twins:
            before, after = _hdf5.read(following, rows), _hdf5.read(seen, slice(rows.start + 1, rows.stop + 1))
            found |= ((before != after) & ((before == before) | (after == after))).reshape(len(found), -1).any(axis=1)
        return found

    if not table.twins:
        return _NO_ROWS
    return _rows_where(table, table.num_rows - 1, max(_hdf5.row_bytes(seen) for seen, _ in table.twins), differs)


def _with_limit(flagged: Array, count: int, limit: int) -> Array:
    """Adds the rows on which an episode has run for `limit` steps."""
    starts, stops = np.concatenate([[0], flagged + 1]), np.concatenate([flagged + 1, [count]])
    long = np.flatnonzero(stops - starts >= limit)
    return np.unique(np.concatenate([flagged, *(np.arange(starts[n] + limit - 1, stops[n], limit) for n in long)]))
