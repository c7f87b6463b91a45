"""What is known of the files of one commit on the Hub. Only the folders that are asked about are listed."""

import functools
import hashlib
import threading
from collections.abc import Iterable

from beam_envlog._system.stores import _hub_cache, _hub_client
from beam_envlog._system.stores._hub_client import File, Place
from beam_envlog._system.stores._store import FileInfo


def info_of(file: File) -> FileInfo:
    """The Hub gives no times, so a number that is drawn from the content stands for one."""
    return FileInfo(file.size, float(int(hashlib.sha256(file.digest.encode()).hexdigest()[:12], 16)))


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


class Listing:
    def __init__(self, repository: str, commit: str) -> None:
        self._root, self._lock = Place(repository, commit, ""), threading.RLock()
        self._files: dict[str, File] = {}
        self._folders: dict[str, dict[str, FileInfo]] = {"": {}}  # It also has those that hold only folders.
        self._whole: set[str] = set()  # These paths are listed at every depth.
        self._shallow: set[str] = set()

    def _is_whole(self, path: str) -> bool:
        return path in self._whole or (bool(path) and self._is_whole(_parent(path)))

    def knows(self, path: str) -> bool:
        """Whether `file` needs no request."""
        return path in self._files or path in self._folders or self._is_whole(path) or _parent(path) in self._shallow

    def _add(self, items: Iterable[tuple[str, File | None]]) -> None:
        for path, file in items:
            folder = _parent(path) if file else path
            if file:
                self._files[path] = file
                self._folders.setdefault(folder, {})[path.rpartition("/")[2]] = info_of(file)
            while folder:
                self._folders.setdefault(folder, {})
                folder = _parent(folder)

    def _list_whole(self, path: str) -> None:
        with self._lock:
            if not self._is_whole(path):
                place = self._root._replace(path=path)
                self._add(_hub_cache.listed(place) if _hub_client.is_offline() else _hub_client.listed(place, True))
                if path in self._folders or _hub_client.is_offline():
                    self._whole.add(path)

    def _look_for(self, path: str, is_likely_a_folder: bool) -> None:
        with self._lock:
            if not self.knows(path) and (is_likely_a_folder or _hub_client.is_offline()):
                self._list_whole(path)
            if not self.knows(path):  # Only its folder's listing tells of a file.
                self._add(_hub_client.listed(self._root._replace(path=_parent(path)), False))
                self._shallow.add(_parent(path))

    def file(self, path: str) -> File | None:
        self._look_for(path, is_likely_a_folder=False)
        return self._files.get(path)

    def kind(self, path: str) -> str | None:
        self._look_for(path, is_likely_a_folder=True)
        return "file" if path in self._files else "folder" if path in self._folders else None

    def folders_in(self, path: str) -> dict[str, dict[str, FileInfo]]:
        """Those that hold files, by their paths from this one."""
        with self._lock:
            if self.kind(path) == "folder":
                self._list_whole(path)
            inside = (item for item in self._folders.items() if not path or f"{item[0]}/".startswith(f"{path}/"))
            return {folder[len(path) :].lstrip("/"): dict(files) for folder, files in inside if files}


_listings = functools.lru_cache(maxsize=256)(Listing)
_lock = threading.Lock()


def of(place: Place) -> Listing:
    with _lock:
        return _listings(place.repository, place.commit)
