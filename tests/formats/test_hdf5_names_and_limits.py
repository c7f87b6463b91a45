"""What holds for every HDF5 reader: no stored value is replaced or left out, and limits hold for the total."""

import json
import tracemalloc

import h5py
import numpy as np
import pytest
from support import expects

from beam_envlog import DamageError, Error, open_episodes
from beam_envlog._formats import _segment
from beam_envlog._formats._shared import _hdf5, _names
from beam_envlog._read._planning import make_plan

ROWS = 5
# Each has the group of an episode, and the names of its observations and of its actions.
KINDS = {
    "aloha": ("/", "observations", "action"),
    "d4rl": ("/", "observations", "actions"),
    "maniskill": ("traj_{}", "obs", "actions"),
    "robomimic": ("data/demo_{}", "obs", "actions"),
    "minari": ("episode_{}", "observations", "actions"),
}
GROUPED = ["maniskill", "robomimic", "minari"]


def write(kind, folder, add, episodes=1, number=0):
    """A source with one file. `add` is given each episode's group."""
    place, observations, actions = KINDS[kind]
    path = folder / {"aloha": f"episode_{number}.hdf5", "minari": f"{number}/data/main_data.hdf5"}.get(
        kind, f"{number}.h5"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for episode in range(episodes):
            group, closes = file.require_group(place.format(episode)), kind in ("maniskill", "minari")
            group[f"{observations}/x"], group[actions] = np.arange(ROWS + closes), np.ones(ROWS)
            flags = {"d4rl": ("terminals", "timeouts"), "minari": ("terminations", "truncations")}.get(kind)
            if flags:
                group[flags[0]], group[flags[1]] = np.zeros(ROWS, bool), np.arange(ROWS) == ROWS - 1
                group["rewards"] = np.ones(ROWS)
            add(group)
    if kind == "minari":
        totals = {"total_episodes": episodes, "total_steps": episodes * ROWS}
        path.with_name("metadata.json").write_text(json.dumps(totals))
    return folder


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["is_first", "is_last", "is_terminal", "step_type", "observation"])
def test_an_array_with_the_name_of_our_field_is_kept_beside_it(kind, name, tmp_path):
    values = np.arange(ROWS + (kind == "minari")) % 2 * 7
    source = write(kind, tmp_path, lambda group: group.update({name: values, f"source_{name}": -values}))
    (episode,) = open_episodes(source)
    assert episode.steps[f"source_source_{name}"][: len(values)].tolist() == values.tolist()
    assert episode.steps[f"source_{name}"][: len(values)].tolist() == (-values).tolist()
    assert episode.steps["observation"]["x"].tolist() == list(range(episode.num_steps))
    assert np.flatnonzero(episode.steps["is_last"]).tolist() == [episode.num_steps - 1]
    (alone,) = open_episodes(source, fields=[f"source_source_{name}"])
    assert np.array_equal(alone.steps[f"source_source_{name}"], episode.steps[f"source_source_{name}"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_discount_is_the_field_unless_the_reader_makes_one(kind, tmp_path):
    gamma = np.full(ROWS + (kind == "minari"), 0.9)
    (episode,) = open_episodes(write(kind, tmp_path, lambda group: group.update(discount=gamma)))
    if kind in ("aloha", "robomimic"):
        assert np.array_equal(episode.steps["discount"], gamma)
    else:
        assert np.array_equal(episode.steps["source_discount"][: len(gamma)], gamma)
        assert episode.steps["discount"][:ROWS].tolist() == [1] * ROWS


@pytest.mark.parametrize("kind", ["aloha", "maniskill", "robomimic"])
def test_a_stored_is_terminal_says_how_an_episode_ended(kind, tmp_path):
    (episode,) = open_episodes(write(kind, tmp_path, lambda group: group.update(is_terminal=np.arange(ROWS) >= 3)))
    assert (episode.ending, episode.steps["source_is_terminal"][:ROWS].tolist()) == ("terminated", [0, 0, 0, 1, 1])


@pytest.mark.parametrize("kind", ["aloha", *GROUPED])
def test_attributes_and_arrays_of_one_name_are_all_metadata(kind, tmp_path):
    def add(group):
        group.attrs.update(attributes=1, camera=2, pose=3)
        group["camera/focus"], group["pose"] = 4, 5
        group[KINDS[kind][2]].attrs["unit"] = "rad"

    (episode,) = open_episodes(write(kind, tmp_path, add))
    assert episode.metadata == {
        "attributes": {KINDS[kind][2]: {"unit": "rad"}},
        "source_attributes": 1,
        "camera": 2,
        "source_camera": {"focus": 4},
        "pose": 3,
        "source_pose": 5,
    }


def test_a_value_and_a_group_of_one_name_both_survive_in_either_order():
    entries = [(("a", "b"), 1), (("a",), 2), (("a", "b", "c"), 3), (("a", "b", "d"), 4), (("source_a",), 5)]
    assert _names.nested_apart(entries) == {
        "a": {"b": 1, "source_b": {"c": 3, "d": 4}},
        "source_source_a": 2,
        "source_a": 5,
    }


@pytest.mark.parametrize("kind", GROUPED)
def test_what_belongs_to_no_episode_is_the_datasets_metadata(kind, tmp_path):
    source = write(kind, tmp_path, lambda group: group.file.update({"stats/actions": [1, 2], "stats/obs": [3] * 7}))
    assert make_plan(source).sources[0].metadata["stats"]["actions"].tolist() == [1, 2]
    assert len(list(open_episodes(source))) == 1


@pytest.mark.parametrize("kind", GROUPED)
@expects("extra.* is damaged, and is left out")
def test_an_episode_under_another_name_is_not_left_out_in_silence(kind, tmp_path):
    source = write(kind, tmp_path, lambda group: group.parent.copy(group, "extra"))
    with pytest.raises(DamageError, match=r"extra holds an episode, and is not named as one.*skip_damaged"):
        open_episodes(source)
    assert len(list(open_episodes(source, skip_damaged=True))) == 1


def refused(source, cause):
    """Reading it fails before much memory is taken."""
    tracemalloc.start()
    try:
        with pytest.raises(Error, match=cause):
            [(episode.metadata, episode.steps) for episode in open_episodes(source)]
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()


def unwritten(count, *shape):
    def add(group):
        for number in range(count):
            group.create_dataset(f"m{number}", shape, "f4", chunks=True)

    return add


@pytest.mark.parametrize("kind", KINDS)
def test_the_metadata_arrays_of_an_episode_are_limited_together(kind, tmp_path):
    refused(write(kind, tmp_path, unwritten(300, 500_000)), "limit")


@pytest.mark.parametrize("kind", GROUPED)
def test_the_metadata_of_a_files_episodes_is_limited_together(kind, tmp_path):
    refused(write(kind, tmp_path, unwritten(1, 2_000_000), episodes=40), "its metadata takes over 64 MiB")


@pytest.mark.parametrize("kind", KINDS)
def test_the_metadata_of_all_files_is_limited_together(kind, tmp_path):
    for number in range(12):
        write(kind, tmp_path, unwritten(1, 1_500_000), number=number)
    refused(tmp_path, "the sources' metadata takes over 64 MiB")


@pytest.mark.parametrize("kind", GROUPED)
def test_one_episode_with_much_metadata_does_not_stand_for_all(kind, tmp_path):
    source = write(
        kind, tmp_path, lambda group: unwritten(int(group.name.endswith("_0")), 5_000_000)(group), episodes=40
    )
    assert [len((episode.metadata or {}).get("m0", ())) for episode in open_episodes(source)] == [5_000_000] + [0] * 39


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["attributes", "names", "text"])
def test_links_and_fill_values_do_not_get_round_the_limit(kind, way, tmp_path):
    def add(group):
        if way == "text":
            group.create_dataset("notes", (5000,), h5py.string_dtype(), chunks=True, fillvalue="x" * 100_000)
            return
        inner = group.create_group("level0")
        inner.attrs["note"] = "x" * 500_000 * (way == "attributes")
        for level in range(1, 10):
            inner, lower = group.create_group(f"level{level}"), inner
            inner["a"] = inner["b" * (60_000 if way == "names" else 1)] = lower

    refused(write(kind, tmp_path, add), "its metadata takes over 64 MiB")


@pytest.mark.parametrize("kind", KINDS)
def test_the_fields_of_an_episode_are_limited_together(kind, tmp_path, monkeypatch):
    for module in (_segment, _hdf5):
        monkeypatch.setattr(module, "episode_memory_limit", lambda: 100 << 20)
    refused(write(kind, tmp_path, unwritten(20, ROWS + (kind == "minari"), 1_000_000)), "too much for this machine")


def test_d4rls_flags_cannot_claim_episodes_without_end(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in ("observations", "actions", "terminals", "timeouts"):
            file.create_dataset(name, (2**31,), "u1", chunks=(2**20,), fillvalue=1)
    refused(tmp_path, "limit")
