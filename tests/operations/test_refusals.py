"""Jobs that would give a plausible and wrong result are made right, or refused."""

import json

import apache_beam as beam
import h5py
import numpy as np
import pytest
from support import EXAMPLE, cli, convert, expects, manifest

from beam_envlog import Episode, UsageError, open_episodes, transforms, write_episodes
from beam_envlog import operations as ops
from beam_envlog._passes import _preview

ARM = ("elbow", "wrist", "gripper")


def arm(number=0, rows=6, names=ARM, fps=30, **more):
    values = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3) + 100 * number
    steps = {"observation": {"state": values}, "action": values + 0.5, **more}
    named = {"action": names, "observation/state": names} if names else {}
    return Episode(steps, index=number, id=f"arm/{number}", final_step="action").replace(fps=fps, names=named)


def stored(path, count=2, **arguments):
    write_episodes((arm(number, **arguments) for number in range(count)), path)
    return path


def test_unlike_names_are_refused_until_they_are_said_to_agree(tmp_path, out):
    sources = stored(tmp_path / "a"), stored(tmp_path / "b", names=("x", "y", "z"))
    assert "--names action=elbow,wrist,gripper" in cli("convert", *sources, "-o", out, status=2).stderr
    assert not out.exists()
    with pytest.raises(UsageError, match="cannot be joined"):
        write_episodes(iter(open_episodes(sources)), out)
    cli("convert", *sources, "-o", out, "--names", "action=a,b,c", "--names", "observation/state=")
    assert [episode.names for episode in open_episodes(out)] == [{"action": ("a", "b", "c")}] * 4


@pytest.mark.parametrize("names", [None, ("motor_0", "motor_1", "motor_2"), ("joint1", "joint2", "joint3")])
def test_names_that_only_count_take_the_real_ones(names, tmp_path, out):
    write_episodes(open_episodes([stored(tmp_path / "a", names=names), stored(tmp_path / "b")]), out)
    assert {episode.names["action"] for episode in open_episodes(out)} == {ARM}


def test_a_changed_vector_loses_its_names_and_thinned_rows_their_rate(tmp_path):
    episode = open_episodes(stored(tmp_path / "a"))[0]
    swapped = episode.with_steps(action=episode.steps["action"][:, ::-1])
    assert swapped.names == {"observation/state": ARM} and swapped.fps == 30
    assert episode.with_steps(action=episode.steps["action"].astype(np.float64)).names["action"] == ARM

    def rows(chosen):
        state, action = episode.steps["observation"]["state"], episode.steps["action"]
        return {"observation": {"state": state[chosen]}, "action": action[chosen]}

    assert episode.replace(steps=rows(slice(1, 4))).fps == 30
    assert episode.replace(steps=rows(slice(0, 6, 2))).fps is None
    assert episode.replace(steps=rows(slice(0, 6, 2)), fps=15).fps == 15
    assert episode.replace(steps=rows(slice(0, 6, 2))).names["action"] == ARM


@pytest.mark.parametrize("to", ["parquet", "tfrecord", "zarr", "minari"])
@expects("lost their last action")
def test_merged_episodes_keep_their_own_rates(to, tmp_path, out):
    sources = [stored(tmp_path / name, fps=fps, reward=np.ones(6)) for name, fps in (("a", 30), ("b", 10), ("c", None))]
    write_episodes(open_episodes(sources), out, format=to, shuffle=True)
    rates = {episode.id: episode.fps for episode in open_episodes(out)}
    assert rates == {f"{name}/arm/{n}": fps for name, fps in (("a", 30), ("b", 10), ("c", None)) for n in (0, 1)}


def test_lerobot_never_stretches_time(tmp_path, out):
    source = stored(tmp_path / "a", task=["pick"] * 6)
    assert "--resample" in cli("convert", source, "-o", out, "--format", "lerobot", "--fps", 15, status=2).stderr
    cli("convert", source, "-o", out, "--format", "lerobot", "--source-fps", 15)
    assert open_episodes(out)[0].fps == 15 and open_episodes(out)[0].num_steps == 6


def test_lerobot_refuses_an_episode_whose_times_show_another_rate(out):
    slow = arm(1, rows=30, timestamp=np.arange(30) / 15, task=["pick"] * 30)
    with pytest.raises(UsageError, match="15 steps a second"):
        write_episodes([arm(0, rows=30, timestamp=np.arange(30) / 30, task=["pick"] * 30), slow], out, format="lerobot")


@pytest.mark.parametrize("seed", range(5))
def test_jitter_costs_no_row(seed):
    times = np.arange(90) / 30 + np.random.default_rng(seed).uniform(-0.004, 0.004, 90)
    episode = arm(rows=90, timestamp=times)
    np.testing.assert_array_equal(ops.resample(episode, 30).steps["action"], episode.steps["action"])
    np.testing.assert_array_equal(ops.resample(episode, 15).steps["action"], episode.steps["action"][::2])


@pytest.mark.parametrize(
    ("name", "expression", "row"),
    [
        ("action[:, 2]", "1 - action[:, 2]", [0.5, 1.5, -1.5]),
        ("action[:, 'wrist']", "0", [0.5, 0, 2.5]),
        ("action[:, 0:2]", "observation.state[:, 1:3]", [1, 2, 2.5]),
    ],
)
def test_setting_some_dimensions_leaves_the_others(name, expression, row):
    result = ops.set_field(arm(), name, expression)
    assert result.steps["action"][0].tolist() == row and result.steps["action"].dtype == np.float32
    assert result.names["action"] == ARM and result.steps.keys() == arm().steps.keys()


@pytest.mark.parametrize("name", ["reward+", "observation.state", "action[0]", "metadata/x[:, 0]"])
def test_a_name_that_is_no_place_is_refused(name):
    with pytest.raises(UsageError):
        ops.set_field(arm(), name, "1")


def test_a_value_for_the_closing_row_alone_is_refused():
    episode = Episode.from_rollout([[0.0], [1.0], [2.0]], [1, 1], [1.0, 1.0], terminated=True)
    with pytest.raises(UsageError, match="closing row"):
        ops.set_field(episode, "reward", "where(is_terminal, -100.0, reward)")
    assert ops.set_field(episode, "reward", "where(shift(is_terminal, 1), -100.0, reward)").total_reward == -99


def test_any_top_level_field_is_a_name():
    assert ops.matches(arm(timestamp=np.arange(6) / 30), "max(timestamp) > 0.1")


@pytest.mark.parametrize("step", [["--returns-to-go"], ["--transitions", 1], ["--window", 4], ["--every", 2]])
def test_steps_that_look_across_rows_are_refused_on_pieces(step, out):
    error = cli("convert", EXAMPLE, "-o", out, "--max-episode-steps", 50, *step, status=2).stderr
    assert "needs whole episodes" in error and not (out / "manifest.json").exists()


def test_the_best_of_equals_is_refused(tmp_path, out):
    source = stored(tmp_path / "a", count=5)
    assert "no episode has a reward" in cli("convert", source, "-o", out, "--top", "80%", status=2).stderr
    assert "none is better" in cli("convert", source, "-o", out, "--top", 2, "--by", "num_steps", status=2).stderr
    cli("convert", source, "-o", out, "--top", 2, "--by", "0 - index")
    assert [episode.id for episode in open_episodes(out)] == ["arm/0", "arm/1"]


def test_a_name_that_a_later_flag_makes_is_refused(out):
    flags = ("--where", "metadata.good", "--set", "metadata/good=total_reward > 100")
    assert "comes later" in cli("convert", EXAMPLE, "-o", out, *flags, status=2).stderr


@pytest.mark.parametrize("before", [[], [transforms.MapEpisodes(lambda episode: episode)]])
def test_a_missing_name_fails_before_publishing_at_any_size(before, out, monkeypatch):
    monkeypatch.setattr(_preview, "SEARCH_BYTES", 1000)
    with pytest.raises(Exception, match=r"no episode has a value for metadata\.nothing"):
        convert(EXAMPLE, out, *before, transforms.FilterEpisodes("metadata.nothing != 3"))
    assert not (out / "manifest.json").exists()


@pytest.mark.parametrize("flag", ["--ids", "--exclude-ids", "--label"])
def test_a_listed_id_names_exactly_one_episode(flag, tmp_path, out):
    sources, listed = (stored(tmp_path / "a"), stored(tmp_path / "b")), tmp_path / "list.csv"
    listed.write_text("episode_id,note\narm/1,x\n")
    assert "match several episodes" in cli("convert", *sources, "-o", out, flag, listed, status=2).stderr
    listed.write_text("episode_id,source,note\narm/7,b,x\n")
    assert "match no episode" in cli("convert", *sources, "-o", out, flag, listed, status=2).stderr
    listed.write_text("episode_id,source,note\narm/1,b,x\narm/7,elsewhere,x\n")
    cli("convert", *sources, "-o", out, flag, listed)
    assert manifest(out)["episodes"]["written"] == {"--ids": 1, "--exclude-ids": 3, "--label": 4}[flag]


def test_results_never_replace_a_stored_field():
    episode = Episode.from_rollout([[0.0], [1.0], [2.0]], [1, 1], [1.0, 2.0]).with_steps(return_to_go=[7, 8, 9])
    steps = ops.add_returns_to_go(episode).steps
    assert steps["return_to_go"].tolist() == [3, 2, 0] and steps["source_return_to_go"].tolist() == [7, 8, 9]


def test_a_summary_names_only_the_steps_that_dropped_something(out):
    said = cli("convert", EXAMPLE, "-o", out, "--drop-filler", "--where", "num_steps > 0").stdout
    assert "dropped by: where" not in said and " 0 dropped" not in said


def test_an_episode_that_a_function_makes_anew_keeps_its_split(out):
    def anew(episode):
        return Episode({"action": episode.steps["action"]}, id=episode.id, index=episode.index)

    source = EXAMPLE.with_name("robot")
    assert convert(source, out, transforms.MapEpisodes(anew))["splits"].keys() == {"train", "val"}
    with pytest.raises(Exception, match="has no split"):
        convert(source, out, beam.Map(anew), overwrite=True)


def test_a_list_for_a_source_that_has_moved_is_refused(tmp_path, out):
    source, listed = stored(tmp_path / "now"), tmp_path / "list.csv"
    listed.write_text(f"episode_id,source\narm/1,{tmp_path / 'before'}\n")
    assert "was moved" in cli("convert", source, "-o", out, "--exclude-ids", listed, status=2).stderr
    stored(tmp_path / "before")
    assert "2 written" in cli("convert", source, "-o", out, "--exclude-ids", listed).stdout


def test_a_repeated_flag_is_applied_twice_or_refused(tmp_path, out):
    source, flags = stored(tmp_path / "a", count=3), []
    for number in (0, 2):
        (tmp_path / f"{number}.txt").write_text(f"arm/{number}")
        flags += ["--exclude-ids", tmp_path / f"{number}.txt"]
    assert "given twice" in cli("convert", source, "-o", out, "--every", 2, "--every", 3, status=2).stderr
    cli("convert", source, "-o", out, *flags)
    assert [episode.id for episode in open_episodes(out)] == ["arm/1"]


def test_integers_never_wrap_around():
    episode = Episode({"ticks": np.int16([2048, 4000]), "pixel": np.uint8([5, 255])})
    assert ops.set_field(episode, "x", "ticks * 360 / 4096").steps["x"].tolist() == [180, 351.5625]
    assert ops.set_field(episode, "x", "(pixel - 128) / 128").steps["x"].tolist() == [-123 / 128, 127 / 128]
    assert ops.set_field(episode, "x", "255 - pixel").steps["x"].dtype == np.uint8


def test_no_reward_is_not_better_than_a_cost(tmp_path):
    episodes = open_episodes([stored(tmp_path / "a"), stored(tmp_path / "b", reward=-np.ones(6))])
    for step in ({"top": "50%"}, {"where": "total_reward > -10"}):
        assert [episode.index for episode in episodes.apply(**step)] == [2, 3]


def test_pieces_are_refused_where_their_last_transition_would_be_lost(out):
    error = cli("convert", EXAMPLE, "-o", out, "--max-episode-steps", 5, "--format", "minari", status=2).stderr
    assert "cut" in error


def test_resets_end_episodes_where_no_timeout_is_ever_set(tmp_path):
    seen = np.array([10 * episode + step for episode in range(3) for step in range(4)], float)
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.update(observations=seen, next_observations=seen + 1, actions=seen, rewards=np.ones(12))
        file.update(terminals=np.zeros(12, bool), timeouts=np.zeros(12, bool))
    assert [episode.total_reward for episode in open_episodes(tmp_path / "a.hdf5")] == [4, 4, 4]


def test_lerobots_statistics_leave_out_a_split_that_is_called_held_out(out):
    episodes = [arm(n, task=["go"] * 6).replace(split=name) for n, name in enumerate(["training", "validation"])]
    write_episodes(episodes, out, format="lerobot")
    assert json.loads((out / "meta/stats.json").read_text())["action"]["max"] == [15.5, 16.5, 17.5]


def test_a_time_that_is_no_number_hides_no_other_rate(out):
    times = np.where(np.arange(30) == 9, np.nan, np.arange(30) / 15)
    with pytest.raises(UsageError, match="15 steps a second"):
        write_episodes([arm(rows=30, timestamp=times, task=["go"] * 30)], out, format="lerobot")


def test_the_last_discount_follows_is_terminal():
    episode = Episode.from_rollout([[0.0], [1.0], [2.0]], [1, 1], [1.0, 1.0], terminated=True)
    assert ops.to_transitions(ops.set_field(episode, "is_terminal", "False")).steps["discount"].tolist() == [1, 1]
