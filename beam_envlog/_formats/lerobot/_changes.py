"""Tells what still holds of a manifest and of the tables beside it, once the dataset's own files have changed."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from beam_envlog._formats import _edits
from beam_envlog._formats._manifest import MANIFEST
from beam_envlog._formats._shared import _sidecar
from beam_envlog._formats._shared._changes import changed_files
from beam_envlog._formats.lerobot._placing_rows import Placed
from beam_envlog._system import _files
from beam_envlog._system.stores._store import Entry
from beam_envlog.errors import DamageError

_TELLING = re.compile(r"data/.*|meta/(info\.json|episodes/.*|(?!episodes_stats)[^/]*\.(jsonl|parquet))")
_MOST_SEARCHED_BYTES = 8 << 10
FAILS_CHECKSUM = f"it fails its checksum. Restore it, or if it was changed on purpose, delete {MANIFEST}"


class Changes(NamedTuple):
    is_edited: bool = False  # Our ids, endings and metadata may be those of other rows or tasks.
    other_videos: frozenset[str] = frozenset()  # What is stated of their colours is of other frames.
    damaged_videos: frozenset[str] = frozenset()


def find(folder: str, manifest: Mapping[str, Any], placed: Sequence[Placed], files: Mapping[str, Entry]) -> Changes:
    telling = [file for file in manifest["files"] if _TELLING.fullmatch(file["path"]) and not file.get("carried")]
    videos = [file for file in manifest["files"] if file.get("table") == "videos"]
    sizes = {file["path"]: file["size"] for file in videos}
    tables = [path for path in changed_files(folder, telling, files) if path in files]
    edited = {path for path in tables if _edits.is_edit(folder, path)}
    # Any other damage is reported where it is read, and loses none of our ids.
    for file in telling:
        if (path := file["path"]) in tables and path.startswith("meta/") and files[path].size == file["size"]:
            location = _files.join(folder, path)
            if path not in edited or (file["size"] <= _MOST_SEARCHED_BYTES and _is_a_bit_off(location, file["sha256"])):
                raise DamageError(f"{_files.shown(location)}: {FAILS_CHECKSUM}.")
    counted = sum(file["episodes"] for file in manifest["files"] if file.get("table") == _sidecar.TABLE)
    is_edited = bool(edited) or [episode.number for episode in placed] != list(range(counted))
    changed = frozenset(path for path in changed_files(folder, videos, files) if path in files)
    # A video has no checksum of its own. Encoding it anew changes its size, and a flipped bit does not.
    damaged = frozenset(path for path in changed if files[path].size == sizes[path] and not is_edited)
    return Changes(is_edited, changed, damaged)


def _is_a_bit_off(location: str, sha256: str) -> bool:
    """A flipped bit can leave a text or a number valid, so that it looks like an edit."""
    content, start = _files.read(location), hashlib.sha256()
    for place, byte in enumerate(content):
        for bit in range(8):
            (tried := start.copy()).update(bytes([byte ^ 1 << bit]) + content[place + 1 :])
            if tried.hexdigest() == sha256:
                return True
        start.update(bytes([byte]))
    return False
