"""ROS recordings with two 640x480 JPEG cameras at 30 Hz, 14 joints at 500 Hz and commands at 100 Hz."""

import functools
import io
import shutil
import struct
from collections.abc import Callable
from pathlib import Path

import footage
import numpy as np
from converting import HERE, OUT, Rows, convert, relative
from mcap.writer import CompressionType, Writer
from PIL import Image
from processes import medians, python, run
from rosbags.typesys import Stores, get_typestore
from workloads import HOME

_JOINTS, _PICTURE = "sensor_msgs/msg/JointState", "sensor_msgs/msg/CompressedImage"
_TOPICS = {"/top/compressed": 30, "/wrist/compressed": 30, "/joint_states": 500, "/commands": 100}
_FIELDS = ("observation/images/top", "observation/images/wrist", "observation/state", "action")
_FLAGS = [f"--topic={field}={topic}" for field, topic in zip(_FIELDS, _TOPICS)]
_START, _SECOND = 1_700_000_000 * 10**9, 10**9


@functools.cache
def _payloads() -> dict[str, list[bytes]]:
    """A few messages of each type, which go round. Their stamps are put in later."""
    store, rng = get_typestore(Stores.ROS2_HUMBLE), np.random.default_rng(0)
    header = store.types["std_msgs/msg/Header"](store.types["builtin_interfaces/msg/Time"](0, 0), "base")
    scene, pictures = footage._scene(rng), []
    for step in range(24):
        frame = scene[step : step + 480, 2 * step : 2 * step + 640] + rng.normal(0, 2, (480, 640, 1))
        Image.fromarray(frame.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "jpeg", quality=80)
        pictures.append(store.types[_PICTURE](header, "jpeg", np.frombuffer(file.getvalue(), np.uint8)))
    names = [f"{side}_joint_{number}" for side in ("left", "right") for number in range(7)]
    joints = [store.types[_JOINTS](header, names, *values) for values in rng.normal(0, 0.01, (997, 3, 14)).cumsum(0)]
    made = {_PICTURE: pictures + pictures[::-1], _JOINTS: joints}
    return {type_: [bytes(store.serialize_cdr(own, type_)) for own in every] for type_, every in made.items()}


def _record(path: Path, seconds: float) -> None:
    """As rosbag2 writes by default: plain chunks with an index."""
    store, payloads = get_typestore(Stores.ROS2_HUMBLE), _payloads()
    with path.open("wb") as file:
        writer, sent = Writer(file, 768 << 10, compression=CompressionType.NONE, enable_crcs=False), []
        writer.start("ros2")
        for topic, rate in _TOPICS.items():
            type_ = _PICTURE if topic.endswith("compressed") else _JOINTS
            schema = writer.register_schema(type_, "ros2msg", store.generate_msgdef(type_, ros_version=2)[0].encode())
            channel, own = writer.register_channel(topic, "cdr", schema), payloads[type_]
            sent += ((_START + n * _SECOND // rate, channel, own[n % len(own)]) for n in range(int(seconds * rate)))
        for stamp, channel, data in sorted(sent, key=lambda message: message[0]):
            stamped = data[:4] + struct.pack("<iI", *divmod(stamp, _SECOND)) + data[12:]
            writer.add_message(channel, stamp + 1_000_000, stamped, stamp)
        writer.finish()


def _recordings(megabytes: float, count: int = 1) -> Path:
    folder = HOME / "bags" / f"{count}x{megabytes:g}"
    if not folder.with_name(f"{folder.name}.ready").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        each = {type_: np.mean(list(map(len, own))) for type_, own in _payloads().items()}
        _record(folder / "run_0.mcap", megabytes * 1e6 / (60 * each[_PICTURE] + 600 * (each[_JOINTS] + 47)))
        for number in range(1, count):
            (folder / f"run_{number}.mcap").hardlink_to(folder / "run_0.mcap")
        folder.with_name(f"{folder.name}.ready").touch()
    return folder


def _job(name: str, source: Path, *flags: str) -> Callable[[], float]:
    command = [*python("ours"), HERE / "read_bags.py", name, _recordings(1), source, OUT, *flags]
    return lambda: float(run(command).output)


def bags(repeat: int) -> Rows:
    """ROS recordings in MCAP on one worker, in CPU time without start-up"""
    yield ["job", "against", "ours"]
    folder, short, large = _recordings(60, repeat // 5 or 1), _recordings(2 * repeat), _recordings(200 * repeat)
    ours = (_job("convert", folder, *_FLAGS, f"--format={name}") for name in ("parquet", "tfrecord"))
    reading, copying, *times = medians(_job("deserialise", folder), _job("copy", folder), *ours, rounds=3)
    for name, seconds in zip(("Parquet", "RLDS"), times):
        against = f"{reading:.2f} s for rosbags to deserialise, and {copying:.2f} s to copy"
        yield [f"{repeat // 5 or 1} of 60 MB to {name}", against, relative(reading + copying, seconds)]
    alone = _job("encode", short)()
    seconds = _job("convert", short, *_FLAGS, "--format=lerobot", "--set=task='wave'")()
    yield [f"{2 * repeat} MB to LeRobot in AV1", f"{alone:.2f} s to decode and encode", relative(alone, seconds)]
    yield [f"`inspect` of {200 * repeat:,} MB", "", f"{_job('inspect', large)():.2f} s"]
    low, high = (convert(own, *_FLAGS, memory=True).peak_bytes / 2**20 for own in (_recordings(20 * repeat), large))
    against = f"{low:.0f} MiB for {20 * repeat} MB"
    yield [f"Peak memory for {200 * repeat:,} MB to Parquet", against, f"{high:.0f} MiB, **{high / low:.2f}**"]
