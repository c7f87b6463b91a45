"""Messages that rosbags, protobuf and json wrote, and the public recordings, against what rosbags reads."""

import json
import struct

import numpy as np
import pytest
from formats import bags
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2
from rosbags import rosbag1
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from support import PUBLIC, needs_public

from beam_envlog._formats.ros.containers import Topic, open_recording
from beam_envlog._formats.ros.messages import decoder, default_path
from beam_envlog.errors import DamageError, UsageError

both = pytest.mark.parametrize("is_ros1", [False, True])
STAMP = bags.at(1.25)
POSE = {"position": {"x": 1, "y": 2, "z": 3}, "orientation": {"x": 0, "y": 0.6, "z": 0, "w": 0.8}}
CUSTOM = {
    "lab/msg/Cell": "int8 flag\nfloat64[2] pair\nstring label\n",
    "lab/msg/Grid": "bool on\nfloat64[] none\nint16 small\nlab/Cell[] cells\nuint64 big\nbool[] bits\nstring[] words\n",
}


def sent(type, *contents, is_ros1=False, types=None):
    store = bags._typestore(is_ros1, tuple((types or {}).items()))
    definition = store.generate_msgdef(type, ros_version=2 - is_ros1)[0].encode()
    topic = Topic("/t", type, *(("ros1", "ros1msg") if is_ros1 else ("cdr", "ros2msg")), definition, len(contents))
    return topic, [memoryview(bags.serialised(bags.Sent("/t", 0, type, own), is_ros1, types)) for own in contents]


@both
def test_joints_go_by_name(is_ros1):
    contents = [
        {"header": bags.header(STAMP), "name": ["a", "b"], "position": [1, 2]},
        {"name": ["b", "a"], "position": [4, 3]},
        {"name": ["b", "a"], "velocity": [6, 5]},
        {"name": ["grip"], "position": [7]},
    ]
    topic, data = sent("sensor_msgs/msg/JointState", *contents, is_ros1=is_ros1)
    position, velocity = decoder(topic), decoder(topic, "velocity")
    assert (position.kind, default_path(topic), position.stamp(data[0])) == ("joints", "position", STAMP)
    assert list(map(position.names, data * 2)) == [("a", "b"), ("b", "a"), (), ("grip",)] * 2
    assert list(map(velocity.names, data)) == [(), (), ("b", "a"), ()]
    assert position.joints(data[:2], ["a", "b"]).tolist() == [[1, 2], [3, 4]]
    alike = sent(topic.type, contents[1] | {"position": [9, 8]}, is_ros1=is_ros1)[1]
    assert position.joints(alike, ["a"]).tolist() == [[8]]
    assert [row.tolist() for row in velocity.values(data)] == [[], [], [6, 5], []]
    with pytest.raises(UsageError, match="by their order"):
        decoder(topic, "position[0]")
    for bad in ({"name": ["a"], "position": [1, 2]}, {"name": ["a", "a"], "position": [1, 2]}):
        with pytest.raises(DamageError, match="/t"):
            position.names(sent("sensor_msgs/msg/JointState", bad, is_ros1=is_ros1)[1][0])


def test_a_trajectory_goes_by_name_too():
    content = {"joint_names": ["b", "a"], "points": [{"positions": [1, 2]}, {"positions": [3, 4]}]}
    topic, data = sent("trajectory_msgs/msg/JointTrajectory", content)
    assert decoder(topic, "points[-1].positions").joints(data, ["a", "b"]).tolist() == [[4, 3]]


@both
def test_poses_and_twists_have_names_and_groups(is_ros1):
    content = {"pose": {"pose": POSE}, "twist": {"twist": {"angular": {"z": 9}}}}
    topic, data = sent("nav_msgs/msg/Odometry", content, is_ros1=is_ros1)
    whole = decoder(topic)
    assert whole.values(data).tolist() == [[1, 2, 3, 0, 0.6, 0, 0.8, 0, 0, 0, 0, 0, 9]]
    assert whole.note.dimensions[2:4] == ("position.z", "orientation.x")
    assert list(map(str, whole.note.groups)) == [
        "position=0:3 absolute",
        "orientation=3:7 absolute quat_xyzw",
        "linear=7:10 velocity",
        "angular=10:13 velocity rotvec",
    ]
    assert list(map(str, decoder(topic, "twist.twist.linear").note.groups)) == ["linear=0:3 velocity"]
    assert [group.kind for group in decoder(sent("geometry_msgs/msg/Accel")[0]).note.groups] == [None, None]
    with pytest.raises(UsageError, match=r"Did you mean 'pose\.pose\.position'"):
        decoder(topic, "pose.pose.positon")


def test_transforms_of_different_frames_are_not_mixed():
    contents = [{"transforms": [{"child_frame_id": name, "transform": {"translation": {"x": 1}}}]} for name in "ab"]
    topic, data = sent("tf2_msgs/msg/TFMessage", *contents)
    assert default_path(topic) is None
    assert decoder(topic, "transforms[0]").values(data[:1]).tolist() == [[1, 0, 0, 0, 0, 0, 0]]
    with pytest.raises(DamageError, match="frame 'b'"):
        decoder(topic, "transforms[0]").values(data)


@both
def test_any_path_of_a_custom_type(is_ros1):
    cells = [{"flag": -1, "pair": [1, 2], "label": "é"}, {"flag": 2, "pair": [3, 4], "label": "b"}]
    content = {"on": True, "small": -7, "cells": cells, "big": 2**64 - 1, "bits": [True, False], "words": ["x", ""]}
    topic, data = sent("lab/msg/Grid", content, {}, is_ros1=is_ros1, types=CUSTOM)
    expected = {
        "on": (True, "bool"),
        "small": (-7, "int16"),
        "big": (2**64 - 1, "uint64"),
        "bits": ([True, False], "bool"),
        "words": (["x", ""], "object"),
        "cells.pair": ([[1, 2], [3, 4]], "float64"),
        "cells[:].flag": ([-1, 2], "int8"),
        "cells.1.pair[0:1]": ([3], "float64"),
        "cells[0].label": ("é", "object"),
    }
    for path, (value, dtype) in expected.items():
        column = decoder(topic, path).values(data[:1])
        assert (column.tolist(), column.dtype) == ([value], dtype), path
    assert [row.tolist() for row in decoder(topic, "bits").values(data)] == [[True, False], []]
    assert (decoder(topic, "on").stamp(data[0]), default_path(topic)) == (None, None)
    with pytest.raises(DamageError, match=r"has no \[1\]"):
        decoder(topic, "cells[1].flag").values(data)
    with pytest.raises(UsageError, match="Add one of these paths: on"):
        decoder(topic)


def test_idl_and_big_endian():
    heading = "=" * 80 + "\nIDL: "
    text = f"""{heading}lab/msg/A
#include "lab/msg/B.idl"
module lab {{ module msg {{ struct A {{ boolean on; sequence<lab::msg::B> parts; }}; }}; }};
{heading}lab/msg/B
module lab {{ module msg {{ typedef double double__2[2]; struct B {{ octet n; double__2 pair; }}; }}; }};
"""
    topic = Topic("/t", "lab/msg/A", "cdr", "ros2idl", text.encode(), 1)
    data = [bytes([0, order == "<", 0, 0]) + struct.pack(order + "?3xIB7x2d", True, 1, 200, 2, 3) for order in "<>"]
    assert decoder(topic, "parts[0]").values(data).tolist() == [[200, 2, 3]] * 2


def test_without_definitions_only_types_that_never_changed_are_read():
    topic, data = sent("geometry_msgs/msg/PoseStamped", {"pose": POSE})
    assert decoder(Topic("/t", topic.type, "cdr", "", b"", 1)).values(data)[0, :3].tolist() == [1, 2, 3]
    with pytest.raises(UsageError, match="does not define"):
        decoder(Topic("/t", "sensor_msgs/msg/Range", "cdr", "", b"", 1), "range")


@both
def test_a_bad_message_is_damage(is_ros1):
    topic, (data,) = sent("sensor_msgs/msg/JointState", {"name": ["ab"], "position": [1]}, is_ros1=is_ros1)
    joints, whole = decoder(topic), bytes(data)
    claims = whole.replace(b"\1\0\0\0", b"\xff\xff\xff\x7f")
    for bad in [*(whole[:size] for size in range(len(whole))), whole + bytes(8), claims]:
        with pytest.raises(DamageError):
            joints.values([bad])
        with pytest.raises(DamageError):
            joints.names(bad)
    for size in range(12):
        with pytest.raises(DamageError):
            joints.stamp(whole[:size])


def test_a_definition_without_end_is_damage():
    with pytest.raises(DamageError, match="past the limit"):
        decoder(Topic("/t", "lab/A", "ros1", "ros1msg", b"lab/A again\n", 1))


def test_foxglove_in_protobuf():
    file = descriptor_pb2.FileDescriptorProto(name="f.proto", package="foxglove", syntax="proto3")
    file.dependency.append("google/protobuf/timestamp.proto")
    time, double, text, octets, fixed = ".google.protobuf.Timestamp", 1, 9, 12, 7
    for name, fields in {
        "Vector3": dict.fromkeys("xyz", double),
        "Quaternion": dict.fromkeys("xyzw", double),
        "Pose": {"position": ".foxglove.Vector3", "orientation": ".foxglove.Quaternion"},
        "PoseInFrame": {"timestamp": time, "frame_id": text, "pose": ".foxglove.Pose"},
        "RawImage": {"width": fixed, "height": fixed, "encoding": text, "step": fixed, "data": octets},
        "CompressedVideo": {"timestamp": time, "frame_id": text, "data": octets, "format": text},
    }.items():
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), 1):
            how = {"type": 11, "type_name": kind} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=field, number=number, label=1, **how)
    times = descriptor_pb2.FileDescriptorProto.FromString(timestamp_pb2.DESCRIPTOR.serialized_pb)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(times), pool.Add(file)
    definition = descriptor_pb2.FileDescriptorSet(file=[file, times]).SerializeToString()

    def made(name, **fields):
        data = message_factory.GetMessageClass(pool.FindMessageTypeByName(name))(**fields).SerializeToString()
        return decoder(Topic("/t", name, "protobuf", "protobuf", definition, 1), "", data), data

    pose, data = made("foxglove.PoseInFrame", timestamp={"seconds": 2, "nanos": 5}, pose=POSE)
    assert (pose.values([data]).tolist(), pose.stamp(data)) == ([[1, 2, 3, 0, 0.6, 0, 0.8]], 2_000_000_005)
    assert pose.note.groups[1].rotation == "quat_xyzw"
    with pytest.raises(DamageError):
        pose.values([data[:-1]])
    picture, data = made("foxglove.RawImage", width=1, height=1, encoding="bgr8", step=3, data=b"\1\2\3")
    assert picture.values([data]).tolist() == [[[[3, 2, 1]]]]
    video, data = made("foxglove.CompressedVideo", format="h264", data=b"\0\0\1\x41\x9a")
    assert (video.kind, video.is_key(data)) == ("video", False)


def test_json_by_its_schema_or_an_example():
    pose = {"orientation": {"w": 1, "x": 0, "y": 0, "z": 0}, "position": POSE["position"]}
    first = {"header": bags.header(STAMP), "pose": pose, "n": 1, "grid": [[1, 2], [3, 4]], "say": "hi"}
    data = [json.dumps(own).encode() for own in (first, dict(reversed((first | {"n": 1.5}).items())))]
    topic = Topic("/t", "", "json", "", b"", 2)
    assert [decoder(topic, "n", data[0]).stamp(memoryview(own)) for own in data] == [STAMP] * 2
    expected = {"n": 1.5, "pose": [1, 2, 3, 0, 0, 0, 1], "grid": [[1, 2], [3, 4]], "grid[1][0]": 3, "say": "hi"}
    assert {path: decoder(topic, path, data[0]).values(data).tolist()[1] for path in expected} == expected
    whole = decoder(Topic("/t", "N", "json", "jsonschema", b'{"properties": {"n": {"type": "integer"}}}', 2))
    assert whole.values(data[:1]).dtype == np.int64
    for bad in (data[1], b"{}", b"[", b'{"n": null}', b'{"n": "1"}', b'{"n": [1]}'):
        with pytest.raises(DamageError):
            whole.values([bad])


def _numbers(value, path=""):
    """Each path of numbers in a message of rosbags."""
    if hasattr(value, "__msgtype__"):
        for name in value.__dataclass_fields__:
            if name != "header" and name.islower() and not name.startswith("_"):
                yield from _numbers(getattr(value, name), f"{path}.{name}".lstrip("."))
    elif isinstance(value, np.ndarray | int | float):
        yield path, value


@needs_public
@pytest.mark.parametrize("name", ["husky", "pr2", "skewed", "widowx"])
def test_public_bags_give_what_rosbags_gives(name):
    (file,) = (PUBLIC / "ros" / name).glob("*.bag")
    recording, checked = open_recording(str(file)), 0
    with rosbag1.Reader(file) as reader:
        connections = {own.topic: own for own in reader.connections}
    for topic in (own for own in recording.topics.values() if default_path(own) is not None):
        own, store = connections.get(topic.name) or connections[topic.name[1:]], get_typestore(Stores.EMPTY)
        store.register(get_types_from_msg(own.msgdef.data.replace("roslib/Header", "std_msgs/Header"), own.msgtype))
        for message in recording.sample(topic.name, 30)[::10]:
            theirs = store.deserialize_ros1(message.data, own.msgtype)
            stamp = theirs.header.stamp if hasattr(theirs, "header") else None
            assert decoder(topic).stamp(message.data) == (stamp and stamp.sec * 10**9 + stamp.nanosec)
            assert decoder(topic).names(message.data) == tuple(getattr(theirs, "name", ()))
            for path, value in _numbers(theirs):
                np.testing.assert_array_equal(decoder(topic, path).values([message.data])[0], value)
                checked += 1
    assert checked >= 9
