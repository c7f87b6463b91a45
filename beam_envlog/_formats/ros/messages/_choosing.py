"""Chooses the decoder for a topic and a path in its messages."""

from collections.abc import Callable

from beam_envlog._formats.ros.containers import Topic
from beam_envlog._formats.ros.messages import _cameras, _definitions, _joints, _paths, _vectors
from beam_envlog._formats.ros.messages._binary import Binary
from beam_envlog._formats.ros.messages._decoder import TEXT, Data, Decoder
from beam_envlog._formats.ros.messages._json import Json
from beam_envlog._formats.ros.messages._paths import Place
from beam_envlog._formats.ros.messages._plain import Plain
from beam_envlog._formats.ros.messages._protobuf import Protobuf
from beam_envlog._formats.ros.messages._reading import PartDecoder
from beam_envlog._formats.ros.messages._types import Codec
from beam_envlog.errors import DamageError, Error, UsageError, _MalformedError


def _codec(topic: Topic, example: Data | None) -> Codec:
    is_cdr = topic.encoding == "cdr"
    if not is_cdr and topic.encoding not in ("ros1", "protobuf", "json"):
        raise UsageError(f"{topic.name} is encoded in {topic.encoding!r}, which cannot be read. Choose another topic.")
    try:
        if topic.encoding == "json":
            return Json(topic.type, topic.definition, example)
        if topic.definition and topic.encoding == "protobuf":
            return Protobuf(topic.type, topic.definition)
        if topic.definition.strip():
            is_idl = topic.schema_encoding.endswith("idl")
            return Binary(_definitions.defined(topic.type, topic.definition, is_idl, not is_cdr), is_cdr)
    except _MalformedError as error:
        raise DamageError(
            f"The definition of {topic.type}, for {topic.name}, cannot be used: {error}. Choose another topic."
        ) from None
    if is_cdr and (root := _definitions.standard(topic.type)):
        return Binary(root, is_cdr)
    raise UsageError(
        f"The recording does not define {topic.type}, the type of {topic.name}. Choose another topic, or run "
        "'ros2 bag convert' to MCAP where that type is installed."
    )


def _place(codec: Codec, path: str, topic: str) -> Place:
    return _joints.with_position(_vectors.unwrapped(_paths.find(codec.root, path, topic)))


def _decoder(topic: str, codec: Codec, place: Place, example: Data | None) -> Decoder:
    if _cameras.is_camera(place.type) and not place.is_many:
        return _cameras.Camera(topic, codec, place, example)
    names = _joints.names_of(place)
    if names and not (place.type.item and place.is_many):
        return _joints.Joints(topic, codec, place, names)
    if names or (place.steps and _joints.names_of(place.first(len(place.steps) - 1))):
        raise UsageError(
            f"{topic}: {place} would take joints by their order, which may change. Take all of one array, as "
            "position or points[0].positions, which go by name."
        )
    return Plain(topic, codec, place)


def decoder(topic: Topic, path: str = "", example: Data | None = None) -> Decoder:
    codec = _codec(topic, example)
    return _decoder(topic.name, codec, _place(codec, path, topic.name), example)


def stamper(topic: "Topic", example: Data | None = None) -> Callable[[Data], int | None]:
    """As `Decoder.stamp`, for a topic of which no field is made. One that cannot be decoded has no stamps."""
    try:
        codec = _codec(topic, example)
    except Error:
        return lambda data: None
    return PartDecoder(topic.name, codec, _paths.find(codec.root, "", topic.name)).stamp


def default_path(topic: Topic, example: Data | None = None) -> str | None:
    """It is None unless the whole message stands for a picture, joints or plain numbers."""
    if topic.other_types:
        return None
    try:
        codec = _codec(topic, example)
        place = _place(codec, "", topic.name)
        found = _decoder(topic.name, codec, place, example)
    except UsageError:
        return None
    except Error:  # A camera with one bad picture must not be left out in silence.
        return "" if example is not None and topic.encoding != "json" and default_path(topic) is not None else None
    if isinstance(found, _joints.Joints):
        return str(place)
    is_list_of_structures = place.type.item is not None and not place.type.item.is_number
    return None if found.kind == TEXT or is_list_of_structures or place.type.time_fields else ""
