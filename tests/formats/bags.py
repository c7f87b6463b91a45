"""Writes made-up recordings in every container, with the mcap and rosbags libraries.

    write(tmp_path / "a", [Sent("/joints", arrival, "sensor_msgs/msg/JointState", {"name": ["a"], "position": [1]})])

A message is a dict of the fields that matter, and all others are zero or empty. `header(nanoseconds)` gives a stamp.
"""

import functools
import io
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mcap import writer as mcap
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

START = 1_700_000_000 * 10**9
_MCAP = {
    "mcap": {"compression": mcap.CompressionType.NONE},
    "mcap-zstd": {"compression": mcap.CompressionType.ZSTD},
    "mcap-lz4": {"compression": mcap.CompressionType.LZ4},
    "mcap-ros1": {},
    "mcap-unchunked": {"use_chunking": False, "enable_data_crcs": True},
    "mcap-chunk-index": {"index_types": mcap.IndexType.CHUNK, "compression": mcap.CompressionType.NONE},
    "mcap-no-summary": {"index_types": mcap.IndexType.NONE}
    | dict.fromkeys(("repeat_channels", "repeat_schemas", "use_statistics", "use_summary_offsets"), False),
}
_FOLDERS = ("sqlite", "sqlite-old", "sqlite-file", "sqlite-message", "folder", "folder-file", "folder-message")
KINDS = (*_MCAP, *_FOLDERS, "bag", "bag-bz2", "bag-lz4")  # A "folder" is rosbag2 with MCAP in it.


class Sent(NamedTuple):
    topic: str
    arrival: int  # In nanoseconds.
    type: str  # As ROS 2 spells it.
    fields: dict | bytes  # Bytes are written as they are.


def at(seconds):
    return START + round(seconds * 1e9)


def header(stamp):
    return {"stamp": {"sec": stamp // 10**9, "nanosec": stamp % 10**9}}


def joints(topic, arrival, positions, stamp=None, **others):
    """`positions` has a number for each joint's name."""
    fields = {"name": list(positions), "position": list(positions.values()), **others}
    return Sent(topic, arrival, "sensor_msgs/msg/JointState", _stamped(fields, arrival, stamp))


def compressed(topic, arrival, picture, stamp=None, format="jpeg"):
    """`picture` is an array, or its encoded bytes."""
    if not isinstance(picture, bytes):
        Image.fromarray(picture).save(file := io.BytesIO(), format)
        picture = file.getvalue()
    fields = {"format": format, "data": picture}
    return Sent(topic, arrival, "sensor_msgs/msg/CompressedImage", _stamped(fields, arrival, stamp))


def image(topic, arrival, pixels, stamp=None, encoding="rgb8"):
    fields = {"height": len(pixels), "width": pixels.shape[1], "step": pixels[0].nbytes, "encoding": encoding}
    return Sent(topic, arrival, "sensor_msgs/msg/Image", _stamped(fields | {"data": pixels.tobytes()}, arrival, stamp))


def plain(topic, arrival, value):
    kind = {str: "String", bool: "Bool", int: "Int64", float: "Float64", list: "Float64MultiArray"}[type(value)]
    return Sent(topic, arrival, f"std_msgs/msg/{kind}", {"data": value})


def _stamped(fields, arrival, stamp):
    return {"header": header(arrival if stamp is None else stamp), **fields}


@functools.cache
def _typestore(is_ros1, custom):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    for name, text in custom:
        store.register(get_types_from_msg(text, name))
    return store


def _value(store, node, given):
    kind, detail = node
    if kind == Nodetype.NAME:
        given, fields = given or {}, dict(store.fielddefs[detail][1])
        assert set(given) <= set(fields), f"{detail} has only {list(fields)}"
        return store.types[detail](**{name: _value(store, own, given.get(name)) for name, own in fields.items()})
    if kind == Nodetype.BASE:
        return given if given is not None else "" if detail[0] == "string" else 0
    item, length = detail
    given = [None] * (length if kind == Nodetype.ARRAY else 0) if given is None else given
    if isinstance(given, bytes):
        return np.frombuffer(given, np.uint8)
    items = [_value(store, item, own) for own in given]
    if item[0] == Nodetype.BASE and item[1][0] != "string":
        return np.array(items, {"byte": "uint8", "char": "uint8"}.get(item[1][0], item[1][0]))
    return items


def serialised(sent, is_ros1=False, types=None):
    if isinstance(sent.fields, bytes):
        return sent.fields
    store = _typestore(is_ros1, tuple((types or {}).items()))
    message = _value(store, (Nodetype.NAME, sent.type), sent.fields)
    return bytes((store.serialize_ros1 if is_ros1 else store.serialize_cdr)(message, sent.type))


def write(path, messages, kind="mcap", *, types=None, metadata=None, chunk_size=1 << 20, schemas=None, sort=True):
    """Returns the recording's path, which for a file has its suffix.

    `types` has the text of each custom type. `metadata` is {record: {key: text}}. For MCAP in other encodings,
    `schemas` is {type: (encoding, schema's encoding, definition)}. Without `sort`, `messages` may be a generator.
    """
    assert kind in KINDS
    path, is_ros1 = Path(path), kind.startswith("bag") or kind == "mcap-ros1"
    path.parent.mkdir(parents=True, exist_ok=True)
    store = _typestore(is_ros1, tuple((types or {}).items()))
    messages = sorted(messages, key=lambda sent: sent.arrival) if sort else messages
    pairs = ((sent, serialised(sent, is_ros1, types)) for sent in messages)
    if kind in _MCAP:
        return _write_mcap(path.with_suffix(".mcap"), pairs, kind, store, metadata or {}, chunk_size, schemas or {})
    variant = kind.partition("-")[2].upper()
    if is_ros1:
        writer = rosbag1.Writer(path := path.with_suffix(".bag"))
        writer.chunk_threshold = chunk_size
        if variant:
            writer.set_compression(writer.CompressionFormat[variant])
    else:
        plugin = rosbag2.StoragePlugin["SQLITE3" if kind.startswith("sqlite") else "MCAP"]
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        if variant in ("FILE", "MESSAGE"):
            writer.set_compression(rosbag2.CompressionMode[variant], rosbag2.CompressionFormat.ZSTD)
        for record in (metadata or {}).values():
            for key, text in record.items():
                writer.set_custom_data(key, text)
    with writer:
        connection = functools.cache(lambda topic, type: writer.add_connection(topic, type, typestore=store))
        for sent, data in pairs:
            writer.write(connection(sent.topic, sent.type), sent.arrival, data)
    if variant == "OLD":
        with closing(sqlite3.connect(next(path.glob("*.db3")))) as database:
            database.executescript("DROP TABLE message_definitions; DROP TABLE schema; DROP TABLE metadata;")
    return path


def _write_mcap(path, pairs, kind, store, metadata, chunk_size, schemas):
    version = 1 if kind == "mcap-ros1" else 2
    with path.open("wb") as file:
        writer = mcap.Writer(file, chunk_size=chunk_size, **_MCAP[kind])
        writer.start(f"ros{version}")
        for name, record in metadata.items():
            writer.add_metadata(name, record)

        @functools.cache
        def channel(topic, type):
            if type in schemas:
                encoding, schema_encoding, definition = schemas[type]
            else:
                encoding, schema_encoding = "ros1" if version == 1 else "cdr", f"ros{version}msg"
                definition = store.generate_msgdef(type, ros_version=version)[0].encode()
                type = type.replace("/msg/", "/") if version == 1 else type
            return writer.register_channel(topic, encoding, writer.register_schema(type, schema_encoding, definition))

        for sent, data in pairs:
            writer.add_message(channel(sent.topic, sent.type), sent.arrival, data, sent.arrival)
        writer.finish()
    return path
