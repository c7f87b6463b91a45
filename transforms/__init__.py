"""Beam transforms. Every PCollection between them holds `Episode`s, so `beam.Map` and `beam.Filter` mix in freely."""

from beam_envlog.transforms._conversions import (
    AddReturnsToGo,
    CastFields,
    CutEpisodes,
    DropFields,
    EncodeImages,
    FilterEpisodes,
    FlattenField,
    Normalize,
    RenameFields,
    ResizeImages,
    SampleEpisodes,
    SelectFields,
    StackFrames,
    ToRLlib,
    ToSteps,
    ToTransitions,
    ToWindows,
)
from beam_envlog.transforms._sinks import WriteEpisodesToParquet, WriteEpisodesToTFRecord
from beam_envlog.transforms._source import ReadEpisodes
from beam_envlog.transforms._statistics import ComputeStatistics

__all__ = [
    "AddReturnsToGo",
    "CastFields",
    "ComputeStatistics",
    "CutEpisodes",
    "DropFields",
    "EncodeImages",
    "FilterEpisodes",
    "FlattenField",
    "Normalize",
    "ReadEpisodes",
    "RenameFields",
    "ResizeImages",
    "SampleEpisodes",
    "SelectFields",
    "StackFrames",
    "ToRLlib",
    "ToSteps",
    "ToTransitions",
    "ToWindows",
    "WriteEpisodesToParquet",
    "WriteEpisodesToTFRecord",
]
