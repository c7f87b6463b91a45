"""Checks stored data from end to end, and writes nothing."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from beam_envlog._formats._manifest import MANIFEST, STAGING, is_manifest, read_checked_manifest
from beam_envlog._formats._opening import plan_dataset
from beam_envlog._formats._segment import Damaged, ReadOptions
from beam_envlog._formats.envlogger._log import read_metadata
from beam_envlog._formats.envlogger._verifying import verify_shard
from beam_envlog._read._discovery import Sources, discover
from beam_envlog._system import _files, _machine
from beam_envlog.errors import DamageError

_READ_BYTES = 16 << 20


class Verdict(NamedTuple):
    path: str
    kind: str
    episodes: int
    problems: list[str]


def verify(paths: Sources) -> Iterator[Verdict]:
    found = discover(paths)
    for log in found.logs():
        results = _files.in_parallel(verify_shard, [files for _, files in log.shards], _machine.usable_cores())
        problems = [problem for _, own in results for problem in own]
        try:
            read_metadata(log.location)
        except DamageError as error:
            problems.append(str(error))
        yield Verdict(_files.shown(log.location), "log", sum(count for count, _ in results), problems)
    for folder in sorted(found.datasets.values()):
        try:
            yield Verdict(_files.shown(folder), "dataset", *(_output if is_manifest(folder) else _foreign)(folder))
        except DamageError as error:
            yield Verdict(_files.shown(folder), "dataset", 0, [str(error)])


def _output(folder: str) -> tuple[int, list[str]]:
    manifest, present = read_checked_manifest(folder), _files.list_files(folder)

    def check(file: dict[str, Any]) -> str | None:
        location = _files.join(folder, file["path"])
        if file["path"] not in present:
            return f"{_files.shown(location)}: missing"
        if (size := present[file["path"]].size) != file.get("size"):
            return f"{_files.shown(location)}: has {size:,} bytes where the manifest says {file.get('size')}"
        digest = hashlib.sha256()
        for start in range(0, size, _READ_BYTES):
            digest.update(_files.read(location, start, min(size, start + _READ_BYTES)))
        return None if digest.hexdigest() == file.get("sha256") else f"{_files.shown(location)}: fails its checksum"

    problems = list(filter(None, _files.in_parallel(check, manifest["files"], 8)))
    for path in sorted(present.keys() - {file["path"] for file in manifest["files"]}):
        is_table = path.startswith(("data/", "episodes/")) and path.endswith(".parquet")
        if (is_table or ".tfrecord-" in path) and not path.startswith(STAGING):
            problems.append(f"{_files.shown(_files.join(folder, path))}: not in the manifest, yet readers may load it")
    data = [file for file in manifest["files"] if file.get("table") == "data"]
    if sum(file.get("steps", 0) for file in data) != manifest.get("steps"):
        problems.append(f"{_files.shown(_files.join(folder, MANIFEST))}: its files do not add up to its steps")
    return sum(file.get("episodes", 0) for file in data), problems


def _foreign(folder: str) -> tuple[int, list[str]]:
    count, problems = 0, {}
    for segment in plan_dataset(folder)[1]:
        for item in segment.read(0, segment.num_episodes, count, ReadOptions(skip_damaged=True), object()):
            if isinstance(item, Damaged):
                problems[item.cause] = True
        count += segment.num_episodes
    return count, list(problems)
