"""Parquet datasets: a table of steps and a table of episodes. Private."""

from beam_envlog._formats._format import Format, Preset

FORMAT = Format(
    "parquet",
    (),
    ".parquet._reading:ParquetReader",
    ".parquet._writing:ParquetWriter",
    presets=(Preset("rllib", "Parquet for RLlib.", is_writer_option=False),),
)
