"""The last stage: writes the manifest, and has the files swapped in."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats import _manifest_paths
from beam_envlog._formats._edits import README, changed_files
from beam_envlog._formats._manifest import (
    FORMAT_VERSION,
    MANIFEST,
    STAGING,
    checksum,
    describe_rates,
    json_bytes,
    structure_of,
)
from beam_envlog._formats._output import Outputs, StoredFile
from beam_envlog._formats._writer import Earlier, JoinsParts, OnePartPerSplit, table_of
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import FINAL_STEPS
from beam_envlog._passes import _accounting, _dimensions
from beam_envlog._passes._tally import Tally
from beam_envlog._system import _files
from beam_envlog._version import __version__
from beam_envlog._write import _carrying, _resuming
from beam_envlog._write._job import Job, Receipt
from beam_envlog._write._roster import Roster
from beam_envlog._write.appending import _arrivals, _history, _ledger
from beam_envlog._write.appending._ledger import Ledger
from beam_envlog._write.appending._updating import Update
from beam_envlog._write.folder import _folder, _stale, _swap, _zip
from beam_envlog._write.layout import _former
from beam_envlog._write.layout._layout import Blueprint
from beam_envlog.errors import DataWarning, Error
from beam_envlog.operations._counting import as_warnings
from beam_envlog.operations._operation import Operation


class Provenance(NamedTuple):
    """What is known, before the job runs, of the episodes that flow towards a writer."""

    recipe: dict[str, Any]
    operations: Sequence[Operation]
    episodes: int | None = None
    is_ours: bool = False  # Only this package's operations lie on the way, and the tallies account for every episode.
    logs: Sequence[dict[str, Any]] = ()
    warnings: Sequence[str] = ()
    options: dict[str, Any] | None = None
    update: Update | None = None  # There is one if the flow is ours.
    remembered: bytes | None = None  # With nothing to do, this manifest takes the place of the dataset's.
    next_origin: int = 0
    revisions: Sequence[str] = ()  # These are remarks on the sources that have several versions.
    reorderings: Sequence[str] = ()  # These are remarks on the sources whose vectors are reordered as they are read.
    read_dimensions: Mapping[str, Sequence[str]] | None = None
    offers: Sequence[_carrying.Offer] = ()
    terms: dict[str, Any] | None = None  # A later job must have the same terms to use this one's work.
    heritage: dict[str, Any] | None = None


def publish(job: Job, provenance: Provenance, blueprints: Iterable[Blueprint], tally: Tally) -> None:
    """Without blueprints, there was nothing to add."""
    blueprints, notes = list(blueprints), []
    if blueprints and not _folder.is_published(job):  # A replay finds the dataset published already.
        _folder.require_claim(job)
        if _swap.read_intent(job.staging) is None:
            notes = _record_intent(job, provenance, blueprints, tally)
        _swap.roll_forward(job.output, job.staging)
    _folder.release_all(job)
    for note in notes:
        warnings.warn(note, DataWarning, stacklevel=1)


def _record_intent(job: Job, provenance: Provenance, blueprints: Iterable[Blueprint], tally: Tally) -> list[str]:
    """Returns the new warnings. A zip file needs no intent, and is published at once."""
    folder = _folder.Folder(job)
    ordered = [blueprint for _, blueprint in sorted({b.part.place.serial: b for b in blueprints}.items())]
    parts, schema = [blueprint.part for blueprint in ordered], ordered[0].schema
    if provenance.is_ours and tally.read != provenance.episodes:
        raise Error(
            f"{provenance.episodes} episodes were planned, but {tally.read} were read. Nothing was published. Run the "
            "job again, and report this if it repeats."
        )
    earlier = folder.dataset() if job.extends else None
    before = _ledger.decode(job.output, earlier) if earlier else Ledger([], 0, [], [0, 0])
    if update := provenance.update:
        record, changes = update.concluded(tally, Roster.join([Roster.unpack(own.roster) for own in ordered]))
        accounts = update.accounts(tally, provenance.operations, earlier)
    else:
        record, changes = _arrivals.concluded(job, before, tally)
        accounts = _accounting.account(tally, provenance.operations, earlier)
    ledger = _next_ledger(provenance, tally, before)._replace(record=record.to_json(job.output))

    outputs = Outputs(job.new_staged_name)
    of_joining: dict[str, list[str]] = {"warnings": [], "remarks": []}
    if isinstance(job.writer, JoinsParts):
        renumbered = _renumbered(before.parts, ordered) if earlier else None
        parts = job.writer.joined(job.output, schema, parts, renumbered, outputs, of_joining)
    paths = [{key: job.writer.path(key, part.place) for key in part.files} for part in parts]
    stored: dict[str, StoredFile] = {}
    files = []
    for table in job.writer.tables(schema):
        for part, own in zip(parts, paths):
            counts = {"episodes": part.episodes, "steps": part.steps, "decoded_bytes": part.decoded_bytes}
            for key in (key for key in own if table_of(key) == table):
                stored[own[key]] = part.files[key]
                files.append(_entry(own[key], part.files[key]) | {"table": table, "split": part.place.split} | counts)
                counts = dict.fromkeys(counts, 0)  # The first file of a part's table stands for all.
    splits = _splits(ordered)
    logs = [*(earlier["logs"] if earlier else ()), *provenance.logs]
    manifest = {
        "format_version": FORMAT_VERSION,
        "written_by": f"beam_envlog {__version__}",
        "format": job.writer.format.output_name,
        "job": job.id,
        **accounts,
        "steps": sum(part.steps for part in parts),
        "splits": splits,
        "rows": schema.legend.rows,
        "final_step": FINAL_STEPS[ledger.fillers.index(max(ledger.fillers))] if min(ledger.fillers) == 0 else None,
        "options": (provenance.options or {}) | job.sharding.as_json() | job.writer.options(),
        "recipe": provenance.recipe,
        "terms": provenance.terms and _resuming.digest(provenance.terms),
        "warnings": [*provenance.warnings, *_warnings(job, provenance, ordered, tally, ledger, folder)],
        "remarks": [*provenance.reorderings, *_dimensions.reorderings(_dimensions.of_tally(tally), schema.legend)],
        "history": _history.extended(earlier, job.id, sum(part.episodes for part in parts), changes),
        "files": files,
        "structure": structure_of(schema),
        "meaning": schema.legend.to_json() | describe_rates(_rates_by_split(ordered)),
        "logs": list({log["path"]: log for log in logs}.values()) if earlier else logs,
    }
    manifest["remarks"] += [*provenance.revisions, *(update.remarks if update else ())]
    manifest |= {kind: manifest[kind] + texts for kind, texts in of_joining.items()}
    if earlier:
        manifest |= _former.entries(job, earlier, before.parts, [blueprint.roster for blueprint in ordered])
    cards = [file for file in earlier["files"] if file["path"] == README and README in folder.files] if earlier else []
    edited = changed_files(job.output, cards, folder.files) + (earlier["edited"] if earlier else [])
    edited = manifest["edited"] = sorted(folder.files.keys() & edited)
    for path, content in job.writer.describe(job.output, schema, parts, manifest).items():
        outputs.put(path, _files.read(_files.join(job.output, path)) if path in edited else content)
    stored |= outputs.finish()
    files += [_entry(path, file) for path, file in outputs.finish().items()]
    ours, carried = folder.ours(), outputs.sibling()
    stale = folder.stale(ours)
    offers = [*_carrying.earlier_offers(job, earlier), *provenance.offers]
    _carrying.carry(job, offers, ordered, stored.keys(), folder.files.keys() - ours - stale, carried, manifest)
    stored |= carried.finish()
    files += [_entry(path, file) | {"carried": True} for path, file in carried.finish().items()]
    manifest["ledger"] = _ledger.encode(job.output, ordered, paths, schema, ledger)

    if in_the_way := (stored.keys() & folder.files.keys()) - ours - stale:
        name = _files.shown(_files.join(job.output, min(in_the_way)))
        raise Error(f"{name}: someone else's file is in the way. Move it, and use `resume=True`.")
    places = {path: _files.relative(file.location, job.folder) for path, file in stored.items()}
    deletes = {path for path in ours - stored.keys() - set(places.values()) if not path.startswith(STAGING)} - {
        MANIFEST
    }
    moves = {path: place for path, place in places.items() if place != path}
    asides = _stale.places(job.output, stale | folder.stale_though_listed(stored), folder.files, {*stored, *ours})
    manifest["remarks"] += _stale.remarks(asides)
    notes = list(manifest["warnings"][len(provenance.warnings) :])
    manifest = _manifest_paths.stored(manifest, job.output)
    manifest["checksum"] = checksum(manifest)
    if job.is_zip:
        _zip.require_one_split(job, splits)
        packed = _zip.packed(job, manifest, stored)
        _folder.require_claim(job)
        _zip.put_in_place(job, packed)
    else:
        _swap.record(job.staging, manifest, moves, deletes - asides.keys(), asides, bool(earlier))
    return notes


def _next_ledger(provenance: Provenance, tally: Tally, before: Ledger) -> Ledger:
    counts = Counter({(what, remedy): amount for what, remedy, amount in before.counts}) + tally.counts
    fillers = [before.fillers[has_filler] + tally.fillers[has_filler] for has_filler in (False, True)]
    origin = max(before.next_origin, provenance.next_origin)
    dimensions = {**(provenance.read_dimensions or {}), **(before.read_dimensions or {})}
    totals = [[*key, int(amount)] for key, amount in counts.items()]
    sources = provenance.update.earlier_sources if provenance.update else ()
    return Ledger([], origin, totals, fillers, dimensions, None, sources, before.last_unrecorded, provenance.heritage)


def with_news(job: Job, provenance: Provenance, earlier: dict[str, Any]) -> bytes:
    """The manifest of a dataset whose episodes all stay as they are, although its sources or lists have changed."""
    update = provenance.update
    assert update
    manifest = earlier | update.accounts(Tally(), provenance.operations, earlier)
    manifest["recipe"] = earlier["recipe"] | {"steps": provenance.recipe["steps"]}
    manifest["options"] = earlier["options"] | (provenance.options or {})
    manifest["ledger"] = _ledger.with_record(
        job.output, earlier, update.record.to_json(job.output), update.earlier_sources
    )
    manifest = _manifest_paths.stored(manifest, job.output)
    return json_bytes(manifest | {"checksum": checksum(manifest)})


def _renumbered(old: Sequence[Receipt], blueprints: Sequence[Blueprint]) -> Earlier:
    before = Roster.join([Roster.unpack(part.roster) for part in old])
    return Earlier(before.lengths, before.places_in(Roster.join([Roster.unpack(own.roster) for own in blueprints])))


def _entry(path: str, file: StoredFile) -> dict[str, Any]:
    return {"path": path, "size": file.size, "sha256": file.sha256}


def _rates_by_split(blueprints: Sequence[Blueprint]) -> dict[str, Array]:
    by_split = itertools.groupby(blueprints, lambda blueprint: blueprint.part.place.split)
    return {split: np.concatenate([Roster.unpack(one.roster).rates for one in own]) for split, own in by_split}


def _splits(blueprints: Sequence[Blueprint]) -> dict[str, dict[str, int]]:
    splits: dict[str, dict[str, int]] = {}
    for part, *_ in blueprints:
        totals = splits.setdefault(part.place.split, {"episodes": 0, "steps": 0, "files": part.place.total})
        totals["episodes"] += part.episodes
        totals["steps"] += part.steps
    return splits


def _warnings(
    job: Job,
    provenance: Provenance,
    blueprints: Sequence[Blueprint],
    tally: Tally,
    ledger: Ledger,
    folder: _folder.Folder,
) -> Iterator[str]:
    name, splits = _files.shown(job.output), _splits(blueprints)
    yield from as_warnings({(what, remedy): amount for what, remedy, amount in ledger.counts})
    if not any(split["episodes"] for split in splits.values()):
        yield f"{name}: there were no episodes to write, so the dataset is empty."
        return
    yield from _accounting.json_warnings(blueprints[0].schema)
    yield from _accounting.shape_warnings(tally.shapes)
    for split in sorted((job.sharding.splits or {}).keys() - splits.keys()):
        yield f"No episode fell into the split {split}, so it has no files."
    for split, totals in splits.items():
        if totals["files"] < (job.sharding.num_shards or 0) and not isinstance(job.writer, OnePartPerSplit):
            yield f"The split {split} has too few episodes for {job.sharding.num_shards} files. Each got its own."
