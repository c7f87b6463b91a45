"""The types of ROS 1 and ROS 2, from a recording's own definitions."""

import functools
import importlib
import re
from typing import Any

from beam_envlog._formats.ros.messages._types import STRING, Budget, Type
from beam_envlog._system import _installation
from beam_envlog.errors import _MalformedError

# These have had the same fields in every release of ROS 2.
STABLE_TYPES = re.compile(
    r"(std_msgs|geometry_msgs|trajectory_msgs)/msg/\w+|nav_msgs/msg/(Odometry|Path)|tf2_msgs/msg/TFMessage"
    r"|sensor_msgs/msg/(JointState|Image|CompressedImage|Imu|Joy|LaserScan|NavSatFix|MagneticField|Temperature"
    r"|FluidPressure)"
)
_TIME, _DURATION = "builtin_interfaces/msg/Time", "builtin_interfaces/msg/Duration"
_NUMBERS = {"bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_COMMENT_OR_CONSTANT = re.compile(r"#.*|^[ \t]*\w+[ \t]+\w+[ \t]*=.*", re.MULTILINE)
_IDL_HEADING = re.compile(r"^={80}\nIDL: .*\n", re.MULTILINE)
_IDL_INCLUDE = re.compile(r"^[ \t]*#.*", re.MULTILINE)


def _library() -> Any:
    _installation.require("rosbags", "A ROS recording")
    return importlib.import_module("rosbags.typesys")


def _full_name(name: str) -> str:
    return name.replace("/", "/msg/") if name.count("/") == 1 else name


@functools.lru_cache(maxsize=256)
def defined(name: str, definition: bytes, is_idl: bool, is_ros1: bool) -> Type:
    library, name = _library(), _full_name(name)
    text = definition.decode(errors="replace").replace("\r\n", "\n")
    found: dict[str, Any] = {}
    try:
        if is_idl:
            for part in filter(str.strip, _IDL_HEADING.split(text)):
                found |= library.get_types_from_idl(_IDL_INCLUDE.sub("", part))
        else:  # ROS 1 allows names of constants that the parser would refuse, or take for fields.
            found = library.get_types_from_msg(_COMMENT_OR_CONSTANT.sub("", text) + "\n", name)
    except (library.TypesysError, RecursionError, AssertionError, KeyError, ValueError):
        raise _MalformedError("it cannot be parsed") from None
    if "roslib/msg/Header" in found:  # The first releases had the header there.
        found.setdefault("std_msgs/msg/Header", found["roslib/msg/Header"])
    return _Builder(found, is_ros1).structure(name, 0)


@functools.lru_cache(maxsize=256)
def standard(name: str) -> Type | None:
    """For a recording of ROS 2 without definitions."""
    if not STABLE_TYPES.fullmatch(name := _full_name(name)) or name not in _standard_definitions():
        return None
    return _Builder(_standard_definitions(), is_ros1=False).structure(name, 0)


@functools.cache
def _standard_definitions() -> Any:
    return _library().get_typestore(_library().Stores.ROS2_JAZZY).fielddefs


class _Builder:
    def __init__(self, definitions: dict[str, Any], is_ros1: bool) -> None:
        self._definitions, self._is_ros1, self._budget = definitions, is_ros1, Budget()

    def structure(self, name: str, depth: int) -> Type:
        short = name.rpartition("/")[2]
        if name in (_TIME, _DURATION):
            both = "uint32" if name == _TIME else "int32"
            seconds, rest = (both, both) if self._is_ros1 else ("int32", "uint32")
            return Type(short, fields={"sec": Type(plain=seconds), "nanosec": Type(plain=rest)})
        if name not in self._definitions:
            raise _MalformedError(f"it lacks the type {name}")
        fields = {own: self._field(kind, detail, depth + 1) for own, (kind, detail) in self._definitions[name][1]}
        if len(fields) < len(self._definitions[name][1]):
            raise _MalformedError(f"two fields of {name} have one name")
        fields.pop("structure_needs_at_least_one_member", None)
        if self._is_ros1:  # There, what is empty takes no bytes, so a message's size would not limit its number.
            fields = {key: own for key, own in fields.items() if _takes_room(own)}
        return Type(short, fields=fields)

    def _field(self, kind: Any, detail: Any, depth: int) -> Type:
        self._budget.spend(depth)
        if kind.name == "NAME":
            return self.structure(detail, depth)
        if kind.name != "BASE":
            (item_kind, item), length = detail
            if kind.name == "ARRAY" and length <= 0 and not self._is_ros1:
                raise _MalformedError("an array has no items")
            return Type(item=self._field(item_kind, item, depth), length=length if kind.name == "ARRAY" else None)
        aliases = {"byte": "int8" if self._is_ros1 else "uint8", "char": "uint8", "octet": "uint8", "boolean": "bool"}
        if (plain := aliases.get(detail[0], detail[0])) != STRING and plain not in _NUMBERS:
            raise _MalformedError(f"it has a {plain}, which is not supported")
        return Type(plain=plain)


def _takes_room(own: Type) -> bool:
    if own.item:
        return own.length is None or (own.length > 0 and _takes_room(own.item))
    return bool(own.plain or own.fields)
