"""Keeps the motion that relative actions command, where rows are dropped or repeated."""

import math

import numpy as np

from beam_envlog._model import _groups, _roles, _rotations, _rows, _tree, _vectors
from beam_envlog._model._block import Block, spans
from beam_envlog._model._columns import Array
from beam_envlog._model._groups import DELTA, DimensionGroup, Groups
from beam_envlog._model._tree import Path
from beam_envlog.errors import UsageError

_CLOSE_CORRELATION = 0.8
_LEAST_ROWS, _MOST_ROWS, _MOST_DIMENSIONS = 16, 2000, 256
_MOST_PAIRS_WITHOUT_BLAS = 4096  # For so few, waiting for its threads takes far longer than the product.
_LAGS = (0, 1, 2)  # A real robot follows its commands this many rows late.


def deltas(block: Block, sum_fields: tuple[str, ...]) -> dict[Path, Groups]:
    """What adds up in each field that has groups. In one of `sum_fields`, so does all whose kind is not known."""
    found, summed = {}, _tree.chosen_paths(block.columns, sum_fields)
    for name, groups in block.legend.groups.items():
        if not (path := _tree.find(block.columns, name)) or name == "reward":
            continue
        own = [group for group in groups if group.kind == DELTA]
        if path in summed:
            own += _without_kind(block, path, keeps_grippers=name not in block.legend.difference_fields)
            if not own:
                raise UsageError(
                    f"{name} holds no changes, as it has {', '.join(map(str, _groups.named(groups)))}, so it must not "
                    "add up. Leave it out of `sum_fields=`, or correct that with `SetGroups`."
                )
        if own:
            found[path] = tuple(own)
    return found


def _without_kind(block: Block, path: Path, keeps_grippers: bool = False) -> list[DimensionGroup]:
    groups, width = (
        block.legend.note(_tree.name_of(path)).groups or (),
        math.prod(_tree.get(block.columns, path).shape[1:]),
    )
    rest = tuple(sorted(set(range(width)).difference(*(group.dimensions for group in groups))))
    unknown = [
        own for own in _groups.named(groups) if not (own.kind or (keeps_grippers and _roles.is_gripper(own.name)))
    ]
    return unknown + [DimensionGroup("rest", rest)] * bool(rest)


def folded(block: Block, path: Path, groups: Groups, rows: Array) -> Array:
    """The kept rows, each with the motion up to the next. What came before an episode's first has moved it there."""
    column = _vectors.numbers(path, _tree.get(block.columns, path), "for steps to be dropped")
    if column.ndim > 2:
        raise UsageError(f"{_tree.name_of(path)} is stacked, so its deltas cannot add up. Drop steps before stacking.")
    values, is_float = column.reshape(len(column), -1), column.dtype.kind == "f"
    counts = np.minimum(np.append(rows[1:], block.num_rows), block.by_row(block.bounds[1:])[rows]) - rows
    result = values[rows].astype(column.dtype if is_float else np.int64)
    for group in groups:
        own = values[:, group.dimensions]
        if group.rotation:
            try:
                result[:, group.dimensions] = _rotations.composed(own, group, rows, counts)
            except ValueError as error:
                raise _rotations.wrong_form(_tree.name_of(path), group, error) from None
        else:
            starts, wide = np.cumsum(counts) - counts, np.float64 if is_float else np.int64
            result[:, group.dimensions] = np.add.reduceat(own[spans(rows, counts)], starts, axis=0, dtype=wide)
    return result.reshape(-1, *column.shape[1:])


def at_rest(path: Path, column: Array, groups: Groups, rows: Array) -> Array:
    """The column with no motion in these rows."""
    values = _vectors.numbers(path, column, "for steps to be repeated").reshape(len(column), -1).copy()
    for group in groups:
        values[rows[:, np.newaxis], group.dimensions] = _rotations.identity(group.rotation) if group.rotation else 0
    return values.reshape(column.shape)


def refuse_lost_motion(block: Block, kept: Array, sum_fields: tuple[str, ...]) -> None:
    """Raises for an action that seems to be a change from row to row, and that nothing says how to fold."""
    if (kept | _rows.marks(block.filler_rows, block.num_rows)).all():
        return
    summed, roles = ("reward", *sum_fields), _roles.of(block)
    for name in block.legend.difference_fields:
        path = _tree.find(block.columns, name)
        is_vector = path and isinstance(_tree.get(block.columns, path), np.ndarray)
        if path and not _tree.is_within(name, summed) and (not is_vector or _without_kind(block, path)):
            raise UsageError(
                f"{name} was computed from changes between rows, so dropping rows would lose motion unless they add "
                "up. "
                "In a recipe, say what its dimensions now are with `SetGroups`, after the step that makes it. If all "
                "are "
                f"changes of position, `sum_fields={name!r}` adds them up."
            )
    states = [
        column for _, column in _vectors.called(block.columns, _roles.fields(roles, _roles.STATE)) if _is_floats(column)
    ]
    for path, column in _vectors.called(block.columns, _roles.fields(roles, _roles.ACTION)) if states else ():
        if _tree.is_within(name := _tree.name_of(path), summed) or not _is_floats(column):
            continue
        places = sorted(place for group in _without_kind(block, path, True) for place in group.dimensions)
        if found := _changes_of_state(block, column.reshape(len(column), -1)[:, places], states):
            span = f"{name}.move={places[found[0]]}:{places[found[-1]] + 1}"
            raise UsageError(
                f"{block.episode_name(0)}: the dimensions {', '.join(str(places[n]) for n in found)} of {name} follow "
                "the changes of the state, and nothing says whether they are deltas or velocities. Deltas add up over "
                f"dropped rows, and velocities keep their value. Say which, as in `SetGroups({span + ' delta'!r})` or "
                f"`SetGroups({span + ' velocity'!r})`, and name any rotation and gripper too."
            )


def held(block: Block, sum_fields: tuple[str, ...]) -> list[str]:
    """The actions of which some dimensions keep their value only because nothing says what they are."""
    actions = _vectors.called(block.columns, _roles.fields(_roles.of(block), _roles.ACTION))
    unknown = (
        _tree.name_of(path) for path, column in actions if _is_floats(column) and _without_kind(block, path, True)
    )
    return [name for name in unknown if not _tree.is_within(name, sum_fields)]


def _is_floats(column: Array) -> bool:
    return column.dtype.kind == "f" and column.ndim <= 2


def _changes_of_state(block: Block, actions: Array, states: list[Array]) -> list[int]:
    """The dimensions that are more like a change of the state than like the state, if they are enough to tell."""
    remaining = block.by_row(block.lengths) - block.positions
    rows = np.flatnonzero(remaining > 1)[:_MOST_ROWS]
    if not len(rows) or not actions.shape[1]:
        return []
    state = np.concatenate(
        [own[: rows[-1] + 2 + max(_LAGS)].reshape(-1, math.prod(own.shape[1:])) for own in states], 1
    )
    state, actions = state[:, :_MOST_DIMENSIONS].astype(np.float64), actions[rows, :_MOST_DIMENSIONS].astype(np.float64)
    with np.errstate(all="ignore"):
        changes, moves = state[rows + 1] - state[rows], np.abs(actions).max(axis=0) > 0
        alike, slack = changes[:, : actions.shape[1]], 1e-3 * np.abs(actions).max()
        if alike.shape == actions.shape and moves.any() and np.allclose(actions, alike, rtol=0, atol=slack):
            return list(np.flatnonzero(moves).tolist())
        if len(rows) < _LEAST_ROWS:
            return []
        later = [rows + np.minimum(lag, remaining[rows] - 2) for lag in _LAGS]
        as_change = np.max([_correlations(actions, state[own + 1] - state[own]) for own in later], axis=0)
        as_target = np.max([_correlations(actions, state[own + 1]) for own in later], axis=(0, 2))
    found = np.flatnonzero((as_change.max(axis=1) > _CLOSE_CORRELATION) & (as_change.max(axis=1) > as_target))
    # Two slow curves are often alike by chance, so one match among many dimensions shows nothing.
    varying, distinct = int((np.ptp(actions, axis=0) > 0).sum()), len(set(as_change[found].argmax(axis=1).tolist()))
    return list(found.tolist()) if len(found) and distinct >= max(min(2, varying), varying / 4) else []


def _correlations(a: Array, b: Array) -> Array:
    """Of each dimension of one with each of the other, without the sign. It is 0 where one is constant."""

    def standard(values: Array) -> Array:
        finite = np.nan_to_num(values, posinf=0, neginf=0)
        size, centred = np.linalg.norm(finite, axis=0), finite - finite.mean(axis=0)
        spread = np.linalg.norm(centred, axis=0)
        return np.asarray(np.where(spread > 1e-5 * size, centred / spread, 0))

    if a.shape[1] * b.shape[1] <= _MOST_PAIRS_WITHOUT_BLAS:
        return np.asarray(np.abs(np.einsum("ri,rj->ij", standard(a), standard(b))))
    return np.asarray(np.abs(standard(a).T @ standard(b)))
