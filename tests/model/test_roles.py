import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli

from beam_envlog import Episode, UsageError, open_episodes, operations, write_episodes
from beam_envlog._model._picture_layout import Layout

ROWS = 3
RANDOM = np.random.default_rng(0)


def numbers(*shape, dtype="f4"):
    return RANDOM.normal(size=(ROWS, *shape)).astype(dtype)


def pixels(*shape, dtype="u1"):
    return RANDOM.integers(0, 256, (ROWS, *shape)).astype(dtype)


def stored(tmp_path, **steps):
    write_episodes([Episode(steps)], tmp_path / "source")
    return open_episodes(tmp_path / "source")


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("img", pixels(16, 24, 3), "camera"),
        ("head", pixels(3, 16, 24), "camera"),
        ("stack", pixels(4, 84, 84), "camera"),
        ("stack", pixels(9, 32, 32), "camera"),
        ("stack", pixels(2, 16, 24, 3), "camera"),
        ("stack", pixels(16, 24, 3, 2), "camera"),
        ("x", pixels(16, 24, 3, dtype="f4"), "camera"),
        ("x", pixels(3, 16, 24) / 255, "camera"),
        ("wrist_depth", numbers(16, 24), "depth"),
        ("x", numbers(16, 24, 1), "depth"),
        ("segmentation", pixels(16, 24, 1), "depth"),
        ("x", numbers(16, 24, 3), None),
        ("point_map", pixels(16, 24, 3) / 255, None),
        ("points", numbers(512, 3), None),
        ("tactile", pixels(16, 16), None),
        ("grid", pixels(7, 7, 3), None),
        ("covariance", numbers(12, 12), None),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_a_picture_is_known_however_it_is_stored(name, values, role):
    assert Episode({"observation": {name: values}}).roles.get(f"observation/{name}") == role


@pytest.mark.parametrize(
    ("steps", "state"),
    [
        ({"observation": numbers(4)}, ["observation"]),
        ({"observation": {"state": numbers(4), "effort": numbers(4)}}, ["observation/state"]),
        ({"observation": {"agent_pos": numbers(2), "goal": numbers(2)}}, ["observation/agent_pos"]),
        ({"state": numbers(5), "keypoint": numbers(9, 2), "n_contacts": numbers(1)}, ["state"]),
        ({"joints": numbers(5), "timestamp": numbers(), "reward": numbers()}, ["joints"]),
        (
            {
                "observation": {"b": numbers(), "a": numbers(2), "natural_language_embedding": numbers(9)},
                "x": numbers(2),
            },
            ["observation/a", "observation/b"],
        ),
    ],
)
def test_the_state_is_found(steps, state):
    assert Episode(steps | {"action": numbers(2)}).roles == dict.fromkeys(state, "state") | {"action": "action"}


def test_the_user_overrules_and_outputs_keep_it(tmp_path, out):
    seen = {"state": numbers(2), "effort": numbers(2), "grid": pixels(8, 8, 3)}
    stored(tmp_path, observation=seen, action=numbers(2), target=numbers(2))
    roles = "observation/effort=state,observation/grid=none,action=none,target=action"
    for format_ in ("parquet", "tfrecord"):
        cli("convert", tmp_path / "source", "-o", out / format_, "--format", format_, "--role", roles)
        wanted = {"observation/effort": "state", "observation/state": "state", "target": "action"}
        assert open_episodes(out / format_)[0].roles == wanted
    assert "observation/effort float32 [2] state" in " ".join(cli("inspect", out / "parquet").stdout.split())


def test_a_guessed_state_gives_way(tmp_path):
    episodes = stored(tmp_path, observation={"a": numbers(2), "b": numbers(2), "c": numbers(2)})
    assert episodes.apply(role={"observation/b": "state"})[0].roles == {"observation/b": "state"}
    assert list(episodes.apply(role={"observation/b": "none"})[0].roles) == ["observation/a", "observation/c"]
    assert episodes.apply(set="observation/state=observation.a")[0].roles == {"observation/state": "state"}
    assert episodes.apply(rename="observation/a=observation/state")[0].roles == {"observation/state": "state"}


def test_roles_follow_other_names(tmp_path):
    episodes = stored(
        tmp_path, observation={"state": numbers(2), "depth": numbers(8, 8), "v": numbers(2)}, action=numbers(2)
    )
    renamed = episodes.apply(rename={"observation/state": "q", "observation/depth": "d", "action": "u"})
    assert renamed[0].roles == {"q": "state", "d": "depth", "u": "action"}


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"action": "camera"}, "holds no pictures"),
        ({"action": "stat"}, "Did you mean 'state'"),
        ({"acton": "none"}, "'action'"),
    ],
)
def test_a_role_that_cannot_be_is_refused(tmp_path, roles, message):
    with pytest.raises(UsageError, match=message):
        stored(tmp_path, action=numbers(2)).apply(role=roles)[0]


def test_transitions_have_what_follows_a_state_outside_the_observation():
    steps = {"state": numbers(2), "img": pixels(8, 8, 3), "action": numbers(2)}
    episode = Episode(steps | {"reward": numbers()}, ending="terminated")
    transitions = operations.to_transitions(episode)
    for name in ("state", "img"):
        np.testing.assert_array_equal(transitions.steps[f"next_{name}"], steps[name][[1, 2, 2]])
    assert transitions.roles == {"state": "state", "action": "action", "img": "camera", "next_img": "camera"}
    np.testing.assert_array_equal(operations.to_rllib(episode).steps["new_obs"], steps["state"][[1, 2, 2]])


@given(
    st.sampled_from([(), (1,), (3,), (4,), (9,), (2, 3), (5, 1)]),
    st.sampled_from([(), (1,), (3,), (6,), (3, 2), (1, 4)]),
)
def test_frames_come_back_in_their_layout(before, after):
    values = RANDOM.integers(0, 256, (*before, 20, 30, *after))
    layout = Layout.of(values.shape)
    assert layout == (before, 20, 30, after, False)
    frames = layout.frames(values)
    assert frames.shape == (layout.num_frames, 20, 30, layout.channels)
    np.testing.assert_array_equal(layout.restored(frames), values)
    smaller = values[(slice(None),) * len(before) + (slice(5), slice(7))]
    np.testing.assert_array_equal(layout.restored(frames[:, :5, :7]), smaller)


def test_the_newest_frame_of_a_stack_is_the_last():
    frames = RANDOM.integers(0, 256, (3, 20, 30, 3))
    first = frames.transpose(0, 3, 1, 2)
    for stack in (frames, first, np.concatenate(first), np.concatenate(frames, -1), np.stack(frames, -1)):
        np.testing.assert_array_equal(Layout.of(stack.shape).frames(stack), frames)


@pytest.mark.parametrize(
    ("axis", "options"), [(0, {"format": "lerobot", "video": "none"}), (-1, {"format": "tfrecord", "preset": "vla"})]
)
def test_three_grey_frames_are_no_colour_picture(out, axis, options):
    frames = pixels(16, 24)
    episode = Episode(
        {"observation": {"eye": frames, "state": numbers(2)}, "action": numbers(2)}, metadata={"task": "t"}
    )
    write_episodes([operations.stack_frames(episode.replace(fps=10), 3, "observation/eye", axis)], out, **options)
    seen = open_episodes(out)[0].steps["observation"]
    seen = seen.get("images", seen)
    for age, name in enumerate(("eye", "eye_before_1", "eye_before_2")):
        np.testing.assert_array_equal(np.atleast_3d(seen[name][2])[..., 0], frames[2 - age])


def test_cameras_of_two_scales_are_not_merged(tmp_path, out):
    for name, scale in (("a", 1), ("b", 255)):
        write_episodes([Episode({"img": pixels(8, 8, 3) / scale}, id=name)], tmp_path / name)
    with pytest.raises(UsageError, match=r"from 0 to 1 in .*b, and to 255 in .*a"):
        write_episodes(open_episodes([tmp_path / "a", tmp_path / "b"]), out)
