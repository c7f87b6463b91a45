"""The output folder: who may write to it, what may be deleted from it, and the swap of old files for new.

Each job has a staging folder with a claim in it. Before publishing it adds a journal of the files that it is about
to delete or create, so that the next job can tell them from other people's files should this one die.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterable, Mapping
from typing import Any

import psutil

from beam_envlog._formats._format import StoredFile
from beam_envlog._formats._manifest import (
    MANIFEST,
    STAGING,
    is_inside,
    is_manifest,
    json_bytes,
    read_json,
    read_manifest,
)
from beam_envlog._system import _files
from beam_envlog._system._files import Entry
from beam_envlog._write._job import Job
from beam_envlog.errors import DamageError, Error, UsageError

_CLAIM, _JOURNAL = "claim.json", "journal.json"
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")
_SILENCE_OF_A_DEAD_JOB = 3600  # seconds


def check_overlap(output: str, sources: Iterable[str]) -> None:
    target = _files.resolved(output)
    for source in sources:
        place = _files.resolved(source)
        if _files.contains(place, target) or _files.contains(target, place):
            raise UsageError(
                f"{_files.shown(output)}: the output overlaps the source {_files.shown(source)}. Choose another folder."
            )


def check(job: Job, overwrite: bool) -> None:
    """Raises if the job may not write here. Changes nothing."""
    name = _files.shown(job.output)
    if _files.kind(job.output) == "file":
        raise UsageError(f"{name}: this is a file, and the output is a folder. Choose another path.")
    files = _files.list_files(job.output)
    _refuse_live_jobs(job, files)
    present = {path for path in files if not path.startswith(f"{STAGING}/") and os.path.basename(path) not in _LITTER}
    present -= _debris(job, files)
    if present and not overwrite:
        raise UsageError(f"{name}: the folder is not empty ({min(present)}). Use --overwrite, or another folder.")
    for path in sorted(present - _published(job.output)):
        if path == MANIFEST or job.format.claims(path):
            raise UsageError(f"{name}: {path} was not written by beam_envlog and is in the way. Move it elsewhere.")


def claim(job: Job, overwrite: bool, detached: bool) -> None:
    """Takes the folder and clears what dead jobs left. A `detached` job can outlive this process."""
    check(job, overwrite)
    owner = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
    _files.write(_files.join(job.staging, _CLAIM), json_bytes(owner | {"detached": detached}))
    files = _files.list_files(job.output)
    try:
        _refuse_live_jobs(job, files)  # again, as two jobs may have started together
    except UsageError:
        _remove_staging(job)
        raise
    _delete(job.output, _debris(job, files))
    for other in _other_jobs(job, files):
        _files.delete_tree(_files.join(job.output, STAGING, other))


def abandon(job: Job) -> None:
    """Removes what a failed job wrote."""
    if _files.kind(_files.join(job.output, MANIFEST)) is None:
        _delete(job.output, _journal(job.staging))
    _remove_staging(job)


def publish(job: Job, files: Mapping[str, StoredFile], manifest: dict[str, Any]) -> None:
    """Moves staged files to their paths in place of the earlier dataset's. It can be run again after any step."""
    if _files.kind(_files.join(job.staging, _CLAIM)) is None:
        raise Error(f"{_files.shown(job.output)}: another job has taken over the folder. Run one job at a time.")
    staged_manifest = _files.join(job.staging, MANIFEST)
    _files.write(staged_manifest, json_bytes(manifest))  # while a full disk can still leave the old dataset whole
    earlier = (_published(job.output) | _journal(job.staging)) - {MANIFEST}
    _files.write(_files.join(job.staging, "journal.new"), json_bytes(sorted(earlier | files.keys())))
    _files.move(_files.join(job.staging, "journal.new"), _files.join(job.staging, _JOURNAL))
    _files.delete(_files.join(job.output, MANIFEST))
    _delete(job.output, earlier - files.keys())

    def move(path: str) -> None:
        file, target = files[path], _files.join(job.output, path)
        if _files.kind(file.location):
            _files.move(file.location, target, file.size)
        if _files.size(target) != file.size:
            raise Error(f"{_files.shown(target)}: the staged file was lost or changed. Run the job again.")

    _files.in_parallel(move, files, 16 if _files.is_remote(job.output) else 1)
    _files.move(staged_manifest, _files.join(job.output, MANIFEST))
    _remove_staging(job)


def is_published(job: Job) -> bool:
    return is_manifest(job.output) and read_manifest(job.output).get("job") == job.id


def _remove_staging(job: Job) -> None:
    _files.delete_tree(job.staging)
    _files.delete_if_empty(_files.parent(job.staging))


def _delete(output: str, paths: Iterable[str]) -> None:
    locations = [_files.join(output, path) for path in paths]
    _files.in_parallel(_files.delete, locations, 16 if _files.is_remote(output) else 1)
    for folder in {_files.parent(location) for location in locations} - {output}:
        _files.delete_if_empty(folder)
        if _files.parent(folder) != output:
            _files.delete_if_empty(_files.parent(folder))


def _published(output: str) -> set[str]:
    return {MANIFEST, *(file["path"] for file in read_manifest(output)["files"])} if is_manifest(output) else set()


def _journal(staging: str) -> set[str]:
    with contextlib.suppress(FileNotFoundError):
        return set(filter(is_inside, read_json(_files.join(staging, _JOURNAL))))
    return set()


def _debris(job: Job, files: Mapping[str, Entry]) -> set[str]:
    """The files of a job that died while publishing."""
    if MANIFEST in files:
        return set()
    return {path for other in _other_jobs(job, files) for path in _journal(_files.join(job.output, STAGING, other))}


def _other_jobs(job: Job, files: Mapping[str, Entry]) -> dict[str, float]:
    """When each last wrote anything."""
    jobs: dict[str, float] = {}
    for path, entry in files.items():
        parts = path.split("/")
        if len(parts) > 2 and parts[0] == STAGING and parts[1] != job.id:
            jobs[parts[1]] = max(jobs.get(parts[1], 0), entry.modified)
    return jobs


def _refuse_live_jobs(job: Job, files: Mapping[str, Entry]) -> None:
    for other, modified in _other_jobs(job, files).items():
        staging = _files.join(job.output, STAGING, other)
        try:
            owner = read_json(_files.join(staging, _CLAIM))
        except (FileNotFoundError, DamageError):
            continue
        if owner["host"] == socket.gethostname() and not owner["detached"]:
            # In this very process it is a pipeline that failed. If it does still run, it will refuse to publish.
            alive = owner["pid"] != os.getpid() and _is_running(owner["pid"], owner["started"])
        else:
            alive = time.time() - modified < _SILENCE_OF_A_DEAD_JOB
        if alive:
            raise UsageError(
                f"{_files.shown(job.output)}: another job is writing here (process {owner['pid']} on {owner['host']}). "
                f"Wait for it or use another folder. If it is dead, delete {_files.shown(staging)}."
            )


def _is_running(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
