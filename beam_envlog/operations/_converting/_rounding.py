"""Tells rounding to float32 that loses the last digits from rounding that loses the signal."""

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog.errors import UsageError

_LARGE = 1e4  # A joint that is all but still also varies in its last digits, and loses nothing that matters.
_NOISE = 1e-14  # A step of less than this share of the value is float64's own rounding.
_MOST_BLURRED = 0.25  # Rounding may blur at most this share of an episode's steps.


def require_harmless_rounding(name: str, values: Array, bounds: Array, who: str) -> None:
    """Raises if a dimension moves in steps that are too fine for float32, as a time stamp does, or is too large."""
    if values.dtype == object or not values.size or not (np.abs(values) >= _LARGE).any():
        return
    table = values.reshape(len(values), -1).astype(np.float64, copy=False)
    with np.errstate(all="ignore"):
        rounded, size = table.astype(np.float32), np.abs(table)
        steps = np.abs(np.diff(table, axis=0, prepend=table[:1]))
        steps[bounds[:-1]] = 0
        moves = steps > _NOISE * size
        blurred = moves & (size >= _LARGE) & (rounded != table) & (steps < 4 * np.spacing(np.abs(rounded)))
        counts = (np.add.reduceat(marks, bounds[:-1], dtype=np.int64) for marks in (blurred, moves))
        is_ruined = (next(counts) > _MOST_BLURRED * next(counts)).any()
    if is_ruined or (np.isinf(rounded) & np.isfinite(table)).any():
        raise UsageError(
            f"{who} stores float32, which would ruin {name}: its values near {np.nanmax(size):.4g} could not be told "
            "apart. Leave it out with `DropFields`, subtract its first value with `SetField`, or accept the loss with "
            "`CastFields`."
        )
