"""Locations that are URIs. The query of one holds the options of its store."""

import glob
import re
from typing import Any
from urllib.parse import quote, unquote

from beam_envlog._system import _globs
from beam_envlog._system.stores._store import Store
from beam_envlog.errors import UsageError

# A bucket's name has no colon, so one before the first slash starts a secret, which may hold anything.
URI = re.compile(
    r"(?P<scheme>[a-z][a-z0-9]+)://(?P<user>[^/@:]*:.*?@(?=[\w.-]+(?:[/?]|$))|[^/@]*@)?(?P<path>.*?)(?P<query>\?[a-z_]+=.*)?",
    re.DOTALL | re.IGNORECASE,
)


class UriStore(Store):
    """The part that stores on other machines have in common."""

    requests_are_slow = is_reached_from_anywhere = True
    opens_by_path = allows_forking = False
    read_ahead_bytes = 16 << 20
    separator = "/"

    def normalised(self, uri: re.Match[str]) -> str:
        scheme, path = uri["scheme"].lower(), re.sub("/+", "/", uri["path"]).strip("/")
        credentials = (quote(unquote(part), safe="") for part in (uri["user"] or "")[:-1].split(":", 1))
        user = ":".join(credentials) + "@" if uri["user"] else ""
        return f"{scheme}://{user}{path}{uri['query'] or ''}"

    def path_of(self, location: str) -> str:
        return uri["path"] if (uri := URI.fullmatch(location)) else location

    def with_path(self, location: str, path: str) -> str:
        uri = URI.fullmatch(location)
        return f"{uri['scheme']}://{uri['user'] or ''}{path}{uri['query'] or ''}" if uri else path

    def shown(self, location: str) -> str:
        return f"{location.partition('://')[0]}://{self.path_of(location)}"

    def child(self, folder: str, name: str) -> str:
        return self.with_path(folder, f"{self.path_of(folder)}/{name}")

    def glob(self, pattern: str) -> list[str]:
        parts = self.path_of(pattern).split("/")
        fixed = next(depth for depth, part in enumerate(parts) if glob.has_magic(part))
        if not fixed:
            raise UsageError(f"{self.shown(pattern)}: a bucket's name cannot be a pattern.")
        base, top = self.with_path(pattern, "/".join(parts[:fixed])), dict[str, Any]()
        for path, files in self.walk(base):
            folder = top
            for name in filter(None, path.split("/")):
                folder[name] = folder.get(name) or {}  # In a bucket, a file may have the same name as a folder.
                folder = folder[name]
            for name in filter(None, files):
                folder.setdefault(name, None)
        found = sorted(set(_globs.matches(parts[fixed:], top))) if top else []
        return [self.with_path(pattern, "/".join([*parts[:fixed], *match])) for match in found]
