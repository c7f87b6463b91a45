"""Rotations of every form as quaternions, with the scalar last and any leading axes.

A robot need not have SciPy, which does this everywhere else. The tests hold the two to each other.
"""

from typing import Any

import numpy as np
import numpy.typing as npt

from beam_envlog._model._groups import QUATERNIONS, SMALL_ANGLE_FORMS

Array = npt.NDArray[Any]
_IDENTITY = np.array([0.0, 0, 0, 1])
_BLANK = 1e-3  # Padding that was scaled and had back is within this of zero.
_SQUARINGS = 6


def is_blank(values: Array, form: str) -> Array:
    """Which hold the zeros of padding, in a form in which those are no rotation. It keeps the last axis."""
    return np.asarray((np.abs(values) < _BLANK).all(axis=-1, keepdims=True) & (form not in SMALL_ANGLE_FORMS))


def decoded(values: Array, form: str) -> Array:
    """A policy's numbers are only near a rotation, and give the nearest one. Padding gives no turn."""
    with np.errstate(all="ignore"):
        if form in QUATERNIONS:
            found = values if form == "quat_xyzw" else np.roll(values, -1, axis=-1)
        elif form == "rotvec":
            half = _length(values) / 2
            found = np.concatenate([values * np.sinc(half / np.pi) / 2, np.cos(half)], axis=-1)
        elif form == "euler_xyz":
            (cr, cp, cy), (sr, sp, sy) = _parts(np.cos(values / 2)), _parts(np.sin(values / 2))
            x, y = sr * cp * cy - cr * sp * sy, cr * sp * cy + sr * cp * sy
            found = np.stack([x, y, cr * cp * sy - sr * sp * cy, cr * cp * cy + sr * sp * sy], axis=-1)
        else:
            found = _nearest_to_matrix(values if form == "matrix" else _from_two_columns(values))
        return np.where(is_blank(values, form), _IDENTITY, found / _length(found))


def encoded(quaternions: Array, form: str) -> Array:
    """In the usual range: the scalar is not negative, no angle is beyond half a turn, and no pitch beyond a quarter."""
    quaternions = np.where(quaternions[..., 3:] < 0, -quaternions, quaternions)
    if form in QUATERNIONS:
        return quaternions if form == "quat_xyzw" else np.roll(quaternions, 1, axis=-1)
    if form == "rotvec":
        half = np.arctan2(_length(quaternions[..., :3]), quaternions[..., 3:])
        return np.asarray(2 * quaternions[..., :3] / np.sinc(half / np.pi))
    x, y, z, w = _parts(quaternions)
    if form == "euler_xyz":
        # Half the sum and half the difference of yaw and roll stay accurate up to gimbal lock.
        plus, minus = np.arctan2(z + x, w - y), np.arctan2(z - x, w + y)
        pitch = 2 * np.arctan2(np.hypot(z - x, w + y), np.hypot(z + x, w - y)) - np.pi / 2
        return np.stack([_wrapped(plus - minus), pitch, _wrapped(plus + minus)], axis=-1)
    columns = (
        (1 - 2 * (y * y + z * z), 2 * (x * y + z * w), 2 * (x * z - y * w)),
        (2 * (x * y - z * w), 1 - 2 * (x * x + z * z), 2 * (y * z + x * w)),
        (2 * (x * z + y * w), 2 * (y * z - x * w), 1 - 2 * (x * x + y * y)),
    )
    lines = columns[:2] if form == "6d" else tuple(zip(*columns))
    return np.stack([part for line in lines for part in line], axis=-1)


def encoded_near(quaternions: Array, form: str, near: Array) -> Array:
    """Of all the numbers that stand for each rotation, those that are nearest to `near`."""
    usual = encoded(quaternions, form)
    if form in QUATERNIONS:
        return np.where((usual * near).sum(axis=-1, keepdims=True) < 0, -usual, usual)
    if form == "rotvec":
        along = np.where(_length(usual) > 0, usual, near)
        axis = along / np.maximum(_length(along), np.finfo(float).tiny)
        turns = np.rint(((near - usual) * axis).sum(axis=-1, keepdims=True) / (2 * np.pi))
        return np.asarray(usual + 2 * np.pi * turns * axis)
    if form == "euler_xyz":
        first, second = (_wrapped(own - near) for own in (usual, usual * [1, -1, 1] + np.pi))
        return np.asarray(near + np.where(_length(second) < _length(first), second, first))
    return usual


def product(later: Array, earlier: Array) -> Array:
    """The turn that the two make, each about the axes of a fixed frame."""
    (a, b, c, d), (x, y, z, w) = _parts(later), _parts(earlier)
    vector = d * x + a * w + b * z - c * y, d * y - a * z + b * w + c * x, d * z + a * y - b * x + c * w
    return np.stack([*vector, d * w - a * x - b * y - c * z], axis=-1)


def inverse(quaternions: Array) -> Array:
    return np.asarray(quaternions * [-1, -1, -1, 1])


def _parts(values: Array) -> list[Array]:
    return [values[..., place] for place in range(values.shape[-1])]


def _length(values: Array) -> Array:
    return np.asarray(np.sqrt(np.square(values).sum(axis=-1, keepdims=True)))


def _wrapped(angles: Array) -> Array:
    return np.asarray(angles - 2 * np.pi * np.rint(angles / (2 * np.pi)))


def _from_two_columns(values: Array) -> Array:
    first, second = values[..., :3] / _length(values[..., :3]), values[..., 3:]
    second = second - first * (first * second).sum(axis=-1, keepdims=True)
    second = second / _length(second)
    return np.stack([first, second, np.cross(first, second)], axis=-1).reshape(*values.shape[:-1], 9)


def _nearest_to_matrix(values: Array) -> Array:
    """Bar-Itzhack's method. The quaternion is the first eigenvector of this table, which squaring brings out."""
    a, b, c, d, e, f, g, h, i = _parts(values * np.sqrt(3) / _length(values))
    rows = (
        (1 + a - e - i, b + d, c + g, h - f),
        (b + d, 1 - a + e - i, f + h, c - g),
        (c + g, f + h, 1 - a - e + i, d - b),
        (h - f, c - g, d - b, 1 + a + e + i),
    )
    table = np.stack([part for row in rows for part in row], axis=-1).reshape(*values.shape[:-1], 4, 4) / 4
    for _ in range(_SQUARINGS):
        table = table @ table
    largest = table.diagonal(axis1=-2, axis2=-1).argmax(axis=-1)
    return np.take_along_axis(table, largest[..., None, None], axis=-2)[..., 0, :]
