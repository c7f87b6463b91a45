"""What the attributes of `data` say, in the ways of robomimic, Isaac Lab and LIBERO."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from beam_envlog._formats._shared import _hdf5
from beam_envlog._formats._shared._hdf5 import Names

_NOT_STATED = (KeyError, TypeError, ValueError, ZeroDivisionError, AttributeError, RecursionError)
_COMPARED_ROWS = 256
_ARM_JOINTS = 7


def parsed(attributes: Mapping[str, Any]) -> dict[str, Any]:
    metadata = dict(attributes)
    with contextlib.suppress(*_NOT_STATED):
        metadata["env_args"] = json.loads(metadata["env_args"])
    return metadata


def rate(metadata: Mapping[str, Any]) -> float | None:
    with contextlib.suppress(*_NOT_STATED):
        return float(metadata["env_args"]["env_kwargs"]["control_freq"])
    with contextlib.suppress(*_NOT_STATED):
        simulation = metadata["env_args"]["sim_args"]
        return round(1 / float(simulation["dt"] * simulation["decimation"]), 3)
    return None


def libero_instruction(metadata: Mapping[str, Any]) -> str | None:
    """Some files have it in quotes, or in pieces."""
    with contextlib.suppress(*_NOT_STATED):
        return "".join(json.loads(metadata["problem_info"])["language_instruction"]).strip('"')
    return None


def observes_after_acting(metadata: Mapping[str, Any], demo: Mapping[Names, Any]) -> bool:
    """LIBERO stores beside each action the observation that it led to.

    Some who record it again keep its attributes and store the earlier one. Their joints are then those of `states`.
    """
    if libero_instruction(metadata) is None:
        return False
    with contextlib.suppress(*_NOT_STATED, IndexError):
        stored = demo["obs", "joint_states"], demo["states",]
        rows = slice(0, min(_COMPARED_ROWS, *map(_hdf5.num_rows, stored)))  # type: ignore[type-var]
        joints, states = (_hdf5.read(node, rows) for node in stored)
        simulated = states[:, 1 : 1 + _ARM_JOINTS]  # The simulator's state starts with the time.
        same_row, next_row = (np.abs(joints[:-1] - own).sum() for own in (simulated[:-1], simulated[1:]))
        return not 2 * same_row < next_row
    return True
