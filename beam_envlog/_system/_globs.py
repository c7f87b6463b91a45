"""What a glob matches. The rule is the same on every store, and for the steps that a recipe gives to some sources."""

import fnmatch
import functools
import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Folder = Mapping[str, Any]  # By name, it has each folder in it as a `Folder`, and each file as None.


def matches(pattern: Sequence[str], folder: Folder) -> Iterator[tuple[str, ...]]:
    """The paths within the folder that a pattern matches. Both are given as the names between their slashes.

    As in a shell, a wildcard does not match a leading dot, and `**` stands for any number of folders. At the end it
    matches a folder and all that is in it.
    """
    if not pattern:
        yield ()
        return
    wanted, rest = pattern[0], pattern[1:]
    is_deep = wanted == "**"
    if is_deep:
        yield from matches(rest, folder)
    for name in _names(wanted, folder):
        if (is_deep or rest) and (inner := folder[name]) is not None:
            yield from ((name, *path) for path in matches(pattern if is_deep else rest, inner))
        elif not rest:
            yield (name,)


def _names(wanted: str, folder: Folder) -> list[str]:
    if not glob.has_magic(wanted):
        return [wanted] if wanted in folder else []
    shown = (name for name in folder if wanted.startswith(".") or not name.startswith("."))
    return [name for name in shown if name == wanted or fnmatch.fnmatchcase(name, wanted)]


@functools.lru_cache(maxsize=1 << 16)
def covers(pattern: str, path: str) -> bool:
    """Whether the pattern matches the path, or a folder above it. Both are as `_files.shown` gives them.

    covers("/data/week*", "/data/week3/arm")  # True
    """
    wanted, names = (text.replace(os.sep, "/").rstrip("/").split("/") for text in (pattern, path))
    folder: Folder = {}
    for name in reversed(names):
        folder = {name: folder}
    return next(matches(wanted, folder), None) is not None
