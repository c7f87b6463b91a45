"""The local disk, and whatever is mounted on it."""

import contextlib
import difflib
import errno
import glob
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from beam_envlog._system import _globs
from beam_envlog._system.stores._store import FileInfo, Store

_MOST_LINKS = 40  # Linux follows no more.


class Disk(Store):
    requests_are_slow = is_reached_from_anywhere = False
    opens_by_path = allows_forking = True
    read_ahead_bytes = 1 << 20
    separator = os.sep

    def path_of(self, location: str) -> str:
        return location

    def with_path(self, location: str, path: str) -> str:
        return path

    def shown(self, location: str) -> str:
        return location

    def child(self, folder: str, name: str) -> str:
        return f"{folder.rstrip(os.sep)}{os.sep}{name}"

    def resolved(self, location: str, folders: dict[str, str] | None) -> str:
        if folders is None or os.name != "posix" or os.path.islink(location):
            return os.path.realpath(location)
        folder, name = os.path.split(location)
        if folder not in folders:
            folders[folder] = os.path.realpath(folder)
        return self.child(folders[folder], name) if name else folders[folder]

    def kind(self, location: str) -> str | None:
        return "folder" if os.path.isdir(location) else "file" if os.path.exists(location) else None

    def is_stream(self, location: str) -> bool:
        is_special = self.kind(location) == "file" and not os.path.isfile(location)
        return is_special or _descriptor_named_by(location) is not None

    def entry(self, location: str) -> FileInfo:
        status = os.stat(location)
        return FileInfo(status.st_size, status.st_mtime)

    def walk(self, root: str) -> Iterator[tuple[str, dict[str, FileInfo]]]:
        """Links are followed once."""
        pending, followed = [""], {os.path.realpath(root)}
        while pending:
            folder, files = pending.pop(), {}
            try:
                with os.scandir(self.child(root, folder)) as scan:
                    items = list(scan)
            except (FileNotFoundError, NotADirectoryError):
                continue
            for item in items:
                if not item.is_dir():
                    try:
                        status = item.stat()
                    except FileNotFoundError:  # It is a dangling link, or was just deleted.
                        continue
                    files[item.name] = FileInfo(status.st_size, status.st_mtime)
                elif item.name != "lost+found":
                    if item.is_symlink():
                        target = os.path.realpath(item.path)
                        if target in followed or Path(os.path.realpath(os.path.dirname(item.path))).is_relative_to(
                            target
                        ):
                            continue
                        followed.add(target)
                    pending.append(f"{folder}/{item.name}".lstrip("/"))
            if files:
                yield folder, files

    def glob(self, pattern: str) -> list[str]:
        parts = re.split(r"[/\\]" if os.name == "nt" else "/", pattern)
        fixed = next(depth for depth, part in enumerate(parts) if glob.has_magic(part))
        # A folder that exists is no pattern, although its name may have brackets.
        while fixed < len(parts) - 1 and os.path.isdir("/".join(parts[: fixed + 1])):
            fixed += 1
        base = "/".join([*parts[:fixed], ""])
        found = _globs.matches(parts[fixed:], _Folder(base)) if os.path.isdir(base) else ()
        return sorted({os.path.abspath(os.path.join(base, *match)) for match in found})

    def similar(self, location: str) -> str | None:
        folder, name = os.path.split(location)
        nearest = difflib.get_close_matches(name, os.listdir(folder), n=1) if os.path.isdir(folder) else []
        return os.path.join(folder, nearest[0]) if nearest else None

    def read(self, location: str, start: int, stop: int | None) -> bytes:
        if stop is not None and 0 <= stop - start <= self.read_ahead_bytes and hasattr(os, "pread"):
            descriptor = os.open(location, os.O_RDONLY)  # This way takes only three system calls.
            try:
                if len(content := os.pread(descriptor, stop - start, start)) == stop - start:
                    return content
            finally:
                os.close(descriptor)
        with open(location, "rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def open_for_reading(self, location: str) -> Any:
        import pyarrow as pa

        return pa.OSFile(os.fsencode(location))

    def create(self, location: str) -> BinaryIO:
        os.makedirs(os.path.dirname(location), exist_ok=True)
        return open(location, "wb")

    def replace(self, location: str, content: bytes) -> None:
        """A link stays a link, and a file keeps its permissions."""
        if self.is_stream(location):
            descriptor = _descriptor_named_by(location)
            with open(location if descriptor is None else os.dup(descriptor), "wb") as stream:
                stream.write(content)
            return
        target = os.path.realpath(location)
        draft = self.child(os.path.dirname(target), f".{uuid.uuid4().hex}.draft")
        try:
            with self.create(draft) as file:
                if os.path.exists(target):
                    _copy_permissions(target, draft)
                file.write(content)
                self.sync_file(file)
            os.replace(draft, target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, location) from None
        finally:
            with contextlib.suppress(OSError):
                os.remove(draft)
        self.sync_folder(os.path.dirname(target))

    def sync_file(self, file: BinaryIO) -> None:
        file.flush()
        os.fsync(file.fileno())

    def sync_folder(self, folder: str) -> None:
        if os.name != "posix":
            return
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot do it.
                    raise
            finally:
                os.close(descriptor)

    def move(self, source: str, target: str, size: int) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)

    def copy(self, source: str, target: str, size: int) -> None:
        try:
            os.link(source, target)
        except OSError:  # Not every file system has links.
            with open(source, "rb") as old, self.create(target) as new:
                shutil.copyfileobj(old, new, self.read_ahead_bytes)
                self.sync_file(new)

    def touch(self, location: str) -> None:
        with contextlib.suppress(PermissionError):  # In a shared folder, a colleague may own the file.
            os.utime(location)

    def delete(self, location: str) -> None:
        os.remove(location)

    def delete_tree(self, location: str) -> None:
        shutil.rmtree(location, ignore_errors=True)

    def delete_if_empty(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(folder)


class _Folder(Mapping[str, Any]):
    """A folder for `_globs`, which is listed only if a wildcard asks for its names."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._listed: dict[str, os.DirEntry[str]] = {}

    def __iter__(self) -> Iterator[str]:
        if not self._listed:
            with contextlib.suppress(OSError), os.scandir(self._path) as scan:  # A shell also passes over such.
                self._listed = {item.name: item for item in scan}
        return iter(self._listed)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> "_Folder | None":
        path, item = os.path.join(self._path, name), self._listed.get(name)
        if item is None and not os.path.lexists(path):
            raise KeyError(name)
        is_folder = item.is_dir() if item and not item.is_symlink() else os.path.isdir(path)
        return _Folder(path) if is_folder else None


def _descriptor_named_by(location: str) -> int | None:
    """That of a path such as /dev/stdout. The shell may have opened a file there, which must stay the same file."""
    for _ in range(_MOST_LINKS):
        folder, name = os.path.split(location)
        if name.isdecimal() and os.path.realpath(folder) == os.path.realpath("/dev/fd"):
            return int(name)
        if not os.path.islink(location):
            break
        location = os.path.join(folder, os.readlink(location))
    return None


def _copy_permissions(old: str, new: str) -> None:
    """A rename would also replace a file that is protected against writing, so that is refused here."""
    if not os.access(old, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    status = os.stat(old)
    for owners in ((-1, status.st_gid), (status.st_uid, -1)) if os.name == "posix" else ():
        with contextlib.suppress(OSError):  # Only root may give a file away, and only a member to a group.
            os.chown(new, *owners)
    shutil.copymode(old, new)
