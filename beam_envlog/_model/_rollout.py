"""Lays out what a loop over `env.step` collects as rows in RLDS's alignment."""

from typing import Any

import numpy as np

from beam_envlog._model import _columns, _rows, _tree
from beam_envlog._model._tree import Tree
from beam_envlog.errors import UsageError


def as_steps(observations: Any, actions: Any, rewards: Any, infos: Any, terminated: bool) -> tuple[Tree, str]:
    """The steps, and what the final one is."""
    given = {"observations": observations, "actions": actions, "rewards": rewards, "infos": infos}
    columns = {name: _columns.as_columns(value) for name, value in given.items()}
    counts = {name: {len(column) for _, column in _tree.leaves(tree)} for name, tree in columns.items()}
    if len(counts["actions"]) != 1 or counts["actions"] == {0}:
        raise UsageError("A rollout needs at least one action, and as many in each of its fields.")
    (count,) = counts["actions"]
    rows = max(counts["observations"], default=0)
    allowed = {"observations": [{count}, {count + 1}], "rewards": [{count}, set()], "infos": [{count}, {rows}, set()]}
    for name, choices in allowed.items():
        if counts[name] not in choices:
            wanted = " or ".join(sorted({str(*choice) for choice in choices if choice}))
            raise UsageError(f"A rollout of {count} actions needs {wanted} {name}, not {max(counts[name], default=0)}.")

    discount = np.ones(count, np.float32)
    discount[-1] = not terminated
    moves = {"action": columns["actions"], "reward": columns["rewards"], "discount": discount}
    custom_data = columns["infos"]
    if rows > count:
        moves = _tree.map_leaves(_columns.extended, moves)
        if counts["infos"] == {count}:  # Each info came with the observation that its action led to.
            custom_data = _columns.from_values([None, *_columns.to_values(custom_data, count)])
    flags = _rows.new_flags(np.array([0, rows]), np.array([terminated]))
    steps = {"observation": columns["observations"], **moves, **flags, "custom_data": custom_data}
    return steps, "filler" if rows > count else "action"
