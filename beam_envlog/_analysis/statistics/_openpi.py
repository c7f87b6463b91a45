"""openpi's norm_stats.json: statistics of the state, and of the chunks of actions that its trainer cuts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._model import _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog._model._legend import is_reordering
from beam_envlog._model._numbers import Numbers
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import require_rows

STATES, ACTIONS = ("observation/state", "state"), ("action", "actions")
WHOLE_OBSERVATION = "observation"  # This is the state where it is one vector.
USUAL_HORIZON = 50
_EXACT_VALUES = 1 << 16  # Up to this many values in a dimension, its quantiles are exact.
_SENT_VALUES = 1 << 12


@dataclass(frozen=True)
class Chunking:
    """Each row starts a chunk of `horizon` actions. In the `relative` dimensions, that row's state is subtracted."""

    horizon: int = USUAL_HORIZON
    relative: tuple[int, ...] = ()


class NormStatistics:
    def __init__(self, chunking: Chunking, only_train: bool = False) -> None:
        self._chunking, self._only_train = chunking, only_train
        self.left_out = 0  # This many episodes were of other splits.
        self._numbers: dict[str, Numbers] = {}
        self.episodes = self.rows = 0

    def add(self, block: Block) -> None:
        require_rows(block, "openpi's statistics", "rlds")
        is_kept = np.array(
            [not self._only_train or split in (None, "", DEFAULT_SPLIT) for split in block.values("split")]
        )
        self.left_out += int((~is_kept).sum())
        for run in (run for kept in block.filter(is_kept) for run in kept.runs()):
            is_real = np.ones(run.num_rows, bool)
            is_real[run.filler_rows] = False
            state_field, action_field = _field(run, (*STATES, WHOLE_OBSERVATION)), _field(run, ACTIONS)
            state, actions = _vectors(run, state_field, is_real), _vectors(run, action_field, is_real)
            self._check_relative(run, state_field, action_field, min(state.shape[1], actions.shape[1]))
            self.episodes += len(run)
            if len(state):
                lengths = run.lengths - run.fact("has_filler")
                self._of("state", state.shape[1]).add(state)
                self._add_chunks(state, actions, np.repeat(np.cumsum(lengths) - 1, lengths))
                self.rows += len(state)

    def _check_relative(self, run: Block, state_field: str, action_field: str, width: int) -> None:
        if not (relative := self._chunking.relative):
            return
        if max(relative) >= width:
            raise UsageError(
                f"--relative has the dimension {max(relative)}, and {state_field} and {action_field} have only "
                f"0:{width} in common. Name those alone."
            )
        of_state, of_action = (run.legend.note(name).dimensions for name in (state_field, action_field))
        if of_state and of_action and is_reordering(of_state, of_action):
            for place in (place for place in relative if of_state[place] != of_action[place]):
                raise UsageError(
                    f"Dimension {place} is {of_action[place]} in {action_field} and {of_state[place]} in "
                    f"{state_field}, and openpi subtracts by position. Give both one order with `SetField`, here and "
                    "in the dataset."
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


def has_named_state(block: Block) -> bool:
    return any(_tree.find(block.columns, name) for name in STATES)


def _field(run: Block, names: Sequence[str]) -> str:
    for name in names:
        if (path := _tree.find(run.columns, name)) and isinstance(_tree.get(run.columns, path), np.ndarray):
            return name
    raise UsageError(
        f"openpi needs one vector called {' or '.join(names)}, and episode {run.ids[0]} has none. Make it with "
        f"`SetField({names[0]!r}, 'concat(...)')`."
    )


def _vectors(run: Block, name: str, is_real: Array) -> Array:
    column = _tree.get(run.columns, _tree.find(run.columns, name) or ())
    if column.dtype == object or column.ndim > 2:
        raise UsageError(f"{name} is not one vector of numbers in each row of episode {run.ids[0]}. Use `SetField`.")
    vectors = np.asarray(column[is_real], np.float64).reshape(-1, column[0].size)
    if not np.isfinite(vectors).all():
        row = np.flatnonzero(is_real)[np.isfinite(vectors).all(axis=1).argmin()]
        raise UsageError(
            f"{name} has a NaN or an infinity in episode {run.ids[run.bounds.searchsorted(row, 'right') - 1]}, which "
            "would spoil training. List such episodes with stats --suspects, and leave them out."
        )
    return vectors
