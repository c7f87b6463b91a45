"""Makes the steps of an episode of streams that come as times in seconds and values, for `Episode.from_streams`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _images, _roles, _rows, _streams, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import FLAGS, TIMESTAMP
from beam_envlog._model._streams import LATEST_TIME, NO_TIME, SECOND, Stream, Timeline
from beam_envlog.errors import DamageError, UsageError, _suggestion

_MOST_ROUNDING = 1e-4
_FINE_SPACING = 1e-3  # Floats that are no further apart than so many seconds will do for any times.


def aligned_steps(
    streams: Mapping[str, tuple[Any, Any]],
    clock: str | float | None,
    max_age: float | None,
    latency: Mapping[str, float],
    held: Iterable[str],
    terminated: bool,
) -> tuple[dict[str, Any], dict[str, Any], float | None]:
    """The steps, the metadata that tells of the aligning, and the rate."""
    held = _tree.as_names(held)
    _check_names(streams, [*latency, *held])
    timed, values, rounding = {}, {}, 0
    for name, pair in streams.items():
        seconds, values[name] = _checked(name, pair)
        times, own_rounding = _nanoseconds(name, seconds)
        is_text = len(times) > 0 and isinstance(values[name][0], str)
        is_held = is_text or _tree.is_within(name, [_roles.ACTION, *held])
        timed[name], rounding = Stream(times, is_held, latency.get(name, 0.0)), max(rounding, own_rounding)
    if clock is None:
        cameras = (name for name, own in values.items() if len(own) and _is_camera(name, own[0]))
        if (clock := next(cameras, None)) is None:
            raise UsageError("No stream is a camera, so give `clock=`: the name of a stream, or rows a second.")
    rewards = [name for name, own in timed.items() if _streams.is_reward(name) and not own.is_held]
    bounding = {name: own for name, own in timed.items() if name not in rewards or name == clock}
    timeline = Timeline(bounding or timed, clock, max_age, rounding)
    alignment = timeline.aligned()
    steps: dict[str, Any] = {}
    for name, stream in timed.items():
        *groups, leaf = name.split("/")
        place = steps
        for group in groups:
            place = place.setdefault(group, {})
        if name in rewards:
            place[leaf] = _rewards(name, stream, values[name], alignment.times, rounding)
        else:
            place[leaf] = _column(values[name], alignment.taken[name])
    flags = _rows.new_flags(np.array([0, len(alignment.times)]), np.array([terminated]))
    return steps | {TIMESTAMP: alignment.seconds, **flags}, alignment.metadata, timeline.fps


def _check_names(streams: Mapping[str, Any], mentioned: Iterable[str]) -> None:
    if not isinstance(streams, Mapping) or not all(isinstance(name, str) and all(name.split("/")) for name in streams):
        raise UsageError("Streams are a dict such as {'observation/state': (times, values)}.")
    for name in streams:
        if _tree.is_within(name, [TIMESTAMP, *FLAGS]):
            raise UsageError(f"The field {name} is made by aligning. Give its stream another name.")
        if inner := [other for other in streams if other.startswith(f"{name}/")]:
            raise UsageError(f"{name} cannot be both a stream and the group of {inner[0]}. Rename one of them.")
    for name in mentioned:
        if name not in streams:
            raise UsageError(f"{name!r} is none of the streams. {_suggestion(name, streams)}")


def _checked(name: str, pair: Any) -> tuple[Array, Any]:
    try:
        times, values = pair
        seconds, values = np.asarray(times), values if isinstance(values, np.ndarray) else list(values)
        is_pair = seconds.ndim == 1 and seconds.dtype.kind in "iuf" and not isinstance(pair[1], Mapping | str | bytes)
        count = len(values)
    except (TypeError, ValueError, KeyError):
        is_pair = False
    if not is_pair:
        raise UsageError(f"The stream {name} must be a pair: its times in seconds, and a list or array of values.")
    if count != len(seconds):
        raise UsageError(f"The stream {name} has {len(seconds)} times and {count} values. Give one time for each.")
    return seconds, values


def _nanoseconds(name: str, seconds: Array) -> tuple[Array, int]:
    """The times, and how far their floats may be off."""
    wide = seconds.astype(np.float64)
    is_time = np.abs(wide) < LATEST_TIME // SECOND
    if 2 * is_time.sum() < len(wide):
        raise UsageError(f"The times of {name}, such as {wide[~is_time][0]:g}, are not seconds. Convert them.")
    if seconds.dtype.kind == "f" and len(wide):
        _check_precision(name, seconds[is_time])
    fraction, whole = np.modf(np.where(is_time, wide, 0))
    times = whole.astype(np.int64) * SECOND + np.rint(fraction * SECOND).astype(np.int64)
    spacing = 0.0
    if seconds.dtype.kind == "f" and len(wide):
        spacing = float(np.spacing(np.median(np.abs(seconds[is_time]))))
    return np.where(is_time, times, NO_TIME), 1 + int(min(4 * spacing, _MOST_ROUNDING) * SECOND)


def _check_precision(name: str, seconds: Array) -> None:
    """Times that were float32 once still show it: they fit that type, and most are equal."""
    step = float(np.median(np.diff(np.sort(seconds)))) if len(seconds) > 1 else None
    if step == 0 and seconds.itemsize > 4 and (seconds.astype(np.float32) == seconds).all():
        seconds = seconds.astype(np.float32)
    if (spacing := float(np.spacing(np.median(np.abs(seconds))))) > max(_FINE_SPACING, (step or 0) / 10):
        raise UsageError(
            f"The times of {name} have been rounded to {seconds.dtype.name}, which at their size has steps of "
            f"{spacing:g} seconds. Keep them in float64 from the start, or count them from the episode's beginning."
        )


def _rewards(name: str, stream: Stream, values: Any, rows: Array, rounding: int) -> Array:
    column = _column(values, np.arange(len(values))) if len(values) else np.zeros(0)
    if not isinstance(column, np.ndarray) or column.dtype.kind not in "biuf":
        raise UsageError(f"The values of {name} are summed, so they must be numbers of one shape. Give a stream each.")
    positions, places = _streams.earning_rows(stream.times, rows + round(stream.latency * SECOND), rounding)
    if len(values) and not len(positions):
        raise DamageError(f"{name} has no time within the rows. Leave it out, or correct its times.")
    return _streams.summed(column[positions], places, len(rows))


def _is_camera(name: str, value: Any) -> bool:
    return _roles.picture_role(name, _as_value(value)) == _roles.CAMERA


def _as_value(value: Any) -> Any:
    """A JPEG or PNG file stays encoded."""
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
        return _images.of_file(data) if data.startswith((b"\xff\xd8\xff", b"\x89PNG")) else data
    return value


def _column(values: Any, taken: Array) -> Any:
    if isinstance(values, np.ndarray) and values.dtype.kind not in "OS":
        return values[taken]
    used = {position: _as_value(values[position]) for position in np.unique(taken).tolist()}
    return _columns.from_values([used[position] for position in taken.tolist()])
