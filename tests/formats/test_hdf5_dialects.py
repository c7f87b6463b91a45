"""Files in the layouts of D4RL and robomimic, as other projects write them."""

import itertools
import json

import h5py
import numpy as np
import pytest
from support import EXAMPLE, cli

from beam_envlog import DamageError, open_episodes
from beam_envlog._formats._abilities import OpenFiles
from beam_envlog._formats._reader import Found, Planning
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats.d4rl._reading import D4rlReader
from beam_envlog._model import _columns, _tree
from beam_envlog._read._planning import make_plan
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp


def write_hdf5(path, arrays, **attributes):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
        if attributes:
            file["data"].attrs.update({name: json.dumps(value) for name, value in attributes.items()})
    return path


def demos(lengths, **arrays):
    """Each array is a function of a demo's length."""
    arrays = {"actions": lambda n: np.arange(n, dtype="f4")[:, None], "obs/q": lambda n: np.ones((n, 2))} | arrays
    return {f"data/demo_{d}/{name}": make(n) for d, n in enumerate(lengths) for name, make in arrays.items()}


def test_arrays_without_a_row_for_each_step_are_metadata(tmp_path):
    once = {"initial_state/q": lambda _: np.ones((1, 2)), "src_demo_inds": lambda _: [4, 5], "states": lambda _: []}
    path = write_hdf5(
        tmp_path / "a.hdf5", demos([5, 1, 2], **once), env_args={"sim_args": {"dt": 0.01, "decimation": 5}}
    )
    for episode, length in zip(open_episodes(path), [5, 1, 2], strict=True):
        assert (episode.num_steps, episode.fps, episode.metadata["src_demo_inds"].tolist()) == (length, 20, [4, 5])
        assert episode.metadata["initial_state"]["q"].tolist() == [[1, 1]]
        assert not {"initial_state", "states", "src_demo_inds"} & episode.steps.keys()


def test_an_array_that_is_short_in_one_demo_is_damage(tmp_path):
    path = write_hdf5(tmp_path / "a.hdf5", demos([5, 6, 7], states=lambda n: np.ones((min(n, 6), 2))))
    with pytest.raises(DamageError, match="the fields of demo_2 differ in their rows"):
        list(open_episodes(path))


TIMES = np.arange(5.0)


def libero(path, convention="opengl", delay=1):
    """Each value is its own time. Action t is taken in state t, and the observation in its row is `delay` later."""
    frames = np.broadcast_to((TIMES + delay)[:, None, None, None], (5, 8, 8, 3)).astype("u1").copy()
    frames[:, 0] = 255
    arrays = {"actions": TIMES[:, None], "states": np.tile(TIMES[:, None], 12), "robot_states": TIMES + delay}
    arrays |= {"obs/joint_states": np.tile(TIMES[:, None] + delay, 7), "obs/agentview_rgb": frames}
    arrays |= dict.fromkeys(["rewards", "dones"], np.uint8(TIMES == 4))
    arrays = {f"data/demo_0/{name}": values for name, values in arrays.items()}
    write_hdf5(path, arrays, problem_info={"language_instruction": '"open the drawer"'})
    with h5py.File(path, "r+") as file:
        file["data"].attrs["macros_image_convention"] = convention
    return path


def test_liberos_actions_move_to_the_observation_before_them(tmp_path, out):
    path = libero(tmp_path / "a.hdf5")
    assert "warning" not in cli("convert", path, "-o", out, "--workers", 1).stderr
    for episodes in (open_episodes(path), open_episodes(out)):
        (episode,) = episodes
        steps, seen = episode.steps, episode.steps["observation"]
        assert (episode.ending, episode.final_step, episode.total_reward) == ("terminated", "filler", 1)
        for times in (seen["joint_states"][:, 0], seen["agentview_rgb"][:, -1, 0, 0], steps["robot_states"]):
            assert times.tolist() == [1, 2, 3, 4, 5]
        assert steps["action"][:, 0].tolist() == steps["states"][:, 0].tolist() == [1, 2, 3, 4, 0]
        assert steps["reward"].tolist() == steps["dones"].tolist() == [0, 0, 0, 1, 0]
        assert (seen["agentview_rgb"][:, 0] == 255).all()
        first = episode.metadata["first_action"]
        assert (first["action"].tolist(), first["states"].tolist(), first["reward"]) == ([0], [0] * 12, 0)
        assert episode.metadata["language_instruction"] == "open the drawer"
        samples = episodes.samples(["action", "observation/agentview_rgb"])
        assert [(s["action"][0], s["observation/agentview_rgb"][-1, 0, 0]) for s in samples] == [
            (t, t) for t in TIMES[1:]
        ]


def test_any_rows_of_libero_are_those_of_the_whole_demo(tmp_path):
    (segment,) = make_plan(path := libero(tmp_path / "a.hdf5")).sources[0].segments
    whole = open_episodes(path)[0].steps
    for start, stop in itertools.combinations(range(6), 2):
        rows = segment.decode_rows(0, start, stop, ReadOptions())
        assert _columns.equal(rows, _tree.sliced(dict(whole), slice(start, stop)))
    (located,) = segment.locators([0], ("states",))
    assert np.array_equal(located["states"].fetch(range(5), OpenFiles()), whole["states"])


def test_libero_that_was_recorded_again_in_our_alignment_is_not_moved(tmp_path):
    (episode,) = open_episodes(libero(tmp_path / "a.hdf5", delay=0))
    assert episode.steps["action"][:, 0].tolist() == episode.steps["robot_states"].tolist() == TIMES.tolist()
    assert episode.final_step == "action"


@pytest.mark.parametrize("convention", ["opengl", "opencv"])
def test_inspect_says_which_way_up_liberos_frames_are(convention, tmp_path):
    done = cli("inspect", libero(tmp_path / "a.hdf5", convention))
    assert ("upside down" in done.stdout, done.stderr) == (convention == "opengl", "")


ROWS = np.arange(30)
STEPS = ROWS % 10
FALLS = np.array([*range(4), *range(10), *range(10), *range(6)])
UNEVEN = np.array([*range(8), *range(12), *range(10)])
ENDS_OF_UNEVEN = np.isin(ROWS, [7, 19, 29])


def d4rl(tmp_path, steps, arrays):
    return write_hdf5(tmp_path / "a.hdf5", {"observations": steps, "actions": steps, "rewards": steps, **arrays})


def assert_episodes(episodes, lengths, terminals):
    assert [episode.num_steps - (episode.final_step == "filler") for episode in episodes] == lengths
    kept = [
        e.steps["terminals"][:n] if "terminals" in e.steps else (np.arange(n) == n - 1) & (e.ending == "terminated")
        for e, n in zip(episodes, lengths)
    ]
    assert np.array_equal(np.concatenate(kept), terminals)


@pytest.mark.parametrize(
    ("steps", "arrays", "lengths"),
    [
        (STEPS, {"terminals": STEPS > 5, "timeouts": STEPS == 9}, [10] * 3),
        (STEPS, {"terminals": np.isin(ROWS, [18, 19]), "timeouts": STEPS == 9}, [10] * 3),
        (UNEVEN, {"terminals": UNEVEN > 5, "timeouts": ENDS_OF_UNEVEN}, [8, 12, 10]),
        (
            STEPS,
            {"terminals": np.isin(STEPS, [3, 4, 5, 7]) & (ROWS > 4) | (STEPS == 6), "timeouts": STEPS == 9},
            [10] * 3,
        ),
        (STEPS, {"terminals": STEPS > 5, "next_observations": STEPS + 1}, [10] * 3),
        (FALLS, {"terminals": np.isin(ROWS, [3, 29]), "next_observations": FALLS + 1}, [4, 10, 10, 6]),
        (ROWS, {"terminals": np.isin(ROWS, [3, 4, 9, 29]), "timeouts": ROWS == 19}, [4, 1, 5, 10, 10]),
    ],
)
def test_d4rls_episodes_are_right_where_the_data_settles_them(steps, arrays, lengths, tmp_path):
    assert_episodes(open_episodes(d4rl(tmp_path, steps, arrays)), lengths, arrays["terminals"])


@pytest.mark.parametrize(
    ("steps", "arrays", "advice", "ends", "lengths"),
    [
        (
            UNEVEN,
            {"terminals": np.isin(UNEVEN, [3, 4, 5]), "timeouts": ENDS_OF_UNEVEN},
            "timeouts",
            "timeouts",
            [8, 12, 10],
        ),
        (STEPS, {"terminals": STEPS > 5}, "1000", 10, [10] * 3),
        (FALLS, {"terminals": np.isin(ROWS, [3, 29])}, "1000", 10, [4, 10, 10, 6]),
        (FALLS, {"terminals": ROWS == 3, "next_observations": np.roll(FALLS, -1)}, "1000", 10, [4, 10, 10, 6]),
        (FALLS, {"terminals": ROWS == 3, "next_observations": FALLS + 0.5}, "1000", 10, [4, 10, 10, 6]),
    ],
)
def test_d4rl_is_refused_where_its_flags_leave_the_episodes_open(steps, arrays, advice, ends, lengths, tmp_path, out):
    path = d4rl(tmp_path, steps, arrays)
    assert f"--episode-ends {advice}" in cli("convert", path, "-o", out, status=2).stderr
    assert "warning" not in cli("convert", path, "-o", out, "--episode-ends", ends, "--workers", 1).stderr
    for episodes in (open_episodes(path, episode_ends=ends), open_episodes(out)):
        assert_episodes(episodes, lengths, arrays["terminals"])


@pytest.mark.parametrize(
    ("ends", "lengths"),
    [
        ("terminals", [3, 1, 1, 2, 6, 1, 1, 15]),
        ("terminals:10", [3, 1, 1, 2, 6, 1, 1, 10, 5]),
        ("runs", [5, 2, 8, 15]),
        ("timeouts:10", [7, 10, 10, 3]),
        ("every:10", [10, 10, 10]),
    ],
)
def test_episode_ends_says_each_thing_that_flags_may_mean(ends, lengths, tmp_path):
    path = d4rl(tmp_path, ROWS, {"terminals": np.isin(ROWS, [2, 3, 4, 12, 13, 14]), "timeouts": ROWS == 6})
    source = D4rlReader("d4rl").plan(
        Found(str(path), Stamp.of(str(path), _files.entry(str(path)))), Planning("", options={"episode_ends": ends})
    )
    assert source.segments[0].facts(0, len(lengths) + 1)["num_steps"].tolist() == lengths


def test_episode_ends_is_refused_where_it_would_do_nothing(out):
    assert (
        "--episode-ends is for the format d4rl"
        in cli("convert", EXAMPLE, "-o", out, "--episode-ends", 5, status=2).stderr
    )


def test_another_layout_is_named_as_such(tmp_path):
    write_hdf5(tmp_path / "episode_0.hdf5", {"commands": [1], "sensors/qpos": [1]})
    assert "episode_0.hdf5 is HDF5 in another layout" in cli("inspect", tmp_path, status=2).stderr
