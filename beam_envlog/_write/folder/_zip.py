"""An output that is one zip file. It is packed beside its place, and a single move publishes it."""

import time
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

from beam_envlog._formats._manifest import MANIFEST, is_manifest, json_bytes
from beam_envlog._formats._output import Output, StoredFile
from beam_envlog._system import _files
from beam_envlog._write._job import Job
from beam_envlog.errors import Error, UsageError

_READ_AHEAD = 4


def check(job: Job) -> None:
    """Raises if the job may not write this file."""
    name, kind = _files.shown(job.output), _files.kind(job.output)
    if kind == "folder":
        raise UsageError(f"{name}: this is a folder, and the output is a zip file. Move it, or choose another name.")
    if kind and not is_manifest(job.output):
        raise UsageError(f"{name}: this file was not written by beam_envlog and is in the way. Move it elsewhere.")
    if kind and not job.overwrite and job.extends is None:
        raise UsageError(f"{name}: the file exists. Use `overwrite=True`, or another name.")


def require_one_split(job: Job, splits: Iterable[str]) -> None:
    if len(names := sorted(set(splits))) > 1:
        remedy = "Leave `splits=` out" if job.sharding.splits else f"Read one, with `split={names[0]!r}`"
        raise UsageError(
            f"{_files.shown(job.output)}: a zip file holds one split, and these episodes are in "
            f"{' and '.join(names)}. {remedy}, or write a folder."
        )


def packed(job: Job, manifest: dict[str, Any], files: Mapping[str, StoredFile]) -> StoredFile:
    """Nothing is compressed again, as in UMI's own files."""

    def read(path: str) -> tuple[str, bytes]:
        if len(content := _files.read(files[path].location)) != files[path].size:
            raise Error(f"{_files.shown(files[path].location)}: the staged file has changed. Convert again.")
        return path, content

    def add(path: str, content: bytes) -> None:
        member = zipfile.ZipInfo(path, time.localtime()[:6])
        member.external_attr = 0o644 << 16
        archive.writestr(member, content)

    output = Output(job.new_staged_name())
    with zipfile.ZipFile(output, "w") as archive:
        add(MANIFEST, json_bytes(manifest))
        for path, content in _files.ahead(read, files, _READ_AHEAD):
            add(path, content)
    return output.finish()


def put_in_place(job: Job, file: StoredFile) -> None:
    check(job)  # Someone may have put a file there since the job began.
    _files.move(file.location, job.output, file.size)
    _files.sync_folder(_files.parent(job.output))
