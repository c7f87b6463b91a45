"""Names of dimensions and rates stay true through merges, expressions and functions."""

import numpy as np
import pytest
from support import EXAMPLE, cli, expects, lerobot, manifest, write

from beam_envlog import Episode, UsageError, open_episodes, operations, transforms, write_episodes
from beam_envlog.operations._editing._mapping import MapEpisodes
from beam_envlog.operations._functions import results

VALUES = {"elbow": 1.0, "wrist": 2.0, "gripper": 3.0}
JOINTS = tuple(VALUES)
every_format = pytest.mark.parametrize("to", ["parquet", "tfrecord", "lerobot", "minari"])


def arm(order=JOINTS, name="a", names=True):
    """Each joint has its own value, whatever the order."""
    rows = np.array([[VALUES[joint] + 10 * t for joint in order] for t in range(5)], np.float32)
    named = dict.fromkeys(("action", "observation/state"), order if names is True else names) if names else None
    more = {"terminated": True, "metadata": {"task": "go"}, "id": name, "fps": 10, "names": named}
    return Episode.from_rollout({"state": rows}, rows[:-1], np.ones(4), **more)


def source(folder, name, order=JOINTS, names=True, to="parquet"):
    write_episodes([arm(order, name, names)], folder / "in" / name, format=to)
    return folder / "in" / name


def by_name(episode, field="action"):
    return dict(zip(episode.names[field], episode.steps[field][0].tolist()))


@every_format
def test_sources_in_another_order_are_reordered(to, tmp_path, out):
    source(tmp_path, "a"), source(tmp_path, "b", JOINTS[::-1], to=to)
    said = cli("convert", tmp_path / "in", "-o", out, "--format", to, "--set", "first=action[:, 0]").stdout
    assert f"action and observation/state in {tmp_path}/in/b are reordered to [elbow" in said
    assert [(e.names["action"], by_name(e), e.steps["first"][0]) for e in open_episodes(out)] == [
        (JOINTS, VALUES, 1)
    ] * 2


@every_format
def test_an_append_takes_the_order_of_the_output(to, tmp_path, out):
    flags = ("-o", out, "--format", to, "--append", "--set", "first=action[:, 0]")
    cli("convert", source(tmp_path, "b", JOINTS[::-1]), *flags)
    assert "reordered to [gripper, wrist, elbow]" in cli("convert", source(tmp_path, "a"), *flags).stdout
    assert [(by_name(e), e.steps["first"][0]) for e in open_episodes(out)] == [(VALUES, 3)] * 2


@every_format
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"append": True}], ids=["", "shuffled", "appended"])
def test_episodes_from_python_are_reordered_too(to, options, out):
    episodes = [arm(JOINTS, "a"), arm(JOINTS[::-1], "b")]
    if "append" in options:
        write_episodes([episodes.pop(0)], out, format=to)
    write_episodes(episodes, out, format=to, **options)
    assert "are reordered to" in manifest(out)["remarks"][0]
    assert [by_name(episode) for episode in open_episodes(out)] == [VALUES] * 2


def test_opened_episodes_and_batches_are_reordered(tmp_path):
    source(tmp_path, "a"), source(tmp_path, "b", JOINTS[::-1])
    episodes = open_episodes(tmp_path / "in")
    assert episodes[1].names["action"] == JOINTS
    batch = next(episodes.sample_batches(2, 5, epochs=1))
    assert batch["observation"]["state"][:, 0].tolist() == [[1, 2, 3]] * 2


@every_format
@pytest.mark.parametrize("append", [False, True], ids=["", "appended"])
def test_other_names_are_refused_and_none_contradict_nothing(to, append, tmp_path, out):
    flags, first = ("-o", out, "--format", to, "--append"), source(tmp_path, "a")
    if append:
        cli("convert", first, *flags)
    said = cli("convert", first, source(tmp_path, "b", names=("x", "y", "z")), *flags, status=2).stderr
    assert [text for text in ("[elbow, wrist, gripper]", "[x, y, z]", "--names") if text not in said] == []
    cli("convert", first, source(tmp_path, "c", names=None), *flags)
    assert list(map(by_name, open_episodes(out))) == [VALUES] * 2


def test_flags_say_what_a_source_does_not_and_correct_it(tmp_path, out):
    source(tmp_path, "a"), source(tmp_path, "b", JOINTS, names=JOINTS[::-1]), source(tmp_path, "c", names=None)
    names = [word for field in ("action", "observation/state") for word in ("--names", f"{field}=elbow, wrist,gripper")]
    flags = ("--format", "lerobot", "--source-fps", 20, "--robot-type", "so101")
    assert "warning" not in cli("convert", tmp_path / "in", "-o", out, *flags, *names).stderr
    assert [(by_name(episode), episode.fps) for episode in open_episodes(out)] == [(VALUES, 20)] * 3
    assert manifest(out)["meaning"]["robot_type"] == "so101"
    for text, message in (("action=a,b", "3 dimensions, and 2 names"), ("actoin=a,b,c", "Did you mean 'action'")):
        assert message in cli("convert", tmp_path / "in", "-o", tmp_path / "no", "--names", text, status=2).stderr


@pytest.mark.parametrize("given", [list, lambda episodes: episodes], ids=["a list", "opened"])
def test_write_episodes_takes_a_robot_type(given, tmp_path, out):
    write_episodes(given(open_episodes(source(tmp_path, "a"))), out, format="lerobot", robot_type="so101")
    assert '"robot_type": "so101"' in (out / "meta" / "info.json").read_text()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("action[:, ::-1]", {"gripper": 3, "wrist": 2, "elbow": 1}),
        ("action[:, [2, 0]]", {"gripper": 3, "elbow": 1}),
        ("action[:, ['wrist', 'elbow']]", {"wrist": 2, "elbow": 1}),
        ("concat(action[:, 'gripper'], action[:, :1])", {"gripper": 3, "elbow": 1}),
        ("2 * action - observation.state", VALUES),
        ("action - action[0]", dict.fromkeys(JOINTS, 0)),
        ("action * [1, 1, -1]", VALUES | {"gripper": -3}),
        ("clip(action, [0, 0, 0], [1.5, 1.5, 9])", VALUES | {"wrist": 1.5}),
        ("where(reward > 5, action, [0, 0, 7])", {"elbow": 0, "wrist": 0, "gripper": 7}),
        ("diff(action)", dict.fromkeys(JOINTS, 10)),
        ("shift(action, 1)", {joint: value + 10 for joint, value in VALUES.items()}),
        ("concat(action, [0] * 2)", VALUES | {"dimension_3": 0, "dimension_4": 0}),
        ("concat(0.5, action)", {"dimension_0": 0.5} | VALUES),
        ("pad(action, 4)", VALUES | {"dimension_3": 0}),
        ("concat(action[:, :1], action[:, :1])", {"elbow": 1, "elbow~2": 1}),
    ],
)
def test_names_and_the_type_follow_an_expression(expression, expected):
    episode = operations.set_field(arm(), "action", expression)
    assert list(by_name(episode).items()) == list(expected.items())
    assert episode.steps["action"].dtype == np.float32


def test_what_is_not_the_vector_any_more_has_no_names():
    for expression in ("norm(action)", "[1, 2, 3]", "action[::-1][0]"):
        assert "action" not in operations.set_field(arm(), "action", expression).names
    assert operations.set_field(arm(), "copy", "observation").names["copy/state"] == JOINTS


def test_written_numbers_never_wrap_or_lose_their_fraction():
    episode = Episode({"action": np.ones((2, 1), np.uint8)})
    for expression, row, dtype in (("[7]", [1, 7], np.uint8), ("[300]", [1, 300], np.int64), ("0.5", [1, 0.5], float)):
        action = operations.set_field(episode, "action", f"concat(action, {expression})").steps["action"]
        assert (action[0].tolist(), action.dtype) == (row, dtype)


def test_a_wrong_name_or_order_is_told():
    with pytest.raises(UsageError, match=r"'griper' is not a dimension. Did you mean 'gripper'"):
        operations.set_field(arm(), "x", "action[:, 'griper']")
    with pytest.raises(UsageError, match="have no names"):
        operations.set_field(arm(names=None), "x", "action[:, 'gripper']")
    with pytest.raises(UsageError, match="To go by name"):
        unlike = arm().replace(names={"action": JOINTS, "observation/state": JOINTS[::-1]})
        operations.set_field(unlike, "x", "action - observation.state")


@pytest.mark.parametrize(("rows", "expected"), [(1, [1, 2, 3, 3, 0]), (-2, [0, 0, 0, 1, 0]), (99, [3, 3, 3, 3, 0])])
def test_shift_stays_inside_each_episode(rows, expected, tmp_path, out):
    write_episodes([arm(name="a"), arm(name="b")], tmp_path / "in")
    write(tmp_path / "in", out, transforms.SetField("action", f"shift(action[:, 0] // 10, {rows})"))
    assert [episode.steps["action"].tolist() for episode in open_episodes(out)] == [expected] * 2


def mapped(function):
    (episode,) = results(MapEpisodes(function), arm())
    return episode


def test_a_function_makes_names_and_rate_unknown_unless_it_sets_them():
    def reverse(episode):
        return episode.with_steps(action=episode.steps["action"][:, ::-1])

    def halve(episode):
        return episode.replace(steps={"action": episode.steps["action"][::2]})

    assert mapped(reverse).names == {"observation/state": JOINTS}
    assert mapped(halve).fps is None
    fresh = mapped(lambda episode: Episode({"action": episode.steps["action"] + 1}))
    assert (fresh.fps, fresh.names) == (10, {})
    assert by_name(mapped(lambda episode: reverse(episode).replace(names={"action": JOINTS[::-1]}))) == VALUES
    assert mapped(lambda episode: halve(episode).replace(fps=5)).fps == 5
    assert mapped(lambda episode: episode.slice(1, 3).with_steps(reward=np.zeros(2))).names == arm().names
    assert "action" not in mapped(lambda episode: episode.with_steps(action=episode.steps["action"][:, :2])).names


def test_a_value_on_the_filler_row_is_told_with_the_way_that_works():
    for expression in ("where(is_terminal, -100.0, reward)", "where(observation.state[:, 0] > 40, 5.0, reward)"):
        with pytest.raises(UsageError, match=r"on the closing row.*shift\(is_terminal, 1\)"):
            operations.set_field(arm(), "reward", expression)
    penalised = operations.set_field(arm(), "reward", "where(shift(is_terminal, 1), -100.0, reward)")
    assert penalised.steps["reward"].tolist() == [1, 1, 1, -100, 0]
    for harmless in ("reward + 1", "0.5", "observation.state[:, 0]"):
        operations.set_field(arm(), "reward", harmless)


@pytest.mark.parametrize("has_filler", [True, False])
def test_an_episode_is_terminated_by_its_own_flag_and_not_by_set(has_filler):
    episode = arm().replace(ending="truncated").with_steps(is_terminal=np.zeros(5, bool), discount=np.ones(5))
    episode = episode if has_filler else operations.drop_filler(episode)
    with pytest.raises(UsageError, match=r"set before the last row.*TerminateEpisodes"):
        operations.set_field(episode, "is_terminal", "action[:, 0] == 11")
    ended = operations.terminate_episode(episode, "action[:, 0] == 11")
    assert (ended.ending, ended.total_reward, ended.steps["discount"].tolist()) == ("terminated", 2, [1, 0, 0])
    assert (ended.steps["is_terminal"].tolist(), ended.steps["observation"]["state"][-1, 0]) == ([0, 0, 1], 21)
    at_end = operations.terminate_episode(episode, "action[:, 0] == 31")
    assert (at_end.ending, at_end.num_steps, at_end.steps["is_terminal"][-1]) == ("terminated", episode.num_steps, True)
    assert operations.terminate_episode(episode, "action[:, 0] < 0") == episode


def test_thinning_a_difference_is_refused_and_rows_are_counted(out, tmp_path):
    call = ("convert", lerobot("v30_image"), "--every", 2, "--set", "action=diff(action)")
    assert "--sum-fields action adds them up" in cli(*call, "-o", out, status=2).stderr
    result = cli(*call, "-o", out, "--sum-fields", "action")
    rows = sum(episode.num_steps // 2 for episode in open_episodes(lerobot("v30_image")))
    assert f"{rows} rows dropped by: keep one step in 2" in result.stdout and "warning" not in result.stderr
    found = write(EXAMPLE, tmp_path / "left", transforms.KeepSteps("action == 0"))["filters"]
    assert found[0]["rows"] == sum(int(episode.steps["action"].sum()) for episode in open_episodes(EXAMPLE))


@every_format
@expects("lost their last action")
def test_a_new_task_in_the_metadata_replaces_the_old_one(to, out):
    cli("convert", lerobot("v30_image"), "-o", out, "--format", to, "--set", "metadata/task='new'")
    assert {task for episode in open_episodes(out) for task in episode.steps["task"]} == {"new"}


def test_another_field_that_holds_the_old_task_gets_the_new():
    episode = arm().replace(metadata=None).with_steps(language_instruction=["old"] * 5)
    assert set(operations.set_field(episode, "task", "'new'").steps["language_instruction"]) == {"new"}
    assert operations.set_field(arm(), "task", "'new'").metadata == {"task": "new"}
