"""The environment's specs, as a log's metadata holds them."""

from typing import Any

import numpy as np

from beam_envlog._model._tree import Tree
from beam_envlog._system._limits import MAX_TENSOR_BYTES

SPEC_FIELDS = ("observation", "action", "reward", "discount")


def encoded_spec(metadata: Any, name: str) -> Any:
    specs = metadata.get("environment_specs") if isinstance(metadata, dict) else None
    return specs.get(f"{name}_spec") if isinstance(specs, dict) else None


def described(metadata: Any) -> dict[str, Any]:
    """For a manifest, with the specs apart from the rest."""
    specs = metadata.pop("environment_specs", None) if isinstance(metadata, dict) else None
    return {"metadata": metadata, "specs": specs}


def map_specs(function: Any, spec: Any) -> Any:
    """Calls `function(description, shape)` for each array's spec, and keeps the nesting."""
    if isinstance(spec, dict) and "shape" in spec and isinstance(spec.get("dtype"), str):
        return function(spec, () if spec["shape"] is None else tuple(np.ravel(spec["shape"]).tolist()))
    if isinstance(spec, dict):
        return {key: map_specs(function, child) for key, child in spec.items()}
    return type(spec)(map_specs(function, child) for child in spec) if isinstance(spec, list | tuple) else None


def to_dm_env(spec: Any) -> Any:
    from dm_env import specs

    def build(described: dict[str, Any], shape: tuple[int, ...]) -> Any:
        dtype, name = described["dtype"], described.get("name")
        if "num_values" in described:
            return specs.DiscreteArray(described["num_values"], dtype, name)
        if "minimum" in described and "maximum" in described:
            return specs.BoundedArray(shape, dtype, described["minimum"], described["maximum"], name)
        return specs.Array(shape, dtype, name)

    return map_specs(build, spec)


def example_value(spec: Any) -> Tree:
    """A value of zeros that fits the spec, with None where the spec makes no sense."""

    def zeros(described: dict[str, Any], shape: tuple[int, ...]) -> Any:
        try:
            dtype = np.dtype(described["dtype"])
            value = np.broadcast_to(np.zeros((), dtype) if dtype.kind in "biuf" else np.array("", object), shape)
        except (TypeError, ValueError):
            return None
        return value if value.nbytes <= MAX_TENSOR_BYTES else None

    return map_specs(zeros, spec)


def example_values(metadata: Any) -> dict[str, Tree]:
    return {name: example_value(spec) for name in SPEC_FIELDS if (spec := encoded_spec(metadata, name)) is not None}
