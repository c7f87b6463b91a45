"""Tells one build of this package from another, as two commits can share a version number."""

import functools
import hashlib
import sys
from pathlib import Path

from beam_envlog._version import __version__

_CODE = (".py", ".pyx", ".pxd")
_WRITING_FOLDERS = ("_formats", "_model", "_passes", "_read", "_video", "_write", "operations")


@functools.cache
def code_digest() -> str:
    """Of the code that decides what a job writes."""
    package = Path(__file__).parents[1]
    paths = sorted(path for name in _WRITING_FOLDERS for path in (package / name).rglob("*") if path.suffix in _CODE)
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def description() -> str:
    """It must be the same wherever parts of one job run."""
    return (
        f"beam_envlog {__version__} (build {code_digest()[:8]}) on Python {sys.version_info[0]}.{sys.version_info[1]}"
    )
