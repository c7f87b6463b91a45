"""Tells by its files what is new in a unit whose episodes have no fingerprints. It refuses what that cannot show."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from beam_envlog._formats._abilities import may_grow
from beam_envlog._formats._segment import Segment
from beam_envlog._passes._tally import Outcome
from beam_envlog._system import _files, _stamps
from beam_envlog._write.appending._ledger import Seen
from beam_envlog.errors import UsageError


class Finding(NamedTuple):
    start: int  # The episodes of the segment are due from this one on.
    seen: Seen | None = None  # This is its entry, if that still holds.
    redone: dict[int, Outcome] = {}  # noqa: RUF012


def find(segments: Sequence[tuple[str, Segment]], entries: Sequence[Seen]) -> tuple[list[Finding], list[Seen]]:
    """Each segment comes with the location of its source. It also returns the entries that no segment has taken."""
    matched, left = _matches([segment for _, segment in segments], entries)
    had, has = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for entry in entries:
        had[entry.location, entry.digest] += entry.episodes
    for _, segment in segments:
        has[_file_of(segment)] += segment.num_episodes
    # An edit of a dataset's splits cuts the same file into other segments.
    intact = {file for file, count in has.items() if file[1] and had[file] == count}
    left = [seen for seen in left if (seen.location, seen.digest) not in intact]
    shrunk, vacated = {seen.source for seen in left}, {seen.location for seen in left if seen.digest}
    findings = []
    for number, (source, segment) in enumerate(segments):
        seen = matched.get(number)
        if seen and (seen.stored_bytes, seen.episodes) == (segment.stored_bytes, segment.num_episodes):
            moved = seen._replace(source=_files.shown(source), location=_files.shown(segment.location))
            findings.append(Finding(segment.num_episodes, moved))
        elif not may_grow(segment) and _file_of(segment) in intact:
            findings.append(Finding(segment.num_episodes))
        elif seen and may_grow(segment):
            start = min(seen.episodes - len(seen.outcomes), segment.num_episodes)
            findings.append(Finding(start, None, dict(enumerate(seen.outcomes, seen.first_open))))
        elif (
            seen
            or _file_of(segment) in had
            or _files.shown(segment.location) in vacated
            or (_files.shown(source) in shrunk and not may_grow(segment))
        ):
            refuse(segment.location)
        else:
            findings.append(Finding(0))
    return findings, left


def _file_of(segment: Segment) -> tuple[str, str]:
    return _files.shown(segment.location), segment.stamps[0].digest if segment.stamps else ""


def _starts_with(segment: Segment, seen: Seen) -> bool:
    if not segment.stamps:
        return not seen.digest
    stamp = segment.stamps[0]
    if stamp.size == seen.size:
        return stamp.digest == seen.digest
    return may_grow(segment) and stamp.size > seen.size and _stamps.digest(stamp.location, seen.size) == seen.digest


def _matches(segments: Sequence[Segment], entries: Sequence[Seen]) -> tuple[dict[int, Seen], list[Seen]]:
    """Entries by their segment's number, and the rest. A segment is known by its place, its name or its content."""
    found: dict[int, Seen] = {}
    unmatched, free = dict(enumerate(segments)), dict(enumerate(entries))
    for key in (_files.shown, _files.basename, None):
        candidates: dict[str, list[int]] = {}
        for place, seen in free.items():
            candidates.setdefault(key(seen.location) if key else seen.digest, []).append(place)
        for number, segment in list(unmatched.items()):
            if key is None and (may_grow(segment) or not segment.stamps):  # A shard's name is in its ids.
                continue
            for place in candidates.get(key(segment.location) if key else segment.stamps[0].digest, ()):
                if place in free and _starts_with(segment, free[place]):
                    found[number] = free.pop(place)
                    del unmatched[number]
                    break
    return found, list(free.values())


def refuse(location: str) -> NoReturn:
    raise UsageError(
        f"{_files.shown(location)}: this source was rewritten since it was converted, so its new episodes "
        "cannot be told from the old. Convert again with `overwrite=True`."
    )


def refuse_in_doubt(location: str) -> NoReturn:
    raise UsageError(
        f"{_files.shown(location)}: its files were copied, touched or edited since they were converted, and the output "
        "has nothing to tell which. If it has no new episodes, leave it out, and those in the output stay. Or convert "
        "into a new folder with `append=True`, which lets every episode be compared from then on."
    )
