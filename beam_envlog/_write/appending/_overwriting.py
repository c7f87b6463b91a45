"""What a dataset's record shows to be at stake if the dataset is overwritten."""

import contextlib
from collections.abc import Iterator

import numpy as np

from beam_envlog._formats._manifest import is_manifest, read_manifest
from beam_envlog._lists._locating import IdIndex, whole_ids
from beam_envlog._passes import _fingerprints
from beam_envlog._passes._entries import VACATED, WRITTEN
from beam_envlog._passes._lists import Listing
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog._write._job import Job
from beam_envlog._write.appending import _ledger
from beam_envlog._write.appending._record import Record
from beam_envlog.errors import DamageError, UsageError
from beam_envlog.operations._picking._listed import ByListedIds


def _record_of(job: Job) -> Record | None:
    with contextlib.suppress(DamageError, UsageError):
        manifest = read_manifest(job.output) if is_manifest(job.output) else None
        if manifest and manifest.get("ledger") and (stored := _ledger.decode(job.output, manifest).record):
            return Record.from_json(stored, job.output)
    return None


@contextlib.contextmanager
def telling_losses(job: Job, plan: Plan) -> Iterator[None]:
    """An append's error that advises overwriting also names the episodes which that would lose."""
    try:
        yield
    except UsageError as error:
        if job.append and "`overwrite=True`" in str(error) and (record := _record_of(job)):
            listed = {segment.source_name for source in plan.sources for segment in source.segments}
            is_absent = np.array([bool(own.source) and own.source not in listed for own in record.segments], bool)
            is_lost = is_absent[record.entries["segment"]] | record.entries.has(VACATED)
            if (marks := is_lost & (record.entries["outcome"] == WRITTEN)).any():
                raise UsageError(
                    f"{error} Overwriting would lose {record.named(marks)}, whose sources are gone, moved or not "
                    "listed. To keep this dataset, write to another folder."
                ) from None
        raise


def refuse_shifted_ids(job: Job, plan: Plan) -> None:
    """A row without a key must not come to mean an episode that the dataset knows under another id."""
    lists = [own for own in plan.operations if isinstance(own, ByListedIds) and len(own.keyed) < len(own.listed)]
    if not job.overwrite or not lists or not (record := _record_of(job)):
        return
    keys = list(_fingerprints.key_texts(record.entries["key"]))
    ids, homes = record.output_ids(every := np.arange(len(keys))), record.homes(every)
    known, listing = dict(zip(keys, ids)), Listing([plan])
    for operation in lists:
        rows = operation.listed
        index = IdIndex(whole_ids((n, row.id) for n, row in enumerate(rows) if not row.key))
        meant: dict[int, set[str]] = {}
        for id, home, key in zip(ids, homes, keys):
            for n in index.naming(id, home) if key else ():
                meant.setdefault(n, set()).add(key)
        hits = [
            (n, place)
            for place, own in enumerate(listing.rows if meant else ())
            for n in index.naming(own.id, own.source)
            if n in meant and rows[n].matches(own.source, own.num_steps)
        ]
        taken = listing.keys_at(sorted({place for _, place in hits})) if hits else None
        for n, place in hits:
            if taken and (key := taken[place].key) and key in known and key not in meant[n]:
                raise UsageError(
                    f"{operation.title}: {rows[n].id!r} now names the episode that {_files.shown(job.output)} knows as "
                    f"{known[key]!r}, as its source was renumbered. Delete that row, or say which is meant in a column "
                    f"key: it was {min(meant[n])}, and is now {key}."
                )
