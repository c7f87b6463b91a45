"""Recordings as sources: their rows, their episodes, what is refused, and what `inspect` says."""

import json
import pickle
import shlex
import shutil
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from formats import bags, filmed
from formats.filmed import TOPICS
from rosbags import rosbag1
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from support import PUBLIC, cli, expects, manifest, needs_public

from beam_envlog import DamageError, DataWarning, UsageError, open_episodes, write_episodes
from beam_envlog._formats.ros import _overview, _pictures, _reading, _scanning
from beam_envlog._formats.ros.containers import _mcap
from beam_envlog._model._episode import block_of


def frames(episode):
    return list(map(filmed.number_of, episode.steps["observation"]["images"]["top"]))


def vectors(episode):
    return list(zip(episode.steps["observation"]["state"].tolist(), episode.steps["action"].tolist()))


def files(episode):
    return [own.data for own in block_of(episode).columns["observation"]["images"]["top"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ros") / "my bags"
    for name, kind in (("run_10", "bag"), ("run_2", "mcap-zstd"), ("run_3", "sqlite")):
        bags.write(folder / name, filmed.messages(), kind, chunk_size=4096, metadata={"session": {"by": "ada"}})
    return folder


def test_each_row_has_its_frame_and_the_last_joints_before_it(folder):
    for source in (folder, folder / "*"):
        episodes = list(open_episodes(source, topic=TOPICS))
        assert [own.id for own in episodes] == ["my bags/run_2", "my bags/run_3", "my bags/run_10"]
    for episode in episodes:
        assert (frames(episode), vectors(episode)) == (list(range(30)), list(map(filmed.row, range(30))))
        assert episode.names["action"] == episode.names["observation/state"] == ("lift", "grip")
        assert (episode.fps, episode.metadata["time"], set(episode.steps["task"])) == (30, "stamps", {"wave"})
    assert episodes[0].metadata["session"] == {"by": "ada"}
    assert frames(pickle.loads(pickle.dumps(episodes[0]))) == list(range(30))


def test_without_topics_all_pictures_and_numbers_are_observed(folder):
    steps = open_episodes(folder / "run_2.mcap")[0].steps
    assert set(steps["observation"]) == {"joints", "leader", "top"} and "action" not in steps


def test_stamps_from_another_clock_give_way_to_arrival(tmp_path):
    path = bags.write(tmp_path / "a", filmed.messages(skew=15))
    (late,), (corrected,) = (open_episodes(path, topic=TOPICS, latency=own) for own in (None, {"/top": 0.04}))
    assert late.metadata["time"] == "arrival" and vectors(late) == [filmed.row(own, 0.04) for own in frames(late)]
    assert vectors(corrected) == list(map(filmed.row, range(30)))


def test_publishers_that_share_a_topic_each_hold_their_joints(tmp_path):
    sent = [bags.joints("/j", bags.at(n / 10), {"arm": n}) for n in range(25)]
    sent += [bags.joints("/j", bags.at(seconds), {"hand": seconds}) for seconds in (1.45, 1.95)]
    (episode,) = open_episodes(bags.write(tmp_path / "a", sent), topic={"action": "j"}, clock="/j")
    assert episode.names["action"] == ("arm", "hand")
    assert episode.steps["action"].tolist() == [[n, 1.45 if n < 20 else 1.95] for n in range(15, 25)]


def test_a_dropped_frame_is_repeated_and_a_long_gap_is_damage(tmp_path):
    bags.write(tmp_path / "a", filmed.messages(lost=[7]))
    bags.write(tmp_path / "b", filmed.messages(lost=range(5, 20)))
    bags.write(tmp_path / "c", [own for own in filmed.messages() if own.topic != "/leader"])
    with pytest.raises(DamageError, match=r"c.mcap: it lacks the topic /leader"):
        open_episodes(tmp_path, topic=TOPICS)
    with pytest.raises(DamageError, match=r"b.mcap: /top is 0.5\d* seconds old.*max_age=.*skip_damaged"):
        list(open_episodes(tmp_path / "b.mcap", topic=TOPICS))
    with pytest.warns(DataWarning, match="is damaged"):
        (kept,) = list(open_episodes(tmp_path, topic=TOPICS, skip_damaged=True))
    assert frames(kept)[5:9] == [5, 6, 6, 8] and kept.metadata["repeated_rows"]["observation_images_top"] == 1
    (patient,) = open_episodes(tmp_path / "b.mcap", topic=TOPICS, max_age=1)
    assert patient.metadata["repeated_rows"]["observation_images_top"] == 15


def _long(path, gap=()):
    """A minute, with episodes from 10 to 11 and from 50 to 52. The task and the command come once, at the start."""
    sent = [bags.plain("/say", bags.at(0), "wave"), bags.plain("/goal", bags.at(0), 7.0)]
    sent += [bags.plain("/x", bags.at(n / 10), float(n)) for n in range(600) if n not in gap]
    sent += [bags.plain("/on", bags.at(seconds), own) for seconds, own in ((10, "a"), (11, ""), (50, "b"), (52, ""))]
    topics = {"observation/x": "/x", "action": "/goal", "task": "/say"}
    return open_episodes(bags.write(path, sent, chunk_size=512), topic=topics, clock="/x", episode_topic="/on")


def test_an_episode_of_a_long_recording_reads_only_its_time_and_what_is_held(tmp_path, monkeypatch):
    episodes, read, rows = _long(tmp_path / "day"), [], _mcap.Mcap.rows
    monkeypatch.setattr(_mcap.Mcap, "rows", lambda self, block, own: read.append(block) or rows(self, block, own))
    last = episodes[1]
    assert last.steps["observation"]["x"].tolist() == list(range(500, 520)) and last.id.endswith("/day/1")
    assert (set(last.steps["action"]), set(last.steps["task"]), last.metadata["episode_value"]) == ({7}, {"wave"}, "b")
    assert read and not any(bags.at(15) < block.first < bags.at(44) for block in read)
    assert [own.num_steps for own in episodes] == [10, 20]


def test_a_gap_that_outlasts_the_episode_is_damage_and_no_early_end(tmp_path):
    with pytest.raises(DamageError, match=r"/x is .* seconds old"):
        _long(tmp_path / "day", gap=range(105, 300))[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topic": {"action": "/leeder.position"}}, "no topic /leeder. Did you mean '/leader'"),
        ({"topic": {"action": "/leader.positon"}, "clock": 10}, "position"),
        ({"topic": {"action": "/leader"}}, "no field is a camera. Give `clock=`"),
        ({"topic": ["action=/leader", "action=/joints"]}, "the field action twice"),
        ({"topic": {"timestamp": "/leader"}}, "made by aligning"),
        ({"clock": "/tob"}, "Did you mean '/top'"),
        ({"latency": {"/say": 1}}, "which no field is made of"),
        ({"episode_topic": "/joints"}, "one boolean, number or text"),
    ],
)
def test_wrong_options_are_refused(options, message, folder):
    with pytest.raises(UsageError, match=message):
        open_episodes(folder, **options)


@expects("cut off")
def test_the_parts_of_a_killed_recorder_are_one_episode(tmp_path):
    sent = sorted(filmed.messages(), key=lambda own: own.arrival)
    for number, part in enumerate((sent[:70], sent[70:])):
        bags.write(tmp_path / "run" / f"run_{number}", part)
        bags.write(tmp_path / "take" / f"take_{number}", sent)
    (episode,) = open_episodes(tmp_path / "run", topic=TOPICS)
    assert (frames(episode), episode.ending, episode.steps["is_last"].any()) == (list(range(30)), "unfinished", False)
    assert len(open_episodes(tmp_path / "take", topic=TOPICS)) == 2


@pytest.mark.parametrize(
    "options", [{"format": "parquet"}, {"format": "tfrecord"}, {"format": "lerobot", "video": "copy"}]
)
def test_jpegs_are_written_unchanged(options, folder, tmp_path):
    write_episodes(open_episodes(folder, topic=TOPICS), tmp_path / "out", **options)
    sent = [own.fields["data"] for own in filmed.messages() if own.topic == "/top"]
    for episode in open_episodes(tmp_path / "out"):
        assert files(episode) == sent
        assert vectors(episode) == list(map(filmed.row, range(30)))


@pytest.mark.parametrize("format", ["parquet", "tfrecord", "lerobot"])
@expects("LeRobot", "lossy")
def test_raw_pictures_and_depth_keep_their_values(format, tmp_path):
    rng = np.random.default_rng(0)
    made = {
        "rgb8": rng.integers(0, 255, (3, 8, 8, 3), np.uint8),
        "16UC1": rng.integers(0, 9999, (3, 8, 8, 1), np.uint16),
    }
    made["32FC1"] = rng.random((3, 8, 8, 1), np.float32)
    sent = [bags.image(f"/p{k}", bags.at(n / 10), own[n], encoding=k) for k, own in made.items() for n in range(3)]
    topics = {f"observation/images/p{key}": f"/p{key}" for key in made} | TOPICS
    del topics["observation/images/top"]
    path = bags.write(tmp_path / "a", [*sent, *filmed.messages(0.3)])
    write_episodes(open_episodes(path, topic=topics), tmp_path / "out", format=format)
    written = open_episodes(tmp_path / "out")[0].steps["observation"]["images"]
    assert all(np.array_equal(written[f"p{key}"], own) for key, own in made.items())


def test_video_is_read_from_the_key_frame_before_an_episode(tmp_path):
    """Key frames are 100 apart, and the first is lost, so the first episode has no frame that can be decoded."""
    codec = av.CodecContext.create("libx264", "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = 64, 64, "yuv420p", Fraction(1, 10)
    codec.options = {"tune": "zerolatency", "g": "100", "sc_threshold": "0"}
    pictures = [av.VideoFrame.from_ndarray(filmed.picture(number), "rgb24") for number in range(200)]
    packets = [bytes(packet) for frame in (*pictures, None) for packet in codec.encode(frame)]
    sent = [bags.compressed("/top", bags.at(n / 10), own, format="h264") for n, own in enumerate(packets) if n]
    sent += [bags.plain("/on", bags.at(seconds), seconds in (1, 18)) for seconds in (1, 2, 18, 19)]
    topic = {"observation/images/top": "/top"}
    episodes = open_episodes(bags.write(tmp_path / "a", sent, chunk_size=512), topic=topic, episode_topic="/on")
    assert frames(episodes[1]) == list(range(180, 190))
    with pytest.raises(DamageError, match="/top begins only after this episode"):
        episodes[0]


def test_a_large_record_is_written_in_pieces(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (3, 800, 800, 3), np.uint8)
    path = bags.write(tmp_path / "a", [bags.image("/top", bags.at(n / 10), own) for n, own in enumerate(noise)])
    write_episodes(open_episodes(path), tmp_path / "out", format="tfrecord")
    assert np.array_equal(open_episodes(tmp_path / "out")[0].steps["observation"]["top"], noise)


def test_samples_fetch_single_frames(folder):
    samples = open_episodes(folder, topic=TOPICS).samples({"observation": [-1, 0], "action": [0]})
    for index in (89, 5, 47):
        sample = samples[index]
        assert list(map(filmed.number_of, sample["observation/images/top"])) == [index % 30 - 1, index % 30]
        assert sample["action"].tolist() == [filmed.row(index % 30)[1]]


def test_a_long_episode_is_never_held_whole(tmp_path, monkeypatch):
    """The limits are lowered, so that 12 MB are long."""
    monkeypatch.setattr(_pictures, "_KEPT_BYTES", 1 << 18)
    monkeypatch.setattr(_scanning, "_HELD_BYTES", 1 << 10)
    sent = [bags.image("/top", bags.at(n / 30), np.full((100, 200, 3), n, np.uint8)) for n in range(200)]
    sent += [bags.plain("/x", bags.at(n / 30), float(n)) for n in range(200)]
    episodes = open_episodes(bags.write(tmp_path / "a", sent, chunk_size=1 << 17))
    tracemalloc.start()
    try:
        columns = block_of(episodes[0]).columns["observation"]
        rows = [*range(200), 3, 199, 0]
        assert [int(columns["top"][row].pixels()[0, 0, 0]) for row in rows] == rows == columns["x"][rows].tolist()
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_the_command_that_inspect_prints_runs_and_can_be_appended_to_and_replayed(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "it's $HOME")
    shown = cli("inspect", "it's $HOME", cwd=tmp_path).stdout
    assert "Time: the headers' stamps" in shown and "100.0 Hz" in shown and "0.040 s" in shown
    words = [*shlex.split(shown[shown.index("beam-envlog convert") :].replace("\\\n", ""))[1:], "--workers=1"]
    cli(*words, cwd=tmp_path)
    assert vectors(open_episodes(tmp_path / "out")[0]) == list(map(filmed.row, range(30)))
    bags.write(tmp_path / "it's $HOME" / "run_11", filmed.messages(0.5))
    cli(*words, "--append", cwd=tmp_path)
    cli("convert", "it's $HOME", "--recipe=out/manifest.json", "-o", "again", "--workers=1", cwd=tmp_path)
    for name in ("out", "again"):
        assert [own.num_steps for own in open_episodes(tmp_path / name)] == [30, 30, 30, 15]
    assert manifest(tmp_path / "again")["structure"] == manifest(tmp_path / "out")["structure"]
    cli("verify", folder)


def test_inspect_lists_topics_that_give_no_rows_yet(tmp_path):
    path = bags.write(tmp_path / "a", [own for own in filmed.messages() if own.topic != "/top"])
    (found,) = json.loads(cli("inspect", path, "--json").stdout)["recordings"]
    assert [(own["topic"], own["count"]) for own in found["topics"]] == [("/joints", 103), ("/leader", 21), ("/say", 1)]
    assert found["flags"][-1] == ["--clock", "20"]


def test_a_large_recording_is_sampled(folder, monkeypatch):
    """The limits are lowered, so that these are large."""
    from beam_envlog._analysis._inspection import inspect
    from beam_envlog._read._planning import make_plan

    monkeypatch.setattr(_overview, "_MOST_SAMPLED_MESSAGES", 200)
    monkeypatch.setattr(_reading, "_WHOLE_LOOK_BYTES", 0)
    sampled, whole = (inspect(make_plan(folder), everything) for everything in (False, True))
    assert (sampled["steps"], sampled["first_rows_only"], whole["first_rows_only"]) == (None, True, False)
    (few,), (every,) = sampled["recordings"], whole["recordings"]
    assert 1 < few["sampled_seconds"] < 2 and every["sampled_seconds"] is None and sampled["fields"] == whole["fields"]
    assert (few["topics"][0]["count"], round(few["topics"][0]["rate"])) == (309, 100)


def _by_rosbags(path, topic):
    """Each message with its arrival. The plain reader also opens bags with ROS's first kind of header."""
    if path.is_dir():
        with AnyReader([path], default_typestore=get_typestore(Stores.ROS2_FOXY)) as reader:
            wanted = [own for own in reader.connections if own.topic == topic]
            return [(time, reader.deserialize(data, own.msgtype)) for own, time, data in reader.messages(wanted)]
    store = get_typestore(Stores.EMPTY)
    with rosbag1.Reader(path) as reader:
        wanted = [own for own in reader.connections if own.topic.strip("/") == topic.strip("/")]
        text = wanted[0].msgdef.data.replace("roslib/Header", "std_msgs/Header")
        store.register(get_types_from_msg(text, wanted[0].msgtype))
        return [(time, store.deserialize_ros1(data, own.msgtype)) for own, time, data in reader.messages(wanted)]


def _pose(message):
    pose = message.pose.pose
    return [getattr(pose.position, axis) for axis in "xyz"] + [getattr(pose.orientation, axis) for axis in "xyzw"]


@needs_public
@pytest.mark.parametrize(
    ("name", "topic", "value_of", "time"),
    [
        ("widowx/waist_diagnostics.bag", "/wx200/joint_states.position", lambda own: own.position, "stamps"),
        ("pr2/joint_states_indexed.bag", "/joint_states.position", lambda own: own.position, "stamps"),
        ("husky/test1.bag", "/husky_velocity_controller/odom.pose.pose", _pose, "stamps"),
        ("skewed/subset.bag", "/odom.pose.pose", _pose, "arrival"),
        ("neato", "/odom.pose.pose", _pose, "arrival"),
    ],
)
def test_public_recordings_give_the_values_that_rosbags_gives(name, topic, value_of, time):
    path = PUBLIC / "ros" / name
    (episode,) = open_episodes(path, topic={"observation/state": topic}, clock=10, max_age=10)
    read = _by_rosbags(path, topic.partition(".")[0])
    stamps = [own.header.stamp.sec * 10**9 + own.header.stamp.nanosec for _, own in read]
    times = np.array(stamps if time == "stamps" else [arrival for arrival, _ in read])
    order = np.argsort(times, kind="stable")
    ticks = np.arange(times.min(), times.max() + 2, 10**8)
    taken = order[times[order].searchsorted(ticks + 1, "right") - 1]
    assert episode.metadata["time"] == time
    assert np.array_equal(episode.steps["observation"]["state"], [value_of(read[place][1]) for place in taken])
