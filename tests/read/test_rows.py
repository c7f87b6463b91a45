"""A range of an episode's rows is read alone, and equals that part of the whole episode."""

import h5py
import numpy as np
import pytest
from support import AS_JSON, DATA, EXAMPLE, expects, lerobot, minari, recorded, rlds

from beam_envlog import open_episodes
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._model import _columns, _tree


def d4rl(path, closes):
    with h5py.File(path, "w") as file:
        observations = np.arange(22.0).reshape(11, 2)
        file.update(observations=observations[:-1], actions=np.arange(10.0), rewards=np.arange(10.0)[:, None])
        file.update(terminals=np.arange(10) == 3, timeouts=np.arange(10) == 9)
        file.update({"next_observations": observations[1:]} if closes else {})
    return path


def robomimic(path, closes):
    with h5py.File(path, "w") as file:
        for number in range(2):
            demo, states = file.create_group(f"data/demo_{number}"), np.arange(6.0) + number
            demo.update({"obs/x": states[:-1], "actions": -states[1:], "dones": np.arange(5) == 4 + number})
            demo.update({"next_obs/x": states[1:]} if closes else {})
    return path


READ_ALONE = {
    "log": EXAMPLE,
    "jagged": recorded("jagged"),
    "lerobot-3.0": lerobot("v30_video"),
    "lerobot-2.1": lerobot("v21_image"),
    "minari": minari("reach-v0"),
    **{f"our-{name}": DATA / "format-2" / name for name in ("parquet", "lerobot", "minari")},
    "d4rl": lambda path: d4rl(path, closes=False),
    "robomimic": lambda path: robomimic(path, closes=False),
}
READ_WHOLE = {
    "rlds": rlds("robot"),
    "renumbered-labels": [rlds("labels"), rlds("labels_b")],
    "closed-d4rl": lambda path: d4rl(path, closes=True),
    "closed-robomimic": lambda path: robomimic(path, closes=True),
}


def by_row(tree):
    """Without types, as those follow from the values of the rows that were read."""
    tree = _tree.map_leaves(_columns.decoded, tree)
    return {path: list(column) for path, column in _tree.leaves(tree) if any(value is not None for value in column)}


@expects(AS_JSON, "is_last is never set")
@pytest.mark.parametrize("fields", [None, ["action"]], ids=["all", "action"])
@pytest.mark.parametrize("name", [*READ_ALONE, *READ_WHOLE])
def test_rows_equal_those_of_the_whole_episode(name, fields, tmp_path, monkeypatch):
    source = (READ_ALONE | READ_WHOLE)[name]
    episodes = open_episodes(source(tmp_path / "a.hdf5") if callable(source) else source, fields=fields)
    plan, wholes = episodes.__plan__()[0], [episodes[0], episodes[-1]]
    if name in READ_ALONE:
        monkeypatch.delattr(EpisodeRange, "read")
    for episode in wholes:
        length = episode.num_steps
        for start, stop in {
            (0, 1),
            (length // 2, length // 2 + 1),
            (length - 1, length),
            (length // 3, length),
            (0, length),
        }:
            found = plan.episodes.read_rows(episode.index, start, stop, plan.options)
            assert _columns.equal(by_row(found), by_row(_tree.sliced(episode.steps, slice(start, stop))))
