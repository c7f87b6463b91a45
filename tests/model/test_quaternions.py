"""The rotations that a robot computes with NumPy alone are SciPy's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from beam_envlog._model import _rotations
from beam_envlog._model._groups import FORMS
from beam_envlog._normalizing import _quaternions
from beam_envlog._normalizing._relative import Pair

# Gimbal lock, half turns and no turn at all are where formulas break.
ANGLES = st.one_of(st.floats(-np.pi, np.pi), st.sampled_from([0, 1e-9, np.pi / 2, -np.pi / 2, np.pi, np.pi / 2 - 1e-7]))
TURNS = st.lists(st.tuples(ANGLES, ANGLES, ANGLES), min_size=2, max_size=2).map(
    lambda own: Rotation.from_euler("xyz", own)
)
EVERY_FORM = st.sampled_from(list(FORMS))


def assert_same_turns(values, form, wanted, tolerance=1e-6):
    assert (_rotations.decoded(values, form) * wanted.inv()).magnitude().max() < tolerance


@settings(max_examples=300, deadline=None)
@given(TURNS, TURNS, EVERY_FORM, EVERY_FORM, st.booleans())
def test_relative_rotations_are_those_of_scipy_and_can_be_undone(actions, states, form, state_form, is_unwrapped):
    pair = Pair("action", (), "state", (), form, state_form, is_unwrapped)
    own, origin = _rotations.encoded(actions, form), _rotations.encoded(states, state_form)
    relative = pair.relative(own, origin)
    assert_same_turns(relative, form, actions * states.inv())
    assert_same_turns(pair.absolute(relative, origin), form, actions)


@pytest.mark.parametrize("form", FORMS)
def test_the_numbers_are_scipys_too(form):
    turns = Rotation.random(200, 0)
    np.testing.assert_allclose(_quaternions.encoded(-turns.as_quat(), form), _rotations.encoded(turns, form), atol=1e-9)


@pytest.mark.parametrize("form", ["quat_xyzw", "matrix", "6d"])
def test_a_policys_rough_numbers_give_the_nearest_rotation(form):
    rough = 1.3 * _rotations.encoded(Rotation.random(200, 0), form)
    rough += np.random.default_rng(0).normal(0, 0.1, rough.shape)
    if form == "matrix":
        left, _, right = np.linalg.svd(rough.reshape(-1, 3, 3))
        wanted = Rotation.from_matrix(left @ right)
    else:
        wanted = _rotations.decoded(rough, form) if form == "6d" else Rotation.from_quat(rough)
    assert_same_turns(_quaternions.decoded(rough, form), "quat_xyzw", wanted)


@pytest.mark.parametrize("form", ["quat_xyzw", "matrix", "6d"])
def test_padding_stays_zeros_and_nan_stays_nan(form):
    pair, turn = Pair("action", (), "state", (), form, form), _rotations.encoded(Rotation.random(1, 0), form)[0]
    own, origin = np.array([0 * turn, np.nan * turn, turn]), np.array([turn, turn, 0 * turn])
    np.testing.assert_allclose(relative := pair.relative(own, origin), own, atol=1e-12)
    np.testing.assert_allclose(pair.absolute(relative, origin), own, atol=1e-12)
