"""What a reader may ask about the messages of one topic."""

import abc
from collections.abc import Sequence

from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Note

NUMBERS, TEXT, PICTURE, VIDEO, JOINTS = "numbers", "text", "picture", "video", "joints"
Data = bytes | memoryview


class Decoder(abc.ABC):
    """Makes one field of a topic's messages. Its DamageError names the topic, and the reader adds the file.

    It cannot be pickled, and is cheap to make again.

    Attributes:
        kind: Booleans are `NUMBERS` too.
        note: The names of dimensions, their groups and a picture's role. The names of joints come from `names`.
    """

    kind: str
    note: Note

    @abc.abstractmethod
    def stamp(self, data: Data) -> int | None:
        """The header's, in nanoseconds, read without the rest. It may be 0, and is None without a header."""

    @abc.abstractmethod
    def values(self, messages: Sequence[Data]) -> Array:
        """A column with a row for each message. It keeps no message's memory.

        Joints are in each message's own order. Video needs all messages in a row, from one that `is_key`.
        """

    def names(self, data: Data) -> tuple[str, ...]:
        """The joints for which this message has a value. Messages that are alike give the same tuple."""
        return ()

    def joints(self, messages: Sequence[Data], names: Sequence[str]) -> Array:
        """An array `[messages, names]`. Each message must have all these among its `names`."""
        raise NotImplementedError

    def is_key(self, data: Data) -> bool:
        """Whether it can be decoded without earlier messages. Only frames of video may need those."""
        return True
