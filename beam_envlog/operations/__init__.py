"""Plain functions on one `Episode`. Each does what the transform of like name in `beam_envlog.transforms` does.

A field is named by its path, such as "observation/arm/joints". A group's name stands for all fields in it. A name that
an episode lacks is passed over, as another episode may have it. Where an episode is dropped, its function gives None.
"""

from beam_envlog.operations._converting import _fields, _normalizing, _pictures, _rewards, _windows
from beam_envlog.operations._converting._windows import to_steps
from beam_envlog.operations._editing import _cutting, _describing, _mapping, _resampling, _rotating, _setting, _thinning  # noqa: F401  (They register their operations.)
from beam_envlog.operations._functions import (
    fill_field,
    giving_all,
    giving_one,
    giving_one_or_none,
    giving_whether,
    matches,
)
from beam_envlog.operations._picking import _filtering, _labelling, _ranking, _ticking  # noqa: F401

add_returns_to_go = giving_one(_rewards.AddReturnsToGo, "add_returns_to_go")
cast_fields = giving_one(_fields.CastFields, "cast_fields")
convert_rotations = giving_one(_rotating.ConvertRotations, "convert_rotations")
cut_episode = giving_all(_cutting.CutEpisodes, "cut_episode")
drop_fields = giving_one(_fields.DropFields, "drop_fields")
drop_filler = giving_one_or_none(_thinning.DropFiller, "drop_filler")
encode_images = giving_one(_pictures.EncodeImages, "encode_images")
flatten_field = giving_one(_fields.FlattenField, "flatten_field")
in_sample = giving_whether(_filtering.SampleEpisodes, "in_sample")
keep_every = giving_one_or_none(_thinning.KeepEvery, "keep_every")
keep_steps = giving_one_or_none(_thinning.KeepSteps, "keep_steps")
label_episode = giving_one(_labelling.LabelEpisodes, "label_episode")
normalize = giving_one(_normalizing.Normalize, "normalize")
rename_fields = giving_one(_fields.RenameFields, "rename_fields")
resample = giving_one_or_none(_resampling.Resample, "resample")
resize_images = giving_one(_pictures.ResizeImages, "resize_images")
select_fields = giving_one(_fields.SelectFields, "select_fields")
set_field = giving_one(_setting.SetField, "set_field")
stack_frames = giving_one(_windows.StackFrames, "stack_frames")
terminate_episode = giving_one(_cutting.TerminateEpisodes, "terminate_episode")
to_rllib = giving_one_or_none(_rewards.ToRLlib, "to_rllib")
to_transitions = giving_one_or_none(_rewards.ToTransitions, "to_transitions")
to_windows = giving_one_or_none(_windows.ToWindows, "to_windows")
trim_episode = giving_one_or_none(_thinning.TrimEpisodes, "trim_episode")

__all__ = [
    "add_returns_to_go",
    "cast_fields",
    "convert_rotations",
    "cut_episode",
    "drop_fields",
    "drop_filler",
    "encode_images",
    "fill_field",
    "flatten_field",
    "in_sample",
    "keep_every",
    "keep_steps",
    "label_episode",
    "matches",
    "normalize",
    "rename_fields",
    "resample",
    "resize_images",
    "select_fields",
    "set_field",
    "stack_frames",
    "terminate_episode",
    "to_rllib",
    "to_steps",
    "to_transitions",
    "to_windows",
    "trim_episode",
]
