"""Whether a path or glob, as it is given for a source, leads to a certain log or dataset."""

import fnmatch
import functools
import os


@functools.lru_cache(maxsize=1 << 16)
def covers(pattern: str, source: str) -> bool:
    """Both are as `_files.shown` gives them. The pattern may name a folder above the source, or a part of it.

    covers("/data/week*", "/data/week3/arm")  # True
    """
    return _matches(*(text.replace(os.sep, "/").rstrip("/").split("/") for text in (pattern, source)))


def _matches(pattern: list[str], path: list[str]) -> bool:
    for depth, (wanted, name) in enumerate(zip(pattern, path)):
        if wanted == "**":
            below = pattern[depth + 1 :]
            return any(_matches(below, path[start:]) for start in range(depth, len(path)))
        if wanted != name and not fnmatch.fnmatchcase(name, wanted):
            return False
    return True
