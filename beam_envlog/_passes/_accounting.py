"""Accounts for every episode that was read, and words the warnings that the tallies call for."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from beam_envlog._model._schema import Schema
from beam_envlog._passes._tally import Tally
from beam_envlog.operations._filtering import FilterByIds
from beam_envlog.operations._step import Step

WRITTEN, DAMAGED, NO_STEPS = "written", "damaged", "no steps"  # outcomes, beside the descriptions of steps
_OTHERS = "other transforms"
_LISTED_IDS = 3


def total(tallies: Iterable[Tally]) -> Tally:
    result = Tally()
    for tally in {tally.key: tally for tally in tallies}.values():
        result.read, result.written = result.read + tally.read, result.written + tally.written
        result.damaged += tally.damaged
        result.outcomes |= tally.outcomes
        for name in ("dropped", "counts", "fillers"):
            getattr(result, name).update(getattr(tally, name))
        for name in ("found_ids", "shapes"):
            for key, values in getattr(tally, name).items():
                getattr(result, name).setdefault(key, set()).update(values)
    return result


def with_other_transforms(tally: Tally, read: int | None, arrived: int) -> None:
    """Where episodes passed through the user's transforms, the counts follow from what was read and what arrived."""
    tally.read = arrived + sum(tally.dropped.values()) if read is None else read
    tally.written = min(arrived, tally.read - len(tally.damaged))
    if (unexplained := tally.read - tally.written - len(tally.damaged) - sum(tally.dropped.values())) > 0:
        tally.dropped[_OTHERS] = unexplained


def account(
    tally: Tally, steps: Sequence[Step], earlier: Mapping[str, Any] | None, redone: Mapping[int, str]
) -> dict[str, Any]:
    """Counts are of source episodes: one that was cut is written if any piece of it is."""
    dropped = Counter({step.description: 0 for step in steps if step.drops and not step.is_implied})
    dropped.update(tally.dropped)
    counts = Counter(read=tally.read, written=tally.written)
    damaged = [{"index": index, "id": name, "cause": cause} for index, name, cause in sorted(tally.damaged)]
    if earlier:
        outcomes = Counter(redone.values())
        counts.update(
            read=earlier["episodes"]["read"] - len(redone), written=earlier["episodes"]["written"] - outcomes[WRITTEN]
        )
        dropped.update({entry["name"]: entry["dropped"] - outcomes[entry["name"]] for entry in earlier["filters"]})
        damaged[:0] = [entry for entry in earlier["damaged"] if entry["index"] not in redone]
    filtered = counts["read"] - counts["written"] - len(damaged)
    return {
        "episodes": {
            "read": counts["read"],
            "written": counts["written"],
            "filtered": filtered,
            "damaged": len(damaged),
        },
        "filters": [{"name": name, "dropped": count} for name, count in dropped.items()],
        "damaged": damaged,
    }


def json_warnings(schema: Schema) -> Iterator[str]:
    for name, leaf in schema.leaves():
        if leaf.kind == "json":
            held = " and ".join(sorted(leaf.seen))
            yield f"{name} holds {held} values, which fit no column type. It is kept as JSON."


def id_warnings(tally: Tally, steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, FilterByIds) and (
            unknown := sorted(step.ids - tally.found_ids.get(step.description, set()))
        ):
            examples = ", ".join(map(repr, unknown[:_LISTED_IDS]))
            yield f"Of the {len(step.ids):,} listed ids, {len(unknown):,} match no episode, such as {examples}."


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
