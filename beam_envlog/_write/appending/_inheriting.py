"""Lets the sources of a dataset be appended to a copy of it, as if the copy had been made from them.

A copy's ledger keeps its original's recipe and record as a heritage. An append of such sources puts those in the place
of the copy's own, with the copy's steps after the original's.
"""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._formats import _manifest_paths
from beam_envlog._formats._manifest import is_manifest, read_manifest
from beam_envlog._formats._reader import Source
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _facts
from beam_envlog._passes._entries import FILTERED, REMOVED, WRITTEN
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog._write import _recipes
from beam_envlog._write._job import Job
from beam_envlog._write._roster import Roster, name_hashes
from beam_envlog._write.appending import _ledger
from beam_envlog._write.appending._ledger import Ledger
from beam_envlog._write.appending._record import Record
from beam_envlog._write.layout import _former
from beam_envlog._write.layout._former import Former
from beam_envlog.errors import UsageError
from beam_envlog.operations._editing._thinning import DropFiller

Json = dict[str, Any]
_INHERITED = ("recipe", "episodes", "filters", "damaged", "logs")


def heritage(job: Job, plan: Plan, before: Json | None) -> Json | None:
    """For the job's ledger. `before` is that of the dataset which it extends."""
    source = plan.sources[0] if len(plan.sources) == 1 else None
    lineage = source and _lineage(source)
    if not source or (job.extends and (not before or before["lineage"] != lineage)):
        return before
    if not (manifest := _manifest_if_converted(source)):
        return before
    ledger = _ledger.decode(source.location, manifest)
    is_whole = not ledger.earlier_sources
    if ledger.heritage:
        older = _manifest_paths.restored(ledger.heritage, source.location)
        if entries := _as_heir(source.location, manifest, ledger):
            ledger = _ledger.decode(source.location, manifest := manifest | entries)
        elif not _is_plain(older):
            manifest, is_whole = manifest | {"recipe": older["recipe"]}, False
    record = Record.from_json(ledger.record, source.location) if ledger.record and is_whole else None
    described = {name: manifest[name] for name in _INHERITED} | {
        "options": {"sources": manifest["options"].get("sources", [])},
        "lineage": lineage,
        "record": record and record.to_json(job.output),
        "rosters": [[part.split, base64.b64encode(part.roster).decode()] for part in ledger.parts],
        "former": list(map(list, _former.listed_in(manifest))),
        "next_origin": max(ledger.next_origin, _ledger.last_index(ledger.parts) + 1),
        "read_dimensions": ledger.read_dimensions,
    }
    return _manifest_paths.stored(described, job.output)


def _lineage(source: Source) -> str | None:
    return source.history[0]["job"] if source.history else None


def _manifest_if_converted(source: Source) -> Json | None:
    if not source.history or source.is_edited or not is_manifest(source.location):
        return None
    manifest = read_manifest(source.location)
    return manifest if (manifest.get("recipe") or {}).get("read") else None


def _is_made_alike(source: Source, original: Json) -> bool:
    if not (manifest := _manifest_if_converted(source)):
        return False
    unwritten: Json = {"write": {}}
    old, new = (_recipes.without_lists(own["recipe"]) | unwritten for own in (original, manifest))
    return not _recipes.difference(old, new, appending=True)


def inherited(job: Job, manifest: Json, plans: Sequence[Plan]) -> Json:
    """The entries that replace those of the manifest for an append of these sources. There may be none."""
    if not manifest.get("recipe") or not (ledger := _ledger.decode(job.output, manifest)).heritage:
        return {}
    original = _manifest_paths.restored(ledger.heritage, job.output)
    sources = [source for plan in plans for source in plan.sources]
    assert ledger.record
    read = {seen.source for seen in Record.from_json(ledger.record, job.output).segments}
    if any(_files.shown(own.location) in read or _lineage(own) == original["lineage"] for own in sources):
        return {}
    if sources and all(_is_made_alike(source, original) for source in sources) and not _has_any(original, plans):
        return {}
    if not (entries := _as_heir(job.output, manifest, ledger)) and not _is_plain(original):
        raise UsageError(
            f"{_files.shown(job.output)}: this dataset was made from another output, and cannot show how to treat new "
            "episodes like that one's. Append them to that output, and then append that output to this one."
        )
    return entries


def _has_any(original: Json, plans: Sequence[Plan]) -> bool:
    return any(_files.shown(root) in original["options"]["sources"] for plan in plans for root in plan.roots)


def _changes_reading(recipe: Mapping[str, Any]) -> bool:
    usual = ReadOptions().as_json() | {"final_step": "auto"}
    return any(value and value != usual.get(name) for name, value in recipe["read"].items() if name != "skip_damaged")


def _is_plain(original: Json) -> bool:
    """Whether it holds its episodes as their sources do."""
    steps = _recipes.without_lists(original["recipe"])["steps"]
    return not _changes_reading(original["recipe"]) and all(map(_drops_filler, steps))


def _drops_filler(step: Json) -> bool:
    return bool(step["step"] == DropFiller.__name__)


def _joined(first: list[Json], second: list[Json]) -> list[Json]:
    """Some writers drop filler as a last step, which one job would do only once."""
    if not second or not _drops_filler(second[-1]) or second[-1] not in first:
        return [*first, *second]
    return [*first[:-1], *second] if first[-1] == second[-1] else [*first, *second[:-1]]


def _as_heir(output: str, manifest: Json, ledger: Ledger) -> Json:
    """It is empty if the copy was read in a way of its own, or has episodes that the original lacks."""
    assert ledger.heritage and ledger.record
    original, recipe = _manifest_paths.restored(ledger.heritage, output), manifest["recipe"]
    if not original["record"] or _changes_reading(recipe) or any("only" in step for step in recipe["steps"]):
        return {}
    origins, published = dict[tuple[int, int], int](), dict[int, tuple[int, bool, str]]()
    for split, packed in original["rosters"]:
        roster = Roster.unpack(base64.b64decode(packed))
        origins.update(zip(_names(roster), roster.origins.tolist()))
        for origin, index, first in np.stack([roster.origins, roster.indices, roster.first_steps], 1).tolist():
            published[origin] = index, first != _facts.WHOLE, split
    held = {name for part in ledger.parts for name in _names(Roster.unpack(part.roster))}
    if not held <= origins.keys():
        return {}

    record, own = Record.from_json(original["record"], output), Record.from_json(ledger.record, output)
    dropped = np.flatnonzero(own.entries["outcome"] >= 0)
    ids = list(map(_facts.split_copy, own.output_ids(dropped)))
    names = zip(name_hashes([stem for stem, _ in ids]).tolist(), (copy for _, copy in ids))
    causes = dict(zip(map(origins.get, names), (own.entries["outcome"][dropped] + len(record.titles)).tolist()))
    entries, titles = record.entries, [*record.titles, *own.titles]
    left = np.flatnonzero((entries["outcome"] == WRITTEN) & ~np.isin(entries["origin"], [origins[n] for n in held]))
    entries["outcome"][left] = [causes.get(origin, FILTERED) for origin in entries["origin"][left].tolist()]
    entries["flags"][left] |= REMOVED
    counts = Counter(titles[code] for code in entries["outcome"][left].tolist() if code >= 0)
    filters = [{"name": entry["name"], "dropped": counts.pop(entry["name"], 0)} for entry in manifest["filters"]]

    write, former = recipe["write"], list[Former]()
    drawing = {name: value for name, value in original["recipe"]["write"].items() if name in ("splits", "split_by")}
    if not write.get("splits") or write == write | drawing:  # The episodes are still in the original's splits.
        write = write | drawing
        former = list(map(Former._make, original["former"]))
        for origin, id in zip(entries["origin"][left].tolist(), record.output_ids(left)):
            if origin in published:
                former.append(Former(origin, published[origin][0], id, *published[origin][1:]))

    def with_origins(roster: Roster) -> Roster:
        return roster._replace(origins=np.array([origins[name] for name in _names(roster)], np.int64))

    changes = {
        "record": record._replace(titles=titles).to_json(output),
        "next_origin": original["next_origin"],
        "read_dimensions": original["read_dimensions"],
        "heritage": None,
    }
    before, steps = original["episodes"], _joined(original["recipe"]["steps"], recipe["steps"])
    return _former.as_entries(former) | {
        "recipe": recipe | {"read": original["recipe"]["read"], "steps": steps, "write": write},
        "options": manifest["options"] | original["options"],
        "episodes": before | {"written": before["written"] - len(left), "filtered": before["filtered"] + len(left)},
        "filters": [*original["filters"], *filters],
        "damaged": original["damaged"],
        "logs": original["logs"],
        "ledger": _ledger.with_rosters(output, manifest, with_origins, changes),
    }


def _names(roster: Roster) -> list[tuple[int, int]]:
    return list(zip(roster.names.tolist(), roster.copies.tolist()))
