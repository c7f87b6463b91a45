"""A scratch file for what could be made again. It takes only room that is spare, and gives that back when it is not."""

import contextlib
import os
import tempfile
import time
import warnings
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

from beam_envlog._system import _machine
from beam_envlog._system._scratch import ScratchFile
from beam_envlog.errors import DataWarning

DIGEST_BYTES = 8  # A record's place has room for these too, so that they count.
_UNTOUCHED = (b"", bytes(DIGEST_BYTES))
_WANTED = b"\xff" * DIGEST_BYTES  # This stands for the digest of a record that has only been asked for.
_ABSENT = (*_UNTOUCHED, _WANTED)
_OPEN, _CLOSED = b"o", b"c"  # The file's first byte tells all processes whether a write has failed.
_LEAST_LEFT = 1 << 30
_NEVER_SCARCE = 8 << 30
_BYTES_BETWEEN_LOOKS, _SECONDS_BETWEEN_LOOKS = 16 << 20, 1.0


class SpareFile:
    """Each record has a fixed place, and always the same content. So threads and processes need no lock.

    A record counts only if its digest fits. One that is half written, given back or lost by the disk is just absent.
    The digests lie close together in a file of their own, since reading a hole makes the system clear a page.
    """

    def __init__(self, stated_bytes: int | None, least_record_bytes: int) -> None:
        self._stated_bytes, self._least_record_bytes = stated_bytes, least_record_bytes
        self._file, self._digests = ScratchFile(), ScratchFile()
        self._file.write(0, _OPEN)
        self._is_in_memory = self._file.is_in_memory
        room = self._room()
        wanted = self._default_bytes(room) if stated_bytes is None else int(stated_bytes)
        # All who share the disk stop at such a mark, so together they take no more than one of them may.
        self._left = max(_LEAST_LEFT, min(room // 2, room - wanted))
        self.capacity = max(0, min(wanted, room - self._left) - len(_OPEN))
        self._has_room, self._next_look, self._written = False, 0.0, 0

    def _default_bytes(self, room: int) -> int:
        """No more than the system can hold in memory, since a slow disk would take longer than making it again."""
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        total = room // 4 if self._is_in_memory else min(room, _machine.memory_left()) // 2
        return total // max(int(ranks) if ranks.isdecimal() else 1, 1)

    def _room(self) -> int:
        return min(self._file.free_bytes, _machine.memory_left()) if self._is_in_memory else self._file.free_bytes

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": self._file.address, "_digests": self._digests.address, "_next_look": 0.0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (file := ScratchFile.at(state["_file"])) and (digests := ScratchFile.at(state["_digests"])):
            vars(self).update(state, _file=file, _digests=digests)
        else:
            SpareFile.__init__(self, state["_stated_bytes"], state["_least_record_bytes"])

    def has_room(self) -> bool:
        self._watch()
        return self._has_room

    def _watch(self) -> None:
        if (now := time.monotonic()) < self._next_look and self._written < _BYTES_BETWEEN_LOOKS:
            return
        self._next_look, self._written = now + _SECONDS_BETWEEN_LOOKS, 0
        room, is_open = self._room(), self._file.read(0, 1) == _OPEN
        self._has_room = is_open and room > self._left
        if room < min(self._left // 2, _NEVER_SCARCE) and self._file.size > len(_OPEN):
            self._give_back()
            _warn("it is nearly full")

    def _give_back(self) -> None:
        self._digests.cut_to(0)
        self._file.cut_to(len(_OPEN))

    def _digest_start(self, place: int) -> int:
        return place // self._least_record_bytes * DIGEST_BYTES

    def has(self, place: int) -> bool:
        """A quick guess, which `read` may prove wrong."""
        return self._digests.read(self._digest_start(place), DIGEST_BYTES) not in _ABSENT

    def read(self, place: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> npt.NDArray[Any] | None:
        self._watch()
        with contextlib.suppress(OSError):
            if (digest := self._digests.read(self._digest_start(place), DIGEST_BYTES)) not in _ABSENT:
                values = np.empty(shape, dtype)
                is_whole = self._file.read_into(len(_OPEN) + place, values) == values.nbytes
                if is_whole and digest == xxhash.xxh3_64_digest(values.data, place):
                    return values
        return None

    def is_wanted_again(self, place: int) -> bool:
        """Whether any process has asked this before, for this record."""
        if self._digests.read(self._digest_start(place), DIGEST_BYTES) not in _UNTOUCHED:
            return True
        self._write(self._digests, self._digest_start(place), _WANTED)
        return False

    def write(self, place: int, values: npt.NDArray[Any]) -> None:
        """Without room it does nothing."""
        content = np.ascontiguousarray(values).data
        self._written += content.nbytes
        self._write(self._file, len(_OPEN) + place, content)
        self._write(self._digests, self._digest_start(place), xxhash.xxh3_64_digest(content, place))

    def _write(self, file: ScratchFile, start: int, content: Any) -> None:
        if not self.has_room():
            return
        try:
            file.write(start, content)
        except OSError as error:  # A quota does not show in the free room, so it would be met again and again.
            self._has_room = False
            with contextlib.suppress(OSError):
                self._give_back()
                self._file.write(0, _CLOSED)
            _warn(os.strerror(error.errno or 0).lower())


def _warn(cause: str) -> None:
    warnings.warn(
        f"{tempfile.gettempdir()}: {cause}, so the decoded frames there were dropped. Samples stay the same, and are "
        "slower. Set TMPDIR to a folder with more room, or give a smaller `scratch_bytes=`.",
        DataWarning,
        stacklevel=2,
    )
