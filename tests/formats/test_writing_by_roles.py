"""RLDS, Minari, Zarr and Parquet outputs go by the roles of fields, and keep them."""

import json

import h5py
import numpy as np
import pytest
import raw
from support import expects

from beam_envlog import DataWarning, Episode, UsageError, open_episodes, write_episodes
from beam_envlog._formats._shared._observation import GatherObservation
from beam_envlog._formats.rlds import _features
from beam_envlog._formats.rlds._cameras import PrepareCameras
from beam_envlog._model import _tree

OUTPUTS = {name: {"format": name} for name in ("parquet", "tfrecord", "minari", "zarr")}
OUTPUTS["vla"] = {"format": "tfrecord", "preset": "vla"}
FRAMES = np.random.default_rng(0).integers(0, 256, (4, 16, 24, 3), np.uint8)
FIRST = np.moveaxis(FRAMES, -1, 1)
STORED = {
    "channel_first": FIRST,
    "whole_floats": FRAMES.astype(np.float32),
    "unit_floats": FIRST / np.float32(255),
    "stacked": np.concatenate([255 - FIRST, FIRST], axis=1),
}
VECTORS = np.arange(1, 9, dtype=np.float32).reshape(4, 2)
LOSES_LAST_ACTION = expects("lost their last action")


def episode(**fields):
    return Episode({"action": VECTORS, "reward": VECTORS[:, 0], **fields})


def features(folder):
    listed = _features.from_json(json.loads((folder / "features.json").read_text()))
    return {own.name.removeprefix("steps/"): (own.kind, own.dtype, own.shape) for own in listed}


@LOSES_LAST_ACTION
@pytest.mark.parametrize("output", ["tfrecord", "vla", "minari"])
def test_a_replay_buffer_gets_an_observation(output, tmp_path, out):
    source = open_episodes(raw.replay_buffer(tmp_path / "a.zarr")).apply(set="reward=1.0")
    write_episodes(source, out, **OUTPUTS[output])
    # Without its manifest, the Minari dataset is read as anyone's is.
    for found, given in zip(open_episodes(out / "data" if output == "minari" else out), source, strict=True):
        assert found.roles == {"observation/state": "state", "observation/img": "camera", "action": "action"}
        assert all(np.array_equal(found.steps["observation"][name], given.steps[name]) for name in ("state", "img"))
        assert np.array_equal(found.steps["action"][:-1], given.steps["action"][:-1])
    if output != "minari":
        assert features(out)["observation/img"] == ("image", "uint8", (16, 24, 3))


@LOSES_LAST_ACTION
def test_minaris_observation_is_a_plain_vector_where_that_is_all(out):
    given = Episode({"arm": VECTORS, "hand": -VECTORS[:, 0], "actions": VECTORS, "reward": VECTORS[:, 0]})
    write_episodes([given], out, format="minari")
    with h5py.File(out / "data/main_data.hdf5") as file:
        assert np.array_equal(file["episode_0/observations"], np.c_[VECTORS, -VECTORS[:, 0]])
        assert np.array_equal(file["episode_0/actions"], VECTORS[:-1])
    assert open_episodes(out)[0].names["observation"] == ("arm/0", "arm/1", "hand")


@LOSES_LAST_ACTION
@pytest.mark.parametrize("output", ["parquet", "tfrecord", "minari", "zarr"])
@pytest.mark.parametrize("form", STORED)
def test_a_camera_keeps_its_values_and_layout(form, output, out):
    write_episodes([episode(observation={"top": STORED[form]})], out, **OUTPUTS[output])
    found = open_episodes(out)
    assert np.array_equal(found[0].steps["observation"]["top"], STORED[form])
    assert np.array_equal(found.samples({"observation/top": 0})[1]["observation/top"], STORED[form][1])
    assert found[0].roles["observation/top"] == "camera"
    if output == "tfrecord" and form in ("channel_first", "whole_floats"):
        assert features(out)["observation/top"] == ("image", "uint8", (16, 24, 3))
    if output == "minari":
        space = json.loads(json.loads((out / "data/metadata.json").read_text())["observation_space"])["subspaces"][
            "top"
        ]
        assert (np.ptp(space["high"]), np.max(space["low"])) == (0, 0)
        assert np.max(space["high"]) == (1 if form == "unit_floats" else 255)


@pytest.mark.parametrize("form", STORED)
def test_the_vla_preset_has_one_image_of_bytes_in_each_camera(form, out):
    write_episodes([episode(top=STORED[form], state=VECTORS)], out, **OUTPUTS["vla"])
    wanted = {"top": FRAMES} | ({"top_before_1": 255 - FRAMES} if form == "stacked" else {})
    seen = open_episodes(out)[0].steps["observation"]
    assert seen.keys() == {*wanted, "state"}
    for name, frames in wanted.items():
        assert np.array_equal(seen[name], frames)
        assert features(out)[f"observation/{name}"] == ("image", "uint8", (16, 24, 3))


def test_the_vla_preset_says_what_it_does_to_floats(tmp_path):
    with pytest.warns(DataWarning, match="Rows of observation/top that the vla preset rounded to 8 bits: 4"):
        write_episodes([episode(top=STORED["unit_floats"] / 2)], tmp_path / "a", **OUTPUTS["vla"])
    centred = episode(top=STORED["unit_floats"] * 2 - 1)
    with pytest.raises(UsageError, match="holds values from -1 to 1"):
        write_episodes([centred.replace(roles={"top": "camera"})], tmp_path / "b", **OUTPUTS["vla"])
    mixed = [episode(observation={"top": own}) for own in (STORED["unit_floats"], centred.steps["top"].astype(float))]
    with pytest.raises(UsageError, match="holds images in some episodes, and other numbers in others"):
        write_episodes(mixed, tmp_path / "c", **OUTPUTS["vla"])


@LOSES_LAST_ACTION
@pytest.mark.parametrize("output", OUTPUTS)
def test_stated_roles_and_groups_survive(output, tmp_path, out):
    fields = {"command": VECTORS, "state": VECTORS, "joints": VECTORS, "table": FRAMES, "range": FRAMES[..., 0]}
    write_episodes([Episode({"reward": VECTORS[:, 0], **fields})], tmp_path / "source")
    roles = {"command": "action", "state": "none", "joints": "state", "table": "none", "range": "depth"}
    source = open_episodes(tmp_path / "source").apply(role=roles)
    write_episodes(source.apply(source_groups="action.move=0:2 delta, state.arm=0:2 absolute"), out, **OUTPUTS[output])
    found, is_gathered = open_episodes(out)[0], output not in ("parquet", "zarr")
    action, state, depth = (
        ("action", "observation/state", "observation/range") if is_gathered else ("command", "joints", "range")
    )
    assert found.roles == {action: "action", state: "state", depth: "depth"}
    assert {name: str(*own.values()) for name, own in found.groups.items()} == {
        action: "move=0:2 delta",
        state: "arm=0:2 absolute",
    }
    assert np.array_equal(_tree.get(found.steps, tuple(state.split("/"))), VECTORS)
    if OUTPUTS[output]["format"] == "tfrecord":
        assert features(out)["table"][0] == "tensor"


def test_no_append_mixes_two_layouts(tmp_path, out, monkeypatch):
    first, second = (raw.replay_buffer(tmp_path / f"{n}.zarr", [n]) for n in range(2))
    with monkeypatch.context() as patch:  # An earlier release wrote the fields as they were.
        for operation in (GatherObservation, PrepareCameras):
            patch.setattr(operation, "apply", lambda _, block: iter([block]))
        write_episodes(open_episodes(first), out, format="tfrecord", append=True)
    with pytest.raises(UsageError, match="The dataset has img where the new episodes have observation/img"):
        write_episodes(open_episodes([first, second]), out, format="tfrecord", append=True)
    for sources in ([first], [first, second]):
        write_episodes(open_episodes(sources), tmp_path / "new", format="tfrecord", append=True)
    assert [own.steps["observation"]["state"][0, 0] for own in open_episodes(tmp_path / "new")] == [0, 100]
