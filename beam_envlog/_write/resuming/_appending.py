"""Finds the episodes that a dataset lacks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from beam_envlog._formats._range import EpisodeRange, Span
from beam_envlog._formats._segment import Segment
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import is_reordering
from beam_envlog._passes._job_input import JobInput
from beam_envlog._passes._tally import Outcome
from beam_envlog._system import _files, _stamps
from beam_envlog._write._job import Job
from beam_envlog._write.layout._keys import UNNAMED, Keys
from beam_envlog._write.publishing import _ledger
from beam_envlog._write.publishing._ledger import Seen
from beam_envlog._write.resuming import _recipes
from beam_envlog.errors import UsageError
from beam_envlog.operations._step import Step


class Additions(NamedTuple):
    episodes: EpisodeRange
    seen: list[Seen]  # This is the ledger's list once the episodes are added.
    redone: dict[int, Outcome]  # It has, by origin, the earlier outcome of episodes that were still being recorded.


def check_recipe(steps: Sequence[Step], job_input: JobInput | None) -> None:
    for step in steps:
        if step.compares_episodes:
            raise UsageError(
                f"`{type(step).__name__}` compares all episodes, so it cannot go with `append=True`. Append without "
                "it, and apply it to the result."
            )
    if job_input and (job_input.selection["episodes"] or job_input.episodes.wanted is not None):
        raise UsageError("`append=True` finds the new episodes itself. Leave `episodes=` out, or filter instead.")


def check_dataset(job: Job, manifest: Mapping[str, Any], recipe: dict[str, Any]) -> None:
    name = _files.shown(job.output)
    if "recipe" not in manifest:
        raise UsageError(
            f"{name}: an earlier release wrote this dataset, and its manifest cannot show how. "
            "Convert once with `overwrite=True`; from then on `append=True` works."
        )
    if cause := _recipes.difference(manifest["recipe"], recipe, appending=True):
        raise UsageError(
            f"{name}: this dataset was made in another way, as {cause}. Do as then, or use `overwrite=True`."
        )


def seen_now(job_input: JobInput) -> list[Seen]:
    owners = _owners(job_input)
    return [Seen.of(owners[id(span.segment)], span) for span in job_input.episodes.spans]


def _owners(job_input: JobInput) -> dict[int, str]:
    return {id(segment): source.location for source in job_input.sources for segment in source.segments}


def _starts_with(segment: Segment, seen: Seen) -> bool:
    if not segment.stamps:
        return not seen.digest
    stamp = segment.stamps[0]
    if stamp.size == seen.size:
        return stamp.digest == seen.digest
    return segment.may_grow and stamp.size > seen.size and _stamps.digest(stamp.location, seen.size) == seen.digest


def in_earlier_order(job: Job, job_input: JobInput, manifest: Mapping[str, Any]) -> JobInput:
    """Reads vectors in the order in which the earlier runs did, so that steps which go by position do the same."""
    now, before = job_input.episodes.meaning.dimension_names, _ledger.decode(job.output, manifest).read_dimensions or {}
    return job_input.with_dimension_order(
        {field: names for field, names in before.items() if is_reordering(now.get(field), names)}
    )


def additions(job: Job, job_input: JobInput, manifest: Mapping[str, Any]) -> Additions:
    ledger, owners = _ledger.decode(job.output, manifest), _owners(job_input)
    matched, left = _matches(job_input, ledger.seen)
    shrunk, vacated = {seen.source for seen in left}, {seen.location for seen in left if seen.digest}
    highest = max((int(Keys.unpack(part.keys).indices.max()) for part in ledger.parts), default=-1)
    origin, spans, seen_after = max(ledger.next_origin, highest + 1), [], list(left)
    redone: dict[int, Outcome] = {}
    for number, (segment, *_) in enumerate(job_input.episodes.spans):
        source, seen, start = owners[id(segment)], matched.get(number), 0
        if seen and (seen.stored_bytes, seen.episodes) == (segment.stored_bytes, segment.num_episodes):
            seen_after.append(seen._replace(source=_files.shown(source), location=_files.shown(segment.location)))
            continue
        if seen:
            start = min(seen.episodes - len(seen.outcomes), segment.num_episodes)
            redone |= dict(enumerate(seen.outcomes, seen.first_open))
        elif _files.shown(segment.location) in vacated or (_files.shown(source) in shrunk and not segment.may_grow):
            _refuse(segment)
        span = Span(segment, origin - start, start, segment.num_episodes)
        seen_after.append(Seen.of(source, span))
        spans += [span] if start < segment.num_episodes else []
        origin = span.indices.stop
    return Additions(EpisodeRange(tuple(spans), job_input.episodes.meaning), seen_after, redone)


def _matches(job_input: JobInput, entries: list[Seen]) -> tuple[dict[int, Seen], list[Seen]]:
    """Entries by the number of their span, and the rest. A segment is known by its place, its name or its content."""
    found: dict[int, Seen] = {}
    spans, free = dict(enumerate(job_input.episodes.spans)), dict(enumerate(entries))
    for key in (_files.shown, _files.basename, None):
        candidates: dict[str, list[int]] = {}
        for place, seen in free.items():
            candidates.setdefault(key(seen.location) if key else seen.digest, []).append(place)
        for number, (segment, *_) in list(spans.items()):
            if key is None and (segment.may_grow or not segment.stamps):  # A shard's name is in its ids.
                continue
            for place in candidates.get(key(segment.location) if key else segment.stamps[0].digest, ()):
                if place in free and _starts_with(segment, free[place]):
                    found[number] = free.pop(place)
                    del spans[number]
                    break
    return found, list(free.values())


def _refuse(segment: Segment) -> NoReturn:
    raise UsageError(
        f"{_files.shown(segment.location)}: this source was rewritten since it was converted, so its new episodes "
        "cannot be told from the old. Convert again with `overwrite=True`."
    )


def already_there(old: Keys, new: Keys) -> Array:
    """Which of some episodes that came through the user's code the dataset has, going by their ids."""
    known = set(zip(old.names.tolist(), old.copies.tolist(), old.first_steps.tolist()))
    ids = zip(new.names.tolist(), new.copies.tolist(), new.first_steps.tolist())
    return np.array([id in known and id[1] != UNNAMED for id in ids], bool)
