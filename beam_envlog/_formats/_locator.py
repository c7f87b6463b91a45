"""How single rows of a large field, such as a camera, are read without the rest of their episode."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
_MOST_OPEN_FILES = 32


class OpenFiles:
    """The files that locators keep open. One that is dropped closes when its last user is done with it."""

    def __init__(self) -> None:
        self._files: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, open_file: Callable[[], T]) -> T:
        with self._lock:
            file: T = self._files.pop(key) if key in self._files else open_file()
            self._files[key] = file  # The dict is in the order of the last use.
            if len(self._files) > _MOST_OPEN_FILES:
                del self._files[next(iter(self._files))]
            return file


class Locator:
    """Where one field of one episode lies. It is small, can be pickled, and holds nothing open."""

    # If a row costs far more than its own decoding even so, this says why, as in "its frames are ...".
    slowness = ""

    def fetch(self, rows: Sequence[int], files: OpenFiles) -> Sequence[Any]:
        """The values in these rows, which are in order and distinct. Pictures are still encoded.

        It checks what a whole episode's reader would, and raises DamageError with the file's name.
        """
        raise NotImplementedError
