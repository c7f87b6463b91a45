"""Whether a path or glob, as it is given for a source, leads to a certain file or folder."""

import fnmatch
import functools
import os


@functools.lru_cache(maxsize=1 << 16)
def covers(pattern: str, path: str) -> bool:
    """Whether the pattern matches the path, or a folder above it. Both are as `_files.shown` gives them.

    covers("/data/week*", "/data/week3/arm")  # True
    """
    return _matches(*(text.replace(os.sep, "/").rstrip("/").split("/") for text in (pattern, path)))


def _matches(pattern: list[str], path: list[str]) -> bool:
    for depth, wanted in enumerate(pattern):
        if wanted == "**":
            return any(_matches(pattern[depth + 1 :], path[start:]) for start in range(depth, len(path) + 1))
        if depth == len(path) or (wanted != path[depth] and not fnmatch.fnmatchcase(path[depth], wanted)):
            return False
    return True
