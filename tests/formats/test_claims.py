"""Each claim in a dataset's metadata is made wrong in turn. No episode may then come out wrong, and none unsaid."""

import shutil

import h5py
import numpy as np
import pytest
from formats.handmade import CAMERA, LENGTHS, LIST, build, change, encode, frame_of, load, numbers_of, read, save
from support import cli, manifest, minari

from beam_envlog import DamageError, open_episodes
from beam_envlog._analysis._verification import verify

WHOLE = [numbers_of(episode) for episode in range(len(LENGTHS))]
FAULTS = ["too small", "too large", "another's", "null", "absent"]
POINTERS = [
    "episode_index",
    "length",
    "dataset_from_index",
    "dataset_to_index",
    *(f"{prefix}/{name}_index" for prefix in ("data", f"videos/{CAMERA}") for name in ("chunk", "file")),
    *(f"videos/{CAMERA}/{end}_timestamp" for end in ("from", "to")),
]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return {version: build(tmp_path_factory.mktemp("sound"), version) for version in LIST}


def problems(folder):
    return "\n".join(problem for verdict in verify(folder) for problem in verdict.problems)


def spoil(entries, key, fault, other=None):
    step = 0.2 if "timestamp" in key else 1
    if fault == "absent":
        del entries[key]
    elif fault in ("too small", "too large"):
        entries[key] += step if fault == "too large" else -step
    else:
        entries[key] = None if fault == "null" else other


@pytest.mark.parametrize("episode", [0, 4, 5])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("version", "key"), [*(("v3.0", key) for key in POINTERS), *(("v2.1", key) for key in POINTERS[:2])]
)
def test_a_wrong_entry_of_an_episode(version, key, fault, episode, sound, tmp_path):
    folder = shutil.copytree(sound[version], tmp_path / "data")
    listed = load(folder / LIST[version])
    spoil(listed[episode], key, fault, listed[3 if episode == 0 else 2][key])
    if fault == "absent" and version == "v3.0":  # A table lacks a column in all of its rows.
        listed = [{name: value for name, value in entry.items() if name != key} for entry in listed]
    is_changed = listed != load(folder / LIST[version])
    save(folder / LIST[version], listed)
    found, said = read(folder, skip_damaged=True)
    assert [numbers for numbers in WHOLE if numbers in found] == found
    assert len(found) >= (0 if fault == "absent" and key.startswith("videos") else len(WHOLE) - 1)
    assert (LIST[version] in said, LIST[version] in problems(folder)) == (is_changed, is_changed), said


@pytest.mark.parametrize("fault", ["too small", "too large", "null", "absent"])
@pytest.mark.parametrize("key", ["total_episodes", "total_frames", "total_tasks"])
@pytest.mark.parametrize("version", LIST)
def test_a_wrong_total(version, key, fault, sound, tmp_path):
    folder = shutil.copytree(sound[version], tmp_path / "data")
    change(folder / "meta/info.json", lambda info: spoil(info, key, fault))
    found, said = read(folder)
    assert (found, "info.json" in said, key in problems(folder)) == (WHOLE, True, True)


@pytest.mark.parametrize("template", [None, "elsewhere/{video_key}.bin", "{unknown}", "data/one"])
@pytest.mark.parametrize("key", ["data_path", "video_path"])
@pytest.mark.parametrize("version", LIST)
def test_a_wrong_template(version, key, template, sound, tmp_path):
    folder = shutil.copytree(sound[version], tmp_path / "data")
    change(folder / "meta/info.json", lambda info: info.update({key: template}))
    assert "info.json" in problems(folder)
    if template in (None, "{unknown}"):
        with pytest.raises(DamageError, match=r"info\.json: the path"):
            open_episodes(folder)
    else:
        found, said = read(folder)
        assert (found, f"info.json: its {key} is" in said) == (WHOLE, True)


def test_the_file_pointers_that_lerobots_converter_once_wrote(sound, tmp_path):
    """It gave the episode that opens a file the number of the file before (lerobot#2401)."""
    folder = shutil.copytree(sound["v3.0"], tmp_path / "data")
    change(folder / LIST["v3.0"], lambda listed: listed[3].update({"data/file_index": 0}))
    found, said = read(folder)
    assert (found, "its rows are in data/chunk-000/file-001.parquet" in said) == (WHOLE, True)


def test_a_short_video_borrows_no_frame(sound, tmp_path):
    folder = shutil.copytree(sound["v3.0"], tmp_path / "data")
    encode(min(folder.glob("videos/**/*.mp4")), map(frame_of, [*WHOLE[0][:-2], *WHOLE[1], *WHOLE[2]]))

    def close_up(listed):
        for entry, ends in zip(listed, (["to"], ["from", "to"], ["from", "to"])):
            entry.update({(key := f"videos/{CAMERA}/{end}_timestamp"): entry[key] - 0.2 for end in ends})

    change(folder / LIST["v3.0"], close_up)
    assert read(folder, skip_damaged=True)[0] == WHOLE[1:]
    assert "file-000.mp4: the video is too short: episode 0 has 3 frames for 5 rows" in problems(folder)


def scramble(path):
    content = bytearray(path.read_bytes())
    start, stop = content.index(b"mdat") + 4, content.index(b"moov") - 4
    content[start:stop] = b"\xee" * (stop - start)
    path.write_bytes(content)


HARMS = {
    "an empty video": ("videos/**/*.mp4", lambda path: path.write_bytes(b"")),
    "a video that fails on decoding": ("videos/**/*.mp4", scramble),
    "a video without its end": ("videos/**/*.mp4", lambda path: path.write_bytes(path.read_bytes()[:-900])),
    "rows without their footer": ("data/*/*", lambda path: path.write_bytes(path.read_bytes()[:-40])),
}


@pytest.mark.parametrize("to", ["parquet", "lerobot"])
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("version", LIST)
def test_skipping_loses_only_what_a_harm_touches(version, harm, to, sound, tmp_path, out):
    folder, (pattern, apply) = shutil.copytree(sound[version], tmp_path / "data"), HARMS[harm]
    apply(harmed := max(folder.glob(pattern)))
    assert harmed.name in problems(folder)
    cli("convert", folder, "-o", out, "--format", to, "--skip-damaged", "--workers", 1)
    kept = 3 if version == "v3.0" else 5
    assert read(out)[0] == WHOLE[:kept]
    assert [harmed.name in episode["cause"] for episode in manifest(out)["damaged"]] == [True] * (6 - kept)


def test_without_its_videos_a_camera_can_be_dropped_and_nothing_inspected(sound, tmp_path, out):
    folder = shutil.copytree(sound["v3.0"], tmp_path / "data", ignore=shutil.ignore_patterns("videos"))
    assert "missing" in cli("inspect", folder, status=1).stderr
    cli("convert", folder, "-o", out, "--drop", "observation/images/top")
    assert [episode.steps["action"][:, 0].tolist() for episode in open_episodes(out)] == WHOLE


@pytest.fixture
def cartpole(tmp_path):
    return shutil.copytree(minari("cartpole-v0"), tmp_path / "cartpole-v0")


def itself(episode):
    return episode.replace()


@pytest.mark.parametrize("fault", ["too small", "too large", "null", "absent"])
@pytest.mark.parametrize("key", ["total_episodes", "total_steps"])
def test_a_wrong_total_of_minaris(key, fault, cartpole):
    change(cartpole / "data/metadata.json", lambda stated: spoil(stated, key, fault))
    found, said = read(cartpole, itself)
    assert found == list(open_episodes(minari("cartpole-v0")))
    assert all(f"metadata.json: its {key} is" in text for text in (said, problems(cartpole)))


@pytest.mark.parametrize("key", ["id", "total_steps"])
def test_a_wrong_attribute_of_a_minari_episode(key, cartpole):
    with h5py.File(cartpole / "data/main_data.hdf5", "r+") as file:
        file["episode_1"].attrs[key] += 1
    found, said = read(cartpole, itself)
    assert found == list(open_episodes(minari("cartpole-v0")))
    assert all("main_data.hdf5: the id or total_steps of 1" in text for text in (said, problems(cartpole)))


def test_a_lost_minari_episode_is_damage_to_that_one_alone(cartpole):
    whole = list(open_episodes(minari("cartpole-v0")))
    with h5py.File(cartpole / "data/main_data.hdf5", "r+") as file:
        del file["episode_1"]
    with pytest.raises(DamageError, match=f"it has {len(whole) - 1} of the {len(whole)} episodes"):
        open_episodes(cartpole)
    found, said = read(cartpole, lambda episode: episode.id, skip_damaged=True)
    assert (found, "cartpole-v0/1" in said) == ([whole[0].id, *(episode.id for episode in whole[2:])], True)


@pytest.mark.parametrize("space", [None, "{}", '{"type": "Box", "shape": [2]}'])
def test_minaris_spaces_change_no_value(space, tmp_path):
    folder = shutil.copytree(minari("reach-v0"), tmp_path / "reach-v0")
    change(folder / "data/metadata.json", lambda stated: stated.update(observation_space=space, jpeg_encoding=False))
    assert list(open_episodes(folder)) == list(open_episodes(minari("reach-v0")))


def test_minari_without_metadata_json(cartpole):
    stated = load(cartpole / "data/metadata.json")
    (cartpole / "data/metadata.json").unlink()
    with h5py.File(cartpole / "data/main_data.hdf5", "r+") as file:
        file.attrs.update({key: value for key, value in stated.items() if np.isscalar(value)})
    assert list(open_episodes(cartpole)) == list(open_episodes(minari("cartpole-v0")))
