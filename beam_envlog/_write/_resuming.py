"""Finished work, which a job that stops leaves for the next. Each piece of it has a marker in the staging folder."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from beam_envlog._formats import _manifest_paths, _upgrading
from beam_envlog._formats._manifest import STAGING, is_inside, read_json
from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._writer import Part
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files, _installation, _stamps, _stored_paths
from beam_envlog._version import __version__
from beam_envlog._write import _recipes
from beam_envlog._write._job import Job, Receipt, Staged
from beam_envlog._write._packing import HEADING, Packer
from beam_envlog._write.folder import _folder, _swap
from beam_envlog._write.layout._layout import Blueprint
from beam_envlog.errors import DamageError, UsageError

_TERMS, _RANGES, _PARTS = "terms.json", "ranges", "parts"
_MOST_HASHED_BYTES = 64 << 20


class Kept(NamedTuple):
    """What a job that stopped has left."""

    episodes: int
    size: int
    is_publishing: bool = False


def terms(job: Job, recipe: dict[str, Any], episodes: EpisodeRange, plan: Plan) -> dict[str, Any]:
    """All that must be the same for work to be used again. `episodes` are those of the plan that the job reads."""
    sources = {
        _files.shown(segment.location): [
            [first_index, start, stop, segment.stored_bytes],
            *(
                [stamp.digest, None if stamp.size <= _stamps.WHOLE_BYTES else stamp.modified]
                for stamp in segment.stamps
            ),
        ]
        for segment, first_index, start, stop in episodes.spans
    }
    wanted = None if episodes.wanted is None else hashlib.sha256(episodes.wanted.tobytes()).hexdigest()
    place = {"version": __version__, "output": job.output, "extends": job.extends, "picks": wanted}
    rest = {"code": _installation.code_digest(), "recipe": _recipes.comparable(recipe), "sources": sources}
    return place | rest | {"files": _every_file(plan, may_hash=not job.extends)}


def _every_file(plan: Plan, may_hash: bool) -> dict[str, Any]:
    """`sources` has only the last segment of each file, and no file but those with steps.

    Where that costs little, a file goes by its content, so that it may have been touched or copied.
    """
    owners = {id(segment): source for source in plan.sources for segment in source.segments}
    units: dict[str, dict[str, tuple[int, float, str]]] = {}
    for segment, *_ in plan.episodes.spans:
        source = owners[id(segment)]
        if (place := segment.location if source.is_log else source.location) not in units:
            units[place] = {} if source.is_log else {file: (*entry, "") for file, entry in source.other_files}
        units[place] |= {own.location: (*own[1:3], own.digest * own.covers_every_byte) for own in segment.stamps}
    found, left = dict[str, Any](), _MOST_HASHED_BYTES * may_hash
    for place, files in units.items():
        found |= {_files.shown(file): [size, digest or modified] for file, (size, modified, digest) in files.items()}
        due = [(file, size) for file, (size, _, digest) in files.items() if not digest]
        if due and (total := sum(size for _, size in due)) <= left and not _files.store_of(place).requests_are_slow:
            digests = _files.in_parallel(lambda pair: _stamps.whole_digest(*pair), due)
            found |= {_files.shown(file): [size, digest] for (file, size), digest in zip(due, digests)}
            left -= total
    return found


def _stored(own: dict[str, Any]) -> dict[str, Any]:
    """With paths that stay the same when the sources and the output are moved together."""
    kept = {key: value for key, value in own.items() if key != "output"}
    return _manifest_paths.stored(_with_names(kept, _stored_paths.stored, own["output"]), own["output"])


def _restored(stored: dict[str, Any], output: str) -> dict[str, Any]:
    return _manifest_paths.restored(_with_names(stored, _stored_paths.restored, output), output)


def _with_names(own: dict[str, Any], change: Callable[[str, str], str], output: str) -> dict[str, Any]:
    listed = {key: own.get(key, {}) for key in ("sources", "files")}
    return own | {key: {change(name, output): value for name, value in files.items()} for key, files in listed.items()}


def has_made(own: dict[str, Any], manifest: dict[str, Any]) -> bool:
    """Whether a finished dataset is that of this job."""
    own = _upgrading.terms_as_stored(own, manifest)
    return manifest.get("terms") in (digest(own), _digest(own), _upgrading.early_digest(own, manifest))


def digest(own: dict[str, Any]) -> str:
    """By which a finished dataset is known as that of the same job."""
    return _digest(_stored(own))


def _digest(own: dict[str, Any]) -> str:
    """Format 2 took this of the absolute paths."""
    recipe = own["recipe"] | {"read": own["recipe"]["read"] | {"skip_damaged": None}}
    listed = [recipe, own["sources"], own["picks"], own["files"]]
    return hashlib.sha256(json.dumps(listed, sort_keys=True).encode()).hexdigest()


def record_terms(job: Job, own: dict[str, Any]) -> None:
    _files.write_atomically(_files.join(job.staging, _TERMS), json.dumps(_stored(own)).encode(), job.staging)


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    if old["version"] != new["version"]:
        return f"it was done by beam_envlog {old['version']}"
    if old.get("code") != new["code"]:
        return f"it was done by another build of beam_envlog {old['version']}"
    if cause := _recipes.difference(old["recipe"], new["recipe"], appending=False):
        return cause
    before, now = old["sources"], new["sources"]
    for names, change in ((before.keys() - now.keys(), "is gone"), (now.keys() - before.keys(), "is new")):
        if names:
            return f"the source {min(names)} {change}"
    causes = {
        "extends": "`append=True` or the earlier dataset differs",
        "picks": "other episodes are chosen",
    }
    names = [name for name in now if before[name] != now[name]]
    names += sorted(name for name in old["files"] | new["files"] if old["files"].get(name) != new["files"].get(name))
    changed = (f"the source {name} has changed" for name in names)
    return next(changed, None) or next((cause for key, cause in causes.items() if old[key] != new[key]), None)


def _markers(job: Job, job_ids: Iterable[str], kind: str) -> list[str]:
    folders = [_files.join(job.staging_of(job_id), kind) for job_id in job_ids]
    return [_files.join(folder, name) for folder in folders for name in sorted(_files.list_files(folder))]


@functools.cache
def _packer() -> Packer:
    return Packer(Staged, Blueprint)


def _relocated(work: Staged | Blueprint, move: Callable[[str], str]) -> Staged | Blueprint:
    def moved(files: dict[str, StoredFile]) -> dict[str, StoredFile]:
        return {key: file._replace(location=move(file.location)) for key, file in files.items()}

    if isinstance(work, Staged):
        return work._replace(receipts=[receipt._replace(files=moved(receipt.files)) for receipt in work.receipts])
    return Blueprint(work.part._replace(files=moved(work.part.files)), work.schema, work.roster, ())


def _save(job: Job, kind: str, name: str, work: Staged | Blueprint) -> None:
    content = _packer().to_bytes(_relocated(work, lambda location: _files.relative(location, job.folder)))
    _files.sync_folder(job.staging)
    _files.write_atomically(
        _files.join(job.staging, kind, name), HEADING + hashlib.sha256(content).digest() + content, job.staging
    )


def _load(job: Job, location: str) -> Any:
    """A range has only staged files. A part may also keep some of the dataset that is appended to."""
    content = _files.read(location).removeprefix(HEADING)
    if hashlib.sha256(content[32:]).digest() != content[:32]:
        raise DamageError(f"{_files.shown(location)} fails its checksum")

    def located(path: str) -> str:
        if not is_inside(path) or not (path.startswith(f"{STAGING}/") or (job.extends and isinstance(work, Blueprint))):
            raise DamageError(f"{_files.shown(location)} names a file that no job has staged here")
        return _files.join(job.folder, path)

    try:
        work = _packer().unpack(content[32:])
        # The names of splits and tables become paths when the files are published.
        splits = [own.split for own in work.receipts] if isinstance(work, Staged) else [work.part.place.split]
        if not all(map(is_inside, [*splits, *(key for holder in _holders(work) for key in holder.files)])):
            raise ValueError
        return _relocated(work, located)
    except (ValueError, TypeError, AttributeError):
        raise DamageError(f"{_files.shown(location)} is not in the form of kept work") from None


def _check(job: Job, file: StoredFile) -> None:
    if not _files.contains(_files.resolved(job.folder), _files.resolved(file.location)):
        raise DamageError(f"{_files.shown(file.location)} is a link that leads out of the folder")
    if _files.kind(file.location) is None:
        raise DamageError(f"{_files.shown(file.location)} is missing")
    if (size := _files.size(file.location)) != file.size or _files.sha256(file.location, size) != file.sha256:
        raise DamageError(f"{_files.shown(file.location)} fails its checksum")


def _holders(work: Staged | Blueprint) -> Sequence[Receipt | Part]:
    return work.receipts if isinstance(work, Staged) else [work.part]


def _files_of(work: Staged | Blueprint) -> Iterator[StoredFile]:
    for holder in _holders(work):
        yield from holder.files.values()


def keep_range(job: Job, staged: Staged) -> None:
    assert staged.indices is not None
    _save(job, _RANGES, f"{staged.indices.start}-{staged.indices.stop}-{staged.tally.read}", staged)


def own_range(job: Job, episodes: EpisodeRange) -> Staged | None:
    """What this same job has made of a range, before its runner lost the result."""
    marker = _files.join(job.staging, _RANGES, f"{episodes.start}-{episodes.stop}-{episodes.count}")
    return _load(job, marker) if _files.kind(marker) else None


def _blueprint_name(blueprint: Blueprint) -> str:
    addresses = blueprint.addresses
    parts, others = (addresses.parts, [addresses.as_bytes()]) if addresses else ((), [])
    digests = [sorted(file.sha256 for file in part.files.values()) for part, _ in parts]
    described = repr((blueprint.part.place, digests)).encode()
    return hashlib.sha256(b"".join([described, blueprint.roster, *others])).hexdigest()


def keep_part(job: Job, blueprint: Blueprint, assembled: Blueprint) -> None:
    _save(job, _PARTS, _blueprint_name(blueprint), assembled)


def kept_part(job: Job, blueprint: Blueprint) -> Blueprint | None:
    for job_id in (*job.adopted, job.id):
        if _files.kind(location := _files.join(job.staging_of(job_id), _PARTS, _blueprint_name(blueprint))):
            assembled: Blueprint = _load(job, location)
            if assembled.schema == blueprint.schema:
                return assembled
    return None


def kept_ranges(job: Job) -> list[Staged]:
    """Of the jobs that this one has adopted. Should a straggler have added one that overlaps, it is passed over."""
    kept: list[Staged] = []
    loaded = _files.in_parallel(functools.partial(_load, job), job.kept_markers)
    for staged in sorted(loaded, key=lambda staged: staged.indices.start):
        if not kept or staged.indices.start >= (kept[-1].indices or range(0)).stop:
            kept.append(staged)
    return kept


def find_work(job: Job, folder: _folder.Folder, own: dict[str, Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The jobs whose finished work can be used, and the markers of their ranges. Raises if there is other work."""
    job_ids = [
        other
        for other in sorted(folder.other_jobs)
        if _markers(job, [other], _RANGES) or _markers(job, [other], _PARTS)
    ]
    markers = _markers(job, job_ids, _RANGES)
    try:
        for other in job_ids:
            if cause := _difference(_restored(read_json(_files.join(job.staging_of(other), _TERMS)), job.output), own):
                raise DamageError(cause)
        work = _files.in_parallel(functools.partial(_load, job), [*markers, *_markers(job, job_ids, _PARTS)])
        _files.in_parallel(functools.partial(_check, job), {file for piece in work for file in _files_of(piece)}, 8)
    except (DamageError, FileNotFoundError) as error:
        raise UsageError(
            f"{_files.shown(job.output)}: the work that is kept here cannot be used, as {error}. "
            "Leave `resume=True` out to start again."
        ) from None
    return tuple(job_ids), tuple(markers)


def remaining(episodes: EpisodeRange, kept: list[Staged]) -> list[EpisodeRange]:
    edges = [
        episodes.start,
        *(edge for staged in kept if staged.indices for edge in (staged.indices.start, staged.indices.stop)),
        episodes.stop,
    ]
    return [gap for start, stop in zip(edges[::2], edges[1::2]) if (gap := episodes.part(start, stop)).count]


def abandon(job: Job) -> Kept | None:
    """Removes what a job that has stopped left unfinished."""
    if _folder.is_published(job):
        _folder.release_all(job)
        return None
    _folder.give_up_claim(job)
    if _swap.read_intent(job.staging):
        return Kept(0, 0, is_publishing=True)
    markers = [*_markers(job, [job.id], _RANGES), *_markers(job, [job.id], _PARTS)]
    if markers:
        finished = {file.location for marker in markers for file in _files_of(_load(job, marker))}
        staged = (
            _files.join(job.staging, name)
            for name in _files.list_files(job.staging)
            if "/" not in name and name != _TERMS
        )
        _files.in_parallel(_files.delete, set(staged) - finished)
    else:
        _folder.release(job)
    job_ids = [*job.adopted, job.id]
    episodes = sum(int(marker.rpartition("-")[2]) for marker in map(_files.basename, _markers(job, job_ids, _RANGES)))
    size = sum(entry.size for job_id in job_ids for entry in _files.list_files(job.staging_of(job_id)).values())
    return Kept(episodes, size) if episodes else None
