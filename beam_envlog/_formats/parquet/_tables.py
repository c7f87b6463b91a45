"""The columns of the two tables."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from beam_envlog._formats._shared._arrow import Column, plan_columns, primitives, to_arrow
from beam_envlog._formats._writer import DATA
from beam_envlog._model import _columns, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import FINAL_STEPS
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog._model._schema import Schema

EPISODES = "episodes"
STEP_FIELDS = [pa.field("episode_index", pa.int64()), pa.field("step_index", pa.int64())]
EPISODE_FIELDS = [
    pa.field("episode_index", pa.int64()),
    pa.field("episode_id", pa.string()),
    pa.field("source", pa.string()),
    pa.field("num_steps", pa.int64()),
    pa.field("total_reward", pa.float64()),
    pa.field("ending", pa.string()),
    pa.field("final_step", pa.string()),
    pa.field("first_step", pa.int64()),
    pa.field("key", pa.string()),
]
DISTINCT_TEXTS = [field for field in EPISODE_FIELDS if field.name in ("episode_id", "key")]


def columns_of(table: str, schema: Schema) -> list[Column]:
    if table == DATA:
        return plan_columns(schema.steps, (), tuple(field.name for field in STEP_FIELDS), schema.legend.rows == "rllib")
    return plan_columns(schema.metadata, (METADATA,), ())


@functools.lru_cache(maxsize=8)
def arrow_schema(table: str, schema: Schema) -> Any:
    """With each field's meaning in its metadata, and in the form that Hugging Face's datasets reads."""
    columns, prefix = columns_of(table, schema), () if table == DATA else (METADATA,)
    fields = []
    features: dict[str, Any] = {}
    for column in columns:
        note = schema.legend.note(_tree.name_of((*prefix, *column.path)))
        meaning = {key: value if isinstance(value, str) else json.dumps(value) for key, value in note.shown().items()}
        fields.append(column.field.with_metadata((column.field.metadata or {}) | meaning) if meaning else column.field)
        if column.leaf.kind == "image":
            features[column.field.name] = {"_type": "Image"}
        elif note.labels and column.field.type == pa.int64():
            features[column.field.name] = {"_type": "ClassLabel", "names": list(note.labels)}
    info = _info(schema.legend, features)
    fixed: Sequence[Any] = STEP_FIELDS if table == DATA else EPISODE_FIELDS
    return pa.schema([*fixed, *fields], {"huggingface": json.dumps({"info": info})} if info else None)


def _info(legend: Legend, features: dict[str, Any]) -> dict[str, Any]:
    texts = {key: text for key in ("description", "citation", "license") if (text := legend.text(key))}
    return texts | ({"features": features} if features else {})


def fact_columns(block: Block) -> list[Array]:
    """In the order of `EPISODE_FIELDS`."""
    facts = (block.fact(field.name) for field in EPISODE_FIELDS[2:6])
    final_steps = np.array(FINAL_STEPS, object)[block.fact("has_filler").astype(int)]
    return [
        block.fact("index"),
        _columns.object_array(block.ids),
        *facts,
        final_steps,
        *map(block.fact, ("first_step", "key")),
    ]


def episode_table(block: Block) -> Any:
    """The table of episodes, in memory, with a column for their splits. The block needs no steps."""
    schema = block.schema
    metadata = block.metadata_columns(schema.metadata)
    arrays = [primitives(values, field.type) for values, field in zip(fact_columns(block), EPISODE_FIELDS)]
    arrays += [to_arrow(_tree.get(metadata, column.path), column) for column in columns_of(EPISODES, schema)]
    table = pa.Table.from_arrays(arrays, schema=arrow_schema(EPISODES, schema))
    return table.add_column(3, "split", pa.array(block.values("split"), pa.string()))
