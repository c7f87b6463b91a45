"""Converts and composes rotations. SciPy does the mathematics, and is imported only when that is needed."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._model._groups import FORMS, QUATERNIONS, SMALL_ANGLE_FORMS, DimensionGroup, Groups
from beam_envlog.errors import UsageError

_MOST_RADIANS = 20  # An angle that was unwrapped may pass a few turns.
_TOLERANCE = 0.05  # A quaternion or a matrix may be this far from a true one, as rounded or filtered ones are.


def is_rotation(values: Array, form: str) -> Array:
    """Which rows hold one. The others hold NaN, or the zeros of filler and padding."""
    return np.asarray(np.isfinite(values).all(axis=1) & (values.any(axis=1) | (form in SMALL_ANGLE_FORMS)))


def decoded(values: Array, form: str) -> Any:
    """SciPy's rotations for these rows. It raises ValueError for numbers that cannot be of that form."""
    from scipy.spatial.transform import Rotation

    values = values.astype(np.float64)
    if form in QUATERNIONS:
        if (error := np.abs(np.linalg.norm(values, axis=1) - 1)).max(initial=0) > _TOLERANCE:
            raise ValueError(f"has the length {np.linalg.norm(values[error.argmax()]):.3g}, and a quaternion has 1")
        return Rotation.from_quat(_in_order(values, form, "quat_xyzw"))
    if form in SMALL_ANGLE_FORMS and (angle := np.abs(values).max(initial=0)) > _MOST_RADIANS:
        raise ValueError(f"has an angle of {angle:.4g}, which looks like degrees, and must be radians")
    if form == "rotvec":
        return Rotation.from_rotvec(values)
    if form == "euler_xyz":
        return Rotation.from_euler("xyz", values)
    matrices = values.reshape(-1, 3, 3) if form == "matrix" else _from_two_columns(values[:, :3], values[:, 3:])
    is_near = np.abs(matrices @ matrices.transpose(0, 2, 1) - np.eye(3)) <= _TOLERANCE
    if not is_near.all() or (np.linalg.det(matrices) < 0).any():
        raise ValueError("is not a rotation matrix")
    return Rotation.from_matrix(matrices)


def _from_two_columns(first: Array, second: Array) -> Array:
    """A network's output is not orthonormal, and by this form's definition is made so in this order."""
    with np.errstate(all="ignore"):
        first = first / np.linalg.norm(first, axis=1, keepdims=True)
        second = second - first * (first * second).sum(axis=1, keepdims=True)
        second = second / np.linalg.norm(second, axis=1, keepdims=True)
    return np.stack([first, second, np.cross(first, second)], axis=2)


def encoded(rotations: Any, form: str) -> Array:
    if form in QUATERNIONS:
        return _in_order(rotations.as_quat(canonical=True), "quat_xyzw", form)
    if form == "rotvec":
        return np.asarray(rotations.as_rotvec())
    if form == "euler_xyz":
        with warnings.catch_warnings(action="ignore"):  # At gimbal lock, SciPy's choice of angles is a right one.
            return np.asarray(rotations.as_euler("xyz"))
    matrices = np.asarray(rotations.as_matrix())
    return matrices.reshape(-1, 9) if form == "matrix" else matrices.transpose(0, 2, 1).reshape(-1, 9)[:, :6]


def _in_order(quaternions: Array, form: str, wanted: str) -> Array:
    return quaternions[:, [FORMS[form].index(part) for part in FORMS[wanted]]]


def identity(form: str) -> Array:
    return np.array([part == "w" or part in ("r11", "r22", "r33") for part in FORMS[form]])


def _converted(values: Array, group: DimensionGroup, form: str) -> Array:
    """Rows that hold no rotation keep their NaN or their zeros."""
    assert group.rotation
    if group.rotation == form or {group.rotation, form} == set(QUATERNIONS):
        return _in_order(values, group.rotation, form) if form in QUATERNIONS else values
    result = np.where(np.isfinite(values).all(axis=1, keepdims=True), np.zeros(len(FORMS[form])), np.nan)
    if (rows := is_rotation(values, group.rotation)).any():
        if (
            group.angle_scale != 1
            and group.rotation == "rotvec"
            and np.linalg.norm(values[rows], axis=1).max() >= np.pi
        ):
            raise ValueError("is scaled so that it passes half a turn, which only a rotation vector can hold")
        result[rows] = encoded(decoded(values[rows], group.rotation), form)
    return result


def continuous(quaternions: Array, bounds: Array) -> Array:
    """A quaternion and its negative are one rotation. Within an episode, each gets the sign nearer to the last."""
    rows = np.flatnonzero(is_rotation(quaternions, QUATERNIONS[0]))
    own, episodes = quaternions[rows], bounds.searchsorted(rows, "right")
    flips = np.cumsum(np.concatenate([[False], (own[1:] * own[:-1]).sum(axis=1) < 0]))[: len(rows)]
    result = quaternions.copy()
    result[rows[(flips - flips[episodes.searchsorted(episodes)]) % 2 == 1]] *= -1
    return result


def with_forms(
    name: str, vectors: Array, groups: Groups, forms: Mapping[str, str], bounds: Array, may_flip: bool = True
) -> Array:
    """The values for `_groups.with_forms`. New quaternions are continuous, and stored ones too if it `may_flip`
    them.
    """
    if vectors.dtype.kind not in "fiu" or vectors.ndim != 2:
        raise UsageError(f"{name} must be one vector of numbers in every step for its rotations to be converted.")
    parts = {place: vectors[:, place : place + 1] for place in range(vectors.shape[1])}
    for group in (group for group in groups if group.name in forms):
        try:
            values = _converted(vectors[:, group.dimensions], group, forms[group.name])
        except ValueError as error:
            raise wrong_form(name, group, error) from None
        parts = {place: part for place, part in parts.items() if place not in group.dimensions}
        if forms[group.name] in QUATERNIONS and (may_flip or group.rotation not in QUATERNIONS):
            values = continuous(values, bounds)
        parts[min(group.dimensions)] = values
    joined = np.concatenate([parts[place] for place in sorted(parts)], axis=1)
    return joined.astype(vectors.dtype, copy=False) if vectors.dtype.kind == "f" else joined


def wrong_form(name: str, group: DimensionGroup, error: ValueError) -> UsageError:
    return UsageError(
        f"In {name}, {group} {error}. Say what those numbers are with `SetGroups`, which in a recipe may follow a "
        "`SetField`."
    )


def composed(values: Array, group: DimensionGroup, starts: Array, counts: Array) -> Array:
    """For each start, the one rotation that its next `counts` rows make, each about the axes of a fixed frame."""
    from scipy.spatial.transform import Rotation

    assert group.rotation
    result, is_folded = values[starts].astype(np.float64), counts > 1
    is_real = is_rotation(values, group.rotation)
    if not (is_real.any() and is_folded.any()):
        return result
    turns = np.tile([0.0, 0, 0, 1], (len(values), 1))
    turns[is_real] = _true_rotations(values[is_real], group).as_quat()
    totals, has_any = turns[starts], is_real[starts]
    is_lost = np.asarray(~np.isfinite(result).all(axis=1))
    for offset in range(1, int(counts.max())):
        rows = starts[going := np.flatnonzero(counts > offset)] + offset
        totals[going] = (Rotation.from_quat(turns[rows]) * Rotation.from_quat(totals[going])).as_quat()
        has_any[going] |= is_real[rows]
        is_lost[going] |= ~np.isfinite(values[rows]).all(axis=1)
    if (is_new := is_folded & has_any).any():
        stored = Rotation.from_quat(totals[is_new]).as_rotvec() / group.angle_scale
        result[is_new] = stored if group.rotation == "rotvec" else encoded(Rotation.from_rotvec(stored), group.rotation)
    result[is_folded & is_lost] = np.nan
    return result


def _true_rotations(values: Array, group: DimensionGroup) -> Any:
    assert group.rotation
    vectors = values if group.rotation == "rotvec" else decoded(values, group.rotation).as_rotvec()
    return decoded(vectors.astype(np.float64) * group.angle_scale, "rotvec")
