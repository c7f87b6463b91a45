"""Plain functions on one `Episode`. Each transform in `beam_envlog.transforms` wraps one of them.

A field is named by its path, such as "observation/arm/joints". A group's name stands for all fields in it. A name that
an episode lacks is passed over, as another episode may have it.
"""

from beam_envlog.operations._converting._fields import (
    cast_fields,
    drop_fields,
    flatten_field,
    rename_fields,
    select_fields,
)
from beam_envlog.operations._converting._normalizing import normalize
from beam_envlog.operations._converting._pictures import encode_images, resize_images
from beam_envlog.operations._converting._rewards import add_returns_to_go, to_rllib, to_transitions
from beam_envlog.operations._converting._windows import stack_frames, to_steps, to_windows
from beam_envlog.operations._editing import (
    _describing,  # noqa: F401  (They register their steps.)
    _mapping,  # noqa: F401  (They register their steps.)
)
from beam_envlog.operations._editing._cutting import cut_episode, terminate_episode
from beam_envlog.operations._editing._filling import fill_field
from beam_envlog.operations._editing._resampling import resample
from beam_envlog.operations._editing._setting import set_field
from beam_envlog.operations._editing._thinning import drop_filler, keep_every, keep_steps, trim_episode
from beam_envlog.operations._picking import _ranking  # noqa: F401  (They register their steps.)
from beam_envlog.operations._picking._filtering import in_sample, matches
from beam_envlog.operations._picking._labelling import label_episode

__all__ = [
    "add_returns_to_go",
    "cast_fields",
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
