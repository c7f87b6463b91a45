"""Groups of dimensions, rotations, and the motion that is kept where rows are dropped. SciPy is the oracle."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from support import ROOT, cli, manifest

from beam_envlog import DataWarning, Episode, UsageError, open_episodes, operations, write_episodes

TO = {
    "quat_xyzw": lambda turn: turn.as_quat(),
    "quat_wxyz": lambda turn: np.roll(turn.as_quat(), 1, -1),
    "rotvec": lambda turn: turn.as_rotvec(),
    "euler_xyz": lambda turn: turn.as_euler("xyz"),
    "matrix": lambda turn: turn.as_matrix().reshape(-1, 9),
    "6d": lambda turn: np.hstack([turn.as_matrix()[:, :, 0], turn.as_matrix()[:, :, 1]]),
}
MATRIX_OF = {
    "quat_xyzw": lambda row: Rotation.from_quat(row).as_matrix(),
    "quat_wxyz": lambda row: Rotation.from_quat(np.roll(row, -1)).as_matrix(),
    "rotvec": lambda row: Rotation.from_rotvec(row).as_matrix(),
    "euler_xyz": lambda row: Rotation.from_euler("xyz", row).as_matrix(),
    "matrix": lambda row: row.reshape(3, 3),
    "6d": lambda row: np.column_stack([row[:3], row[3:], np.cross(row[:3], row[3:])]),
}


def posed(form, kind="absolute", seed=0, rows=8, filler=False, id="a"):
    """Its action is a position, a rotation and a gripper."""
    random = np.random.default_rng(seed)
    turns = Rotation.from_rotvec(random.normal(size=(rows, 3)))
    action = np.hstack([random.normal(size=(rows, 3)), TO[form](turns), random.choice([-1.0, 1.0], (rows, 1))])
    end = action.shape[1] - 1
    episode = Episode.from_rollout(np.arange(rows + filler), action, id=id, fps=10)
    return episode.replace(
        groups=f"action.move=0:3 {kind}, action.turn=3:{end} {kind} {form}, action.grip={end} absolute"
    ), turns


def said(episode, field="action"):
    return ", ".join(map(str, episode.groups.get(field, {}).values()))


def matrices(action, form):
    return np.array([MATRIX_OF[form](np.array(row[3:-1])) for row in action])


@pytest.mark.parametrize(("old", "new"), list(itertools.product(TO, TO)))
@settings(max_examples=4)
@given(seed=st.integers(0, 1000), filler=st.booleans())
def test_every_form_becomes_every_other(old, new, seed, filler):
    episode, turns = posed(old, seed=seed, filler=filler)
    result = operations.convert_rotations(episode, new)
    action = result.steps["action"]
    np.testing.assert_allclose(matrices(action[:8], new), turns.as_matrix(), atol=1e-7)
    np.testing.assert_array_equal(action[:, [0, 1, 2, -1]], episode.steps["action"][:, [0, 1, 2, -1]])
    assert not action[8:].any()
    assert said(result) == said(posed(new)[0])
    if new.startswith("quat"):
        assert ((action[1:8, 3:7] * action[:7, 3:7]).sum(axis=1) >= 0).all()


@pytest.mark.parametrize("form", TO)
@settings(max_examples=10)
@given(
    seed=st.integers(0, 1000), kept=st.lists(st.booleans(), min_size=8, max_size=8).filter(any), filler=st.booleans()
)
def test_deltas_fold_row_by_row(form, seed, kept, filler, tmp_path_factory):
    episodes = [posed(form, "delta", seed + number, filler=filler, id=str(number)) for number in range(2)]
    write_episodes([episode for episode, _ in episodes], folder := tmp_path_factory.mktemp("deltas") / "source")
    rows = np.flatnonzero(kept).tolist()
    results = open_episodes(folder).apply(keep_steps=f"observation in {rows}")
    for result, (episode, turns) in zip(results, episodes, strict=True):
        before, after = episode.steps["action"], result.steps["action"]
        assert len(after) == len(rows) + filler
        for row, (start, stop) in enumerate(itertools.pairwise([*rows, 8])):
            total = np.eye(3)
            for turn in turns[start:stop].as_matrix():
                total = turn @ total
            np.testing.assert_allclose(after[row, :3], before[start:stop, :3].sum(axis=0), atol=1e-12)
            np.testing.assert_allclose(matrices(after[[row]], form)[0], total, atol=1e-7)
            assert after[row, -1] == before[start, -1]


def test_a_gripper_never_adds_up_and_trimming_moves_nothing():
    episode, _ = posed("rotvec", "delta")
    action = episode.steps["action"]
    assert operations.keep_every(episode, 2, sum_fields="action") == operations.keep_every(episode, 2)
    trimmed = operations.trim_episode(episode, "observation > 1 and observation < 5")
    np.testing.assert_array_equal(trimmed.steps["action"], action[2:5])
    with pytest.raises(UsageError, match="must not add up"):
        operations.keep_every(posed("rotvec")[0], 2, sum_fields="action")
    held = operations.keep_every(posed("rotvec", "velocity")[0], 2)
    np.testing.assert_array_equal(held.steps["action"], action[::2])


def test_angles_in_another_unit_lose_their_form_unless_a_controller_gave_it():
    halved = operations.set_field(posed("rotvec", "delta")[0], "action", "action * 0.5")
    with pytest.raises(UsageError, match="would lose motion"):
        operations.keep_every(halved, 2)
    with pytest.raises(UsageError, match="form or unit is not known"):
        operations.convert_rotations(halved, "6d")
    commanded = open_episodes(ROOT / "examples/mix/raw/lift.hdf5")[0]
    radians = operations.set_field(commanded, "action", "where(abs(action) < 0.01, 0, action) * 0.5")
    turns = Rotation.from_rotvec(radians.steps["action"][:, 3:6].copy())
    wanted = (turns[1::2] * turns[::2]).as_rotvec()
    np.testing.assert_allclose(operations.keep_every(radians, 2).steps["action"][:, 3:6], wanted, atol=1e-6)


def test_degrees_are_refused():
    episode = Episode({"action": [[0.0, 90, 180]]}).replace(groups="turn=0:3 euler_xyz")
    with pytest.raises(UsageError, match="looks like degrees"):
        operations.convert_rotations(episode, "6d")


def test_deltas_cannot_be_declared_once_their_rows_are_gone():
    thinned = operations.keep_every(posed("rotvec")[0].replace(groups="action="), 2)
    with pytest.raises(UsageError, match="their motion is lost"):
        thinned.replace(groups="action.move=0:3 delta")


def test_names_follow_the_components_of_a_rotation():
    episode = Episode({"q": [[0.0, 0, 0, 1]]}).replace(names={"q": list("xyzw")}, groups="q.turn=0:4 quat_xyzw")
    result = operations.set_field(episode, "q[:, 0:4]", "q[:, [3, 0, 1, 2]]")
    assert (result.names["q"], said(result, "q")) == (tuple("wxyz"), "turn=0:4 quat_wxyz")


def test_statistics_of_another_form_are_refused():
    statistics = {"fields": {"action": {"mean": [0] * 8, "std": [1] * 8, "groups": ["turn=3:7 absolute quat_xyzw"]}}}
    with pytest.raises(UsageError, match="are of quat_xyzw, and the data has quat_wxyz"):
        operations.normalize(posed("quat_wxyz")[0], statistics, "action")


def test_a_row_that_repeats_moves_once():
    episode, _ = posed("quat_wxyz", "delta", rows=4)
    timed = episode.with_steps(timestamp=np.array([0, 0.1, 0.4, 0.5]))
    with pytest.warns(DataWarning, match="more than one tick"):
        action = operations.resample(timed, 10).steps["action"]
    before = episode.steps["action"]
    resting = [0, 0, 0, 1, 0, 0, 0, before[1, -1]]
    np.testing.assert_array_equal(action, [before[0], resting, resting, *before[1:]])


@pytest.mark.parametrize(
    ("name", "expression", "groups"),
    [
        (
            "action",
            "concat(action[:, 7], action[:, 0:7])",
            "grip=0:1 absolute, move=1:4 delta, turn=4:8 delta quat_xyzw",
        ),
        ("action", "action[:, [6, 3, 4, 5]]", "turn=0:4 delta quat_wxyz"),
        ("action", "action[:, [5, 4, 3, 6]]", "turn=2+1+0+3 delta quat_xyzw"),
        ("action", "pad(action[:, :5], 9)", "move=0:3 delta, turn=3:5"),
        ("action", "concat([0] * 2, shift(action[:, :3], 1) * 0.05)", "move=2:5 delta"),
        ("action", "concat(action[:, :3], action[:, :3])", "move=0:3 delta, move~2=3:6 delta"),
        ("action", "action + 1", "move=0:3, turn=3:7, grip=7:8 absolute"),
        ("action", "diff(action)", "move=0:3, turn=3:7, grip=7:8"),
        ("action", "norm(action)", ""),
        (
            "action[:, 7]",
            "where(action[:, 7] > 0, 1, 0)",
            "move=0:3 delta, turn=3:7 delta quat_xyzw, grip=7:8 absolute",
        ),
        ("action[:, 0]", "-action[:, 0]", "move=0:3 delta, turn=3:7 delta quat_xyzw, grip=7:8 absolute"),
        ("action[:, 0:3]", "sin(observation)", "move=0:3, turn=3:7 delta quat_xyzw, grip=7:8 absolute"),
    ],
)
def test_groups_follow_through_expressions(name, expression, groups):
    assert said(operations.set_field(posed("quat_xyzw", "delta")[0], name, expression)) == groups


@pytest.mark.parametrize("expression", ["action + 1", "shift(observation, 1) - observation"])
def test_changes_of_no_known_kind_are_not_thinned(expression):
    with pytest.raises(UsageError, match="would lose motion"):
        operations.keep_every(operations.set_field(posed("rotvec", "delta")[0], "action", expression), 2)


def test_a_function_that_changes_a_vector_loses_its_groups():
    episode, _ = posed("rotvec")
    assert said(episode.slice(1, 5)) == said(episode)
    assert not episode.with_steps(action=episode.steps["action"][:, ::-1]).groups
    smoothed = episode.with_steps(action=episode.steps["action"].round(3))
    assert smoothed.replace(groups=episode.groups).groups == episode.groups


def test_groups_are_counted_through_a_state_of_several_fields():
    seen = {"pos": np.zeros((2, 3)), "quat": np.tile([1.0, 0, 0, 0], (2, 1))}
    episode = Episode({"observation": seen, "action": np.zeros((2, 7))})
    episode = episode.replace(groups="state.place=0:3, state.hand=3:7 quat_wxyz, gripper=6:7 absolute")
    assert said(episode, "observation/quat") == "hand=0:4 quat_wxyz"
    assert said(operations.flatten_field(episode), "observation") == "place=0:3, hand=3:7 quat_wxyz"
    assert said(episode) == "gripper=6:7 absolute"


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("action.a=0:9", "has 7 dimensions"),
        ("action.a=0:3 quat_xyzw", "has 3 dimensions, and quat_xyzw has 4"),
        ("action.a=0:3 detla", "Did you mean 'delta'"),
        ("action.a=0:3, action.b=2:4", "overlap"),
        ("actoin.a=0:3", "Did you mean 'action'"),
        ("action.a", "of the form"),
    ],
)
def test_groups_that_cannot_be_are_refused(groups, message):
    with pytest.raises(UsageError, match=message):
        posed("rotvec")[0].replace(groups=groups)


def test_numbers_that_are_no_rotation_are_refused():
    with pytest.raises(UsageError, match="a quaternion has 1"):
        operations.convert_rotations(posed("rotvec")[0].replace(groups="action.turn=0:4 quat_xyzw"), "6d")


def sources(tmp_path, *episodes):
    for number, episode in enumerate(episodes):
        write_episodes([episode.replace(id=str(number))], tmp_path / f"source{number}")
    return [tmp_path / f"source{number}" for number in range(len(episodes))]


@pytest.mark.parametrize("form", ["quat_wxyz", "6d"])
def test_sources_are_converted_to_the_form_of_the_first(tmp_path, out, form):
    (first, turns), (second, _) = posed("quat_xyzw"), posed(form)
    paths = sources(tmp_path, first, second)
    cli("convert", *paths, "-o", out)
    assert "are converted to quat_xyzw" in manifest(out)["remarks"][0]
    for episode in (*open_episodes(out), *open_episodes(paths)):
        np.testing.assert_allclose(matrices(episode.steps["action"], "quat_xyzw"), turns.as_matrix(), atol=1e-7)
        assert said(episode) == said(first)


def test_what_is_stated_holds_for_the_stored_numbers(tmp_path):
    episode, _ = posed("quat_xyzw")
    paths = sources(tmp_path, episode, episode.replace(groups="action.turn=3:7 absolute quat_wxyz"))
    for own in open_episodes(paths).apply(source_groups="action.turn=3:7 absolute quat_xyzw"):
        np.testing.assert_array_equal(own.steps["action"], episode.steps["action"])


def test_sources_of_unlike_kinds_are_refused(tmp_path, out):
    episodes = posed("rotvec")[0], posed("rotvec", "delta", id="b")[0]
    paths = sources(tmp_path, *episodes)
    assert "--source-groups action=" in cli("convert", *paths, "-o", out, status=2).stderr
    with pytest.raises(UsageError, match="move=0:3 absolute"):
        write_episodes(episodes, out)
    cli("convert", *paths, "-o", out, "--source-groups", "action=")
    assert not open_episodes(out)[0].groups


def test_groups_do_not_spread_to_a_source_that_says_nothing(tmp_path, out):
    episode, _ = posed("rotvec", "delta")
    cli("convert", *sources(tmp_path, episode, episode.replace(groups="action=")), "-o", out)
    assert not open_episodes(out)[1].groups


def test_converting_nothing_is_refused(tmp_path, out):
    (path,) = sources(tmp_path, posed("rotvec")[0].replace(groups="action="))
    assert "--source-groups" in cli("convert", path, "-o", out, "--rotation", "6d", status=2).stderr


def walking(lag=0, gain=1.0):
    moves = np.random.default_rng(0).normal(size=(60, 3))
    late = np.vstack([np.zeros((1 + lag, 3)), gain * moves])[:61]
    return moves, late.cumsum(axis=0)


@pytest.mark.parametrize(("lag", "gain"), [(0, 1), (0, 0.05), (2, 0.1)])
def test_actions_that_follow_the_changes_of_the_state_need_a_kind(lag, gain):
    moves, places = walking(lag, gain)
    episode = Episode.from_rollout({"state": places}, moves)
    with pytest.raises(UsageError, match="deltas or velocities"):
        operations.keep_every(episode, 2)
    thinned = operations.keep_every(episode.replace(groups="move=0:3 delta"), 2)
    np.testing.assert_allclose(thinned.steps["action"].sum(axis=0), moves.sum(axis=0))


def test_targets_are_thinned_without_a_question():
    _, places = walking()
    thinned = operations.keep_every(Episode.from_rollout({"state": places}, places[1:]), 2)
    np.testing.assert_array_equal(thinned.steps["action"][:-1], places[1::2])


def test_elementary_functions():
    episode = Episode({"x": np.array([0.25, 0.5], "f4"), "n": np.array([1, 2], "u1")})
    for name in ("sin", "cos", "arcsin", "arccos", "exp", "log"):
        result = operations.set_field(episode, "y", f"{name}(x)").steps["y"]
        np.testing.assert_array_equal(result, getattr(np, name)(episode.steps["x"]), strict=True)
    result = operations.set_field(episode, "y", "arctan2(n, 3)").steps["y"]
    np.testing.assert_array_equal(result, np.arctan2([1.0, 2.0], 3))
    with pytest.raises(UsageError, match="takes one value"):
        operations.set_field(episode, "y", "sin(x, x)")


@pytest.mark.parametrize("cache_bytes", [None, 0])
@pytest.mark.parametrize("to", ["parquet", "tfrecord"])
def test_samples_have_rotations_in_the_first_sources_form(to, cache_bytes, tmp_path):
    (a, of_a), (b, of_b) = posed("rotvec", filler=True), posed("quat_wxyz", seed=1, filler=True, id="b")
    write_episodes([a], tmp_path / "a", format=to)
    write_episodes([b], tmp_path / "b", format=to)
    episodes = open_episodes([tmp_path / "a", tmp_path / "b"])
    samples = episodes.samples({"action": [0, 1]}, cache_bytes=cache_bytes)
    wanted = np.concatenate([of_a.as_matrix(), of_b.as_matrix()])
    np.testing.assert_allclose(matrices([own["action"][0] for own in samples], "rotvec"), wanted, atol=1e-6)
    np.testing.assert_allclose(
        matrices(episodes[1:].samples({"action": [0, 1]})[0]["action"], "rotvec"), wanted[8:10], atol=1e-6
    )
    batch = next(episodes[1:].sample_batches(1, 9, epochs=1))
    np.testing.assert_allclose(matrices(batch["action"][0, :8], "rotvec"), wanted[8:], atol=1e-6)


def test_a_rotation_is_not_converted_in_only_one_source(tmp_path):
    episode, _ = posed("quat_xyzw")
    with pytest.raises(UsageError, match=r"no groups in .*source1"):
        open_episodes(sources(tmp_path, episode, episode.replace(groups="action="))).apply(rotation="quat_wxyz")


def test_groups_for_groot_cannot_contradict_the_source(out):
    lift = open_episodes(ROOT / "examples/mix/raw/lift.hdf5").apply(set="task='lift'")
    with pytest.raises(UsageError, match="It converts nothing"):
        write_episodes(lift, out, format="lerobot", preset="groot", groups="state.hand=3:7 absolute quat_wxyz")
