"""What all decoders share: the stamp, the checks of values, and the error for a bad message."""

import base64
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from beam_envlog._formats.ros.messages import _paths
from beam_envlog._formats.ros.messages._decoder import Data, Decoder
from beam_envlog._formats.ros.messages._paths import Place
from beam_envlog._formats.ros.messages._types import Codec
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Note
from beam_envlog.errors import _SKIP_ADVICE, DamageError, _MalformedError

# JSON may hold anything where its schema promises a number or a structure.
FLAWS = (_MalformedError, DamageError, struct.error, LookupError, TypeError, ValueError, OverflowError)


class PartDecoder(Decoder):
    """Decodes what lies at one place in each message."""

    def __init__(self, topic: str, codec: Codec, place: Place) -> None:
        self._topic, self._codec, self._place = topic, codec, place
        self.note = Note()

    def stamp(self, data: Data) -> int | None:
        try:
            return self._codec.stamp(data)
        except FLAWS as error:
            raise self._damage(error) from None

    def values(self, messages: Sequence[Data]) -> Array:
        try:
            return self._column(messages) if len(messages) else np.empty(0, object)
        except FLAWS as error:
            raise self._damage(error) from None

    def _column(self, messages: Sequence[Data]) -> Array:
        raise NotImplementedError

    def _part(self, data: Data) -> Any:
        return _paths.value_at(self._codec.read(data), self._place.steps)

    def _damage(self, error: Exception) -> DamageError:
        if isinstance(error, KeyError):
            cause = f"it has no {error}"
        elif isinstance(error, _MalformedError | DamageError):
            cause = str(error).removesuffix(" Drop its field.").rstrip(".")
        else:
            cause = f"it does not fit its definition ({error})"
        return DamageError(f"A message of {self._topic} cannot be decoded: {cause}. {_SKIP_ADVICE}")


def numbers(value: Any, dtype: str) -> Array:
    """A copy with this dtype, of values that it holds exactly."""
    found = np.frombuffer(octets(value), np.uint8) if isinstance(value, str) and dtype == "uint8" else np.asarray(value)
    if found.dtype.kind not in "biuf":
        raise _MalformedError("a number is missing")
    if found.dtype.kind == "f" and dtype == "uint64":  # NumPy makes floats of large and small integers together.
        return np.array(value, dtype)
    with np.errstate(invalid="ignore"):
        cast = found.astype(dtype)
    if cast.dtype.kind != "f" and found.dtype != cast.dtype and (cast != found).any():
        raise _MalformedError(f"a value is no {dtype}")
    return cast


def octets(value: Any) -> Data:
    """JSON has them in base64, or as a list."""
    if isinstance(value, str):
        return base64.b64decode(value, validate=True)
    return bytes(value) if isinstance(value, list) else value.view(np.uint8).data


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise _MalformedError("a text is missing")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise _MalformedError("a text is not UTF-8") from None
    return value
