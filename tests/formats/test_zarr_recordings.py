"""UMI's buffers, and diffusion_policy's real-robot recordings with their videos. The files are made up here."""

import shutil

import av
import numpy as np
import pytest
import zarr
from support import expects

from beam_envlog import DamageError, DataWarning, UsageError, open_episodes, write_episodes
from beam_envlog._analysis._verification import verify
from beam_envlog._formats.zarr import _buffer, _videos

LENGTHS = (12, 5, 7)


def buffer(path, lengths, **arrays):
    root = zarr.open_group(path, mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", data=np.cumsum(lengths))
    for name, values in arrays.items():
        root.create_array(f"data/{name}", data=values, config={"write_empty_chunks": True})
    return path


def film(path, numbers, fps):
    """Each frame shows its number as eight bars."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", fps, options={"g": "6"})
        stream.width, stream.height, stream.pix_fmt = 64, 32, "yuv420p"
        for number in numbers:
            bars = np.repeat((number >> np.arange(8) & 1) * 255, 8).astype(np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.tile(bars[None, :, None], (32, 1, 3)), "rgb24")))
        file.mux(stream.encode())


def shown(frames):
    return ((np.asarray(frames)[..., 16, 4::8, 1] > 127) << np.arange(8)).sum(axis=-1).tolist()


def recording(folder, fps=30, frames=lambda rows: 3 * rows + 2, clock=lambda rows: np.arange(rows) / 10, cameras=1):
    pose = np.arange(sum(LENGTHS) * 6).reshape(-1, 6) / 100 + 0.3
    arrays = {"robot_eef_pose": pose, "robot_eef_pose_vel": -pose, "robot_joint": 2 * pose, "action": pose + 0.06}
    arrays["stage"] = np.ones(len(pose), np.int64)
    if clock:
        arrays["timestamp"] = np.concatenate([1.7e9 + 90.37 * n + clock(rows) for n, rows in enumerate(LENGTHS)])
    buffer(folder / "replay_buffer.zarr", LENGTHS, **arrays)
    for number, rows in enumerate(LENGTHS):
        for camera in range(cameras):
            film(folder / f"videos/{number}/{camera}.mp4", 50 * number + 100 * camera + np.arange(frames(rows)), fps)
    return folder


def described(groups):
    return {name: ", ".join(map(str, own.values())) for name, own in groups.items()}


def jittering(rows):
    return np.arange(rows) / 10 + np.arange(rows) % 2 * 0.004


@pytest.mark.parametrize(
    ("made", "frame_of"),
    [
        ({}, lambda row: 3 * row),
        ({"fps": 25}, lambda row: -(-5 * row // 2)),  # The first frame at or after the row's time.
        ({"clock": jittering}, lambda row: 3 * row),
        ({"frames": lambda rows: rows}, lambda row: row),  # The rate that the files state is not the true one.
        ({"frames": lambda rows: rows, "clock": None}, lambda row: row),
    ],
)
def test_each_row_has_the_frame_of_its_time(made, frame_of, tmp_path, monkeypatch):
    monkeypatch.setattr(_buffer, "_FILMED_SEGMENT_EPISODES", 2)
    episodes = open_episodes(recording(tmp_path, **made))
    wanted = [[50 * number + frame_of(row) for row in range(rows)] for number, rows in enumerate(LENGTHS)]
    assert [shown(episode.steps["camera_0"]) for episode in episodes] == wanted
    monkeypatch.setattr(_videos, "_whole", None)  # Samples read only the packets that they need.
    located = episodes.__plan__()[0].episodes.locators(np.arange(3), ("camera_0",))
    assert [shown([frame.pixels() for frame in own["camera_0"].fetch([1, 4], None)]) for own in located] == [
        [own[1], own[4]] for own in wanted
    ]


@expects("")
def test_a_recording_reaches_samples_and_other_formats(tmp_path, out):
    source = recording(tmp_path / "demos", cameras=2)
    episodes = open_episodes(source / "replay_buffer.zarr")
    first = episodes[0]
    assert first.roles == {"action": "action", "robot_eef_pose": "state", "camera_0": "camera", "camera_1": "camera"}
    pose = "position=0:3 absolute, rotation=3:6 absolute rotvec"
    assert described(first.groups) == {
        "action": pose,
        "robot_eef_pose": pose,
        "robot_eef_pose_vel": pose.replace("absolute", "velocity"),
    }
    assert first.fps == 10
    assert shown(episodes.samples({"camera_1": [-1, 0], "action": 0})[14]["camera_1"]) == [153, 156]
    write_episodes(episodes, out, format="tfrecord")
    assert shown(open_episodes(out)[2].steps["observation"]["camera_1"]) == list(range(200, 221, 3))
    assert not [problem for verdict in verify(source) for problem in verdict.problems]


@expects("is damaged, and is left out")
@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "damaged|no video"),
        (lambda path: film(path, range(5), 30), "too short"),
        (lambda path: film(path, range(120), 30), "lasts 4.0 s, and its episode only 0.4 s"),
    ],
)
def test_a_video_that_does_not_fit_is_damage(harm, cause, tmp_path):
    harm(recording(tmp_path) / "videos/1/0.mp4")
    with pytest.raises(DamageError, match=rf"videos/1/0.mp4: .*({cause}).*`fields=`"):
        open_episodes(tmp_path)[1].steps["camera_0"]
    assert [episode.index for episode in open_episodes(tmp_path, skip_damaged=True)] == [0, 2]
    assert len(open_episodes(tmp_path, fields=["action"])[1].steps["action"]) == 5


def test_videos_that_cannot_be_matched_are_refused(tmp_path):
    with pytest.raises(DamageError, match="38 frames for 12 rows, and no rising data/timestamp"):
        open_episodes(recording(tmp_path / "a", clock=None))[0].steps["camera_0"]
    videos = recording(tmp_path / "b") / "videos"
    shutil.copytree(videos / "2", videos / "3")  # The recorder was stopped in its fourth episode.
    assert shown(open_episodes(videos.parent)[2].steps["camera_0"])[0] == 100
    shutil.rmtree(videos / "0")
    with pytest.raises(DamageError, match="it has the episodes 1 to 3, and the buffer 0 to 2"):
        open_episodes(videos.parent)[1].steps["camera_0"]


def test_videos_belong_to_one_buffer(tmp_path):
    source = recording(tmp_path) / "replay_buffer.zarr"
    cache = shutil.make_archive(tmp_path / f"{'a' * 32}.zarr", "zip", source)
    with pytest.warns(DataWarning, match="diffusion_policy's copy"):
        assert len(open_episodes(tmp_path)) == 3
    assert "camera_0" not in open_episodes(cache)[0].steps
    with pytest.raises(UsageError, match="may be its cameras, or those of"):
        open_episodes(source.rename(tmp_path / "demos.zarr"))


def test_changes_of_the_pose_are_not_called_absolute(tmp_path):
    pose = np.full((4, 6), 0.5)
    buffer(tmp_path, [4], robot_eef_pose=pose, action=pose / 100, timestamp=np.arange(4) / 10, gripper_width=pose[:, 0])
    episode = open_episodes(tmp_path)[0]
    assert "action" not in episode.groups
    assert episode.roles == {"action": "action", "robot_eef_pose": "state", "gripper_width": "state"}


def test_umis_state_and_rotations(tmp_path, out):
    widths = {"eef_pos": 3, "eef_rot_axis_angle": 3, "gripper_width": 1, "demo_start_pose": 6, "demo_end_pose": 6}
    arrays = {f"robot{n}_{name}": np.full((4, size), n + 0.5) for n in range(2) for name, size in widths.items()}
    arrays["robot1_eef_rot_axis_angle"] = np.tile([0, 0, np.pi / 2], (4, 1))
    episodes = open_episodes(buffer(tmp_path / "a.zarr", [4], camera0_rgb=np.ones((4, 8, 8, 3), np.uint8), **arrays))
    state = [f"robot{n}_{name}" for n in range(2) for name in list(widths)[:3]]
    assert episodes[0].roles == dict.fromkeys(state, "state") | {"camera0_rgb": "camera"}
    write_episodes(episodes.apply(rotation="quat_wxyz"), out, format="tfrecord")
    written = open_episodes(out)[0]
    np.testing.assert_allclose(
        written.steps["observation"]["state"][0, 8:], [1.5] * 3 + [0.5**0.5, 0, 0, 0.5**0.5, 1.5]
    )
    assert described(written.groups)["observation/state"].endswith(
        "robot1_position=8:11 absolute, robot1_rotation=11:15 absolute quat_wxyz, robot1_gripper=15:16 absolute"
    )
