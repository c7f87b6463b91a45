"""Messages in protobuf, by the descriptors that their recording has."""

import importlib
from typing import Any

import numpy as np

from beam_envlog._formats.ros.messages._decoder import Data
from beam_envlog._formats.ros.messages._types import STRING, Budget, Codec, Type
from beam_envlog.errors import _MalformedError

# The keys are protobuf's numbers for types.
_PLAIN = {1: "float64", 2: "float32", 8: "bool", 9: STRING}
_PLAIN |= dict.fromkeys((3, 16, 18), "int64") | dict.fromkeys((4, 6), "uint64")
_PLAIN |= dict.fromkeys((5, 14, 15, 17), "int32") | dict.fromkeys((7, 13), "uint32")
_BYTES = 12


def _module(name: str) -> Any:
    return importlib.import_module(f"google.protobuf.{name}")


class _Fields:
    """A message that is indexed by name. Only what is asked for becomes Python's objects."""

    __slots__ = ("_message", "_type")

    def __init__(self, message: Any, own: Type) -> None:
        self._message, self._type = message, own

    def __getitem__(self, name: str) -> Any:
        value, own = getattr(self._message, name), self._type.fields[name]
        if isinstance(value, bytes):
            return np.frombuffer(value, np.uint8)
        if own.item:
            return [_Fields(item, own.item) for item in value] if own.item.fields else list(value)
        if own.fields:
            return _Fields(value, own)
        is_optional = self._message.DESCRIPTOR.fields_by_name[name].containing_oneof
        return None if is_optional and not self._message.HasField(name) else value


class Protobuf(Codec):
    def __init__(self, name: str, definition: bytes) -> None:
        self._error = _module("message").DecodeError
        try:
            files = _module("descriptor_pb2").FileDescriptorSet.FromString(definition).file
            descriptor = _pool(files).FindMessageTypeByName(name)
        except (self._error, TypeError, KeyError) as error:
            raise _MalformedError(f"its descriptors cannot be loaded: {error}") from None
        self._parse = _module("message_factory").GetMessageClass(descriptor).FromString
        super().__init__(_structure(descriptor, (), Budget()))

    def read(self, data: Data) -> Any:
        try:
            return _Fields(self._parse(bytes(data)), self.root)
        except self._error:
            raise _MalformedError("it is not the protobuf that its definition describes") from None


def _pool(files: Any) -> Any:
    """A file is added after those that it imports, in whatever order they were stored."""
    pool, waiting = _module("descriptor_pool").DescriptorPool(), {file.name: file for file in files}
    while ready := [name for name, file in waiting.items() if not any(other in waiting for other in file.dependency)]:
        for name in ready:
            pool.AddSerializedFile(waiting.pop(name).SerializeToString())
    return pool


def _structure(descriptor: Any, above: tuple[str, ...], budget: Budget) -> Type:
    if descriptor.full_name in above:  # A type that holds itself has no end.
        return Type()
    fields = {}
    for field in descriptor.fields:
        budget.spend(len(above))
        if field.message_type and field.message_type.GetOptions().map_entry:
            fields[field.name] = Type()
            continue
        if field.message_type:
            own = _structure(field.message_type, (*above, descriptor.full_name), budget)
        else:
            own = Type(item=Type(plain="uint8")) if field.type == _BYTES else Type(plain=_PLAIN[field.type])
        is_repeated = field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED
        fields[field.name] = Type(item=own) if is_repeated else own
    return Type(descriptor.name, fields=fields)
