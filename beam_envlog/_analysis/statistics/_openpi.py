"""openpi's norm_stats.json: statistics of the state, and of the chunks of actions that its trainer cuts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _roles, _tree, _vectors
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog._model._groups import QUATERNIONS
from beam_envlog._model._legend import is_reordering
from beam_envlog._model._numbers import Numbers
from beam_envlog._normalizing import _pairing
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import require_rows

USUAL_HORIZON = 50
_EXACT_VALUES = 1 << 16  # Up to this many values in a dimension, its quantiles are exact.
_SENT_VALUES = 1 << 12


@dataclass(frozen=True)
class Chunking:
    """Each row starts a chunk of `horizon` actions. In the `relative` dimensions, that row's state is subtracted."""

    horizon: int = USUAL_HORIZON
    relative: tuple[int, ...] = ()


class _Vector(NamedTuple):
    """All fields of one role, side by side."""

    label: str
    names: tuple[str, ...]
    values: Array  # It has no filler rows.


class NormStatistics:
    def __init__(self, chunking: Chunking, only_train: bool = False) -> None:
        self._chunking, self._only_train = chunking, only_train
        self.left_out = 0  # This many episodes were of other splits.
        self._numbers: dict[str, Numbers] = {}
        self.episodes = self.rows = 0
        self.labels: set[tuple[str, str]] = set()  # Each says what was taken as the state and as the action.

    def add(self, block: Block) -> None:
        require_rows(block, "openpi's statistics", "rlds")
        is_kept = np.array(
            [not self._only_train or split in (None, "", DEFAULT_SPLIT) for split in block.values("split")]
        )
        self.left_out += int((~is_kept).sum())
        for run in (run for kept in block.filter(is_kept) for run in kept.runs()):
            is_real = np.ones(run.num_rows, bool)
            is_real[run.filler_rows] = False
            roles = _roles.of(run)
            of_state, of_action = (_vector(run, roles, role, is_real) for role in (_roles.STATE, _roles.ACTION))
            self._check_relative(of_state, of_action)
            self._check_counterparts(run)
            self.labels.add((of_state.label, of_action.label))
            state, actions = of_state.values, of_action.values
            self.episodes += len(run)
            if len(state):
                lengths = run.lengths - run.fact("has_filler")
                self._of("state", state.shape[1]).add(state)
                self._add_chunks(state, actions, np.repeat(np.cumsum(lengths) - 1, lengths))
                self.rows += len(state)

    def _check_relative(self, state: _Vector, action: _Vector) -> None:
        if not (relative := self._chunking.relative):
            return
        if max(relative) >= (width := min(state.values.shape[1], action.values.shape[1])):
            raise UsageError(
                f"--relative has the dimension {max(relative)}, and {state.label} and {action.label} have only "
                f"0:{width} in common. Name those alone."
            )
        of_state, of_action = state.names, action.names
        if of_state and of_action and is_reordering(of_state, of_action):
            for place in (place for place in relative if of_state[place] != of_action[place]):
                raise UsageError(
                    f"Dimension {place} is {of_action[place]} in {action.label} and {of_state[place]} in "
                    f"{state.label}, and openpi subtracts by position. Give both one order with `SetField`, here and "
                    "in the dataset."
                )

    def _check_counterparts(self, run: Block) -> None:
        """openpi subtracts by position, even the parts of a rotation, so that is what its statistics must be of."""
        if not self._chunking.relative:
            return
        actions, states = (_pairing.vectors_of(run, role) for role in (_roles.ACTION, _roles.STATE))
        of_action, of_state = ([(own.name, p) for own, p in _pairing.places_of(side)] for side in (actions, states))
        for pair in sorted(_pairing.pairs(actions, states, self._chunking.relative)):
            own = [of_action.index((pair.action, place)) for place in pair.dimensions]
            theirs = [of_state.index((pair.state, place)) for place in pair.state_dimensions]
            if pair.rotation != pair.state_rotation or pair.rotation in QUATERNIONS:
                raise UsageError(
                    f"The rotation at dimension {min(own)} is {pair.rotation} in {pair.action} and "
                    f"{pair.state_rotation} in {pair.state}, and openpi subtracts their numbers. Leave it out of "
                    "--relative, or bring both to one form with `rotation='6d'`, here and in the dataset."
                )
            if own != theirs:
                raise UsageError(
                    f"Dimension {own[0]} of the action goes with dimension {theirs[0]} of the state, and openpi "
                    "subtracts by position. Give both one order with `SetField`, here and in the dataset."
                )

    def _of(self, key: str, width: int) -> Numbers:
        numbers = self._numbers.setdefault(key, Numbers((width,), _EXACT_VALUES))
        if numbers.shape != (width,):
            raise UsageError(
                f"openpi's {key} has {numbers.shape[0]} dimensions in some episodes and {width} in others. Pad them to "
                "one width, as in --set 'action=pad(action, 32)'."
            )
        return numbers

    def _add_chunks(self, state: Array, actions: Array, last_rows: Array) -> None:
        """Past an episode's end, its last action repeats. The moments are exact, though no chunk is ever made."""
        horizon, rows, relative = self._chunking.horizon, np.arange(len(state)), list(self._chunking.relative)
        origins = np.zeros_like(actions)
        origins[:, relative] = state[:, relative]
        # Values near zero keep the differences of sums below accurate.
        centre = actions.mean(axis=0)
        shift = centre - origins.mean(axis=0)
        near, offsets = actions - centre, origins - origins.mean(axis=0)
        stops = np.minimum(rows + horizon, last_rows + 1)
        repeats = (rows + horizon - stops)[:, np.newaxis]

        def chunk_sums(values: Array) -> Array:
            running = np.concatenate([np.zeros((1, values.shape[1])), values.cumsum(axis=0)])
            return np.asarray(running[stops] - running[rows] + repeats * values[last_rows])

        sums, count = chunk_sums(near), len(rows) * horizon
        mean = (sums - horizon * offsets).sum(axis=0) / count
        squares = (chunk_sums(near**2) - 2 * offsets * sums + horizon * offsets**2).sum(axis=0) - count * mean**2
        numbers = self._of("actions", actions.shape[1])
        level, cells = self._sample(count)
        starts = cells // horizon
        values = (actions[np.minimum(starts + cells % horizon, last_rows[starts])] - origins[starts]).T
        numbers.sketch.add(np.ascontiguousarray(values), level)
        # The extremes only have to show whether a dimension varies.
        firsts, seconds = actions - origins, actions[np.minimum(rows + (horizon > 1), last_rows)] - origins
        low, high = np.minimum(firsts, seconds).min(axis=0), np.maximum(firsts, seconds).max(axis=0)
        numbers.absorb(np.full(len(mean), count), mean + shift, np.maximum(squares, 0), low, high)

    def _sample(self, count: int) -> tuple[int, Array]:
        """One of every `2**level` actions of the chunks, ever fewer as more have been seen."""
        level = ((self.rows * self._chunking.horizon + count - 1) // _EXACT_VALUES).bit_length()
        starts = np.arange(0, count, 1 << level)
        cells = starts + np.random.default_rng(self.rows).integers(1 << level, size=len(starts))
        return level, cells[cells < count]

    def __getstate__(self) -> dict[str, Any]:
        """One process gets those of all ranges at once, so each must be small."""
        for numbers in self._numbers.values():
            numbers.sketch = numbers.sketch.shrunk(_SENT_VALUES)
        return vars(self)

    def merge(self, other: "NormStatistics") -> None:
        for key, numbers in other._numbers.items():  # noqa: SLF001
            self._of(key, numbers.shape[0]).merged(numbers)
        self.episodes, self.rows = self.episodes + other.episodes, self.rows + other.rows
        self.left_out += other.left_out
        self.labels |= other.labels

    def as_json(self) -> dict[str, Any]:
        if not self.rows and self.left_out:
            raise UsageError(f"No episode of {DEFAULT_SPLIT} is left. To use another split, name it with `split=`.")
        if not self.rows:
            raise UsageError("No row with an action is left, so there are no statistics. Check the filters.")
        found = {}
        for key, numbers in self._numbers.items():
            moments, (q01, q99) = numbers.moments(), numbers.sketch.quantiles((0.01, 0.99))
            measures = {"mean": moments["mean"], "std": moments["std"], "q01": q01, "q99": q99}
            found[key] = {name: values.tolist() for name, values in measures.items()}
        return {"norm_stats": found}


def _vector(run: Block, roles: _roles.Roles, role: str, is_real: Array) -> _Vector:
    """Several fields are joined as LeRobot output joins them."""
    if not (leaves := _vectors.called(run.columns, _roles.fields(roles, role))):
        raise UsageError(
            f"openpi needs the {role}, and episode {run.ids[0]} has none. Say which fields it is with `SetRoles`, or "
            f"make one vector called {_roles.USUAL_FIELDS[role]} with `SetField`."
        )
    spans, names, width = [], list[str](), 0
    for path, column in leaves:
        name = _tree.name_of(path)
        if column.dtype == object or (column.ndim > 2 and len(leaves) == 1):
            raise UsageError(
                f"{name} is not one vector of numbers in each row of episode {run.ids[0]}. Use `SetField`."
            )
        if len(rows := np.flatnonzero(is_real & ~np.isfinite(column).reshape(len(column), -1).all(axis=1))):
            raise UsageError(
                f"{name} has a NaN or an infinity in episode {run.ids[run.bounds.searchsorted(rows[0], 'right') - 1]}, "
                "which would spoil training. List such episodes with stats --suspects, and leave them out."
            )
        spans.append(f"{name} ({width}:{width + column[0].size})" if len(leaves) > 1 else name)
        names += run.legend.note(name).dimensions or ()
        width += column[0].size
    values = np.asarray(_vectors.joined(leaves)[is_real], np.float64)
    return _Vector(" + ".join(spans), tuple(names) if len(names) == width else (), values)
