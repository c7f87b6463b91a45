"""Checks stored data from end to end, and writes nothing."""

from collections.abc import Iterator
from typing import Any

from beam_envlog._formats import _edits, _registry
from beam_envlog._formats._manifest import MANIFEST, STAGING, is_zip
from beam_envlog._formats._reader import Planning, Verdict, verdict_on
from beam_envlog._formats._writer import DATA
from beam_envlog._read._discovery import Sources, discover
from beam_envlog._read._planning import make_plan
from beam_envlog._system import _files


def verify(paths: Sources, reader: str | None = None) -> Iterator[Verdict]:
    """A dataset that holds nothing does not pass, as a download or a job that failed early leaves one."""
    for verdict in _verdicts(paths, reader):
        is_empty = verdict.kind == "dataset" and not verdict.episodes and not verdict.problems
        yield verdict._replace(problems=[f"{verdict.path}: it holds no episodes"]) if is_empty else verdict


def _verdicts(paths: Sources, reader: str | None) -> Iterator[Verdict]:
    if reader:
        for source in make_plan(paths, reader=reader).sources:
            yield verdict_on(source.location, lambda: [source], Planning(""))  # noqa: B023
        return
    discovery = discover(paths)
    for location, error in discovery.broken.items():
        yield Verdict(_files.shown(location), "dataset", 0, [str(error)])
    for format_, found in discovery.by_format().items():
        found.sort(key=lambda one: one.location)
        yield from format_.new_reader().verify([one for one in found if not one.manifest or is_zip(one.location)])
        for folder, _, manifest in found:
            if manifest and not is_zip(folder):
                yield Verdict(_files.shown(folder), "dataset", *_against_manifest(folder, manifest))


def _against_manifest(folder: str, manifest: dict[str, Any]) -> tuple[int, list[str]]:
    present = _files.list_files(folder)

    def why(file: dict[str, Any]) -> str:
        return f", as {_edits.diagnosis(folder, file['path'], present)}"

    def check(file: dict[str, Any]) -> str | None:
        location = _files.join(folder, file["path"])
        if file["path"] not in present:
            return f"{_files.shown(location)}: missing"
        if _edits.is_rewritten(folder, file, present):
            return None
        if (size := present[file["path"]].size) != file.get("size"):
            return f"{_files.shown(location)}: has {size:,} bytes where the manifest says {file.get('size')}{why(file)}"
        is_same = _files.sha256(location, size) == file.get("sha256")
        return None if is_same else f"{_files.shown(location)}: fails its checksum{why(file)}"

    problems = list(filter(None, _files.in_parallel(check, manifest["files"], 8)))
    for path in sorted(present.keys() - {file["path"] for file in manifest["files"]}):
        if _registry.writer_class(manifest["format"]).claims(path) and not path.startswith(STAGING):
            problems.append(f"{_files.shown(_files.join(folder, path))}: not in the manifest, yet readers may load it")
    data = [file for file in manifest["files"] if file.get("table") == DATA]
    if sum(file.get("steps", 0) for file in data) != manifest.get("steps"):
        problems.append(f"{_files.shown(_files.join(folder, MANIFEST))}: its files do not add up to its steps")
    return sum(file.get("episodes", 0) for file in data), problems
