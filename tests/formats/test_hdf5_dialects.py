"""Files in the layouts of D4RL and robomimic, as other projects write them."""

import json
import re
import shlex

import h5py
import numpy as np
import pytest
from support import EXAMPLE, cli

from beam_envlog import DamageError, DataWarning, open_episodes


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


def test_libero_has_its_instruction_and_the_warning_has_flags_that_mend_it(tmp_path, out):
    frames = np.random.default_rng(0).integers(0, 255, (3, 8, 8, 3), np.uint8)
    arrays = demos([3], **{"obs/agentview_rgb": lambda _: frames})
    path = write_hdf5(tmp_path / "a.hdf5", arrays, problem_info={"language_instruction": '"open the drawer"'})
    flags = shlex.split(re.search(r"(--set .*)\.", cli("convert", path, "-o", out).stderr)[1])
    cli("convert", path, "-o", out, "--overwrite", *flags)
    (episode,) = open_episodes(out)
    assert episode.metadata == {"language_instruction": "open the drawer"}
    assert np.array_equal(episode.steps["observation"]["agentview_rgb"], np.rot90(frames, 2, (1, 2)))
    assert episode.steps["action"].ravel().tolist() == [1, 2, 2]


STEPS = np.arange(30) % 10
FALLS = np.array([*range(4), *range(10), *range(10), *range(6)])


@pytest.mark.parametrize(
    ("steps", "flags", "warning", "ends", "lengths"),
    [
        (STEPS, {"terminals": STEPS > 5, "timeouts": STEPS == 9}, "episode_ends='timeouts'", "timeouts", [10] * 3),
        (STEPS, {"terminals": STEPS > 5}, "episode_ends=N", 10, [10] * 3),
        (FALLS, {"terminals": np.isin(np.arange(30), [3, 29])}, "no timeouts", 10, [4, 10, 10, 6]),
    ],
)
def test_d4rl_flags_that_mislead_get_a_remedy(steps, flags, warning, ends, lengths, tmp_path, out):
    path = write_hdf5(tmp_path / "a.hdf5", {"observations": steps, "actions": steps, "rewards": steps, **flags})
    with pytest.warns(DataWarning, match=warning):
        open_episodes(path)
    assert "warning" not in cli("convert", path, "-o", out, "--episode-ends", ends).stderr
    for episodes in (open_episodes(path, episode_ends=ends), open_episodes(out)):
        assert [episode.steps["observation"].tolist() for episode in episodes] == [list(range(n)) for n in lengths]
        kept = [episode.steps.get("terminals", episode.steps["is_terminal"]) for episode in episodes]
        assert np.array_equal(np.concatenate(kept), flags["terminals"])


def test_episode_ends_is_refused_where_it_would_do_nothing(out):
    assert "--episode-ends is for D4RL" in cli("convert", EXAMPLE, "-o", out, "--episode-ends", 5, status=2).stderr


def test_another_layout_is_named_as_such(tmp_path):
    write_hdf5(tmp_path / "episode_0.hdf5", {"commands": [1], "sensors/qpos": [1]})
    assert "episode_0.hdf5 is HDF5 in another layout" in cli("inspect", tmp_path, status=2).stderr
