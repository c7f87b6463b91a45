"""Every score and every kind of suspect, in the order in which they are shown."""

from beam_envlog.operations._scores import _movement, _nearest, _timing, _tracking
from beam_envlog.operations._scores._score import Score, Suspect

_SCORES: tuple[Score, ...] = (
    # These are of the motion.
    _movement.IDLE,
    _movement.ROUGHNESS,
    _tracking.TRACKING_ERROR,
    _tracking.ACTION_LAG,
    _movement.JOINT_USE,
    # These are of the cameras.
    _timing.CAMERA_LAG,
    _timing.REPEATED_FRAMES,
    # This compares episodes.
    _nearest.NEAREST,
)
# These need no score. `stats` sees them as it reads.
_PLAIN_SUSPECTS = (
    Suspect("non_finite", "NaN or infinite values"),
    Suspect("duplicate", "duplicate"),
    Suspect("motionless", "never moves", may_be_trait=True),
    Suspect("frozen_camera", "frozen camera", may_be_trait=True),
    Suspect("blank_camera", "blank camera"),
    Suspect("joint_jump", "jump in a joint"),
    Suspect("stuck_joint", "stuck joint", may_be_trait=True),
    Suspect("time_gap", "gap in time", may_be_trait=True),
    Suspect("outlying_length", "outlying length"),
    Suspect("outlying_return", "outlying return"),
    Suspect("unfinished", "unfinished", may_be_trait=True),
    Suspect("empty_instruction", "empty instruction", may_be_trait=True),
)

SCORES = {score.name: score for score in _SCORES}
SUSPECTS = {kind.name: kind for kind in (*_PLAIN_SUSPECTS, *(score.suspect for score in _SCORES if score.suspect))}
