"""What holds for every raw format: the alignment, damage, samples and appending."""

import json

import h5py
import numpy as np
import pytest
import raw
import zarr
from support import PUBLIC, cli, expects, manifest, needs_public

from beam_envlog import DamageError, DataWarning, UsageError, open_episodes, write_episodes
from beam_envlog._analysis._verification import verify
from beam_envlog._model import _tree
from beam_envlog._model._episode import block_of

NUMBERS = (0, 1, 2, 10)
# Each has its maker, the field with the positions, and whether it has rewards and a closing observation.
KINDS = {
    "aloha": (lambda at, n: raw.aloha(at, n), "observation/qpos", False),
    "aloha-jpeg": (lambda at, n: raw.aloha(at, n, "padded"), "observation/qpos", False),
    "maniskill": (lambda at, n: raw.maniskill(at, n), "observation/agent/qpos", True),
    "maniskill-states": (lambda at, n: raw.maniskill(at, n, "none"), "env_states/actors/cube", True),
    "zarr-2": (lambda at, n: raw.replay_buffer(at / "a.zarr", n), "state", False),
    "zarr-3": (lambda at, n: raw.replay_buffer(at / "a.zarr", n, 3, state={"shards": (6, 2)}), "state", False),
    "zarr-2-zip": (lambda at, n: raw.replay_buffer(at / "a.zarr.zip", n), "state", False),
    "zarr-3-zip": (lambda at, n: raw.replay_buffer(at / "a.zarr.zip", n, 3), "state", False),
    "dreamer": (lambda at, n: raw.dreamer(at, n), "observation/position", True),
    "dreamer-flags": (lambda at, n: raw.dreamer(at, n, "flags"), "observation/position", True),
    "exorl": (lambda at, n: raw.dreamer(at, n, "exorl"), "observation/position", True),
    "dreamer-v3": (lambda at, n: raw.dreamer_chunks(at, n), "observation/position", True),
    "ogbench": (lambda at, n: raw.ogbench(at / "walk-v0.npz", n), "observation/observations", False),
}
pytestmark = pytest.mark.filterwarnings("ignore:Duplicate name")


def make(kind, tmp_path, numbers=NUMBERS):
    (tmp_path / "raw").mkdir(exist_ok=True)
    return KINDS[kind][0](tmp_path / "raw", numbers)


def field(episode, name):
    return _tree.get(episode.steps, tuple(name.split("/")))


@pytest.mark.parametrize("kind", KINDS)
def test_each_action_leads_to_the_next_observation(kind, tmp_path, out):
    _, name, closes = KINDS[kind]
    make(kind, tmp_path)
    episodes = open_episodes(tmp_path / "raw")
    assert len(episodes) == len({episode.id for episode in episodes}) == 4
    for number, episode in zip(NUMBERS, episodes):
        own, positions, actions = raw.walk(number), field(episode, name), episode.steps["action"]
        assert np.array_equal(np.diff(positions, axis=0), actions[:-1])
        assert np.array_equal(positions, own.positions[: len(own.actions) + closes])
        assert np.array_equal(actions[: len(own.actions)], own.actions)
        assert episode.final_step == ("filler" if closes else "action")
        assert episode.ending == ("terminated" if closes and number == 1 else "truncated")
        assert not closes or episode.steps["reward"].tolist() == [*own.rewards, 0]
        assert np.array_equal(field(episodes[episode.index].slice(1, 3), name), positions[1:3])

    samples = episodes.samples({name: [0, 1], "action": 0})
    assert len(samples) == sum(len(raw.walk(number).actions) for number in NUMBERS)
    for sample in samples:
        assert sample[f"{name}_is_pad"][1] or np.array_equal(np.diff(sample[name], axis=0)[0], sample["action"])

    write_episodes(episodes, out)
    assert list(open_episodes(out)) == list(episodes)
    assert [(verdict.episodes, verdict.problems) for verdict in verify(tmp_path / "raw")] == [(4, [])]


@pytest.mark.parametrize("kind", ["aloha-jpeg", "maniskill", "zarr-2", "dreamer", "ogbench"])
def test_workers_append_what_is_new(kind, tmp_path, out):
    for numbers in (NUMBERS[:2], NUMBERS):
        cli("convert", source := make(kind, tmp_path, numbers), "-o", out, "--append", "--workers", 2)
    assert list(open_episodes(out)) == list(open_episodes(source))


@pytest.mark.parametrize(
    ("kind", "pattern", "left"),
    [
        ("aloha", "episode_2.*", 3),
        ("dreamer", "*02-*", 3),
        ("zarr-2", "*/data/state/0.0", 3),
        ("dreamer-v3", "*-id99-*", 3),
    ],
)
@expects("is damaged, and is left out", "first chunk is missing", "reward values in their first row")
def test_a_file_that_is_cut_short_loses_only_its_episodes(kind, pattern, left, tmp_path):
    source = make(kind, tmp_path)
    (path,) = (tmp_path / "raw").glob(pattern)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DamageError, match="skip_damaged"):
        [episode.steps for episode in open_episodes(source)]
    assert len(list(open_episodes(source, skip_damaged=True))) == left
    assert next(verify(source)).problems


@pytest.mark.parametrize("cameras", ["strings", "vlen"])
def test_alohas_jpegs_pass_through_unchanged(cameras, tmp_path):
    source = raw.aloha(tmp_path / "raw", [3], cameras)
    wanted = list(map(raw.jpeg, raw.frames(3, 4)))
    episodes = open_episodes(source)
    assert np.array_equal(
        episodes.samples({"observation/images/top": 0})[2]["observation/images/top"],
        field(episodes[0], "observation/images/top")[2],
    )
    tasked = [episode.replace(metadata={"task": "walk"}) for episode in episodes]
    write_episodes(tasked, tmp_path / "lerobot", format="lerobot", fps=50, video="copy")
    write_episodes(episodes, tmp_path / "rlds", format="tfrecord")
    for name in ("raw", "lerobot", "rlds"):
        column = block_of(open_episodes(tmp_path / name)[0]).columns["observation"]["images"]["top"]
        assert [picture.data for picture in column] == wanted


@pytest.mark.parametrize("to", ["parquet", "tfrecord", "zarr", "lerobot", "minari"])
def test_mobile_alohas_red_and_blue_are_put_back(to, tmp_path, out):
    name, source = "observation/images/top", raw.aloha(tmp_path / "raw", [3], "padded")
    episodes = open_episodes(source)
    seen = field(episodes[0], name)
    assert np.abs(seen.astype(int) - raw.frames(3, 4)).max() < 4
    assert episodes[0].metadata == {"sim": False, "compress": True}
    assert np.array_equal(episodes.samples({name: 0})[2][name], seen[2])
    assert np.array_equal(field(episodes[0].slice(1, 3), name), seen[1:3])
    options = ["--fps=50", "--video=lossless"] if to == "lerobot" else []
    cli("convert", source, "-o", out, "--format", to, "--set=task='walk'", "--set=reward=0.0", "--workers=1", *options)
    assert np.array_equal(field(open_episodes(out)[0], name), seen)


@pytest.mark.parametrize("mark", ["compress", "compress_len"])
def test_jpegs_without_both_of_mobile_alohas_marks_stay_as_stored(mark, tmp_path):
    source = raw.aloha(tmp_path / "raw", [3], "padded")
    with h5py.File(source / "episode_3.hdf5", "r+") as file:
        del (file if mark in file else file.attrs)[mark]
    seen = field(open_episodes(source)[0], "observation/images/top")
    assert np.abs(seen.astype(int) - raw.frames(3, 4)[..., ::-1]).max() < 4


def test_large_raw_frames_are_read_a_few_at_a_time(tmp_path, out):
    (episode,) = open_episodes(raw.aloha(tmp_path / "raw", [2], size=(240, 320)))
    assert block_of(episode).columns["observation"]["images"]["top"].dtype == object
    write_episodes([episode], out, shuffle=True)
    for own in (episode, *open_episodes(out)):
        assert np.array_equal(field(own, "observation/images/top"), raw.frames(2, 6, (240, 320)))


def test_maniskills_entries_are_joined_by_their_ids(tmp_path):
    source = raw.maniskill(tmp_path / "raw")
    assert [episode.metadata["episode_seed"] for episode in open_episodes(source)] == [0, 7, 14, 70]
    assert open_episodes(source)[0].steps["success"].tolist() == [False, True, False, False, False]
    source.with_suffix(".json").unlink()
    assert [episode.metadata for episode in open_episodes(source)] == [None] * 4


@pytest.mark.parametrize(("lacking", "cause"), [("h5", "lists 1 trajectories that"), ("json", "has no entry for 1")])
def test_a_trajectory_that_only_one_of_maniskills_files_has_is_damage(lacking, cause, tmp_path):
    fewer, source = raw.maniskill(tmp_path / "fewer", (0, 2, 10)), raw.maniskill(tmp_path / "raw")
    fewer.with_suffix(f".{lacking}").replace(source.with_suffix(f".{lacking}"))
    with pytest.raises(DamageError, match=f"trajectory.json {cause}.*traj_1.*skip_damaged"):
        open_episodes(source)
    with pytest.warns(DataWarning, match="raw/trajectory.h5/traj_1.* is damaged"):
        assert [episode.metadata["episode_seed"] for episode in open_episodes(source, skip_damaged=True)] == [0, 14, 70]
    assert next(verify(source)).problems


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_pickle_in_an_archive_is_loaded(tmp_path):
    (path,) = raw.dreamer(tmp_path / "raw", [0]).iterdir()
    np.savez(path, **np.load(path), info=np.array([Trap(tmp_path / "sprung")] * 5))
    with pytest.raises(UsageError, match=r"pickled objects.*: observation/info"):
        open_episodes(path)[0]
    assert set(open_episodes(path, fields=["observation/position"])[0].steps["observation"]) == {"position"}
    assert not (tmp_path / "sprung").exists()


def test_ogbenchs_second_file_is_a_split(tmp_path):
    raw.ogbench(tmp_path / "walk-v0.npz"), raw.ogbench(tmp_path / "walk-v0-val.npz", [5])
    (episode,) = open_episodes(tmp_path, split="val")
    assert np.array_equal(episode.steps["observation"]["qpos"], -raw.walk(5).positions[:-1])


def test_inspect_says_what_was_moved(tmp_path):
    assert (
        "As read: action, reward, discount and any logprob are each moved up"
        in cli("inspect", make("exorl", tmp_path)).stdout
    )


def _hdf5_of_another_kind(path):
    with h5py.File(path, "w") as file:
        file["joints"], file["wrist"] = [1], [2]


@pytest.mark.parametrize(
    ("name", "write", "holds"),
    [
        ("run.h5", _hdf5_of_another_kind, "HDF5 in another layout.*joints, wrist"),
        ("run.npz", lambda path: np.savez(path, states=[1], moves=[2]), "NumPy data of another kind.*moves, states"),
        ("run.bag", lambda path: path.touch(), "a ROS bag that is empty"),
    ],
)
def test_a_file_that_no_format_reads_is_named_with_what_it_holds(name, write, holds, tmp_path):
    write(tmp_path / name)
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(UsageError, match=f"{name} is .*{holds}.*`reader=`"):
            open_episodes(source)
    raw.ogbench(tmp_path / "walk-v0.npz")
    with pytest.raises(UsageError, match=f"{name} is .*name the other sources"):
        open_episodes(tmp_path)
    assert len(open_episodes(tmp_path / "walk-v0.npz")) == 4


@needs_public
def test_public_files_read_as_their_libraries_read_them(out):
    with h5py.File(PUBLIC / "maniskill" / "trajectory.h5") as file:
        entries = json.loads((PUBLIC / "maniskill" / "trajectory.json").read_text())["episodes"]
        for episode, group, entry in zip(open_episodes(PUBLIC / "maniskill"), file.values(), entries, strict=True):
            assert (episode.metadata, episode.ending) == (entry, "truncated")
            for name, stored in {"observation": "obs", "env_states/actors/cube": "env_states/actors/cube"}.items():
                assert np.array_equal(field(episode, name), group[stored])
            for name, stored in {"action": "actions", "reward": "rewards", "success": "success"}.items():
                assert np.array_equal(field(episode, name)[:-1], group[stored])

    for episode, path in zip(open_episodes(PUBLIC / "dreamer"), sorted(PUBLIC.glob("dreamer/*.npz")), strict=True):
        for name, stored in np.load(path).items():
            is_moved = name in episode.steps and name != "observation"
            found = episode.steps[name][:-1] if is_moved else episode.steps["observation"][name]
            assert np.array_equal(found, stored[is_moved:]) and found.dtype == stored.dtype
        assert episode.ending == "terminated"

    root, episodes = zarr.open_group(next(PUBLIC.glob("zarr/*.zarr")), mode="r"), list(open_episodes(PUBLIC / "zarr"))
    assert np.array_equal(np.cumsum([episode.num_steps for episode in episodes]), root["meta/episode_ends"][:])
    for name, array in root["data"].arrays():
        assert np.array_equal(np.concatenate([episode.steps[name] for episode in episodes]), array[:])
    cli("convert", PUBLIC / "maniskill", PUBLIC / "zarr", "-o", out)
    assert manifest(out)["episodes"]["written"] == 208
