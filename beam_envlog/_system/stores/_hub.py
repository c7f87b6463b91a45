"""Datasets on the Hugging Face Hub. A location's query has its revision, and once it is pinned its commit."""

import errno
import functools
import hashlib
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode

from beam_envlog._system.stores import _hub_client
from beam_envlog._system.stores._hub_client import File
from beam_envlog._system.stores._paging import PAGE_BYTES, PagedBytes
from beam_envlog._system.stores._store import FileInfo, MissingInStoreError
from beam_envlog._system.stores._uris import URI, UriStore
from beam_envlog.errors import UsageError

_TYPED = re.compile(r"(datasets/[^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(/.*)?", re.DOTALL)
_listing_lock = threading.Lock()


class _Place(NamedTuple):
    repository: str
    commit: str
    path: str


class _Listing(NamedTuple):
    files: dict[str, File]
    folders: dict[str, dict[str, FileInfo]]  # It has every folder, also those that hold only folders.


@functools.lru_cache(maxsize=256)
def _list(repository: str, commit: str) -> _Listing:
    files, folders = _hub_client.list_files(repository, commit), dict[str, dict[str, FileInfo]]()
    for path, file in files.items():
        folder, _, name = path.rpartition("/")
        # The Hub gives no times, so a number that is drawn from the content stands for one.
        drawn = float(int(hashlib.sha256(file.digest.encode()).hexdigest()[:12], 16))
        folders.setdefault(folder, {})[name] = FileInfo(file.size, drawn)
        while folder:
            folders.setdefault(folder := folder.rpartition("/")[0], {})
    return _Listing(files, folders)


def _listing(place: _Place) -> _Listing:
    with _listing_lock:
        return _list(place.repository, place.commit)


def _query_of(location: str) -> dict[str, str]:
    uri = URI.fullmatch(location)
    return dict(parse_qsl((uri["query"] or "")[1:])) if uri else {}


class Hub(UriStore):
    is_writable = False
    never_changes = requests_are_rationed = True
    allows_forking = True  # huggingface_hub makes its connections anew in a fork, which then has the listing.

    def normalised(self, uri: re.Match[str]) -> str:
        if uri["user"] or not (typed := _TYPED.fullmatch(re.sub("/+", "/", uri["path"]).strip("/"))):
            raise UsageError("A dataset on the Hub is hf://datasets/USER/NAME, with @REVISION and a path if needed.")
        known = {key: value for key, value in _query_of(uri[0]).items() if key in ("revision", "commit")}
        query = urlencode(({"revision": unquote(typed[2])} if typed[2] else {}) | known)
        return f"hf://{typed[1]}{typed[3] or ''}{'?' * bool(query)}{query}"

    def shown(self, location: str) -> str:
        parts = self.path_of(location).split("/")
        if (revision := _query_of(location).get("revision")) and len(parts) > 2:
            parts[2] += f"@{quote(revision, safe='')}"
        return f"hf://{'/'.join(parts)}"

    def pinned(self, location: str, commit: str | None = None) -> str:
        query, path = _query_of(location), self.path_of(location)
        commit = (
            commit
            or query.get("commit")
            or _hub_client.commit_of("/".join(path.split("/")[1:3]), query.get("revision"))
        )
        return f"hf://{path}?{urlencode(query | {'commit': commit})}"

    def commit_of(self, location: str) -> str | None:
        return _query_of(location).get("commit")

    def _place(self, location: str) -> _Place:
        parts, commit = self.path_of(location).split("/"), self.commit_of(location)
        return _Place("/".join(parts[1:3]), commit or self.commit_of(self.pinned(location)) or "", "/".join(parts[3:]))

    def _file(self, place: _Place, location: str) -> File:
        if (file := _listing(place).files.get(place.path)) is None:
            raise MissingInStoreError(errno.ENOENT, "No such file", self.shown(location))
        return file

    def known_digest(self, location: str) -> str | None:
        return self._file(self._place(location), location).digest[:24]

    def kind(self, location: str) -> str | None:
        listing = _listing(place := self._place(location))
        return "file" if place.path in listing.files else "folder" if place.path in listing.folders else None

    def entry(self, location: str) -> FileInfo:
        self._file(place := self._place(location), location)
        folder, _, name = place.path.rpartition("/")
        return _listing(place).folders[folder][name]

    def walk(self, root: str) -> Iterator[tuple[str, dict[str, FileInfo]]]:
        place = self._place(root)
        for folder, files in _listing(place).folders.items():
            if files and (not place.path or f"{folder}/".startswith(f"{place.path}/")):
                yield folder[len(place.path) :].lstrip("/"), dict(files)

    def read(self, location: str, start: int, stop: int | None) -> bytes:
        size = self._file(place := self._place(location), location).size
        stop = size if stop is None else min(stop, size)
        if start >= stop:
            return b""
        if path := _hub_client.cached(*place):
            with open(path, "rb") as file:
                file.seek(start)
                return file.read(stop - start)
        if size > PAGE_BYTES:
            return _hub_client.read(*place, start, stop)
        pages = PagedBytes(place, size, functools.partial(_hub_client.read, *place), self.read_ahead_bytes)
        return pages.page(0)[start:stop]  # A small file is fetched whole, once.

    def open_for_reading(self, location: str) -> Any:
        import pyarrow as pa

        size = self._file(place := self._place(location), location).size
        if path := _hub_client.cached(*place):
            return pa.OSFile(path)
        return pa.PythonFile(
            PagedBytes(place, size, functools.partial(self.read, location), self.read_ahead_bytes), "r"
        )
