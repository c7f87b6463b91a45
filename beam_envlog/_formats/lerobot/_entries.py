"""Puts metadata back into the list of episodes, if it came from such a list."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from beam_envlog._formats.lerobot._features import ENTRIES
from beam_envlog._model._block import Block
from beam_envlog._model._json_text import plain
from beam_envlog._model._schema import Schema
from beam_envlog._model._types import Struct, Type


def types_of(schema: Schema) -> dict[str, Type]:
    known = dict(schema.metadata.fields) if isinstance(schema.metadata, Struct) else {}
    return {key: known[key] for key in sorted(schema.legend.values(ENTRIES)) if key in known}


def of_episode(types: Mapping[str, Type], metadata: Any) -> dict[str, Any]:
    own = metadata if isinstance(metadata, dict) else {}
    return {key: plain(own[key]) for key in types if own.get(key) is not None}


def added(table: Any, types: Mapping[str, Type], block: Block) -> Any:
    """The table of these episodes, with a column for each entry."""
    rows = [of_episode(types, metadata) for metadata in block.values("metadata")] if types else []
    for key, type_ in types.items():
        values, stored = [row.get(key) for row in rows], _arrow_type(type_)
        if stored is None:
            values, stored = [None if value is None else json.dumps(value) for value in values], pa.string()
        table = table.append_column(key, pa.array(values, stored))
    return table


def _arrow_type(type_: Type) -> Any:
    """None where only JSON text can hold all values."""
    if isinstance(type_, Struct):
        children = {str(key): _arrow_type(child) for key, child in type_.fields}
        return None if type_.is_tuple or any(child is None for child in children.values()) else pa.struct(children)
    if type_.kind not in ("number", "text"):
        return None
    stored = pa.string() if type_.kind == "text" else pa.from_numpy_dtype(type_.dtype)
    for _ in type_.shape:
        stored = pa.list_(stored)
    return stored
