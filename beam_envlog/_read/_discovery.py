"""Finds the logs and datasets that paths and globs stand for."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from beam_envlog._formats._manifest import MANIFEST, STAGING, is_manifest
from beam_envlog._formats.envlogger._index import FILES, ShardFiles
from beam_envlog._formats.envlogger._log import LOG_METADATA, Log
from beam_envlog._system import _files
from beam_envlog._system._files import Entry, PathLike
from beam_envlog.errors import UsageError

Sources = PathLike | Iterable[PathLike]
_MAGIC = re.compile(r"[*?[]")


@dataclass
class Found:
    """Each dict is keyed by the resolved location, so that what is named twice is read once."""

    shards: dict[str, tuple[str, ShardFiles]] = field(default_factory=dict)  # with the log of each
    log_folders: dict[str, str] = field(default_factory=dict)
    datasets: dict[str, str] = field(default_factory=dict)
    roots: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.shards or self.log_folders or self.datasets)

    def add(self, other: "Found") -> None:
        self.shards, self.log_folders = other.shards | self.shards, other.log_folders | self.log_folders
        self.datasets = other.datasets | self.datasets
        self.roots += other.roots
        self.notes += other.notes

    def logs(self) -> list[Log]:
        logs = {location: Log(location, []) for location in self.log_folders.values()}
        for real, (log, files) in sorted(self.shards.items(), key=lambda item: _files.shown(item[1][1].folder)):
            if log not in logs:
                log = self.log_folders.get(_files.resolved(log), log)
            logs.setdefault(log, Log(log, [])).shards.append((_files.basename(real), files))
        return list(logs.values())


def discover(sources: Sources) -> Found:
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not paths:
        raise UsageError("No source was given. Name a log, a folder with logs, or a glob.")
    found = Found()
    for part in _files.in_parallel(_discover_one, sorted({_files.locate(path) for path in paths})):
        found.add(part)
    return found


def _discover_one(location: str) -> Found:
    name = _files.shown(location)
    is_glob = bool(_MAGIC.search(_files.path_of(location)))
    if (kind := _files.kind(location)) == "file":
        folder = _files.parent(location)
        hint = f" Name its folder, {_files.shown(folder)}." if re.search(r"\.(riegeli|json|tfrecord)", name) else ""
        raise UsageError(f"{name}: this is a file, and a log or dataset is a folder.{hint}")
    if kind is None and not is_glob:
        raise UsageError(f"{name}: no such folder.{_nearest_folder(location)}")
    roots = [location] if kind else _expand(location)
    if not roots:
        raise UsageError(f"{name}: no folder matches this pattern.")
    found, others = Found(), []
    for part, names in _files.in_parallel(_scan, roots):
        found.add(part)
        others += names
    if not found:
        raise UsageError(f"{name}: {_describe(sorted(others))}")
    if found.shards and found.datasets:  # most likely these very logs, converted earlier
        found.notes += [
            f"{_files.shown(folder)}: a dataset among logs is not read unless it is named as a source."
            for folder in found.datasets.values()
        ]
        found.datasets = {}
    return found


def _expand(pattern: str) -> list[str]:
    parts = re.split(r"[/\\]" if os.name == "nt" else "/", _files.path_of(pattern))
    fixed = next(depth for depth, part in enumerate(parts) if _MAGIC.search(part))
    if not _files.is_remote(pattern):
        while fixed < len(parts) - 1 and os.path.isdir("/".join(parts[: fixed + 1])):  # brackets in a real name
            fixed += 1
        escaped = "/".join([*map(glob.escape, parts[:fixed]), *parts[fixed:]])
        return sorted(os.path.abspath(path) for path in glob.glob(escaped, recursive=True) if os.path.isdir(path))
    if not fixed:
        raise UsageError(f"{_files.shown(pattern)}: a bucket's name cannot be a pattern.")
    base = _files.with_path(pattern, "/".join(parts[:fixed]))
    matches = {_match(folder.split("/"), parts[fixed:]) for folder, _ in _files.walk(base)}
    return [_files.join(base, *match) for match in sorted(match for match in matches if match is not None)]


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


def _scan(root: str) -> tuple[Found, list[str]]:
    """What is under `root`, and some names of the files that are something else."""
    found, others = Found(), []
    for path, files in _files.walk(root):
        folder = _files.join(root, path)
        if STAGING in path.split("/"):
            others.append(STAGING)
        elif not files.keys().isdisjoint(FILES):
            found.shards.setdefault(_files.resolved(folder), (_log_of(folder, path), _shard_files(folder, files)))
        elif LOG_METADATA in files:
            found.log_folders.setdefault(_files.resolved(folder), folder)
        elif "features.json" in files or (MANIFEST in files and is_manifest(folder)):
            found.datasets.setdefault(_files.resolved(folder), folder)
        elif len(others) < 1000:
            others += [f"{path}/{name}".lstrip("/") for name in files]
    found.roots = [root] if found else []
    return found, others


def _log_of(shard: str, path_from_root: str) -> str:
    given_by_link = not path_from_root and os.path.islink(shard)
    return _files.parent(os.path.realpath(shard) if given_by_link else shard)


def _shard_files(folder: str, files: dict[str, Entry]) -> ShardFiles:
    return ShardFiles(folder, tuple(files[name].size if name in files else None for name in FILES))


def _describe(names: list[str]) -> str:
    if STAGING in names:
        return "this is the output of a conversion that has not finished. Wait for it, or run it again."
    if any(name.endswith("trajectories.riegeli") for name in names):
        return "found trajectories.riegeli, a format from before EnvLogger's first release, which cannot be read."
    held = f"{', '.join(names[:3])}{' and more' * (len(names) > 3)}" if names else "no files"
    return f"not a log or dataset: found {held}, but no steps.riegeli, {MANIFEST} or features.json at any depth."


def _nearest_folder(location: str) -> str:
    import difflib

    folder, name = os.path.split(location)
    if _files.is_remote(location) or not os.path.isdir(folder):
        return ""
    nearest = difflib.get_close_matches(name, os.listdir(folder), n=1)
    return f" Did you mean {os.path.join(folder, nearest[0])}?" if nearest else ""
