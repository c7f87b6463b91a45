"""Tells by their fingerprints which episodes of a unit a dataset lacks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from beam_envlog._formats._range import EpisodeRange, spans_of
from beam_envlog._model._columns import Array
from beam_envlog._model._identity import hash_names
from beam_envlog._passes._fingerprints import UNKNOWN, Fingerprints
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import DAMAGED, Outcome
from beam_envlog._passes._unused import without_unused
from beam_envlog._system import _files
from beam_envlog._write.appending._ledger import Known
from beam_envlog._write.appending._units import Unit
from beam_envlog.errors import UsageError


class Comparison(NamedTuple):
    due: Array  # These are the rows to read.
    episodes: Array  # This and `pending` are as `Known` has them.
    pending: dict[int, tuple[int, Outcome]]
    redone: dict[int, Outcome]


def ids_of(unit: Unit) -> list[str]:
    return [segment.episode_id(number) for segment, *_ in unit.spans for number in range(segment.num_episodes)]


def unread_table(unit: Unit) -> Array:
    return np.stack([np.full(unit.num_episodes, UNKNOWN, np.uint64), hash_names(ids_of(unit))], axis=1)


def fingerprints(plan: Plan, unit: Unit, rows: Sequence[int] | Array) -> Array:
    """Of these episodes of the unit, read as the job would read them."""
    options = without_unused(plan.options, plan.operations, unit.spans[0].segment.listed_as)
    options = replace(options, skip_damaged=True, checks_pictures=options.skip_damaged)
    whole = EpisodeRange(spans_of(span.segment for span in unit.spans), plan.episodes.meaning)
    taken, wanted = Fingerprints(0, unit.num_episodes), np.asarray(rows, np.int64)
    for item in whole.only(wanted).read(options) if len(wanted) else ():
        taken.add(item)
    return np.asarray(taken.values[wanted])


def compare(unit: Unit, now: Array, known: Known) -> Comparison:
    """`now` is the unit's table of episodes. It raises for one that was seen and has changed."""
    assert known.episodes is not None
    before, now, unmatched = known.episodes, now.copy(), []
    rows_by_print: dict[int, list[int]] = {}
    for row, fingerprint in reversed(list(enumerate(before[:, 0].tolist()))):
        rows_by_print.setdefault(fingerprint, []).append(row)
    unknown_rows, pending = rows_by_print.pop(UNKNOWN, []), {}
    for number, fingerprint in enumerate(now[:, 0].tolist()):
        if not rows_by_print.get(fingerprint):
            unmatched.append(number)
        elif (row := rows_by_print[fingerprint].pop()) in known.pending:
            pending[number] = known.pending[row]
    left = {*unknown_rows, *(row for rows in rows_by_print.values() for row in rows)}
    rows_by_id, due, redone = {int(before[row, 1]): row for row in left}, [], {}
    for number in unmatched:
        fingerprint, name = now[number].tolist()
        namesake = rows_by_id.pop(name, None)
        if namesake is None:
            due.append(number)
            continue
        left.remove(namesake)
        if entry := known.pending.get(namesake):
            if (fingerprint, entry[1]) == (UNKNOWN, DAMAGED):
                pending[number] = entry
            else:
                due.append(number)
                redone[entry[0]] = entry[1]
        elif UNKNOWN in (fingerprint, before[namesake, 0]):
            now[number, 0] = fingerprint or before[namesake, 0]
        else:
            raise UsageError(
                f"{_files.shown(unit.location)}: this source was rewritten since it was converted, and its episode "
                f"{ids_of(unit)[number]} has changed. Convert again with `overwrite=True`."
            )
    gone = before[sorted(left - set(unknown_rows))] * np.array([1, 0], np.uint64)
    return Comparison(np.array(due, np.int64), np.concatenate([now, gone]), pending, redone)
