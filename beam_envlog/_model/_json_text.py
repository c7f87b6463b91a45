"""JSON: the form of last resort for a field, and the form of metadata in manifests."""

import base64
import json
import math
from typing import Any

import numpy as np

from beam_envlog._model._images import EncodedImage
from beam_envlog._model._tree import key_order, unique_names
from beam_envlog.errors import UsageError

_TYPES = {'"': "text", "{": "dict", "[": "list", "t": "bool", "f": "bool", "n": "null"}


class JsonText(str):
    """A value as JSON. The class tells it from a value that was text all along."""

    __slots__ = ()

    @property
    def type_name(self) -> str:
        return _TYPES.get(self[:1], "number")


def to_json_text(value: Any) -> JsonText:
    return value if type(value) is JsonText else JsonText(json.dumps(plain(value), ensure_ascii=False))


def plain(value: Any, *, strict: bool = False) -> Any:
    """The value in JSON's types. With `strict`, NaN and the infinities become text, which every parser accepts."""
    if isinstance(value, EncodedImage):
        value = value.pixels()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if type(value) is JsonText:
        value = json.loads(value)
    if isinstance(value, dict):
        keys = sorted(value, key=key_order)
        return {name: plain(value[key], strict=strict) for name, key in zip(unique_names(map(str, keys)), keys)}
    if isinstance(value, list | tuple):
        return [plain(item, strict=strict) for item in value]
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, float) and strict and not math.isfinite(value):
        return json.dumps(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(f"A value of type {type(value).__name__} cannot be stored. Use numbers, text, bytes or arrays.")
