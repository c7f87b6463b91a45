"""Relative and scaled samples, and the way back to the robot's values."""

import itertools
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support import ROOT, cli

from beam_envlog import Episode, Normalizer, UsageError, open_episodes, write_episodes
from beam_envlog._model import _rotations
from beam_envlog._model._groups import FORMS
from beam_envlog._training import _normalizing

STATE = "observation/state"
FIELDS = {"observation": 0, "action": range(4), "source": 0}
JOINTS = "arm=0:3 absolute, gripper=3:4 absolute"
MIX = ROOT / "examples" / "mix"


def episode(state, action, groups=None, **more):
    made = Episode({"observation": {"state": state}, "action": action}, **more)
    return made if groups is None else made.replace(groups=groups)


def arm(seed, centre=0.0, dtype=np.float32):
    """Its third joint never moves."""
    rng = np.random.default_rng(seed)
    state = centre + rng.normal(size=(12, 4)).cumsum(axis=0)
    action = state + rng.normal(size=(12, 4))
    state[:, 2] = action[:, 2] = 7.3
    return episode(state.astype(dtype), action.astype(dtype))


@pytest.fixture(scope="module")
def arms(tmp_path_factory):
    root = tmp_path_factory.mktemp("arms")
    write_episodes([arm(seed) for seed in range(3)], root / "alice")
    write_episodes([arm(seed, 50, np.float64) for seed in range(3, 5)], root / "bob")
    return root


def stored(folder, *episodes, groups=None):
    write_episodes(episodes, folder)
    return open_episodes(folder).apply(source_groups=groups) if groups else open_episodes(folder)


def whole(samples):
    every = list(samples)
    return {name: np.array([own[name] for own in every]) for name in every[0]}


@pytest.mark.parametrize(
    ("relative", "method", "per_source"),
    [
        own
        for own in itertools.product([False, True, "0:2"], [None, "standard", "quantile"], [False, True])
        if any(own[:2])
    ],
)
def test_the_statistics_are_of_the_samples_and_invert_undoes_all(relative, method, per_source, arms, tmp_path):
    episodes = open_episodes([arms / "alice", arms / "bob"])
    episodes, fields = episodes.apply(source_groups=JOINTS) if relative is True else episodes, FIELDS | {STATE: [-1, 0]}
    samples = episodes.samples(fields, relative=relative, normalize=method, per_source=per_source)
    raw, found, places = whole(episodes.samples(fields)), whole(samples), {False: 0, True: 3, "0:2": 2}[relative]
    wanted = {name: raw[name].astype(float) for name in (STATE, "action")}
    wanted["action"][..., :places] -= wanted[STATE][:, 1:, :places]
    for name, values in wanted.items():
        for own in [raw["source"] == s for s in set(raw["source"])] if per_source else [slice(None)]:
            real = values[own][~raw[f"{name}_is_pad"][own]]
            low, high = np.quantile(real, [0.01, 0.99], axis=0)
            scales = {
                None: (0, 1),
                "standard": (real.mean(0), real.std(0)),
                "quantile": ((low + high) / 2, (high - low) / 2),
            }
            centre, spread = scales[method]
            np.testing.assert_allclose(
                found[name][own], (values[own] - centre) / np.where(spread > 1e-6, spread, 1), atol=1e-4
            )

    samples.normalizer.save(tmp_path / "norm.json")
    loaded = Normalizer.load(tmp_path / "norm.json")
    assert loaded == samples.normalizer and str(arms) not in (tmp_path / "norm.json").read_text()
    batch = next(samples.batches(16))
    rows = 12 * batch["episode_index"] + batch["step_index"]
    for name in wanted:
        np.testing.assert_allclose(loaded.invert(batch)[name], raw[name][rows], atol=2e-5)
        np.testing.assert_allclose(
            loaded.invert(pickle.loads(pickle.dumps(samples))[40])[name], raw[name][40], atol=2e-5
        )
    seen = loaded.apply({STATE: raw[STATE][40], "source": "bob"})
    np.testing.assert_allclose(
        loaded.invert(seen | {"action": found["action"][40, :2]})["action"], raw["action"][40, :2], atol=2e-5
    )
    again = episodes.samples(fields, normalize=loaded, relative=relative)
    np.testing.assert_array_equal(whole(again)["action"], found["action"])


@pytest.mark.parametrize(("form", "state_form"), list(zip(FORMS, [*list(FORMS)[1:], "quat_xyzw"])))
def test_rotations_compose_with_the_state_wherever_and_however_it_has_them(form, state_form, tmp_path):
    rng, turns, poses = np.random.default_rng(0), Rotation.random(9, 1), Rotation.random(9, 2)
    action = np.hstack([rng.normal(size=(9, 3)), _rotations.encoded(turns, form)])
    state = np.hstack([_rotations.encoded(poses, state_form), rng.normal(size=(9, 3))])
    width = len(FORMS[state_form])
    groups = (
        f"action.place=0:3 absolute, action.turn=3:{action.shape[1]} absolute {form}, "
        f"state.turn=0:{width} absolute {state_form}, state.place={width}:{width + 3} absolute"
    )
    episodes = stored(tmp_path / "in", episode(state, action), groups=groups)
    chunk = episodes.samples(FIELDS, relative=True)[2]["action"]
    np.testing.assert_allclose(chunk[:, :3], action[2:6, :3] - state[2, width:])
    np.testing.assert_allclose(chunk[:, 3:], _rotations.encoded(turns[2:6] * poses[2].inv(), form), atol=1e-9)
    samples = episodes.samples(FIELDS, relative=True, normalize="quantile")
    np.testing.assert_allclose(samples.normalizer.invert(whole(samples))["action"][:, 0], action, atol=1e-9)


@pytest.mark.parametrize("form", ["quat_wxyz", "rotvec", "euler_xyz"])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_rotation_past_half_a_turn_comes_back_as_the_robot_has_it(form, is_wrapped, tmp_path):
    angles = np.linspace(2.75, 3.6, 12)[:, None]
    values = angles * [0, 0, 1]
    if is_wrapped:
        values = _rotations.encoded(Rotation.from_rotvec(values), form)
    elif form == "quat_wxyz":
        values = np.hstack([np.cos(angles / 2), np.sin(values / 2)])
    groups = f"turn=0:{values.shape[1]} absolute {form}"
    episodes = stored(tmp_path / "in", episode(values[:-1].astype("f4"), values[1:].astype("f4")), groups=groups)
    samples = episodes.samples(FIELDS, relative=True, normalize="standard")
    np.testing.assert_allclose(samples.normalizer.invert(whole(samples))["action"][:, 0], values[1:], atol=1e-5)


def test_rounding_is_not_blown_up_and_a_constant_that_moves_comes_back(tmp_path):
    state = np.random.default_rng(0).normal(100, 20, (30, 2)).astype("f4") * [1, 0]
    episodes = stored(tmp_path / "in", episode(state.astype("f4"), (state + 0.1).astype("f4")))
    for method in ("standard", "quantile"):
        samples = episodes.samples([STATE, "action"], relative="0:2", normalize=method)
        assert np.abs(whole(samples)["action"]).max() < 1e-4
        given = {STATE: [1e3, 5.0], "action": [1e3 + 2, 9.0]}
        back = samples.normalizer.invert(samples.normalizer.apply(given))
        np.testing.assert_allclose([back[STATE], back["action"]], list(given.values()), rtol=1e-6)


def test_held_out_splits_give_no_statistics(tmp_path):
    write_episodes([arm(seed, 10 * seed) for seed in range(12)], tmp_path / "in", splits={"train": 0.5, "val": 0.5})
    trained = open_episodes(tmp_path / "in").samples(FIELDS, normalize="standard").normalizer
    assert (
        open_episodes(tmp_path / "in", split=["train", "val"]).samples(FIELDS, normalize="standard").normalizer
        == trained
    )
    held = open_episodes(tmp_path / "in", split="val")
    with pytest.raises(UsageError, match="all held out"):
        held.samples(FIELDS, normalize="standard")
    np.testing.assert_array_equal(
        held.samples(FIELDS, normalize=trained)[0][STATE], trained.apply(held.samples(FIELDS)[0])[STATE]
    )


def test_of_many_samples_an_even_spread_is_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(_normalizing, "_MOST_VALUES", 1)
    rising = np.linspace(0, 1, 40_000)[:, None]
    samples = stored(tmp_path / "in", episode(rising, rising)).samples(["action"], normalize="quantile")
    np.testing.assert_allclose(samples.normalizer.apply({"action": [[0.01], [0.99]]})["action"], [[-1], [1]], atol=1e-3)


def test_named_dimensions_find_their_state_and_integers_do_not_wrap(tmp_path):
    state, action = np.array([[10, 200], [20, 100]], np.uint8), np.array([[150, 11], [90, 25]], np.uint8)
    named = episode(state, action).replace(names={STATE: ["elbow", "wrist"], "action": ["wrist", "elbow"]})
    assert stored(tmp_path / "in", named).samples(FIELDS, relative="0:2")[0]["action"][:2].tolist() == [
        [-50, 1],
        [-110, 15],
    ]


def test_stacked_rows_are_not_made_relative_in_part(tmp_path):
    episodes = stored(tmp_path / "in", episode(np.ones((5, 3)), np.ones((5, 2, 3))))
    with pytest.raises(UsageError, match="needs one vector"):
        episodes.samples(FIELDS, relative="0:3")


def test_each_robot_of_a_mix_keeps_its_padding():
    episodes = open_episodes(recipe=MIX / "recipe.yaml")
    with pytest.raises(UsageError, match="per_source=True"):
        episodes.samples(FIELDS, relative=True)
    samples = episodes.samples({STATE: 0, "action": range(4)}, relative=True, normalize="standard", per_source=True)
    raw, found = whole(episodes.samples(FIELDS)), whole(samples)
    assert not found["action"][:, :, 24:][np.char.endswith(found["source"], "lift.hdf5")].any()
    np.testing.assert_allclose(samples.normalizer.invert(found)["action"], raw["action"], atol=1e-5)


@pytest.mark.parametrize(
    ("groups", "fields", "options", "cause"),
    [
        (None, FIELDS, {"relative": True}, "Nothing says which dimensions"),
        (None, FIELDS, {"relative": "0:5"}, "has only 0:4"),
        (None, FIELDS, {"relative": "3:1"}, "relative is True, or dimensions"),
        (None, FIELDS, {"normalize": "minmax"}, "normalize is 'standard' or 'quantile'"),
        (None, FIELDS, {"per_source": True}, "does nothing without"),
        (None, ["source"], {"normalize": "standard"}, "none is asked for"),
        (JOINTS, ["action"], {"relative": True}, "Ask for observation/state too"),
        (JOINTS, {STATE: -1, "action": 0}, {"relative": True}, "with offset 0"),
        ("action.arm=0:3 delta", FIELDS, {"relative": "0:3"}, "a change already"),
        ("action.arm=0:3 delta", FIELDS, {"relative": True}, "No dimension of the action is absolute"),
        ("action.arm=0:3 absolute", FIELDS, {"relative": True}, "no counterpart of action's arm"),
        ("state.speed=0:3 velocity", FIELDS, {"relative": "0:3"}, "which is something else"),
        ("state.turn=0:4 quat_xyzw", FIELDS, {"relative": "0:3"}, "which is something else"),
        ("turn=0:3 absolute rotvec", FIELDS, {"relative": "0:2"}, "is one rotation"),
        ("turn=0:4 absolute quat_xyzw", FIELDS, {"relative": True}, "a quaternion has 1"),
    ],
)
def test_what_would_mislead_the_policy_is_refused(groups, fields, options, cause, arms):
    episodes = open_episodes(arms / "alice")
    with pytest.raises(UsageError, match=cause):
        (episodes.apply(source_groups=groups) if groups else episodes).samples(fields, **options)


def test_a_normalizer_refuses_what_it_was_not_made_for(arms, tmp_path):
    episodes = open_episodes(arms / "alice").apply(names={"action": "a,b,c,d"})
    normalizer = episodes.samples(FIELDS, relative="0:3", normalize="standard", per_source=True).normalizer
    state, chunk = np.zeros((2, 4)), np.zeros((3, 5, 4))
    for values, cause in [
        ({"state": state}, "None of the fields"),
        ({STATE: state}, "Give 'source' too"),
        ({STATE: state, "source": "carol"}, "not one of the sources"),
        ({STATE: state, "source": ["alice"] * 3}, "3 sources are given"),
        ({STATE: state[:, :3], "source": "alice"}, "a row had"),
        ({"action": chunk, "source": "alice"}, "Give that too"),
        ({STATE: state, "action": chunk, "source": "alice"}, "the same leading axes"),
    ]:
        with pytest.raises(UsageError, match=cause):
            normalizer.invert(values)
    for own, fields, options, cause in [
        (episodes, FIELDS, {"relative": "0:2"}, "other relative dimensions"),
        (episodes, FIELDS | {STATE: [-1, 0]}, {}, "the offsets that it had"),
        (open_episodes(arms / "alice").apply(names={"action": "b,a,c,d"}), FIELDS, {}, "with the dimensions"),
        (episodes.apply(source_groups="action.arm=0:3 delta"), FIELDS, {}, "a change already"),
        (open_episodes(arms / "bob"), FIELDS, {}, "not one of the sources"),
    ]:
        with pytest.raises(UsageError, match=cause):
            own.samples(fields, normalize=normalizer, **options)
    normalizer.save(path := tmp_path / "norm.json")
    said = json.loads(path.read_text())
    for text in ("{", "[]", json.dumps(said | {"version": 2}), json.dumps(said | {"fields": {}})):
        path.write_text(text)
        with pytest.raises(UsageError, match="cannot read a normalizer"):
            Normalizer.load(path)


def test_a_robot_needs_numpy_alone(tmp_path):
    turns = Rotation.random(9, 1).as_quat()
    episodes = stored(tmp_path / "in", episode(turns, turns), groups="turn=0:4 absolute quat_xyzw")
    episodes.samples(FIELDS, relative=True, normalize="quantile").normalizer.save(tmp_path / "norm.json")
    code = f"""
import sys, numpy
before = set(sys.modules)
import beam_envlog
normalizer = beam_envlog.Normalizer.load(sys.argv[1])
normalizer.invert(normalizer.apply({{{STATE!r}: [0, 0, 0, 1], "action": [[0, 1, 0, 0]]}}))
print(*sorted({{name.split(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names - {{"numpy"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "norm.json"], text=True) == "beam_envlog\n"


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        ("action.arm=0:3 delta", "a change already"),
        ("state.turn=0:4 quat_xyzw", "which is something else"),
        ("turn=0:4 absolute quat_xyzw", "openpi subtracts their numbers"),
        ("action.a=0:2 absolute, action.b=2:4 absolute, state.b=0:2, state.a=2:4", "openpi subtracts by position"),
    ],
)
def test_openpi_is_held_to_the_same_rules(groups, cause, arms, tmp_path):
    flags = "--openpi", tmp_path / "n.json", "--relative", "0:4", "--source-groups", groups
    assert cause in cli("stats", arms / "alice", *flags, status=2).stderr


def test_openpi_refuses_the_deltas_of_robomimic(tmp_path):
    flags = "--openpi", tmp_path / "n.json", "--relative", "0:6"
    assert "a change already" in cli("stats", MIX / "raw" / "lift.hdf5", *flags, status=2).stderr


def test_a_given_normalizer_needs_the_present_state(arms):
    episodes = open_episodes(arms / "alice")
    normalizer = episodes.samples({STATE: 0, "action": range(2)}, relative="0:2").normalizer
    with pytest.raises(UsageError, match="with the offsets that it had"):
        episodes.samples({STATE: -1, "action": range(2)}, normalize=normalizer)


def test_a_batch_of_states_is_not_taken_for_a_history(arms):
    normalizer = open_episodes(arms / "alice").samples({STATE: [-1, 0], "action": range(4)}, relative="0:2").normalizer
    with pytest.raises(UsageError, match="Give it those rows"):
        normalizer.invert({STATE: np.zeros((2, 4)), "action": np.zeros((2, 4, 4))})


@pytest.mark.filterwarnings("ignore:.*lost their last action")
def test_the_next_state_is_on_the_scale_of_the_state(arms):
    transitions = open_episodes(arms / "alice").apply(transitions=1)
    samples = transitions.samples(["observation", "next_observation"], normalize="standard")
    np.testing.assert_array_equal(samples[4][f"next_{STATE}"], samples[5][STATE])


@pytest.mark.parametrize("change", ["action=action * 1000", "action=(action - 50) / 50"])
def test_an_action_in_another_unit_is_not_made_relative(arms, change):
    episodes = open_episodes(arms / "bob").apply(source_groups=JOINTS).apply(set=change)
    with pytest.raises(UsageError, match="different units or frames"):
        episodes.samples(FIELDS, relative=True)


@pytest.mark.parametrize("per_source", [False, True])
@pytest.mark.parametrize("relative", [False, "0:2"])
@pytest.mark.parametrize("sources", [["alice"], ["bob"], ["alice", "bob"]], ids="+".join)
def test_samples_have_the_very_bits_that_apply_gives(sources, relative, per_source, arms):
    episodes, fields = open_episodes([arms / own for own in sources]), {STATE: 0, "action": range(4), "source": 0}
    samples = episodes.samples(fields, normalize="quantile", relative=relative, per_source=per_source)
    together = samples.__getitems__(range(len(samples)))
    for position, raw in enumerate(episodes.samples(fields)):
        wanted = samples.normalizer.apply(raw)
        for found, name in itertools.product((samples[position], together[position]), (STATE, "action")):
            assert (found[name].dtype, found[name].shape) == (wanted[name].dtype, wanted[name].shape)
            assert found[name].tobytes() == wanted[name].tobytes()
