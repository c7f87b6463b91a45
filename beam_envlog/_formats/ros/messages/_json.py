"""Messages in JSON. Their type is what their schema says, and where that is silent, what one of them shows."""

import json
import re
from typing import Any

from beam_envlog._formats.ros.messages._decoder import Data
from beam_envlog._formats.ros.messages._types import STRING, Budget, Codec, Type
from beam_envlog.errors import _MalformedError

_PLAIN = {"number": "float64", "integer": "int64", "boolean": "bool", "string": STRING}
_TIME = rb'"\s*:\s*\{\s*"sec(?:s|onds)?"\s*:\s*(\d{1,12})\s*,\s*"(?:nanosec|nsecs?|nanos)"\s*:\s*(\d{1,10})\s*\}'
_MOST_EXACT = 2**53


def _parsed(data: Data) -> Any:
    try:
        return json.loads(bytes(data))
    except (ValueError, RecursionError):
        raise _MalformedError("it is not JSON") from None


class Json(Codec):
    def __init__(self, name: str, definition: bytes, example: Data | None) -> None:
        schema = _parsed(definition) if definition.strip() else {}
        shown = None if example is None else _parsed(example)
        super().__init__(_type(schema, shown, name, 0, Budget()))
        keys = rb'"\s*:\s*\{\s*(?:"seq"\s*:\s*\d+\s*,\s*)?"'.join(key.encode() for key in self.stamp_path)
        self._leading_stamp = re.compile(rb'\s*\{\s*"' + keys + _TIME).match

    def read(self, data: Data) -> Any:
        return _parsed(data)

    def stamp(self, data: Data) -> int | None:
        if self.stamp_path and (found := self._leading_stamp(data)):
            return int(found[1]) * 10**9 + int(found[2])
        return super().stamp(data)


def _type(schema: Any, shown: Any, name: str, depth: int, budget: Budget) -> Type:
    budget.spend(depth)
    schema = schema if isinstance(schema, dict) else {}
    kind, properties = schema.get("type"), schema.get("properties")
    if kind == "string" and schema.get("contentEncoding") == "base64":
        return Type(item=Type(plain="uint8"))
    if isinstance(kind, str) and kind in _PLAIN:
        return Type(plain=_PLAIN[kind])
    if kind == "array" or isinstance(shown, list):
        first = shown[0] if isinstance(shown, list) and shown else None
        item = _type(schema.get("items"), first, "", depth + 1, budget)
        length = schema.get("minItems")
        is_fixed = type(length) is int and length > 0 and length == schema.get("maxItems")
        return Type(item=Type(plain="float64") if item == Type() else item, length=length if is_fixed else None)
    if isinstance(properties, dict) or isinstance(shown, dict):
        stated, seen = (own if isinstance(own, dict) else {} for own in (properties, shown))
        fields = {key: _type(stated.get(key), seen.get(key), "", depth + 1, budget) for key in stated | seen}
        return Type(re.split(r"[./]", name or str(schema.get("title", "")))[-1], fields=fields)
    if type(shown) is int:  # A whole number may be followed by fractions, unless a float could not hold it.
        return Type(plain="int64" if abs(shown) > _MOST_EXACT else "float64")
    return Type(plain={float: "float64", bool: "bool", str: STRING}.get(type(shown), ""))
