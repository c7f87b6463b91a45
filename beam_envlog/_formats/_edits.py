"""Finds the files of a dataset of ours that have changed since it was written, and tells an edit from damage."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from beam_envlog._formats._manifest import MANIFEST
from beam_envlog._system import _files
from beam_envlog._system.stores._store import FileInfo, is_access_error

README = "README.md"
# GR00T writes its own statistics before it trains, and LeRobot its own card and scores.
_WRITTEN_BY_OTHERS_TOO = re.compile(r"README\.md|meta/(relative_)?stats\.json|scores/[^/]+\.parquet")
_LEAST_SHARED_BYTES = 4 << 20  # Less than this is hashed before threads have started.
_MOST_HASHED_BYTES = 512 << 20
_ALWAYS_HASHED_BYTES = 16 << 20


def changed_files(
    folder: str, listed: Iterable[Mapping[str, Any]], present: Mapping[str, FileInfo], is_quick: bool = False
) -> list[str]:
    """The manifest is written last, so a file of the right size that is no newer has not changed.

    Copying can make every file newer. Readers are `is_quick`, and go by sizes where hashing those would take long.
    """
    files, written = list(listed), present[MANIFEST].modified if MANIFEST in present else 0
    newer = sum(file["size"] for file in files if file["path"] in present and present[file["path"]].modified > written)
    if is_quick and newer > (0 if _files.store_of(folder).requests_are_slow else _MOST_HASHED_BYTES):
        written = math.inf

    def has_changed(file: Mapping[str, Any]) -> bool:
        if (entry := present.get(file["path"])) is None or entry.size != file["size"]:
            return True
        is_doubted = entry.modified > written or "table" not in file
        return is_doubted and _files.sha256(_files.join(folder, file["path"]), entry.size) != file["sha256"]

    is_small = sum(file["size"] for file in files) < _LEAST_SHARED_BYTES
    threads = 1 if is_small and not _files.store_of(folder).requests_are_slow else 16
    return [file["path"] for file, changed in zip(files, _files.in_parallel(has_changed, files, threads)) if changed]


def is_edit(folder: str, path: str) -> bool:
    """Whether a changed file is still sound by the checks of its own kind."""
    location = _files.join(folder, path)
    try:
        if path.endswith(".parquet"):
            _read_table(location)
        elif path.endswith((".json", ".jsonl", ".md", ".txt")):
            text = _files.read(location).decode("utf-8-sig")
            for value in {"json": [text], "jsonl": text.split("\n")}.get(path.rpartition(".")[2], ()):
                json.loads(value if value.strip() or path.endswith(".json") else "0")
        else:
            return False
    except (OSError, ValueError, RecursionError) as error:
        if is_access_error(error) and not isinstance(error, FileNotFoundError):
            raise
        return False
    return True


def is_rewritten(folder: str, file: Mapping[str, Any], present: Mapping[str, FileInfo]) -> bool:
    """Whether another tool has put its own file in place of this listed one. A flipped bit keeps the size."""
    path = file["path"]
    if not _WRITTEN_BY_OTHERS_TOO.fullmatch(path) or path not in present:
        return False
    return present[path].size not in (0, file["size"]) and is_edit(folder, path)


def obstacles_to_updating(
    folder: str, listed: Iterable[Mapping[str, Any]], present: Mapping[str, FileInfo]
) -> list[str]:
    """The changed files whose edit an update would undo, or on whose damage it would build."""

    def is_needed(file: Mapping[str, Any]) -> bool:
        if file.get("carried") or file["path"] == README:  # These are kept as they are.
            return False
        is_deleted = file["path"] not in present and _WRITTEN_BY_OTHERS_TOO.fullmatch(file["path"])
        return not is_deleted and not is_rewritten(folder, file, present)

    return changed_files(folder, filter(is_needed, listed), present)


def _read_table(location: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with _files.open_for_reading(location) as source:
            file = pq.ParquetFile(source, page_checksum_verification=True)
            for number in range(file.num_row_groups):
                file.read_row_group(number, use_threads=False)
    except pa.ArrowException as error:
        raise ValueError from error


def diagnosis(folder: str, path: str, present: Mapping[str, FileInfo]) -> str:
    if path not in present:
        return "it is missing"
    if is_edit(folder, path):
        return "it was edited after it was written"
    can_tell = path.endswith((".parquet", ".json", ".jsonl")) or ".tfrecord" in path
    return "it is damaged" if can_tell else "it was edited or damaged, which a file of its kind cannot show"


def changed_or_damaged(folder: str, listed: Iterable[Mapping[str, Any]], present: Mapping[str, FileInfo]) -> list[str]:
    """Damage leaves a file's time as it was, so the smallest files on a disk are hashed whatever their times."""
    files = sorted(listed, key=lambda file: file["size"])
    budget = 0 if _files.store_of(folder).requests_are_slow else _ALWAYS_HASHED_BYTES
    small = sum(total <= budget for total in itertools.accumulate(file["size"] for file in files))

    def has_changed(file: Mapping[str, Any]) -> bool:
        if (entry := present.get(file["path"])) is None or entry.size != file["size"]:
            return True
        return bool(_files.sha256(_files.join(folder, file["path"]), entry.size) != file["sha256"])

    changed = [file["path"] for file in files[:small] if has_changed(file)]
    return changed + changed_files(folder, files[small:], present, is_quick=True)
