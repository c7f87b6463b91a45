"""The columns of the two tables."""

import pyarrow as pa

from beam_envlog._formats._format import Types
from beam_envlog._formats.parquet._arrow import Column, plan_columns

EPISODES = "episodes"
STEP_FIELDS = [pa.field("episode_index", pa.int64()), pa.field("step_index", pa.int64())]
EPISODE_FIELDS = {  # by their names in `Batch.about`
    "index": pa.field("episode_index", pa.int64()),
    "id": pa.field("episode_id", pa.string()),
    "source": pa.field("source", pa.string()),
    "num_steps": pa.field("num_steps", pa.int64()),
    "total_reward": pa.field("total_reward", pa.float64()),
    "ending": pa.field("ending", pa.string()),
}


def step_columns(types: Types) -> list[Column]:
    return plan_columns(types.steps, (), tuple(field.name for field in STEP_FIELDS), types.rows == "rllib")


def metadata_columns(types: Types) -> list[Column]:
    return plan_columns(types.metadata, ("metadata",), ())
