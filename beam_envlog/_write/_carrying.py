"""Carries the sources' side files into a dataset of the same format, and names those that stay behind."""

import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._manifest import MANIFEST, is_inside
from beam_envlog._formats._output import Outputs
from beam_envlog._formats._reader import SideFile
from beam_envlog._formats._writer import KnowsSideFiles
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog._write._job import Job
from beam_envlog._write._roster import Roster
from beam_envlog._write.folder import _stale
from beam_envlog._write.layout._layout import Blueprint
from beam_envlog.operations._operation import Filter

# These speak of where the data comes from, which no operation makes untrue.
_PAPERWORK = re.compile(r"(source_)?(readme|licen[cs]e|copying|notice|citations?|authors)(\.\w+)?", re.IGNORECASE)
_MOST_BYTES, _MOST_FILES = 1 << 30, 10_000  # One worker copies them, after all others are done.
_MOST_NAMES = 20  # A folder with more is named as a whole.


class Offer(NamedTuple):
    """The side files of one source."""

    source: str
    format: str
    files: tuple[SideFile, ...]
    unchanged_episodes: int | None = None  # It counts them if no operation changes any. A filter may still drop some.


def offers(job: Job, plan: Plan, is_ours: bool) -> Iterator[Offer]:
    options = plan.options
    changes = not is_ours or options.fields or options.max_episode_steps or len(plan.sources) > 1
    own = [
        operation
        for operation in plan.operations
        if not operation.is_implied and operation not in job.writer.operations()
    ]
    changes = changes or not all(isinstance(operation, Filter) for operation in own)
    for source in plan.sources:
        count = None if changes else sum(segment.num_episodes for segment in source.segments)
        files = tuple(file for file in source.side_files if not _stale.is_set_aside(file.path))
        yield Offer(_files.shown(source.location), source.format, files, count)


def earlier_offers(job: Job, earlier: Mapping[str, Any] | None) -> list[Offer]:
    """What the dataset that is appended to has carried, and more episodes need not make untrue."""
    listed = earlier["files"] if earlier else ()
    carried = [file for file in listed if file.get("carried") and not _stale.is_made_from_values(file["path"])]
    files = tuple(SideFile(file["path"], _files.join(job.output, file["path"]), file["size"]) for file in carried)
    return [Offer(_files.shown(job.output), job.writer.format.name, files)] if files else []


def carry(
    job: Job,
    offered: Sequence[Offer],
    blueprints: Sequence[Blueprint],
    written: Collection[str],
    foreign: Collection[str],
    outputs: Outputs,
    manifest: dict[str, Any],
) -> None:
    """Says in the manifest what it left. `foreign` are other people's files in the output folder."""
    own_format, chosen = job.writer.format.name, dict[str, list[tuple[Offer, SideFile]]]()
    left: dict[str, list[str]] = {}
    for offer in offered:
        is_small = len(offer.files) <= _MOST_FILES and sum(file.size for file in offer.files) <= _MOST_BYTES
        for file in offer.files:
            path = f"SOURCE_{file.path}" if file.path in written and _PAPERWORK.fullmatch(file.path) else file.path
            is_free = is_inside(path) and path != MANIFEST and path not in written and path not in foreign
            fits = is_small or ("/" not in path.removeprefix("meta/") and file.size <= _MOST_BYTES // _MOST_NAMES)
            if offer.format == own_format and is_free and fits and not job.writer.claims(path):
                chosen.setdefault(path, []).append((offer, file))
            else:
                left.setdefault(offer.source, []).append(file.path)
    is_copy = bool(chosen) and _is_plain_copy(offered, blueprints)
    for path, is_needed in job.writer.known_files.items() if isinstance(job.writer, KnowsSideFiles) else ():
        is_due = is_needed or (path in chosen and not is_copy)
        if is_due and (content := _rewritten(job, path, chosen.get(path, []), blueprints[0], manifest)) is not None:
            outputs.put(path, content)
            chosen.pop(path, None)
    for path, candidates in chosen.items():
        if not _put(path, [file for _, file in candidates], is_copy, outputs):
            for offer, file in candidates:
                left.setdefault(offer.source, []).append(file.path)
    for source, paths in left.items():
        paperwork = sorted(filter(_PAPERWORK.fullmatch, paths))
        if others := sorted(set(paths) - set(paperwork)):
            manifest["warnings"].append(
                f"{source}: the output lacks {_listed(others)}. Only an unchanged copy of one source in the same "
                "format takes along files that are not understood. If they still hold, copy them yourself."
            )
        if paperwork:
            manifest["remarks"].append(f"{source}: the output lacks {_listed(paperwork)}.")


def _is_plain_copy(offered: Sequence[Offer], blueprints: Sequence[Blueprint]) -> bool:
    """Whether all episodes of one source are there, in their order, so that whatever was said of them still holds."""
    counts = {offer.unchanged_episodes for offer in offered if offer.unchanged_episodes is not None}
    origins = Roster.join([Roster.unpack(blueprint.roster) for blueprint in blueprints]).origins
    return len(counts) == 1 and np.array_equal(origins, np.arange(counts.pop()))


def _put(path: str, files: Sequence[SideFile], is_copy: bool, outputs: Outputs) -> bool:
    """Returns whether the file is carried. `files` are those that the sources have at this path."""
    if not is_copy and not _PAPERWORK.fullmatch(path):
        return False
    if not is_copy and len(files) > 1 and len({_files.sha256(file.location, file.size) for file in files}) > 1:
        return False
    with _files.open_for_reading(files[-1].location) as source:
        shutil.copyfileobj(source, output := outputs.stream(path), 1 << 20)
    output.finish()
    return True


def _rewritten(
    job: Job, path: str, candidates: Sequence[tuple[Offer, SideFile]], blueprint: Blueprint, manifest: dict[str, Any]
) -> bytes | None:
    assert isinstance(job.writer, KnowsSideFiles)
    contents = {offer.source: _files.read(file.location) for offer, file in candidates}
    earlier = contents.pop(_files.shown(job.output), None)
    return job.writer.rewritten(path, list(contents.values()), earlier, blueprint.schema, manifest)


def _listed(paths: Iterable[str]) -> str:
    folders = {path: path.partition("/")[0] if "/" in path else "" for path in paths}
    crowded = {folder: count for folder, count in Counter(folders.values()).items() if folder and count > _MOST_NAMES}
    names = [path for path, folder in folders.items() if folder not in crowded]
    more = [f"{len(names) - 5 * _MOST_NAMES:,} more"] * (len(names) > 5 * _MOST_NAMES)
    return ", ".join(
        [*(f"{count:,} files in {name}/" for name, count in crowded.items()), *names[: 5 * _MOST_NAMES], *more]
    )
