"""Finds each episode's rows. The list of episodes is believed only while it agrees with itself and with the files."""

import itertools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from beam_envlog._formats.lerobot import _layouts
from beam_envlog._formats.lerobot.reading import _meta, _rows
from beam_envlog._formats.lerobot.reading._findings import Findings
from beam_envlog._formats.lerobot.reading._meta import Claim
from beam_envlog._model._legend import TIMESTAMP
from beam_envlog._system import _files
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import DamageError

OTHER_EPISODES = "its rows are of other episodes than the dataset's list of episodes says"
_MOST_COUNTED_FILES = 256  # The rows of more files than this are counted only as each is read.
_MOST_LOST_EPISODES = 1 << 17  # Each takes memory and time to be skipped, and none on the disk.


class RowRun(NamedTuple):
    """Some neighbouring rows of a data file."""

    data: str
    first_row: int
    length: int


class Placed(NamedTuple):
    number: int
    claim: Claim
    rows: RowRun
    damage: str | None = None  # If it has any, `rows.data` is the file to blame.


class Placing(NamedTuple):
    episodes: list[Placed]  # They are in the order of their numbers.
    is_counted: bool  # The files have been seen to hold just these rows.


def place_rows(folder: str, info: Mapping[str, Any], files: Mapping[str, FileInfo], findings: Findings) -> Placing:
    claims, damaged_tables = _meta.read_claims(folder, info, files)
    data_files = {path for path in files if _layouts.is_data_file(path)}
    data_files |= {claim.data for claim in claims if claim.data in files and claim.data}
    believed = None if damaged_tables else _as_claimed(claims, info, data_files)
    if believed is not None:
        is_counted = _meta.is_v3(info) or len(data_files) <= _MOST_COUNTED_FILES
        if not is_counted or _files_have_just(folder, believed):
            return Placing(believed, is_counted)
    scan = _Scan(folder, sorted(data_files))
    placed = _as_found(claims, scan, findings)
    unlisted = sorted(scan.runs.keys() - {episode.number for episode in placed})
    if damaged_tables:
        placed += _of_damaged_tables(damaged_tables, unlisted, scan, placed, info, findings)
    else:
        _check_whole_list(placed, unlisted, scan, info, findings)
    for path in sorted(scan.causes.keys() - {episode.rows.data for episode in placed}):
        findings.add(path, f"{scan.causes[path]}. It is left out, as no listed episode lies in it.")
    placed.sort(key=lambda episode: episode.number)
    if _meta.is_v3(info) and not any(episode.damage for episode in placed):
        _check_indices(placed, findings)
    return Placing(placed, True)


def _check_whole_list(
    placed: Sequence[Placed], unlisted: Sequence[int], scan: "_Scan", info: Mapping[str, Any], findings: Findings
) -> None:
    """An episode is taken as deleted, or as never saved, only if the totals do not count it either."""
    episodes, frames = (_meta.count_in(info.get(f"total_{name}")) or 0 for name in ("episodes", "frames"))
    remedy = "Restore the list of episodes, or if it is right, correct total_episodes in info.json."
    if unlisted:
        path = scan.runs[unlisted[0]][0].data
        text = (
            f"it has rows of episode {unlisted[0]}, and the dataset lists {len(placed):,} episodes without that one. "
            f"Such episodes, which are not read: {len(unlisted):,}."
        )
        if episodes == len(placed):
            findings.add(path, text)
        else:
            findings.add_loss(path, f"{text} {remedy}")
    # In v3.0 the list has several files, so a download can lack episodes together with their entries.
    elif _meta.is_v3(info) and episodes > len(placed) and frames > sum(episode.rows.length for episode in placed):
        findings.add_loss(_layouts.INFO, f"it counts {episodes:,} episodes, and {len(placed):,} are there. {remedy}")


def _as_claimed(claims: Sequence[Claim], info: Mapping[str, Any], data_files: set[str]) -> list[Placed] | None:
    """None if the claims are incomplete, skip a number, contradict each other, or leave a data file unused."""
    placed, filled, total = list[Placed](), Counter[str](), 0
    for claim in sorted(claims, key=lambda claim: claim.number or 0):
        if claim.number is None or claim.length is None or claim.data is None:
            return None
        if _meta.is_v3(info):
            is_right = (claim.from_index, claim.to_index) == (total, total + claim.length)
        else:
            is_right = claim.data not in filled
        if not is_right or claim.number != len(placed):
            return None
        placed.append(Placed(claim.number, claim, RowRun(claim.data, filled[claim.data], claim.length)))
        filled[claim.data] += claim.length
        total += claim.length
    uses_all_files = (+filled).keys() <= data_files <= filled.keys()
    return placed if uses_all_files and total == info.get("total_frames") else None


def _files_have_just(folder: str, placed: Sequence[Placed]) -> bool:
    def has_just(path: str) -> bool:
        try:
            with _meta.about(location := _files.join(folder, path)), _files.open_for_reading(location) as source:
                footer = pq.read_metadata(source)
        except DamageError:
            return False
        return bool(footer.num_rows == sum(episode.rows.length for episode in by_file[path]))

    by_file: dict[str, list[Placed]] = {}
    for episode in (episode for episode in placed if episode.rows.length):
        by_file.setdefault(episode.rows.data, []).append(episode)
    threads = 16 if _files.store_of(folder).requests_are_slow else 1
    return all(_files.in_parallel(has_just, by_file, threads))


class _Scan:
    """Where the rows of each episode lie, by the column `episode_index` of every data file."""

    def __init__(self, folder: str, paths: Sequence[str]) -> None:
        self.folder = folder
        self.paths, self.causes, self.runs = set(paths), dict[str, str](), dict[int, list[RowRun]]()
        for found in _files.in_parallel(lambda path: self._scan(folder, path), paths):
            for number, rows in found:
                self.runs.setdefault(number, []).append(rows)

    def _scan(self, folder: str, path: str) -> list[tuple[int, RowRun]]:
        try:
            with _meta.about(location := _files.join(folder, path)):
                columns = _rows.whole_columns(location, ("episode_index", "frame_index", TIMESTAMP))
                numbers = np.ravel(columns["episode_index"]).astype(np.int64)
                clock = np.ravel(columns.get("frame_index", columns.get(TIMESTAMP, numbers))).astype(float)
        except DamageError as error:
            self.causes[path] = _meta.cause_of(error, location)
            return []
        edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)] if len(numbers) else []
        # Rows whose clock starts again are several episodes under one number, and settle nothing.
        runs = (run for run in itertools.pairwise(edges) if not (np.diff(clock[slice(*run)]) < 0).any())
        return [(int(numbers[start]), RowRun(path, start, stop - start)) for start, stop in runs]

    def rows_of(self, number: int, claimed: str | None) -> RowRun | None:
        every = self.runs.get(number, [])
        # A copy in another file does not count while the claimed file is there but cannot be read.
        found = [rows for rows in every if rows.data == claimed] or ([] if claimed in self.causes else every)
        return found[0] if len(found) == 1 else None


def _numbers(claims: Sequence[Claim], scan: _Scan, findings: Findings) -> list[int | None]:
    """Where the list is in the order of the rows but for entries that fit no rows, their places give their numbers."""
    stated, in_rows = [claim.number for claim in claims], sorted(scan.runs)
    counts = Counter(stated)
    is_sound = [number in scan.runs and counts[number] == 1 for number in stated]
    in_place = all(number == own for number, own, sound in zip(stated, in_rows, is_sound) if sound)
    has_anchor = len(stated) < 2 or any(map(operator.eq, in_rows, stated)) or set(stated) == {None}
    if len(stated) != len(in_rows) or not in_place or not has_anchor:
        return stated
    for claim, number in zip(claims, in_rows):
        if claim.number != number:
            findings.add(
                claim.table, f"episode {number} is listed as {claim.number}. It is read by its place.", "number"
            )
    return list(in_rows)


def _as_found(claims: Sequence[Claim], scan: _Scan, findings: Findings) -> list[Placed]:
    numbers, placed = _numbers(claims, scan, findings), []
    counts = Counter(numbers)
    for position, (claim, number) in enumerate(zip(claims, numbers)):
        if number is None or counts[number] > 1:
            cause = "an episode has no number" if number is None else f"episode {number} is listed twice"
            placed.append(Placed(position if number is None else number, claim, RowRun(claim.table, 0, 1), cause))
        elif rows := scan.rows_of(number, claim.data):
            _compare(number, claim, rows, findings)
            placed.append(Placed(number, claim, rows))
        elif claim.length == 0:
            placed.append(Placed(number, claim, RowRun(claim.data or claim.table, 0, 0)))
        else:
            path = claim.data or claim.table
            cause = OTHER_EPISODES if path in scan.paths else "missing. Restore it, or download it again"
            cause = scan.causes.get(path, cause) if claim.data else f"episode {number} has no rows"
            placed.append(Placed(number, claim, RowRun(path, 0, claim.length or 1), cause))
    return placed


def _compare(number: int, claim: Claim, rows: RowRun, findings: Findings) -> None:
    if claim.length != rows.length:
        text = f"it gives episode {number} the length {claim.length}, and it has {rows.length:,} rows, which are read."
        findings.add(claim.table, text, "length")
    if claim.data != rows.data and claim.number == number:
        text = f"it puts episode {number} in {claim.data}, and its rows are in {rows.data}, which is read."
        findings.add(claim.table, text, "file")


def _check_indices(placed: Sequence[Placed], findings: Findings) -> None:
    firsts = itertools.accumulate((episode.rows.length for episode in placed), initial=0)
    for (number, claim, rows, _), first in zip(placed, firsts):
        if (claim.from_index, claim.to_index) != (first, first + rows.length):
            findings.add(
                claim.table,
                f"it gives episode {number} the rows {claim.from_index} to {claim.to_index}, and they are {first} to "
                f"{first + rows.length}, which are read.",
                "indices",
            )


def _of_damaged_tables(
    causes: Mapping[str, str],
    unlisted: Sequence[int],
    scan: _Scan,
    listed: Sequence[Placed],
    info: Mapping[str, Any],
    findings: Findings,
) -> list[Placed]:
    """The episodes that those files listed. Their rows are enough to read them, unless they have videos."""
    table, cause = min(causes.items())
    total = _meta.count_in(info.get("total_episodes")) or 0
    if total > len(listed) + len(unlisted) + _MOST_LOST_EPISODES:
        raise DamageError(f"{_files.shown(_files.join(scan.folder, table))}: {cause}.")
    numbers = {*unlisted, *range(total)}
    numbers -= {episode.number for episode in listed}
    if not numbers and not scan.causes:
        findings.add(table, f"{cause}. The other files list every episode.")
        return []
    placed = []
    for number in sorted(numbers) or [max((episode.number for episode in listed), default=-1) + 1]:
        claim = Claim(table, number, None, None, None, None, {}, None, {}, table)
        if (rows := scan.rows_of(number, None)) and not _meta.cameras(info):
            findings.add(table, f"{cause}. Episode {number} is read by its rows alone.", "damaged")
            placed.append(Placed(number, claim, rows))
        else:
            placed.append(Placed(number, claim, RowRun(table, 0, 1), cause))
    return placed
