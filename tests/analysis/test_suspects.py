import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from analysis import teleoperated
from analysis.faults import PLANTED, demo, with_faults
from PIL import Image, ImageDraw
from support import COMMAND, EXAMPLE, PUBLIC, cli, expects, lerobot, minari, needs_public, rlds

from beam_envlog import Episode, write_episodes
from beam_envlog._analysis.statistics import _register
from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._analysis.viewer import _scanning
from beam_envlog._model._block import merge
from beam_envlog._model._episode import block_of


def stats(*arguments):
    return json.loads(cli("stats", *arguments, "--json").stdout)


def accumulated(episodes, workers=3):
    parts = [Accumulator() for _ in range(workers)]
    for number, episode in enumerate(episodes):
        parts[number % workers].add(block_of(episode))
    for part in parts[1:]:
        parts[0].merge(part)
    return parts[0]


def data_of(page, name):
    return json.loads(re.search(rf'id="{name}">(.*?)</script>', page.read_text())[1])


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    write_episodes(with_faults(), folder := tmp_path_factory.mktemp("faulty") / "data", num_shards=3)
    return folder


def test_each_planted_fault_is_named_and_nothing_else(faulty):
    found = stats(faulty, "--workers", 2)
    named = {kind: (own["count"], own["ids"]) for kind, own in found["suspects"].items()}
    assert named == {kind: (1, [name]) for kind, name in PLANTED.items()}
    evidence = {kind: own["evidence"][0] for kind, own in found["suspects"].items()}
    assert evidence["non_finite"] == {
        "id": "=1+1",
        "text": "observation/state[0] is NaN at step 3",
        "field": "observation/state",
        "dimension": 0,
        "step": 3,
    }
    assert (evidence["duplicate"]["repeats"], evidence["blank_camera"]["field"]) == ("demo/0", "observation/front")
    assert found["suspects"] == accumulated(with_faults()).result()["suspects"]
    assert found["constant_dimensions"] == {"observation/state": ["[2]"], "discount": ["[]"]}
    assert found["values"]["metadata/operator"] == {"counts": {"a": 20, "b": 20}, "others": 0}
    assert (
        "frozen camera: 1 episode (demo/7)\n  demo/7: observation/front shows the same" in cli("stats", faulty).stdout
    )


@pytest.mark.parametrize("source", [EXAMPLE, lerobot("v30_image"), minari("cartpole-v0")], ids=lambda path: path.name)
def test_clean_data_has_no_suspects(source):
    assert (
        stats(source, "--fields", "observation/state,action" if "v30" in source.name else "observation")["suspects"]
        == {}
    )


@needs_public
@pytest.mark.parametrize(
    "name",
    [
        "tfds_locomotion",
        "archgym/2023_latency_100",
        "d4rl/hopper_medium-v2.hdf5",
        "robomimic",
        "g1_footage",
        "groot_demo",
        "maniskill",
        "zarr",
        "dreamer",
    ],
)
def test_public_data_has_no_suspects(name):
    assert stats(PUBLIC / name)["suspects"] == {}


@needs_public
def test_tfdss_placeholder_frames_are_blank():
    assert list(stats(PUBLIC / "rlds_tfds_bridge")["suspects"]) == ["blank_camera"]


def test_what_every_episode_has_is_a_trait():
    found = accumulated([demo(number).replace(ending="unfinished") for number in range(4)]).result()
    assert (found["suspects"], found["shared_traits"]) == ({}, ["unfinished"])


def test_sources_splits_and_labels():
    found = stats(rlds("robot"), rlds("robot_b"), rlds("labels"))
    assert sum(own["episodes"] for own in found["sources"].values()) == found["episodes"]
    assert found["splits"]["val"]["steps"] == stats(rlds("robot"), rlds("robot_b"), "--from-split", "val")["steps"]
    assert found["values"]["metadata/episode_metadata/task"]["counts"]["wipe"] == 1


def test_memory_is_bounded_by_a_sample_that_keeps_what_was_seen(monkeypatch):
    monkeypatch.setattr(_register, "MOST_EPISODES", 12)
    found = accumulated(with_faults(60)).result()
    assert found["compared_episodes"] <= 12 + 5
    assert all(
        found["suspects"][kind]["ids"] == [PLANTED[kind]] for kind in ("non_finite", "blank_camera", "unfinished")
    )


def test_of_many_episodes_the_page_takes_suspects_extremes_and_a_sample(monkeypatch):
    for name, value in {"ALL_UP_TO": 20, "_EXTREMES": 1, "_SAMPLE": 4}.items():
        monkeypatch.setattr(_scanning, name, value)
    chosen = _scanning.chosen(accumulated(with_faults()).register)
    assert [[own["kind"] for own in chosen[number, -1]] for number in range(1, 19, 2)] == [[kind] for kind in PLANTED]
    assert 9 < len(chosen) <= 9 + 4 + 4


def test_the_page_shows_exactly_the_episodes_asked_for_as_the_recipe_leaves_them(faulty, tmp_path):
    (tmp_path / "ids.txt").write_text("demo/11\ndemo/20\n")
    cli("stats", faulty, "--ids", tmp_path / "ids.txt", "--every", 2, "--report", page := tmp_path / "page.html")
    assert [(row["name"], row["steps"]) for row in data_of(page, "rows")["rows"]] == [
        ("demo/11", 200),
        ("demo/20", (demo(20).num_steps + 1) // 2),
    ]
    shown = data_of(page, "episode-0")
    assert [camera["name"] for camera in shown["cameras"]] == ["observation/depth", "observation/front"]
    assert [own["name"] for own in shown["fields"]] == ["action", "observation/state", "reward", "discount"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_no_number_is_split_at_80_columns():
    import pty

    reading, writing = pty.openpty()
    variables = os.environ | {"COLUMNS": "80", "NO_COLOR": "1", "TERM": "dumb"}
    process = subprocess.Popen([*COMMAND, "stats", rlds("robot")], stdout=writing, env=variables)
    os.close(writing)
    shown = b""
    with pytest.raises(OSError), open(reading, "rb", 0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
        raise OSError
    process.wait()
    numbers = re.findall(r"(?<= )-?\d[\d.,e+-]*(?=\s)", cli("stats", rlds("robot")).stdout)
    assert len(numbers) > 100
    assert set(numbers) <= set(shown.decode().split())


def test_metadata_that_is_one_array():
    assert accumulated([demo(0).replace(metadata=np.arange(3))]).result()["values"].keys() == {"task"}


@expects("which is lossy", "observation.state")
def test_a_frozen_camera_is_found_while_h264_changes_its_quantiser(out):
    def frame(step):
        picture = Image.new("RGB", (320, 240), (222, 226, 230))
        pen = ImageDraw.Draw(picture)
        pen.line([40 + 5 * step, 0, 160, 100 + 2 * step], fill=(245, 150, 40), width=30)
        pen.rectangle([130, 90 + 3 * step, 190, 150 + 3 * step], fill=(205, 60, 50), outline=(60, 64, 72), width=9)
        return np.asarray(picture)

    def episode(last_new_step):
        frames = np.stack([frame(min(step, last_new_step) % 25) for step in range(80)])
        return Episode.from_rollout({"wrist": frames}, np.ones((80, 2)), metadata={"task": "lift"}, fps=30)

    write_episodes(map(episode, [80, 12, 17, 20]), out, format="lerobot", video="h264")
    evidence = stats(out)["suspects"]["frozen_camera"]["evidence"]
    # A frame between key frames is coarser than they are, so the run may start a step late.
    assert [own["step"] for own in evidence] in ([12, 17, 20], [12, 18, 20])


@pytest.mark.parametrize(
    ("roles", "groups", "kinds"),
    [
        ({}, "", ["joint_jump", "stuck_joint"]),
        ({"observation/arm": "none"}, "", []),
        ({}, "observation/arm.all=0:3 velocity", []),
        ({}, "action.move=0:3 delta", ["joint_jump"]),
    ],
)
def test_joints_go_by_roles_and_kinds(roles, groups, kinds):
    def renamed(number):
        steps = teleoperated.episode(number, (2, 8)).steps
        state = steps["observation"]["state"]
        episode = Episode({"observation": {"arm": state[:, :3], "grip": state[:, 3:]}, "command": steps["action"]})
        episode = episode.replace(roles={"command": "action"} | roles, names={"observation/arm": list("abc")})
        return episode.replace(groups=groups) if groups else episode

    found = accumulated(map(renamed, (0, 1, 3))).result()["suspects"]
    places = {
        kind: [(own["field"], own["dimension"], own["step"]) for own in found[kind]["evidence"]] for kind in found
    }
    assert places == {kind: [("observation/arm", *teleoperated.PLANTED[kind][2:])] for kind in kinds}


@pytest.mark.parametrize(("rows", "drift", "is_jump"), [(50, 0, False), (1, 0, True), (50, 0.3, True)])
def test_a_noisy_switch_without_a_name_is_no_jump(rows, drift, is_jump):
    state = np.sin(np.arange(150)[:, np.newaxis] / [20, 25, 30]) * [1, 1, drift]
    state[50 : 50 + rows, 2] += 1
    state += np.random.default_rng(0).normal(0, 1e-4, state.shape)
    episodes = [Episode({"observation": {"state": own}}) for own in (state, state * [1, 1, 0])]
    assert ("joint_jump" in accumulated(episodes).result()["suspects"]) == is_jump


def in_one_block(observations):
    accumulator = Accumulator()
    accumulator.add(merge([block_of(Episode({"observation": own}, id=f"e{n}")) for n, own in enumerate(observations)]))
    return accumulator.result()


@pytest.mark.parametrize(("start", "unit"), [(0, 0.1), (17 * 10**17, 10**8)])
def test_a_gap_in_time_is_found_beside_an_episode_without_times(start, unit):
    rows = np.arange(26)
    times = [{"timestamp": start + (rows + 20 * (rows >= 10)) * unit}, {"timestamp": start + rows * unit}, {}]
    (found,) = in_one_block([{"state": rows / 2} | own for own in times])["suspects"]["time_gap"]["evidence"]
    assert (found["id"], found["step"], f"skips {21 * unit:.4g} at step 10" in found["text"]) == ("e0", 10, True)


@pytest.mark.parametrize("missing", [None, np.nan])
def test_rows_without_a_time_are_no_gap_and_hide_none(missing):
    def times(gap):
        return {"time": [missing if 3 <= row < 8 else row / 10 + 2 * (row >= gap) for row in range(26)]}

    found = in_one_block([times(26), times(15), times(5)])["suspects"]["time_gap"]["evidence"]
    assert sorted((own["id"], own["text"]) for own in found) == [
        ("e1", "observation/time skips 2.1 at step 15, where steps are 0.1 apart"),
        ("e2", "observation/time skips 2.6 from step 2 to 8, where steps are 0.1 apart"),
    ]


def test_an_episode_without_a_state_does_not_hide_the_faults_of_others():
    rows = np.arange(100)[:, np.newaxis]
    states = [np.sin(rows / (9 + n + np.arange(3))) for n in range(3)]
    states[1][60:, 2] += 5
    found = in_one_block([*({"state": own, "note": ["a"] * 100} for own in states), {"note": ["a"] * 100}])
    (jump,) = found["suspects"]["joint_jump"]["evidence"]
    assert (jump["id"], jump["dimension"], jump["step"]) == ("e1", 2, 60)
    assert [found["fields"]["observation/state"][key] for key in ("count", "null_count")] == [300, 100]
