"""Operations that follow rewards and discounts through time."""

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _roles, _rows, _tree, _vectors
from beam_envlog._model._block import Block, spans
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import FLAGS, Note
from beam_envlog._model._tree import Path
from beam_envlog._model._vectors import numbers
from beam_envlog._system._flags import COUNT, PRESET, SWITCH, Flag, number
from beam_envlog.errors import DataWarning, UsageError
from beam_envlog.operations import _counting
from beam_envlog.operations._common import along_rows, at_least_one, require_rows, within_unit
from beam_envlog.operations._converting._fields import RenameFields
from beam_envlog.operations._converting._rounding import require_harmless_rounding
from beam_envlog.operations._editing import _task_trail
from beam_envlog.operations._operation import (
    Edit,
    Reshape,
    Uses,
)
from beam_envlog.operations._registry import CONVERTING, OperationFlag, register

_GAMMA = Flag("--gamma", number("G", float, 0, 1), "Discount for returns and transitions. By default 1.")


def _factors(columns: dict[Any, Any], rows: int, gamma: float) -> Array:
    """What each row's step multiplies later rewards by."""
    discount = columns.get("discount")
    if discount is None:
        return np.full(rows, gamma)
    if not isinstance(discount, np.ndarray) or discount.dtype == object or discount[0].size != 1:
        raise UsageError(
            "discount must be one number in every step for rewards to be summed. Read without it to use gamma alone."
        )
    return gamma * discount.reshape(rows).astype(np.float64)


def _as_float(values: Array, original: Any) -> Array:
    return values.astype(np.float32) if getattr(original, "dtype", None) == np.float32 else values


def _with_room_for(block: Block, *names: str) -> Block:
    """A stored field that has one of these names moves to `source_<name>`."""
    for name in (name for name in names if name in block.columns):
        free = next(own for count in itertools.count(1) if (own := "source_" * count + name) not in block.columns)
        block = RenameFields({name: free}).edit(block)
    return block


def _observed(block: Block) -> list[str]:
    """The observation, and the state and the cameras where a source keeps those outside it."""
    others = _roles.fields(_roles.of(block), _roles.STATE, *_roles.PICTURES)
    outside = [name for name in others if not name.startswith(("next_", "source_next_"))]
    return [_roles.OBSERVATION, *(name for name in outside if not _tree.is_within(name, [_roles.OBSERVATION]))]


def _require_next_rows(block: Block) -> None:
    """A source may store each row's next observation because the next row is of another moment."""
    rows = np.flatnonzero(block.positions[1:])
    for path, stored in _tree.leaves(block.columns.get("next_observation")):
        own = _tree.get(block.columns.get("observation"), path)
        is_comparable = isinstance(own, np.ndarray) and own.shape == stored.shape and not own.dtype.hasobject
        if is_comparable and not _columns.equal(stored[rows].astype(own.dtype), own[rows + 1]):
            raise UsageError(
                f"Episode {block.ids[0]} or a neighbour has its own next_observation, which is not the observation of "
                "the next row. So its rows are transitions already. To go by the next row all the same, read without "
                "that field, with `fields=`."
            )


def _refuse_pieces(block: Block, cause: str) -> None:
    if (is_cut := _rows.cut_short(block)).any():
        raise UsageError(
            f"{block.ids[int(is_cut.argmax())]} is a piece of a longer episode, so {cause}. Start from episodes that "
            "`max_episode_steps=` has not cut. `CutEpisodes` makes pieces that are whole episodes."
        )


def closed(block: Block) -> list[Block]:
    """The episodes that have a transition, each ending in the observation that its last action led to."""
    _refuse_pieces(block, "its last transition would be lost")
    result, lost = _rows.with_closing_rows(block)
    _counting.count(
        lost, "Episodes that lost their last action, as they did not terminate and no observation follows it"
    )
    return result.filter(result.lengths > 1)


@register(OperationFlag(Flag("--transitions", COUNT, "Make N-step transitions.", "n"), (CONVERTING, 70), [_GAMMA]))
@dataclass(frozen=True)
class ToTransitions(Reshape):
    """Makes a row for each action, that looks up to `n` steps ahead. An episode with no transition is dropped.

    `reward` is the discounted sum over those steps, `next_observation` is where they lead, and `discount` is the factor
    for that observation's value, gamma included. `terminated` or `truncated` is set where they reach the episode's end.
    An unfinished episode counts as truncated. If the final step is an action, a terminated episode repeats its last
    observation, and any other loses that action, with a warning. A stored field with one of the new names becomes
    `source_<name>`. A state or camera that lies outside `observation` gets a `next_<name>` too.

        ToTransitions(n=3, gamma=0.99)
    """

    n: int = 1
    gamma: float = 1.0

    def __post_init__(self) -> None:
        at_least_one(n=self.n)
        within_unit(gamma=self.gamma)

    @property
    def description(self) -> str:
        return f"{self.n}-step transitions with gamma {self.gamma}"

    def reshape(self, block: Block) -> Iterator[Block]:
        require_rows(block, "Transitions", "rlds")
        _require_next_rows(block)
        observed = _observed(block)
        block = _with_room_for(
            block, *{f"next_{name.partition('/')[0]}" for name in observed}, "terminated", "truncated"
        )
        return (self._transitions(own, observed) for own in closed(block))

    def _transitions(self, block: Block, observed: list[str]) -> Block:
        counts = block.lengths - 1
        rows, ends = spans(block.bounds[:-1], counts), np.repeat(block.last_rows, counts)
        reached = np.minimum(rows + min(self.n, block.num_rows), ends)
        terminal = np.repeat(block.fact("ending") == "terminated", counts)
        steps = {key: tree for key, tree in block.columns.items() if key not in FLAGS}
        columns = _tree.map_leaves(lambda column: column.take(rows, axis=0), steps)
        for key, tree in (_tree.pruned(_tree.selected(steps, observed)) or {}).items():
            columns[f"next_{key}"] = _tree.map_leaves(lambda column: column.take(reached, axis=0), tree)
        columns["terminated"], columns["truncated"] = (reached == ends) & terminal, (reached == ends) & ~terminal
        if (self.n, self.gamma) != (1, 1):
            columns |= self._sums(columns, reached - rows)
        # Nothing follows a terminal step, whatever discount was logged for it.
        final = np.flatnonzero(columns["terminated"])
        columns["discount"] = _tree.map_leaves(lambda column: _columns.blanked(column, final), columns.get("discount"))
        notes = {
            f"next_{name}": note._replace(role="") if note.role == _roles.STATE else note
            for name, note in block.legend.notes
            if _tree.is_within(name, observed)
        }
        legend = _task_trail.with_next(block.legend, observed).with_notes(notes).replace(rows="transitions")
        return block.with_rows(_tree.pruned(columns), legend, num_steps=counts, has_filler=False)

    def _sums(self, columns: dict[Any, Any], ahead: Array) -> dict[str, Any]:
        """`ahead` says how many steps each transition covers."""
        factors, weights = _factors(columns, len(ahead), self.gamma), np.ones(len(ahead))
        rewards = {p: numbers(p, c, "to be summed") for p, c in _tree.leaves(columns.get("reward"), ("reward",))}
        sums = {path: np.zeros(reward.shape) for path, reward in rewards.items()}
        with np.errstate(all="ignore"):
            for step in range(int(ahead.max())):
                own, later = slice(len(ahead) - step), slice(step, None)
                covered = ahead[own] > step
                for path, reward in rewards.items():
                    earned = along_rows(weights[own], reward) * reward[later]
                    np.add(sums[path][own], earned, out=sums[path][own], where=along_rows(covered, reward))
                np.multiply(weights[own], factors[later], out=weights[own], where=covered)
        reward = _tree.map_paths(lambda path, column: _as_float(sums[path], column), columns.get("reward"), ("reward",))
        return {"reward": reward, "discount": _as_float(weights, columns.get("discount"))}


@register(OperationFlag(Flag("--returns-to-go", SWITCH, "Add the field return_to_go."), (CONVERTING, 10), [_GAMMA]))
@dataclass(frozen=True)
class AddReturnsToGo(Edit):
    """Adds `return_to_go`: each row's reward plus all later ones, discounted by gamma and the logged discounts.

    AddReturnsToGo(gamma=0.99)
    """

    gamma: float = 1.0

    def __post_init__(self) -> None:
        within_unit(gamma=self.gamma)

    @property
    def spans_rows(self) -> bool:
        return True

    @property
    def description(self) -> str:
        return f"returns to go with gamma {self.gamma}"

    @property
    def uses(self) -> Uses:
        return Uses()

    def edit(self, block: Block) -> Block:
        require_rows(block, "Returns", "rlds")
        _refuse_pieces(block, "its returns would stop at the cut")
        block = _with_room_for(block, "return_to_go")
        columns = block.columns
        # This is the number of actions from each row on.
        remaining = block.by_row(block.lengths - block.fact("has_filler")) - block.positions
        if "reward" not in columns:
            if remaining.any():
                raise UsageError("Returns need the field reward. Keep it until they are added.")
            return block

        def accumulate(path: Path, column: Array) -> Array:
            sums = numbers(path, column, "to be summed").astype(np.float64)
            sums[block.filler_rows] = 0
            factors, span = _factors(columns, block.num_rows, self.gamma), 1
            while span < remaining.max():  # Each pass doubles the number of steps that a sum covers.
                reaches = along_rows(remaining[:-span] > span, sums)
                np.add(sums[:-span], along_rows(factors[:-span], sums) * sums[span:], out=sums[:-span], where=reaches)
                factors[:-span] = factors[:-span] * factors[span:]
                span *= 2
            return _as_float(sums, column)

        with np.errstate(all="ignore"):
            returns = _tree.map_paths(accumulate, columns["reward"], ("reward",))
        legend = block.legend.replace(action_fields=(*block.legend.action_fields, "return_to_go"))
        return block.with_columns(columns | {"return_to_go": returns}, legend)


@register(OperationFlag(PRESET, (CONVERTING, 80), when="rllib"))
@dataclass(frozen=True)
class ToRLlib(Reshape):
    """Makes the rows that RLlib's offline API reads. Steps become one-step transitions, unless they already are some.

    Observations become float32, and dicts of them one vector, because RLlib's default models take nothing else.

        ToRLlib()
    """

    @property
    def description(self) -> str:
        return "transitions for RLlib"

    @property
    def uses(self) -> Uses:
        return Uses(("action", "reward"), anything=True)

    @property
    def growth(self) -> float:
        return 8

    def reshape(self, block: Block) -> Iterator[Block]:
        return map(_for_rllib, [block] if block.legend.rows == "transitions" else ToTransitions().reshape(block))


def _for_rllib(block: Block) -> Block:
    columns = block.columns

    def leaves(name: str) -> _vectors.Leaves:
        """Without an observation, the state is one."""
        prefix, state = "next_" * name.startswith("next_"), _roles.fields(_roles.of(block), _roles.STATE)
        if name not in columns and name.endswith("observation") and state:
            return _vectors.called(columns, [prefix + own for own in state])
        if name not in columns:
            raise UsageError(f"RLlib needs the field {name}, which episode {block.ids[0]} lacks. Filter it out.")
        return _vectors.in_order(columns[name], (name,))

    def dense(name: str, to_float: bool = True) -> Array:
        tree = columns.get(name)
        values = numbers((name,), tree, "for RLlib") if isinstance(tree, np.ndarray) else _vectors.joined(leaves(name))
        if not to_float and values.dtype.kind != "f":
            return values
        if _columns.float_bits(values) > 32:
            label = name.removeprefix("next_")
            require_harmless_rounding(label, values, block.bounds, "The rllib preset")
            warnings.warn(f"The rllib preset rounded {label} to float32.", DataWarning, stacklevel=1)
        return values.astype(np.float32, copy=False)

    def note(name: str) -> Note:
        if isinstance(columns.get(name), np.ndarray):
            return block.legend.note(name)._replace(role="")
        return _vectors.joined_note(leaves(name), block.legend, (name,))

    rewards = dense("reward").reshape(block.num_rows, -1)
    if rewards.shape[1] != 1:
        raise UsageError("RLlib needs one reward a step, and this data has several. Combine them with a map first.")
    before, after = (np.atleast_2d(dense(name).T).T for name in ("observation", "next_observation"))
    rows = {
        "obs": before,
        "new_obs": after,
        "actions": dense("action", to_float=False),
        "rewards": rewards[:, 0],
        "terminateds": columns["terminated"],
        "truncateds": columns["truncated"],
        "eps_id": block.by_row(_columns.object_array(block.ids)),
        "t": block.positions,
    }
    notes = {"obs": note("observation"), "new_obs": note("observation"), "actions": note("action")}
    legend = _task_trail.joined(block, block.legend, "observation", "obs")
    return block.with_rows(rows, legend.with_notes(notes).replace(rows="rllib"))
