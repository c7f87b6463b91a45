"""Datasets on the Hugging Face Hub. A location's query has its revision, and once it is pinned its commit."""

import errno
import functools
import glob
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from beam_envlog._system import _cache
from beam_envlog._system.stores import _hub_cache, _hub_client, _hub_listing
from beam_envlog._system.stores._hub_client import File, Place
from beam_envlog._system.stores._paging import PAGE_BYTES, PagedBytes
from beam_envlog._system.stores._store import FileInfo, MissingInStoreError, Revision
from beam_envlog._system.stores._uris import URI, UriStore
from beam_envlog.errors import UsageError

_TYPED = re.compile(r"(datasets/[^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(/.*)?", re.DOTALL)
_MAIN = "main"
_LEROBOT_TAGS = ("v3.0", "v2.1", "v2.0")
_KEYS = ("revision", "commit", "taken", "doubt")


def _pin(repository: str, revision: str | None, path: str) -> dict[str, str]:
    """Without a revision, it takes the one that LeRobot would read, or else main."""
    is_offline = _hub_client.is_offline()
    hub: Any = _hub_cache if is_offline else _hub_client
    if revision:
        return {"commit": hub.commit_of(repository, revision)}
    if not (names := hub.revisions(repository)) and is_offline:
        raise _hub_cache.lacks(_hub_client.name_of(repository))
    if tag := next((own for own in _LEROBOT_TAGS if own in names), None):
        tagged = Place(repository, hub.commit_of(repository, tag), path)
        if _holds_lerobot(tagged):  # Other datasets have such tags too, for versions of their own.
            is_behind = not is_offline and hub.commit_of(repository, _MAIN) != tagged.commit
            return {"commit": tagged.commit, "taken": tag} | ({"doubt": "behind"} if is_behind else {})
    main = Place(repository, hub.commit_of(repository, _MAIN), path)
    return {"commit": main.commit, "taken": _MAIN} | (
        {"doubt": "offline"} if is_offline and _holds_lerobot(main) else {}
    )


def _holds_lerobot(place: Place) -> bool:
    folders = _hub_listing.of(place).folders_in(place.path)
    return any(folder.rpartition("/")[2] == "meta" and "info.json" in files for folder, files in folders.items())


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
        known = {key: value for key, value in _query_of(uri[0]).items() if key in _KEYS}
        query = urlencode(({"revision": unquote(typed[2])} if typed[2] else {}) | known)
        return f"hf://{typed[1]}{typed[3] or ''}{'?' * bool(query)}{query}"

    def shown(self, location: str) -> str:
        parts = self.path_of(location).split("/")
        if (revision := _query_of(location).get("revision")) and len(parts) > 2:
            parts[2] += f"@{quote(revision, safe='')}"
        return f"hf://{'/'.join(parts)}"

    def pinned(self, location: str, commit: str | None = None) -> str:
        query, path = _query_of(location), self.path_of(location)
        if commit:
            query["commit"] = commit
        elif "commit" not in query:
            parts = path.split("/")
            fixed = itertools.takewhile(lambda part: not glob.has_magic(part), parts[3:])
            query |= _pin("/".join(parts[1:3]), query.get("revision"), "/".join(fixed))
        return f"hf://{path}?{urlencode(query)}"

    def revision_of(self, location: str) -> Revision | None:
        if "commit" not in (query := _query_of(location)):
            return None
        name = query.get("revision") or query.get("taken")
        at_main = self.shown(f"hf://{self.path_of(location)}?revision={_MAIN}")
        notes = {
            "behind": f"its tag {name} is read, as LeRobot does. For the newer files of main, name {at_main}.",
            "offline": f"only main is cached, and online a version tag would be read. To mean main, name {at_main}.",
        }
        return Revision(query["commit"], name, notes.get(query.get("doubt", ""), ""))

    def _place(self, location: str) -> Place:
        parts, commit = self.path_of(location).split("/"), _query_of(self.pinned(location))["commit"]
        return Place("/".join(parts[1:3]), commit, "/".join(parts[3:]))

    def _missing(self, location: str) -> OSError:
        return MissingInStoreError(errno.ENOENT, "No such file", self.shown(location))

    def _file(self, location: str) -> File:
        if (file := _hub_listing.of(place := self._place(location)).file(place.path)) is None:
            raise self._missing(location)
        return file

    def known_digest(self, location: str) -> str | None:
        return self._file(location).digest[:24]

    def kind(self, location: str) -> str | None:
        return _hub_listing.of(place := self._place(location)).kind(place.path)

    def entry(self, location: str) -> FileInfo:
        return _hub_listing.info_of(self._file(location))

    def walk(self, root: str) -> Iterator[tuple[str, dict[str, FileInfo]]]:
        yield from _hub_listing.of(place := self._place(root)).folders_in(place.path).items()

    def _listed_size(self, location: str) -> int | None:
        """A worker on another machine has no listing, and does without one."""
        place = self._place(location)
        return self._file(location).size if _hub_listing.of(place).knows(place.path) else None

    def _fetch(self, location: str, start: int, stop: int) -> tuple[bytes, int]:
        if _hub_client.is_offline():
            self._file(location)
            raise _hub_cache.lacks(self.shown(location))
        try:
            return _hub_client.read(self._place(location), start, stop)
        except MissingInStoreError:
            raise self._missing(location) from None

    def size(self, location: str) -> int:
        if (size := self._listed_size(location)) is not None:
            return size
        if path := _hub_cache.path_of(place := self._place(location), None):
            return os.path.getsize(path)
        if (size := _cache.indexes.get(place)) is None:  # The first page comes with the answer, and is kept.
            page, size = self._fetch(location, 0, PAGE_BYTES)
            _cache.indexes.put(place, size, 0)
            _cache.chunks.put((place, 0), page, len(page))
        return size

    def _paged(self, location: str, size: int) -> PagedBytes:
        fetch = functools.partial(self._fetch, location)
        return PagedBytes(self._place(location), size, lambda *span: fetch(*span)[0], self.read_ahead_bytes)

    def read(self, location: str, start: int, stop: int | None) -> bytes:
        size = self.size(location)
        stop = size if stop is None else min(stop, size)
        if start >= stop:
            return b""
        if path := _hub_cache.path_of(self._place(location), size):
            with open(path, "rb") as file:
                file.seek(start)
                return file.read(stop - start)
        if size > PAGE_BYTES:
            return self._fetch(location, start, stop)[0]
        return self._paged(location, size).page(0)[start:stop]  # A small file is fetched whole, once.

    def open_for_reading(self, location: str) -> Any:
        import pyarrow as pa

        if path := _hub_cache.path_of(self._place(location), size := self.size(location)):
            return pa.OSFile(path)
        return pa.PythonFile(self._paged(location, size), "r")
