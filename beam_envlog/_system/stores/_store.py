"""What every store offers. A location is an absolute path or a URI, and its store is the one that knows its form."""

import contextlib
import errno
import uuid
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from beam_envlog.errors import Error


class FileInfo(NamedTuple):
    size: int
    modified: float


class Revision(NamedTuple):
    commit: str
    name: str | None  # It is the branch or tag that the commit was taken from.
    note: str = ""  # The user has named none, and may have meant another.

    def __str__(self) -> str:
        return f"commit {self.commit[:12]}" if self.name in (None, self.commit) else f"{self.name} ({self.commit[:12]})"


class StoreError(OSError):
    """A store refused a request, or did not answer. That is never damage, so `skip_damaged` does not pass over it."""

    remedy = "Check the address and the network, and try again."


class MissingInStoreError(StoreError, FileNotFoundError):
    """The store has no such file."""


class DeniedByStoreError(StoreError, PermissionError):
    remedy = "Check the credentials, and what they allow on the bucket."


class Store:
    """A store holds no state but its connections, and no file stays open between calls.

    The attributes say how it is best used, so that no other code needs to know which store it has.
    """

    requests_are_slow: bool  # Many small reads are then worth joining, or making on threads.
    opens_by_path: bool  # Other libraries can then be given the location itself.
    allows_forking: bool  # A process that has used the store may then fork.
    is_reached_from_anywhere: bool  # Workers in a cloud can then use it.
    read_ahead_bytes: int
    separator: str
    is_writable = True
    never_changes = False  # A pinned location then always holds the same.
    requests_are_rationed = False  # A look at the data then leaves out what is declared anyway, such as video.

    def pinned(self, location: str, commit: str | None = None) -> str:
        """On a store with versions, the location at this commit, or at the one that it stands for now."""
        return location

    def revision_of(self, location: str) -> Revision | None:
        return None

    def known_digest(self, location: str) -> str | None:
        """Of all of a file's content, if the store tells one without a request."""
        return None

    def path_of(self, location: str) -> str:
        """The location without its scheme, credentials and options."""
        raise NotImplementedError

    def with_path(self, location: str, path: str) -> str:
        """The location of `path` on the same store, with the same credentials and options."""
        raise NotImplementedError

    def shown(self, location: str) -> str:
        """The location without credentials or options, for messages and for the output."""
        raise NotImplementedError

    def child(self, folder: str, name: str) -> str:
        raise NotImplementedError

    def resolved(self, location: str, folders: dict[str, str] | None) -> str:
        """One name for all the ways of reaching a place. `folders` keeps what is found out about those above it."""
        return self.shown(location)

    def kind(self, location: str) -> str | None:
        """Returns "file", "folder" or None."""
        raise NotImplementedError

    def is_stream(self, location: str) -> bool:
        """Whether it is a device, a pipe or a name such as /dev/stdout, which is written to and never replaced."""
        return False

    def entry(self, location: str) -> FileInfo:
        raise NotImplementedError

    def size(self, location: str) -> int:
        return self.entry(location).size

    def walk(self, root: str) -> Iterator[tuple[str, dict[str, FileInfo]]]:
        """Yields each folder that holds files, as a path from `root` with slashes."""
        raise NotImplementedError

    def glob(self, pattern: str) -> list[str]:
        """The files and folders that a pattern matches, in order."""
        raise NotImplementedError

    def similar(self, location: str) -> str | None:
        """What the user may have meant by a location that does not exist, if that is cheap to find."""
        return None

    def read(self, location: str, start: int, stop: int | None) -> bytes:
        """Gives less if the file ends before `stop`."""
        raise NotImplementedError

    def open_for_reading(self, location: str) -> Any:
        """A pyarrow file with ranged reads."""
        raise NotImplementedError

    def create(self, location: str) -> BinaryIO:
        raise NotImplementedError

    def write(self, location: str, content: bytes) -> None:
        with self.naming(location), self.create(location) as file:
            file.write(content)

    def writes_atomically(self, size: int) -> bool:
        """Whether `write` leaves a file of this size either as it was or whole, whenever it stops."""
        return False

    def replace(self, location: str, content: bytes) -> None:
        """As `write`, but a failure leaves the earlier file, and nothing beside it."""
        if self.writes_atomically(len(content)):
            self.write(location, content)
            return
        draft = self.with_path(location, f"{self.path_of(location)}.{uuid.uuid4().hex}.draft")
        try:
            self.write(draft, content)
            self.move(draft, location, len(content))
        except BaseException:
            with contextlib.suppress(OSError):
                self.delete(draft)
            raise

    def sync_file(self, file: BinaryIO) -> None:
        """Makes the content of a file that is about to be closed survive a power cut."""

    def sync_folder(self, folder: str) -> None:
        """Makes the names in a folder survive a power cut."""

    def move(self, source: str, target: str, size: int) -> None:
        raise NotImplementedError

    def copy(self, source: str, target: str, size: int) -> None:
        raise NotImplementedError

    def touch(self, location: str) -> None:
        """Sets a file's time to now, on a store where moving it would not."""

    def delete(self, location: str) -> None:
        raise NotImplementedError

    def delete_tree(self, location: str) -> None:
        raise NotImplementedError

    def delete_if_empty(self, folder: str) -> None:
        raise NotImplementedError

    def translated(self, error: Exception, name: str) -> OSError | None:
        """The error as one that names its file, or None if it is not about reaching a file."""
        if isinstance(error, OSError) and error.errno:
            return OSError(error.errno, error.strerror, error.filename or name)
        return None

    @contextlib.contextmanager
    def naming(self, location: str) -> Iterator[None]:
        """An error from a store or in writing, such as a full disk, does not say by itself which file it is about."""
        try:
            yield
        except (Error, StoreError):
            raise
        except Exception as error:
            if (translated := self.translated(error, self.shown(location))) is None:
                raise
            raise translated from None


def is_access_error(error: BaseException) -> bool:
    """Whether a file could not be reached, as opposed to parsed. Parsers raise OSError too, but without a number."""
    return isinstance(error, OSError) and error.errno in errno.errorcode
