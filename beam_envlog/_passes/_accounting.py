"""Accounts for every episode that was read, and words the warnings that the tallies call for."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from beam_envlog._model._schema import Schema
from beam_envlog._passes._tally import OTHER_TRANSFORMS, WRITTEN, Outcome, Tally
from beam_envlog.operations._operation import Operation, drops_rows, keeps_every_episode


def with_other_transforms(tally: Tally, read: int | None, arrived: int) -> None:
    """Where episodes passed through the user's transforms, the counts follow from what was read and what arrived."""
    tally.read = arrived + sum(tally.dropped.values()) if read is None else read
    tally.written = min(arrived, tally.read - len(tally.damaged))
    if (unexplained := tally.read - tally.written - len(tally.damaged) - sum(tally.dropped.values())) > 0:
        tally.dropped[OTHER_TRANSFORMS] = unexplained


def named_drops(dropped: Mapping[Outcome, int], operations: Sequence[Operation]) -> list[tuple[str, int]]:
    """How many episodes each operation dropped, in the order of the operations, and then the other causes."""
    by_operation = [
        (operation.title, dropped[position]) for position, operation in enumerate(operations) if position in dropped
    ]
    return by_operation + [(cause, count) for cause, count in dropped.items() if isinstance(cause, str)]


def numbered(titles: Iterable[str]) -> list[tuple[str, int]]:
    """Each with the number of equal ones before it."""
    counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
    return [(title, next(counters[title])) for title in titles]


def outcomes_of(
    titles: Iterable[str], operations: Sequence[Operation], lists: Mapping[tuple[str, int], Outcome]
) -> list[Outcome]:
    """For an earlier run's titles, the positions of those operations now. That of one which is gone stays a text.

    A list's title changes with its rows, so `lists` has the outcomes for those, as `numbered` names them.
    """
    positions = dict(zip(numbered(operation.title for operation in operations), itertools.count()))
    return [lists.get(title, positions.get(title, title[0])) for title in numbered(titles)]


def _filters(
    dropped: Counter[Outcome], rows: Mapping[Outcome, int | None], operations: Sequence[Operation]
) -> Iterator[dict[str, Any]]:
    for outcome in sorted(dropped, key=lambda own: own if isinstance(own, int) else len(operations)):
        entry = {"name": operations[outcome].title if isinstance(outcome, int) else outcome}
        count, num_rows = max(0, dropped[outcome]), rows.get(outcome)
        if isinstance(outcome, int) or count or num_rows:
            yield entry | {"dropped": count, **({} if num_rows is None else {"rows": num_rows})}


def account(
    tally: Tally,
    operations: Sequence[Operation],
    earlier: Mapping[str, Any] | None,
    undone: Sequence[tuple[int, Outcome]] = (),
    lists: Mapping[tuple[str, int], Outcome] | None = None,
) -> dict[str, Any]:
    """Counts are of source episodes: one that was cut is written if any piece of it is.

    `undone` has the origins and outcomes of the episodes that the `earlier` manifest counts, and that count no longer.
    An operation has no count of rows where an earlier run kept none, or has counted those of such an episode.
    """
    dropped: Counter[Outcome] = Counter(
        {n: 0 for n, own in enumerate(operations) if not keeps_every_episode(own) and not own.is_implied}
    )
    dropped.update(tally.dropped)
    rows: dict[Outcome, int | None] = {n: tally.dropped_rows[n] for n, own in enumerate(operations) if drops_rows(own)}
    read, written = tally.read, tally.written
    damaged = [{"index": index, "id": name, "cause": cause} for index, name, cause in sorted(tally.damaged)]
    if earlier:
        taken_back, origins = Counter(outcome for _, outcome in undone), {origin for origin, _ in undone}
        titles = (entry["name"] for entry in earlier["filters"])
        for outcome, entry in zip(outcomes_of(titles, operations, lists or {}), earlier["filters"]):
            dropped[outcome] += entry["dropped"]
            is_counted = "rows" in entry and not taken_back[WRITTEN]
            rows[outcome] = entry["rows"] + (rows.get(outcome) or 0) if is_counted else None
        read += earlier["episodes"]["read"] - len(undone)
        written += earlier["episodes"]["written"] - taken_back.pop(WRITTEN, 0)
        dropped.subtract(taken_back)
        damaged[:0] = [entry for entry in earlier["damaged"] if entry["index"] not in origins]
    counts = {"read": read, "written": written, "filtered": read - written - len(damaged), "damaged": len(damaged)}
    return {"episodes": counts, "filters": list(_filters(dropped, rows, operations)), "damaged": damaged}


def json_warnings(schema: Schema) -> Iterator[str]:
    for name, leaf in schema.leaves():
        if leaf.kind == "json":
            held = " and ".join(sorted(leaf.seen))
            yield f"{name} holds {held} values, which fit no column type. It is kept as JSON."


def shape_warnings(shapes: Mapping[tuple[str, str], set[str]]) -> Iterator[str]:
    """For fields that have one shape in one source and another in the next."""
    for name, entries in itertools.groupby(sorted(shapes.items()), lambda entry: entry[0][0]):
        forms = [(shape, sources) for (_, shape), sources in entries]
        for (shape, sources), (other, others) in itertools.combinations(forms[:8], 2):
            if sources.isdisjoint(others):
                yield (
                    f"{name} has the shape {shape} in {min(sources)} and {other} in {min(others)}. It is stored as a "
                    "field of varying shape, which most trainers cannot batch."
                )
                break
