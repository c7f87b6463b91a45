"""`stats --openpi`, against chunks that are cut one by one."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXAMPLE, ROOT, cli

from beam_envlog import Episode, open_episodes, write_episodes
from beam_envlog._analysis.statistics._openpi import Chunking, NormStatistics
from beam_envlog._model._episode import block_of

MERGE = ROOT / "examples" / "merge"


def measures(values):
    q01, q99 = np.quantile(values, [0.01, 0.99], axis=0)
    return {"mean": values.mean(axis=0), "std": values.std(axis=0), "q01": q01, "q99": q99}


def by_definition(episodes, horizon, relative=()):
    states, chunks = [], []
    for episode in episodes:
        observation, length = episode.steps["observation"], episode.num_steps - (episode.final_step == "filler")
        state = np.array(observation["state"] if hasattr(observation, "keys") else observation, float)[:length]
        actions = np.array(episode.steps["action"], float)[:length].reshape(length, -1)
        for row in range(length):
            chunk = actions[np.minimum(row + np.arange(horizon), length - 1)]
            chunk[:, list(relative)] -= state[row, list(relative)]
            chunks.append(chunk)
        states.append(state)
    return {"state": measures(np.concatenate(states)), "actions": measures(np.concatenate(chunks))}


def assert_same(found, wanted, **tolerance):
    assert list(found["norm_stats"]) == ["state", "actions"]
    for key, own in wanted.items():
        assert list(found["norm_stats"][key]) == list(own)
        for name, values in own.items():
            np.testing.assert_allclose(
                found["norm_stats"][key][name], values, **{"atol": 1e-7} | tolerance, err_msg=name
            )


def walk(seed, length, has_filler=False, offset=0.0):
    rng = np.random.default_rng(seed)
    state = offset + rng.normal(size=(length + has_filler, 4)).cumsum(axis=0)
    actions = state[:length, :3] + rng.normal(size=(length, 3))
    actions[:, 2] = 0.1
    return Episode.from_rollout({"state": state}, actions, np.zeros(length), index=seed, id=f"walk/{seed}")


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=4),
    st.integers(1, 15),
    st.sets(st.integers(0, 2)),
    st.booleans(),
    st.sampled_from([0.0, 1e4]),
)
def test_it_equals_the_statistics_of_all_chunks(lengths, horizon, relative, has_filler, offset):
    episodes = [walk(seed, length, has_filler, offset) for seed, length in enumerate(lengths)]
    whole = NormStatistics(chunking := Chunking(horizon, tuple(relative)))
    for episode in episodes:
        (part := NormStatistics(chunking)).add(block_of(episode))
        whole.merge(part)
    assert_same(whole.as_json(), by_definition(episodes, horizon, relative), atol=1e-6)


def test_sampled_quantiles_are_within_a_thousandth_of_their_rank():
    episodes, statistics = [walk(seed, 400) for seed in range(40)], NormStatistics(Chunking(50, (0, 1)))
    for episode in episodes:
        statistics.add(block_of(episode))
    found, wanted = statistics.as_json()["norm_stats"]["actions"], by_definition(episodes, 50, (0, 1))["actions"]
    np.testing.assert_allclose([found["mean"], found["std"]], [wanted["mean"], wanted["std"]], atol=1e-9)
    np.testing.assert_allclose([found["q01"], found["q99"]], [wanted["q01"], wanted["q99"]], rtol=0.015)


def test_a_log_whose_observation_is_the_state(tmp_path):
    cli("stats", EXAMPLE, "--openpi", path := tmp_path / "assets" / "norm_stats.json", "--horizon", 3, "--workers", 2)
    assert_same(json.loads(path.read_text()), by_definition(open_episodes(EXAMPLE), 3))


def test_a_recipe_gives_the_statistics_of_its_output_and_touches_no_video(tmp_path):
    folder = shutil.copytree(MERGE, tmp_path / "merge")
    cli("convert", "--recipe", folder / "recipe.yaml", "-o", tmp_path / "out")
    for video in folder.glob("raw/**/*.mp4"):
        video.write_bytes(bytes(video.stat().st_size))
    flags = "--openpi", tmp_path / "norm_stats.json", "--relative", "0:2,3", "--json"
    found = json.loads(cli("stats", "--recipe", folder / "recipe.yaml", *flags).stdout)
    assert_same(found, by_definition(open_episodes(tmp_path / "out"), 50, (0, 1, 3)))


@pytest.mark.parametrize(
    ("change", "flags", "status", "cause"),
    [
        (lambda e: e, ["--relative", "0:4"], 2, "have only 0:3 in common"),
        (lambda e: e, ["--relative", "3:1"], 2, "is not of the form 0:6,7:13"),
        (lambda e: e, ["--where", "num_steps > 99"], 2, "No row with an action is left"),
        (lambda e: e, ["--report", "r.html"], 2, "in a command of their own"),
        (lambda e: e.with_steps(action=np.full((5, 3), np.nan)), [], 2, "a NaN or an infinity in episode walk/1"),
        (lambda e: e.with_steps(action=np.zeros((5, 2))), [], 2, "3 dimensions in some episodes and 2 in others"),
        (lambda e: e.with_steps(observation={"arm": np.zeros((5, 2))}), [], 2, "one vector called observation/state"),
    ],
)
def test_what_would_mislead_the_trainer_is_refused(change, flags, status, cause, tmp_path):
    write_episodes([walk(0, 5), change(walk(1, 5))], tmp_path / "in")
    result = cli("stats", tmp_path / "in", "--openpi", tmp_path / "n.json", *flags, status=status)
    assert cause in result.stderr and not (tmp_path / "n.json").exists()


def test_dimensions_in_two_orders_are_not_subtracted(tmp_path):
    episode = walk(0, 5).with_steps(observation={"state": np.ones((5, 3))})
    write_episodes([episode.replace(names={"action": list("abc"), "observation/state": list("bac")})], tmp_path / "in")
    result = cli("stats", tmp_path / "in", "--openpi", tmp_path / "n.json", "--relative", "0:2", status=2)
    assert "Dimension 0 is a in action and b in observation/state" in result.stderr


@pytest.mark.parametrize(
    ("flags", "columns", "said"),
    [
        ([], [1, 2, 3, 0], "observation/arm (0:3) + observation/hand (3:4)"),
        (["--role", "observation/arm=state"], [1, 2, 3], "observation/arm"),
        (
            ["--set", "observation/all=observation.hand"],
            [0, 1, 2, 3, 0],
            "observation/all (0:1) + observation/arm (1:4) + observation/hand (4:5)",
        ),
    ],
)
def test_the_state_and_the_action_go_by_role(flags, columns, said, tmp_path):
    state, actions = (episode := walk(0, 9)).steps["observation"]["state"], episode.steps["action"]
    seen = {"hand": state[:, 0], "arm": state[:, 1:], "time": np.arange(9.0), "image": np.zeros((9, 8, 8, 3), "u1")}
    write_episodes([Episode({"observation": seen, "command": actions})], tmp_path / "in")
    flags = [*flags, "--role", "command=action", "--relative", "0:2", "--json"]
    result = cli("stats", tmp_path / "in", "--openpi", tmp_path / "n.json", *flags)
    wanted = episode.with_steps(observation={"state": state[:, columns]})
    assert_same(json.loads(result.stdout), by_definition([wanted], 50, (0, 1)))
    assert f"The state is {said}, and the action is command." in result.stderr
