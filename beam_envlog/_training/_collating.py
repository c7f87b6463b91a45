"""Gives a sample's values the types that PyTorch's default collate takes."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from beam_envlog._training._fields import AskedField

_NO_SCALARS = frozenset(map(np.dtype, ("bool", "uint16", "uint32", "uint64")))  # PyTorch takes these only as arrays.


class UnevenSample(dict[str, Any]):
    """A sample in which a value may be None, or unlike those of others. PyTorch collates such values into a list."""


class Finisher:
    def __init__(self, fields: Sequence[AskedField]) -> None:
        self._is_uneven = not all(field.is_even for field in fields)
        self._names = [
            field.name
            for field in fields
            if not field.picture and (field.dtype is None or (field.dtype in _NO_SCALARS and not field.offsets.ndim))
        ]

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        for name in self._names:
            sample[name] = _collatable(sample[name])
        if not self._is_uneven:
            return sample
        # This table is PyTorch's documented way to collate a type of one's own. Only its users have it imported.
        if module := sys.modules.get("torch.utils.data._utils.collate"):
            module.default_collate_fn_map.setdefault(UnevenSample, _collate)
        return UnevenSample(sample)


def _collatable(value: Any) -> Any:
    if isinstance(value, np.generic):
        return np.array(value) if value.dtype in _NO_SCALARS else value
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.tolist() if all(isinstance(item, str | bytes) for item in value.flat) else value
    return value


def _type_of(value: Any) -> Any:
    """It is None for a value that no tensor or list of texts holds."""
    if isinstance(value, np.ndarray | np.generic):
        return None if value.dtype == object else (value.shape, isinstance(value, np.ndarray))
    if isinstance(value, list):
        return np.array(value, object).shape
    return str if isinstance(value, str | bytes) else None


def _collate(batch: Sequence[dict[str, Any]], *, collate_fn_map: Any) -> dict[str, Any]:
    collate, collated = sys.modules["torch.utils.data._utils.collate"].collate, {}
    for name in batch[0]:
        values = [sample[name] for sample in batch]
        is_even = len(types := set(map(_type_of, values))) == 1 and None not in types
        collated[name] = collate(values, collate_fn_map=collate_fn_map) if is_even else values
    return collated
