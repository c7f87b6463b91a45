"""The output folder: who may write to it, and what may be deleted from it. Each job has a staging folder there."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from beam_envlog._formats import _edits, _registry, _upgrading
from beam_envlog._formats._manifest import (
    MANIFEST,
    STAGING,
    is_inside,
    is_manifest,
    json_bytes,
    read_json,
    read_manifest,
    read_stored_manifest,
)
from beam_envlog._formats._output import StoredFile
from beam_envlog._system import _files
from beam_envlog._system.stores._store import FileInfo
from beam_envlog._write._job import Job
from beam_envlog._write.folder import _liveness, _stale, _swap, _zip
from beam_envlog.errors import DamageError, Error, UsageError

_CLAIM, _TAKEN = "claim.json", "taken"
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


def check_overlap(output: str, sources: Iterable[str]) -> None:
    target = _files.resolved(output)
    for source in sources:
        place = _files.resolved(source)
        if _files.contains(place, target) or _files.contains(target, place):
            raise UsageError(
                f"{_files.shown(output)}: the output overlaps the source {_files.shown(source)}. Choose another folder."
            )


class Folder:
    """The output as it stands. Looking at it changes nothing."""

    def __init__(self, job: Job) -> None:
        self._job, self._name = job, _files.shown(job.output)
        self.files: Mapping[str, FileInfo] = _files.list_files(job.folder)
        if not self.files and _files.kind(job.folder) == "file":
            raise UsageError(f"{self._name}: this is a file, and the output is a folder. Choose another path.")
        self.other_jobs: dict[str, float] = {}  # Each has the time at which it last wrote anything.
        for path, entry in self.files.items():
            parts = path.split("/")
            if len(parts) > 2 and parts[0] == STAGING and parts[1] != job.id:
                self.other_jobs[parts[1]] = max(self.other_jobs.get(parts[1], 0), entry.modified)
        intents = ((other, _swap.read_intent(job.staging_of(other))) for other in self.other_jobs)
        self.intents = {other: intent for other, intent in intents if intent}
        named = (path for intent in self.intents.values() for path in _swap.paths_in(intent))
        self._refuse_links({*(f"{STAGING}/{other}" for other in self.other_jobs), *map(os.path.dirname, named)})

    def _refuse_links(self, folders: Iterable[str]) -> None:
        """What an earlier job has left is moved and deleted, and anyone may have put it here."""
        output = _files.resolved(self._job.folder)
        for folder in sorted(folders):
            if not _files.contains(output, _files.resolved(_files.join(self._job.folder, folder))):
                raise UsageError(
                    f"{self._name}: an unfinished job has left work in {folder}, where a link leads out of the folder. "
                    "Remove the link, or use another folder."
                )

    def dataset(self, or_none: bool = False) -> dict[str, Any] | None:
        """The manifest of the dataset that is here, once any intent has been rolled forward."""
        found = self._manifest(or_none)
        return {**found, **self._job.inherited} if found and found.get("job") == self._job.extends else found

    def _manifest(self, or_none: bool) -> dict[str, Any] | None:
        if self.intents:
            return _upgrading.upgraded(next(iter(self.intents.values()))["manifest"])
        with contextlib.suppress(*[DamageError] if or_none else ()):
            return read_manifest(self._job.output) if self._has_manifest(self._job.output) else None
        return None

    def _has_manifest(self, location: str) -> bool:
        """The listing spares a store the question, unless publishing has gone on since."""
        may_have = MANIFEST in self.files or bool(self.intents) or location != self._job.folder
        return may_have and is_manifest(location)

    def ours(self) -> set[str]:
        """The files that this package has written, and so may delete."""
        output, listed = self._job.folder, self._interrupted()
        if self._has_manifest(output):
            with contextlib.suppress(DamageError):
                return listed | {MANIFEST, *(file["path"] for file in read_stored_manifest(output)["files"])}
        if listed or not self._visible():
            return listed
        remains = {
            path
            for name, format_ in _registry.outputs().items()
            for path in format_.new_reader().remains(output, self.files)
            if not _stale.is_made_from_values(path) or _registry.writer_class(name).claims(path)
        }
        return remains | {MANIFEST} if remains or self._has_manifest(output) else set()

    def stale(self, ours: set[str]) -> set[str]:
        """The files that this job will make untrue, and that are not among `ours`."""
        job, foreign = self._job, self._visible() - ours
        found = _stale.among(foreign, has_dataset=bool(ours))
        if ours and not job.append:
            found.update(path for path in filter(_stale.is_about_fields, foreign) if not job.writer.claims(path))
        return found

    def stale_though_listed(self, stored: Mapping[str, StoredFile]) -> set[str]:
        """Other tools' files that the manifest lists, as they were carried or rewritten. `stored` are the new files."""
        output, listed = self._job.output, (self.dataset(or_none=True) or {}).get("files", ())
        listed = [file for file in listed if "table" not in file and file["path"] in self.files]
        carried = {file["path"] for file in listed if file.get("carried")}
        found = set(filter(_stale.is_made_from_values, carried)) | (
            carried - stored.keys() if self._job.append else set()
        )
        about = [file for file in listed if _stale.is_made_from_values(file["path"])]
        about += [file for file in listed if _stale.is_about_fields(file["path"]) and not self._job.append]
        found.update(path for path in _edits.changed_files(output, about, self.files) if _edits.is_edit(output, path))

        def is_written_again(path: str) -> bool:
            location = _files.join(output, path)
            return path in stored and stored[path].sha256 == _files.sha256(location, self.files[path].size)

        return set(itertools.filterfalse(is_written_again, found))

    def _interrupted(self) -> set[str]:
        """The files of jobs that stopped while they were publishing."""
        paths = {
            path
            for intent in self.intents.values()
            for path in (*intent["moves"], *intent["moves"].values(), *intent["deletes"])
        }
        paths.update(file["path"] for intent in self.intents.values() for file in intent["manifest"]["files"])
        for other in () if MANIFEST in self.files else self.other_jobs:
            with contextlib.suppress(FileNotFoundError):
                journal = _files.join(self._job.staging_of(other), _upgrading.JOURNAL)
                paths.update(filter(is_inside, read_json(journal)))
        return paths

    def _visible(self) -> set[str]:
        hidden = (f"{STAGING}/", f"{_stale.STALE}/")
        return {p for p in self.files if not p.startswith(hidden) and os.path.basename(p) not in _LITTER}

    def check(self) -> None:
        """Raises if the job may not write here."""
        job, visible = self._job, self._visible()
        self.refuse_live_jobs()
        if job.is_zip:
            _zip.check(job)
            return
        # What was being published is the leftover of a failed job, unless it holds an earlier dataset as well.
        replaceable = self._interrupted() | ({MANIFEST} if _swap.published_job(job.output) in self.intents else set())
        in_use = visible if any(intent["appends"] for intent in self.intents.values()) else visible - replaceable
        if in_use and not job.overwrite and job.extends is None:
            remedy = "Use `overwrite=True`, or another folder."
            raise UsageError(f"{self._name}: the folder is not empty ({min(in_use)}). {remedy}")
        ours = self.ours()
        for path in sorted(visible - ours - self.stale(ours)):
            if path == MANIFEST or job.writer.claims(path):
                cause = f"{path} was not written by beam_envlog and is in the way"
                raise UsageError(f"{self._name}: {cause}. Move it elsewhere.")

    def refuse_live_jobs(self) -> None:
        for other, modified in self.other_jobs.items():
            staging = self._job.staging_of(other)
            try:
                owner = read_json(_files.join(staging, _CLAIM))
            except (FileNotFoundError, DamageError):
                continue
            if other not in self._job.outlived and _liveness.is_alive(owner, staging, modified, self._job):
                raise UsageError(
                    f"{self._name}: another job is writing here (process {owner['pid']} on {owner['host']}). Wait for "
                    f"it or use another folder. If it is dead, delete {_files.shown(_files.join(staging, _CLAIM))}."
                )


def is_published(job: Job) -> bool:
    return _swap.published_job(job.output) == job.id


def has_claim(job: Job) -> bool:
    return _files.kind(_files.join(job.staging, _CLAIM)) is not None


def require_claim(job: Job) -> None:
    if not has_claim(job):
        raise Error(f"{_files.shown(job.output)}: another job has taken over the folder. Run one job at a time.")


def announce(job: Job) -> None:
    """Tells other jobs that this one is writing here. Any of its workers may do so."""
    if not has_claim(job) and not is_published(job):
        _files.write(_files.join(job.staging, _CLAIM), json_bytes(dict(job.owner)))


def claim(job: Job) -> None:
    """Takes the folder, finishes what a dead job was publishing, and clears what else it left."""
    if is_published(job):
        return
    # A replay skips the check, as an intent may have been rolled forward since.
    if not _files.kind(_files.join(job.staging, _TAKEN)):
        Folder(job).check()
    announce(job)
    folder = Folder(job)
    try:
        folder.refuse_live_jobs()  # It is checked again, as two jobs may have started together.
    except UsageError:
        release(job)
        raise
    _files.write(_files.join(job.staging, _TAKEN), b"")
    for other in folder.other_jobs:
        _files.delete(_files.join(job.staging_of(other), _CLAIM))
    for other in folder.intents:
        _swap.roll_forward(job.folder, job.staging_of(other))
    if job.extends not in (None, _swap.published_job(job.output)):
        raise Error(f"{_files.shown(job.output)}: the dataset has changed since this job was planned. Run it again.")
    if MANIFEST not in folder.files and not folder.intents and not job.overwrite:
        _swap.delete_all(job.folder, folder.ours())
    for other in folder.other_jobs.keys() - set(job.adopted):
        release(job, other)


def release(job: Job, job_id: str | None = None) -> None:
    """Removes the job's staging folder, or that of another."""
    _files.delete_tree(job.staging_of(job_id or job.id))
    _files.delete_if_empty(_files.parent(job.staging))
    if job.is_zip:
        _files.delete_if_empty(job.folder)


def release_all(job: Job) -> None:
    """Removes the job's staging folder, and those of the jobs that it has adopted."""
    for job_id in (*job.adopted, job.id):
        release(job, job_id)


@contextlib.contextmanager
def showing_life(job: Job) -> Iterator[None]:
    """For a job that was started with a heartbeat."""
    try:
        with _liveness.beating(job.staging, lambda: has_claim(job)) as beats:
            yield
    finally:
        with contextlib.suppress(OSError):
            if beats and is_published(job):  # The last beat may have come just after the clean-up.
                release(job)


def give_up_claim(job: Job) -> None:
    _files.delete(_files.join(job.staging, _CLAIM))
