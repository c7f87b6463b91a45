"""Locations that are URIs. The query of one holds the options of its store."""

import fnmatch
import glob
import re
from urllib.parse import quote, unquote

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
        base = self.with_path(pattern, "/".join(parts[:fixed]))
        paths = (f"{folder}/{name}".lstrip("/") for folder, files in self.walk(base) for name in files)
        matches = {_match(path.split("/"), parts[fixed:]) for path in paths}
        found = sorted(match for match in matches if match is not None)
        return [self.with_path(pattern, "/".join([*parts[:fixed], *match])) for match in found]


def _match(names: list[str], patterns: list[str]) -> tuple[str, ...] | None:
    """The leading names that the patterns match."""
    if not patterns:
        return ()
    if patterns[0] == "**" and (rest := _match(names, patterns[1:])) is not None:
        return rest
    if not names or not names[0] or not fnmatch.fnmatchcase(names[0], patterns[0]):
        return None
    rest = _match(names[1:], patterns if patterns[0] == "**" else patterns[1:])
    return None if rest is None else (names[0], *rest)
