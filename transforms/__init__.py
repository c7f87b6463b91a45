"""Beam transforms. Every PCollection between them holds `Episode`s, so `beam.Map` and `beam.Filter` mix in freely."""

from beam_envlog.operations._editing import _rotating
from beam_envlog.transforms import _importing  # noqa: F401  (before anything else imports Beam)
from beam_envlog.transforms._operation import Normalizing, ToSteps, transform
from beam_envlog.transforms._sinks import (
    WriteEpisodesToLeRobot,
    WriteEpisodesToMinari,
    WriteEpisodesToParquet,
    WriteEpisodesToTFRecord,
    WriteEpisodesToZarr,
)
from beam_envlog.transforms._source import ReadEpisodes, ReadRecipe
from beam_envlog.transforms._statistics import ComputeStatistics

# isort: split
from beam_envlog.operations._converting import _fields, _normalizing, _pictures, _rewards, _windows
from beam_envlog.operations._editing import _cutting, _describing, _filling, _mapping, _resampling, _setting, _thinning
from beam_envlog.operations._picking import _filtering, _labelling, _ranking

AddReturnsToGo = transform(_rewards.AddReturnsToGo)
CastFields = transform(_fields.CastFields)
ConvertRotations = transform(_rotating.ConvertRotations)
CutEpisodes = transform(_cutting.CutEpisodes)
DedupeEpisodes = transform(_ranking.DedupeEpisodes)
DropFields = transform(_fields.DropFields)
DropFiller = transform(_thinning.DropFiller)
EncodeImages = transform(_pictures.EncodeImages)
FillField = transform(_filling.FillField)
FilterByIds = transform(_filtering.FilterByIds)
FilterEpisodes = transform(_filtering.FilterEpisodes)
FlattenField = transform(_fields.FlattenField)
KeepEvery = transform(_thinning.KeepEvery)
KeepSteps = transform(_thinning.KeepSteps)
LabelEpisodes = transform(_labelling.LabelEpisodes)
MapEpisodes = transform(_mapping.MapEpisodes)
Normalize = transform(_normalizing.Normalize, Normalizing)
RenameFields = transform(_fields.RenameFields)
Resample = transform(_resampling.Resample)
ResizeImages = transform(_pictures.ResizeImages)
SampleEpisodes = transform(_filtering.SampleEpisodes)
SelectFields = transform(_fields.SelectFields)
SetField = transform(_setting.SetField)
SetFps = transform(_describing.SetFps)
SetGroups = transform(_describing.SetGroups)
SetNames = transform(_describing.SetNames)
SetRobotType = transform(_describing.SetRobotType)
SetRoles = transform(_describing.SetRoles)
StackFrames = transform(_windows.StackFrames)
TerminateEpisodes = transform(_cutting.TerminateEpisodes)
TopEpisodes = transform(_ranking.TopEpisodes)
ToRLlib = transform(_rewards.ToRLlib)
ToTransitions = transform(_rewards.ToTransitions)
ToWindows = transform(_windows.ToWindows)
TrimEpisodes = transform(_thinning.TrimEpisodes)

__all__ = [
    "AddReturnsToGo",
    "CastFields",
    "ComputeStatistics",
    "ConvertRotations",
    "CutEpisodes",
    "DedupeEpisodes",
    "DropFields",
    "DropFiller",
    "EncodeImages",
    "FillField",
    "FilterByIds",
    "FilterEpisodes",
    "FlattenField",
    "KeepEvery",
    "KeepSteps",
    "LabelEpisodes",
    "MapEpisodes",
    "Normalize",
    "ReadEpisodes",
    "ReadRecipe",
    "RenameFields",
    "Resample",
    "ResizeImages",
    "SampleEpisodes",
    "SelectFields",
    "SetField",
    "SetFps",
    "SetGroups",
    "SetNames",
    "SetRobotType",
    "SetRoles",
    "StackFrames",
    "TerminateEpisodes",
    "ToRLlib",
    "ToSteps",
    "ToTransitions",
    "ToWindows",
    "TopEpisodes",
    "TrimEpisodes",
    "WriteEpisodesToLeRobot",
    "WriteEpisodesToMinari",
    "WriteEpisodesToParquet",
    "WriteEpisodesToTFRecord",
    "WriteEpisodesToZarr",
]
