"""Puts a new dataset in the place of an old one, so that a stop at any instant loses neither.

Until the intent is recorded, nothing of the old dataset is touched. From then on the new one is whole among the staged
files, and whoever comes next rolls the intent forward. Every action can be done twice.
"""

import contextlib
import uuid
from collections.abc import Container, Iterable
from typing import Any

from beam_envlog._formats import _upgrading
from beam_envlog._formats._manifest import (
    INTENT,
    MANIFEST,
    STAGING,
    is_inside,
    json_bytes,
    manifest_json,
    read_json,
)
from beam_envlog._system import _files
from beam_envlog.errors import DamageError, Error


def record(
    staging: str,
    manifest: dict[str, Any],
    moves: dict[str, str],
    deletes: Iterable[str],
    asides: dict[str, str],
    appends: bool,
) -> None:
    """`moves` has, for each path in the new dataset, the path in the output where that file is now.

    `asides` has, for each file that the new dataset makes untrue, the path where it is to be kept.
    """
    if read_intent(staging) is None:  # An attempt that came first may have begun to move its own files.
        moves = _without_chains(staging, moves, {file["path"]: file["size"] for file in manifest["files"]})
        _files.sync_folder(staging)
        _files.sync_folder(_files.parent(staging))
        intent = {
            "manifest": manifest,
            "moves": moves,
            "deletes": sorted(deletes),
            "asides": asides,
            "appends": appends,
        }
        _files.write_atomically(_files.join(staging, INTENT), json_bytes(intent), staging)


def _without_chains(staging: str, moves: dict[str, str], sizes: dict[str, int]) -> dict[str, str]:
    """A published file that moves, and whose path another takes, gets a twin among the staged files.

    Otherwise a second attempt could not tell which of the two lies at that path.
    """
    output, published = _files.parent(_files.parent(staging)), [p for p in moves if not moves[p].startswith(STAGING)]
    twins = {path: _files.join(staging, uuid.uuid4().hex) for path in published if moves[path] in moves}

    def prepare(path: str) -> None:
        # Uploaders and caches take a file that is older than their last visit to its path for the one they have seen.
        _files.touch(source := _files.join(output, moves[path]))
        if path in twins:
            _files.copy(source, twins[path], sizes[path])

    _files.in_parallel(prepare, published, _threads(output))
    return moves | {path: _files.relative(twin, output) for path, twin in twins.items()}


def read_intent(staging: str) -> dict[str, Any] | None:
    location = _files.join(staging, INTENT)
    try:
        stored = read_json(location)
    except FileNotFoundError:
        return None
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        intent = _upgrading.upgraded_intent(stored)
        if all(map(is_inside, paths_in(intent))):
            return intent
    raise DamageError(f"{_files.shown(location)}: entries are missing or wrong. Delete the output folder.")


def paths_in(intent: dict[str, Any]) -> list[str]:
    pairs = (*intent["moves"].items(), *intent["asides"].items())
    listed = (file["path"] for file in intent["manifest"]["files"])
    return [*(path for pair in pairs for path in pair), *intent["deletes"], *listed]


def published_job(output: str) -> str | None:
    with contextlib.suppress(DamageError, AttributeError, FileNotFoundError, IsADirectoryError):
        job: str | None = manifest_json(output).get("job")
        return job
    return None


def roll_forward(output: str, staging: str) -> None:
    intent = read_intent(staging)
    if intent is None or published_job(output) == intent["manifest"]["job"]:
        return
    sizes = {file["path"]: file["size"] for file in intent["manifest"]["files"]}
    present = _files.list_files(output)
    due = {path: source for path, source in intent["moves"].items() if source in present}
    for path, size in sizes.items():
        if (entry := present.get(due.get(path, path))) is None or entry.size != size:
            if published_job(output) == intent["manifest"]["job"]:  # Another attempt has just done it all.
                return
            raise Error(
                f"{_files.shown(_files.join(output, path))}: the staged file was lost or changed. Delete "
                f"{_files.shown(staging)}, and convert again with `overwrite=True`."
            )

    # Other readers go by the small files that describe a dataset. Those vanish first and come last.
    tables = {file["path"] for file in intent["manifest"]["files"] if "table" in file}
    _files.delete(_files.join(output, MANIFEST))
    _set_aside(output, intent["asides"], intent["moves"], due)
    delete_all(output, due.keys() - tables)
    _files.sync_folder(output)
    delete_all(output, intent["deletes"])

    def move(path: str) -> None:
        # Another attempt has moved it, or the check below will say that it is lost.
        with contextlib.suppress(FileNotFoundError):
            _files.move(_files.join(output, due[path]), _files.join(output, path), sizes[path])
        _files.size(_files.join(output, path))

    for paths in (due.keys() & tables, due.keys() - tables):
        _files.in_parallel(move, sorted(paths), _threads(output))
    for folder in _folders(due):
        _files.sync_folder(_files.join(output, folder))
    _files.sync_folder(output)
    _files.write_atomically(_files.join(output, MANIFEST), json_bytes(intent["manifest"]), staging)


def _set_aside(output: str, asides: dict[str, str], moves: Container[str], due: Container[str]) -> None:
    def move(path: str) -> None:
        old, new = _files.join(output, path), _files.join(output, asides[path])
        if path in moves and (path not in due or _files.kind(new)):  # What lies there now may be the new file.
            return
        with contextlib.suppress(FileNotFoundError):
            _files.move(old, new, _files.size(old))

    _files.in_parallel(move, sorted(asides), _threads(output))
    for folder in _folders(asides.values()):
        _files.sync_folder(_files.join(output, folder))
    for folder in _folders(asides):
        _files.sync_folder(_files.join(output, folder))
        _files.delete_if_empty(_files.join(output, folder))


def delete_all(output: str, paths: Iterable[str]) -> None:
    doomed = sorted(paths)
    _files.in_parallel(_files.delete, [_files.join(output, path) for path in doomed], _threads(output))
    for folder in _folders(doomed):
        _files.delete_if_empty(_files.join(output, folder))


def _folders(paths: Iterable[str]) -> list[str]:
    """All that lie on the way to these files, the deepest first."""
    ways = {tuple(path.split("/")[:-1]) for path in paths}
    return sorted({"/".join(way[:depth]) for way in ways for depth in range(1, len(way) + 1)}, reverse=True)


def _threads(output: str) -> int:
    return 16 if _files.store_of(output).requests_are_slow else 1
