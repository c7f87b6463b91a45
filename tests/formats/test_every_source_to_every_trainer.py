"""A small source of each format reaches each consumer with its own state, action and frames, under default flags."""

import json

import h5py
import numpy as np
import pytest
import zarr
from support import EXAMPLE, cli

from beam_envlog import Episode, open_episodes, write_episodes

pytestmark = pytest.mark.filterwarnings("ignore::beam_envlog.DataWarning")
ROWS = 6
# Each value tells its row. There is one more observation than there are actions, for the formats that keep it.
STATE = (np.arange(ROWS + 1)[:, None] + np.arange(7) / 10).astype("f4")
ACTION = -1 - STATE[:ROWS] ** 2
FRAMES = np.broadcast_to(
    (30 * np.arange(ROWS + 1)[:, None] + [0, 20, 40])[:, None, None], (ROWS + 1, 32, 48, 3)
).astype("u1")
NOISE = np.ones((ROWS + 1, 7), "f4")


def hdf5(path, arrays, **attributes):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
        file.get("data", file).attrs.update(attributes)
    return path


def aloha(folder):
    seen = {"qpos": STATE, "qvel": NOISE, "images/top": FRAMES}
    arrays = {f"observations/{name}": values[:ROWS] for name, values in seen.items()}
    return hdf5(folder / "episode_0.hdf5", arrays | {"action": ACTION}).parent


def robomimic(folder):
    seen = {"robot0_eef_pos": STATE[:, :3], "robot0_eef_quat": STATE[:, 3:], "object": NOISE, "agentview_image": FRAMES}
    arrays = {f"data/demo_0/obs/{name}": values[:ROWS] for name, values in seen.items()} | {
        "data/demo_0/actions": ACTION
    }
    return hdf5(folder / "demo.hdf5", arrays, env_args=json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": {}}))


def maniskill(folder):
    arrays = {"obs/agent/qpos": STATE, "obs/sensor_data/base/rgb": FRAMES, "actions": ACTION}
    arrays |= dict.fromkeys(("terminated", "truncated"), np.zeros(ROWS, bool))
    return hdf5(folder / "trajectory.h5", {f"traj_0/{name}": values for name, values in arrays.items()})


def d4rl(folder):
    ends = {"terminals": np.zeros(ROWS, bool), "timeouts": np.arange(ROWS) == ROWS - 1, "rewards": np.zeros(ROWS)}
    return hdf5(
        folder / "hopper.hdf5", {"observations": STATE[:ROWS], "actions": ACTION, "infos/qpos": NOISE[:ROWS]} | ends
    )


def buffer(frames):
    def make(folder):
        root = zarr.open_group(folder, mode="w", zarr_format=2)
        for name, values in {"state": STATE, "action": ACTION, "img": frames, "n_contacts": NOISE}.items():
            root.create_array(f"data/{name}", data=values[:ROWS])
        root.create_array("meta/episode_ends", data=np.array([ROWS]))
        return folder

    return make


def dreamer(folder):
    folder.mkdir()
    arrays = {"state": STATE, "image": FRAMES, "reward": np.zeros(ROWS + 1), "discount": np.ones(ROWS + 1)}
    np.savez(folder / f"20240101T000000-a-{ROWS + 1}.npz", action=np.vstack([0 * ACTION[:1], ACTION]), **arrays)
    return folder


def ours(format_, **options):
    def make(folder):
        episode = Episode.from_rollout(
            {"state": STATE, "image": FRAMES}, ACTION, np.zeros(ROWS), fps=10, metadata={"task": "t"}
        )
        write_episodes([episode], folder, format=format_, **options)
        return folder

    return make


MAKERS = {
    **{make.__name__: make for make in (aloha, robomimic, maniskill, d4rl, dreamer)},
    "zarr": buffer(FRAMES),
    "zarr with channels first": buffer(FRAMES.transpose(0, 3, 1, 2)),
    "zarr with floats": buffer(FRAMES.astype("f4")),
    **{name: ours(name) for name in ("parquet", "tfrecord", "minari")},
    "lerobot": ours("lerobot", video="none"),
    "log": lambda folder: EXAMPLE,
}


@pytest.fixture(scope="module", params=MAKERS)
def case(request, tmp_path_factory):
    """The source with the flags that it lacks, and the state, the action and the colours of its first episode."""
    source = MAKERS[request.param](tmp_path_factory.mktemp("sources") / "source")
    flags = [source, "--episodes", ":1"]
    if request.param == "log":
        steps = open_episodes(source)[0].steps
        return flags, steps["observation"], steps["action"][:-1, None], None
    return flags, STATE, ACTION, None if request.param == "d4rl" else FRAMES[:, 0, 0]


def field(episode, name):
    values = episode.steps
    for key in name.split("/"):
        values = values[key]
    return values


def by_role(episode, role):
    return [name for name, own in episode.roles.items() if own == role and not name.startswith("next_")]


def joined(values):
    return np.hstack([np.reshape(own, (len(own), -1)) for own in values])


def colours(frames):
    return frames[:, :, 0, 0] if frames.shape[1] == 3 else frames[:, 0, 0]


def check(episode, state, action, shades, rows=None, tolerance=0):
    rows = rows or len(action)
    for role, wanted in (("state", state), ("action", action)):
        np.testing.assert_array_equal(
            joined(field(episode, own) for own in by_role(episode, role))[:rows], wanted[:rows]
        )
    cameras = [field(episode, name) for name in by_role(episode, "camera")]
    assert len(cameras) == (shades is not None)
    for frames in cameras:
        np.testing.assert_allclose(colours(frames)[:rows].astype(int), shades[:rows], atol=tolerance)
    return cameras


def test_to_lerobot(case, out):
    flags, *wanted = case
    cli("convert", *flags, "-o", out, "--format", "lerobot", "--fps", 10, "--set", "task='t'", "--video", "h264")
    episode = open_episodes(out)[0]
    check(episode, *wanted, tolerance=6)
    assert by_role(episode, "state") + by_role(episode, "action") == ["observation/state", "action"]
    features = json.loads((out / "meta/info.json").read_text())["features"]
    videos = [(key.rpartition(".")[0], own["shape"]) for key, own in features.items() if own["dtype"] == "video"]
    assert [(key[:18], shape) for key, shape in videos] == [("observation.images", [32, 48, 3])] * (
        wanted[2] is not None
    )


def test_to_rlds(case, out):
    flags, *wanted = case
    cli("convert", *flags, "-o", out, "--format", "tfrecord")
    episode = open_episodes(out)[0]
    check(episode, *wanted)
    assert all(name.startswith("observation") for role in ("state", "camera") for name in by_role(episode, role))


def test_to_transitions(case):
    (source, *_), state, action, shades = case
    episode = open_episodes(source)[:1].apply(transitions=1)[0]
    rows = len(action) - 1
    check(episode, state, action, shades, rows)
    following = joined(field(episode, f"next_{name}") for name in by_role(episode, "state"))
    np.testing.assert_array_equal(following[:rows], state[1 : rows + 1])
    for name in by_role(episode, "camera"):
        np.testing.assert_array_equal(colours(field(episode, f"next_{name}"))[:rows], shades[1 : rows + 1])


def test_to_openpi(case, tmp_path):
    flags, state, action, _ = case
    cli("stats", *flags, "--openpi", tmp_path / "norm.json", "--horizon", 1)
    found = json.loads((tmp_path / "norm.json").read_text())["norm_stats"]
    np.testing.assert_allclose(found["state"]["mean"], state[: len(action)].mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(found["actions"]["mean"], action.mean(axis=0), atol=1e-5)


def test_resized_and_as_samples(case):
    (source, *_), state, action, shades = case
    episodes, size = open_episodes(source)[:1], None if shades is None else (8, 12)
    if size:
        (frames,) = check(episodes.apply(resize="8x12")[0], state, action, shades)
        assert frames.shape[1:] in ((8, 12, 3), (3, 8, 12))
    names = {role: by_role(episodes[0], role) for role in ("state", "action", "camera")}
    samples = episodes.samples([name for own in names.values() for name in own], size=size)
    assert len(samples) == len(action)
    for role, wanted in (("state", state), ("action", action)):
        np.testing.assert_array_equal(joined([samples[3][name]] for name in names[role])[0], wanted[3])
    for name in names["camera"]:
        assert samples[3][name].shape == frames.shape[1:]
        np.testing.assert_array_equal(colours(samples[3][name][None])[0], shades[3])
