"""Operations that follow rewards and discounts through time."""

import warnings
from typing import Any

import numpy as np

from beam_envlog._formats._segment import FLAGS
from beam_envlog._model import _columns, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode
from beam_envlog._model._tree import Path
from beam_envlog.errors import DataWarning, UsageError
from beam_envlog.operations._common import at_least_one, columns_of, numbers, rebuilt, require_rows, within_unit
from beam_envlog.operations._fields import flattened


def _factors(columns: dict[Any, Any], rows: int, gamma: float) -> Array:
    """What each row's step multiplies later rewards by."""
    discount = columns.get("discount")
    if discount is None:
        return np.full(rows, gamma)
    if not isinstance(discount, np.ndarray) or discount.dtype == object or discount[0].size != 1:
        raise UsageError(
            "discount must be one number in every step for rewards to be summed. Read without it to use gamma alone."
        )
    return gamma * discount[:rows].reshape(rows).astype(np.float64)


def _along_rows(values: Array, like: Array) -> Array:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def _as_float(values: Array, original: Any) -> Array:
    return values.astype(np.float32) if getattr(original, "dtype", None) == np.float32 else values


def to_transitions(episode: Episode, n: int = 1, gamma: float = 1.0) -> Episode | None:
    """Makes a row for each action, that looks up to `n` steps ahead. An episode of one step gives None.

    `reward` is the discounted sum over those steps, `next_observation` is where they lead, and `discount` is the factor
    for that observation's value, gamma included. `terminated` or `truncated` is set where they reach the episode's end.
    An unfinished episode counts as truncated.
    """
    at_least_one(n=n)
    within_unit(gamma=gamma)
    require_rows(episode, "Transitions", "rlds")
    count = episode.num_steps - 1
    if not count:
        return None
    columns = columns_of(episode)
    reached = np.minimum(np.arange(count) + n, count)
    result = {key: _tree.map_leaves(lambda c: c[:count], tree) for key, tree in columns.items() if key not in FLAGS}
    following = slice(1, None) if n == 1 else reached
    result["next_observation"] = _tree.map_leaves(lambda column: column[following], columns.get("observation"))
    result["terminated"] = (reached == count) & (episode.ending == "terminated")
    result["truncated"] = (reached == count) & (episode.ending != "terminated")
    if (n, gamma) != (1, 1):
        factors, weights = _factors(columns, count, gamma), np.ones(count)
        rewards = {p: numbers(p, c, "to be summed") for p, c in _tree.leaves(result.get("reward"), ("reward",))}
        sums = {path: np.zeros(reward.shape) for path, reward in rewards.items()}
        for ahead in range(min(n, count)):
            for path, reward in rewards.items():
                sums[path][: count - ahead] += _along_rows(weights[: count - ahead], reward) * reward[ahead:]
            weights[: count - ahead] *= factors[ahead:]
        result["reward"] = _tree.map_paths(lambda p, c: _as_float(sums[p], c), result.get("reward"), ("reward",))
        result["discount"] = _as_float(weights, columns.get("discount"))
    return rebuilt(episode, result, rows="transitions")


def add_returns_to_go(episode: Episode, gamma: float = 1.0) -> Episode:
    """Adds `return_to_go`: each row's reward plus all later ones, discounted by gamma and the logged discounts."""
    within_unit(gamma=gamma)
    require_rows(episode, "Returns", "rlds")
    columns, rows = columns_of(episode), episode.num_steps - episode._loaded().padded
    if "reward" not in columns:
        if rows:
            raise UsageError("Returns need the field reward. Keep it until they are added.")
        return episode

    def accumulate(path: Path, column: Array) -> Array:
        sums = np.zeros(column.shape)
        if rows:
            sums[:rows], factors = numbers(path, column, "to be summed")[:rows], _factors(columns, rows, gamma)
        span = 1
        while span < rows:  # each pass doubles the number of steps that a sum covers
            sums[: rows - span] += _along_rows(factors[:-span], sums) * sums[span:rows]
            factors[:-span] = factors[:-span] * factors[span:]
            span *= 2
        return _as_float(sums, column)

    columns["return_to_go"] = _tree.map_paths(accumulate, columns["reward"], ("reward",))
    return rebuilt(episode, columns, filled=[*episode._provenance.filled, "return_to_go"])


def to_rllib(episode: Episode) -> Episode | None:
    """Makes the rows that RLlib's offline API reads. Steps become one-step transitions, unless they already are some.

    Observations become float32, and dicts of them one vector, because RLlib's default models take nothing else.
    """
    transitions = episode if episode._provenance.rows == "transitions" else to_transitions(episode)
    if transitions is None:
        return None
    columns = columns_of(transitions)

    def dense(name: str, to_float: bool = True) -> Array:
        if name not in columns:
            raise UsageError(f"RLlib needs the field {name}, which episode {episode.id} lacks. Filter it out.")
        tree = columns[name]
        values = numbers((name,), tree, "for RLlib") if isinstance(tree, np.ndarray) else flattened(tree, (name,))
        if not to_float and values.dtype.kind != "f":
            return values
        if _columns.float_bits(values) > 32:
            label = name.removeprefix("next_")
            warnings.warn(f"The rllib preset rounded {label} to float32.", DataWarning, stacklevel=1)
        return values.astype(np.float32, copy=False)

    rewards = dense("reward").reshape(transitions.num_steps, -1)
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
        "eps_id": np.full(len(rewards), episode.id, object),
        "t": np.arange(len(rewards)),
    }
    return rebuilt(transitions, rows, rows="rllib")
