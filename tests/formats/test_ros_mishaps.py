"""Recordings in which something went wrong, or which differ from each other, and other encodings than ROS's."""

import json

import numpy as np
import pytest
from formats import bags
from formats.bags import at
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from support import expects, manifest

from beam_envlog import DamageError, Episode, UsageError, open_episodes, write_episodes
from beam_envlog._model import _columns, _images
from beam_envlog._passes._plan import Plan
from beam_envlog._write import _stages

TOPICS = {"observation/state": "/js", "action": "/cmd"}
MARKS = [
    bags.plain("/on", at(seconds), own) for seconds, own in ((0.5, True), (1.25, False), (1.8, True), (2.7, False))
]


def ticks(topic, start=0, stop=30, stamp=lambda n: n, joint="a"):
    """Ten messages a second, whose value is their number. `stamp` counts in the same tenths."""
    return [bags.joints(topic, at(n / 10), {joint: n}, at(stamp(n) / 10)) for n in range(start, stop)]


def opened(folder, sent, topic=None, **options):
    return open_episodes(bags.write(folder / "a", sent), topic=TOPICS | (topic or {}), **{"clock": 10} | options)


def values(episode):
    return episode.steps["observation"]["state"].ravel().tolist(), episode.steps["action"].ravel().tolist()


@pytest.mark.parametrize("topic", ["/js", "/cmd"])
@pytest.mark.parametrize("stamp", [lambda n: 10 if 10 < n < 19 else n, lambda n: min(n, 22), lambda n: n + 6])
def test_stamps_that_freeze_or_run_ahead_give_way_to_arrival(topic, stamp, tmp_path):
    (episode,) = opened(tmp_path, ticks(topic, stamp=stamp) + ticks("/cmd" if topic == "/js" else "/js"))
    assert (episode.metadata["time"], values(episode)) == ("arrival", ([*range(30)], [*range(30)]))


def test_a_stamp_that_repeats_briefly_brings_no_value_forward(tmp_path):
    sent = [own for topic in TOPICS.values() for own in ticks(topic, stamp=lambda n: n - (n == 11))]
    (episode,) = opened(tmp_path, sent)
    assert values(episode) == ([*range(11), 10, *range(12, 30)], [*range(30)])
    assert episode.metadata["time"] == "stamps"
    assert episode.metadata["greatest_age"] == {"observation_state": 0.1, "action": 0}


@expects("Episodes that lost")
def test_time_that_is_cut_is_recorded_and_counted(tmp_path):
    bags.write(tmp_path / "in" / "a", ticks("/js", stop=10) + ticks("/cmd"))
    bags.write(tmp_path / "in" / "b", ticks("/js") + ticks("/cmd"))
    bags.write(tmp_path / "in" / "c", ticks("/js") + ticks("/cmd", 25))
    episodes = open_episodes(tmp_path / "in", topic=TOPICS, clock=10)
    cuts = [[own.metadata["cut_time"][key] for key in ("start", "start_by", "end", "end_by")] for own in episodes]
    assert cuts == [[0, "", 2, "/js"], [0, "", 0, ""], [2.5, "/cmd", 0, ""]]
    write_episodes(episodes, tmp_path / "out")
    late, early = manifest(tmp_path / "out")["warnings"]
    assert "as /cmd began late: 1." in late and "as /js ended early: 1." in early
    assert [own.id for own in episodes.apply(where="metadata.cut_time.share <= 0.1")] == ["in/b"]


def test_a_task_that_comes_just_after_the_start_begins_the_rows(tmp_path):
    sent = [*ticks("/js"), *ticks("/cmd"), *MARKS, bags.plain("/t", at(0.52), "one"), bags.plain("/t", at(1.95), "two")]
    first, second = opened(tmp_path, sent, {"task": "/t"}, episode_topic="/on", clock="/js")
    assert (set(first.steps["task"]), set(second.steps["task"])) == ({"one"}, {"two"})
    assert (values(second)[0], second.metadata["cut_time"]["start_by"]) == ([*range(20, 27)], "/t")


def test_an_earlier_episodes_task_that_changes_late_is_damage(tmp_path):
    sent = [*ticks("/js", stop=50), *ticks("/cmd"), *MARKS[:3]]
    sent += [bags.plain("/t", at(0.52), "one"), bags.plain("/t", at(3.5), "two")]
    with pytest.raises(DamageError, match=r"/t has the task of an earlier episode for the first 1.7 .*max_age=1.28"):
        opened(tmp_path, sent, {"task": "/t"}, episode_topic="/on")[1]
    assert opened(tmp_path, sent, {"task": "/t"}, episode_topic="/on", max_age=1.28)[1].steps["task"][0] == "one"


def test_an_episode_with_only_an_earlier_ones_command_is_damage(tmp_path):
    sent = [*ticks("/js"), *ticks("/cmd", stop=10), *MARKS]
    episodes = opened(tmp_path, sent, episode_topic="/on")
    assert values(episodes[0])[1] == [5, 6, 7, 8, 9, 9, 9, 9]
    with pytest.raises(DamageError, match=r"/cmd has no command for this episode.*max_age=0.9"):
        episodes[1]
    assert set(values(opened(tmp_path, sent, episode_topic="/on", max_age=0.9)[1])[1]) == {9}
    resting = opened(tmp_path, [*sent, *ticks("/cmd", joint="b")], episode_topic="/on")[1]
    assert resting.steps["action"][0].tolist() == [9, 18]


def test_a_reward_is_earned_once_and_in_its_own_episode(tmp_path):
    sent = [
        *ticks("/js"),
        *ticks("/cmd"),
        *MARKS,
        *(bags.plain("/r", at(own), 1.0) for own in (0.62, 0.65, 1.23, 1.27)),
    ]
    first, second = opened(tmp_path, sent, {"reward": "/r"}, episode_topic="/on")
    assert (first.steps["reward"].tolist(), second.steps["reward"].tolist()) == ([0, 0, 2, 0, 0, 0, 0, 1], [0] * 9)


@pytest.mark.parametrize("path", ["/p", "/p.pose.position.x"])
def test_a_pose_that_changes_its_frame_is_damage(path, tmp_path):
    headers = [bags.header(at(n / 10)) | {"frame_id": "map" if n < 10 else "odom"} for n in range(30)]
    sent = [bags.Sent("/p", at(n / 10), "geometry_msgs/msg/PoseStamped", {"header": h}) for n, h in enumerate(headers)]
    with pytest.raises(DamageError, match="of the frame 'odom', and an earlier one is of 'map'"):
        opened(tmp_path, sent + ticks("/cmd"), {"observation/state": path})[0].steps["action"]


@pytest.fixture
def depths(tmp_path):
    """The same distance in millimetres and in metres."""
    for name, encoding, value in (("mm", "16UC1", np.uint16(1500)), ("m", "32FC1", np.float32(1.5))):
        sent = [bags.image("/depth", at(n / 10), np.full((8, 8, 1), value), encoding=encoding) for n in range(3)]
        bags.write(tmp_path / "in" / name, sent + ticks("/cmd", stop=3))
    return tmp_path / "in"


@pytest.mark.parametrize("format", ["parquet", "tfrecord"])
def test_millimetres_and_metres_are_not_written_as_one_field(format, depths, out):
    with pytest.raises(UsageError, match=r"observation/depth is uint16 in the episode in/mm, .* float32 in .* in/m,"):
        write_episodes(open_episodes(depths), out, format=format)
    (depths / "mm.mcap").rename(later := depths.parent / "mm.mcap")
    write_episodes(open_episodes(depths), out, format=format)
    later.rename(depths / "mm.mcap")
    with pytest.raises(UsageError, match="as millimetres are"):
        write_episodes(open_episodes(depths), out, format=format, append=True)


def test_millimetres_and_metres_are_sampled_only_in_one_unit(depths):
    with pytest.raises(UsageError, match=r"as millimetres are.*'set: observation/depth = observation.depth / 1000'"):
        list(open_episodes(depths).samples(["observation/depth"]))
    steps = [{"set": "observation/depth = observation.depth / 1000"}]
    (recipe := depths / "r.yaml").write_text(json.dumps({"sources": ["m.mcap", {"path": "mm.mcap", "steps": steps}]}))
    write_episodes(open_episodes(recipe=recipe), out := depths.parent / "out")
    assert [own["observation/depth"].mean() for own in open_episodes(out).samples(["observation/depth"])] == [1.5] * 6


@pytest.mark.parametrize("format", ["parquet", "tfrecord"])
@pytest.mark.parametrize("shards", [None, 1])
def test_encoded_pictures_of_two_dtypes_keep_their_values(format, shards, out):
    masks = [np.full((8, 8, 1), value) for value in (np.uint8(7), np.uint16(700))]
    columns = [_columns.object_array([_images.encode(own)] * 2) for own in masks]
    write_episodes([Episode({"observation": {"mask": own}}) for own in columns], out, format=format, num_shards=shards)
    assert [np.unique(own.steps["observation"]["mask"]).tolist() for own in open_episodes(out)] == [[7], [700]]


def test_each_source_of_a_recipe_has_its_own_topics_and_one_filter_serves_all(tmp_path):
    bags.write(tmp_path / "a" / "fresh", ticks("/js") + ticks("/cmd"))
    bags.write(tmp_path / "b" / "fresh", ticks("/j2", 5) + ticks("/c2", 5))
    bags.write(tmp_path / "b" / "stale", ticks("/j2")[::2] + ticks("/c2"))
    sources = ["a", {"path": "b", "topic": {"observation/state": "/j2", "action": "/c2"}}]
    steps = [{"where": "metadata.greatest_age.observation_state < 0.05"}]
    (tmp_path / "r.yaml").write_text(json.dumps({"sources": sources, "topic": TOPICS, "clock": 10, "steps": steps}))
    write_episodes(open_episodes(recipe=tmp_path / "r.yaml"), tmp_path / "out")
    found = {own.id: values(own) for own in open_episodes(tmp_path / "out")}
    assert found == {"a/fresh": ([*range(30)],) * 2, "b/fresh": ([*range(5, 30)],) * 2}


@pytest.mark.parametrize("encoding", ["protobuf", "json"])
def test_other_encodings_give_joints_by_name(encoding, tmp_path):
    file = descriptor_pb2.FileDescriptorProto(name="joints.proto", syntax="proto3")
    fields = file.message_type.add(name="Joints").field
    fields.add(name="name", number=1, type="TYPE_STRING", label="LABEL_REPEATED")
    fields.add(name="position", number=2, type="TYPE_DOUBLE", label="LABEL_REPEATED")
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    message = message_factory.GetMessageClass(pool.FindMessageTypeByName("Joints"))
    schema = ("protobuf", "protobuf", descriptor_pb2.FileDescriptorSet(file=[file]).SerializeToString())
    sent = []
    for n in range(10):
        own = {"name": ["a", "b"][:: (-1) ** n], "position": [n + 0.5, -n - 0.5][:: (-1) ** n]}
        data = message(**own).SerializeToString() if encoding == "protobuf" else json.dumps(own).encode()
        sent.append(bags.Sent("/js", at(n / 10), "Joints", data))
    schemas = {"Joints": schema if encoding == "protobuf" else ("json", "jsonschema", b"{}")}
    path = bags.write(tmp_path / "a", sent, schemas=schemas)
    write_episodes(open_episodes(path, topic={"action": "/js.position"}, clock="/js"), tmp_path / "out")
    (episode,) = open_episodes(tmp_path / "out")
    assert episode.names["action"] == ("a", "b")
    assert episode.steps["action"].tolist() == [[n + 0.5, -n - 0.5] for n in range(10)]


def test_a_job_is_resumed_within_a_recording(tmp_path, out, monkeypatch):
    """Each episode is a range of its own, and the second is interrupted once."""
    episodes, stage, staged = (
        opened(tmp_path, ticks("/js") + ticks("/cmd") + MARKS, episode_topic="/on"),
        _stages.stage,
        [],
    )

    def interrupted(job, part, *others):
        staged.append(part.start)
        if staged == [0, 1]:
            raise KeyboardInterrupt
        return stage(job, part, *others)

    monkeypatch.setattr(Plan, "_count", lambda self, size: 2)
    monkeypatch.setattr(_stages, "stage", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_episodes(episodes, out, resume=True)
    with pytest.raises(UsageError, match="resume"):
        write_episodes(open_episodes(tmp_path / "a.mcap", topic=TOPICS, clock=5, episode_topic="/on"), out, resume=True)
    write_episodes(episodes, out, resume=True)
    assert staged == [0, 1, 1]
    assert list(map(values, open_episodes(out))) == [([*range(5, 13)],) * 2, ([*range(18, 27)],) * 2]
