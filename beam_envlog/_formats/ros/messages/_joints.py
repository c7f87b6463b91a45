"""Values that go by the names of joints, since a message may have any of them in any order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from beam_envlog._formats.ros.messages import _binary, _paths, _reading
from beam_envlog._formats.ros.messages._decoder import JOINTS, Data
from beam_envlog._formats.ros.messages._paths import Place
from beam_envlog._formats.ros.messages._types import STRING, Codec
from beam_envlog._model import _columns
from beam_envlog._model._columns import Array
from beam_envlog.errors import _MalformedError

_QUANTITIES = {"position", "velocity", "acceleration", "effort"}
_QUANTITIES |= {"positions", "velocities", "accelerations", "displacements"}


def with_position(place: Place) -> Place:
    """A whole `JointState` stands for its positions. So does Foxglove's list of joints."""
    inner = place.at(slice(None)) if place.type.item else place
    return inner.at("position") if "position" in inner.type.fields and names_of(inner.at("position")) else place


def names_of(place: Place) -> Place | None:
    """Where the names are, if these are values of joints."""
    if place.name not in _QUANTITIES:
        return None
    holders = [place.first(count) for count in reversed(range(len(place.steps)))]
    if place.type.is_number:
        is_one_list = place.steps[-2:-1] == (slice(None),) and not holders[1].is_many
        return holders[0].at("name") if is_one_list and place.holder.part("name").plain == STRING else None
    if not place.type.item or not place.type.item.is_number:
        return None
    if place.holder.has_texts("name"):
        return holders[0].at("name")
    return next((own.at("joint_names") for own in holders if own.type.has_texts("joint_names")), None)


class Joints(_reading.PartDecoder):
    kind = JOINTS

    def __init__(self, topic: str, codec: Codec, place: Place, names: Place) -> None:
        super().__init__(topic, codec, place)
        self._name_steps, self._dtype = names.steps, (place.type.item or place.type).plain
        self._lies_flat = isinstance(codec, _binary.Binary) and bool(place.type.item) and "float" in self._dtype
        self._layout_of = codec.by_layout(self._layout)

    def _layout(self, message: Any, data: Data) -> tuple[tuple[str, ...], Any]:
        names, values = self._named(message)
        return names, _binary.extent(values, data) if self._lies_flat else None

    def _named(self, message: Any) -> tuple[tuple[str, ...], Any]:
        values = _paths.value_at(message, self._place.steps)
        if not len(values):
            return (), values
        # Joints without any names can only go by their order.
        names = _paths.value_at(message, self._name_steps) or [f"joint_{index}" for index in range(len(values))]
        if len(names) != len(values):
            raise _MalformedError(f"it has {len(names)} names for {len(values)} values of {self._place}")
        if len(set(names)) < len(names):
            raise _MalformedError("it names a joint twice")
        if isinstance(values, list) and None in values:
            names = [name for name, value in zip(names, values) if value is not None]
            values = [value for value in values if value is not None]
        return tuple(map(_reading.text, names)), values

    def _read(self, data: Data) -> tuple[tuple[str, ...], Array]:
        if self._lies_flat:
            names, (dtype, count, offset) = self._layout_of(data)
            return names, np.frombuffer(data, dtype, count, offset).astype(self._dtype)
        names, values = self._named(self._codec.read(data))
        if (found := _reading.numbers(values, self._dtype)).ndim != 1:
            raise _MalformedError("its arrays are not those of its definition")
        return names, found

    def names(self, data: Data) -> tuple[str, ...]:
        try:
            return self._layout_of(data)[0]
        except _reading.FLAWS as error:
            raise self._damage(error) from None

    def _column(self, messages: Sequence[Data]) -> Array:
        rows = [self._read(data)[1] for data in messages]
        return np.stack(rows) if len(set(map(len, rows))) == 1 else _columns.object_array(rows)

    def joints(self, messages: Sequence[Data], names: Sequence[str]) -> Array:
        column = np.empty((len(messages), len(names)), self._dtype)
        orders: dict[tuple[str, ...], Array] = {}
        try:
            for row, data in enumerate(messages):
                own, values = self._read(data)
                if own not in orders:
                    places = {name: place for place, name in enumerate(own)}
                    orders[own] = np.array([places[name] for name in names], np.intp)
                column[row] = values[orders[own]]
        except _reading.FLAWS as error:
            raise self._damage(error) from None
        return column
