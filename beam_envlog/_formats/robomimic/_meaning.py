"""What the attributes of `data` say, in the ways of robomimic, Isaac Lab and LIBERO."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

_NOT_STATED = (KeyError, TypeError, ValueError, ZeroDivisionError, AttributeError, RecursionError)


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


def libero_warning(name: str, cameras: Sequence[str]) -> str:
    turns = "".join(
        f"`SetField({f'observation/{key}'!r}, {f'observation[{key!r}][:, ::-1, ::-1]'!r})` " for key in cameras
    )
    return (
        f"{name}: LIBERO stores its frames upside down, and each observation after the action in its row. To turn the "
        "frames as OpenVLA and openpi do, and to give each row the action that follows it, use "
        f'{turns}`SetField("action", '
        '"shift(action, 1)")`.'
    )
