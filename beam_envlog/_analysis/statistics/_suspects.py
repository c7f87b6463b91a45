"""Names episodes as a list of ids must: by what they are in their source, before any operation has changed them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from beam_envlog._analysis.statistics._register import KINDS, Register
from beam_envlog._lists import _id_files, _locating
from beam_envlog._lists._id_files import ListRow
from beam_envlog._model import _facts
from beam_envlog._model._block import Block
from beam_envlog._passes import _lists
from beam_envlog._passes._plan import Plan
from beam_envlog.operations._picking._filtering import FilterByIds


def entries_of(plan: Plan, origins: Iterable[int]) -> dict[int, ListRow]:
    """By origin. One that is read in pieces has no `num_steps`."""
    wanted = np.fromiter(origins, np.int64)
    found = _lists.with_keys(plan.episodes.only(wanted), plan.options)
    # The job may have left out a field that cannot be read, and without which there is no key.
    rest = plan.episodes.only(np.setdiff1d(wanted, list(found)))
    for item in rest.read(replace(plan.options, checks_pictures=False)):
        if isinstance(item, Block):
            found |= zip(item.values("origin"), _locating.rows_of(item))
    return dict(sorted(found.items()))


def excluded(plan: Plan) -> list[ListRow]:
    """Those that the job itself has left out by a list. A list that takes its place must have them too."""
    lists = [
        operation
        for operation in plan.operations
        if isinstance(operation, FilterByIds) and operation.exclude and not operation.only
    ]
    return sorted(
        {entry for operation in lists for entry in (*map(ListRow, operation.ids), *operation.entries)}, key=repr
    )


def as_list(register: Register, plan: Plan) -> str:
    """All suspects that the register holds, each with its kinds."""
    table, kinds = register.judged()[0], dict[int, dict[str, None]]()
    for kind in KINDS:
        for origin in table["origin"][table[kind]].tolist():
            kinds.setdefault(origin, {})[kind] = None
    earlier = ([*entry, "excluded before"] for entry in excluded(plan))
    rows = ([*entry, " ".join(kinds[origin])] for origin, entry in entries_of(plan, kinds).items())
    return _id_files.as_heading([*_id_files.HEADINGS, "kinds"]) + _id_files.as_text([*rows, *earlier])


def as_scores(register: Register, plan: Plan) -> str:
    """A row for each episode, which `LabelEpisodes` takes. Where one was cut, each piece has a row of its own."""
    table, columns = register.judged()[0], register.score_columns()
    origins = table["origin"].tolist()
    entries, counts = entries_of(plan, set(origins)), Counter(origins)

    def named(origin: int, first_step: int) -> ListRow:
        entry = entries[origin]
        is_whole = first_step == _facts.WHOLE or (counts[origin] == 1 and entry.num_steps)
        return entry if is_whole else entry._replace(id=_facts.full_id(entry.id, first_step), num_steps=None)

    names = map(named, origins, table["first_step"].tolist())
    rows = ([*name, *values] for name, values in zip(names, zip(*columns.values())))
    return _id_files.as_heading([*_id_files.HEADINGS, *columns]) + _id_files.as_text(rows)
