"""Accounts for every episode that was read, and words the warnings that the tallies call for."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from beam_envlog._model._schema import Schema
from beam_envlog._passes._tally import DAMAGED, OTHER_TRANSFORMS, WRITTEN, Outcome, Tally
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


def _earlier_drops(
    manifest: Mapping[str, Any], operations: Sequence[Operation], redone: Iterable[Outcome]
) -> Counter[Outcome]:
    """A manifest lists the counts in the order of the operations, each under its title."""
    positions: dict[Outcome, list[int]] = {}
    for position, operation in enumerate(operations):
        positions.setdefault(operation.title, []).append(position)
    dropped: Counter[Outcome] = Counter()
    for outcome in redone:
        if outcome not in (WRITTEN, DAMAGED):
            dropped[outcome] -= 1
    for entry in manifest["filters"]:
        name = entry["name"]
        dropped[positions[name].pop(0) if positions.get(name) else name] += entry["dropped"]
    return dropped


def _filters(
    dropped: Mapping[Outcome, int],
    rows: Mapping[int, int],
    operations: Sequence[Operation],
    earlier: Mapping[str, Any] | None,
) -> list[dict[str, Any]]:
    """An entry has no count of rows where an earlier run kept none."""
    entries: list[dict[str, Any]] = [
        {"name": name, "dropped": count} for name, count in named_drops(dropped, operations)
    ]
    before: dict[str, list[int | None]] = {}
    for entry in earlier["filters"] if earlier else ():
        before.setdefault(entry["name"], []).append(entry.get("rows"))
    positions = [position for position in range(len(operations)) if position in dropped]
    for entry, position in itertools.zip_longest(entries, positions):
        is_counted = position is not None and drops_rows(operations[position])
        count = before[entry["name"]].pop(0) if before.get(entry["name"]) else 0 if is_counted else None
        if count is not None:
            entry["rows"] = count + rows.get(position, 0)
    return entries


def account(
    tally: Tally, operations: Sequence[Operation], earlier: Mapping[str, Any] | None, redone: Mapping[int, Outcome]
) -> dict[str, Any]:
    """Counts are of source episodes: one that was cut is written if any piece of it is."""
    dropped: Counter[Outcome] = Counter(
        {
            n: 0
            for n, operation in enumerate(operations)
            if not keeps_every_episode(operation) and not operation.is_implied
        }
    )
    dropped.update(tally.dropped)
    counts = Counter(read=tally.read, written=tally.written)
    damaged = [{"index": index, "id": name, "cause": cause} for index, name, cause in sorted(tally.damaged)]
    if earlier:
        rewritten = sum(outcome == WRITTEN for outcome in redone.values())
        counts.update(
            read=earlier["episodes"]["read"] - len(redone), written=earlier["episodes"]["written"] - rewritten
        )
        dropped.update(_earlier_drops(earlier, operations, redone.values()))
        damaged[:0] = [entry for entry in earlier["damaged"] if entry["index"] not in redone]
    filtered = counts["read"] - counts["written"] - len(damaged)
    return {
        "episodes": {
            "read": counts["read"],
            "written": counts["written"],
            "filtered": filtered,
            "damaged": len(damaged),
        },
        "filters": _filters(dropped, tally.dropped_rows, operations, earlier),
        "damaged": damaged,
    }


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
