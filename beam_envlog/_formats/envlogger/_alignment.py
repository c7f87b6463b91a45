"""Lays out logged steps as rows: in RLDS's alignment, or as they were stored."""

import warnings
from typing import Any

import numpy as np

from beam_envlog._formats._reader import DroppedStepsError
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats.envlogger._index import FIRST, LAST, UNKNOWN, collect_step_types
from beam_envlog._formats.envlogger._nesting import LoggedField, nest_columns
from beam_envlog._model import _columns, _facts, _rows, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import ACTION_FIELDS
from beam_envlog._model._tree import Path, Tree
from beam_envlog.errors import DataWarning, _MalformedError

PLACES = {"observation": (0, 3), "action": (1,), "reward": (0, 1), "discount": (0, 2), "custom_data": (2,)}


def is_needed(options: ReadOptions, path: Path) -> bool:
    """Whether the decoder must keep this place of a step. Totals and endings always need reward and discount."""
    for name in ("observation", "action", "custom_data"):
        if path[: len(PLACES[name])] == PLACES[name]:
            return options.enters((name, *path[len(PLACES[name]) :]))
    return True


def align(
    columns: list[tuple[Any, ...]],
    bounds: Array,
    options: ReadOptions,
    filler: dict[str, Tree],
    log: str | None,
    starts_episodes: bool,
) -> tuple[Tree | list[Tree], dict[str, Any]]:
    """The columns of a block, and its facts. `filler` has the final row for episodes of one step.

    With `log`, steps that the alignment would misplace are refused. The later pieces of an episode start none.
    """
    types = collect_step_types(columns, int(bounds[-1]))
    if (types == UNKNOWN).any():
        raise _MalformedError("holds records that are not steps")
    nested = nest_columns(columns, bounds)
    fields = {name: nested.get(place) or LoggedField(bounds) for name, place in PLACES.items()}
    episodes, last_rows = range(len(bounds) - 1), bounds[1:] - 1

    ended = types[last_rows] == LAST
    terminal = ended & _is_zero(fields["discount"], last_rows)
    rewards = fields["reward"].without_first_rows()
    if rewards.is_regular():
        totals = _facts.sum_by_episode(_facts.row_rewards(rewards.block_columns()), rewards.bounds)
    else:
        earned = (_facts.row_rewards(rewards.episode_columns(episode)) for episode in episodes)
        totals = np.array([0.0 if own is None else _facts.sum_by_episode(own, [0, len(own)])[0] for own in earned])

    shifts = options.alignment == "rlds"
    if shifts:
        if log:
            _check_neighbours(log, fields, types, bounds, starts_episodes)
        fields |= {name: fields[name].without_first_rows() for name in ("action", "discount")} | {"reward": rewards}
        flags = _rows.new_flags(bounds, terminal)
    else:
        flags = {"step_type": types}
    fields = {name: field for name, field in fields.items() if options.enters((name,))}

    shared: dict[str, Tree] = dict(flags)
    single_steps = (np.diff(bounds) == 1).any()
    for name, field in fields.items():
        if not (shifts and name in ACTION_FIELDS) and (
            field.is_shareable() if len(episodes) > 1 else field.is_regular()
        ):
            shared[name] = field.block_columns()
        elif field.is_regular() and not single_steps:
            shared[name] = _tree.map_leaves(lambda column: _spread(column, flags["is_last"]), field.block_columns())
    names = sorted([*fields, *flags], key=_tree.key_order)
    shared = _finish({name: shared[name] for name in names if name in shared}, options)
    edges: list[int] = bounds.tolist()

    def own_columns(episode: int) -> Tree:
        rows = slice(edges[episode], edges[episode + 1])
        own = {name: fields[name].episode_columns(episode) for name in names if name not in shared}
        for name in own.keys() & ACTION_FIELDS if shifts else ():
            own[name] = (
                _tree.map_leaves(_columns.extended, own[name]) if rows.stop - rows.start > 1 else filler.get(name)
            )
        own = _finish(own, options) | _tree.map_leaves(lambda column: _own_rows(column, rows), shared)
        return {name: own[name] for name in names}

    facts = {"total_reward": totals, "ending": _facts.endings_of(terminal, ended), "has_filler": shifts}
    if len(shared) == len(names):
        return shared, facts
    return own_columns(0) if len(episodes) == 1 else [own_columns(episode) for episode in episodes], facts


def _check_neighbours(
    log: str, fields: dict[str, LoggedField], types: Array, bounds: Array, starts_episodes: bool
) -> None:
    def acts_at(rows: Array) -> bool:
        return any(_holds_data(fields[name], rows) for name in ("action", "reward"))

    is_glued = np.count_nonzero(types == LAST) > np.count_nonzero(types[bounds[1:] - 1] == LAST)
    acts_at_start = starts_episodes and acts_at(starts := bounds[:-1])
    if is_glued or (acts_at_start and acts_at(starts[types[starts] != FIRST])):
        raise DroppedStepsError(
            f"{log}: an episode has a LAST step inside it, or lacks its FIRST step, as when a step scheduler drops "
            "steps. RLDS's alignment would pair observations with the wrong actions. Use `alignment='logged'`."
        )
    if acts_at_start:
        warnings.warn(
            f"{log}: a FIRST step has an action or a reward, which follows no observation and so has no row. "
            "`alignment='logged'` keeps it.",
            DataWarning,
            stacklevel=3,
        )


def _own_rows(column: Array, rows: slice) -> Tree:
    return _columns.as_columns(column[rows]) if column.dtype == object else column[rows]


def _finish(columns: Tree, options: ReadOptions) -> Tree:
    if options.fields is None:
        return _tree.map_leaves(_columns.frozen, columns)
    return _tree.map_paths(lambda path, column: _columns.frozen(column) if options.enters(path) else None, columns)


def _spread(column: Array, is_last: Array) -> Array:
    """The column with a row of filler at the end of each episode."""
    spread = np.empty((len(is_last), *column.shape[1:]), column.dtype)
    if column.ndim > 1 and column.dtype != object and column.size and column.flags.c_contiguous:
        rows = np.dtype((np.void, column[0].nbytes))  # NumPy moves whole rows far sooner than their numbers.
        spread[is_last] = 0
        spread.reshape(len(spread), -1).view(rows)[:, 0][~is_last] = column.reshape(len(column), -1).view(rows)[:, 0]
        return spread
    spread[is_last] = _columns.zero_like(column.flat[0])
    spread[~is_last] = column
    return spread


def _values_at(field: LoggedField, rows: Array) -> list[tuple[Array, Array]]:
    """For each of the field's forms, which of `rows` it has, and its values there."""
    found = []
    for form in field.all_forms():
        # Given another dtype, NumPy would convert all of the form's rows.
        places = np.minimum(form.rows.searchsorted(rows.astype(form.rows.dtype)), len(form.rows) - 1)
        present = form.rows[places] == rows
        if present.any():
            found.append((present, form.values[places[present]]))
    return found


def _is_zero(field: LoggedField, rows: Array) -> Array:
    seen, nonzero = np.zeros(len(rows), bool), np.zeros(len(rows), bool)
    for present, values in _values_at(field, rows):
        seen |= present
        nonzero[present] |= ~_columns.is_zero(values)
    return seen & ~nonzero


def _holds_data(field: LoggedField, rows: Array) -> bool:
    """Some writers put zero or NaN where there is nothing."""
    return any(
        values.dtype == object or ((values != 0) & (values == values)).any() for _, values in _values_at(field, rows)
    )
