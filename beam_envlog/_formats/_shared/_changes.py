"""Holds a dataset of ours against the hashes in its manifest when it is opened, as far as that is quick."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from beam_envlog._formats import _edits
from beam_envlog._system import _files
from beam_envlog._system.stores._store import Entry

_ALWAYS_HASHED_BYTES = 16 << 20


def changed_files(folder: str, listed: Iterable[Mapping[str, Any]], present: Mapping[str, Entry]) -> list[str]:
    """Damage leaves a file's time as it was, so the smallest files on a disk are hashed whatever their times."""
    files = sorted(listed, key=lambda file: file["size"])
    budget = 0 if _files.store_of(folder).requests_are_slow else _ALWAYS_HASHED_BYTES
    small = sum(total <= budget for total in itertools.accumulate(file["size"] for file in files))

    def has_changed(file: Mapping[str, Any]) -> bool:
        if (entry := present.get(file["path"])) is None or entry.size != file["size"]:
            return True
        return bool(_files.sha256(_files.join(folder, file["path"]), entry.size) != file["sha256"])

    changed = [file["path"] for file in files[:small] if has_changed(file)]
    return changed + _edits.changed_files(folder, files[small:], present, is_quick=True)
